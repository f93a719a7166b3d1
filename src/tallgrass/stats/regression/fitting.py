"""Linear regression: the passes that it takes, and its statistics."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.matching import match_inputs, open_like_fit, replay_steps, take_levels_like_fit
from tallgrass.data.prepared.steps import Inputs
from tallgrass.data.read import Data, Missing
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost
from tallgrass.engine.results import Labelled
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core import refine as refinement
from tallgrass.linalg.core.small import Floats, column_norms, dense, norm, upper_factor
from tallgrass.linalg.core.summary import Summary, stack_factors
from tallgrass.stats.formula.design import INTERCEPT
from tallgrass.stats.regression.fitted_model import FittedModel
from tallgrass.stats.regression.groups import GroupSums, add_sums
from tallgrass.stats.regression.inference import (
    AREG,
    coefficients,
    criteria,
    f_of_slopes,
    f_pvalue,
    find_test_freedom,
    gaussian_fields,
    repair_covariance,
    shrinkage_of,
    spans_constant,
    term_fields,
)
from tallgrass.stats.regression.linear_fit import cross_validate, factor_of, solve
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
    cutoff_factors = observations.find_cutoff_factors(table)
    if earlier is not None:  # The old rows keep their rounding.
        old = _find_old_places(earlier[0], observations)
        cutoff_factors[old] = np.maximum(cutoff_factors[old], earlier[0].cutoff_factors)
    is_centred = (
        design.spans_constant
        or bool(roles.absorbed)
        or spans_constant(summary, summary.norms() * cutoff_factors, list(range(design.width)))
    )
    norms, total = _sizes(summary, effects, is_centred)
    fit, unexplained = solve(summary, intercept, penalty, norms * cutoff_factors, design.find_sort_keys())
    coef = coefficients(fit)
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

    shrinkage, used, taken = shrinkage_of(fit, penalty)
    levels, rows = 0 if effects is None else len(effects.keys), totals.nobs
    freedom = np.float64(rows - levels - taken)
    with np.errstate(all="ignore"):
        figures = gaussian_fields(unexplained, total, rows, totals.log_weights, freedom, is_centred)
        unit, covariance, clusters = figures["residual_sd"], shrinkage, list[int]()
        # Squares of residuals that are far from 1 would overflow or vanish.
        scale = 1.0 if is_moderate(unexplained) else unexplained
        notes = None
        if cov != "classical":
            covariance, clusters = sandwich(run, table, observations, fit, cov, rows, freedom, scale)
            covariance, notes = repair_covariance(covariance, (unit / scale) ** 2, fit)
            unit = scale if freedom > 0 else np.nan
        tested = find_test_freedom(None, penalty, clusters, freedom)
        means = summary.mean[:-1] if is_centred and not (intercept or levels) else None
        fvalue, constraints = f_of_slopes(fit, covariance, unit, means)
        return dict(
            **term_fields(
                [INTERCEPT] * intercept + design.names(), coef, fit, covariance, unit, tested, notes
            ),
            **figures,
            **criteria(figures["log_likelihood"], used + levels, rows),
            nobs=rows,
            dropped=dropped,
            rank=len(shrinkage) + levels,
            df_resid=float(freedom),
            fvalue=np.nan if penalty else float(fvalue),
            f_pvalue=f_pvalue(fvalue, constraints, tested),
            cov=cov,
            clusters=clusters,
            absorbed=levels or None,
            r2_within=float(1 - (unexplained / np.float64(summary.norms()[-1])) ** 2) if levels else None,
            convention=AREG if levels else None,
            ridge=penalty,
            penalties=None if errors is None else np.array(ridge),
            cv_errors=errors,
            refined=refined,
            model=FittedModel(
                observations,
                fit,
                np.float64(unit / scale) ** 2 * covariance,
                totals,
                named,
                scale,
                cutoff_factors[:-1],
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
    if names and data.parts[0].source.schema.names:
        data = data.one_each([*names, *filter(None, model.named)])
    elif fit._grid is not None:
        data = match_inputs(data, Inputs(None, before.design.inputs, fit._grid))
    if y is not None and fit._recipe and fit._recipe.response:
        y = replay_steps(open_like_fit(y), fit._with_functions(fit._recipe.response), ())
    table, roles = assign_roles(
        data, before.roles.formula or y, before.roles.intercept, missing, absorb, weights
    )
    table = take_levels_like_fit(table, fit._recipe)
    if (
        roles[2:] != before.roles[2:]
        or table.width != before.design.table_width + roles.absorbed + roles.weighted
    ):
        raise InputError("The new rows must have the old ones' predictors, weights and absorbed category.")
    return table, roles


def _find_old_places(earlier: FittedModel, now: Observations) -> list[int]:
    """Where the earlier fit's predictors are among the present ones."""
    if not now.design.formula:
        return list(range(now.design.width))
    places = {name: place for place, name in enumerate(now.design.names())}
    return [places[name] for name in earlier.observations.design.names()]


def _with_earlier(
    earlier: FittedModel, now: Observations, totals: RowTotals
) -> tuple[Observations, RowTotals]:
    """The old rows are 0 in the columns of new levels."""
    old = [*_find_old_places(earlier, now), -1]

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


def _whole_rows(observations: Observations, intercept: bool, batch: Batch) -> tuple[Floats, Floats | None]:
    batch = np.array(dense(batch), np.float64)
    if observations.roles.weighted:
        # A row of weight 0 may have a level that the design lacks.
        weights = batch[:, -1 - observations.roles.clusterings]
        if not weights.any():
            return np.zeros((1, intercept + observations.design.width + 1)), None
        batch = batch[weights > 0]
    rows, row_weights = observations.read(batch)
    return np.hstack([np.ones((len(rows), int(intercept))), rows]), row_weights
