"""The reference posteriors in PyMC, for nutpie."""

import numpy as np
from posteriors import linear, read


def in_pymc(name):
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt

    d, fit = read(name), linear(name)
    with pm.Model() as model:
        if fit is not None:
            both = pt.concatenate([pm.Flat("beta", shape=len(fit.names)), [sigma := pm.HalfFlat("sigma")]])
            for law, *numbers in set(fit.priors) - {("flat",)}:
                at = [at for at, each in enumerate(fit.priors) if each == (law, *numbers)]
                given = (
                    pm.Normal.dist(*numbers)
                    if law == "normal"
                    else pm.StudentT.dist(numbers[0], mu=numbers[1], sigma=numbers[2])
                )
                pm.Potential(f"prior{at[0]}", pm.logp(given, both[at]))
            pm.Normal("y", pt.dot(fit.x.astype(float), model["beta"]), sigma, observed=fit.y)
        elif "schools" in name:
            effects = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
            pm.Normal("y", effects, d["sigma"], observed=d["y"])
        elif "arma" in name:
            mu, phi, theta = pm.Normal("mu", 0, 10), pm.Normal("phi", 0, 2), pm.Normal("theta", 0, 2)
            shocks = d["y"] - mu - phi * pt.concatenate([[mu], d["y"][:-1]])
            errors = pytensor.scan(
                lambda shock, error, theta: shock - theta * error, shocks, pt.zeros(()), theta
            )[0]
            pm.Potential("y", pm.logp(pm.Normal.dist(0, pm.HalfCauchy("sigma", 2.5)), errors))
        elif "garch" in name:
            mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Uniform("alpha1")
            beta1, first = (1 - alpha1) * pm.Uniform("share"), pt.as_tensor(np.float64(d["sigma1"] ** 2))
            news = alpha0 + alpha1 * (d["y"][:-1] - mu) ** 2
            later = pytensor.scan(lambda new, variance, beta1: new + beta1 * variance, news, first, beta1)[0]
            pm.Normal("y", mu, pt.sqrt(pt.concatenate([[first], later])), observed=d["y"])
            pm.Potential("jacobian", pt.log1p(-alpha1))
        elif "mix" in name:
            mu = pm.Normal(
                "mu", 0, 2, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1]
            )
            theta, sigma = pm.Beta("theta", 5, 5), pm.HalfNormal("sigma", 2, shape=2)
            pm.NormalMixture("y", [theta, 1 - theta], mu, sigma=sigma, observed=d["y"])
        else:
            rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
            kernel = alpha**2 * pt.exp(-((d["x"][:, None] - d["x"]) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(11)
            pm.Poisson("k", pt.exp(pt.linalg.cholesky(kernel) @ pm.Normal("z", shape=11)), observed=d["k"])
    return model
