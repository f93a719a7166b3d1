"""Posteriors of realistic cost, in PyMC, so that every sampler gets the same one. No data are shipped."""

import json
from functools import partial

import numpy as np
from posteriors import FOLDER
from scipy.stats import zscore

COSTLY = FOLDER.with_name("costly")
# Runge-Kutta steps in a year of the predator and its prey.
_SUBSTEPS = 4


def read(name):
    return json.loads((COSTLY / f"{name}.json").read_text())


def radon(centred=False):
    import pymc as pm

    d = read("radon_mn")
    county, floor = np.array(d["county_idx"]) - 1, np.array(d["floor_measure"], float)
    with pm.Model() as model:
        mean, sd = pm.Normal("mean", 0, 5, shape=2), pm.Exponential("sd", 0.5, shape=2)
        # LKJ(2) in two dimensions.
        rho = 2 * pm.Beta("share", 2, 2) - 1
        rest = pm.math.sqrt(1 - rho**2)
        if centred:
            level = pm.Normal("level", mean[0], sd[0], shape=d["J"])
            slope = pm.Normal("slope", mean[1] + rho * sd[1] / sd[0] * (level - mean[0]), sd[1] * rest)
        else:
            z = pm.Normal("z", shape=(2, d["J"]))
            level, slope = mean[0] + sd[0] * z[0], mean[1] + sd[1] * (rho * z[0] + rest * z[1])
        line = level[county] + slope[county] * floor
        pm.Normal("y", line, pm.Exponential("sigma", 1), observed=d["log_radon"])
    return model


def item_response():
    import pymc as pm

    y = np.array(read("irt_2pl")["y"])
    with pm.Model() as model:
        s = pm.HalfCauchy("s", 2, shape=3)
        theta, a = pm.Normal("theta", 0, s[0], shape=y.shape[1]), pm.LogNormal("a", 0, s[1], shape=len(y))
        b = pm.Normal("b", pm.Normal("m", 0, 5), s[2], shape=len(y))
        pm.Bernoulli("y", logit_p=a[:, None] * (theta - b[:, None]), observed=y)
    return model


def gaussian_process():
    import pymc as pm

    d = read("mcycle_gp")
    x, y = (zscore(np.array(d[name])) for name in ("Xgp_1", "Y"))
    with pm.Model() as model:
        amplitude, length = pm.HalfNormal("amplitude", 2), pm.InverseGamma("length", 3, 2)
        kernel = amplitude**2 * pm.math.exp(-((x[:, None] - x) ** 2).sum(axis=2) / (2 * length**2))
        noise = pm.HalfNormal("noise", 1) ** 2 * np.eye(len(x))
        pm.MvNormal("y", np.zeros(len(x)), cov=kernel + noise, observed=y)
    return model


def horseshoe():
    import pymc as pm
    from sklearn.datasets import load_diabetes
    from sklearn.preprocessing import PolynomialFeatures, scale

    x, y = load_diabetes(return_X_y=True)
    x, y = scale(PolynomialFeatures(interaction_only=True, include_bias=False).fit_transform(x)), scale(y)
    rows, width = x.shape
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma", 1)
        tau = pm.HalfStudentT("tau", nu=2, sigma=5 / (width - 5) * sigma / rows**0.5)
        local, slab = pm.HalfStudentT("local", nu=5, sigma=1, shape=width), pm.InverseGamma("slab", 2, 8)
        beta = pm.Normal("z", shape=width) * tau * local * pm.math.sqrt(slab / (slab + tau**2 * local**2))
        pm.Normal("y", pm.Normal("intercept", 0, 2) + pm.math.dot(x, beta), sigma, observed=y)
    return model


def volatility(days=500):
    import pymc as pm

    rng = np.random.default_rng(0)
    returns = 0.01 * np.exp(np.cumsum(rng.normal(0, 0.08, days))) * rng.standard_t(10, days)
    with pm.Model() as model:
        step, start = pm.Exponential("step", 50), pm.Normal.dist(0, 10)
        path = pm.GaussianRandomWalk("path", sigma=step, init_dist=start, shape=days)
        pm.StudentT("y", nu=pm.Exponential("nu", 0.1), sigma=pm.math.exp(path), observed=returns)
    return model


def _stepped(u, v, theta):
    def rates(u, v):
        return (theta[0] - theta[1] * v) * u, (theta[3] * u - theta[2]) * v

    h = 1 / _SUBSTEPS
    a = rates(u, v)
    b = rates(u + h / 2 * a[0], v + h / 2 * a[1])
    c = rates(u + h / 2 * b[0], v + h / 2 * b[1])
    d = rates(u + h * c[0], v + h * c[1])
    return tuple(each + h / 6 * (a[at] + 2 * b[at] + 2 * c[at] + d[at]) for at, each in enumerate((u, v)))


def _pelts():
    d = read("hudson_lynx_hare")
    return np.array([d["y_init"], *d["y"]], float)


def lotka_volterra():
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt

    y = _pelts()
    with pm.Model() as model:
        theta = pm.HalfFlat("theta", shape=4, initval=[1, 0.05, 1, 0.05])
        pm.Potential("prior", pm.logp(pm.Normal.dist([1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05]), theta))
        first, sigma = pm.LogNormal("z_init", np.log(10), 1, shape=2), pm.LogNormal("sigma", -1, 1, shape=2)
        paths = pytensor.scan(
            lambda u, v, *theta: _stepped(u, v, theta),
            outputs_info=[first[0], first[1]],
            non_sequences=[theta[at] for at in range(4)],
            n_steps=_SUBSTEPS * (len(y) - 1),
            return_updates=False,
        )
        yearly = pt.concatenate([first[None], pt.stack(paths, axis=1)[_SUBSTEPS - 1 :: _SUBSTEPS]])
        pm.LogNormal("y", pt.log(yearly), sigma, observed=y)
    return model


def lotka_volterra_box():
    """The same density of one point, on the constrained scale and with no gradient."""
    logs = np.log(_pelts())

    def logp(theta, z_init, sigma):
        state, rates, path = tuple(z_init.tolist()), theta.tolist(), [z_init]
        for step in range(1, _SUBSTEPS * (len(logs) - 1) + 1):
            state = _stepped(*state, rates)
            path += [state] * (step % _SUBSTEPS == 0)
        if not (np.isfinite(path).all() and np.min(path) > 0):
            return -np.inf
        scores = [
            (theta - [1, 0.05, 1, 0.05]) / [0.5, 0.05, 0.5, 0.05],
            np.log(z_init / 10),
            np.log(sigma) + 1,
            ((logs - np.log(path)) / sigma).ravel(),
        ]
        scales = np.log(z_init).sum() + (1 + len(logs)) * np.log(sigma).sum()
        return -(np.concatenate(scores) ** 2).sum() / 2 - scales

    return logp


MODELS = {
    "radon": radon,
    "item response": item_response,
    "Gaussian process": gaussian_process,
    "horseshoe": horseshoe,
    "stochastic volatility": volatility,
    "Lotka-Volterra": lotka_volterra,
    "centred radon": partial(radon, centred=True),
}
