"""The block Lanczos search: its residuals are true, and narrow blocks lose no copy of a value."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import tallgrass as tg
from tallgrass.engine.run import Run
from tallgrass.linalg.core import choice, eigensolver, spectrum
from tallgrass.linalg.core.small import orthonormalize

FALLING = 1 / np.arange(1, 601) ** 0.5
SPECTRA = {
    "falling": FALLING,
    "flat": np.linspace(2, 1, 600),
    "graded": 0.7 ** np.arange(600),
    "twenty copies on top": np.maximum(FALLING, np.arange(600) < 20),
    "nine copies inside": np.where((np.arange(600) > 4) & (np.arange(600) < 14), 0.4, FALLING),
    "twenty that nearly agree": np.where(np.arange(600) < 20, 1 - 1e-11 * np.arange(600), FALLING),
    "two values": np.where(np.arange(600) < 17, 2.0, 1.0),
    "identity": np.ones(600),
    "rank three": np.where(np.arange(600) < 3, FALLING, 0),
    "a projection": 1.0 * (np.arange(600) < 12),
}


def search(multiply, size, k, vectors, width, tol, passes=2000):
    start = orthonormalize(np.random.default_rng(0).normal(size=(size, width)))
    problem = eigensolver.Eigenproblem(multiply, k, vectors, tol)
    state = eigensolver.find_eigenpairs(Run.inline(), problem, start, passes)
    found = state.find_vectors()
    true = np.linalg.norm(multiply(found) - found * state.values, axis=0)
    assert_allclose(found.T @ found, np.eye(vectors), atol=1e-12)
    assert_allclose(state.residual_norms, true, rtol=1e-3, atol=2 * state.rounding)
    assert state.rounding < 1e-13 * state.norm
    return state, problem.find_excess(state)


@pytest.mark.parametrize("tol", [1e-4, 1e-10, 0])
@pytest.mark.parametrize("width", [8, 32])
@pytest.mark.parametrize("name", SPECTRA)
def test_every_copy_of_a_value_is_found_with_a_true_residual(name, width, tol):
    values = SPECTRA[name]
    state, excess = search(lambda x: values[:, None] * x, 600, 25, 32, width, tol)
    assert excess <= 1
    assert_allclose(state.values[:25], values[:25], rtol=tol, atol=1e-13)


def test_residuals_stay_true_through_a_hundred_restarts():
    path = sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(1000, 1000), format="csr")
    state, excess = search(path.__matmul__, 1000, 1, 2, 2, 0, 9000)
    assert (state.passes > 1000, excess <= 1) == (True, True)
    assert_allclose(state.values[0], 2 + 2 * np.cos(np.pi / 1001), rtol=1e-13)


def test_a_search_that_is_cut_short_has_all_its_vectors_and_carries_on(tmp_path, monkeypatch):
    monkeypatch.setattr(spectrum, "choose_width", lambda a, count: 8)
    matrix = sparse.diags_array(FALLING, format="csr")
    with pytest.warns(tg.ConvergenceWarning):
        assert len(tg.svd(matrix, 25, "randomized", max_iter=1, out=tmp_path).s) == 25
    carried_on = tg.svd(matrix, 25, "randomized", out=tmp_path)
    assert (carried_on.s == tg.svd(matrix, 25, "randomized").s).all()
    assert_allclose(carried_on.s, FALLING[:25], rtol=1e-6)


def test_blocks_are_narrow_where_reading_is_cheap_and_wide_where_it_is_not():
    table = tg.read(sparse.random_array((20_000, 15_000), density=0.01, format="csr", rng=0))
    assert choice.choose_width(table, 40) == 8
    assert choice.choose_width(table.map(lambda rows: rows), 40) > 8


@pytest.mark.slow
def test_a_hundred_vectors_of_a_million_columns():
    rng, values = np.random.default_rng(0), 0.9 ** np.arange(400)
    matrix = sparse.csr_array((values, (np.arange(400), rng.choice(2**20, 400, False))), (400, 2**20))
    found = tg.svd(matrix, 100)
    assert found.converged
    assert_allclose(found.s, values[:100], rtol=1e-6)


@pytest.mark.parametrize("decay", [0, 0.5, 3])
@pytest.mark.parametrize("mean", [0, 1e6])
def test_a_short_wide_matrix_takes_one_pass(decay, mean):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(300, 3000)) * np.arange(1.0, 301)[:, None] ** -decay + mean
    fit, whole = tg.pca(data, 10), tg.svd(data, 10)
    assert (fit.method, fit.passes) == ("exact", 1)
    centred = (data - data[0]) - (data - data[0]).mean(axis=0)
    assert_allclose(fit.singular_values, np.linalg.svd(centred, compute_uv=False)[:10], rtol=1e-9)
    assert_allclose(fit.components @ fit.components.T, np.eye(10), atol=1e-11)
    assert_allclose(whole.s, np.linalg.svd(data, compute_uv=False)[:10], atol=1e-14 * whole.s[0])
