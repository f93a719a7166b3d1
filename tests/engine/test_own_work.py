"""Users' own folds, maps and lazy arrays give the right value, in bounded memory, or are refused."""

import operator
import threading
import tracemalloc
import weakref

import dask
import dask.array as da
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import tallgrass as tg

X = np.random.default_rng(0).normal(5, size=(400_000, 2))


def add_members(one, other):
    return tuple(map(operator.add, one, other))


@pytest.mark.parametrize(
    ("leaf", "merge", "message"),
    [
        (lambda b: b.mean(0), operator.add, "don't merge to its whole"),
        (lambda b: float(np.median(b)), np.add, "don't merge"),
        (lambda b: b.var(0), lambda one, other: (one + other) / 2, "don't merge"),
        (lambda b: b.max(), operator.add, "don't merge"),
        (lambda b: (b.mean(), len(b)), add_members, "don't merge"),
        (lambda b: (b.sum(0), len(b)), operator.add, "joins the leaf's tuples"),
    ],
)
def test_a_fold_whose_value_would_depend_on_the_blocks_is_refused(leaf, merge, message, tmp_path):
    with pytest.raises(tg.InputError, match=message):
        tg.fold(X + np.arange(len(X))[:, None] % 9973, leaf, merge, out=tmp_path / "job")
    assert not (tmp_path / "job").exists()


def test_a_mean_beside_a_large_count_is_refused():
    with pytest.raises(tg.InputError, match="don't merge"):
        tg.fold(X, lambda b: np.array([b.mean(), len(b)]))


def test_a_mean_of_means_is_refused_on_rows_that_are_all_alike():
    with pytest.raises(tg.InputError, match="don't merge"):
        tg.fold(X + 10_000, lambda b: b.mean(0), lambda one, other: (one + other) / 2)


def test_a_leaf_that_takes_no_part_of_a_block_is_checked_too():
    def pairs(summary):
        def leaf(block):
            assert len(block) >= 1000
            return summary(block)

        return tg.fold(da.from_array(X[:4000], chunks=(1000, 2)), leaf)

    assert_allclose(pairs(np.sum), X[:4000].sum())
    with pytest.raises(tg.InputError, match="don't merge"):
        pairs(np.mean)


def test_means_by_group_are_refused_and_sums_are_not():
    frame = pd.DataFrame({"g": np.arange(len(X)) % 3, "x": X[:, 0]})
    parts = dask.dataframe.from_pandas(frame, npartitions=3)
    with pytest.raises(tg.InputError, match="don't merge"):
        tg.fold(parts, lambda rows: rows.groupby("g").mean(), frames=True)
    assert_allclose(
        tg.fold(parts, lambda rows: rows.groupby("g").sum(), frames=True), frame.groupby("g").sum()
    )


def test_folds_that_merge_rightly_pass():
    centred = X - X.mean(axis=0)
    assert_allclose(tg.fold(centred, lambda b: b.sum(0)), 0, atol=1e-7)
    assert_allclose(tg.fold(X, lambda b: (b.sum(0), len(b)), add_members)[0], X.sum(0))
    top = tg.fold(X, lambda b: np.partition(b[:, 0], -5)[-5:], lambda *two: np.partition(np.r_[two], -5)[-5:])
    assert_array_equal(np.sort(top), np.sort(X[:, 0])[-5:])

    def pool(one, other):
        count, step = one[0] + other[0], other[1] - one[1]
        return (
            count,
            one[1] + step * other[0] / count,
            one[2] + other[2] + step**2 * one[0] * other[0] / count,
        )

    count, _, squares = tg.fold(X + 1e8, lambda b: (len(b), b.mean(0), len(b) * b.var(0)), pool)
    assert_allclose(squares / count, X.var(0), rtol=1e-5)
    assert_allclose(tg.fold(X[:100], lambda b: b.mean(0)), X[:100].mean(0))


@pytest.mark.parametrize("frames", [False, True])
def test_blocks_of_float32_are_given_in_float64(frames):
    values = np.random.default_rng(0).normal(1000, size=(400_000, 2)).astype("f4")
    rows = np.column_stack([np.ones(len(values), "f4"), values])
    gram = np.asarray(tg.fold(pd.DataFrame(rows) if frames else rows, lambda b: b.T @ b, frames=frames))
    variances = np.diag(gram)[1:] / len(rows) - (gram[0, 1:] / len(rows)) ** 2
    assert_allclose(variances, values.var(axis=0, dtype=float), rtol=1e-6)


def test_every_seeded_map_of_a_job_has_fresh_numbers_however_it_is_resumed(tmp_path):
    @tg.operation(grows="limit")
    def draws(run, limit, seed=0):
        def twice():
            return [run.map("draw", lambda item, rng: rng.random(), [0], seed=seed)[0] for _ in range(2)]

        return run.loop("loop", twice(), lambda found: found + twice(), limit=limit) + twice()

    whole = draws(3, np.int64(3))
    assert len(set(whole)) == 10
    draws(1, 3, out=tmp_path)
    assert draws(3, np.int64(3), out=tmp_path) == whole


def test_saving_over_a_damaged_copy_replaces_it(tmp_path):
    fit = tg.pca(X[:50], 1)
    fit.save(tmp_path)
    (tmp_path / "components/c/0/0").write_bytes(b"damaged")
    fit.save(tmp_path, overwrite=True)
    assert (tg.Job(tmp_path).verify(), tg.load(tmp_path).to_dict()) == ([], fit.to_dict())


def by_month(x):
    field = xarray.DataArray(x, {"time": pd.date_range("2000", periods=len(x), freq="MS")}, ["time", "place"])
    return (field.groupby("time.month") - field.groupby("time.month").mean()).data


LAZY = {
    "no reduction": (lambda x: x + 1, 1),
    "anomalies": (lambda x: x - x.mean(0), 2),
    "standardised": (lambda x: (x - x.mean(0)) / x.std(0), 2),
    "scaled anomalies": (lambda x: (x - x.mean(0)) / abs(x - x.mean(0)).max(0), 3),
    "monthly anomalies": (by_month, 2),
}


@pytest.mark.parametrize("name", LAZY)
def test_an_array_that_depends_on_its_own_mean_is_never_held_and_its_passes_are_counted(name, two_workers):
    prepare, passes = LAZY[name]
    values = np.random.default_rng(0).normal(3, size=(48 * 24, 3))
    alive, most, lock = weakref.WeakValueDictionary(), [], threading.Lock()

    def load(block_id=None):
        chunk = values[24 * block_id[0] :][:24].copy()
        with lock:
            alive[id(chunk)] = chunk
            most.append(len(alive))
        return chunk

    expected = tg.pca(np.asarray(prepare(values)), 2).explained_variance
    with dask.config.set(num_workers=2):
        fit = tg.pca(prepare(da.map_blocks(load, chunks=((24,) * 48, (3,)), meta=values[:0], name="load")), 2)
    assert_allclose(fit.explained_variance, expected)
    assert (fit.passes, len(most)) == (passes, 48 * passes)
    assert max(most) <= 12
    lazy = prepare(da.from_array(values, (24, 3)))
    assert tg.pca(lazy, 2, client=two_workers).to_dict() == tg.pca(lazy, 2).to_dict()


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.slow
def test_a_map_holds_under_a_hundred_bytes_for_an_item(is_stored, tmp_path, one_thread, monkeypatch):
    # What the batches in flight hold depends on timing, and not on the count.
    monkeypatch.setattr("tallgrass.engine.steps.map._MOST_BATCH", 128)

    def peak(count):
        tracemalloc.start()
        try:
            assert (
                tg.map(abs, range(count), out=tmp_path / str(count) if is_stored else None)[-1] == count - 1
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)
    assert peak(26_000) - peak(13_000) < 100 * 13_000
