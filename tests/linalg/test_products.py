"""The compiled loops against SciPy, and the methods that are built on them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import tallgrass as tg
from tallgrass.linalg.core import products


@pytest.mark.parametrize("seed", range(12))
def test_products_match_scipy(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(products, "_LEAST_COMPILED_ENTRIES", 1)
    monkeypatch.setattr(products, "_STRIP_BYTES", 1 << 10)
    height, width, count = rng.integers(1, 5000), rng.integers(100, 300), rng.integers(1, 20)
    ends = np.append(
        0, np.cumsum(rng.integers(0, 12, height) * (rng.random(height) < 0.8) + (np.arange(height) == 0))
    )
    # Out of order and with repeats, or canonical.
    kind, index = (np.float32, np.int32) if seed % 2 else (np.float64, np.int64)
    rows = sparse.csr_array(
        (
            rng.integers(-9, 9, ends[-1]).astype(kind),
            rng.integers(width, size=ends[-1], dtype=index),
            ends.astype(index),
        ),
        (height, width),
    )
    if seed % 3:
        rows.sum_duplicates()
    right, left, gram = (
        rng.normal(size=(width, count)),
        rng.normal(size=(count, height)),
        np.zeros((width, width)),
    )
    whole = rows.toarray().astype(float)
    assert_allclose(products.times(rows, right), whole @ right, atol=1e-11)
    assert_allclose(products.left_times(left, rows), left @ whole, atol=1e-11)
    products.add_upper_gram(gram, rows)
    assert_array_equal(np.triu(gram), np.triu(whole.T @ whole))


@pytest.fixture(scope="module")
def counts():
    return sparse.random_array((6000, 400), density=0.03, format="csr", rng=0) @ sparse.diags_array(
        np.arange(1, 401) ** -0.5
    )


@pytest.mark.parametrize("method", ["exact", "randomized"])
@pytest.mark.parametrize("scale", [False, True])
def test_sparse_pca_is_that_of_the_dense_matrix_with_the_same_bits_anywhere(
    counts, method, scale, two_workers
):
    fit = tg.pca(counts, 5, scale, method, 1e-8)
    wanted = tg.pca(counts.toarray(), 5, scale, "exact")
    assert_allclose(fit.explained_variance_ratio, wanted.explained_variance_ratio, rtol=1e-11)
    assert_allclose(fit.scores, wanted.scores, atol=1e-4)
    assert fit.passes == 1 or method == "randomized"
    assert_array_equal(tg.pca(counts, 5, scale, method, 1e-8, client=two_workers).components, fit.components)


@pytest.mark.parametrize("spoilt", ["mean", "spread", "tiny"])
def test_a_gram_matrix_that_has_lost_digits_is_not_used(counts, spoilt):
    first = counts[:, :1].toarray() * (1e7 if spoilt == "spread" else 1) + (1e8 if spoilt == "mean" else 0)
    data = sparse.hstack([first, counts[:, 1:]], format="csr") * (1e-170 if spoilt == "tiny" else 1)
    fit = tg.pca(data, 5, method="exact")
    assert_allclose(fit.singular_values, tg.pca(data.toarray(), 5, method="exact").singular_values, rtol=1e-8)
    assert fit.passes == 2


def test_sparse_least_squares_matches_numpy(counts):
    y = np.random.default_rng(0).normal(size=6000)
    assert_allclose(
        tg.lstsq(counts, y, refine=False).coef, np.linalg.lstsq(counts.toarray(), y)[0], rtol=1e-8
    )


@pytest.mark.slow
def test_auto_gives_way_to_the_exact_method_only_where_the_values_lie_close():
    noise = np.random.default_rng(0).standard_normal((20_000, 1000), np.float32)
    flat, falling = tg.pca(noise, 5), tg.pca(noise / np.arange(1, 1001) ** 0.5, 5)
    assert (flat.method, falling.method) == ("exact", "randomized")
    assert flat.converged and falling.converged
    assert flat.passes <= 6
