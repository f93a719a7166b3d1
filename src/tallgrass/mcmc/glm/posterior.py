"""A generalised linear model's posterior, on coefficients of columns that are centred and scaled."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.table import Table
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import column_norms, nonzero
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.glm.likelihoods import GaussianErrors, GlmRows, Likelihood, Tall
from tallgrass.stats.formula.design import INTERCEPT
from tallgrass.stats.priors import normal_prior
from tallgrass.stats.regression.irls import NewtonState
from tallgrass.stats.regression.linear_fit import choose_factor
from tallgrass.stats.regression.observations import Observations, find_design
from tallgrass.stats.regression.problem import summarize_observations
from tallgrass.stats.regression.roles import Roles

_WEAK = 2.5
_MOST_NEWTON_STEPS = 50


class Posterior(NamedTuple):
    """The coefficients are `turn` @ point + `shift`. A priori, `root` @ point - `centre` is N(0, I).

    In the Gaussian family, sigma is `noise` x exp(the point's last entry), and has the prior mean `noise`.
    """

    likelihood: Likelihood
    names: list[str]
    turn: Array
    shift: Array
    root: Array
    centre: Array
    noise: float | None
    start: Array
    prior: str

    def logps(self, points: Array) -> Array:
        return np.nan_to_num(
            self.likelihood.logps(points) + self._log_prior(points), nan=-np.inf, neginf=-np.inf
        )

    def laplace(self) -> tuple[Array, Array]:
        """The mode, by Newton's method with halved steps, and a root of the covariance there."""
        state = NewtonState(self.start, np.zeros_like(self.start))
        while state.iterations < _MOST_NEWTON_STEPS and not (state.found and state.found[1] < 1e-3):
            state = state.advance(self._evaluated)
        return state.point + state.step, state.found[0]

    def _evaluated(self, point: Array, last_step: Array, least: float) -> tuple[float, Array, Any] | None:
        """It finds the root, and twice the rise that the step promises."""
        logp, gradient, information = self._curvature(point)
        if not logp >= least:
            return None
        root = np.linalg.inv(np.linalg.cholesky(information)).T
        step = root @ (root.T @ gradient)
        return logp, step, (root, step @ gradient)

    def _log_prior(self, points: Array) -> Array:
        misfit = self.root @ points[: len(self.names)] - self.centre[:, None]
        return -(misfit**2).sum(axis=0) / 2 + (0 if self.noise is None else points[-1] - np.exp(points[-1]))

    def _curvature(self, point: Array) -> tuple[float, Array, Array]:
        logp, gradient, information = self.likelihood.curvature(point)
        size, gradient, information = len(self.names), gradient.copy(), information.copy()
        gradient[:size] -= (self.root @ point[:size] - self.centre) @ self.root
        information[:size, :size] += self.root.T @ self.root
        gradient[size:] += 1 - np.exp(point[size:])
        information[size:, size:] += np.exp(point[size:])
        return logp + self._log_prior(point[:, None])[0], gradient, information


def posterior_of(
    run: Run, table: Table, roles: Roles, family: str, prior: Mapping[str, Array] | None
) -> Posterior:
    observations = Observations(roles, find_design(run, table, roles))
    sums = summarize_observations(run, table, observations)
    summary, rows = sums.summary, sums.rows
    first, names = int(roles.intercept), [INTERCEPT] * roles.intercept + observations.design.names()
    if not names:
        raise InputError("The model has neither predictors nor an intercept, so there is nothing to sample.")
    r = choose_factor(summary, roles.intercept)
    means, scales = summary.mean * first, nonzero(column_norms(r) / np.sqrt(rows))
    noise = float(scales[-1]) if family == "gaussian" else None
    turn, shift = np.diag(np.append(np.ones(first), 1 / scales[:-1])), np.zeros(len(names))
    turn[:first, first:] = -means[:-1] / scales[:-1]
    start = np.zeros(len(names) + (noise is not None))
    likelihood: Likelihood = Tall(run, table, GlmRows(observations, family, means[:-1], scales[:-1]))
    if noise is not None:
        turn, shift[:first] = noise * turn, means[-1]
        level = np.sqrt(rows) * np.eye(first, len(names) + 1)
        likelihood = GaussianErrors(
            np.vstack([level, np.hstack([np.zeros((len(r), first)), r / scales])]), rows
        )
    elif family == "poisson":
        start[:first] = np.log(max(summary.mean[-1], 0) + 1 / rows)

    centres: Array
    if prior is None:
        root, centre = np.eye(len(names)) / _WEAK, start[: len(names)] / _WEAK
        deviations = _WEAK * np.diag(turn)
        centres = np.append(shift[:first] + start[:first], np.zeros(len(names) - first))
        shown = [f"{name} at the means" if at < first else name for at, name in enumerate(names)]
    else:
        centres, whitening = normal_prior(prior, names)
        root, centre, shown = whitening @ turn, whitening @ (centres - shift), names
        deviations = np.linalg.norm(np.linalg.inv(whitening), axis=1)
    distributions = [
        f"{name} ~ N({mean:.4g}, {sd:.4g}²)"
        for name, mean, sd in zip(shown, centres, deviations, strict=True)
    ]
    distributions += [f"sigma ~ exponential with mean {noise:.4g}"] if noise is not None else []
    return Posterior(likelihood, names, turn, shift, root, centre, noise, start, "; ".join(distributions))
