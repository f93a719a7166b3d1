"""Computing on a table's blocks outside a job: as a Dask array, or at once in this process."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import dask.threaded
import numpy as np
from dask.task_spec import DataNode, Task, TaskRef
from numpy.typing import DTypeLike

from tallgrass.blas import one_blas_thread
from tallgrass.data.block import Block
from tallgrass.data.dask_array import da
from tallgrass.data.sources.memory import watch_rows
from tallgrass.errors import TallgrassError

if TYPE_CHECKING:
    from tallgrass.data.table import Table

# Blocks whose values are held at once by a fold.
_FOLDED_AT_ONCE = 64


def make_lazy(
    table: Table,
    function: Callable[[Block], Any],
    tail_shape: tuple[int, ...],
    dtype: DTypeLike,
    counts: Sequence[int] | None = None,
    name: str = "rows",
) -> da.Array:
    """The function of each block, which gives a row for each of its rows, or else so many `counts`."""
    token = uuid.uuid4().hex
    name, operand = f"{name}-{token}", f"operand-{token}"
    graph = table.graph() | {operand: DataNode(operand, function)}
    spans = list(itertools.pairwise(table.bounds))
    for index, span in enumerate(spans):
        key: Any = (name, index, *[0] * len(tail_shape))
        checks = (watch_rows(part.source, *span) for part in table.tasks.parts)
        graph[key] = Task(key, _apply, TaskRef(operand), table.block(index), *checks)
    sizes = tuple(counts or (stop - start for start, stop in spans))
    chunks = (sizes, *((size,) for size in tail_shape))
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def compute_at_once(block: Task, function: Callable[[Block], Any]) -> da.Array | None:
    """The same for one small block, now. None after a fault, which is for whoever computes the array."""
    try:
        values = _apply(function, block({}))
    except TallgrassError:
        return None
    from tallgrass.data.ready import ready

    return ready(values)


def compute_blocks(table: Table, function: Callable[[Block], Any], get: Any = None) -> list[Any]:
    """The function of each block, now. `get` is a Dask scheduler."""
    return compute_each(table, function, list(map(table.block, range(table.blocks))), get)


def compute_each(
    table: Table, function: Callable[[Block], Any], blocks: Sequence[Task], get: Any = None
) -> list[Any]:
    """The same of some of the table's tasks."""
    name = f"block-{uuid.uuid4().hex}"
    tasks = {(name, at): Task((name, at), _apply, function, block) for at, block in enumerate(blocks)}
    return list((get or dask.threaded.get)(table.graph() | tasks, list(tasks)))


def fold_here(name: str, table: Table, leaf: Callable[[Block], Any], merge: Callable[[Any, Any], Any]) -> Any:
    indices = range(table.blocks)
    runs = (list(map(table.block, indices[at : at + _FOLDED_AT_ONCE])) for at in indices[::_FOLDED_AT_ONCE])
    return reduce(merge, (value for blocks in runs for value in compute_each(table, leaf, blocks)))


def _apply(function: Callable[[Block], Any], block: Block, *checks: Callable[[Any], None] | None) -> Any:
    with one_blas_thread():
        value = function(block)
    block.check()
    for require_same, reader in zip(checks, block.readers, strict=False):
        if require_same is not None:
            require_same(reader)
    return value
