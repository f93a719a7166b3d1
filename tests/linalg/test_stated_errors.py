"""The errors that a result states are those that it has, at any scale."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import tallgrass as tg


@pytest.mark.parametrize(
    ("tail", "kind"), [(1e-2, "f8"), (1e-4, "f8"), (1e-7, "f8"), (1e-11, "f8"), (1e-9, "f4")]
)
@pytest.mark.parametrize("shape", ["flat", "falling", "one above"])
def test_a_randomized_svd_states_the_norms_of_what_it_leaves(tail, kind, shape):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(rows, 300)))[0] for rows in (600, 300))
    rest = {
        "flat": np.linspace(1, 0.1, 295),
        "falling": 0.9 ** np.arange(295),
        "one above": [2, *np.ones(294)],
    }[shape]
    a = (left * np.append(np.ones(5), tail * np.array(rest)) @ right.T).astype(kind)
    svd = tg.svd(sparse.csr_array(a) if shape == "flat" else a, 5, method="randomized")
    remainder = a - a @ svd.vt.T @ svd.vt
    assert 0.85 < svd.spectral_error / np.linalg.norm(remainder, 2) < 1.01
    assert_allclose(svd.frobenius_error, np.linalg.norm(remainder), rtol=1e-3)


@pytest.mark.parametrize("cov", ["classical", "hc0", "hc1", "hc3", "cluster"])
@pytest.mark.parametrize(
    ("x_scale", "y_scale"), [(1e-200, 1e-200), (1e200, 1e200), (1, 1e-200), (1e200, 1), (1e-100, 1e100)]
)
def test_standard_errors_do_not_depend_on_the_scale(cov, x_scale, y_scale):
    rng = np.random.default_rng(0)
    x, groups = rng.normal(size=(60, 2)), np.arange(60) % 9 if cov == "cluster" else None
    y = x[:, 0] + rng.normal(size=60)
    plain, scaled = (
        tg.regress(x * a, y * b, cov=cov, groups=groups) for a, b in ((1, 1), (x_scale, y_scale))
    )
    assert_allclose([*scaled.tvalues, scaled.fvalue], [*plain.tvalues, plain.fvalue], rtol=1e-9)
    bounds = scaled.predict(x * x_scale, interval="prediction") / y_scale
    assert_allclose(bounds, plain.predict(x, interval="prediction"), rtol=1e-9)


@pytest.mark.parametrize("cov", ["hc0", "hc1", "hc2", "hc3", "cluster"])
def test_a_saturated_fit_has_no_standard_errors(cov):
    fit = tg.regress(
        [[1.0, 0], [0, 1], [2, 5]], [1.0, 2, 7], cov=cov, groups=[0, 1, 1] if cov == "cluster" else None
    )
    assert np.isnan([*fit.stderr, *fit.pvalues, fit.fvalue]).all()
