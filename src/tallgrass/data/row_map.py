"""A function of each row, applied a panel at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tallgrass.data.block import Block
from tallgrass.data.source import Panel

RowFunction = Callable[[Panel], NDArray[Any]]


class RowMap(NamedTuple):
    """A pure function of panels, with the shape and type of what it gives for one row."""

    function: RowFunction
    tail_shape: tuple[int, ...] = ()
    dtype: DTypeLike = np.float64
    # The positions of the only columns that it takes.
    columns: Any = None

    def __call__(self, block: Block) -> NDArray[Any]:
        output = np.empty((block.stop - block.start, *self.tail_shape), self.dtype)
        row = 0
        for panel in block.panels():
            count = panel.shape[0]
            output[row : row + count] = np.reshape(self.function(panel), (count, *self.tail_shape))
            row += count
        return output
