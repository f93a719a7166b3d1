"""What a release stored opens, whole, in every later one."""

import json
import sys
import tarfile
import warnings

import numpy as np
import pytest
from released import resumable
from released.jobs import FORMATS, JOBS, contents, run

import tallgrass as tg
from tallgrass.store.arrays import FORMAT_VERSION

PYTHON = "{}.{}".format(*sys.version_info)


def test_the_present_format_is_kept_with_a_job_of_every_operation():
    with tarfile.open(FORMATS / f"{FORMAT_VERSION}.tar.gz") as archive:
        assert set(JOBS) <= set(archive.getnames())
    operations = {each for name in dir(tg) if hasattr(each := getattr(tg, name), "_operation")}
    # One stores as gibbs does, and the other's result is the user's file.
    assert operations - {function for function, _, _ in JOBS.values()} == {tg.run_chains, tg.apply}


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


def test_a_store_whose_rows_format_1_mixed_up_is_warned_of(tmp_path):
    with tarfile.open(FORMATS / "1-faulty.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    with pytest.warns(tg.InputWarning, match="some rows twice"):
        assert tg.read(tmp_path / "mixed").rows == 299
    with warnings.catch_warnings(action="error", category=tg.InputWarning):
        assert tg.read(tmp_path / "sound").rows == 99


def numbers(result):
    if isinstance(result, tg.Table):
        return {"values": np.asarray(result[["a", "y"]])}
    found = {name: getattr(result, name, None) for name in ("labels", "array", "residuals", "scores")}
    found |= result._columns()
    found = {name: np.asarray(each) for name, each in found.items() if each is not None}
    return {name: each for name, each in found.items() if each.dtype.kind in "if"}


@pytest.fixture(scope="module", params=range(1, FORMAT_VERSION + 1))
def with_work(request, tmp_path_factory):
    with tarfile.open(FORMATS / f"{request.param}-work.tar.gz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp(f"format-{request.param}-"), filter="data")
    return folder


@pytest.mark.filterwarnings("ignore::tallgrass.errors.ResumeWarning")
@pytest.mark.parametrize("name", resumable.JOBS)
def test_an_interrupted_job_completes_and_a_finished_one_extends(name, with_work, tmp_path, monkeypatch):
    job = json.loads((with_work / name / "finished/zarr.json").read_text())["attributes"]["tallgrass_job"]
    if job["versions"].get("Python", PYTHON) != PYTHON:
        pytest.skip("another Python compiles the user's code to something else, which is refused")
    if name == "sample" and with_work.name.startswith("format-1"):
        pytest.skip("its draws are its own kernel's, which the next test holds them against")
    fresh = [numbers(resumable.run(name, tmp_path / str(further), further)) for further in (False, True)]
    # The stored work may come from another kind of CPU, and chains magnify its rounding.
    slack = 1e-3 if name == "sample" else 1e-9
    for folder in (with_work / name).iterdir():
        for further, expected in enumerate(fresh):
            found = numbers(resumable.run(name, folder, further))
            assert found.keys() == expected.keys()
            for field, values in expected.items():
                np.testing.assert_allclose(
                    found[field], values, rtol=1e-6, atol=slack, err_msg=f"{folder} {field}"
                )
            assert tg.Job(folder).verify() == []


def test_the_draws_of_format_1_are_carried_on_with_a_warning_and_not_drawn_again(tmp_path):
    with tarfile.open(FORMATS / "1-work.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    released = tg.load(tmp_path / "sample/finished")["x"].compute()
    for state in ("finished", "interrupted-4"):
        chunk = tmp_path / "sample" / state / "posterior/x/c/0/1/0"
        before = chunk.stat().st_ino
        with pytest.warns(tg.ResumeWarning) as caught:
            longer = resumable.run("sample", tmp_path / "sample" / state, further=True)
        np.testing.assert_allclose(longer["x"][:, :300], released, atol=1e-9)
        # What that release gives for this call.
        np.testing.assert_allclose(
            longer["x"][:, -1, 0], [-0.44007455, -1.33785937, 0.10041097, 1.07258158], atol=1e-7
        )
        assert tg.Job(tmp_path / "sample" / state).verify() == []
        assert chunk.stat().st_ino == before
        assert any("recorded none of your code" in str(each.message) for each in caught)
    with pytest.raises(tg.StoreError, match="target_accept=null"):
        tg.sample(resumable.MODEL, 4, 400, target_accept=0.9, out=tmp_path / "sample/finished")
    edited = tg.Model(lambda x: -(x**2).sum(axis=1), 2, lambda x: -2 * x)
    for state in ("interrupted-2", "interrupted-9"):
        with (
            pytest.raises(tg.StoreError, match="model has changed"),
            warnings.catch_warnings(action="ignore"),
        ):
            tg.sample(edited, 4, 300, out=tmp_path / "sample" / state)
