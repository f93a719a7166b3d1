"""One weighted least-squares problem, and the pass that sums up its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from tallgrass.data.block import Block, HeldBlock
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.plan import MemoryRequired
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.small import Floats
from tallgrass.linalg.core.summarize import (
    check_summary,
    fastest_leaf,
    find_summary_memory,
    join_short_blocks,
)
from tallgrass.linalg.core.summary import empty_summary, merge_summaries
from tallgrass.stats.regression.folds import Folds
from tallgrass.stats.regression.observations import Observations, drop_weightless
from tallgrass.stats.regression.weighted import BATCH_NUMBERS, column_batches, weighted_summary

if TYPE_CHECKING:
    from tallgrass.stats.effects.levels import EffectLevels

_NO_WEIGHTS = np.zeros(0)


class Rows(NamedTuple):
    """The rows of a `batch` that count. `values` is their [X | Y], and `codes` has a row for each effect.

    `totals` are to be added up over the batches, and of the `peaks` the greatest are kept.
    """

    batch: Floats
    values: Floats
    weights: Floats | None
    codes: Any
    totals: Any = 0.0
    peaks: Any = 0.0


class Reweighting(Protocol):
    def reweight(self, rows: Rows, offset: Any) -> Rows:
        """With the response and the weights that follow from a fit so far."""


class Problem(NamedTuple):
    """Its columns are the design's but for the `offsets`, and the last of them are so many `responses`.

    `means` is what each level of the effects takes from the columns. Those that are `ignored` are 0.
    `cutoff_factors` and `sort_keys` decide which columns are aliased.
    """

    observations: Observations
    offsets: Sequence[int] = ()
    responses: int = 1
    cutoff_factors: Any = 1.0
    sort_keys: Any = None
    coding: "EffectLevels | None" = None
    reweighting: Reweighting | None = None
    means: Floats | None = None
    ignored: Any = ()

    @property
    def width(self) -> int:
        return self.observations.design.width - len(self.offsets) + 1

    def read(self, batch: Batch) -> Rows | None:
        """It may overwrite the batch's model columns."""
        batch, codes = drop_weightless(self.observations.roles, batch), None
        if self.coding is not None:
            batch, codes = self.coding.encode(batch)
        if not len(batch):
            return None
        whole, weights = self.observations.read(batch)
        offset = whole[:, self.offsets].sum(axis=1) if self.offsets else 0.0
        values = np.asfortranarray(np.delete(whole, self.offsets, axis=1) if self.offsets else whole)
        rows = Rows(batch, values, weights, codes)
        if self.reweighting is not None:
            rows = self.reweighting.reweight(rows, offset)
        elif self.offsets:
            values.T[-self.responses :] -= offset
        if self.means is not None:
            from tallgrass.stats.effects.loops import subtract_levels

            subtract_levels(codes, self.means, values.T)
        values[:, list(self.ignored)] = 0
        return rows

    def read_block(self, block: Block, size: int | None = None) -> Iterator[Rows]:
        batches = column_batches(block, size or max(256, BATCH_NUMBERS // self.width))
        return (rows for rows in map(self.read, batches) if rows is not None)

    def read_codes(self, block: Block) -> Iterator[tuple[Any, Floats]]:
        """With their weights."""
        for rows in self.read_block(block):
            yield rows.codes, _NO_WEIGHTS if rows.weights is None else rows.weights.copy()


@record("stats.Sums")
@dataclass
class Sums:
    """What a pass gives. The `summary` has the total weight for its rows, and `rows` is their count.

    `by_level` has each level's weight and its sums of the columns, and `pieces` the rows' codes.
    """

    summary: Any = None
    rows: int = 0
    log_weights: float = 0.0
    totals: Any = 0.0
    peaks: Any = 0.0
    by_level: Any = None
    pieces: list[Any] = field(default_factory=list)


def sum_rows(run: Run, table: Table, problem: Problem, by_level: bool = True) -> Sums:
    """One pass."""
    run.require_memory(find_summary_memory(table, problem.width))
    table, coding = join_short_blocks(table, problem.width), problem.coding if by_level else None
    levels, holds_codes = 0, False
    if coding is not None:
        from tallgrass.stats.effects.cells import MOST_HELD_CODES

        levels, effects = coding.ends[-1], len(coding.indexes)
        holds_codes = effects > 1 and table.rows * effects <= MOST_HELD_CODES
        size, purpose = 8 * levels * (problem.width + 1), f"The sums of {levels:,} absorbed levels"
        run.require_memory(MemoryRequired(4 * size, purpose, "use fewer columns", 12 * size))
        table = join_for_levels(table, levels, size)
    sums: Sums = run.fold("summarize", table, partial(_sum_block, problem, levels, holds_codes), merge_sums)
    return sums


def summarize_observations(run: Run, table: Table, observations: Observations) -> Sums:
    """Of a model that has one response, and only predictors beside it."""
    sums = sum_rows(run, table, Problem(observations))
    check_summary(table, sums.summary)
    return sums


def sum_folds(run: Run, table: Table, problem: Problem, folds: int) -> list[Sums]:
    """One pass, for the sums of each fold of cross-validation."""
    run.require_memory(find_summary_memory(table, problem.width))
    table = join_short_blocks(table, problem.width)
    leaf = partial(_sum_by_fold, problem, Folds.of(run, table, folds))
    found = run.fold("summarize", table, leaf, _merge_folds)
    return [found.get(str(fold), Sums(empty_summary(problem.width))) for fold in range(folds)]


def join_for_levels(table: Table, levels: int, size: int) -> Table:
    """A block's sums, of that size, are as large as those of all, and are worth it only for many rows."""
    taller = table.joined(min(4 * levels // table.longest_block, table.blocks // 4))
    fits = not table.graph() and taller.held_bytes <= max(table.held_bytes, size)
    return taller if fits else table


def merge_sums(a: Sums, b: Sums) -> Sums:
    return Sums(
        merge_summaries(a.summary, b.summary),
        a.rows + b.rows,
        a.log_weights + b.log_weights,
        a.totals + b.totals,
        np.maximum(a.peaks, b.peaks),
        None if a.by_level is None else a.by_level + b.by_level,
        a.pieces + b.pieces,
    )


def _sum_block(problem: Problem, levels: int, holds_codes: bool, block: Block) -> Sums:
    is_reweighted = problem.reweighting is not None
    if problem.observations.design.formula is None and block.width == problem.width and not is_reweighted:
        summary = fastest_leaf(block)  # The rows are [X | Y] as they lie, and may stay sparse.
        return Sums(summary, summary.rows)

    def begin() -> Sums:
        return Sums(by_level=np.zeros((levels, problem.width + 1)) if levels else None)

    def read(batch: Batch, sums: Sums) -> tuple[Floats, Floats | None]:
        if (rows := problem.read(batch)) is None:
            return np.zeros((0, problem.width)), None
        weights = _NO_WEIGHTS if rows.weights is None else np.ascontiguousarray(rows.weights)
        sums.rows += len(rows.values)
        sums.totals, sums.peaks = sums.totals + rows.totals, np.maximum(sums.peaks, rows.peaks)
        if not is_reweighted:
            sums.log_weights += float(np.log(weights).sum())
        if levels:
            from tallgrass.stats.effects.loops import add_to_levels

            add_to_levels(rows.codes, rows.values.T, weights, sums.by_level)
        if holds_codes:
            sums.pieces.append((rows.codes, weights.copy()))
        return rows.values, rows.weights

    has_weights = problem.observations.roles.weighted or is_reweighted
    summary, sums = weighted_summary(block, problem.width, has_weights, begin, read)
    sums.summary = summary
    if sums.pieces:
        from tallgrass.stats.effects.cells import join_pieces

        sums.pieces = [join_pieces(sums.pieces)]
    return sums


def _sum_by_fold(problem: Problem, folds: Folds, block: Block) -> dict[str, Sums]:
    assigned = folds.assign(block)
    found: dict[str, Sums] = {}
    width = max(block.width, problem.width)
    for batch in block.batches(min(folds.number, 16) * max(2 * width, BATCH_NUMBERS // width)):
        own, assigned = np.split(assigned, [batch.shape[0]])
        # One fold at a time, so that its rows are still in the cache when they are summed.
        parts = ((str(fold), HeldBlock(batch[own == fold])) for fold in np.flatnonzero(np.bincount(own)))
        sums = {fold: _sum_block(problem, 0, False, rows) for fold, rows in parts}
        found = _merge_folds(found, sums)
    return found


def _merge_folds(a: dict[str, Sums], b: dict[str, Sums]) -> dict[str, Sums]:
    return a | {fold: merge_sums(a[fold], sums) if fold in a else sums for fold, sums in b.items()}
