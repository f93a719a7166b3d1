"""`device="cuda"`. Without a GPU, the same compiled loops run on JAX's CPU back end."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tallgrass as tg

jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def device(monkeypatch):
    if jax.default_backend() == "cpu":
        monkeypatch.setattr("tallgrass.mcmc.sample._PLATFORMS", {"cuda": "cpu"})


def make_groups():
    """Its gradient adds many numbers into few places, which a GPU does in any order unless it is told."""
    rng = np.random.default_rng(0)
    group, y = rng.integers(5, size=20_000), rng.normal(size=20_000)
    model = tg.Model.from_jax(lambda m: -((y - m[group]) ** 2).sum() / 2, {"m": tg.real(5)})
    return model, np.bincount(group, y) / np.bincount(group)


@pytest.mark.parametrize("kernel", ["auto", "hmc", "metropolis", "slice", "tempering"])
def test_each_kernel_is_right_on_a_skewed_density(kernel):
    model = tg.Model.from_jax(lambda g: (2 * jnp.log(g) - g).sum(), {"g": tg.positive(2)})
    samples = tg.sample(model, chains=128, draws=150, kernel=kernel, device="cuda")
    assert samples.converged
    assert (np.abs(samples.mean - 3) < 4 * samples.mcse_mean).all()
    assert_allclose(samples.sd, 3**0.5, rtol=0.05)


def test_a_funnel_is_crossed():
    def logp(v, x):
        return -(v**2) / 18 - (x**2).sum() * jnp.exp(-v) / 2 - 2 * v

    samples = tg.sample(tg.Model.from_jax(logp, {"v": tg.real(), "x": tg.real(4)}), 64, 200, device="cuda")
    assert abs(samples.mean[0]) < 4 * samples.mcse_mean[0]
    assert_allclose(samples.sd[0], 3, rtol=0.1)


def test_an_extended_run_has_the_bits_of_a_whole_one(tmp_path):
    model, means = make_groups()
    whole = tg.sample(model, 8, 60, device="cuda")
    tg.sample(model, 8, 35, device="cuda", out=tmp_path / "job")
    extended = tg.sample(model, 8, 60, device="cuda", out=tmp_path / "job")
    assert_array_equal(extended["m"], whole["m"])
    assert (np.abs(whole.mean - means) < 4 * whole.mcse_mean).all()
