"""Least squares from the summary of [A | b]."""

from functools import partial
from typing import Any, Literal, Unpack

import numpy as np
from scipy.linalg import cho_solve, solve_triangular

from tallgrass.arguments import check_not_negative
from tallgrass.data.block import RowMap
from tallgrass.data.read import Data, read
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Curve
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Plan, TallOptions
from tallgrass.engine.results import Application, Labelled, array, hidden, result
from tallgrass.engine.run import Run
from tallgrass.linalg.core import refine as refinement
from tallgrass.linalg.core.charts import draw_vector
from tallgrass.linalg.core.rank import find_cutoff_factors, find_rank, solve_least_norm, solve_truncated
from tallgrass.linalg.core.small import Floats, column_norms, dense
from tallgrass.linalg.core.summarize import fastest_leaf, householder_leaf, summarize


@result("linalg.LeastSquares")
class LeastSquares(Labelled):
    """The shortest `coef` that minimises ‖A coef - b‖.

    `rss` is that minimum squared: a number, or one for each column of a 2-D b. `singular_values` are A's,
    and `condition` is the largest over the smallest. `dropped` counts rows left out for missing values.
    """

    coef: Floats = array("column", "target")
    rank: int
    singular_values: Floats = array("component", shown=False)
    condition: float
    rss: Any = array("target")
    refined: bool
    rows: int
    dropped: int
    columns: list[str] | None = hidden()

    def _applied(self, data: Data) -> Application:
        table = self._matching(data, self.columns, len(self.coef))
        return Application("prediction", table, RowMap(partial(_times, self.coef), self.coef.shape[1:]))

    def _charts(self) -> list[Chart]:
        return [
            draw_vector("Largest coefficients", self.coef.reshape(len(self.coef), -1)[:, 0], self.columns),
            Curve("Singular values", "number", "", self.singular_values, log=True),
        ]


@operation
def lstsq(
    A: Data,
    b: Data,
    method: Literal["auto", "qr", "svd"] = "auto",
    rcond: float | None = None,
    refine: bool | None = None,
    **job: Unpack[TallOptions],
) -> Plan[LeastSquares]:
    """Find the shortest x that minimises ‖A x - b‖, in one pass.

    Args:
        A: The matrix. No intercept is added.
        b: The target, or one target in each column.
        method: "qr" uses Householder reflections throughout, and "auto" faster ways where they keep
            the digits. "svd" solves through the SVD at full rank too.
        rcond: Take singular values of A up to this share of the largest as zero. By default the rank is
            decided on scaled columns, so that their units don't matter.
        refine: At full rank, spend more passes on the last digits. By default, where that is nearly free or
            few digits would be left.
    """
    if rcond is not None:
        check_not_negative("rcond", rcond)
    right = read(b)
    targets = None if right.vector else right.width
    return Plan(
        lambda run, table: _solve(run, table, targets, method, rcond, refine),
        [read(A).beside(right)],
        cost=partial(refinement.estimate_refined_cost, refine=refine),
        arguments={"targets": targets},
    )


def _solve(
    run: Run, table: Table, targets: int | None, method: str, rcond: float | None, refine: bool | None
) -> LeastSquares:
    """With [A | b] = Q [[R, c], [0, d]], coef = R⁺c. `targets` is b's width, or None for a vector."""
    summary = summarize(run, table, householder_leaf if method == "qr" else fastest_leaf)
    width = table.width - (targets or 1)
    factor = summary.uncentred()
    r, explained, unexplained = factor[:width, :width], factor[:width, width:], factor[width:, width:]

    cutoff_factors = find_cutoff_factors(table)[:width]
    if rcond is not None:
        coef, rank = solve_truncated(r, explained, rcond)
    elif method != "svd" and find_rank(r, cutoff_factors) == width:
        coef, rank = solve_triangular(r, explained), width
    else:
        coef, rank = solve_least_norm(r, explained, cutoff_factors)
    if rank < len(r):
        unexplained = np.vstack([unexplained, r @ coef - explained])

    values = np.linalg.svd(r, compute_uv=False)
    with np.errstate(over="ignore"):
        rss = column_norms(unexplained) ** 2
        condition = float(values[0] / values[-1]) if values[-1] else np.inf
    refined = rank == width and refinement.should_refine(refine, table, r, len(rss))
    for target in range(len(rss)) if refined else ():
        rows = partial(_with_target, width, width + target)
        better = refinement.refine(run, table, rows, coef[:, target], partial(_find_correction, r))
        coef[:, target], rss[target] = (
            better.coef[0],
            np.nan_to_num(better.rss, nan=rss[target], posinf=np.inf),
        )
    names = table.columns if table.parts[0].source.schema.names else None
    return LeastSquares(
        coef=coef if targets else coef[:, 0],
        rank=rank,
        singular_values=values,
        condition=condition,
        rss=rss if targets else float(rss[0]),
        refined=refined,
        rows=summary.rows,
        dropped=table.rows - summary.rows,
        columns=names and names[:width],
    )


def _times(coef: Floats, batch: Batch) -> Floats:
    return np.asarray(batch @ coef)


def _with_target(width: int, target: int, batch: Batch) -> tuple[Floats, None]:
    return np.asarray(dense(batch)[:, [*range(width), target]], np.float64), None


def _find_correction(r: Floats, gradient: Floats) -> Floats:
    return np.asarray(cho_solve((r, False), gradient[0], check_finite=False))
