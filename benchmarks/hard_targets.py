"""Posteriors that mislead samplers, each with a quantity whose mean is known. A run is right or flagged."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from harness import Row
from scipy import stats

import tallgrass as tg
from tallgrass.demo.schools import EFFECTS, ERRORS

UNITS = (0.01, 1, 100)


class Hard(NamedTuple):
    """`logp` takes the array library and one point. `quantity` takes points along the last axis."""

    size: int
    logp: Callable
    quantity: Callable
    mean: float

    def model(self, unit):
        import jax.numpy as jnp

        return tg.Model.from_jax(lambda x: self.logp(jnp, x / unit), self.size)

    def errors_off(self, samples, unit):
        mean, error = samples.expect(lambda draws: self.quantity(draws["x"] / unit))
        # A quantity that never varied has no error to show.
        return abs(mean - self.mean) / max(error, 1e-9)


def funnel(size):
    def logp(xp, x):
        return -(x[0] ** 2) / 18 - size * x[0] / 2 - xp.exp(-x[0]) * (x[1:] ** 2).sum() / 2

    return Hard(size + 1, logp, lambda x: x[..., 0], 0.0)


def mixture(size, weight, gap, sd):
    """A standard normal and, with `weight`, one of that sd at `gap` in every coordinate."""

    def parts(xp, x):
        other = np.log(weight) - size * np.log(sd) - (((x - gap) / sd) ** 2).sum(axis=-1) / 2
        return np.log1p(-weight) - (x**2).sum(axis=-1) / 2, other

    def share(x):
        return np.exp(parts(np, x)[1] - np.logaddexp(*parts(np, x)))

    return Hard(size, lambda xp, x: xp.logaddexp(*parts(xp, x)), share, weight)


def student(size, freedom):
    def logp(xp, x):
        return -(freedom + 1) / 2 * xp.log1p(x**2 / freedom).sum()

    return Hard(size, logp, lambda x: (np.abs(x) > 3).mean(axis=-1), 2 * stats.t.sf(3, freedom))


def mean_of_tau(effects, errors, unit=1.0):
    """In the eight schools model, by quadrature, with the groups and their mean integrated out."""
    tau = unit * np.geomspace(1e-7, 1e4, 20_001)
    weights = 1 / (errors**2 + tau[:, None] ** 2)
    precision = weights.sum(axis=1) + 1 / (5 * unit) ** 2
    mu = weights @ effects / precision
    evidence = np.log(weights).sum(axis=1) - np.log(precision) - weights @ effects**2 + precision * mu**2
    mass = np.exp((evidence - evidence.max()) / 2) * tau / (1 + (tau / (5 * unit)) ** 2)
    return mass @ tau / mass.sum()


def hierarchy(effects, errors, unit=1.0):
    """Centred, in the mean, the log of tau, and the groups."""

    def logp(xp, x):
        mu, tau, theta = x[0], xp.exp(x[1]), x[2:]
        terms = ((theta - mu) / tau) ** 2 + ((effects - theta) / errors) ** 2
        prior = -((mu / (5 * unit)) ** 2) / 2 - xp.log1p((tau / (5 * unit)) ** 2)
        return prior - terms.sum() / 2 - (len(effects) - 1) * x[1]

    return Hard(2 + len(effects), logp, lambda x: np.exp(x[..., 1]), mean_of_tau(effects, errors, unit))


def intercepts(seed, unit):
    """Thirty groups that their data tell apart, measured in that unit."""
    rng = np.random.default_rng(seed)
    errors = rng.uniform(0.3, 1, 30)
    return hierarchy(unit * (rng.normal(3, 2, 30) + rng.normal(0, errors)), unit * errors, unit)


TARGETS = {
    "funnel of 9": funnel(9),
    "funnel of 2": funnel(2),
    "centred schools": hierarchy(EFFECTS, ERRORS),
    "centred schools, precise": hierarchy(EFFECTS, 0.3 * ERRORS),
    "spike in 10": mixture(10, 0.1, 0, 0.1),
    "spike in 2": mixture(2, 0.3, 0, 0.01),
    "spike aside": mixture(5, 0.3, 1, 0.1),
    "far modes": mixture(2, 0.2, 12, 1),
    "near modes": mixture(2, 0.2, 3.5, 1),
    "modes of two widths": mixture(10, 0.3, 4, 0.4),
    "Cauchy": student(3, 1),
    "Student t of 3": student(10, 3),
    "banana": Hard(2, lambda xp, x: -(x[0] ** 2) / 2 - 2 * (x[1] - x[0] ** 2) ** 2, lambda x: x[..., 1], 1.0),
}


def quietly(model, **options):
    with warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
        return tg.sample(model, **{"ess": 1000} | options)


def outcome(target, model, unit, seed):
    samples = quietly(model, seed=seed)
    return (
        "flagged" if not samples.converged else "right" if target.errors_off(samples, unit) < 4.5 else "wrong"
    )


def rows():
    found = {}
    for name, target in TARGETS.items():
        models = {unit: target.model(unit) for unit in UNITS}
        found[name] = [outcome(target, models[unit], unit, seed) for unit in UNITS for seed in (1, 2, 3)]
    counts = {
        kind: sum(each.count(kind) for each in found.values()) for kind in ("right", "flagged", "wrong")
    }
    yield Row(
        f"`ess=1000` on {len(found)} hard targets, in three units and three seeds",
        "the truth",
        ", ".join(f"{count} {kind}" for kind, count in counts.items()),
        "",
        "",
        "none wrong and converged",
        not counts["wrong"],
        "; ".join(f"{name}: {each.count('wrong')} wrong" for name, each in found.items() if "wrong" in each),
    )
    gradients, right = {}, 0
    for unit in UNITS:
        targets = [intercepts(seed, unit) for seed in range(12)]
        runs = [quietly(target.model(1)) for target in targets]
        right += sum(
            run.converged and each.errors_off(run, 1) < 4.5 for each, run in zip(targets, runs, strict=True)
        )
        gradients[unit] = np.mean([run.gradients for run in runs])
    spread = max(gradients.values()) / min(gradients.values())
    yield Row(
        "centred random intercepts, 12 data sets in units of 0.01, 1 and 100",
        "quadrature",
        f"{right} right and converged",
        "",
        f"gradients differ by {spread:.1f}x",
        "all, at about one cost",
        right == 36 and spread < 1.5,
    )
