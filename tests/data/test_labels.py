"""Columns and grids are matched by label, and row labels are kept apart from the numbers."""

import anndata
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import tallgrass as tg

pytestmark = pytest.mark.filterwarnings("ignore")
RNG = np.random.default_rng(0)
TIMES = pd.date_range("2020-01-01", periods=12, name="time")
FIELD = xr.DataArray(
    RNG.normal(size=(12, 3, 4)), {"time": TIMES, "lat": [-10.1, 0, 10.1], "lon": [0, 5, 10, 15]}, name="sst"
)
ROWS = FIELD.values.reshape(12, -1)
FRAME = pd.DataFrame(
    RNG.normal(size=(30, 3)), pd.Index(7 * np.arange(30)[::-1] + 1000, name="id"), list("abc")
)
REARRANGED = {
    "reversed": lambda field: field.isel(lat=slice(None, None, -1)),
    "rolled": lambda field: field.roll(lon=1, roll_coords=True),
    "transposed": lambda field: field.transpose("lon", "time", "lat"),
    "renamed": lambda field: field.rename(lat="latitude").isel(latitude=[2, 0, 1]),
    "rounded": lambda field: field.assign_coords(lat=field.lat.astype("f4")),
}


def written(field, path):
    if path.suffix == ".zarr":
        field.to_zarr(path, consolidated=False)
    else:
        field.to_netcdf(path, engine="scipy" if path.suffix == ".cdf" else "h5netcdf")
    return path


@pytest.mark.parametrize("suffix", [".nc", ".cdf", ".zarr"])
@pytest.mark.parametrize("way", REARRANGED)
def test_fields_on_one_grid_are_stacked_by_coordinate(tmp_path, way, suffix):
    parts = FIELD[:5], REARRANGED[way](FIELD[5:])
    table = tg.read([written(part, tmp_path / f"{at}{suffix}") for at, part in enumerate(parts)])
    assert_array_equal(table, ROWS)
    assert_array_equal(table.coords["lat"], FIELD.lat)
    assert table.row_labels().equals(TIMES)


@pytest.mark.parametrize("way", REARRANGED)
def test_a_fit_meets_new_data_on_its_own_grid(tmp_path, way):
    ocean, y = FIELD.where((FIELD.lat != 0) | (FIELD.lon != 5)), RNG.normal(size=12)
    tg.pca(written(ocean, tmp_path / "a.nc"), 2, out=tmp_path / "job")
    pca, other = tg.load(tmp_path / "job"), REARRANGED[way]
    assert_array_equal(pca.coords["lon"], FIELD.lon)
    assert pca.row_labels().equals(TIMES)
    assert_allclose(pca.transform(other(ocean)), pca.scores)
    assert_allclose(pca.transform(other(ocean).isel(time=3)), pca.scores[3:4])
    uses = [
        tg.project(FIELD, 3).transform,
        tg.ppca(FIELD, 2).transform,
        tg.fit_gaussian(FIELD, "diagonal").logpdf,
        tg.mixture(FIELD, 1, "diagonal").predict_proba,
        tg.regress(FIELD, y, ridge=1.0).predict,
    ]
    for use in uses:
        assert_allclose(use(other(FIELD)), use(FIELD))
    areas = np.cos(np.radians(FIELD.lat + 30))
    assert_allclose(
        tg.pca(FIELD, 2, column_weights=areas[::-1]).scale,
        tg.pca(FIELD, 2, column_weights=areas.values[:, None]).scale,
    )


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (FIELD.rename("wind"), "different variables"),
        (FIELD.assign_coords(lon=[0, 5, 10, 20]), 'values of "lon" differ'),
        (FIELD[:, :2], "shapes"),
        (FIELD.assign_coords(depth=(("lat", "lon"), -ROWS[0].reshape(3, 4))), 'values of "depth" differ'),
    ],
)
def test_fields_that_differ_are_not_stacked(tmp_path, other, cause):
    first = FIELD.assign_coords(depth=(("lat", "lon"), ROWS[0].reshape(3, 4)))
    with pytest.raises(tg.InputError, match=cause):
        tg.read([written(first, tmp_path / "a.nc"), written(other, tmp_path / "b.nc")])


def test_other_units_and_a_late_time_and_other_shapes_are_refused(tmp_path):
    with pytest.raises(tg.InputError, match="degC"):
        tg.read([written(FIELD.assign_attrs(units=each), tmp_path / f"{each}.nc") for each in ("K", "degC")])
    late = FIELD.transpose("lat", "lon", "time")
    for source in (
        late,
        late.chunk(lat=1),
        written(late, tmp_path / "late.nc"),
        written(late.chunk(lat=1), tmp_path / "late.zarr"),
    ):
        with pytest.raises(tg.InputError, match='dim="time"'):
            assert tg.read(source).rows == 3
        assert_array_equal(tg.read(source, dim="time").replanned(5), ROWS)
    with pytest.raises(tg.InputError, match="shapes"):
        tg.pca(FIELD.values, 2).transform(FIELD.values.swapaxes(1, 2))
    with pytest.raises(tg.InputError, match="no named dimensions"):
        tg.read(ROWS, dim="time")


@pytest.mark.parametrize("time", ["scalar", "beside", "a dimension", "absent"])
def test_daily_files_are_a_row_each(tmp_path, time):
    for at in range(12):
        day = FIELD.isel(time=[at] if time == "a dimension" else at, drop=time != "scalar").to_dataset()
        written(
            day.assign_coords(time=TIMES[at : at + 1]) if time == "beside" else day, tmp_path / f"day{at}.nc"
        )
    table = tg.read(tmp_path / "day*.nc")
    assert_array_equal(table, ROWS)
    assert time == "absent" or table.row_labels().equals(TIMES)
    tg.pca(table, 2, out=tmp_path / "job")
    assert_allclose(tg.load(tmp_path / "job").scores, tg.pca(FIELD, 2).scores)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_genes_are_matched_by_name(tmp_path, form):
    counts = pd.DataFrame(
        RNG.poisson(1, (20, 4)) * 1.0, [f"cell{at}" for at in range(20)], ["CD4", "CD8A", "MS4A1", "LYZ"]
    )
    cells = anndata.AnnData(
        form(counts.values), counts[[]], counts.T[[]], layers={"twice": form(2 * counts.values)}
    )
    cells[:8].copy().write_h5ad(tmp_path / "1.h5ad")
    cells[8:, [3, 1, 0, 2]].copy().write_h5ad(tmp_path / "2.h5ad")
    cells.write_h5ad(tmp_path / "all")
    for source in (tmp_path / "*.h5ad", cells, anndata.read_h5ad(tmp_path / "all", backed="r")):
        assert_array_equal(tg.read(source, variable="twice"), 2 * counts)
        assert_array_equal(tg.read(source)[["LYZ", "x0"]], counts[["LYZ", "CD4"]])
        pca = tg.pca(source, 2)
        assert (pca.columns, pca.row_labels().tolist()) == (list(counts), list(counts.index))
        assert_allclose(pca.transform(tmp_path / "2.h5ad"), tg.pca(counts, 2).scores[8:], atol=1e-12)
    cells[:, :3].copy().write_h5ad(tmp_path / "3.h5ad")
    with pytest.raises(tg.InputError, match="LYZ"):
        tg.read(tmp_path / "*.h5ad")


@pytest.mark.parametrize("form", ["frame", "parquet", "feather", "store"])
def test_an_index_is_no_column_but_can_be_named(tmp_path, form):
    FRAME.to_parquet(tmp_path / "parquet")
    FRAME.to_feather(tmp_path / "feather")
    tg.ingest(tmp_path / "parquet", tmp_path / "store")
    source = FRAME if form == "frame" else tmp_path / form
    pca = tg.pca(source)
    assert (pca.columns, pca.row_labels().tolist()) == (list("abc"), FRAME.index.tolist())
    assert_array_equal(pca.components, tg.pca(FRAME.values).components)
    assert tg.regress(source, "a ~ .").names == ["Intercept", "b", "c"]
    assert_allclose(tg.regress(source, "a ~ id").coef, np.polyfit(FRAME.index, FRAME.a, 1)[::-1])
    tg.export(pca, tmp_path / "scores.csv", id="id")
    assert pd.read_csv(tmp_path / "scores.csv").id.tolist() == FRAME.index.tolist()


def test_row_labels_are_those_of_the_rows_that_are_kept(tmp_path):
    holed = FRAME.mask(FRAME > 1.2).rename_axis(None)
    holed.to_csv(tmp_path / "t.csv")
    holed.to_parquet(tmp_path / "t.parquet")
    for source in (holed, *tmp_path.iterdir()):
        assert tg.regress(tg.read(source, missing="drop"), "a ~ b").row_labels().equals(holed.dropna().index)
    assert (
        tg.read(holed.values, missing="drop").row_labels().tolist()
        == np.flatnonzero(holed.notna().all(axis=1)).tolist()
    )


def test_rows_whose_labels_are_in_another_order_are_refused(tmp_path):
    y = FRAME.a.sort_values()
    y.to_frame().to_parquet(tmp_path / "y.parquet")
    calls = [
        lambda: tg.regress(FRAME[["b"]], y),
        lambda: tg.lstsq(FRAME[["b"]], tmp_path / "y.parquet"),
        lambda: tg.regress(FRAME, "a ~ b", weights=y**2),
    ]
    for call in calls:
        with pytest.raises(tg.InputError, match="same row labels in different orders"):
            call()
    shuffled = FRAME.reset_index(drop=True).sample(frac=1, random_state=0)
    fit = tg.regress(shuffled[["b"]], shuffled.a, cov="cluster", groups=np.array(list("xyz") * 10))
    assert_allclose(fit.coef, np.polyfit(FRAME.b, FRAME.a, 1)[::-1])


def test_a_column_of_lists_is_a_term_for_each_element(tmp_path):
    frame = pd.DataFrame(
        {"emb": list(FRAME.values), "g": list("uv") * 15, "y": 100 + FRAME.values @ [1, 2, 3]}
    )
    frame.to_parquet(tmp_path / "t.parquet")
    for source in (frame, tmp_path / "t.parquet"):
        fit = tg.regress(source, "y ~ emb")
        assert fit.names == ["Intercept", "emb[0]", "emb[1]", "emb[2]"]
        assert_allclose(fit.coef, [100, 1, 2, 3])
        assert_allclose(fit.predict(source), frame.y)
        assert_allclose(tg.regress(source, "y ~ emb:g").coef, [100, 1, 1, 2, 2, 3, 3])
        assert_allclose(tg.regress(source, "y ~ emb[0] + emb[1] + I(emb[2] / 2)").coef, [100, 1, 2, 6])
        for formula, options in [("emb ~ y", {}), ("y ~ abs(emb)", {}), ("y ~ g", {"weights": "emb"})]:
            with pytest.raises(tg.InputError, match="holds lists"):
                tg.regress(source, formula, **options)
    with pytest.raises(tg.InputError, match="holds lists"):
        tg.regress(frame.assign(emb=FRAME.a.values), "y ~ emb + g").predict(frame)


@pytest.mark.parametrize(
    "levels",
    [
        pd.cut([5, 15, 150] * 4, [0, 10, 20, 1000]),
        pd.Categorical([2.5, 10.0, 1.5] * 4, [2.5, 10.0, 1.5]),
        pd.period_range("2020-11", periods=3, freq="M").tolist() * 4,
    ],
)
def test_levels_keep_their_spelling_and_their_order(levels):
    fit = tg.regress(pd.DataFrame({"g": levels, "y": [1, 3, 7] * 4}), "y ~ C(g)")
    assert fit.names[1:] == [f"C(g)[T.{str(level).removesuffix('.0')}]" for level in levels[1:3]]
    assert_allclose(fit.coef, [1, 2, 6])


TABLE = FRAME.reset_index(drop=True).assign(
    g=pd.Categorical(["low", "mid", "high"] * 10, ["low", "mid", "high"], True)
)
TABLE = TABLE.assign(t=list("pq") * 15, n=np.arange(30) % 7)
FORMS = {
    "Polars": lambda path: pl.from_pandas(TABLE).cast({"g": pl.Enum(TABLE.g.cat.categories.tolist())}),
    "lazy Polars": lambda path: FORMS["Polars"](path).lazy(),
    "Arrow": lambda path: pa.table(TABLE),
    "stream": lambda path: pa.table(TABLE).to_reader(7),
    "DuckDB": lambda path: duckdb.from_df(TABLE),
    "Parquet": lambda path: TABLE.to_parquet(path, row_group_size=7) or path,
    "Feather": lambda path: TABLE.to_feather(path) or path,
    "Feather 1": lambda path: TABLE.to_feather(path, version=1) or path,
    "dataset": lambda path: pyarrow.dataset.dataset(FORMS["Parquet"](path)),
    "filtered dataset": lambda path: pyarrow.dataset.dataset(
        pd.concat([TABLE, TABLE.assign(n=-1)]).to_parquet(path, index=False) or path
    ).filter(pyarrow.dataset.field("n") >= 0),
    "CSV": lambda path: TABLE.to_csv(path) or path,
    "store": lambda path: tg.ingest(TABLE, path),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_gives_the_same_fit_in_every_form(tmp_path, form):
    # Text has no order of levels, and DuckDB does not hand its own on.
    formula = "a ~ b + log(n + 1) + t + " + (
        "C(g, Treatment('low'))" if form in ("CSV", "store", "DuckDB") else "g"
    )
    fit, wanted = (tg.regress(each, formula, cov="HC1") for each in (FORMS[form](tmp_path / "t"), TABLE))
    assert sorted(fit.names) == sorted(wanted.names)
    assert_allclose(fit.stderr[np.argsort(fit.names)], wanted.stderr[np.argsort(wanted.names)], rtol=1e-12)
    assert_allclose(fit.coef[np.argsort(fit.names)], wanted.coef[np.argsort(wanted.names)], rtol=1e-12)


def test_a_dataset_of_plain_files_is_read_out_of_core_and_a_polars_series_is_a_vector(tmp_path):
    assert tg.read(FORMS["dataset"](tmp_path / "t")).locations == [str(tmp_path / "t")]
    assert_array_equal(np.asarray(tg.read(pl.Series("y", [1.0, 2]))), np.array([1.0, 2]), strict=True)


@pytest.mark.parametrize(
    "formula", ["Ozone ~ log(Solar.R)", 'Ozone ~ log(Q("Solar.R"))', 'Q("Ozone") ~ Q("x")']
)
def test_names_as_r_and_patsy_write_them(formula):
    x = RNG.normal(size=9)
    assert_allclose(
        tg.regress(pd.DataFrame({"Solar.R": np.exp(x), "x": x, "Ozone": 1 + 2 * x}), formula).coef, [1, 2]
    )
