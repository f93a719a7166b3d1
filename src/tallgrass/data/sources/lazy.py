"""A user's own Dask array, whose tasks become part of the tasks that use its rows."""

from __future__ import annotations

import itertools
import math
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import dask
import numpy as np
import scipy.sparse
from dask.task_spec import Alias, GraphNode, Task, TaskRef
from dask.typing import Key

from tallgrass.arguments import is_a
from tallgrass.data.dask_array import da
from tallgrass.data.source import Batch, Columns, Origin, Source, matrix_schema, overlaps, refresh
from tallgrass.data.sources.memory import HeldReader
from tallgrass.errors import InputError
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

    def __init__(self, collection: Any, foreign: ForeignGraph) -> None:
        self._foreign = foreign
        self.origin = Origin(
            None, foreign.listings, lazy=collection, graph=foreign.tasks, code_names=foreign.names
        )
        # Our own lazy arrays bring listings from when they were made.
        refresh(self)

    def chunks(self, block_rows: int) -> Sequence[int]:
        return sorted(set(self.edges) - {self.rows})

    def files(self, start: int, stop: int) -> Sequence[Listing]:
        chunks = (index for index, _, _ in overlaps(self.edges, start, stop))
        return list({each: None for index in chunks for each in self._foreign.files[index]})

    def fingerprint(self) -> Json:
        """Of its shape and its files. What its tasks do is part of the job's code."""
        schema = self.schema
        return [self.rows, schema.width, schema.cells, schema.names, self._foreign.fingerprint]


class DaskSource(LazySource):
    def __init__(self, given: da.Array) -> None:
        array = given.copy().compute_chunk_sizes() if np.isnan(given.shape).any() else given
        self.label, is_sparse = "the Dask array", _is_sparse(array._meta)
        self.schema = matrix_schema(self.label, array.shape, array.dtype, is_sparse)
        self.rows, self.edges = array.shape[0], [0, *itertools.accumulate(array.chunks[0])]
        (rows,) = dask.optimize(array.rechunk(dict.fromkeys(range(1, array.ndim), -1), method="tasks"))
        keys = [(rows.name, index, *[0] * (rows.ndim - 1)) for index in range(rows.numblocks[0])]
        super().__init__(given, ForeignGraph(rows.__dask_graph__(), keys))

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        slabs = []
        for index, low, high in overlaps(self.edges, start, stop):
            chunk = self._foreign.chunk(index, high - low == self.edges[index + 1] - self.edges[index])
            slabs.append(Task(None, _rows_of, chunk, low, high))
        return Task(None, _hold, self.label, start, columns, *slabs)


def to_scipy(matrix: Any) -> Any:
    """An array of the package `sparse` as CSR, with a row along its first axis. Anything else as it is."""
    if not is_a(matrix, "sparse", "SparseArray"):
        return matrix
    if matrix.fill_value != 0:
        raise InputError(
            f"The sparse array stands for {matrix.fill_value} where it has no entry. Make it dense."
        )
    return matrix.asformat("coo").reshape((matrix.shape[0], math.prod(matrix.shape[1:]))).tocsr()


def _is_sparse(chunk: Any) -> bool:
    return bool(scipy.sparse.issparse(chunk) or is_a(chunk, "sparse", "SparseArray"))


def foreign_chunk(index: int, chunk: Any) -> Any:
    """Marks the place in a task where a chunk of the user's is computed."""
    return chunk


def _rows_of(chunk: Any, start: int, stop: int) -> Batch:
    if _is_sparse(chunk):
        return scipy.sparse.csr_array(to_scipy(chunk))[start:stop]
    rows = np.ma.filled(chunk.astype(float), np.nan) if np.ma.is_masked(chunk) else np.asarray(chunk)
    return rows.reshape(len(rows), math.prod(rows.shape[1:]))[start:stop]


def _hold(label: str, first: int, columns: Columns, *slabs: Batch) -> HeldReader:
    return HeldReader(label, first, columns, slabs)
