"""`where`, `assign`, `map`, `normalize` and `log1p`, against pandas and NumPy."""

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import tallgrass as tg
from tallgrass.data import block_tasks
from tallgrass.data.sources import columnar

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "a": RNG.normal(size=600),
        "b": RNG.uniform(1, 2, 600),
        "month": np.repeat(np.arange(1, 13), 50),
        "origin": RNG.choice(["JFK", "LGA", "EWR"], 600),
        "day": pd.date_range("2012-12-20", periods=600, freq="7h"),
        "flag": RNG.random(600) < 0.5,
        "gap": np.where(RNG.random(600) < 0.2, np.nan, RNG.normal(size=600)),
    }
)
FRAME["y"] = FRAME.a + 2 * FRAME.b + RNG.normal(size=600)
COUNTS = RNG.poisson(0.4, (300, 20)).astype(float) * (RNG.random((300, 1)) < 0.95)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(block_tasks, "_LEAST_BLOCK_BYTES", 1 << 11)


@pytest.fixture(params=["frame", "parquet", "csv", "partitions", "ingested"])
def source(request, tmp_path, small_parts):
    if request.param == "frame":
        return FRAME
    if request.param in ("csv", "ingested"):
        FRAME.to_csv(tmp_path / "t.csv", index=False)
        if request.param == "csv":
            return tmp_path / "t.csv"
        FRAME.fillna(-999).to_csv(tmp_path / "t.csv", index=False)
        tg.ingest(tmp_path / "t.csv", tmp_path / "t.zarr")
        return tg.read(tmp_path / "t.zarr", na=-999)
    options = {"row_group_size": 37} if request.param == "parquet" else {"partition_cols": ["month"]}
    FRAME.to_parquet(tmp_path / "t.parquet", **options)
    return tmp_path / "t.parquet"


def normalized(counts, total=1e4):
    return counts * total / np.maximum(counts.sum(axis=1, keepdims=True), 1e-300)


CONDITIONS = {
    "month <= 6 and origin in ['JFK', 'LGA']": (FRAME.month <= 6) & (FRAME.origin != "EWR"),
    "month == 3 | a > 1 & ~flag": (FRAME.month == 3) | ((FRAME.a > 1) & ~FRAME.flag),
    "2 < month <= 4 or not origin != 'EWR'": FRAME.month.isin([3, 4]) | (FRAME.origin == "EWR"),
    "month not in (1, 12)": FRAME.month.between(2, 11),
    "flag": FRAME.flag,
    "gap > 0": FRAME.gap > 0,
    "not gap > 0": FRAME.gap <= 0,
    "isna(gap) or gap < -1": ~(FRAME.gap >= -1),
    "day >= '2013-03-01' and day < 'April 2, 2013'": FRAME.day.between("2013-03-01", "2013-04-02", "left"),
    "day == '2012-12-27'": FRAME.day == "2012-12-27",
    "year(day) == 2012 or month(day) == 2 and weekday(day) < 2": (FRAME.day.dt.year == 2012)
    | ((FRAME.day.dt.month == 2) & (FRAME.day.dt.weekday < 2)),
    "day(day) == 3 and hour(day) > 5": (FRAME.day.dt.day == 3) & (FRAME.day.dt.hour > 5),
    "date(day) + 30 < date('01/02/2013', '%d/%m/%Y')": FRAME.day < "2013-01-02",
    "clip(a, -1, 1) * where(flag, 1, -1) > 0.5": FRAME.a * np.where(FRAME.flag, 1, -1) > 0.5,
}


def test_a_filter_keeps_the_rows_that_pandas_keeps(source):
    table = tg.read(source)
    for condition, wanted in CONDITIONS.items():
        assert_allclose(table.where(condition)["a"], FRAME.a[wanted], rtol=1e-15, err_msg=condition)


@pytest.mark.slow
def test_a_fit_is_that_of_the_prepared_frame_and_counts_the_rest(source, tmp_path):
    table = tg.read(source).assign(r="a / b", s="r + gap", late="day - date('2013-01-01')")
    fit = tg.regress(table, "y ~ s + late + origin", where="month > 2", missing="drop", out=tmp_path / "job")
    frame = FRAME.assign(
        s=FRAME.a / FRAME.b + FRAME.gap, late=(FRAME.day - pd.Timestamp("2013")) / pd.Timedelta(days=1)
    )
    peer = tg.regress(frame[frame.month > 2], "y ~ s + late + origin", missing="drop")
    assert_allclose(fit.coef, peer.coef, rtol=1e-9)
    assert (fit.nobs, fit.dropped, fit.filtered) == (peer.nobs, peer.dropped, 100)
    loaded = tg.load(tmp_path / "job")
    assert_allclose((fit if source is FRAME else loaded).residuals, peer.residuals, atol=1e-9)
    # Every row is predicted, from new data that has no response.
    new = FRAME.dropna().drop(columns="y")
    assert_allclose(loaded.predict(new), peer.predict(frame.dropna()), rtol=1e-9)


@pytest.mark.parametrize(
    "job",
    [
        lambda data, **more: tg.pca(data, 2, method="randomized", tol=1e-10, **more).explained_variance,
        lambda data, **more: tg.svd(data, **more).u,
        lambda data, **more: tg.qr(data, **more).q,
        lambda data, **more: tg.pinv(data, **more),
        lambda data, **more: tg.project(data, 2, **more).array,
        lambda data, **more: tg.power_iteration(data, gram=True, **more).values,
        lambda data, **more: tg.fit_gaussian(data, "diagonal", **more).cov,
        lambda data, **more: tg.describe(data, **more).sd,
        lambda data, **more: tg.ppca(data, 1, **more).scores,
        lambda data, **more: tg.regress(data, "y ~ a + b", ridge=[1, 30, 900], **more).cv_errors,
        lambda data, **more: tg.bayes_regress(data, "y ~ a", **more).mean,
        lambda data, **more: tg.mixture(data, 1, **more).means,
        lambda data, **more: tg.fold(data, lambda block: block.sum(axis=0), **more),
        lambda data, **more: tg.fold(data, lambda frame: frame.a.sum(), frames=True, **more),
    ],
)
def test_every_operation_takes_where(job, tmp_path):
    FRAME.to_parquet(tmp_path / "t.parquet", row_group_size=37)
    ours = job(tg.read(tmp_path / "t.parquet", ["a", "b", "y"]), where="month > 7 and origin != 'JFK'")
    assert_allclose(ours, job(FRAME.query("month > 7 and origin != 'JFK'")[["a", "b", "y"]]), atol=1e-8)


def test_ingest_graphs_and_own_operations_take_a_filter(tmp_path):
    stored = tg.ingest(FRAME[["a", "origin", "month"]], tmp_path / "t.zarr", where="month == 2")
    assert_array_equal(stored.where("origin == 'JFK'")["a"], FRAME.query("month == 2 and origin == 'JFK'").a)
    assert tg.load(tmp_path / "t.zarr").rows == 50

    (tmp_path / "e.csv").write_text("source,target,weight\na,b,1\nb,c,5\nc,d,7\n")
    assert sorted(tg.pagerank(tg.read(tmp_path / "e.csv", where="weight > 2")).nodes) == ["b", "c", "d"]

    @tg.operation
    def rows(run, data: tg.Table):
        return [run.fold("n", data.where(each), len) for each in ("a > 0", "a <= 0")]

    wanted = [len(FRAME.query(f"flag and {each}")) for each in ("a > 0", "a <= 0")]
    assert rows(tg.read(FRAME, ["a"]), where="flag", out=tmp_path / "job") == wanted


@pytest.mark.parametrize("kind", [np.asarray, list, pd.Series, da.from_array])
def test_a_mask_chooses_rows(kind):
    fit = tg.lstsq(FRAME[["a", "b"]].to_numpy(), FRAME.y.to_numpy(), where=kind(FRAME.flag.to_numpy()))
    some = FRAME[FRAME.flag]
    assert_allclose(fit.coef, np.linalg.lstsq(some[["a", "b"]], some.y)[0])
    assert (fit.rows, fit.filtered, fit.dropped) == (len(some), 600 - len(some), 0)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("month = 6", "can't be read"),
        ("month == '6'", "compares text with a column of numbers"),
        ("origin == 3", "not a real number"),
        ("origin > 'F'", "is not a date"),
        ("day > 2013", "for a number"),
        ("day > '01/02/2013'", "day or the month first"),
        ("mnoth > 1", 'no column "mnoth"'),
        ("a + 1", "needs a condition"),
        ("a > center(b)", "needs a mean"),
        ("__import__('os').getcwd() == origin", "may not hold"),
        ("1 > 0", "uses no column"),
        ("-" * 400 + "a > 0", "nest|can't be read"),
        ("month > 12", "No row"),
        (np.arange(600), "True or False for each row"),
        (np.ones(599, bool), "599"),
    ],
)
def test_a_faulty_condition_is_refused(condition, message):
    with pytest.raises(tg.InputError, match=message):
        tg.pca(tg.read(FRAME, ["a", "b"]), where=condition)


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y", "%Y-%m-%dT%H:%M:%SZ"]
)
def test_dates_are_read_as_people_spell_them(tmp_path, form):
    FRAME.assign(day=FRAME.day.dt.strftime(form)).to_csv(tmp_path / "t.csv", index=False)
    assert (
        tg.describe(tmp_path / "t.csv", where="day < '2013-02-03'").rows == (FRAME.day < "2013-02-03").sum()
    )


def test_an_ambiguous_date_names_its_line_and_the_remedy(tmp_path):
    early = FRAME[FRAME.day.dt.day.between(2, 12)]
    early.assign(day=early.day.dt.strftime("%m/%d/%Y")).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(tg.InputError, match=r'line 2, column "day".*date\(x, '):
        tg.describe(tmp_path / "t.csv", where="day < '2013-02-03'")
    found = tg.describe(tmp_path / "t.csv", where="date(day, '%m/%d/%Y') < '2013-02-03'")
    assert found.rows == (early.day < "2013-02-03").sum()


def test_times_with_a_zone_go_by_their_own_clock_unless_one_is_named():
    frame = FRAME.assign(day=FRAME.day.dt.tz_localize("Asia/Tokyo"))
    for literal in ("2013-01-01 02:00", "2013-01-01T02:00Z"):
        assert tg.describe(frame, where=f"day < '{literal}'").rows == (frame.day < literal).sum()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_long_ids_and_float32_are_compared_as_they_are(tmp_path, suffix):
    frame = pd.DataFrame({"id": 2**60 + np.arange(4), "x": np.float32([0.1, 0.2, 0.3, 0.4])})
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"t.{suffix}", index=False)
    assert_allclose(tg.read(path, where=f"id == {2**60 + 1}")["x"], [0.2])
    assert_allclose(tg.read(path, where="x <= 0.1 or x in [0.3]")["x"], [0.1, 0.3])


@pytest.fixture
def groups_read(monkeypatch):
    found, read = set(), columnar.RowGroup.read
    monkeypatch.setattr(
        columnar.RowGroup, "read", lambda self, *rest: found.add((self.path, self.group)) or read(self, *rest)
    )
    return found


@pytest.mark.parametrize(
    ("options", "condition", "groups"),
    [
        ({"partition_cols": ["month"]}, "month == 3", 1),
        ({"partition_cols": ["month"]}, "month % 6 == 0 and a > 0", 2),
        ({"partition_cols": ["origin"]}, "origin != 'JFK'", 2),
        ({"row_group_size": 50}, "month in [3, 5]", 2),
        ({"row_group_size": 100}, "not month > 3", 2),
        ({"row_group_size": 50}, "day < '2013-01-01'", 1),
        ({"row_group_size": 50}, "year(day) == 2012", 1),
    ],
)
def test_a_filter_reads_only_the_groups_that_can_match(tmp_path, groups_read, options, condition, groups):
    FRAME.to_parquet(tmp_path / "t.parquet", **options)
    fit = tg.regress(tmp_path / "t.parquet", "y ~ a", where=condition)
    assert len(groups_read) == groups
    assert fit.nobs + fit.filtered == 600
    assert fit.nobs == len(FRAME.query(condition.replace("year(day)", "day.dt.year")))


TESTS = st.builds(
    "{} {} {}".format,
    st.sampled_from(["p", "q", "p + 1", "abs(q)"]),
    st.sampled_from(["<", "<=", "==", "!=", ">", ">="]),
    st.sampled_from(["0", "1", "2", "q"]),
)
ATOMS = TESTS | st.sampled_from(
    ["isna(p)", "p in [0, 2]", "t == 'b'", "t in ['a', 'c']", "t == u", "q", "where(isna(q), 1, q) > 0"]
)
TREES = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("not ({})".format, inner)
        | st.builds("({}) {} ({})".format, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def gappy(tmp_path_factory):
    rng = np.random.default_rng(1)
    columns = {name: pa.array(rng.integers(0, 3, 400) * 1.0, mask=rng.random(400) < 0.2) for name in "pq"}
    columns |= {name: pa.array(rng.choice(list("abcd"), 400), mask=rng.random(400) < 0.2) for name in "tu"}
    table, path = pa.table(columns | {"row": np.arange(400)}), tmp_path_factory.mktemp("gappy") / "t.parquet"
    pq.write_table(table, path, row_group_size=2)
    return table, tg.read(path)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(TREES)
@pytest.mark.slow
def test_any_condition_keeps_the_rows_that_sql_keeps_whatever_is_skipped(gappy, condition):
    import duckdb

    table, opened = gappy
    sql = condition.replace("isna(p)", "(p is null)").replace("where(isna(q), 1, q)", "coalesce(q, 1)")
    wanted = duckdb.from_arrow(table).filter(sql.replace("[", "(").replace("]", ")")).fetchnumpy()["row"]
    assert_array_equal(opened.where(condition).positions(), wanted)


@pytest.mark.parametrize(
    "kind", [np.asarray, sparse.csr_array, lambda values: sparse.csr_array(values, dtype=int)]
)
def test_normalized_logs_stay_sparse_and_are_replayed(kind, tmp_path):
    table, wanted = tg.read(kind(COUNTS)).normalize(100).log1p(), np.log1p(normalized(COUNTS, 100))
    assert_allclose(table, wanted)
    assert tg.fold(table, sparse.issparse, max) == sparse.issparse(kind(COUNTS))
    tg.pca(table[["x7", "x3", "x11"]], 2).save(tmp_path / "model")
    fit, peer = tg.load(tmp_path / "model"), tg.pca(wanted[:, [7, 3, 11]], 2)
    for new in (kind(COUNTS), tg.read(COUNTS).normalize(100), table):
        assert_allclose(fit.transform(new), peer.scores, atol=1e-12)
    with pytest.raises(tg.InputError, match="all that came before"):
        fit.transform(tg.read(COUNTS).log1p())
    with pytest.raises(tg.InputError, match="another normalize"):
        fit.transform(tg.read(COUNTS).normalize(7))


def test_repeated_sparse_entries_add_up_before_their_logarithm():
    twice = sparse.csr_array(([1.0, 2.0, 4.0], [0, 0, 1], [0, 3]), (1, 2))
    assert_allclose(tg.read(twice).log1p(), np.log1p([[3, 4]]))


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_a_missing_count_spoils_its_row_and_is_named(kind):
    counts = COUNTS.copy()
    counts[200, 5] = np.nan
    with pytest.raises(tg.InputError, match="row 200, column 5: the value is missing"):
        tg.pca(tg.read(kind(counts)).normalize()[["x0", "x1"]])
    for table in (tg.read(kind(counts), missing="drop").log1p(), tg.read(kind(counts)).normalize()):
        assert tg.pca(table[["x0", "x1"]], missing="drop").dropped == 1


def test_a_derived_value_that_is_not_finite_is_named(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n3,0\n-5,6\n")
    with pytest.raises(tg.InputError, match=r'line 3, column "r" \(a / b\): the value is infinite'):
        tg.pca(tg.read(tmp_path / "t.csv").assign(r="a / b"))
    with pytest.raises(tg.InputError, match='line 4, column "a", after log1p'):
        tg.pca(tg.read(tmp_path / "t.csv").log1p())


def test_a_function_sees_only_the_rows_that_are_kept(source):
    def checked(block):
        assert (block[:, 0] > 0).all() and np.isfinite(block).all()
        block[:, 0] = np.log(block[:, 0])
        return block

    table = tg.read(source, ["a", "gap"], "drop").where("a > 0").map(checked)
    wanted = FRAME.query("a > 0")[["a", "gap"]].dropna()
    assert_allclose(table, wanted.assign(a=np.log(wanted.a)))
    assert table.columns == ["a", "gap"]


def test_a_function_may_fill_gaps_and_change_the_width_or_the_kind():
    table = tg.read(FRAME, ["a", "gap"]).map(np.nan_to_num)
    assert_array_equal(table, FRAME[["a", "gap"]].fillna(0))
    assert_allclose(table.map(lambda block: block.sum(axis=1)), FRAME.a + FRAME.gap.fillna(0))
    assert tg.fold(table.map(sparse.csr_matrix), sparse.issparse, min)
    with pytest.raises(tg.InputError, match="a row of numbers for each"):
        table.map(lambda block: block[:1])
    with pytest.raises(tg.InputError, match="depends on the other rows"):
        table.map(lambda block: block - block.mean(axis=0))


def test_preparation_is_part_of_the_job(tmp_path):
    np.save(tmp_path / "a.npy", COUNTS)
    table, out = tg.read(tmp_path / "a.npy"), tmp_path / "job"

    def times(factor):
        return lambda block: factor * block

    def prepared(factor=2, total=5, condition="x0 < 2", derived="x1 + 1"):
        return table.where(condition).assign(z=derived).normalize(total).map(times(factor))

    first = tg.pca(prepared(), 2, out=out)
    assert_array_equal(tg.pca(prepared(), 2, out=out).transform(COUNTS), first.transform(COUNTS))
    for change in ({"factor": 3}, {"total": 6}, {"condition": "x0 < 1"}, {"derived": "x1 + 2"}):
        with pytest.raises(tg.StoreError, match="other input"):
            tg.pca(prepared(**change), 2, out=out)
    with pytest.raises(tg.StoreError, match="whiten"):
        tg.pca(prepared(), 2, whiten=True, out=out)
    with pytest.raises(tg.InputError, match="code is never stored"):
        tg.load(out).transform(COUNTS)
    assert_array_equal(tg.load(out).transform(prepared(condition="x0 > -1")), first.transform(COUNTS))


def test_a_replaced_column_is_never_taken_as_it_comes():
    fit = tg.regress(tg.read(FRAME).assign(a="a / b", c="b * 2"), "y ~ a + c")
    wanted = fit.coef[0] + fit.coef[1] * FRAME.a / FRAME.b + fit.coef[2] * 2 * FRAME.b
    assert_allclose(fit.predict(FRAME[["b", "a"]]), wanted)
    with pytest.raises(tg.InputError, match=r'computes "a".*no column "b"'):
        fit.predict(FRAME.assign(c=1.0)[["a", "c"]])
    halves = tg.regress(tg.read(FRAME[:300]).assign(a="a / b", c="b * 2"), "y ~ a + c").update(FRAME[300:])
    assert_allclose(halves.coef, fit.coef)
    assert_allclose(halves.predict(FRAME), wanted)


@pytest.mark.parametrize("form", ["memory", "h5ad", "zarr", "two files"])
def test_anndata_is_filtered_by_its_obs(form, tmp_path, two_workers):
    obs = pd.DataFrame(
        {"kind": pd.Categorical(RNG.choice(["T", "B"], 300)), "g1": np.arange(300)},
        [f"c{at}" for at in range(300)],
    )
    data = adata = anndata.AnnData(
        sparse.csr_matrix(COUNTS), obs, pd.DataFrame(index=[f"g{at}" for at in range(20)])
    )
    if form == "two files":
        adata[:100].write_h5ad(tmp_path / "1.h5ad")
        adata[100:, ::-1].write_h5ad(tmp_path / "2.h5ad")
        data = tmp_path / "*.h5ad"
    elif form != "memory":
        getattr(adata, f"write_{form}")(data := tmp_path / f"a.{form}")
    table, kept = (
        tg.read(data).normalize().where("kind == 'T' and g1 >= 20"),
        (obs.kind == "T") & (obs.g1 >= 20),
    )
    fit = tg.pca(table, 2, out=tmp_path / "job", client=two_workers)
    assert_array_equal(fit.components, tg.pca(table, 2).components)
    fit = fit if form == "memory" else tg.load(tmp_path / "job")
    assert list(fit.row_labels()) == list(obs.index[kept])
    assert_allclose(fit.scores, tg.pca(normalized(COUNTS[kept]), 2).scores, atol=1e-7)
    turned = fit.to_anndata(adata[::-1, ::-1].copy())
    assert_array_equal(turned.obsm["X_pca"][::-1][kept], fit.scores)
    assert_array_equal(turned.varm["PCs"][::-1], fit.components.T)


def test_a_prepared_job_of_one_pass_takes_one(tmp_path, parsed_bytes, small_parts):
    FRAME.to_csv(tmp_path / "t.csv", index=False)
    blocks = []
    array = da.from_array(COUNTS, (50, 20)).map_blocks(
        lambda block: blocks.append(1) or block, meta=COUNTS[:0]
    )
    assert tg.describe(tg.read(array).normalize().log1p(), where=COUNTS[:, 0] > 0).filtered
    assert len(blocks) == 6
    tg.regress(tg.read(tmp_path / "t.csv").assign(r="a / b"), "y ~ r + a", where="month > 3", refine=False)
    assert sum(parsed_bytes) < (tmp_path / "t.csv").stat().st_size


def test_new_data_that_is_prepared_otherwise_is_never_taken_for_done():
    frame = pd.DataFrame(COUNTS[:, :3] + 1, columns=list("abc"))
    table = tg.read(frame)
    fit = tg.pca(table[["a", "b"]].normalize().log1p(), 1)
    for other in (table.normalize(), table[["a", "b"]].log1p().normalize()):
        with pytest.raises(tg.InputError, match="Pass the data unprepared"):
            fit.transform(other)
    with pytest.raises(tg.InputError, match="not the same code"):
        tg.pca(table.map(lambda block: block * 2), 1).transform(table.map(lambda block: block * 3))
    fit = tg.pca(table.assign(a="log(a)*2"), 1)
    assert_array_equal(fit.transform(table.assign(a="np.log(a) * 2")), fit.scores)
    with pytest.raises(tg.InputError, match="another assign"):
        fit.transform(table.assign(a="log(a)"))
    with pytest.raises(tg.InputError, match='no column "c"'):
        tg.pca(tg.read(frame, ["a"]).assign(b="b / c"), 1).transform(frame[["a", "b"]])
    fit = tg.regress(table.log1p(), "c ~ a")
    assert_allclose(fit.predict(frame[["a"]]), fit.fitted)


def test_an_update_keeps_the_fits_own_steps():
    fit = tg.regress(FRAME[:300], "y ~ a").update(
        tg.read(FRAME[300:].assign(a=FRAME.a * 2)).assign(a="a / 2")
    )
    assert_allclose(fit.predict(FRAME), tg.regress(FRAME, "y ~ a").fitted)
    x, y = FRAME[["a"]].to_numpy(), FRAME.b.to_numpy()
    fit = tg.regress(x[:300], tg.read(y[:300]).log1p()).update(x[300:], y[300:])
    assert_allclose(fit.coef, tg.regress(x, np.log1p(y)).coef)


@pytest.mark.parametrize("named", [False, True])
def test_a_gaussians_points_and_parts_take_the_steps_too(named):
    data = pd.DataFrame(COUNTS).add_prefix("c") if named else COUNTS
    fit, peer = tg.fit_gaussian(tg.read(data).log1p()), tg.fit_gaussian(np.log1p(COUNTS))
    assert_allclose(fit.logpdf(COUNTS[0]), peer.logpdf(np.log1p(COUNTS[0])))
    assert_allclose(
        fit.marginal([3, 1]).logpdf(data), peer.marginal([3, 1]).logpdf(np.log1p(COUNTS[:, [3, 1]]))
    )


def test_new_data_is_read_as_the_fits_was(tmp_path):
    anndata.AnnData(COUNTS * 7, layers={"counts": COUNTS}).write_h5ad(path := tmp_path / "a.h5ad")
    fit = tg.pca(path, 2, variable="counts")
    assert_array_equal(fit.transform(path), fit.scores)
    with pytest.raises(tg.InputError, match="open already"):
        tg.pca(tg.read(path).log1p(), variable="counts")
    marked = np.where(np.arange(300)[:, None] == 5, -999, COUNTS)
    fit = tg.pca(tg.read(marked, na=-999), 2, missing="drop")
    assert_array_equal(fit.transform(marked, missing="drop"), fit.scores)
    with pytest.raises(tg.InputError, match="na="):
        fit.transform(tg.read(marked))


def test_parts_that_differ_in_type_are_not_skipped_wrongly(tmp_path):
    for name, values in (("1", [0, 1]), ("2", [0.7, 0.9])):
        pd.DataFrame({"x": values}).to_parquet(tmp_path / f"{name}.parquet")
    assert_array_equal(tg.read(tmp_path, where="x > 0.5")["x"], [1, 0.7, 0.9])


def test_spans_of_time_are_exact_and_a_date_is_a_whole_day():
    frame = FRAME.assign(end=FRAME.day + pd.to_timedelta(np.arange(600), "min"))
    table = tg.read(frame)
    assert_array_equal(table.assign(m="minutes(end - day)")["m"], np.arange(600))
    assert_array_equal(table.assign(h="floor((end - day) * 24)")["h"], np.arange(600) // 60)
    assert (
        len(table.where("date(day) == '2013-01-05'").positions())
        == (FRAME.day.dt.floor("D") == "2013-01-05").sum()
        > 1
    )


@pytest.mark.parametrize("condition", ["id % 10 < 8", "id == other", f"id > {2**60 + 1}"])
def test_the_last_digits_of_long_ids_are_never_guessed(condition):
    frame = pd.DataFrame({"id": 2**60 + np.arange(4), "other": 2**60})
    with pytest.raises(tg.InputError, match="last digits"):
        tg.describe(frame, where=condition)


def test_a_column_that_is_empty_in_a_files_head_may_turn_out_text(tmp_path):
    FRAME.assign(note=np.where(FRAME.month == 12, "2013-01-01", "")).to_csv(tmp_path / "t.csv", index=False)
    for condition in ("not isna(note)", "note in ['2013-01-01', 'x']", "year(note) == 2013"):
        assert tg.pca(tg.read(tmp_path / "t.csv", ["a", "b"]), where=condition).rows == 50


def test_an_arrays_columns_are_chosen_again_in_their_order():
    fit = tg.pca(tg.read(COUNTS[:, :3])[["x2", "x0", "x1"]].log1p(), 1)
    assert_array_equal(fit.transform(COUNTS[:, :3]), fit.scores)


def test_a_function_that_has_changed_since_the_fit_is_refused():
    factors = np.ones(20)
    calls = []
    fit = tg.pca(tg.read(COUNTS).map(lambda block: calls.append(1) or block * factors), 1)
    assert_array_equal(fit.scores, fit.transform(COUNTS))  # A counter is no change.
    factors[0] = 9
    for use in (lambda: fit.scores, lambda: fit.transform(COUNTS)):
        with pytest.raises(tg.StoreError, match="has changed since the fit"):
            use()
