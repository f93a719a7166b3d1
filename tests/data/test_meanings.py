"""A value means the same by every route: codes, dates, zones, text and gaps."""

import datetime as dt
import subprocess
import sys
import tracemalloc
import unicodedata

import anndata
import dask.array as da
import dask.dataframe as dd
import duckdb
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sparse
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import tallgrass as tg

CODES = ["1.1", "1.10", "01", "1"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(frame, name="t.csv", **options):
    getattr(pd.DataFrame(frame), f"to_{name.rpartition('.')[2]}")(name, index=False, **options)
    return name


def frame_of(table):
    return tg.fold(table, lambda frame: frame, lambda *two: pd.concat(two), frames=True)


def computed(source, expression):
    return np.asarray(tg.read(source).assign(value=expression)["value"]).tolist()


@pytest.fixture(params=["csv", "store", "late"])
def coded(request, small_parts):
    rng = np.random.default_rng(0)
    codes = ["1"] * 600 + CODES * 10 if request.param == "late" else CODES * 10
    frame = pd.DataFrame({"code": codes, "x": rng.normal(size=len(codes))})
    frame["y"] = frame.x + frame.code.map(CODES.index) + rng.normal(size=len(codes))
    return frame, tg.ingest(saved(frame), "store") if request.param == "store" else saved(frame)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + C(code)", {}),
        ("y ~ x | code", {}),
        ("y ~ x", {"absorb": "code"}),
        ("y ~ x", {"cov": "cluster", "groups": "code"}),
    ],
)
def test_codes_that_are_equal_as_numbers_stay_apart(coded, formula, options):
    frame, source = coded
    fit, peer = tg.regress(source, formula, out="job", **options), tg.regress(frame, formula, **options)
    assert fit.names == peer.names
    assert_allclose([fit.coef, fit.stderr], [peer.coef, peer.stderr])
    assert_allclose(tg.load("job").fitted, peer.fitted)
    ones = frame[frame.code == "1"]
    for new in (ones, saved(ones, "new.csv")):
        assert_allclose(fit.predict(new), peer.predict(ones))
    numbers = ones.astype({"code": int})
    if "groups" not in options:
        # The number 1 may have been written as 1 or as 01.
        with pytest.raises(tg.InputError, match='levels of "code" such as 01'):
            fit.predict(numbers)
    else:
        assert_allclose(fit.predict(numbers), peer.predict(ones))


def test_a_padded_number_is_a_number_where_it_is_computed_with():
    path = saved(
        {"month": ["01", "02", "11"] * 3, "price": ["1.50", "2.25", "3.00"] * 3, "y": np.arange(9) ** 2}
    )
    fit = tg.regress(path, "y ~ 1 + C(month)", where="month <= 6")
    assert (fit.names, fit.nobs) == (["Intercept", "C(month)[T.02]"], 6)
    assert tg.regress(path, "y ~ C(price)").names[1:] == ["C(price)[T.2.25]", "C(price)[T.3]"]


def test_leading_zeros_stay_in_a_store_and_in_a_partition():
    frame = pd.DataFrame({"id": ["007", "7", "12"] * 2, "x": np.arange(6.0) ** 2})
    store = tg.ingest(saved(frame), "store")
    frame.to_parquet("parts", partition_cols=["id"])
    frame[frame.id != "7"].to_parquet("others", partition_cols=["id"])
    assert frame_of(store).id.tolist() == frame_of("t.csv").id.tolist() == frame.id.tolist()
    tg.export("store", "again.parquet")
    assert pd.read_parquet("again.parquet").id.tolist() == frame.id.tolist()
    assert tg.regress("others", "x ~ 0 + C(id)", where="id < 99").names == ["C(id)[007]", "C(id)[12]"]


def test_na_among_country_codes_is_refused_until_na_settles_it():
    path = saved({"country": ["US", "NA", "DE"] * 3, "y": np.arange(9) ** 2})
    with pytest.raises(tg.InputError, match='line 3, column "country": NA could be'):
        tg.regress(path, "y ~ country", missing="drop")
    assert tg.regress(tg.read(path, na="NA"), "y ~ country", missing="drop").nobs == 6
    fit = tg.regress(tg.read(path, na=""), "y ~ country")
    assert_allclose(fit.predict(path), fit.fitted)


DAYS = pd.date_range("2024-03-29", periods=5, tz="UTC")


@pytest.mark.parametrize(
    "parts",
    [
        (DAYS.tz_localize(None), DAYS.tz_localize(None).as_unit("us")),
        (DAYS, DAYS.tz_convert("America/New_York").as_unit("ms")),
        (DAYS.tz_localize(None), DAYS.date),
        (DAYS.tz_localize(None), DAYS.strftime("%Y-%m-%dT%H:%M")),
    ],
)
def test_a_day_is_one_level_in_any_unit_and_zone(parts):
    for at, days in enumerate(parts):
        saved({"day": days, "y": np.arange(5.0) ** 2 + at}, f"{at}.parquet")
    fit = tg.regress("*.parquet", "y ~ 0 + C(day)")
    assert_allclose(fit.coef, np.arange(5) ** 2 + 0.5)
    assert_allclose(fit.predict(pd.read_parquet("1.parquet")), fit.coef)


def test_periods_and_intervals_are_named_as_pandas_names_them():
    months = pd.period_range("2020-01", periods=2, freq="M").repeat(3)
    saved({"month": months, "bin": pd.interval_range(0, 2).repeat(3), "y": np.arange(6) ** 2}, "t.parquet")
    wanted = "C(month)[T.2020-02] C(bin)[T.(1, 2]]"
    # In a process in which pandas has not made its types known to Arrow.
    script = "import tallgrass as tg\nfor x in 'month', 'bin':"
    script += " print(tg.regress('t.parquet', f'y ~ C({x})').names[1])"
    assert " ".join(subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()) == wanted
    for source in ("t.parquet", pq.read_table("t.parquet")):
        assert " ".join(tg.regress(source, f"y ~ C({each})").names[1] for each in ("month", "bin")) == wanted


@pytest.mark.parametrize(
    ("texts", "months"),
    [
        (["Wed 03/04/2024", "Thu 25/04/2024"], [4, 4]),
        (["Mon 03/04/2024"], [3]),
        (["01 02 2024", "13 02 2024"], [2, 2]),
        (["01/02/2024", "25/02/2024", "03/04/2024"], [2, 2, 4]),
        (["01/02/2024"] * 3000 + ["2/25/2024 1:30 PM"], [1] * 3000 + [2]),
        (["01-01-2024", "02-02-2024"], [1, 2]),
        (["01.02.2024", "2024/03/04", "June 5th, 2024", "5-Jul-2024", "2024年8月1日"], [2, 3, 6, 7, 8]),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_a_column_has_the_one_order_of_day_and_month_that_fits_it_all(texts, months, form, small_parts):
    frame = pd.DataFrame({"t": texts, "x": 1})
    assert computed(frame if form == "frame" else saved(frame, f"t.{form}"), "month(t)") == months


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["01/02/2024", "03/04/2024"], "line 2.*day or the month first"),
        (["25/02/2024", "02/25/2024"], "line 3.*does not have the day first"),
        (["01/02/24", "25/02/24"], "line 2.*name its format"),
        (["Jan 5 2024 10:00 EST"], "line 2.*is not a date"),
    ],
)
def test_dates_that_no_one_format_fits_are_refused_and_leave_nothing(texts, cause, tmp_path):
    with pytest.raises(tg.InputError, match=cause):
        tg.describe(saved({"t": texts, "x": 1}), where="month(t) > 1", out="job")
    assert not (tmp_path / "job").exists()


def test_times_keep_their_clock_and_meet_in_utc():
    texts = pd.DataFrame({"t": ["Mon Jan 15 2024 12:00:00 GMT-0500 (Eastern Standard Time)"]})
    assert computed(texts, "hours(t - datetime('2024-01-15T00:00Z'))") == [17]
    times = pd.to_datetime(["2024-01-16 03:00", "2038-07-01 16:00"], utc=True).tz_convert("America/New_York")
    frame = pd.DataFrame(
        {"t": times, "utc": times.tz_convert("UTC"), "naive": times.tz_localize(None), "x": 1}
    )
    for source in (frame, saved(frame, "t.parquet"), tg.ingest(frame, "store")):
        assert computed(source, "hours(t - date(t))") == computed(source, "hour(t)") == [22, 12]
        assert computed(source, "hours(t - utc)") == [0, 0]
        with pytest.raises(tg.InputError, match="in a zone against one without"):
            computed(source, "t - naive")


def test_dates_far_from_now_are_as_written():
    times = pa.array([dt.datetime(1500, 3, 1, 5), dt.datetime(9999, 12, 31, 23)], pa.timestamp("us"))
    pq.write_table(
        pa.table({"t": times}), "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert computed("t.parquet", "100 * year(t) + hour(t)") == [150005, 999923]
    rows = "values (date '2024-01-01', 1), (date 'infinity', 2), (date '-infinity', 3)"
    duckdb.sql(f"copy (select d, d::timestamp as t, x from ({rows}) v(d, x)) to 'd.parquet'")
    for name in "dt":
        assert np.asarray(tg.read("d.parquet", ["x"], where=f"{name} > '9999-01-01'")).tolist() == [[2]]


@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_a_filter_takes_any_text(form):
    decomposed = unicodedata.normalize("NFD", "Zoé")
    frame = pd.DataFrame(
        {"it's `s": 0, "s": ["O'Neil & Sons", decomposed, "Zoé", "a`b #1", " Al"], "it's": range(5)}
    )
    table = tg.read(frame if form == "frame" else saved(frame, f"t.{form}"))
    for condition, rows in {
        r"s != 'O\'Neil & Sons'": [1, 2, 3, 4],
        f"s != '{decomposed}'": [0, 3, 4],
        "(`it's` > 2) & ~(s == 'a`b #1')\n | (`it's` == 0)": [0, 4],
        "s == 'Al'": [4],
    }.items():
        assert table.where(condition).positions().tolist() == rows
    with pytest.raises(tg.InputError, match="can't be read"):
        table.where("`it's` > 1 #2")


def test_missing_text_drops_a_row_only_where_it_is_needed_as_a_level():
    frame = pd.DataFrame({"a": [1, 2, 3, None, 5, 7], "s": ["u", None, "w", "u", "u", "w"]})
    for source in (frame, saved(frame), saved(frame, "t.parquet")):
        table = tg.read(source, missing="drop")
        described = tg.describe(table)
        assert (described.rows, described.missing.tolist()) == (5, [0, 1])
        assert len(table["a"].array) == len(table.row_labels()) == len(frame_of(table)) == 5
        assert tg.regress(table, "a ~ s").dropped == 2


@pytest.mark.parametrize("opening", [{}, {"chunks": {}}, {"mask_and_scale": False}])
@pytest.mark.parametrize("scale", [1, 0.1, -0.1])
def test_an_opened_variable_is_missing_outside_its_valid_range(opening, scale):
    attrs = {"valid_range": np.int16([0, 1000])} | ({} if scale == 1 else {"scale_factor": scale})
    xr.DataArray(np.int16([0, -32000, 1000, 1001]), dims="t", name="v", attrs=attrs).to_netcdf("v.nc")
    with xr.open_dataset("v.nc", **opening) as dataset:
        for source in ("v.nc", dataset, dataset.v):
            assert_allclose(tg.read(source, missing="drop"), [0, 1000 * scale])


def test_a_valid_range_that_arithmetic_has_outdated_masks_nothing_in_silence():
    with pytest.raises(tg.InputError, match="outside its valid range"):
        tg.describe(xr.DataArray([-3.0, 2], attrs={"valid_min": 0}))


def test_the_fill_value_0_of_zarr_2_is_refused_until_na_settles_it():
    group = zarr.open_group("g.zarr", zarr_format=2)
    for name, values in {"v": [0.0, 2, 4, 6], "w": [1.0, 2, 4, 6]}.items():
        group.create_array(name, data=np.array(values), attributes={"_ARRAY_DIMENSIONS": ["t"]})
    with pytest.raises(tg.InputError, match="na=0"):
        tg.describe("g.zarr", variable="v")
    assert [tg.describe(tg.read("g.zarr", variable="v", na=na)).mean[0] for na in ("", 0)] == [3, 4]
    assert tg.describe("g.zarr", variable="w").mean == 3.25


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_an_array_that_has_grown_since_its_metadata_was_consolidated_is_whole(version):
    zarr.open_group("g.zarr", zarr_format=version).create_array("x", data=np.ones((60, 2)), chunks=(20, 2))
    zarr.consolidate_metadata("g.zarr")
    zarr.open_array("g.zarr/x").append(np.ones((40, 2)))
    for source in ("g.zarr", zarr.open_group("g.zarr")):
        assert tg.describe(source).count.tolist() == [100, 100]


def test_the_array_of_a_prepared_table_is_not_prepared_again():
    table = tg.read(np.random.default_rng(0).uniform(size=(30, 3))).log1p()
    for array in (table.array, table.array[:5]):
        with pytest.raises(tg.InputError, match="Pass the table itself"):
            tg.pca(table, 2).transform(array)


def test_a_backed_anndata_has_its_own_labels():
    obs = pd.DataFrame({"keep": np.arange(100) < 10}, map(str, range(100)))
    anndata.AnnData(np.ones((100, 2)), obs, pd.DataFrame(index=["a", "b"])).write_h5ad("a.h5ad")
    backed = anndata.read_h5ad("a.h5ad", backed="r")
    tg.describe(backed, out="job")
    backed.obs["keep"], backed.var_names = np.arange(100) > 8, ["c", "d"]
    found = tg.describe(backed, where="keep")
    assert (found.rows, found.columns) == (91, ["c", "d"])
    with pytest.raises(tg.StoreError, match="other input"):
        tg.describe(backed, out="job")


def test_a_category_of_anndata_0_7_goes_by_its_levels():
    anndata.AnnData(np.arange(3.0)[:, None]).write_h5ad("a.h5ad")
    with h5py.File("a.h5ad", "r+") as file:
        obs = file["obs"]
        levels = obs.create_dataset("__categories/leiden", data=["1", "10", "2"], dtype=h5py.string_dtype())
        obs.create_dataset("leiden", data=np.int8([1, 2, 0])).attrs["categories"] = levels.ref
        obs.attrs["column-order"] = ["leiden"]
    assert np.asarray(tg.read("a.h5ad", where="leiden == 1")).tolist() == [[2]]


def test_a_field_of_a_struct_is_not_taken_for_a_column_of_its_name():
    pq.write_table(pa.table({"a": [{"b": 0}, {"b": 0}], "a.b": [5, 6], "x": [1, 2]}), "t.parquet")
    assert np.asarray(tg.read("t.parquet", ["x"], where="`a.b` > 1")).tolist() == [[1], [2]]


def test_arrays_of_the_package_sparse_are_read():
    values = np.random.default_rng(0).poisson(0.3, (40, 3, 2)).astype(float)
    for source in (da.from_array(values, (15, 2, 2)).map_blocks(sparse.COO), sparse.COO(values)):
        assert tg.read(source).sparse
        assert_array_equal(tg.read(source), values.reshape(40, 6))


def test_a_number_is_the_name_of_a_state_that_is_a_whole_number():
    walk = tg.MarkovChain.random_walk(tg.read_graph([(1, 2), (2, 3), (3, 4), (4, 5)], directed=False))
    named = tg.MarkovChain(pd.DataFrame(walk.P.toarray(), columns=range(1, 6)))
    for chain in (walk, named):
        assert_allclose(chain.hitting_times([3]), [4, 3, 0, 3, 4])
        assert_allclose(chain.distribution(1, 1), [0, 1, 0, 0, 0])
        with pytest.raises(tg.InputError, match="by their numbers"):
            chain.hitting_times([0])


@pytest.mark.parametrize("form", [lambda each: each, lambda each: dd.from_pandas(each, 2, sort=False)])
def test_rows_are_paired_by_position_only_where_their_labels_allow_it(form):
    x = pd.DataFrame({"x": np.arange(8.0) % 5}, pd.date_range("2024-01-01", periods=8))
    y = 2 * x.x
    y.to_csv("y.csv", index_label="")
    for given in (y.reset_index(drop=True), y.to_numpy(), "y.csv", tg.read(y.shift(1, "D"), index=False)):
        assert_allclose(tg.regress(form(x), given).coef, [0, 2], atol=1e-12)
    for predictors, given, cause in [
        (x, y.shift(1, "D"), "different row labels"),
        (x.reset_index(drop=True), y.reset_index(drop=True).sort_values(), "in different orders"),
    ]:
        with pytest.raises(tg.InputError, match=cause):
            tg.regress(form(predictors), form(given))


@pytest.mark.parametrize(
    "dates",
    [
        pd.date_range("2024-01-01", periods=4),
        pd.date_range("2024-01-01", periods=4).date,
        pd.period_range("2024-01", periods=4, freq="M"),
        ["2024-01", "2024-02", "2024-03", "2024-04"],
    ],
)
def test_a_field_with_its_dates_last_is_refused_until_dim_settles_it(dates):
    field = xr.DataArray(np.ones((3, 2, 4)), {"t": dates}, ("lat", "lon", "t"))
    with pytest.raises(tg.InputError, match='dim="t" or dim="lat"'):
        tg.read(field)
    assert [tg.read(field, dim=dim).rows for dim in ("t", "lat")] == [4, 3]


def test_units_that_differ_in_letter_case_are_refused_until_units_settles_it():
    for at, units in enumerate(["", "mW", "MW"]):
        xr.DataArray([1.0, 2], dims="t", name="v", attrs={"units": units}).to_netcdf(f"{at}.nc")
    with pytest.raises(tg.InputError, match=r'"mW".*"MW"'):
        tg.read("*.nc")
    assert tg.read("*.nc", units="MW").rows == 6


def test_a_function_of_several_rows_is_refused_though_the_first_rows_are_alike():
    with pytest.raises(tg.InputError, match="depends on the other rows"):
        tg.read(np.r_[np.zeros((20, 2)), np.eye(2)]).map(lambda block: block - block.mean(0))


def test_a_name_cannot_steer_the_terminal():
    with pytest.raises(tg.InputError) as caught:
        tg.pca(pd.DataFrame({"\x1b[31mred": ["a"]}))
    assert r'"\x1b[31mred"' in str(caught.value)


def test_empty_lines_take_little_memory(tmp_path, one_thread):
    (tmp_path / "t.csv").write_bytes(b"a,b\n1,2\n" + b"\n" * 32_000_000 + b"3,x\n")
    tracemalloc.start()
    try:
        assert np.asarray(tg.read("t.csv")["a"]).tolist() == [1, 3]
        assert tracemalloc.get_traced_memory()[1] < 250e6
    finally:
        tracemalloc.stop()
    with pytest.raises(tg.InputError, match="line 32000003"):
        tg.pca("t.csv")
