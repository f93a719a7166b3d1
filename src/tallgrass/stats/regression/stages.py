"""Least squares in one stage or two, from the summary of all the columns, and the scores of its errors."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from tallgrass.data.block import Block
from tallgrass.data.table import Table
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.rank import independent_columns
from tallgrass.linalg.core.small import Floats, upper_factor
from tallgrass.linalg.core.summary import Summary
from tallgrass.stats.formula.parts import CONTROL, ENDOGENOUS, INSTRUMENT
from tallgrass.stats.regression.linear_fit import LinearFit, factor_of, solve
from tallgrass.stats.regression.projection import Problem, Rows, blocks_for
from tallgrass.stats.regression.sandwich import inflation, require_clusters


class Stages(NamedTuple):
    """The `fit` is of the `regressors` among the columns. The rest are maps of the centred columns.

    `white` gives the regressors as the instruments predict them, where XᵀX is the identity, and `excluded`
    the same of what the instruments add to the controls. `misfits` gives the residuals: of the fit, and then
    of each first stage. `strengths` has those stages' coefficients on `excluded`.
    """

    fit: LinearFit
    regressors: list[int]
    white: Floats
    excluded: Floats
    misfits: Floats
    strengths: Floats
    first_rank: int = 0


def staged(
    summary: Summary,
    intercept: bool,
    norms: Floats,
    sort_keys: Any,
    kinds: Sequence[str],
    names: Sequence[str],
    ridge: float,
) -> Stages:
    controls, endogenous, instruments = (
        [at for at, each in enumerate(kinds) if each == kind] for kind in (CONTROL, ENDOGENOUS, INSTRUMENT)
    )
    if not (endogenous or instruments):
        return in_one_stage(solve(summary, intercept, ridge, norms, sort_keys)[0])
    r, identity, regressors = factor_of(summary, intercept), np.eye(len(norms)), controls + endogenous

    def independent(columns: list[int]) -> list[int]:
        return [columns[at] for at in independent_columns(r[:, columns], norms[columns], sort_keys[columns])]

    used, wanted = independent(controls + instruments), independent(regressors)
    exogenous, count = sum(at in controls for at in used), len(wanted)
    q, triangle = np.linalg.qr(r[:, used])
    basis = identity[:, used] @ solve_triangular(triangle, np.eye(len(used)))
    predicted = identity.copy()
    predicted[:, endogenous] = basis @ (q.T @ r[:, endogenous]) * np.isin(endogenous, wanted)
    own = [*regressors, len(kinds)]
    origin, offset = (each[own] * intercept for each in (summary.origin, summary.offset))
    fit = solve(
        Summary(summary.rows, origin, offset, upper_factor(r @ predicted[:, own])),
        intercept,
        0.0,
        norms[own],
        sort_keys[regressors],
    )[0]
    if len(fit.kept) < count:
        raise InputError(
            f"{', '.join(names[at] for at in endogenous)} can't be told from "
            f"{', '.join(names[at] for at in instruments)}: beside the controls and the effects, there are "
            f"{len(used) - exogenous} independent instruments for {count - exogenous} regressors, or they "
            "don't move them apart. Add instruments."
        )
    misfits = np.column_stack(
        [identity[:, own] @ np.append(-fit.slopes, 1), (identity - predicted)[:, endogenous]]
    )
    strengths = q[:, exogenous:].T @ r[:, endogenous]
    return Stages(
        fit,
        regressors,
        predicted[:, regressors] @ fit.whitening,
        basis[:, exogenous:],
        misfits,
        strengths,
        len(used) + intercept,
    )


def in_one_stage(fit: LinearFit) -> Stages:
    width, white = len(fit.slopes), np.vstack([fit.whitening, np.zeros(len(fit.kept))])
    return Stages(
        fit, list(range(width)), white, white[:, :0], np.append(-fit.slopes, 1)[:, None], np.zeros((0, 0))
    )


class StageScores(NamedTuple):
    """Those of the fit, and then those of each first stage. Each is in units of its residuals' norm."""

    problem: Problem
    centre: tuple[Floats, Floats]
    stages: Stages
    units: Floats
    leverage_power: float

    @property
    def width(self) -> int:
        return len(self.stages.fit.level) + len(self.stages.fit.kept) + self.stages.strengths.size

    def of_block(self, block: Block, size: int | None) -> Iterator[tuple[Floats, Floats]]:
        return ((rows.batch, self._of(rows)) for rows in self.problem.of_block(block, size))

    def meat_by_levels(self, run: Run, table: Table, effect: int) -> tuple[Floats, list[int]]:
        """As `meat_of`, where the clusters are the levels of an effect, whose codes spare all sorting."""
        assert self.problem.coding is not None
        first, stop = self.problem.coding.ends[effect : effect + 2]
        blocks = blocks_for(table, count := stop - first, 8 * count * self.width)
        require_clusters(count)

        def meat() -> Floats:
            sums: Floats = run.fold("errors", blocks, partial(self._by_level, effect, first, count), np.add)
            return np.asarray(sums.T @ sums * count / (count - 1))

        return run.once("clusters", meat), [count]

    def _by_level(self, effect: int, first: int, count: int, block: Block) -> Floats:
        from tallgrass.stats.effects.loops import add_rows

        sums = np.zeros((count, self.width))
        for rows in self.problem.of_block(block):
            add_rows(rows.codes[effect] - np.int32(first), self._of(rows), sums)
        return sums

    def _of(self, rows: Rows) -> Floats:
        stages, first = self.stages, len(self.stages.fit.level)
        centred, weights = rows.values, 1.0 if rows.weights is None else rows.weights[:, None]
        for part in self.centre if first else ():
            centred -= part
        pulls = centred @ (stages.misfits / self.units) * weights
        scores = centred @ np.hstack([np.zeros((len(stages.white), first)), stages.white])
        scores[:, :first] = stages.fit.level
        if self.leverage_power:
            pulls *= inflation((scores**2 * weights).sum(axis=1, keepdims=True), self.leverage_power)
        scores *= pulls[:, :1]
        others = [centred @ stages.excluded * pull[:, None] for pull in pulls.T[1:]]
        return np.hstack([scores, *others]) if others else scores
