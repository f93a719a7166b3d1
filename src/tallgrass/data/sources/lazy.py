"""A user's own Dask array, whose tasks become part of the tasks that use its rows."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import Alias, GraphNode, Task, TaskRef
from dask.typing import Key

from tallgrass.data.source import Columns, Panel, Source
from tallgrass.data.sources.memory import HeldRows
from tallgrass.store.records import Json


class DaskSource(Source):
    def __init__(self, array: da.Array) -> None:
        self._token = array.name
        if np.isnan(array.shape).any():
            array = array.copy().compute_chunk_sizes()
        self.sparse = scipy.sparse.issparse(array._meta)
        self.adopt("the Dask array", array.shape, array.dtype)
        self._array = array.rechunk(dict.fromkeys(range(1, array.ndim), -1), method="tasks")
        self._edges = [0, *itertools.accumulate(array.chunks[0])]

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        slabs = []
        for index in range(bisect_right(self._edges, start) - 1, bisect_left(self._edges, stop)):
            low, high = self._edges[index : index + 2]
            key = (self._array.name, index, *[0] * (self._array.ndim - 1))
            chunk = inlined(self._graph, key) if start <= low and high <= stop else TaskRef(key)
            slabs.append(Task(None, _rows_of, chunk, max(start - low, 0), stop - low))
        return Task(None, _held, self.label, start, columns, *slabs)

    def fingerprint(self) -> Json:
        return self._token

    def graph(self) -> Mapping[Key, Any]:
        return self._graph

    def cuts(self, block_rows: int) -> Sequence[int]:
        """The user's own chunks, since computing one may cost far more than its size suggests."""
        return sorted(set(self._edges) - {self.rows})

    @cached_property
    def _graph(self) -> dict[Key, Any]:
        (optimized,) = dask.optimize(self._array)
        return dict(optimized.__dask_graph__())


def inlined(graph: Mapping[Key, Any], key: Key) -> GraphNode | TaskRef:
    """A chunk that only one piece needs is computed inside it, and so is never held or shipped."""
    node = graph.get(key)
    if isinstance(node, Alias) and node.target != key:
        return inlined(graph, node.target)
    return node if isinstance(node, Task) else TaskRef(key)


def _rows_of(chunk: Any, start: int, stop: int) -> Panel:
    if scipy.sparse.issparse(chunk):
        return scipy.sparse.csr_array(chunk)[start:stop]
    rows = np.ma.filled(chunk.astype(float), np.nan) if np.ma.is_masked(chunk) else np.asarray(chunk)
    return rows.reshape(len(rows), math.prod(rows.shape[1:]))[start:stop]


def _held(label: str, first: int, columns: Columns, *slabs: Panel) -> HeldRows:
    return HeldRows(label, first, columns, slabs)
