import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from linalg.matrices import assert_orthonormal, in_blocks, normal, record_passes
from numpy.testing import assert_allclose, assert_array_equal

import tallgrass as tg


def symmetric(leading, size=60):
    values = np.append(leading, np.linspace(-0.5, 0.5, size - len(leading)))
    vectors = np.linalg.qr(normal(size, size)).Q
    return vectors * values @ vectors.T


def assert_true_pairs(a, found, values):
    residuals = np.linalg.norm(a @ found.vectors - found.vectors * found.values, axis=0)
    assert found.converged and found.cause is None
    assert_allclose(found.values, values, rtol=1e-7, atol=1e-13)
    assert_allclose(found.residual_norms, residuals, atol=1e-14 * max(1, abs(values[0])))
    assert (residuals <= 1e-8 * np.abs(values) + 1e-13).all()


@pytest.mark.parametrize("leading", [[3, -2, 1], [-3], [1, -1], [2, 2, 2]])
def test_symmetric_matrices_give_true_orthogonal_pairs(leading):
    a = symmetric(leading)
    found = tg.power_iteration(in_blocks(a, 25), len(leading))
    assert_true_pairs(a, found, leading)
    assert_orthonormal(found.vectors)
    assert (found.vectors.max(axis=0) > -found.vectors.min(axis=0)).all()


@pytest.mark.parametrize(
    "a, value",
    [
        (np.diag([-1.0, 1.0]), 1),
        (symmetric([1, -1]), 1),
        (symmetric([2, 2]), 2),
        (np.roll(np.eye(3), 1, axis=0), 1),
        (np.zeros((20, 20)), 0),
        (np.array([[-4.0]]), -4),
    ],
)
def test_a_tie_at_the_top_still_gives_a_true_pair(a, value):
    assert_true_pairs(a, tg.power_iteration(a), [value])


def grid_laplacian(*sides):
    """With its eigenvalues in rising order, by their closed form."""
    paths = (
        scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side)) for side in sides
    )
    values = (2 - 2 * np.cos(np.pi * np.arange(1, side + 1) / (side + 1)) for side in sides)
    return scipy.sparse.kronsum(*paths, format="csr"), np.sort(np.add.outer(*values).ravel())


@pytest.mark.parametrize("which", ["magnitude", "largest", "smallest"])
def test_either_end_of_a_close_spectrum_takes_few_passes_and_has_its_repeated_values(which):
    a, values = grid_laplacian(30, 30)
    found = tg.power_iteration(a, 3, which=which)
    assert_true_pairs(a, found, values[:3] if which == "smallest" else values[:-4:-1])
    assert_orthonormal(found.vectors)
    assert found.iterations < 120


def test_a_value_that_stands_apart_does_not_hide_a_larger_one_in_a_crowd():
    values = np.append(-0.9999, np.linspace(0, 1, 3000))
    a = scipy.sparse.diags_array(values, format="csr")
    assert_true_pairs(a, tg.power_iteration(a, tol=1e-8), [1])


@pytest.mark.slow
def test_singular_values_that_lie_close_are_found_by_default():
    a, values = grid_laplacian(120, 127)
    found = tg.svd(a, 3, tol=1e-8)
    assert found.converged
    assert_allclose(found.s, values[:-4:-1], rtol=1e-10)


def test_an_operator_is_a_matrix_and_a_changed_one_is_another_job(tmp_path):
    a = symmetric([3, -2, 1])
    operator = scipy.sparse.linalg.LinearOperator(a.shape, lambda x: a @ x, lambda x: a.T @ x)
    assert_true_pairs(a, tg.power_iteration(operator, 2, which="largest", out=tmp_path / "job"), [3, 1])
    assert_true_pairs(a @ a, tg.power_iteration(operator, 2, gram=True), [9, 4])
    assert_allclose(tg.power_iteration(operator, 2, which="largest", out=tmp_path / "job").values, [3, 1])
    a[0, 0] += 1
    with pytest.raises(tg.StoreError, match="overwrite"):
        tg.power_iteration(operator, 2, which="largest", out=tmp_path / "job")


def test_a_stochastic_matrix_gives_its_stationary_law():
    a = np.abs(normal(80, 80))
    a /= a.sum(axis=0)
    found = tg.power_iteration(scipy.sparse.csr_array(a))
    assert_true_pairs(a, found, [1])
    assert_allclose(found.vectors, np.abs(scipy.linalg.null_space(a - np.eye(80))), rtol=1e-6)


@pytest.mark.parametrize("size", [2, 40])
def test_a_rotation_stops_early_and_names_the_cause(size):
    a = scipy.linalg.block_diag([[0.6, -0.8], [0.8, 0.6]], 0.3 * np.eye(size - 2))
    with pytest.warns(tg.ConvergenceWarning, match=r"complex pair 0.6 ± 0.8i"):
        found = tg.power_iteration(a)
    assert not found.converged and found.iterations < 30


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
def test_gram_gives_the_squared_singular_values(layout, monkeypatch):
    a = normal(500, 30) * 0.9 ** np.arange(30)
    passes = record_passes(monkeypatch)
    found = tg.power_iteration(layout(a), 2, gram=True)
    assert_true_pairs(a.T @ a, found, np.linalg.svd(a, compute_uv=False)[:2] ** 2)
    assert len(passes) == (1 if layout is np.asarray else found.iterations)


def test_a_larger_max_iter_carries_on_to_the_same_bits(tmp_path, monkeypatch):
    a = symmetric([1])
    with pytest.warns(tg.ConvergenceWarning, match="max_iter"):
        assert not tg.power_iteration(a, max_iter=5, out=tmp_path / "job").converged
    unbroken = tg.power_iteration(a)
    passes = record_passes(monkeypatch)
    resumed = tg.power_iteration(a, out=tmp_path / "job")
    assert_array_equal(resumed.vectors, unbroken.vectors)
    assert len(passes) == unbroken.iterations - 5


@pytest.mark.parametrize(
    "a, options, message",
    [
        (np.ones((5, 4)), {}, "gram=True"),
        (np.eye(4), {"k": 5}, "only 4"),
        (np.eye(4), {"max_iter": 0}, "max_iter"),
        (np.triu(np.ones((20, 20))), {"which": "largest"}, "not symmetric"),
        (np.eye(4), {"which": "middle"}, "which"),
        (scipy.sparse.linalg.aslinearoperator(np.ones((5, 4))), {}, "gram=True"),
        (np.eye(4) * 1e200, {"gram": True}, "too large"),
    ],
)
def test_bad_input_is_refused_clearly(a, options, message):
    with pytest.raises(tg.InputError, match=message):
        tg.power_iteration(a, **options)


def test_the_gram_matrix_of_an_operator_needs_its_transpose():
    with pytest.raises(tg.InputError, match="rmatvec"):
        tg.power_iteration(scipy.sparse.linalg.LinearOperator((9, 9), np.cumsum, dtype=float), gram=True)
