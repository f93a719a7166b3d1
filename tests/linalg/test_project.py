import dataclasses
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import zarr
from linalg.matrices import normal
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from sklearn.random_projection import johnson_lindenstrauss_min_dim

import tallgrass as tg
from tallgrass.bounds import jl_dimension
from tallgrass.linalg import project as projecting


@pytest.mark.parametrize("dtype, atol", [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_a_row_has_the_same_projection_in_any_company(dtype, atol, tmp_path):
    a = normal(200, 50).astype(dtype)
    few = tg.project(a[:20], 8, out=tmp_path / "job").array.compute()
    many = tg.project(da.from_array(a, (33, 7)), 8).array.compute()
    alone = tg.load(tmp_path / "job").transform(a[:1]).compute()
    assert few.dtype == many.dtype == alone.dtype == dtype
    assert_allclose(many[:20], few, atol=atol)
    assert_allclose(alone, few[:1], atol=atol)
    assert_array_equal(zarr.open_group(tmp_path / "job", mode="r")["array"][:], few)


def test_the_matrix_is_gaussian_with_variance_one_over_k_and_follows_the_seed():
    matrix = tg.project(np.eye(500), 100).array.compute()
    assert scipy.stats.kstest(10 * matrix.ravel(), "norm").pvalue > 0.01
    assert len(np.unique(matrix)) == matrix.size
    assert not np.isin(tg.project(np.eye(500), 100, seed=1).array.compute(), matrix).any()


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
def test_the_matrix_in_pieces_is_the_whole_matrix(layout, monkeypatch):
    a = normal(30, 700) * (normal(30, 700, seed=1) > 2)
    whole = tg.project(a, 20).array.compute()
    monkeypatch.setattr(projecting, "MOST_HELD_ENTRIES", 5000)
    assert_allclose(tg.project(layout(a), 20).array, whole, atol=1e-13)


@pytest.mark.slow
def test_ten_million_sparse_columns_never_need_the_whole_matrix():
    a = scipy.sparse.random_array((100, 10_000_000), density=5e-6, rng=0, format="csr")
    tracemalloc.start()
    found = tg.project(a, 1000)
    projected = found.array.compute()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose((projected**2).sum(axis=1), a.power(2).sum(axis=1), rtol=0.2)
    assert 0 < found.distortion < 0.25
    assert peak < 100e6


def test_eps_is_kept_by_every_pair_and_the_distortion_is_a_real_one():
    a = normal(100, 1000)
    found = tg.project(a, eps=0.4)
    distortions = np.abs(pdist(found.array.compute(), "sqeuclidean") / pdist(a, "sqeuclidean") - 1)
    assert found.k == jl_dimension(100, 0.4)
    assert distortions.max() < 0.4
    assert np.abs(distortions - found.distortion).min() < 1e-12
    assert found.distortion > np.quantile(distortions, 0.95)


def test_rows_that_are_all_equal_have_no_measured_distortion():
    found = tg.project(np.ones((5, 4)), 2)
    assert found.pairs == 0 and np.isnan(found.distortion)


def test_a_seed_that_now_gives_other_numbers_is_refused():
    found = dataclasses.replace(tg.project(normal(5, 4), 2), first_entry=0.5)
    with pytest.raises(tg.StoreError, match="other numbers"):
        found.transform(normal(5, 4))


@pytest.mark.parametrize("n, eps", [(10, 0.9), (1000, 0.3), (10**6, 0.1)])
def test_the_jl_dimension_keeps_its_promise_for_a_pair(n, eps):
    k = jl_dimension(n, eps)
    assert k == johnson_lindenstrauss_min_dim(n, eps=eps) + 1
    assert scipy.stats.chi2.sf((1 + eps) * k, k) + scipy.stats.chi2.cdf((1 - eps) * k, k) <= 2 / n**2


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "either k"),
        ({"k": 2, "eps": 0.5}, "either k"),
        ({"k": 0}, "whole number"),
        ({"k": 10**9}, "limit"),
        ({"eps": 1.5}, "between 0 and 1"),
        ({"eps": 0.1}, "only 4 columns"),
    ],
)
def test_bad_arguments_are_refused_clearly(options, message):
    with pytest.raises(tg.InputError, match=message):
        tg.project(normal(10, 4), **options)


def test_the_sparse_kind_keeps_distances_within_the_guarantee_however_it_is_made(monkeypatch):
    rows = scipy.sparse.random_array((60, 3000), density=0.001, format="csr", rng=0)
    found = tg.project(rows, eps=0.5, kind="sparse")
    projected = found.array.compute()
    before, after = (pdist(each, "sqeuclidean") for each in (rows.toarray(), projected))
    worst = np.abs(after[before > 0] / before[before > 0] - 1).max()
    assert 0.05 < found.distortion <= worst + 1e-12 < found.guarantee <= 0.5
    assert tg.bounds.jl_dimension(60, found.guarantee + 1e-9) == found.k
    assert np.allclose(np.linalg.norm(found.transform(np.eye(9, 3000)).compute(), axis=1), 1)
    monkeypatch.setattr(projecting, "MOST_HELD_ENTRIES", 1000)
    for form in (rows, rows.toarray()):
        assert np.allclose(found.transform(form).compute(), projected)
