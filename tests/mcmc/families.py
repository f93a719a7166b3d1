"""Models that take data, with the exact posteriors of the conjugate ones."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import tallgrass as tg

# Normal data, with the conjugate prior: variance ~ InverseGamma(4, 3), and mean ~ Normal(0, 4 x variance).
SHAPE, SCALE, PRIOR_ROWS = 4.0, 3.0, 0.25


def normal_logp(mean, variance, y, mask, shape=SHAPE, shift=0.0, power=1.0):
    prior = -(shape + 1.5) * jnp.log(variance) - (SCALE + PRIOR_ROWS * mean**2 / 2) / variance
    return prior - power * jnp.sum(mask * ((y - shift - mean) ** 2 / variance + jnp.log(variance))) / 2


def normal_model():
    return tg.Model.from_jax(normal_logp, {"mean": tg.real(), "variance": tg.positive()})


def simulate_normal(rng, rows=12):
    variance = SCALE / rng.gamma(SHAPE)
    mean = rng.normal(0, np.sqrt(variance / PRIOR_ROWS))
    return {"mean": mean, "variance": variance}, {"y": rng.normal(mean, np.sqrt(variance), rows)}


def exact_normal(y):
    """The posterior means of the mean and of the variance."""
    rows = len(y) + PRIOR_ROWS
    scale = SCALE + (np.sum(y**2) - np.sum(y) ** 2 / rows) / 2
    return np.sum(y) / rows, scale / (SHAPE + len(y) / 2 - 1)


def counts(y):
    """With no mask of its own. The posterior is Gamma(2 + sum, 1 + rows)."""
    rate = numpyro.sample("rate", dist.Gamma(2, 1))
    numpyro.deterministic("fitted", rate * jnp.ones(len(y)))
    numpyro.deterministic("wait", 1 / rate)
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Poisson(rate), obs=y)


def exact_counts(y):
    return stats.gamma(2 + np.sum(y), scale=1 / (1 + len(y)))


def errors(fits, exact):
    """Of the means, in their Monte Carlo standard errors."""
    return (fits.mean[:, : np.shape(exact)[1]] - exact) / fits.mcse_mean[:, : np.shape(exact)[1]]
