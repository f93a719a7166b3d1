"""A Dask array of one chunk that is there already. A scheduler would take a millisecond to hand it over."""

import uuid
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import DataNode

_PREFIX = "ready-"


class _Ready(da.Array):
    def compute(self, **options: Any) -> Any:
        if not self.name.startswith(_PREFIX):  # It has been assigned to.
            return super().compute(**options)  # type: ignore[no-untyped-call]
        (chunk,) = self.dask.values()
        return chunk.value.copy()


def ready(values: Any) -> da.Array:
    key: Any = (_PREFIX + uuid.uuid4().hex, *[0] * values.ndim)
    chunks, meta = tuple((size,) for size in values.shape), np.empty((0,) * values.ndim, values.dtype)
    return _Ready({key: DataNode(key, values)}, key[0], chunks, meta=meta)  # type: ignore[no-untyped-call]
