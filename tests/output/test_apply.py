"""`save`, `apply`, and results on their coordinates."""

import json

import anndata
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.data import block_tasks
from tallgrass.output import apply

RNG = np.random.default_rng(0)
TRAIN = pd.DataFrame(
    {"a": RNG.uniform(1, 2, 400), "b": RNG.normal(size=400), "g": RNG.choice(["u", "v"], 400)}
)
TRAIN["y"] = TRAIN.a - TRAIN.b + RNG.normal(size=400)
NEW = TRAIN.drop(columns="y").assign(id=[f"{at:04}" for at in range(400)], n=range(400))
NEW.loc[3, "a"], NEW.loc[150, "g"], NEW.loc[399, "a"] = np.nan, "unseen", -1
KNOWN = ~NEW.index.isin([3, 150, 399])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(block_tasks, "_LEAST_BLOCK_BYTES", 1 << 11)
    monkeypatch.chdir(tmp_path)
    NEW.to_parquet("new.parquet", row_group_size=50)
    NEW.to_csv("new.csv", index=False)


@pytest.fixture
def fit():
    tg.regress(TRAIN, "y ~ log(a) + b + g").save("model")
    return tg.load("model")


def written(name):
    if name.endswith(".zarr"):
        return xr.open_zarr(name, consolidated=False).to_dataframe()
    return pd.read_csv(name, dtype={"id": str}) if name.endswith(".csv") else pd.read_parquet(name)


@pytest.mark.parametrize("source", ["new.parquet", "new.csv"])
@pytest.mark.parametrize("output", ["p.parquet", "p.csv", "p.zarr"])
def test_each_row_gives_a_row_with_its_ids(fit, source, output):
    done = tg.apply("model", source, output, id=["id", "n"])
    frame = written(output)
    assert (done.rows, done.missing, done.dropped) == (400, 3, 0)
    assert list(frame.id) == list(NEW.id)
    assert frame.n.dtype == np.int64
    assert_array_equal(frame.prediction.isna(), ~KNOWN)
    assert_allclose(frame.prediction[KNOWN], fit.predict(NEW[KNOWN]), rtol=1e-13)


def test_rows_that_are_left_out_are_counted_and_the_rest_numbered(fit):
    done = tg.apply(fit, "new.parquet", "p.parquet", where="n >= 100", missing="drop")
    assert (done.rows, done.filtered, done.dropped, done.missing) == (298, 100, 2, 0)
    assert_array_equal(written("p.parquet").row, NEW.n[KNOWN & (NEW.n >= 100)])
    with pytest.raises(tg.InputError, match='row 3, column "a"'):
        tg.apply(fit, "new.parquet", "q.parquet", missing="error", where="n < 100")


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (lambda rows: tg.pca(rows, 1), "transform"),
        (lambda rows: tg.svd(rows, 1), "transform"),
        (lambda rows: tg.ppca(rows, 1), "transform"),
        (lambda rows: tg.project(rows, 3), "transform"),
        (lambda rows: tg.mixture(rows, 2), "predict"),
        (tg.fit_gaussian, "logpdf"),
    ],
)
def test_every_model_is_applied_as_its_method_would(model, method):
    fit = model(tg.read(TRAIN).assign(c="a * b")[["a", "c"]])
    fit.save("model")
    tg.apply("model", "new.parquet", "p.parquet")
    frame, wanted = written("p.parquet"), getattr(fit, method)(NEW, missing="drop")
    assert frame.loc[3].isna().all()
    assert_allclose(frame.dropna().squeeze(), np.squeeze(wanted), rtol=1e-13)


def test_float32_and_ids_that_are_lists_are_kept():
    frame = TRAIN[["a", "b"]].astype(np.float32).assign(box=[[at, 1] for at in range(400)])
    frame.to_parquet("t.parquet")
    tg.apply(tg.pca(frame[["a", "b"]]), "t.parquet", "s.parquet", id="box")
    table = pq.read_table("s.parquet")
    assert table["box"].to_pylist() == list(frame.box)
    assert [str(table[f"scores_{at}"].type) for at in (0, 1)] == ["float"] * 2


def test_the_same_call_resumes_and_then_does_nothing(fit, tmp_path, monkeypatch, two_workers):
    tg.apply(fit, "new.parquet", "whole.parquet", id="id", client=two_workers)
    computed, compute = [], apply._Writing._computed

    def counted(self, block, dtype):
        if block.start == 350 and 350 not in failed:
            failed.append(350)
            raise KeyboardInterrupt
        computed.append(block.start)
        return compute(self, block, dtype)

    failed = []
    monkeypatch.setattr(apply._Writing, "_computed", counted)
    with pytest.raises(KeyboardInterrupt):
        tg.apply(fit, "new.parquet", "p.parquet", id="id")
    assert not (tmp_path / "p.parquet").exists()
    for _ in range(2):
        tg.apply(fit, "new.parquet", "p.parquet", id="id")
    assert 8 <= len(computed) <= 9
    assert (tmp_path / "p.parquet").read_bytes() == (tmp_path / "whole.parquet").read_bytes()
    assert not list(tmp_path.glob(".p.parquet.job/_work/steps/*/answers*/*"))


def test_a_file_is_replaced_only_when_asked(fit, tmp_path):
    (tmp_path / "mine.csv").write_text("mine")
    with pytest.raises(tg.InputError, match="exists"):
        tg.apply(fit, "new.csv", "mine.csv")
    with pytest.raises(tg.InputError, match="the job's input"):
        tg.apply(fit, "new.csv", "new.csv", overwrite=True)
    tg.apply(fit, "new.csv", "p.csv")
    other = tg.regress(TRAIN, "y ~ b")
    with pytest.raises(tg.StoreError, match="overwrite"):
        tg.apply(other, "new.csv", "p.csv")
    (tmp_path / "p.csv").write_text("edited")
    with pytest.raises(tg.InputError, match="exists"):
        tg.apply(fit, "new.csv", "p.csv")
    assert [(tmp_path / name).read_text() for name in ("mine.csv", "p.csv")] == ["mine", "edited"]
    assert tg.apply(other, "new.csv", "p.csv", overwrite=True).missing == 0
    (tmp_path / "p.csv").unlink()
    assert tg.apply(fit, "new.csv", "p.csv").missing == 3


def test_the_command_line_prepares_fits_and_applies(capsys):
    TRAIN.to_csv("train.csv", index=False)
    steps = ["--assign", "c = a * a", "--assign", "d=c+1", "--where", "g == 'u'", "--columns", "a,c,d"]
    assert (
        main(
            [
                "pca",
                "train.csv",
                *steps,
                "--normalize",
                "3",
                "--log1p",
                "--select",
                "a,d",
                "--out",
                "job",
                "--json",
            ]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["filtered"] == (TRAIN.g != "u").sum()
    assert main(["apply", "job", "train.csv", "train.csv", "s.csv", "--id", "g"]) == 0
    rows = np.column_stack([TRAIN.a, TRAIN.a**2, TRAIN.a**2 + 1])
    rows = np.log1p(3 * rows / rows.sum(axis=1, keepdims=True))[:, [0, 2]]
    assert_allclose(
        written("s.csv")[400:][["scores_0", "scores_1"]],
        tg.pca(rows[TRAIN.g == "u"]).transform(rows),
        atol=1e-12,
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: tg.pca(TRAIN[["a", "b"]], keep=["scores"], out="job"),
        lambda: tg.Gaussian([0, 1], [2, 3]),
        lambda: tg.pagerank([(0, 1), (1, 2)]),
        lambda: tg.map(abs, range(-3, 3)),
        lambda: tg.sample_glm(TRAIN, "y ~ a", "gaussian", chains=8, draws=200),
    ],
)
def test_any_result_is_saved_alone(make, tmp_path):
    result = make()
    for _ in range(2):
        result.save("model")
    loaded = tg.load("model")
    assert loaded.to_dict() == result.to_dict()
    assert main(["verify", "model"]) == main(["show", "model"]) == main(["status", "model"]) == 0
    assert (tmp_path / "model" / "scores").exists() == hasattr(result, "top")
    if hasattr(result, "draws"):
        assert_array_equal(loaded["coef"], result["coef"])
    with pytest.raises(tg.StoreError, match="another result"):
        tg.Gaussian([5], [1]).save("model")
    tg.Gaussian([5], [1]).save("model", overwrite=True)
    assert tg.load("model").mean == 5


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    with pytest.raises(tg.StoreError, match="left alone"):
        tg.Gaussian([5], [1]).save(tmp_path, overwrite=True)


@pytest.fixture
def field():
    coords = {"time": pd.date_range("2000", periods=30), "lon": [180.0, 0, 90], "lat": [10.0, -10]}
    return xr.DataArray(RNG.normal(size=(30, 3, 2)), coords)


@pytest.mark.parametrize("time", [0, 7])
def test_cells_with_gaps_are_named_or_left_out(field, time):
    field[time, 2, 1] = field[:, 0, 0] = np.nan
    with pytest.raises(tg.InputError, match=r"1 of the cells .*lon=90, lat=-10.*drop_cells=True"):
        tg.pca(field, 2)
    fit = tg.pca(field, 2, drop_cells=True)
    assert_allclose(fit.scores, tg.pca(field.values.reshape(30, 6)[:, 1:5], 2).scores)
    assert fit.to_xarray().components.sel(lon=90, lat=-10).isnull().all()


def test_results_come_on_their_coordinates(field):
    fit = tg.pca(field, 2, where="time >= '2000-01-11'")
    dataset = fit.to_xarray()
    assert dataset.scores.dims == ("time", "component")
    assert_array_equal(dataset.time, field.time[10:])
    xr.testing.assert_allclose(dataset["mean"], field[10:].mean("time"))
    xr.testing.assert_allclose(tg.describe(field).to_xarray().sd, field.std("time", ddof=1))
    fit.save("model")
    xr.testing.assert_equal(tg.load("model").to_xarray(), dataset.drop_dims("time"))
    named = tg.regress(TRAIN, "y ~ a").to_xarray()
    assert list(named.term.values) == ["Intercept", "a"]
    assert_allclose(named.fitted + named.residuals, TRAIN.y)


def test_a_map_has_north_up_and_east_to_the_right(field):
    fit = tg.pca(field, 1)
    (axes,) = (each for each in fit.plot().axes if each.get_ylabel() == "lat")
    assert axes.get_xlabel() == "lon"
    assert axes.get_ylim() == (-20, 20)
    (mesh,) = axes.collections
    corners = mesh.get_coordinates()
    centres = ((corners[1:, 1:] + corners[:-1, :-1]) / 2).reshape(-1, 2)
    component = fit.to_xarray().components[0]
    assert_allclose(mesh.get_array().ravel(), [component.sel(lon=x, lat=y) for x, y in centres])


def test_a_store_that_holds_the_input_or_a_job_is_never_replaced():
    zarr.open_group("d.zarr").create_array("X", data=TRAIN[["a", "b"]].to_numpy())
    fit = tg.pca("d.zarr/X", out="job.zarr")
    for output, message in (("d.zarr", "the job's input"), ("job.zarr", "a job's folder")):
        with pytest.raises(tg.InputError, match=message):
            tg.apply(fit, "d.zarr/X", output, overwrite=True)
        with pytest.raises(tg.InputError, match=message):
            tg.export(fit, output, overwrite=True)


def test_ingest_chooses_its_columns_before_the_steps():
    TRAIN.to_csv("t.csv", index=False)
    assert main(["ingest", "t.csv", "--columns", "a,y", "--normalize", "1", "--out", "t.zarr"]) == 0
    assert_allclose(np.sum(tg.read("t.zarr"), axis=1), 1)


def test_times_with_a_zone_are_exported_in_utc():
    frame = TRAIN[["a", "b"]].set_index(pd.date_range("2020", periods=400, tz="Asia/Tokyo", name="time"))
    tg.export(tg.pca(frame), "a.nc")
    with xr.open_dataset("a.nc") as stored:
        assert stored.time[0] == np.datetime64("2019-12-31T15:00")


def test_an_input_is_not_replaced_through_its_folder_or_a_link(tmp_path):
    (tmp_path / "parts").mkdir()
    TRAIN[["a", "b"]].to_parquet("parts/1.parquet")
    (tmp_path / "link.parquet").symlink_to("parts/1.parquet")
    fit = tg.pca("parts")
    with pytest.raises(tg.InputError, match="the job's input"):
        tg.export(fit, "parts/1.parquet", overwrite=True)
    for source in ("parts", "link.parquet"):
        with pytest.raises(tg.InputError, match="the job's input"):
            tg.apply(fit, source, "parts/1.parquet", overwrite=True)


def test_a_lone_missing_answer_is_no_empty_line(fit):
    tg.apply(fit, "new.csv", "p.csv")
    assert_array_equal(written("p.csv").prediction.isna(), ~KNOWN)


def test_a_new_text_file_is_read_as_the_fits_was(tmp_path):
    frame = TRAIN.assign(g=RNG.choice(["1", "2", "A"], 400), a=RNG.integers(1000, 9999, 400))
    new = frame[frame.g != "A"]
    for name, rows in (("t.csv", frame), ("n.csv", new)):
        rows.assign(a=rows.a.map("{:,}".format).str.replace(",", "."), y=rows.y.round().astype(int))[
            ["a", "g", "y"]
        ].to_csv(name, sep=";", index=False)
    fit = tg.regress(tg.read("t.csv", decimal=",").assign(z="a * (g == 'A')"), "y ~ a + z + C(g)")
    assert tg.apply(fit, "n.csv", "p.parquet", where="a > 0").missing == 0
    assert_allclose(written("p.parquet").prediction, np.asarray(fit.fitted)[frame.g != "A"])


def test_cells_are_applied_to_by_their_layer_with_their_own_ids():
    obs = pd.DataFrame({"batch": pd.Categorical([1, 2] * 200)}, [f"c{at}" for at in range(400)])
    values = TRAIN[["a", "y"]].abs().to_numpy()
    anndata.AnnData(7 * values, obs, layers={"counts": values}).write_h5ad("c.h5ad")
    anndata.AnnData(values, obs).write_h5ad("plain.h5ad")
    fit = tg.pca(tg.read("c.h5ad", variable="counts").log1p(), 1)
    tg.apply(fit, "c.h5ad", "p.parquet", id=["_index", "x0"], where="batch == 2")
    assert list(written("p.parquet")["_index"]) == list(obs.index[1::2])
    assert_allclose(
        written("p.parquet")[["x0", "scores_0"]], np.column_stack([values[:, 0], fit.scores])[1::2]
    )
    with pytest.raises(tg.InputError, match="gives X"):
        fit.transform("plain.h5ad")


def test_weights_go_by_their_coordinates_in_a_file_and_under_a_longer_name(field):
    weights = xr.DataArray([1.0, 3.0], {"lat": field.lat}, name="w")
    weights[::-1].to_netcdf("w.nc")
    for given in ("w.nc", weights[::-1].rename(lat="latitude")):
        assert_array_equal(
            tg.pca(field, 1, column_weights=given).scale, tg.pca(field, 1, column_weights=weights).scale
        )


def test_labels_that_netcdf_lacks_are_exported_as_text():
    tg.export(
        tg.pca(TRAIN[["a", "b"]].set_index(pd.period_range("2000", periods=400, freq="M", name="y/m"))),
        "a.nc",
    )
    with xr.open_dataset("a.nc") as stored:
        assert stored.y_m[1] == "2000-02"
