"""A function of each row, applied a batch at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tallgrass.data.block import Block
from tallgrass.data.source import Batch

RowFunction = Callable[[Batch], NDArray[Any]]


class RowMap(NamedTuple):
    """A pure function of batches, with the shape and type of what it gives for one row."""

    function: RowFunction
    tail_shape: tuple[int, ...] = ()
    dtype: DTypeLike = np.float64
    # The positions of the only columns that it takes.
    columns: Any = None

    def __call__(self, block: Block) -> NDArray[Any]:
        output = np.empty((block.stop - block.start, *self.tail_shape), self.dtype)
        row = 0
        for batch in block.batches():
            count = batch.shape[0]
            output[row : row + count] = np.reshape(self.function(batch), (count, *self.tail_shape))
            row += count
        return output
