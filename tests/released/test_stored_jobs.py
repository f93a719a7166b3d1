"""What a release stored opens, whole, in every later one."""

import json
import tarfile

import numpy as np
import pytest
from released.jobs import FORMATS, JOBS, contents, run

import tallgrass as tg
from tallgrass.store.arrays import FORMAT_VERSION


def test_the_present_format_is_kept_with_a_job_of_every_operation():
    with tarfile.open(FORMATS / f"{FORMAT_VERSION}.tar.gz") as archive:
        assert set(JOBS) <= set(archive.getnames())
    operations = {each for name in dir(tg) if hasattr(each := getattr(tg, name), "_operation")}
    assert operations - {function for function, _, _ in JOBS.values()} == {
        tg.run_chains
    }  # It stores as gibbs does.


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_stored_job_gives_what_it_gave(version, tmp_path):
    with tarfile.open(FORMATS / f"{version}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    for expected in tmp_path.glob("*.json"):
        name, then = expected.stem, json.loads(expected.read_text())
        now = contents(name, tmp_path / name)
        assert tg.Job(tmp_path / name).verify() == []
        assert then["fields"].items() <= now["fields"].items(), name
        for field, values in then["arrays"].items():
            assert now["arrays"][field] == values or np.allclose(now["arrays"][field], values, rtol=1e-10), (
                name,
                field,
            )
    assert (
        run("pagerank", tmp_path / "pagerank").to_dict()
        == json.loads((tmp_path / "pagerank.json").read_text())["fields"]
    )
