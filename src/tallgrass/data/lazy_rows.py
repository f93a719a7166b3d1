"""Computing on a table's blocks outside a job: as a Dask array, or at once in this process."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import dask.threaded
import numpy as np
from dask.task_spec import DataNode, Task, TaskRef
from numpy.typing import DTypeLike

from tallgrass.blas import one_blas_thread
from tallgrass.data.block import Block
from tallgrass.data.dask_array import da
from tallgrass.data.source import Graph
from tallgrass.errors import TallgrassError

# For each piece of a block, a check that it is as it was, or None.
Snapshots = Sequence[Callable[[Any], None] | None]


class Blocks(Protocol):
    @property
    def bounds(self) -> list[int]: ...
    def block(self, index: int) -> Task: ...
    def graph(self) -> Graph: ...
    def snapshots(self, index: int) -> Snapshots: ...


def lazily(
    table: Blocks,
    function: Callable[[Block], Any],
    tail_shape: tuple[int, ...],
    dtype: DTypeLike,
    counts: Sequence[int] | None = None,
) -> da.Array:
    """The function of each block, which gives a row for each of its rows, or else so many `counts`."""
    token = uuid.uuid4().hex
    name, operand = f"rows-{token}", f"operand-{token}"
    graph = table.graph() | {operand: DataNode(operand, function)}
    sizes = tuple(counts or (stop - start for start, stop in itertools.pairwise(table.bounds)))
    for index in range(len(sizes)):
        key: Any = (name, index, *[0] * len(tail_shape))
        graph[key] = Task(key, _apply, TaskRef(operand), table.block(index), *table.snapshots(index))
    chunks = (sizes, *((size,) for size in tail_shape))
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def at_once(block: Task, function: Callable[[Block], Any]) -> da.Array | None:
    """The same for one small block, now. None after a fault, which is for whoever computes the array."""
    try:
        values = _apply(function, block({}))
    except TallgrassError:
        return None
    from tallgrass.data.ready import ready

    return ready(values)


def of_blocks(table: Blocks, function: Callable[[Block], Any], get: Any = dask.threaded.get) -> list[Any]:
    """The function of each block, now. `get` is a Dask scheduler."""
    name = f"block-{uuid.uuid4().hex}"
    keys = [(name, index) for index in range(len(table.bounds) - 1)]
    return list(
        get(table.graph() | {key: Task(key, _apply, function, table.block(key[1])) for key in keys}, keys)
    )


def _apply(function: Callable[[Block], Any], block: Block, *snapshots: Callable[[Any], None] | None) -> Any:
    with one_blas_thread():
        value = function(block)
    block.check()
    for require_same, piece in zip(snapshots, block.pieces, strict=False):
        if require_same is not None:
            require_same(piece)
    return value
