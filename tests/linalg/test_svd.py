import warnings

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from linalg.matrices import assert_orthonormal, in_blocks, normal, record_passes, with_singular_values
from numpy.testing import assert_allclose

import tallgrass as tg

both_methods = pytest.mark.parametrize("method", ["exact", "randomized"])


def true_residuals(a, found):
    return np.linalg.norm(a.T @ np.asarray(found.u) - found.vt.T * found.s, axis=0)


@both_methods
def test_a_wide_matrix_gives_all_its_triplets(method):
    a = normal(10, 20)
    found = tg.svd(a, 10, method)
    assert_allclose(found.s, np.linalg.svd(a, compute_uv=False), rtol=1e-12)
    assert_allclose(found.approximation(), a, atol=1e-12)
    assert found.frobenius_error == found.spectral_error == 0


@both_methods
@pytest.mark.parametrize("rank", [0, 3])
def test_k_beyond_the_rank_gives_zeros_and_orthonormal_vectors(method, rank):
    a = normal(300, rank) @ normal(rank, 40, seed=1)
    found = tg.svd(in_blocks(a, 4), 6, method)
    assert found.converged
    assert (found.s[:rank] > 1).all() and not found.s[rank:].any()
    assert_orthonormal(found.u)
    assert_orthonormal(found.vt.T)
    assert_allclose(found.approximation(), a, atol=1e-12)


@pytest.mark.parametrize("method", ["auto", "randomized"])
def test_white_noise_gives_the_exact_top_value(method):
    a = normal(100_000, 20)
    found = tg.svd(a, 1, method)
    assert found.converged
    assert found.s[0] == pytest.approx(np.linalg.norm(a, 2), rel=1e-6)


@both_methods
@pytest.mark.parametrize("columns", [25, 120])
def test_values_down_to_1e_12_are_right_and_u_is_orthonormal(method, columns):
    values = np.logspace(0, -12, 25)
    a = with_singular_values(values, 5000, columns)
    found = tg.svd(in_blocks(a, 2100), 25, method)
    assert found.converged
    assert_allclose(found.s, values, rtol=0, atol=1e-14)
    assert_orthonormal(found.u)
    assert_allclose(found.approximation(), a, atol=1e-14)


@pytest.mark.parametrize("top", [1e3, 1e7, 1e10])
def test_small_values_under_a_dominant_one_are_right_to_their_own_size(top):
    values = np.append(top, np.arange(1, 200) ** -0.2)
    a = with_singular_values(values, 1000)
    found = tg.svd(a, 10, "randomized")
    assert found.converged
    assert_allclose(found.s, values[:10], rtol=1e-4)
    # The second pass for U leaves the largest value's rounding in the residuals of the others.
    assert (true_residuals(a, found) <= 1.01e-4 * found.s + 1e-14 * top).all()


def test_randomized_residuals_errors_and_passes_are_the_true_ones(monkeypatch):
    values = np.arange(1, 601) ** -0.5
    a = with_singular_values(values, 2000)
    passes = record_passes(monkeypatch)
    found = tg.svd(in_blocks(a, 700), 20, "randomized")
    assert found.passes == len(passes) <= 9
    assert_allclose(found.s, values[:20], rtol=1e-7)
    assert_allclose(found.residual_norms, true_residuals(a, found), rtol=1e-3, atol=1e-13)
    assert found.frobenius_error == pytest.approx(np.linalg.norm(a - found.approximation().compute()))
    assert found.spectral_error == pytest.approx(values[20], rel=1e-4)
    assert_orthonormal(found.u, 1e-12)


def test_a_flat_spectrum_converges_through_restarts():
    a = normal(1500, 500)
    found = tg.svd(a, 2, "randomized", tol=1e-8)
    assert found.converged and found.passes > 14
    assert_allclose(found.s, np.linalg.svd(a, compute_uv=False)[:2], rtol=1e-12)


def test_running_out_of_passes_warns_and_is_not_converged(tmp_path, monkeypatch):
    a = normal(600, 300)
    with pytest.warns(tg.ConvergenceWarning, match="larger tol"):
        found = tg.svd(a, 3, "randomized", max_iter=2, out=tmp_path / "job")
    assert not found.converged
    assert_allclose(found.residual_norms, true_residuals(a, found), rtol=1e-6)
    unbroken, passes = tg.svd(a, 3, "randomized"), record_passes(monkeypatch)
    resumed = tg.svd(a, 3, "randomized", out=tmp_path / "job")
    assert len(passes) == unbroken.passes - 2
    assert resumed.to_dict() == unbroken.to_dict()
    assert np.asarray(resumed.u).tobytes() == np.asarray(unbroken.u).tobytes()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 50), st.integers(1, 50), st.integers(0, 50), st.integers(1, 12), st.booleans())
def test_any_shape_rank_and_k_agree_with_numpy(rows, columns, rank, k, randomized):
    a, k = normal(rows, rank) @ normal(rank, columns, seed=1), min(k, rows, columns)
    found = tg.svd(in_blocks(a, 17), k, "randomized" if randomized else "exact", tol=1e-9)
    values = np.append(np.linalg.svd(a, compute_uv=False), 0)
    assert found.converged
    assert_allclose(found.s, values[:k], atol=1e-10)
    assert found.frobenius_error == pytest.approx(np.linalg.norm(values[k:]), abs=1e-5)
    assert_orthonormal(found.u, 1e-11)
    assert_allclose(a @ found.vt.T, np.asarray(found.u) * found.s, atol=1e-10)
    assert (found.vt.max(axis=1) >= -found.vt.min(axis=1) - 1e-8).all()


@both_methods
@pytest.mark.parametrize("size", [1e-130, 1e130])
def test_the_size_of_the_values_does_not_matter(method, size):
    a = normal(200, 30)
    with warnings.catch_warnings(action="error"):
        found = tg.svd(a * size, 3, method)
    assert_allclose(found.s / size, np.linalg.svd(a, compute_uv=False)[:3], rtol=1e-6)


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_values_that_cannot_be_squared_are_left_to_the_exact_method(size):
    a = normal(200, 30)
    with pytest.raises(tg.InputError, match='method="exact"'):
        tg.svd(a * size, 3, "randomized")
    assert_allclose(tg.svd(a * size).s / size, np.linalg.svd(a, compute_uv=False), rtol=1e-13)


def test_the_method_is_chosen_by_cost():
    assert tg.svd(normal(5000, 50), 2).method == "exact"
    assert tg.svd(scipy.sparse.diags_array(1 / np.arange(1.0, 4001)), 2).method == "randomized"


@pytest.mark.parametrize(
    "options, message",
    [({"k": 0}, "whole"), ({"k": 1.5}, "whole"), ({"k": 5}, "only 4"), ({"tol": np.nan}, "tol")],
)
def test_bad_arguments_are_refused_before_any_pass(options, message, monkeypatch):
    passes = record_passes(monkeypatch)
    with pytest.raises(tg.InputError, match=message):
        tg.svd(normal(10, 4), **options)
    assert not passes


@pytest.mark.parametrize("decay", [0.99, 0.3])
def test_a_few_of_many_exact_values_keep_their_digits(decay):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.standard_normal((rows, 300)))[0] for rows in (900, 300))
    values = decay ** np.arange(300)
    found = tg.svd((left * values) @ right.T, 8, method="exact")
    assert np.abs(found.s - values[:8]).max() < 1e-14
    assert np.abs(np.abs(found.vt @ right) - np.eye(8, 300)).max() < 1e-10
    assert [found.spectral_error, found.frobenius_error] == pytest.approx(
        [values[8], np.linalg.norm(values[8:])], rel=1e-9
    )
