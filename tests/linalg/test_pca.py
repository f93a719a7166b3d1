import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.sparse.linalg
from linalg.matrices import assert_orthonormal, in_blocks, normal, record_passes
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA

import tallgrass as tg

both_methods = pytest.mark.parametrize("method", ["exact", "randomized"])


@both_methods
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("mean", [0.5, 1e9])
def test_it_agrees_with_scikit_learn(method, scale, mean):
    a = normal(3000, 30) @ normal(30, 30, seed=1) + mean
    found = tg.pca(in_blocks(a, 700), 4, scale, method, tol=1e-10)
    standardized = (a - mean) / (a.std(axis=0, ddof=1) if scale else 1)
    peer = PCA(4, svd_solver="full").fit(standardized)
    assert_allclose(found.components, peer.components_, atol=1e-8)
    assert_allclose(found.explained_variance, peer.explained_variance_, rtol=1e-10)
    assert_allclose(found.explained_variance_ratio, peer.explained_variance_ratio_, rtol=1e-10)
    assert_allclose(found.mean, a.mean(axis=0), rtol=1e-12)
    assert_allclose(found.scores, peer.transform(standardized), atol=1e-7)


@both_methods
def test_float32_rows_far_from_zero_keep_their_axis(method):
    c = 100_000
    found = tg.pca(np.array([[c + 2, c], [c, c + 2]], np.float32), 1, method=method)
    assert_allclose(found.components, [[0.5**0.5, -(0.5**0.5)]], rtol=1e-14)


def test_a_last_block_of_one_row_is_used(monkeypatch):
    a = normal(21, 4)
    passes = record_passes(monkeypatch)
    found = tg.pca(da.from_array(a, (10, 4)))
    assert_allclose(found.explained_variance, np.linalg.eigvalsh(np.cov(a.T))[::-1], rtol=1e-13)
    assert (found.rows, passes) == (21, ["summarize"])


@both_methods
@pytest.mark.parametrize("share", [0.85, 0.9])
def test_a_share_takes_the_fewest_components_that_reach_it(method, share):
    axes = np.diag(np.sqrt([6, 3, 1]))
    found = tg.pca(np.vstack([axes, -axes]), share, method=method)
    assert_allclose(found.explained_variance_ratio, [0.6, 0.3])


def test_a_randomized_share_grows_k_as_far_as_it_needs():
    a = normal(400, 80)
    assert len(tg.pca(a, 0.6, method="randomized").components) == PCA(0.6).fit(a).n_components_ > 20


@both_methods
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
def test_a_constant_column_is_not_scaled(method, layout):
    a = np.column_stack([normal(1000, 2), np.full(1000, 0.1)])
    found = tg.pca(in_blocks(layout(a), 70), scale=True, method=method)
    assert found.converged
    assert found.explained_variance.sum() == pytest.approx(2)
    assert_allclose(found.components[2], [0, 0, 1], atol=1e-12)
    assert np.isfinite(found.scores.compute()).all()


@both_methods
def test_identical_rows_have_no_variance(method):
    found = tg.pca(np.full((3, 5), 0.1), method=method)
    assert_array_equal([found.explained_variance, found.explained_variance_ratio], np.zeros((2, 3)))
    assert_orthonormal(found.components.T)


@pytest.mark.slow
def test_a_large_sparse_matrix_is_centred_without_a_dense_copy():
    rng = np.random.default_rng(0)
    columns = (50_000 * rng.random(500_000) ** 3).astype(int)
    a = scipy.sparse.csr_array((rng.random(500_000), columns, np.arange(0, 500_001, 5)), (100_000, 50_000))
    tracemalloc.start()
    found = tg.pca(a, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    operator = scipy.sparse.linalg.aslinearoperator
    centred = operator(a) - operator(np.ones((100_000, 1))) @ operator(a.mean(axis=0)[None])
    values = scipy.sparse.linalg.svds(centred, 3, return_singular_vectors=False, rng=0)
    assert_allclose(found.singular_values, np.sort(values)[::-1], rtol=1e-6)
    assert_allclose(found.scores, centred @ found.components.T, atol=1e-12)
    assert peak < 300e6


def test_scores_transform_and_its_inverse_agree():
    a = normal(500, 6) * np.arange(1, 7) + 50
    found = tg.pca(a, scale=True)
    assert_array_equal(found.scores, found.transform(a))
    assert_allclose(found.inverse_transform(found.scores), a, rtol=1e-13)
    with pytest.raises(tg.InputError, match="5 columns, but 6"):
        found.transform(a[:, :5])


def test_transform_matches_columns_by_name():
    frame = pd.DataFrame(normal(50, 3), columns=["a", "b", "c"])
    found = tg.pca(frame, 2)
    assert_allclose(found.transform(frame[["c", "a", "b"]].assign(note="text")), found.scores)
    assert_allclose(found.transform(frame.to_numpy()), found.scores)


@pytest.mark.parametrize("rows, k, message", [(1, 1, "one row"), (9, 1.5, "share"), (9, 5, "only 4")])
def test_bad_input_is_refused_clearly(rows, k, message):
    with pytest.raises(tg.InputError, match=message):
        tg.pca(normal(rows, 4), k)


@both_methods
@pytest.mark.parametrize(("shift", "spread"), [(1.7e12, 3), (1.7e15, 3), (1.7e18, 0)])
def test_a_sparse_column_far_from_zero_costs_no_digits(method, shift, spread):
    rng = np.random.default_rng(0)
    near = normal(600, 80) * (rng.random((600, 80)) < 0.2) * np.geomspace(8, 0.1, 80)
    near[:, 0] = np.round(spread * rng.normal(size=600))
    far = scipy.sparse.csr_array(near + shift * np.eye(80)[0])
    fit, known = tg.pca(tg.read(far).replanned(250), 3, method=method), PCA(3, svd_solver="full").fit(near)
    assert_allclose(fit.singular_values, known.singular_values_, rtol=1e-8)
    assert_allclose(np.abs(fit.scores), np.abs(known.transform(near)), atol=1e-3)
