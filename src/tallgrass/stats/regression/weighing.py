"""The summary of a block's rows under weights, with whatever else is to be added up on the way."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np

from tallgrass.data.block import Block, MappedBlock
from tallgrass.data.source import Panel
from tallgrass.linalg.core.shift import central_point
from tallgrass.linalg.core.small import Floats, dense, pad_rows
from tallgrass.linalg.core.summarize import fastest_leaf
from tallgrass.linalg.core.summary import Summary, empty_summary

T = TypeVar("T")

_PANEL_NUMBERS = 1 << 17

Reader = Callable[[Panel, T], tuple[Floats, Floats | None]]


def column_panels(block: Block, rows: int) -> Iterator[Floats]:
    """Dense float64 panels that are the caller's to change, with each column in one piece, as files have
    them."""
    for parts in block.unchecked(rows):
        panel = np.concatenate(
            [dense(part).T for part in parts], out=np.empty((block.width, parts[0].shape[0]))
        ).T
        if not np.isfinite(panel.sum()) and not np.isfinite(panel).all():
            deque(block.panels(), maxlen=0)  # It raises, and names the cell.
        yield panel


def weighted_summary(
    block: Block, width: int, has_weights: bool, begin: Callable[[], T], read: Reader[T]
) -> tuple[Summary, T]:
    """`read(panel, totals)` gives rows of that width and their weights, and may add to what `begin` made.

    With weights it comes from the R of √w [1 | rows - origin], whose first row is the weighted mean.
    """
    reading = _Reading(block, width, has_weights, begin, read)
    summary = fastest_leaf(reading)
    if not (has_weights and summary.rows):
        return summary if summary.rows else empty_summary(width), reading.totals
    assert reading.origin is not None
    r = pad_rows(summary.uncentred(), 1)
    return Summary(r[0, 0] ** 2, reading.origin, r[0, 1:] / r[0, 0], r[1:, 1:]), reading.totals


class _Reading(MappedBlock, Generic[T]):
    def __init__(self, block: Block, width: int, has_weights: bool, begin: Callable[[], T], read: Reader[T]):
        super().__init__(block, self._scaled, width + has_weights)
        self._begin, self._read = begin, read
        self.origin: Floats | None = None

    def panels(self, rows: int | None = None) -> Iterator[Panel]:
        # The leaf may read the block twice.
        self.totals = self._begin()
        return filter(
            len, map(self._scaled, column_panels(self._block, max(rows or 0, _PANEL_NUMBERS // self.width)))
        )

    def _scaled(self, panel: Panel) -> Floats:
        rows, weights = self._read(panel, self.totals)
        if weights is None or not len(rows):
            return rows
        if self.origin is None:
            self.origin = central_point(rows)
        scaled = np.empty((len(rows), self.width), order="F")
        scaled[:, 0] = 1
        np.subtract(rows, self.origin, out=scaled[:, 1:])
        # Signs change no product, and with means near 0 the leaf need not shift the rows.
        (roots := np.sqrt(weights))[::2] *= -1
        scaled *= roots[:, None]
        return scaled
