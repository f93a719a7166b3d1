"""Least squares: from the summary of [A | b] or, at any width, by conjugate gradients."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np
from scipy.linalg import cho_solve, solve_triangular

from tallgrass.arguments import check_not_negative
from tallgrass.data.block import Block, RowMap
from tallgrass.data.read import Data, read
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Curve
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Plan, TallOptions
from tallgrass.engine.results import Application, Labelled, array, hidden, if_any, result
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core import refine as refinement
from tallgrass.linalg.core.charts import draw_vector
from tallgrass.linalg.core.conjugate_gradients import MAX_ITER, TOL, Tolerance, check_tolerance
from tallgrass.linalg.core.newton_cg import NewtonCG, Responses, estimate_newton_cost, explain_missed
from tallgrass.linalg.core.rank import find_cutoff_factors, find_rank, solve_least_norm, solve_truncated
from tallgrass.linalg.core.small import Floats, column_norms, dense
from tallgrass.linalg.core.summarize import (
    fastest_leaf,
    find_summary_memory,
    householder_leaf,
    is_too_wide,
    summarize,
    summary_fits,
)
from tallgrass.linalg.core.summary import stack_factors


@result("linalg.LeastSquares")
class LeastSquares(Labelled):
    """The shortest `coef` that minimises ‖A coef - b‖² + ridge ‖coef‖².

    `rss` is the first term: a number, or one for each column of a 2-D b. `singular_values` are A's,
    and `condition` is the largest over the smallest. `dropped` counts rows left out for missing values.

    The iterative method finds none of those three, nor the rank. Its `residual` is the norm of the gradient
    for columns of length 1, over that of b.
    """

    coef: Floats = array("column", "target")
    rank: int | None
    singular_values: Floats | None = array("component", shown=False)
    condition: float | None
    rss: Any = array("target")
    refined: bool
    rows: int
    dropped: int
    columns: list[str] | None = hidden()
    ridge: float = if_any(default=0.0)
    residual: float | None = None
    iterations: int | None = None
    converged: bool | None = None
    _problem: str | None = hidden(default=None)

    def _applied(self, data: Data) -> Application:
        table = self._matching(data, self.columns, len(self.coef))
        return Application("prediction", table, RowMap(partial(_times, self.coef), self.coef.shape[1:]))

    def _charts(self) -> list[Chart]:
        largest = draw_vector(
            "Largest coefficients", self.coef.reshape(len(self.coef), -1)[:, 0], self.columns
        )
        if self.singular_values is None:
            return [largest]
        return [largest, Curve("Singular values", "number", "", self.singular_values, log=True, first=0)]

    def _warning(self) -> str | None:
        return self._problem


@operation(grows=("max_iter",))
def lstsq(
    A: Data,
    b: Data,
    method: Literal["auto", "qr", "svd", "iterative"] = "auto",
    rcond: float | None = None,
    refine: bool | None = None,
    *,
    ridge: float = 0.0,
    tol: float = TOL,
    max_iter: int = MAX_ITER,
    **job: Unpack[TallOptions],
) -> Plan[LeastSquares]:
    """Find the shortest x that minimises ‖A x - b‖: in one pass or, at any width, by iterating.

    Args:
        A: The matrix. No intercept is added.
        b: The target, or one target in each column.
        method: "qr" uses Householder reflections throughout, and "auto" faster ways where they keep
            the digits. "svd" solves through the SVD at full rank too. "iterative" takes a pass for each
            step of conjugate gradients, and "auto" does so where a factor would be too large.
        rcond: Take singular values of A up to this share of the largest as zero. By default the rank is
            decided on scaled columns, so that their units don't matter.
        refine: At full rank, spend more passes on the last digits. By default, where that is nearly free or
            few digits would be left.
        ridge: Add this times ‖x‖² to the squared norm.
        tol: Iterate until the gradient for columns of length 1 is this share of ‖b‖.
        max_iter: The most iterations. A larger number carries a stored job on.
    """
    check_not_negative("ridge", ridge)
    if rcond is not None:
        check_not_negative("rcond", rcond)
    tolerance, right = check_tolerance(tol, max_iter), read(b)
    targets, table = None if right.vector else right.width, read(A).beside(right)
    is_wide = is_too_wide(table.width) and (ridge > 0 or not summary_fits(table.outline()))
    iterates = method == "iterative" or (method == "auto" and is_wide)
    if (iterates or ridge) and (rcond is not None or refine):
        raise InputError("rcond and refine are for the exact methods, without ridge. Leave them out.")
    if iterates:
        work = partial(_iterate, targets, float(ridge), tolerance)
        cost = partial(estimate_newton_cost, responses=right.width, max_iter=max_iter)
    else:
        work = partial(_solve, targets, float(ridge), method, rcond, refine)
        cost = partial(refinement.estimate_refined_cost, refine=not ridge and refine)
    return Plan(work, [table], cost=cost, arguments={"targets": targets})


def _iterate(targets: int | None, ridge: float, tolerance: Tolerance, run: Run, table: Table) -> LeastSquares:
    solver = NewtonCG(run, table, partial(_read_targets, targets or 1), ridge)
    found = solver.solve(tolerance, find_cutoff_factors(table)[: -(targets or 1)])
    coef, rss = found.point.slopes, found.point.pearson
    return LeastSquares(
        coef=coef if targets else coef[:, 0],
        rank=None,
        singular_values=None,
        condition=None,
        rss=rss if targets else float(rss[0]),
        refined=False,
        rows=found.centres.rows,
        dropped=table.rows - found.centres.rows,
        columns=_name_columns(table, len(coef)),
        ridge=ridge,
        residual=found.residual,
        iterations=found.iterations,
        converged=found.converged,
        _problem=None if found.converged else explain_missed(found.residual, found.iterations, tolerance),
    )


def _solve(
    targets: int | None,
    ridge: float,
    method: str,
    rcond: float | None,
    refine: bool | None,
    run: Run,
    table: Table,
) -> LeastSquares:
    """With [A | b] = Q [[R, c], [0, d]], coef = R⁺c. `targets` is b's width, or None for a vector."""
    if ridge:
        run.require_memory(find_summary_memory(table, table.width, is_square=True))
    summary = summarize(run, table, householder_leaf if method == "qr" else fastest_leaf)
    width = table.width - (targets or 1)
    factor = summary.uncentred()
    r, explained, unexplained = factor[:width, :width], factor[:width, width:], factor[width:, width:]

    cutoff_factors = find_cutoff_factors(table)[:width]
    if ridge:
        penalized = stack_factors(factor, np.sqrt(ridge) * np.eye(width, table.width))[:width]
        coef, rank = solve_triangular(*np.hsplit(penalized, [width])), find_rank(r, cutoff_factors)
    elif rcond is not None:
        coef, rank = solve_truncated(r, explained, rcond)
    elif method != "svd" and find_rank(r, cutoff_factors) == width:
        coef, rank = solve_triangular(r, explained), width
    else:
        coef, rank = solve_least_norm(r, explained, cutoff_factors)
    if ridge or rank < len(r):
        unexplained = np.vstack([unexplained, r @ coef - explained])

    values = np.linalg.svd(r, compute_uv=False)
    with np.errstate(over="ignore"):
        rss = column_norms(unexplained) ** 2
        condition = float(values[0] / values[-1]) if values[-1] else np.inf
    refined = rank == width and not ridge and refinement.should_refine(refine, table, r, len(rss))
    for target in range(len(rss)) if refined else ():
        rows = partial(_with_target, width, width + target)
        better = refinement.refine(run, table, rows, coef[:, target], partial(_find_correction, r))
        coef[:, target], rss[target] = (
            better.coef[0],
            np.nan_to_num(better.rss, nan=rss[target], posinf=np.inf),
        )
    return LeastSquares(
        coef=coef if targets else coef[:, 0],
        rank=rank,
        singular_values=values,
        condition=condition,
        rss=rss if targets else float(rss[0]),
        refined=refined,
        rows=summary.rows,
        dropped=table.rows - summary.rows,
        columns=_name_columns(table, width),
        ridge=ridge,
    )


def _name_columns(table: Table, width: int) -> list[str] | None:
    return table.columns[:width] if table.parts[0].source.schema.names else None


def _read_targets(count: int, block: Block) -> Iterator[tuple[Batch, Responses]]:
    return ((rows, Responses(b, np.ones((len(b), 1)))) for rows, b in block.split(count))


def _times(coef: Floats, batch: Batch) -> Floats:
    return np.asarray(batch @ coef)


def _with_target(width: int, target: int, batch: Batch) -> tuple[Floats, None]:
    return np.asarray(dense(batch)[:, [*range(width), target]], np.float64), None


def _find_correction(r: Floats, gradient: Floats) -> Floats:
    return np.asarray(cho_solve((r, False), gradient[0], check_finite=False))
