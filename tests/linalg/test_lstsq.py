import dask.array as da
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from linalg.matrices import (
    NIST_SETS,
    digits,
    in_blocks,
    nist_problem,
    normal,
    record_passes,
    with_singular_values,
)
from numpy.testing import assert_allclose

import tallgrass as tg

METHODS = ["auto", "qr", "svd"]


def scipy_qr(a, b):
    q, r = scipy.linalg.qr(a, mode="economic")
    return scipy.linalg.solve_triangular(r, q.T @ b)


@pytest.mark.parametrize("name", NIST_SETS)
def test_nist_coefficients_are_within_half_a_digit_of_scipys_qr(reference_data, name):
    a, b, certified = nist_problem(reference_data, name)
    orders = [np.random.default_rng(seed).permutation(len(b)) for seed in range(20)]
    worst = min(digits(scipy_qr(a[order], b[order]), certified["coef"]) for order in orders)
    intercept = certified["intercept"]
    fits = {method: tg.lstsq(a, b, method) for method in METHODS}
    fits["regress"] = tg.regress(a[:, int(intercept) :], b, intercept=intercept)
    for how, fit in fits.items():
        assert fit.rank == a.shape[1], how
        assert digits(fit.coef, certified["coef"]) >= worst - 0.5, how


@pytest.mark.parametrize("method", METHODS)
def test_three_targets_agree_with_numpy_in_one_pass(method, monkeypatch):
    a, b = normal(30_000, 8) + 2, normal(30_000, 3, seed=1)
    passes = record_passes(monkeypatch)
    fit = tg.lstsq(in_blocks(a, 7000), b, method, refine=False)
    coef, rss, rank, values = np.linalg.lstsq(a, b)
    assert_allclose(fit.coef, coef, atol=1e-14)
    assert_allclose(fit.rss, rss, rtol=1e-13)
    assert_allclose(fit.singular_values, values, rtol=1e-13)
    assert (fit.rank, fit.condition) == (rank, pytest.approx(values[0] / values[-1]))
    assert passes == ["summarize"]


@pytest.mark.parametrize("method", METHODS)
def test_condition_1e10_is_solved_with_the_accuracy_of_qr(method):
    a, coef = with_singular_values(np.logspace(0, -10, 30), 30_000), normal(30, seed=5)
    b = a @ coef
    error = np.linalg.norm(tg.lstsq(in_blocks(a, 10_000), b, method).coef - coef)
    assert error < 10 * np.linalg.norm(scipy_qr(a, b) - coef)


def test_nearly_collinear_float32_columns_keep_their_rank():
    x = normal(1_000_000, 2).astype(np.float32)
    x[:, 1] = x[:, 0] + 0.01 * x[:, 1]
    fit = tg.lstsq(x, x[:, 0] - x[:, 1])
    assert fit.rank == 2
    assert_allclose(fit.coef, [1, -1], rtol=1e-8)


def test_a_column_far_from_zero_keeps_its_slope():
    x = 4e9 + np.arange(100)
    fit = tg.lstsq(np.column_stack([np.ones(100), x]), 2 * (x - 4e9) + 1)
    assert fit.rank == 2
    assert_allclose(fit.coef, [1 - 8e9, 2], rtol=1e-13)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("reach", [7, 200])
def test_units_of_columns_do_not_change_the_fit(method, reach):
    a, b, units = normal(500, 3), normal(500, seed=1), np.logspace(-reach, reach, 3)
    fit = tg.lstsq(a * units, b, method)
    assert fit.rank == 3
    assert_allclose(fit.coef * units, np.linalg.lstsq(a, b)[0], rtol=1e-12)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("unit", [1, 1e-9, 1e9])
def test_a_duplicated_column_splits_its_weight_evenly(method, unit):
    x, z = normal(2, 100_000)
    fit = tg.lstsq(in_blocks(np.column_stack([x, z * unit, x]), 30_000), 4 * x + z, method)
    assert fit.rank == 2
    assert_allclose(fit.coef, [2, 1 / unit, 2], rtol=1e-12)


def test_the_norm_is_least_in_the_users_units():
    x = normal(50)
    assert_allclose(tg.lstsq(np.column_stack([x, 1000 * x]), x).coef, np.array([1, 1000]) / 1_000_001)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.integers(1, 40), st.integers(1, 12), st.integers(0, 12), st.integers(1, 40), st.sampled_from(METHODS)
)
def test_any_shape_and_rank_gives_the_minimum_norm_solution(rows, columns, rank, block_rows, method):
    a, b = normal(rows, rank) @ normal(rank, columns, seed=1), normal(rows, seed=2)
    fit = tg.lstsq(in_blocks(a, block_rows), b, method)
    coef = np.linalg.pinv(a, rcond=1e-12) @ b
    assert fit.rank == min(rows, columns, rank)
    assert_allclose(fit.coef, coef, atol=1e-9)
    assert fit.rss == pytest.approx(np.sum((a @ coef - b) ** 2), abs=1e-9)


@pytest.mark.parametrize("rows", [1, 10])
def test_far_more_columns_than_rows_need_no_square_factor(rows):
    a, b = normal(rows, 30_000), normal(rows, seed=1)
    assert_allclose(tg.lstsq(a, b).coef, a.T @ np.linalg.solve(a @ a.T, b), atol=1e-15)


def test_rcond_cuts_singular_values_as_numpy_does():
    a, b = with_singular_values(np.logspace(0, -8, 5), 100), normal(100, seed=3)
    fit = tg.lstsq(a, b, rcond=1e-3)
    assert fit.rank == 2
    assert_allclose(fit.coef, np.linalg.lstsq(a, b, rcond=1e-3)[0], rtol=1e-10)


@pytest.mark.parametrize("chunks", [((7, 0, 100), (10,)), (3, 10), (20, 4)])
def test_any_chunking_gives_the_fit_in_memory(chunks):
    a, b = normal(107, 10), normal(107, seed=1)
    fit = tg.lstsq(da.from_array(a, chunks), da.from_array(b, 13))
    assert_allclose(fit.coef, np.linalg.lstsq(a, b)[0], rtol=1e-11)


def test_blocks_of_unknown_size_give_the_fit_in_memory():
    a, b = normal(107, 3), normal(107, seed=1)
    wanted = da.from_array(b > 0, 20)
    fit = tg.lstsq(da.from_array(a, (20, 3))[wanted], da.from_array(b, 20)[wanted])
    assert_allclose(fit.coef, np.linalg.lstsq(a[b > 0], b[b > 0])[0], rtol=1e-11)


def test_a_sparse_matrix_gives_the_dense_fit():
    a, b = scipy.sparse.random_array((20_000, 12), density=0.1, rng=0), normal(20_000)
    assert_allclose(tg.lstsq(a, b).coef, np.linalg.lstsq(a.toarray(), b)[0], rtol=1e-10)


@pytest.mark.parametrize("dtype, top", [(np.uint16, 2**16), (np.int64, 2**62), (bool, 2)])
def test_integer_and_boolean_columns_do_not_wrap_around(dtype, top):
    a = np.random.default_rng(0).integers(top, size=(300, 4)).astype(dtype)
    expected = np.linalg.lstsq(a[:, 1:].astype(float), a[:, 0].astype(float))[0]
    assert_allclose(tg.lstsq(a[:, 1:], a[:, 0]).coef, expected, rtol=1e-11)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_value_in_a_million_rows_is_located_or_counted(bad):
    a = normal(1_000_000, 2)
    b = a @ [1.0, 2.0]
    a[765_432, 1] = bad
    with pytest.raises(tg.InputError, match="row 765432, column 1"):
        tg.lstsq(a, b)
    fit = tg.lstsq(tg.read(a, missing="drop"), b)
    assert (fit.rows, fit.dropped) == (999_999, 1)
    assert_allclose(fit.coef, [1, 2], rtol=1e-13)


@pytest.mark.parametrize(
    "a, b, options, message",
    [
        (np.zeros((0, 3)), np.zeros(0), {}, "no rows"),
        (np.ones((5, 2)) * 1j, np.ones(5), {}, "complex"),
        (np.ones((5, 2)), np.ones(4), {}, "must match"),
        (np.ones((5, 2)), np.ones(5), {"method": "lu"}, "one of"),
        (np.ones((5, 2)), np.ones(5), {"rcond": -1}, "rcond"),
        (tg.read(np.full((5, 2), np.nan), missing="drop"), np.ones(5), {}, "no rows left"),
        (scipy.sparse.eye_array(50_000), np.ones(50_000), {"method": "qr"}, "18.6 GiB"),
    ],
)
def test_bad_input_is_refused_clearly(a, b, options, message):
    with pytest.raises(tg.InputError, match=message):
        tg.lstsq(a, b, **options)
