"""Bayesian linear regression with the conjugate normal-inverse-gamma prior, from the summary."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np
from scipy import special
from scipy.linalg import solve_triangular

from tallgrass.data.block import RowMap
from tallgrass.data.dask_array import da
from tallgrass.data.read import Data, Missing
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.display.charts import Bars, Chart
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Plan, TallOptionsBesideMissing
from tallgrass.engine.results import Application, Labelled, array, hidden, result
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.rank import find_independent_columns
from tallgrass.linalg.core.small import Floats, dense, pad_rows, upper_factor
from tallgrass.linalg.core.summarize import estimate_summary_cost
from tallgrass.stats.formula.design import INTERCEPT
from tallgrass.stats.priors import normal_prior, positive_entry, read_prior
from tallgrass.stats.regression.linear_fit import choose_factor
from tallgrass.stats.regression.observations import Observations, check_columns, find_design
from tallgrass.stats.regression.problem import summarize_observations
from tallgrass.stats.regression.roles import Roles, assign_roles


class Predictive(NamedTuple):
    """For each row, lazily, a Student t with `dof` degrees of freedom, centre `mean` and `scale`."""

    mean: da.Array
    sd: da.Array
    scale: da.Array
    dof: float

    def interval(self, alpha: float = 0.05) -> da.Array:
        margin = -special.stdtrit(self.dof, alpha / 2) * self.scale
        bounds: da.Array = da.stack([self.mean - margin, self.mean + margin], axis=1)
        return bounds


@result("stats.BayesianRegression")
class BayesianRegression(Labelled):
    """The coefficients' posterior is a Student t with `dof` degrees of freedom, whose mode `map` is its mean.

    The noise variance's is inverse-gamma, with `shape` and `scale`.
    """

    names: list[str]
    mean: Floats = array("term")
    sd: Floats = array("term")
    map: Floats = array("term", shown=False)
    cov: Floats = array("term", "other_term", shown=False)
    shape: float
    scale: float
    dof: float
    log_evidence: float | None
    nobs: int
    dropped: int
    observations: Observations = hidden()
    # The means of [X | y], the coefficients about them, and a root of their covariance for unit noise.
    about_means: tuple[Floats, Floats, Floats] = hidden()

    def predict(self, data: Data, missing: Missing = "error") -> Predictive:
        """The distribution of a new observation at each row."""
        rows = RowMap(partial(_predict, self.observations, *self.about_means), (2,))
        both = self.observations.apply(self, data, rows).lazily(missing)
        scale = both[:, 1] * np.sqrt(self.scale / self.shape)
        return Predictive(
            both[:, 0], both[:, 1] * np.sqrt(_mean_variance(self.shape, self.scale)), scale, self.dof
        )

    def _applied(self, data: Data) -> Application:
        both = partial(_predict, self.observations, *self.about_means)
        return self.observations.apply(self, data, RowMap(lambda batch: both(batch)[:, 0]))

    def _charts(self) -> list[Chart]:
        bounds = self.mean[:, None] + np.outer(self.sd, [-2, 2])
        return [Bars("Posterior means ± 2 sd", "", "", self.names, self.mean, bounds)]

    def _labels(self) -> Mapping[str, Any]:
        return {"term": self.names}


@operation
def bayes_regress(
    data: Data,
    formula: Data,
    prior: Mapping[str, Any] | None = None,
    *,
    weights: str | Data = None,
    missing: Missing = "error",
    intercept: bool = True,
    **job: Unpack[TallOptionsBesideMissing],
) -> Plan[BayesianRegression]:
    """Find the exact posterior of a linear regression.

    Args:
        data: The table, or the predictors alone.
        formula: A formula of the table's columns, or the response as data.
        prior: A dict of mean, cov, shape and scale, for coefficients ~ N(mean, variance x cov) and
            variance ~ inverse gamma(shape, scale). By default, the flat reference prior.
        weights: Inverse variances: a column's name, or data.
        missing: Whether a missing or infinite value in a column used is an error, or drops its row.
        intercept: Whether to fit one.
    """
    given = read_prior(prior, required=("cov", "shape", "scale"), optional=("mean",))
    table, roles = assign_roles(data, formula, intercept, missing, weights=weights)
    check_columns(table, roles)
    return Plan(
        partial(_posterior, roles, given),
        [table],
        cost=lambda table: estimate_summary_cost(table).more(0, 1),
        arguments={"roles": roles, "intercept": roles.intercept},
    )


def _posterior(
    roles: Roles, prior: Mapping[str, Floats] | None, run: Run, table: Table
) -> BayesianRegression:
    """The prior is more rows of a least-squares problem, in coefficients about the means."""
    observations = Observations(roles, find_design(run, table, roles))
    sums = summarize_observations(run, table, observations)
    summary, count, log_weights = sums.summary, sums.rows, sums.log_weights
    first, names = int(roles.intercept), [INTERCEPT] * roles.intercept + observations.design.names()
    size, means = len(names), summary.mean * first
    r = choose_factor(summary, roles.intercept)
    rows = np.vstack(
        [np.sqrt(summary.rows) * np.eye(first, size + 1), np.hstack([np.zeros((len(r), first)), r])]
    )
    # The coefficients are turn @ those about the means + shift.
    turn, shift = np.eye(size), np.eye(first, size).sum(axis=0) * means[-1]
    turn[:first, first:] = -means[:-1]
    if prior is None:
        norms = summary.norms() * observations.find_cutoff_factors(table)
        kept = {at + first for at in find_independent_columns(r[:, :-1], norms[:-1])}
        if aliased := [names[at] for at in range(first, size) if at not in kept]:
            raise InputError(
                f"{', '.join(aliased)} depend on earlier columns. Leave them out, or give a prior."
            )
        shape, scale = -size / 2, 0.0
    else:
        centre, root = normal_prior(prior, names)
        rows = np.vstack([rows, root @ np.column_stack([turn, centre - shift])])
        shape, scale = positive_entry(prior, "shape"), positive_entry(prior, "scale")
    if shape + count / 2 <= 0:
        raise InputError(f"{count} rows can't settle {size} coefficients and the noise. Give a prior.")
    factor = upper_factor(pad_rows(rows, size + 1))
    spread = solve_triangular(factor[:size, :size], np.eye(size))
    about = solve_triangular(factor[:size, :size], factor[:size, size])
    new_shape, new_scale = shape + count / 2, scale + factor[size, size] ** 2 / 2
    log_evidence = None
    if prior is not None:
        volumes = (
            np.linalg.slogdet(root)[1]
            + np.linalg.slogdet(spread)[1]
            + (log_weights - count * np.log(2 * np.pi)) / 2
        )
        gammas = special.gammaln(new_shape) - special.gammaln(shape)
        log_evidence = float(volumes + gammas + shape * np.log(scale) - new_shape * np.log(new_scale))
    mean, cov = (
        turn @ about + shift,
        _mean_variance(new_shape, new_scale) * (turn @ spread) @ (turn @ spread).T,
    )
    return BayesianRegression(
        names=names,
        mean=mean,
        sd=np.sqrt(np.diag(cov)),
        map=mean,
        cov=cov,
        shape=new_shape,
        scale=float(new_scale),
        dof=2 * new_shape,
        log_evidence=log_evidence,
        nobs=count,
        dropped=table.rows - count,
        observations=observations,
        about_means=(means, about, spread),
    )


def _mean_variance(shape: float, scale: float) -> float:
    return scale / (shape - 1) if shape > 1 else np.inf


def _predict(
    observations: Observations, means: Floats, about: Floats, spread: Floats, batch: Batch
) -> Floats:
    x = observations.design.matrix(np.asarray(dense(batch), np.float64), response=False) - means[:-1]
    x = np.hstack([np.ones((len(x), len(about) - x.shape[1])), x])
    return np.column_stack([x @ about + means[-1], np.sqrt(1 + ((x @ spread) ** 2).sum(axis=1))])
