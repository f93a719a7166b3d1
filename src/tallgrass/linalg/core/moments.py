"""Each column by itself, in one pass at any width: its count, mean, spread and extremes.

For sparse rows, the same pass can sum the Gram matrix, which needs no factoring but squares the condition.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tallgrass.data.block import Block
from tallgrass.data.source import Batch, canonical
from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost, MemoryRequired
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.products import add_upper_gram
from tallgrass.linalg.core.small import Floats
from tallgrass.linalg.core.summarize import find_summary_memory, require_rows

# Each task makes a p x p matrix, so it takes at least so many rows for each column.
_ROWS_A_COLUMN = 16


@record("linalg.Moments")
class Moments(NamedTuple):
    """Of the finite values. The mean is origin + offset, and `spread` is the norm of the column about it."""

    rows: int
    counts: Floats
    nonzero: Floats
    low: Floats
    high: Floats
    origin: Floats
    offset: Floats
    spread: Floats

    @property
    def mean(self) -> Floats:
        return self.origin + self.offset

    def select(self, columns: Any) -> "Moments":
        return self if columns is None else Moments(self.rows, *(each[columns] for each in self[1:]))


def moments(run: Run, table: Table, with_gaps: bool) -> Moments:
    """`with_gaps`, a missing value is passed over by its own column alone."""
    run.require_memory(*estimate_moments_cost(table).needs)
    found = run.fold("moments", table, partial(_of_block, with_gaps), merge_moments)
    return found or measure_moments(np.zeros((0, table.width)))


def estimate_moments_cost(table: Table) -> Cost:
    need = MemoryRequired(400 * table.width, f"The moments of {table.width:,} columns", "use fewer columns")
    return Cost((1, 1), need.size, 56 * table.width, needs=(need,))


@np.errstate(all="ignore")
def measure_moments(batch: Batch) -> Moments:
    """Two rounds: the second removes the rounding of the first, in units that no square overflows in."""
    if is_sparse := sparse.issparse(batch):
        from tallgrass.linalg.core import kernels

        batch = canonical(batch)
        stored, bad, nonzero, sums, low, high = kernels.column_totals(
            batch.data, batch.indices, batch.shape[1]
        ).T
        counts, zeros = batch.shape[0] - bad, batch.shape[0] - bad - stored
        low, high = np.where(zeros, np.minimum(low, 0), low), np.where(zeros, np.maximum(high, 0), high)
    else:
        finite = np.isfinite(batch)
        known = True if finite.all() else finite
        counts = (
            np.full(batch.shape[1], float(len(batch))) if known is True else finite.sum(axis=0, dtype=float)
        )
        nonzero, sums = (
            ((batch != 0) & finite).sum(axis=0, dtype=float),
            batch.sum(axis=0, dtype=float, where=known),
        )
        low, high = (
            each(batch, 0, initial=end, where=known).astype(float)
            for each, end in ((np.min, np.inf), (np.max, -np.inf))
        )
    origin = np.where(counts, np.clip(np.nan_to_num(sums / counts), low, high), 0)
    unit = np.ldexp(
        1.0, np.frexp(np.where(counts, np.maximum(high - origin, origin - low), 0))[1].clip(-1000, 1000)
    )
    if is_sparse:
        first, second = kernels.column_deviations(batch.data, batch.indices, origin, 1 / unit).T
        at_zero = np.where(zeros, -origin / unit, 0)
        first, second = first + zeros * at_zero, second + zeros * at_zero**2
    else:
        deviations = batch - origin
        deviations *= 1 / unit
        deviations = deviations if known is True else np.where(finite, deviations, 0)
        first, second = deviations.sum(axis=0), np.einsum("ij,ij->j", deviations, deviations)
    shift = first / np.maximum(counts, 1)
    spread = unit * np.sqrt(np.maximum(second - first * shift, 0))
    return Moments(batch.shape[0], counts, nonzero.copy(), low, high, origin, unit * shift, spread)


def _of_block(with_gaps: bool, block: Block) -> Moments | None:
    batches = (batch for batch, _ in block.gapped(judged=False)) if with_gaps else block.batches()
    return reduce(merge_moments, map(measure_moments, batches), None)


@np.errstate(all="ignore")
def merge_moments(a: Moments | None, b: Moments | None) -> Moments | None:
    if a is None or b is None:
        return a or b
    counts, origin = a.counts + b.counts, np.where(a.counts, a.origin, b.origin)
    gap, share = (b.origin - origin) + (b.offset - a.offset), b.counts / np.maximum(counts, 1)
    spread = np.hypot(np.hypot(a.spread, b.spread), gap * np.sqrt(a.counts * share))
    low, high = np.minimum(a.low, b.low), np.maximum(a.high, b.high)
    return Moments(
        a.rows + b.rows, counts, a.nonzero + b.nonzero, low, high, origin, a.offset + gap * share, spread
    )


@record("linalg.GramSums")
class GramSums(NamedTuple):
    """`upper` is the upper triangle of XᵀX, row by row."""

    moments: Moments | None
    upper: Floats


def sum_gram(run: Run, table: Table) -> tuple[Moments, Floats]:
    run.require_memory(find_summary_memory(table, table.width))
    joined = table.joined(min(_ROWS_A_COLUMN * table.width // max(1, table.longest_block), table.blocks // 8))
    found = run.fold(
        "gram", joined if joined.held_bytes <= table.held_bytes else table, _scatter_block, _merge_scatters
    )
    require_rows(table, found.moments.rows if found.moments else 0)
    assert found.moments is not None
    gram, is_upper = np.zeros((table.width, table.width)), ~np.tri(table.width, k=-1, dtype=bool)
    gram[is_upper] = gram.T[is_upper] = found.upper
    return found.moments, gram


@np.errstate(all="ignore")
def _scatter_block(block: Block) -> GramSums:
    gram, moments = np.zeros((block.width, block.width)), None
    for rows in block.batches():
        add_upper_gram(gram, rows)
        moments = merge_moments(moments, measure_moments(rows))
    return GramSums(moments, gram[~np.tri(block.width, k=-1, dtype=bool)])


@np.errstate(all="ignore")
def _merge_scatters(a: GramSums, b: GramSums) -> GramSums:
    return GramSums(merge_moments(a.moments, b.moments), a.upper + b.upper)
