"""One weighted least-squares problem, with any effects projected out of its columns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from scipy.linalg import lapack

from tallgrass.data.block import Block
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.plan import MemoryRequired
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.rank import RANK_CUTOFF
from tallgrass.linalg.core.small import Floats, column_norms, nonzero, pad_rows, upper_factor
from tallgrass.linalg.core.summarize import checked, in_tall_blocks, summary_need
from tallgrass.linalg.core.summary import Summary, merge_summaries
from tallgrass.stats.regression.observations import Observations, counted
from tallgrass.stats.regression.weighing import BATCH_NUMBERS, column_batches, weighted_summary

if TYPE_CHECKING:
    from tallgrass.stats.effects.levels import Coding

_NO_WEIGHTS = np.zeros(0)
# The most that subtracting Gram matrices may magnify rounding. Beyond it, the rows are read again.
_MOST_LOSS = 1e6


class Response(Protocol):
    """A response and weights that follow from a fit so far, and what it adds up or finds the greatest of."""

    def worked(self, rows: "Rows", offset: Any) -> tuple[Floats, Floats, Floats, Floats]: ...


class Rows(NamedTuple):
    """The rows of a `batch` that count. `values` is their [X | y], and `codes` has a row for each effect."""

    batch: Floats
    values: Floats
    weights: Floats | None
    codes: Any
    totals: Any = 0.0
    peaks: Any = 0.0


class Problem(NamedTuple):
    """The `offsets` are columns of the design, and so are the others that it has. Those that are `ignored`
    are 0.

    `means` is what each level takes from the columns. The effects are solved to `tol`, in up to `max_iter`
    rounds. `cutoff_factors` and `sort_keys` decide which columns are aliased.
    """

    observations: Observations
    offsets: list[int]
    coding: "Coding | None"
    tol: float
    max_iter: int
    cutoff_factors: Floats
    sort_keys: Any
    response: Response | None = None
    means: Floats | None = None
    ignored: Any = ()

    @property
    def width(self) -> int:
        return self.observations.design.width - len(self.offsets) + 1

    def rows(self, batch: Batch) -> Rows | None:
        """It may overwrite the batch's model columns."""
        batch, codes = counted(self.observations.roles, batch), None
        if self.coding is not None:
            batch, codes = self.coding.coded(batch)
        if not len(batch):
            return None
        whole, weights = self.observations.read(batch)
        offset = whole[:, self.offsets].sum(axis=1) if self.offsets else 0.0
        values = np.asfortranarray(np.delete(whole, self.offsets, axis=1) if self.offsets else whole)
        rows = Rows(batch, values, weights, codes)
        if self.response is None:
            values[:, -1] -= offset
        else:
            values[:, -1], weights, totals, peaks = self.response.worked(rows, offset)
            rows = Rows(batch, values, weights, codes, totals, peaks)
        if self.means is not None:
            from tallgrass.stats.effects.loops import subtract_levels

            subtract_levels(codes, self.means, values.T)
        values[:, list(self.ignored)] = 0
        return rows

    def of_block(self, block: Block, size: int | None = None) -> Iterator[Rows]:
        return (
            rows
            for rows in map(self.rows, column_batches(block, size or max(256, BATCH_NUMBERS // self.width)))
            if rows is not None
        )

    def pieces(self, block: Block) -> Iterator[tuple[Any, Floats]]:
        return (
            (rows.codes, _NO_WEIGHTS if rows.weights is None else rows.weights.copy())
            for rows in self.of_block(block)
        )


@record("stats.Sums")
@dataclass
class Sums:
    """Of a pass. `by_level` has each level's weight and its sums of the columns, and `pieces` the rows'
    codes."""

    summary: Any = None
    rows: int = 0
    log_weights: float = 0.0
    totals: Any = 0.0
    peaks: Any = 0.0
    by_level: Any = None
    pieces: list[Any] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(
            getattr(each, "nbytes", 0)
            for each in (self.by_level, *(part for piece in self.pieces for part in piece))
        )


@record("stats.Projected")
class Projected(NamedTuple):
    """`within` is the summary once the `means` are out. A column is aliased if it is within rounding of its
    `norms`.

    `sums` are of the columns as they came.
    """

    sums: Sums
    within: Summary
    norms: Floats
    means: Floats | None = None
    slack: Floats | None = None
    residual: float = 0.0
    iterations: int = 0


def added_up(run: Run, table: Table, problem: Problem, by_level: bool = True) -> Sums:
    """One pass."""
    run.require_memory(summary_need(table, problem.width))
    table, coding = in_tall_blocks(table, problem.width), problem.coding if by_level else None
    levels, holds, blocks = 0, False, table
    if coding is not None:
        from tallgrass.stats.effects.cells import MOST_HELD_CODES

        levels, holds = (
            coding.ends[-1],
            len(coding.indexes) > 1 and table.rows * len(coding.indexes) <= MOST_HELD_CODES,
        )
        size = 8 * levels * (problem.width + 1)
        run.require_memory(
            MemoryRequired(
                4 * size, f"The sums of {levels:,} absorbed levels", "use fewer columns", 12 * size
            )
        )
        blocks = blocks_for(table, levels, size)
    sums: Sums = run.fold("summarize", blocks, partial(_leaf, problem, levels, holds), _merge)
    return sums


def blocks_for(table: Table, levels: int, size: int) -> Table:
    """A block's sums, of that size, are as large as those of all, and are worth it only for many rows."""
    taller = table.joined(min(4 * levels // table.longest_block, table.blocks // 4))
    fits = not table.graph() and taller.held_bytes <= max(table.held_bytes, size)
    return taller if fits else table


def projected(run: Run, table: Table, problem: Problem, sums: Sums, with_slack: bool) -> Projected:
    """From the sums of a pass."""
    summary, coding = checked(table, sums.summary), problem.coding
    small = Sums(summary, sums.rows, sums.log_weights, sums.totals, sums.peaks)
    if coding is None:
        return Projected(small, summary, summary.norms())
    from tallgrass.stats.effects.cells import cells_of
    from tallgrass.stats.effects.solving import solved

    # The sums of a column that lies far from 0 have the rounding of that distance.
    norms = nonzero(np.maximum(column_norms(summary.r), 1e-3 * summary.norms()))
    solve = partial(
        solved,
        sums=sums.by_level,
        norms=norms,
        tol=problem.tol,
        max_iter=problem.max_iter,
        with_slack=with_slack,
    )
    if len(coding.indexes) == 1:
        found = solve(run, None)
    else:
        with cells_of(
            run, table, coding.main_counts, len(coding.indexes), sums.pieces or problem.pieces
        ) as cells:
            found = solve(run, cells)
    sums.by_level, means = None, found.values
    if problem.means is not None:
        means += problem.means
    within = (
        _less(summary, norms, found.explained)
        or added_up(run, table, problem._replace(means=means), False).summary
    )
    # What is left of a column that the effects explain grows with the condition, and so with the iterations.
    doubt = (
        100 * min(problem.tol, 1e-8) * max(1, found.iterations / 10) * bool(found.iterations) / RANK_CUTOFF
    )
    return Projected(
        small,
        within,
        np.maximum(10 * summary.norms(), doubt * norms),
        means,
        found.slack,
        found.residual,
        found.iterations,
    )


@np.errstate(all="ignore")
def _less(summary: Summary, norms: Floats, explained: Floats) -> Summary | None:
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


def _leaf(problem: Problem, levels: int, holds: bool, block: Block) -> Sums:
    def begin() -> Sums:
        return Sums(by_level=np.zeros((levels, problem.width + 1)) if levels else None)

    def read(batch: Batch, sums: Sums) -> tuple[Floats, Floats | None]:
        if (rows := problem.rows(batch)) is None:
            return np.zeros((0, problem.width)), None
        weights = _NO_WEIGHTS if rows.weights is None else np.ascontiguousarray(rows.weights)
        sums.rows, sums.totals, sums.peaks = (
            sums.rows + len(rows.values),
            sums.totals + rows.totals,
            np.maximum(sums.peaks, rows.peaks),
        )
        sums.log_weights += 0.0 if problem.response else float(np.log(weights).sum())
        if levels:
            from tallgrass.stats.effects.loops import add_to_levels

            add_to_levels(rows.codes, rows.values.T, weights, sums.by_level)
        sums.pieces += [(rows.codes, weights.copy())] * holds
        return rows.values, rows.weights

    has_weights = problem.observations.roles.weighted or problem.response is not None
    summary, sums = weighted_summary(block, problem.width, has_weights, begin, read)
    pieces = (
        [tuple(np.concatenate(each, axis=-1) for each in zip(*sums.pieces, strict=True))]
        if sums.pieces
        else []
    )
    sums.summary, sums.pieces = summary, pieces
    return sums


def _merge(a: Sums, b: Sums) -> Sums:
    return Sums(
        merge_summaries(a.summary, b.summary),
        a.rows + b.rows,
        a.log_weights + b.log_weights,
        a.totals + b.totals,
        np.maximum(a.peaks, b.peaks),
        None if a.by_level is None else a.by_level + b.by_level,
        a.pieces + b.pieces,
    )
