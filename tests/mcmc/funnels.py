"""y ~ N(a + b x, s), with a ~ N(0, 2), b ~ N(0, 1) and s ~ half-N(1). Few rows make it a funnel."""

import numpy as np

import tallgrass as tg

PARAMS = {"a": tg.real(), "b": tg.real(), "s": tg.positive()}
CLOSE_FIT = {
    "x": np.array([0.8329, 1.2033, 0.6371, 0.5583]),
    "y": np.array([-7.3312, -7.247, -7.3771, -7.3885]),
}


def in_jax(a, b, s, x, y, mask):
    import jax.numpy as jnp

    return -(a**2) / 8 - b**2 / 2 - s**2 / 2 - jnp.sum(mask * (((y - a - b * x) / s) ** 2 / 2 + jnp.log(s)))


SMALL_REGRESSION = tg.Model.from_jax(in_jax, PARAMS)


def as_model(x, y):
    def logp(a, b, s):
        squares = ((y - a[:, None] - b[:, None] * x) ** 2).sum(axis=1)
        return -(a**2) / 8 - b**2 / 2 - s**2 / 2 - squares / s**2 / 2 - len(y) * np.log(s)

    def grad(a, b, s):
        scaled = (y - a[:, None] - b[:, None] * x) / s[:, None] ** 2
        return scaled.sum(axis=1) - a / 4, scaled @ x - b, (scaled**2).sum(axis=1) * s - len(y) / s - s

    return tg.Model(logp, PARAMS, grad)


def simulate(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rng.integers(3, 7))
    return {"x": x, "y": rng.normal(rng.normal(0, 2) + rng.normal() * x, 10 ** rng.uniform(-3, 0))}


def find_truth(x, y):
    """The mean of s and its 95% quantile. Given s, y is normal."""
    u, values, _ = np.linalg.svd(np.column_stack([np.full(len(x), 2.0), x]))
    s = np.geomspace(1e-9, 10, 20_000)
    variances = np.pad(values**2, (0, len(x) - 2)) + s[:, None] ** 2
    logs = np.log(s) - s**2 / 2 - (np.log(variances) + (y @ u) ** 2 / variances).sum(axis=1) / 2
    weights = np.exp(logs - logs.max())
    weights /= weights.sum()
    return weights @ s, np.interp(0.95, np.cumsum(weights) - weights / 2, s)
