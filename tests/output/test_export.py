import csv

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.engine.results import arrays


@pytest.fixture
def frame(monkeypatch):
    monkeypatch.setattr(arrays, "_BATCH_VALUES", 100)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b", "y"])
    frame.loc[[0, 77, 199], "a"] = np.nan
    return frame.assign(
        code=[f"{at:05}" for at in range(200)], key=2**60 + np.arange(200), small=np.arange(200) * 2
    )


@pytest.mark.parametrize("id", ["code", "key", "small"])
@pytest.mark.parametrize("form", ["csv", "parquet", "frame"])
def test_scores_carry_their_ids_and_source_rows(frame, form, id, tmp_path):
    source = frame if form == "frame" else tmp_path / f"in.{form}"
    if form != "frame":
        getattr(frame, f"to_{form}")(source, index=False)
    pca = tg.pca(tg.read(source, ["a", "b"], "drop").replanned(30), out=tmp_path / "job")
    tg.export(pca if form == "frame" else tmp_path / "job", tmp_path / "out.parquet", id=id)
    found, kept = pd.read_parquet(tmp_path / "out.parquet"), frame.dropna()
    assert list(found) == [id, "row", "scores_0", "scores_1"]
    assert (found[id].tolist(), found.row.tolist()) == (kept[id].tolist(), kept.index.tolist())
    assert_allclose(found.iloc[:, 2:], (kept[["a", "b"]] - pca.mean) @ pca.components.T)


@pytest.mark.parametrize("id", ["key", "small"])
def test_rows_are_those_of_the_file_behind_an_ingested_store(frame, id, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame.to_csv("in.csv", index=False)
    tg.ingest("in.csv", "store", missing="drop")
    fit = tg.regress("store", "y ~ a + b", out="job")
    assert main(["export", "job", "out.csv", "--id", id]) == main(["export", "job", "residuals.npy"]) == 0
    found, kept = pd.read_csv("out.csv"), frame.dropna()
    assert (found[id].tolist(), found.row.tolist()) == (kept[id].tolist(), kept.index.tolist())
    assert_allclose(found.fitted + found.residuals, kept.y)
    assert_array_equal(np.load("residuals.npy"), fit.residuals)


def test_formulas_stay_text_in_a_csv(tmp_path):
    tg.export(tg.pagerank([("=1+1", "@x"), ("@x", "-7"), ("-7", "a,b")]), tmp_path / "ranks.csv")
    assert {row[0] for row in csv.reader((tmp_path / "ranks.csv").open())} == {
        "node",
        "'=1+1",
        "'@x",
        "-7",
        "a,b",
    }
    frame = pd.DataFrame({"=id": ["+cmd", "b", "c"], "x": [1.0, 2, 4]})
    tg.export(tg.pca(tg.read(frame, ["x"])), tmp_path / "scores.csv", id="=id")
    assert [row[0] for row in csv.reader((tmp_path / "scores.csv").open())] == ["'=id", "'+cmd", "b", "c"]


def test_draws_become_a_row_each(tmp_path):
    samples = tg.sample(tg.Model(lambda x: -(x**2).sum(axis=1) / 2, 2, lambda x: -x), 70, 150)
    tg.export(samples, tmp_path / "draws.parquet")
    found = pd.read_parquet(tmp_path / "draws.parquet")
    assert_array_equal(found[["x_0", "x_1"]], samples["x"].compute()[found.chain, found.draw])
    assert len(found) == 70 * 150


def test_nothing_is_overwritten_or_left_half_written(frame, tmp_path):
    frame.to_csv(source := tmp_path / "in.csv")
    before, pca = source.read_bytes(), tg.pca(tg.read(source, ["b", "y"]))
    for path, options, cause in [
        (source, {}, "exists"),
        (source, {"overwrite": True}, "input"),
        (tmp_path / "a.csv", {"id": "cod"}, 'Did you mean "code"'),
        (tmp_path / "a.csv", {"fields": ["u"]}, "among"),
        (tmp_path / "a.xlsx", {}, "must end in"),
        (tmp_path / "no" / "a.csv", {}, "folder"),
    ]:
        with pytest.raises(tg.InputError, match=cause):
            tg.export(pca, path, **options)
    assert (list(tmp_path.iterdir()), source.read_bytes()) == ([source], before)
