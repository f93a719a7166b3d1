"""Fifteen posteriors of posteriordb, written in JAX. Their data and reference draws are not shipped."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tallgrass as tg

FOLDER = Path(os.environ.get("POSTERIORDB", Path(__file__).resolve().parents[2] / "shared/data/posteriordb"))
FLAT = ("flat",)


class Linear(NamedTuple):
    """y ~ N(X beta, sigma). `priors` has a (law, *parameters) for each beta, and last for sigma."""

    names: list
    x: np.ndarray
    y: np.ndarray
    priors: list


def read(name):
    return {
        key: np.array(value) for key, value in json.loads((FOLDER / name / "data.json").read_text()).items()
    }


def linear(name):
    """The posterior as a regression, or None if it is not one."""
    d, family = read(name), name.partition("-")[2]

    def betas(count, first="beta"):
        return [f"{first}[{index + 1}]" for index in range(count)]

    def with_intercept(y, *columns, sigma=FLAT):
        x = np.column_stack([np.ones(len(y)), *columns])
        return Linear(betas(x.shape[1]), x, y, [FLAT] * x.shape[1] + [sigma])

    if family == "arK":
        x = np.column_stack([np.ones(len(d["y"]) - 5), *(d["y"][5 - lag : -lag] for lag in range(1, 6))])
        return Linear(["alpha", *betas(5)], x, d["y"][5:], [("normal", 0, 10)] * 6 + [("t", 1, 0, 2.5)])
    if family.startswith("kidscore"):
        hs, iq = d["mom_hs"], d["mom_iq"]
        return with_intercept(
            d["kid_score"], *([iq] if "momiq" in family else [hs, iq, hs * iq]), sigma=("t", 1, 0, 2.5)
        )
    if family == "logearn_height_male":
        return with_intercept(np.log(d["earn"]), d["height"], d["male"])
    if family == "logmesquite":
        sizes = [np.log(d[key]) for key in ("diam1", "diam2", "canopy_height", "total_height", "density")]
        return with_intercept(np.log(d["weight"]), *sizes, d["group"])
    if family == "blr":
        return Linear(betas(5), d["X"], d["y"], [("normal", 0, 10)] * 6)
    if family == "kilpisjarvi":
        priors = [("normal", float(d[f"pmu{key}"]), float(d[f"ps{key}"])) for key in ("alpha", "beta")]
        return with_intercept(d["y"], d["x"])._replace(names=["alpha", "beta"], priors=[*priors, FLAT])
    if family == "diamonds":
        priors = [("t", 3, 8, 10)] + [("normal", 0, 1)] * 24 + [("t", 3, 0, 10)]
        centred = with_intercept(d["Y"], d["X"][:, 1:] - d["X"][:, 1:].mean(axis=0))
        return centred._replace(names=["Intercept", *betas(24, "b")], priors=priors)
    if family == "nes":
        ages = [d["age_discrete"] == age for age in (2, 3, 4)]
        return with_intercept(
            d["partyid7"], d["real_ideo"], d["race_adj"], *ages, d["educ1"], d["gender"], d["income"]
        )
    return None


def posterior(name):
    """The model, and a function from its draws to the quantities of the reference, by name."""
    import jax
    import jax.numpy as jnp

    def normal(value, mean, sd):
        return (-(((value - mean) / sd) ** 2) / 2 - jnp.log(sd)).sum()

    def student(value, freedom, centre, scale):
        return (-(freedom + 1) / 2 * jnp.log1p(((value - centre) / scale) ** 2 / freedom)).sum()

    def numbered(name, values):
        return {f"{name}[{index + 1}]": values[..., index] for index in range(values.shape[-1])}

    d, family, fit = read(name), name.partition("-")[2], linear(name)
    if fit is not None:
        laws = {"flat": lambda value: 0.0, "normal": normal, "t": student}
        groups = {prior: [at for at, each in enumerate(fit.priors) if each == prior] for prior in fit.priors}

        def logp(beta, sigma):
            both, misfit = jnp.append(beta, sigma), fit.y - fit.x @ beta
            prior = sum(laws[law](both[np.array(at)], *numbers) for (law, *numbers), at in groups.items())
            return prior - (misfit**2).sum() / (2 * sigma**2) - len(fit.y) * jnp.log(sigma)

        def report(draws):
            return dict(zip(fit.names, np.moveaxis(draws["beta"], -1, 0), strict=True)) | {
                "sigma": draws["sigma"]
            }

        params = {"beta": tg.real(len(fit.names)), "sigma": tg.positive()}
    elif family == "eight_schools_noncentered":

        def logp(mu, tau, z):
            return (
                normal(z, 0, 1)
                + normal(mu, 0, 5)
                + student(tau, 1, 0, 5)
                + normal(d["y"], mu + tau * z, d["sigma"])
            )

        def report(draws):
            return draws | numbered("theta", draws["mu"][..., None] + draws["tau"][..., None] * draws["z"])

        params = {"mu": tg.real(), "tau": tg.positive(), "z": tg.real(8)}
    elif family == "arma11":

        def logp(mu, phi, theta, sigma):
            def advance(error, shock):
                return (shock - theta * error,) * 2

            shocks = d["y"] - mu - phi * jnp.append(mu, d["y"][:-1])
            errors = jax.lax.scan(advance, 0.0, shocks)[1]
            prior = normal(mu, 0, 10) + normal(phi, 0, 2) + normal(theta, 0, 2) + student(sigma, 1, 0, 2.5)
            return prior + normal(errors, 0, sigma)

        params, report = {"mu": tg.real(), "phi": tg.real(), "theta": tg.real(), "sigma": tg.positive()}, dict
    elif family == "garch11":

        def logp(mu, alpha0, alpha1, share):
            def advance(variance, square):
                return alpha0 + alpha1 * square + (1 - alpha1) * share * variance, variance

            variances = jax.lax.scan(advance, jnp.asarray(d["sigma1"] ** 2, float), (d["y"] - mu) ** 2)[1]
            return jnp.log1p(-alpha1) - ((d["y"] - mu) ** 2 / variances + jnp.log(variances)).sum() / 2

        def report(draws):
            return draws | {"beta1": (1 - draws["alpha1"]) * draws["share"]}

        params = {
            "mu": tg.real(),
            "alpha0": tg.positive(),
            "alpha1": tg.interval(0, 1),
            "share": tg.interval(0, 1),
        }
    elif family == "low_dim_gauss_mix":

        def logp(mu, sigma, theta):
            weights = jnp.log(jnp.array([theta, 1 - theta]))
            parts = [
                weights[k] - jnp.log(sigma[k]) - ((d["y"] - mu[k]) / sigma[k]) ** 2 / 2 for k in range(2)
            ]
            return normal(mu, 0, 2) + normal(sigma, 0, 2) + 4 * weights.sum() + jnp.logaddexp(*parts).sum()

        def report(draws):
            return draws | numbered("mu", draws["mu"]) | numbered("sigma", draws["sigma"])

        params = {"mu": tg.ordered(2), "sigma": tg.positive(2), "theta": tg.interval(0, 1)}
    else:

        def latent(xp, rho, alpha, z):
            squares = (d["x"][:, None] - d["x"]) ** 2
            kernel = alpha[..., None, None] ** 2 * xp.exp(-squares / (2 * rho[..., None, None] ** 2))
            return (xp.linalg.cholesky(kernel + 1e-10 * np.eye(11)) @ z[..., None])[..., 0]

        def logp(rho, alpha, z):
            f = latent(jnp, rho, alpha, z)
            prior = 24 * jnp.log(rho) - 4 * rho + normal(alpha, 0, 2) + normal(z, 0, 1)
            return prior + (d["k"] * f - jnp.exp(f)).sum()

        def report(draws):
            return draws | numbered("f", latent(np, draws["rho"], draws["alpha"], draws["z"]))

        params = {"rho": tg.positive(), "alpha": tg.positive(), "z": tg.real(11)}
    return tg.Model.from_jax(logp, params), report


def misfit(name, samples, report):
    """The worst mean, in joint standard errors from the reference, and the worst relative error of an sd."""
    reference = json.loads((FOLDER / name / "reference.json").read_text())["parameters"]

    def quantities(draws):
        found = report(draws)
        return np.stack([found[key] for key in reference], axis=-1)

    known = {
        field: np.array([each[field] for each in reference.values()]) for field in ("mean", "sd", "mcse_mean")
    }
    mean, mcse = samples.expect(quantities)
    sd = np.sqrt(samples.expect(lambda draws: (quantities(draws) - mean) ** 2).mean)
    return np.max(np.abs(mean - known["mean"]) / np.hypot(mcse, known["mcse_mean"])), np.abs(
        sd / known["sd"] - 1
    ).max()
