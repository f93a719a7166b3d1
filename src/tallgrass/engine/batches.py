"""Arrays of equal length, lazy or not, computed a run of rows at a time."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import dask
import numpy as np

from tallgrass.data.dask_array import da

_BATCH_VALUES = 1 << 22


def in_batches(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    widest = max(columns.values(), key=lambda values: math.prod(values.shape[1:]))
    size = max(1, _BATCH_VALUES // sum(math.prod(values.shape[1:]) + 2 for values in columns.values()))
    # Whole chunks, so that none is computed twice.
    ends = (
        np.cumsum(widest.chunks[0])
        if isinstance(widest, da.Array)
        else np.arange(size, len(widest) + size, size)
    )
    start = 0
    while start < len(widest):
        stop = int(
            ends[max(np.searchsorted(ends, start, "right"), np.searchsorted(ends, start + size, "right") - 1)]
        )
        yield dict(
            zip(columns, dask.compute(*(values[start:stop] for values in columns.values())), strict=True)
        )
        start = stop
