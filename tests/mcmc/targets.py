"""Posteriors whose answers are known."""

import numpy as np

from tallgrass.demo.schools import EFFECTS, ERRORS
from tallgrass.mcmc.constraints import interval, ordered, positive, real, simplex
from tallgrass.mcmc.model import Model


def normal(mean, sd, gradient=True):
    mean, sd = np.broadcast_arrays(np.asarray(mean, float), np.asarray(sd, float))

    def logp(x):
        return -(((x - mean) / sd) ** 2).sum(axis=-1) / 2

    return Model(logp, len(mean), (lambda x: (mean - x) / sd**2) if gradient else None)


def correlated_normal(size, condition, gradient=True):
    """The model and its covariance."""
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((size, size)))[0]
    covariance = (axes * np.geomspace(1, condition, size)) @ axes.T
    precision = np.linalg.inv(covariance)

    def logp(x):
        return -((x @ precision) * x).sum(axis=-1) / 2

    return Model(logp, size, (lambda x: -x @ precision) if gradient else None), covariance


def two_modes(gap, weight, size=2, gradient=True):
    """Unit normals at -gap / 2 and, with `weight`, at gap / 2 in every coordinate."""

    def parts(x):
        left = np.log(1 - weight) - ((x + gap / 2) ** 2).sum(axis=-1) / 2
        return left, np.log(weight) - ((x - gap / 2) ** 2).sum(axis=-1) / 2

    def grad(x):
        left, right = parts(x)
        return -x + gap / 2 * np.tanh((right - left) / 2)[:, None]

    return Model(lambda x: np.logaddexp(*parts(x)), size, grad if gradient else None)


def funnel(size=9, gradient=True):
    """Neal's: v ~ N(0, 3), x ~ N(0, exp(v / 2))."""

    def logp(v, x):
        return -(v**2) / 18 - size * v / 2 - np.exp(-v) * (x**2).sum(axis=-1) / 2

    def grad(v, x):
        return -v / 9 - size / 2 + np.exp(-v) * (x**2).sum(axis=-1) / 2, -x * np.exp(-v)[:, None]

    return Model(logp, {"v": real(), "x": real(size)}, grad if gradient else None)


def centred_schools():
    def logp(mu, tau, theta):
        terms = ((theta - mu[:, None]) / tau[:, None]) ** 2 + ((EFFECTS - theta) / ERRORS) ** 2
        return -terms.sum(axis=-1) / 2 - 8 * np.log(tau) - mu**2 / 50 - np.log1p(tau**2 / 25)

    def grad(mu, tau, theta):
        gap = theta - mu[:, None]
        pull = gap / tau[:, None] ** 2
        by_tau = ((gap * pull).sum(axis=-1) - 8) / tau - 2 * tau / (25 + tau**2)
        return pull.sum(axis=-1) - mu / 25, by_tau, (EFFECTS - theta) / ERRORS**2 - pull

    return Model(logp, {"mu": real(), "tau": positive(), "theta": real(8)}, grad)


def schools_by_quadrature():
    """The exact posterior means of mu and tau, with the schools' effects and mu integrated out."""
    tau = np.geomspace(1e-7, 1e4, 20_001)
    weights = 1 / (ERRORS**2 + tau[:, None] ** 2)
    precision = weights.sum(axis=1) + 1 / 25
    mu = weights @ EFFECTS / precision
    log_evidence = np.log(weights).sum(axis=1) - np.log(precision) - weights @ EFFECTS**2 + precision * mu**2
    mass = np.exp(log_evidence / 2) * tau / (1 + tau**2 / 25)
    return {"mu": mass @ mu / mass.sum(), "tau": mass @ tau / mass.sum()}


ALPHA = np.array([2.0, 3.0, 5.0])
CONSTRAINED = {"g": positive(), "b": interval(1, 3, 2), "s": simplex(3), "o": ordered(2)}
# Gamma(3); 1 + 2 Beta(2, 4), twice; Dirichlet(ALPHA); two sorted standard normals.
CONSTRAINED_MEANS = [3, 5 / 3, 5 / 3, *ALPHA / 10, -(np.pi**-0.5), np.pi**-0.5]


def constrained_logp(g, b, s, o, xp=np):
    beta = (xp.log(b - 1) + 3 * xp.log(3 - b)).sum(axis=-1)
    return 2 * xp.log(g) - g + beta + xp.log(s) @ (ALPHA - 1) - (o**2).sum(axis=-1) / 2


def constrained_grad(g, b, s, o):
    return 2 / g - 1, 1 / (b - 1) - 3 / (3 - b), (ALPHA - 1) / s, -o
