"""Linear regression: the passes that it takes, and its statistics."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from tallgrass.data.matching import matched, opened, replayed
from tallgrass.data.prepared.steps import Inputs
from tallgrass.data.read import Data, Missing
from tallgrass.data.source import Panel
from tallgrass.data.table import Table
from tallgrass.engine.labelled import Labelled
from tallgrass.engine.plan import Cost
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core import refine as refinement
from tallgrass.linalg.core.small import Floats, column_norms, dense, nonzero, norm, upper_factor
from tallgrass.linalg.core.summary import Summary, stack_factors
from tallgrass.stats.formula.design import INTERCEPT
from tallgrass.stats.regression.fitted_model import FittedModel
from tallgrass.stats.regression.groups import GroupSums, add_sums
from tallgrass.stats.regression.linear_fit import LinearFit, cross_validate, factor_of, solve
from tallgrass.stats.regression.observations import Observations, RowTotals, merge_totals, observe, total_up
from tallgrass.stats.regression.roles import Roles, assign_roles
from tallgrass.stats.regression.sandwich import is_moderate, sandwich


class Settings(NamedTuple):
    """`named` has the columns of absorb and weights. Several `ridge` penalties are chosen among."""

    roles: Roles
    named: tuple[str | None, str | None]
    ridge: Sequence[float]
    folds: int
    cov: str
    refine: bool | None

    def cost(self, table: Table) -> Cost:
        """As if no category had more than two levels, which only a pass would tell."""
        further = self.roles.absorbed + (self.cov != "classical")
        cost = refinement.refined_cost(table, self.refine)
        return cost.more(further, further + (self.roles.formula is not None))._replace(row=8)


def fit_fields(
    run: Run, table: Table, settings: Settings, earlier: tuple[FittedModel, int] | None = None
) -> dict[str, Any]:
    """The fields of the result. An `earlier` fit, given with the rows that it dropped, is counted in."""
    roles, named, ridge, folds, cov, refine = settings
    observations = observe(run, table, roles, earlier[0].observations.design if earlier else None)
    design, intercept = observations.design, roles.intercept and not roles.absorbed
    if not design.width and not roles.intercept:
        raise InputError("The model has neither predictors nor an intercept, so there is nothing to fit.")
    parts = total_up(run, table, observations, folds if len(ridge) > 1 else 1)
    totals = reduce(merge_totals, parts)
    dropped = table.rows - totals.nobs
    if earlier is not None:
        observations, totals = _with_earlier(earlier[0], observations, totals)
        dropped += earlier[1]
    errors = (
        cross_validate([part.summary for part in parts], intercept, np.array(ridge))
        if len(ridge) > 1
        else None
    )
    penalty = float(ridge[0 if errors is None else int(np.argmin(errors))])

    summary, effects = totals.summary, observations.effects
    norms, total = _sizes(summary, effects, design.spans_constant)
    fit, unexplained = solve(summary, intercept, penalty, norms)
    coef = np.append(fit.predicted(np.zeros((int(intercept), design.width))), fit.slopes)
    r = factor_of(summary, intercept)[:, :-1]
    refined = not (penalty or roles.absorbed or earlier) and refinement.should_refine(
        refine, table, r[:, fit.kept]
    )
    if refined:
        better = refinement.refine(
            run, table, partial(_whole_rows, observations, intercept), coef, fit.correction
        )
        coef, fit = better.coef[0], fit._replace(slopes=better.coef[0, intercept:])
        # A sum of squares can overflow or underflow where its root does not.
        unexplained = better.rss**0.5 if np.isfinite(better.rss) and 1e-140 < total < 1e140 else unexplained

    # In whitened coordinates, the classical covariance is the identity unless a penalty shrinks it.
    shrinkage: Floats = np.eye(intercept + len(fit.kept))
    if penalty:
        shrinkage[intercept:, intercept:] -= penalty * fit.whitening.T @ fit.whitening
    levels = 0 if effects is None else len(effects.keys)
    used, rows = np.trace(shrinkage) + levels, totals.nobs
    freedom = rows - levels - np.trace(2 * shrinkage - shrinkage @ shrinkage)
    with np.errstate(all="ignore"):
        residual_sd = unexplained / np.sqrt(freedom) if freedom > 0 else np.nan
        unit, covariance, clusters = residual_sd, shrinkage, list[int]()
        # Squares of residuals that are far from 1 would overflow or vanish.
        scale = 1.0 if is_moderate(unexplained) else unexplained
        if cov != "classical":
            covariance, clusters = sandwich(run, table, observations, fit, cov, rows, freedom, scale)
            unit = scale if freedom > 0 else np.nan
        coef = np.where(np.isin(np.arange(-intercept, design.width), [-1, *fit.kept]), coef, np.nan)
        stderr = unit * _deviations(fit.loadings(), covariance) + 0 * coef
        tested = min(clusters) - 1 if clusters else freedom
        share = np.float64(unexplained) / total
        fvalue, constraints = _wald(fit, r, covariance, unit)
        if design.spans_constant and not roles.intercept:
            constraints -= 1
            fvalue = (share**-2 - 1) * freedom / constraints if cov == "classical" else np.nan
        log_likelihood = totals.log_weights / 2 - rows * (
            (np.log(2 * np.pi / rows) + 1) / 2 + np.log(unexplained)
        )
        names = [INTERCEPT] * intercept + design.names()
        return dict(  # noqa: C408
            names=names,
            coef=coef,
            stderr=stderr,
            tvalues=coef / stderr,
            pvalues=2 * special.stdtr(tested, -np.abs(coef / stderr)),
            nobs=rows,
            dropped=dropped,
            rank=len(shrinkage) + levels,
            df_resid=float(freedom),
            r2=float(1 - share**2) if total else np.nan,
            adjusted_r2=float(1 - share**2 * (rows - design.spans_constant) / freedom),
            residual_sd=float(residual_sd),
            fvalue=np.nan if penalty else float(fvalue),
            f_pvalue=np.nan if penalty else float(special.fdtrc(constraints, tested, fvalue)),
            log_likelihood=float(log_likelihood),
            aic=float(2 * used - 2 * log_likelihood),
            bic=float(np.log(rows) * used - 2 * log_likelihood),
            cov=cov,
            clusters=clusters,
            absorbed=levels or None,
            ridge=penalty,
            penalties=None if errors is None else np.array(ridge),
            cv_errors=errors,
            refined=refined,
            aliased=[name for name, value in zip(names, coef, strict=True) if np.isnan(value)],
            model=FittedModel(
                observations, fit, np.float64(unit / scale) ** 2 * covariance, totals, named, scale
            ),
        )


def more_rows(
    fit: Labelled, model: FittedModel, data: Data, y: Data, weights: Data, missing: Missing
) -> tuple[Table, Roles]:
    """Further rows for a fit, with the columns of its own."""
    before = model.observations
    if before.roles.formula is None and y is None:
        raise InputError("This fit was made from arrays, so give the response too: update(X, y).")
    absorb, weights = model.named[0], model.named[1] if weights is None else weights
    formula, names = before.roles.formula, before.roles.predictors
    needed = [*formula.predictor_columns, *formula.response_columns] if formula else names
    data = fit._prepared(data, needed and [*needed, *filter(None, model.named)], before.design.inputs)
    if names and data.parts[0].source.names:
        data = data.one_each([*names, *filter(None, model.named)])
    elif fit._grid is not None:
        data = matched(data, Inputs(None, before.design.inputs, fit._grid))
    if y is not None and fit._recipe and fit._recipe.response:
        y = replayed(opened(y), fit._with_functions(fit._recipe.response), ())
    table, roles = assign_roles(
        data, before.roles.formula or y, before.roles.intercept, missing, absorb, weights
    )
    if (
        roles[2:] != before.roles[2:]
        or table.width != before.design.table_width + roles.absorbed + roles.weighted
    ):
        raise InputError("The new rows must have the old ones' predictors, weights and absorbed category.")
    return table, roles


def _with_earlier(
    earlier: FittedModel, now: Observations, totals: RowTotals
) -> tuple[Observations, RowTotals]:
    """The old rows are 0 in the columns of new levels."""
    places = {name: place for place, name in enumerate(now.design.names())}
    old = (
        [*map(places.__getitem__, earlier.observations.design.names()), -1]
        if now.design.formula
        else slice(None)
    )

    def widened(values: Floats) -> Floats:
        wide = np.zeros((*values.shape[:-1], now.design.width + 1))
        wide[..., old] = values
        return wide

    weight, origin, offset, r = earlier.totals.summary
    before = Summary(weight, widened(origin), widened(offset), upper_factor(widened(r)))
    totals = merge_totals(earlier.totals._replace(summary=before), totals)
    if now.effects is None or earlier.observations.effects is None:
        return now, totals
    keys, sums = earlier.observations.effects
    both = [GroupSums(keys, np.hstack([sums[:, :1], widened(sums[:, 1:])])), now.effects]
    keys, sums = add_sums(
        *(
            each._replace(sums=np.hstack([each.sums[:, :1], each.sums[:, :1] * each.sums[:, 1:]]))
            for each in both
        )
    )
    merged = GroupSums(keys, np.hstack([sums[:, :1], sums[:, 1:] / sums[:, :1]]))
    # A level's mean moves, and all its rows' distances from it with that.
    moves = [
        np.sqrt(each.sums[:, :1]) * (each.sums - merged.sums[merged.places(each.keys)])[:, 1:]
        for each in both
    ]
    summary = totals.summary._replace(r=stack_factors(totals.summary.r, np.vstack(moves)))
    return now._replace(effects=merged), totals._replace(summary=summary)


def _sizes(summary: Summary, effects: GroupSums | None, centred: bool) -> tuple[Floats, float]:
    """The norms of the columns as they came, and that of the response: about its mean, if `centred`."""
    if effects is None:
        return summary.norms(), norm(summary.r[:, -1]) if centred else float(summary.norms()[-1])
    roots, means = np.sqrt(effects.sums[:, :1]), effects.sums[:, 1:]
    between = roots[:, 0] * (means[:, -1] - np.average(means[:, -1], weights=effects.sums[:, 0]))
    return np.hypot(summary.norms(), column_norms(roots * means)), norm(
        np.append(between, summary.norms()[-1])
    )


def _whole_rows(observations: Observations, intercept: bool, panel: Panel) -> tuple[Floats, Floats | None]:
    panel = np.array(dense(panel), np.float64)
    if observations.roles.weighted:
        # A row of weight 0 may have a level that the design lacks.
        weights = panel[:, -1 - observations.roles.clusterings]
        if not weights.any():
            return np.zeros((1, intercept + observations.design.width + 1)), None
        panel = panel[weights > 0]
    rows, row_weights = observations.read(panel)
    return np.hstack([np.ones((len(rows), int(intercept))), rows]), row_weights


def _deviations(loadings: Floats, covariance: Floats) -> Floats:
    sizes = nonzero(column_norms(loadings.T))
    units = loadings / sizes[:, None]
    return np.asarray(sizes * np.sqrt(((units @ covariance) * units).sum(axis=1)))


def _wald(fit: LinearFit, r: Floats, covariance: Floats, unit: float) -> tuple[float, int]:
    """The F statistic for all slopes being 0, and how many of them the covariance can test."""
    first, white = len(fit.level), r @ fit.whitening
    covariance, effect = covariance[first:, first:], white.T @ (r @ fit.slopes) / unit
    if not (len(effect) and np.isfinite(covariance).all()) or np.isnan(unit):
        return np.nan, len(effect)
    variances, axes = np.linalg.eigh(covariance)
    tested = variances > 1e-10 * variances[-1]
    return float(np.sum((effect @ axes[:, tested]) ** 2 / variances[tested]) / tested.sum()), int(
        tested.sum()
    )
