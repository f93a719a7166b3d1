import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from linalg.matrices import record_passes
from numpy.testing import assert_allclose, assert_array_equal

import tallgrass as tg

pytestmark = pytest.mark.usefixtures("one_thread")


def data(rows, family):
    rng = np.random.default_rng(0)
    a = rng.normal(size=rows) + 2
    eta = a - 2.5
    draw = {"logistic": eta + rng.logistic(size=rows) > 0, "poisson": rng.poisson(np.exp(eta))}
    return pd.DataFrame({"a": a, "y": draw.get(family, eta + rng.normal(size=rows)) * 1.0})


@pytest.mark.parametrize("family", ["logistic", "poisson", "gaussian"])
def test_a_small_skewed_posterior_agrees_with_quadrature(family):
    frame = data(15, family)
    samples = tg.sample_glm(frame, "y ~ a", family, {"cov": 9}, chains=128, draws=200)
    grid = np.stack(np.meshgrid(np.linspace(-14, 8, 301), np.linspace(-4, 7, 301)), axis=-1).reshape(-1, 2)
    eta, y = grid @ [np.ones(15), frame.a], frame.y.to_numpy()
    if family == "gaussian":
        sigma, squares = np.linspace(0.1, 6, 100)[:, None], ((eta - y) ** 2).sum(axis=1)
        likelihood = np.exp(-squares / (2 * sigma**2) - 15 * np.log(sigma) - sigma / y.std()).sum(axis=0)
    else:
        likelihood = np.exp(
            (y * eta - (np.logaddexp(0, eta) if family == "logistic" else np.exp(eta))).sum(axis=1)
        )
    mass = likelihood * np.exp(-(grid**2).sum(axis=1) / 18)
    mean = np.average(grid, 0, mass)
    assert samples.converged
    assert (np.abs(samples.mean[:2] - mean) < 4 * samples.mcse_mean[:2]).all()
    assert_allclose(samples.sd[:2], np.average((grid - mean) ** 2, 0, mass) ** 0.5, rtol=0.04)


@pytest.mark.slow
def test_a_tall_posterior_takes_few_passes_and_extends_to_the_same_bits(monkeypatch, tmp_path):
    frame = data(20_000, "logistic").assign(c=np.tile(["p", "q"], 10_000))
    passes = record_passes(monkeypatch)
    samples, peer = tg.sample_glm(frame, "y ~ a + c"), smf.logit("y ~ a + c", frame).fit(disp=False)
    assert samples.converged
    assert len(passes) < 20
    assert list(samples.summary().index) == ["Intercept", "a", "c[T.q]"]
    assert (np.abs(samples.mean - peer.params[samples.names]) < 0.1 * samples.sd).all()
    assert_allclose(samples.sd, peer.bse[samples.names], rtol=0.05)
    assert "a ~ N(0, 2.5" in str(samples)
    for draws in (40, 100):
        stored = tg.sample_glm(frame, "y ~ a + c", draws=draws, out=tmp_path / "job")
    assert_array_equal(stored["a"], samples["coef"][..., 1])


def test_separated_data_has_a_finite_posterior_and_a_wrong_response_is_refused():
    frame = data(40, "gaussian")
    assert tg.sample_glm(frame, "I(a > 2) ~ a").summary().loc["a", "q05"] > 0
    with pytest.raises(tg.InputError, match="must be 0 or 1"):
        tg.sample_glm(frame, "y ~ a")
