"""Projecting the effects out of a problem's columns (Frisch, Waugh and Lovell)."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.conjugate_gradients import Tolerance
from tallgrass.linalg.core.rank import RANK_CUTOFF
from tallgrass.linalg.core.small import Floats, column_norms, nonzero, pad_rows, upper_factor
from tallgrass.linalg.core.summarize import check_summary
from tallgrass.linalg.core.summary import Summary
from tallgrass.stats.regression.problem import Problem, Sums, sum_rows

# The most that subtracting Gram matrices may magnify rounding. Beyond it, the rows are read again.
_MOST_LOSS = 1e6


@record("stats.Connections")
class Connections(NamedTuple):
    """For each level: its connected set, and its share of a random change that alters no fitted row."""

    sets: Any
    slack: Floats


@record("stats.Demeaned")
class Demeaned(NamedTuple):
    """`sums` are of the columns as they came, and `within` is their summary once the levels' `means` are out.

    A column is aliased if it is within rounding of its `norms`. One effect has its `level_weights`.
    """

    sums: Sums
    within: Summary
    norms: Floats
    means: Floats | None = None
    level_weights: Floats | None = None
    connections: Connections | None = None
    residual: float = 0.0
    iterations: int = 0


def project_out(
    run: Run, table: Table, problem: Problem, sums: Sums, tolerance: Tolerance, with_connections: bool = True
) -> Demeaned:
    """From the sums of a pass, which it uses up."""
    summary, coding = check_summary(table, sums.summary), problem.coding
    small = Sums(summary, sums.rows, sums.log_weights, sums.totals, sums.peaks)
    if coding is None:
        return Demeaned(small, summary, summary.norms())
    from tallgrass.stats.effects.cells import find_connected_sets, sort_cells
    from tallgrass.stats.effects.solving import solve_effects

    # The sums of a column that lies far from 0 have the rounding of that distance.
    norms = nonzero(np.maximum(column_norms(summary.r), 1e-3 * summary.norms()))
    level_weights = None if coding.indexes[1:] else sums.by_level[:, 0].copy()
    with sort_cells(run, table, coding, sums.pieces or problem.read_codes) as cells:
        found = solve_effects(run, cells, sums.by_level, norms, tolerance, with_connections)
        sums.by_level, connections = None, None
        if found.slack is not None:
            connections = Connections(find_connected_sets(cells, coding), found.slack)
    means = found.values
    if problem.means is not None:
        means += problem.means
    within = (
        _subtract_explained(summary, norms, found.explained)
        or sum_rows(run, table, problem._replace(means=means), by_level=False).summary
    )
    # What is left of a column that the effects explain grows with the condition, and so with the iterations.
    left = 100 * min(tolerance.tol, 1e-8) * max(1, found.iterations / 10) if found.iterations else 0
    norms = np.maximum(10 * summary.norms(), left / RANK_CUTOFF * norms)
    return Demeaned(small, within, norms, means, level_weights, connections, found.residual, found.iterations)


@np.errstate(all="ignore")
def _subtract_explained(summary: Summary, norms: Floats, explained: Floats) -> Summary | None:
    """By Cholesky, if that keeps ten digits."""
    r, used = pad_rows(summary.uncentred(), 1), np.flatnonzero(summary.norms())
    sizes = column_norms(r)[used]
    scaled, units = r[:, used] / sizes, norms[used] / sizes
    factor, failed = lapack.dpotrf(scaled.T @ scaled - explained[np.ix_(used, used)] * np.outer(units, units))
    if failed or not len(used) or not np.sum(lapack.dtrtri(factor)[0] ** 2) <= _MOST_LOSS:
        return None
    whole, none = np.zeros((len(used), len(norms))), np.zeros(len(norms))
    whole[:, used] = factor * sizes
    return Summary(summary.rows, none, none, upper_factor(whole))
