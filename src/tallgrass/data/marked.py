"""Numbers that stand for a missing value, such as -999."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tallgrass.data.source import Batch, Piece


class MarkedRows:
    """A piece with NaN in place of the marks. In all else it is that piece."""

    def __init__(self, marks: tuple[float, ...], piece: Piece) -> None:
        self._marks, self._piece = marks, piece

    def batches(self, rows: int) -> Iterator[Batch]:
        for batch in self._piece.batches(rows):
            copy = batch.astype(batch.dtype if batch.dtype.kind == "f" else float)
            values = copy if isinstance(copy, np.ndarray) else copy.data
            with np.errstate(over="ignore"):
                values[np.isin(values, np.array(self._marks, values.dtype))] = np.nan
            yield copy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._piece, name)
