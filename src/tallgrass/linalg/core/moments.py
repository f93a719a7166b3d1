"""Each column by itself, in one pass at any width: its count, mean, spread and extremes."""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tallgrass.data.block import Block
from tallgrass.data.source import Batch, canonical
from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost, MemoryRequired
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.small import Floats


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


def moments(run: Run, table: Table, with_gaps: bool) -> Moments:
    """`with_gaps`, a missing value is passed over by its own column alone."""
    run.require_memory(*moments_cost(table).needs)
    found = run.fold("moments", table, partial(_of_block, with_gaps), merge_moments)
    return found or moments_of(np.zeros((0, table.width)))


def moments_cost(table: Table) -> Cost:
    need = MemoryRequired(400 * table.width, f"The moments of {table.width:,} columns", "use fewer columns")
    return Cost((1, 1), need.size, 56 * table.width, needs=(need,))


@np.errstate(all="ignore")
def moments_of(batch: Batch) -> Moments:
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
    return reduce(merge_moments, map(moments_of, batches), None)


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
