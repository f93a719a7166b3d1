"""The summary of a block's rows under weights, with whatever else is to be added up on the way."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np

from tallgrass.data.block import Block, MappedBlock
from tallgrass.data.source import Batch
from tallgrass.linalg.core.small import Floats, dense, pad_rows
from tallgrass.linalg.core.summarize import fastest_leaf
from tallgrass.linalg.core.summary import Summary, centred_summary, empty_summary

T = TypeVar("T")

# A batch takes many calls on single columns. With fewer rows, threads mostly wait for Python's lock.
BATCH_NUMBERS = 1 << 18

Reader = Callable[[Batch, T], tuple[Floats, Floats | None]]


class _Buffer:
    """Memory that is used again, since fresh pages cost more than the arithmetic on them."""

    _numbers = np.zeros(0)

    def matrix(self, rows: int, columns: int) -> Floats:
        if len(self._numbers) < rows * columns:
            self._numbers = np.empty(rows * columns)
        return self._numbers[: rows * columns].reshape(columns, rows).T


def column_batches(block: Block, rows: int) -> Iterator[Floats]:
    """Dense float64 batches with each column in one piece, as files have them. Each is the caller's to
    change, until the next."""
    buffer = _Buffer()
    for parts in block.unchecked(rows):
        batch = buffer.matrix(parts[0].shape[0], block.width)
        flat = np.concatenate([dense(part).T for part in parts], out=batch.T).ravel()
        if not np.isfinite(np.vdot(flat, flat)):
            block.require_finite(flat)
        yield batch


def weighted_summary(
    block: Block, width: int, has_weights: bool, begin: Callable[[], T], read: Reader[T]
) -> tuple[Summary, T]:
    """`read(batch, totals)` gives rows of that width and their weights, and may add to what `begin` made.

    With weights it comes from the R of √w [1 | rows - origin], whose first row is the weighted mean.
    """
    reading = _Reading(block, width, has_weights, begin, read)
    summary = fastest_leaf(reading)
    if not (has_weights and summary.rows):
        return summary if summary.rows else empty_summary(width), reading.totals
    assert reading.origin is not None
    r = pad_rows(summary.uncentred(), 1)
    return centred_summary(r[0, 0] ** 2, reading.origin, r), reading.totals


class _Reading(MappedBlock, Generic[T]):
    def __init__(self, block: Block, width: int, has_weights: bool, begin: Callable[[], T], read: Reader[T]):
        # Its own method would make a cycle, in which large totals would outlive the task.
        super().__init__(block, dense, width + has_weights)
        self._begin, self._read, self._buffer = begin, read, _Buffer()
        self.origin: Floats | None = None

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        # The leaf may read the block twice.
        self.totals = self._begin()
        return filter(
            len, map(self._scaled, column_batches(self._block, max(rows or 0, BATCH_NUMBERS // self.width)))
        )

    def _scaled(self, batch: Batch) -> Floats:
        rows, weights = self._read(batch, self.totals)
        if weights is None or not len(rows):
            return rows
        if self.origin is None:
            # A row of little weight may lie anywhere. A constant column has its value exactly.
            heaviest = rows[weights.argmax()]
            self.origin = heaviest + weights / weights.sum() @ (rows - heaviest)
        scaled = self._buffer.matrix(len(rows), self.width)
        scaled[:, 0] = 1
        np.subtract(rows, self.origin, out=scaled[:, 1:])
        # Signs change no product, and with means near 0 the leaf need not shift the rows.
        (roots := np.sqrt(weights))[::2] *= -1
        scaled *= roots[:, None]
        return scaled
