"""Ids beside the answers, and names and values that must stay text."""

import resource
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tallgrass as tg

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(4000, 2)), columns=["a", "b"])


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_export_takes_several_ids():
    FRAME.assign(id=range(4000), name="x").to_parquet("t.parquet")
    tg.export(tg.pca(tg.read("t.parquet", ["a", "b"]), 1), "o.parquet", id=["id", "name"])
    assert pd.read_parquet("o.parquet").iloc[-1, :2].to_dict() == {"id": 3999, "name": "x"}


def test_an_id_is_no_feature_unless_the_fit_names_it():
    FRAME.assign(id=range(4000))[["id", "a", "b"]].to_parquet("t.parquet")
    for at, (fit, name) in enumerate([(tg.pca(FRAME.values, 1), "id"), (tg.pca(FRAME, 1), "a")]):
        tg.apply(fit, "t.parquet", f"{at}.parquet", id=[name])
        assert_allclose(pd.read_parquet(f"{at}.parquet").scores_0, fit.scores[:, 0])
    with pytest.raises(tg.InputError, match="has 2 columns, but 3 are needed"):
        tg.apply(tg.pca(np.eye(3), 1), "t.parquet", "o.parquet", id=["id"])


@pytest.mark.parametrize("ids", [b"=cmd()", pd.Categorical(["=cmd()"] * 4000)], ids=["binary", "category"])
def test_an_id_of_any_type_stays_text_in_a_spreadsheet(ids):
    tg.export(tg.pca(tg.read(FRAME.assign(id=ids), ["a", "b"]), 1), "o.csv", id="id")
    assert set(pd.read_csv("o.csv").id) == {"'=cmd()"}


@pytest.mark.parametrize("name", ["../x", "a/b", "zarr.json", "..", ".zattrs"])
def test_a_name_that_would_be_a_path_in_zarr_is_refused(name, tmp_path):
    with pytest.raises(tg.InputError, match="can't name an array"):
        tg.export(tg.pca(tg.read(FRAME.assign(**{name: 1}), ["a", "b"]), 1), "o.zarr", id=name)
    assert not any(tmp_path.iterdir())


def test_a_netcdf_file_that_does_not_fit_is_an_error_of_the_storage(tmp_path):
    np.save("x.npy", FRAME)
    tg.pca("x.npy", out="job")
    done = subprocess.run(
        [sys.executable, "-B", "-c", "import tallgrass as tg; tg.export('job', 'o.nc')"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_480, 20_480)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr.splitlines()[-1].endswith("File too large.")) == (1, True)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["job", "x.npy"]
