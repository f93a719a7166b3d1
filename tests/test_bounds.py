"""Each bound lies above the exact tail, and not absurdly far above."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import tallgrass as tg
from tallgrass import bounds


@settings(derandomize=True, deadline=None)
@given(n=st.integers(1, 5000), p=st.floats(0.01, 0.99), t=st.floats(0.001, 0.99))
def test_binomial_tails(n, p, t):
    law, slack = stats.binom(n, p), 1 - 1e-9
    both = slack * (law.sf(n * (p + t)) + law.cdf(n * (p - t) - 1e-9))
    assert bounds.markov(p, t) >= slack * law.sf(n * t)
    assert bounds.chebyshev(p * (1 - p) / n, t) >= both
    assert bounds.hoeffding(n, t) >= both
    assert bounds.bernstein(n, t, p * (1 - p), max(p, 1 - p)) >= both
    assert bounds.chernoff(n * p, t) >= slack * law.sf(n * p * (1 + t))
    assert bounds.chernoff(n * p, t, "lower") >= slack * law.cdf(n * p * (1 - t))


@settings(derandomize=True, deadline=None)
@given(d=st.integers(1, 10**6), t=st.floats(0, 20))
def test_gaussian_tails(d, t):
    assert bounds.sub_gaussian(3, 3 * t) >= 2 * stats.norm.sf(t)
    assert bounds.gaussian_annulus(d, t) >= min(1, stats.chi.sf(d**0.5 + t, d) + stats.chi.cdf(d**0.5 - t, d))


def test_the_exponents_are_those_of_the_exact_tails():
    exact = stats.binom(10**4, 0.5).logsf(5500)
    for bound in (bounds.hoeffding(10**4, 0.05), bounds.bernstein(10**4, 0.05, 0.25, 0.5)):
        assert np.log(bound) == pytest.approx(exact, rel=0.15)
    assert np.log(bounds.chernoff(1000, 0.5)) == pytest.approx(stats.poisson(1000).logsf(1500), rel=0.05)
    assert np.log(bounds.sub_gaussian(1, 20)) == pytest.approx(stats.norm.logsf(20), rel=0.05)
    assert np.log(bounds.gaussian_annulus(1, 20)) == pytest.approx(stats.chi.logsf(21, 1), rel=0.15)
    assert (bounds.markov(1, 4), bounds.chebyshev(1, 4)) == (1 / 4, 1 / 16)


@pytest.mark.parametrize(("eps", "delta"), [(0.1, 0.01), (0.01, 0.3)])
def test_so_many_power_iterations_suffice_for_the_worst_spectrum(eps, delta):
    def outside(steps):
        return np.sqrt(1 - delta**2) * (1 - eps) ** (2 * steps) / delta

    steps = bounds.power_iterations(eps, delta)
    assert outside(steps) <= eps < outside(0.8 * steps)


def test_bad_arguments_are_named():
    with pytest.raises(tg.InputError, match="variance"):
        tg.bounds.chebyshev(-1, 2)
