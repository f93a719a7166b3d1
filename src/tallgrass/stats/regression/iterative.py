"""Regression at any width, where sparse predictors stay sparse and no factor is made."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tallgrass.data.block import Block
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.run import Run
from tallgrass.linalg.core.conjugate_gradients import Tolerance
from tallgrass.linalg.core.newton_cg import NewtonCG, Responses, Solution, explain_missed
from tallgrass.linalg.core.small import EPS, Floats, dense
from tallgrass.stats.formula.design import INTERCEPT
from tallgrass.stats.formula.parts import RESPONSE
from tallgrass.stats.formula.terms import OFFSET
from tallgrass.stats.regression.families import FAMILIES
from tallgrass.stats.regression.folds import Folds
from tallgrass.stats.regression.inference import Estimates, measure_gaussian_fit
from tallgrass.stats.regression.irls import Totals
from tallgrass.stats.regression.linear_fit import LinearFit
from tallgrass.stats.regression.model import FittedModel
from tallgrass.stats.regression.observations import Observations, read_weights
from tallgrass.stats.regression.weighted import BATCH_NUMBERS


@dataclass(frozen=True)
class RowReader:
    """The design has so many `predictors`, then `offsets`, then `responses`. A batch has at most `rows`."""

    observations: Observations
    family: str | None
    predictors: int
    offsets: int
    responses: int
    folds: Folds | None = None
    rows: int | None = None

    @classmethod
    def of(cls, observations: Observations, kinds: list[str], family: str | None) -> "RowReader":
        offsets, others = kinds.count(OFFSET), kinds.count(RESPONSE)
        return cls(observations, family, len(kinds) - offsets - others, offsets, 1 + others)

    def name_terms(self) -> list[str]:
        roles, design = self.observations
        return [INTERCEPT] * roles.intercept + design.names()[: self.predictors]

    def __call__(self, block: Block) -> Iterator[tuple[Batch, Responses]]:
        """The rows that have a weight."""
        roles, design = self.observations
        folds = self.folds.assign(block) if self.folds else None
        # What a formula computes from is dense, and its design may be much wider.
        trailing = roles.weighted if design.formula else block.width - self.predictors
        rows = max(256, BATCH_NUMBERS // (1 + design.width)) if design.formula else self.rows
        for x, rest in (
            block.split(trailing, rows) if design.formula is None else _split(block, trailing, rows)
        ):
            own, folds = (None, None) if folds is None else np.split(folds, [len(rest)])
            weights = read_weights(roles, rest)
            if weights is not None and not (counts := weights > 0).all():
                x, rest, weights, own = (
                    x[counts],
                    rest[counts],
                    weights[counts],
                    own if own is None else own[counts],
                )
            if len(rest):
                yield self._arrange(x, rest, np.ones(len(rest)) if weights is None else weights, own)

    def _arrange(self, x: Batch, rest: Floats, weights: Floats, folds: Any) -> tuple[Batch, Responses]:
        if (design := self.observations.design).formula is not None:
            x, rest = np.hsplit(design.matrix(x, response=True), [self.predictors])
        offset = rest[:, : self.offsets].sum(axis=1, keepdims=True)
        y = rest[:, self.offsets :][:, : self.responses]
        if self.family is None:
            return x, Responses(y - offset, weights[:, None], 0.0, folds)
        FAMILIES[self.family].check(y, self.family)
        return x, Responses(y, weights[:, None], offset, folds)


def fit_iteratively(
    run: Run,
    table: Table,
    observations: Observations,
    kinds: list[str],
    family: str | None,
    ridge: float,
    tolerance: Tolerance,
) -> tuple[FittedModel, Estimates]:
    read, intercept = RowReader.of(observations, kinds, family), observations.roles.intercept
    solver = NewtonCG(run, table, read, ridge, FAMILIES.get(family or ""), intercept)
    found = solver.solve(tolerance, observations.find_cutoff_factors(table)[: read.predictors])
    (_, columns, link, rows), point = found.centres, found.point
    origin, offset = np.append(columns.origin, link.base), np.append(columns.offset, point.level)
    fit = LinearFit.of_slopes(origin, offset, point.slopes, intercept)
    problems = [] if found.converged else [explain_missed(found.residual, found.iterations, tolerance)]
    common = {
        "names": read.name_terms(),
        "nobs": rows,
        "dropped": table.rows - rows,
        "df_resid": np.nan,
        "cov": "none",
        "clusters": [],
        "ridge": ridge,
        "refined": False,
        "residual": found.residual,
        "iterations": found.iterations,
        "converged": found.converged,
        "problems": problems,
    } | dict.fromkeys(("rank", "absorbed", "penalties", "cv_errors"))
    unknown = np.full(read.responses, np.nan)
    figures = _measure_fit(run, table, read, found) | {"aic": unknown, "bic": unknown}
    estimates = Estimates(common, figures, np.ones(read.responses), unknown, None, None)
    return FittedModel.of_fit(observations, kinds, fit, family), estimates


def _measure_fit(run: Run, table: Table, read: RowReader, found: Solution) -> dict[str, Floats]:
    (roles, _), rows, point = read.observations, found.centres.rows, found.point
    survey = found.centres.survey
    log_weights, saturated, constant = (
        run.fold("constants", table, partial(_sum_constants, read))
        if read.family or roles.weighted
        else [0] * 3
    )
    if read.family is None:
        total = found.start.pearson
        if not roles.intercept and _spans_constant(read, found):
            total = run.fold("total", table, partial(_sum_squares, read, survey.totals[2:] / survey.rows))
        return measure_gaussian_fit(np.sqrt(point.pearson), np.sqrt(total), rows, log_weights, np.nan, False)
    totals = Totals(survey.rows, survey.totals[-1], point.kernel[0], saturated, constant, point.pearson[0], 0)
    figures, _ = totals.measure_fit(read.family, rows, np.nan, bool(read.offsets))
    return {name: np.array([each]) for name, each in figures.items()}


def _spans_constant(read: RowReader, found: Solution) -> bool:
    """Indicators in a matrix show only in residuals that add up to 0, as they do with an intercept."""
    survey, point = found.centres.survey, found.point
    is_constant = (survey.find_squares(True) == 0) & (survey.mean != 0)
    rounding = 10 * max(found.residual, EPS) * np.sqrt(survey.rows * found.start.pearson)
    adds_up = (abs(point.level_gradient) <= rounding).all()
    return bool(read.observations.design.spans_constant or is_constant.any() or adds_up)


def _sum_squares(read: RowReader, means: Floats, block: Block) -> Floats:
    return sum((rows.weights[:, 0] @ (rows.values - means) ** 2 for _, rows in read(block)), 0 * means)


def _sum_constants(read: RowReader, block: Block) -> Floats:
    """The weights' logarithms, and the parts of the log-likelihood that no coefficient changes."""
    totals = np.zeros(3)
    for _, (y, weights, _, _) in read(block):
        saturated, constant = FAMILIES[read.family].constants(y, weights, 1.0) if read.family else (0, 0)
        totals += np.log(weights).sum(), np.sum(weights * saturated), np.sum(constant)
    return totals


def _split(block: Block, trailing: int, rows: int | None) -> Iterator[tuple[Floats, Floats]]:
    """As `Block.split`, but dense and checked."""
    for batch in block.batches(rows):
        whole = np.asarray(dense(batch), np.float64)
        yield whole, whole[:, block.width - trailing :]
