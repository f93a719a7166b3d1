"""A user's own Dask array, whose tasks become part of the tasks that use its rows."""

from __future__ import annotations

import itertools
import math
import pickle
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import dask
import numpy as np
import scipy.sparse
from dask.task_spec import Alias, GraphNode, Task, TaskRef
from dask.typing import Key

from tallgrass.data.dask_array import da
from tallgrass.data.source import Batch, Columns, Source
from tallgrass.data.sources.memory import HeldRows
from tallgrass.hashes import hash_json
from tallgrass.identity.code import Walker
from tallgrass.identity.graphs import walk_graph
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json


class ForeignGraph:
    """The tasks that give some chunks, with the files that were found in them listed."""

    def __init__(self, graph: Mapping[Key, Any], keys: Sequence[Key]) -> None:
        self.tasks, self._keys, walker = dict(graph), list(keys), Walker()
        with walker.in_graph():
            digests, holders = walk_graph(walker, self.tasks, self._keys)
        found = walker.findings
        self.files = [tuple(digests[key].files) for key in self._keys]
        self.listings, self.names = tuple(found.listings.values()), list(found.names)
        self.fingerprint = hash_json(sorted(set(map(hash_json, found.inputs))))
        if found.stores:
            from tallgrass.data.sources.listed_store import with_listed_stores

            try:
                self.tasks |= with_listed_stores({key: self.tasks[key] for key in holders}, found.stores)
            except (TypeError, AttributeError, pickle.PicklingError):
                self.files = [self.listings] * len(self.files)

    def chunk(self, index: int, alone: bool) -> Task:
        """One that a piece needs `alone` is computed inside it, and so is never held or shipped."""
        key = self._keys[index]
        while isinstance(node := self.tasks.get(key), Alias) and node.target != key:
            key = node.target
        return Task(None, foreign_chunk, index, node if alone and isinstance(node, Task) else TaskRef(key))


class LazySource(Source):
    """A chunk of the user's is a block, since computing one may cost far more than its size suggests."""

    edges: list[int]

    def adopt_graph(self, collection: Any, foreign: ForeignGraph) -> None:
        self.lazy, self.foreign, self.listings = collection, foreign, foreign.listings
        # Our own lazy arrays bring listings from when they were made.
        self.current()

    def graph(self) -> Mapping[Key, Any]:
        return self.foreign.tasks

    def cuts(self, block_rows: int) -> Sequence[int]:
        return sorted(set(self.edges) - {self.rows})

    def watched(self, start: int, stop: int) -> Sequence[Listing]:
        return list({each: None for index in self._chunks(start, stop) for each in self.foreign.files[index]})

    def fingerprint(self) -> Json:
        """Of its shape and its files. What its tasks do is part of the job's code."""
        return [self.rows, self.width, self.cells, self.names, self.foreign.fingerprint]

    def _chunks(self, start: int, stop: int) -> range:
        return range(bisect_right(self.edges, start) - 1, bisect_left(self.edges, stop))


class DaskSource(LazySource):
    def __init__(self, given: da.Array) -> None:
        array = given.copy().compute_chunk_sizes() if np.isnan(given.shape).any() else given
        self.sparse = scipy.sparse.issparse(array._meta)
        self.adopt("the Dask array", array.shape, array.dtype)
        self.edges = [0, *itertools.accumulate(array.chunks[0])]
        (rows,) = dask.optimize(array.rechunk(dict.fromkeys(range(1, array.ndim), -1), method="tasks"))
        keys = [(rows.name, index, *[0] * (rows.ndim - 1)) for index in range(rows.numblocks[0])]
        self.adopt_graph(given, ForeignGraph(rows.__dask_graph__(), keys))

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        slabs = []
        for index in self._chunks(start, stop):
            low, high = self.edges[index : index + 2]
            chunk = self.foreign.chunk(index, start <= low and high <= stop)
            slabs.append(Task(None, _rows_of, chunk, max(start - low, 0), stop - low))
        return Task(None, _held, self.label, start, columns, *slabs)


def foreign_chunk(index: int, chunk: Any) -> Any:
    """Marks the place in a task where a chunk of the user's is computed."""
    return chunk


def _rows_of(chunk: Any, start: int, stop: int) -> Batch:
    if scipy.sparse.issparse(chunk):
        return scipy.sparse.csr_array(chunk)[start:stop]
    rows = np.ma.filled(chunk.astype(float), np.nan) if np.ma.is_masked(chunk) else np.asarray(chunk)
    return rows.reshape(len(rows), math.prod(rows.shape[1:]))[start:stop]


def _held(label: str, first: int, columns: Columns, *slabs: Batch) -> HeldRows:
    return HeldRows(label, first, columns, slabs)
