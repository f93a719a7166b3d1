"""Large arrays that steps produce: stored in the job folder or, without one, held in memory."""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np
from dask.task_spec import Task
from numpy.typing import NDArray

from tallgrass.data.dask_array import da
from tallgrass.store.arrays import ArraySpec, Index
from tallgrass.store.saving import whole_spec
from tallgrass.store.stored_array import StoredArray

Chunks = StoredArray | Mapping[Index, NDArray[Any]]


@dataclass(frozen=True)
class Region:
    """A box in a chunked array, small enough to hand to a task."""

    spec: ArraySpec
    chunks: Chunks
    box: tuple[slice, ...]

    def read(self) -> NDArray[Any]:
        values = np.empty([side.stop - side.start for side in self.box], self.spec.numpy_dtype)
        for index in _overlapping(self.spec, self.box):
            chunks = self.chunks
            chunk = chunks.read_chunk(index) if isinstance(chunks, StoredArray) else chunks[index]
            inside, target = [], []
            for side, held in zip(self.box, self.spec.slices(index), strict=True):
                low, high = max(side.start, held.start), min(side.stop, held.stop)
                inside.append(slice(low - held.start, high - held.start))
                target.append(slice(low - side.start, high - side.start))
            values[tuple(target)] = chunk[tuple(inside)]
        return values


@dataclass(frozen=True)
class ChunkedArray:
    spec: ArraySpec
    chunks: Chunks

    @classmethod
    def stored(cls, array: StoredArray) -> ChunkedArray:
        return cls(array.spec, array)

    @classmethod
    def held(cls, path: str, values: NDArray[Any], dims: Sequence[str]) -> ChunkedArray:
        spec = whole_spec(path, values, tuple(dims))
        return cls(spec, {index: values[spec.slices(index)] for index in spec.indices()})

    def region(self, slices: tuple[slice, ...]) -> Region:
        """Axes after the given slices are taken whole."""
        shape = self.spec.shape
        sides = zip([*slices, *[slice(None)] * (len(shape) - len(slices))], shape, strict=True)
        box = tuple(slice(*side.indices(size)[:2]) for side, size in sides)
        chunks, indices = self.chunks, _overlapping(self.spec, box)
        part = chunks.part(indices) if isinstance(chunks, StoredArray) else {at: chunks[at] for at in indices}
        return Region(self.spec, part, box)

    def lazy(self) -> da.Array:
        """A Dask array that verifies each chunk as it reads it."""
        spec = self.spec
        if isinstance(self.chunks, StoredArray):
            self.chunks.published_sums()
        if 0 in spec.shape:
            return da.empty(spec.shape, dtype=spec.numpy_dtype)  # type: ignore[no-any-return]
        name = f"read-{uuid.uuid4().hex}"
        graph = {
            (name, *index): Task((name, *index), Region.read, self.region(spec.slices(index)))
            for index in spec.indices()
        }
        chunks = da.core.normalize_chunks(spec.chunks, spec.shape)
        return da.Array(graph, name, chunks, meta=np.empty((0,) * len(spec.shape), spec.numpy_dtype))

    def cut(self, axis: int, size: int) -> ChunkedArray:
        """The first `size` positions along an axis."""
        shape = (*self.spec.shape[:axis], size, *self.spec.shape[axis + 1 :])
        return replace(self, spec=replace(self.spec, shape=shape))


def _overlapping(spec: ArraySpec, box: tuple[slice, ...]) -> list[Index]:
    spans = (
        range(side.start // chunk, -(-side.stop // chunk))
        for side, chunk in zip(box, spec.chunks, strict=True)
    )
    return list(itertools.product(*spans))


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
