"""Writing per-row output to stored arrays, with one task for each row of chunks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallgrass.data.block import Block
from tallgrass.data.source import Graph
from tallgrass.data.table import MOST_BLOCK_BYTES, RowMap, Table
from tallgrass.engine.audit import faults
from tallgrass.engine.chunked import ChunkedArray
from tallgrass.engine.executor import StepGraph
from tallgrass.engine.step import Step
from tallgrass.store.arrays import ArraySpec, StoredArray


def write_chunks(
    step: Step,
    specs: Sequence[ArraySpec],
    item: Callable[[int], object],
    function: Callable[[Any], Sequence[NDArray[Any]]],
    base: Callable[[], Graph] = dict,
) -> list[ChunkedArray]:
    """Fill arrays that are chunked alike, by rows only. `function(item(i))` gives chunk i of each."""
    assert step.job is not None and step.checkpoints is not None, "only a job with a folder stores arrays"
    # An array is its own checkpoint: a chunk that passes its checksum is finished.
    arrays = step.job.declare(specs, step.checkpoints.prefix)
    missing = sorted({index[0] for _, index in faults(step, arrays)})
    graph = StepGraph(step.name, base() if missing else None)
    operand = graph.operand(function)
    wanted = [graph.add(step.name, _write, operand, arrays, index, item(index)) for index in missing]
    step.compute(graph, wanted, specs[0].grid[0])
    return [ChunkedArray.stored(array) for array in arrays]


def write_rows(step: Step, path: str, dims: tuple[str, ...], table: Table, rows: RowMap) -> ChunkedArray:
    """Store `rows` of a table that drops none."""
    dtype = np.dtype(rows.dtype)
    fitting = MOST_BLOCK_BYTES // max(1, dtype.itemsize * math.prod(rows.tail_shape))
    table = table.replanned(max(1, min(table.longest_block, fitting)))
    shape = (table.rows, *rows.tail_shape)
    chunks = tuple(max(1, size) for size in (table.bounds[1], *rows.tail_shape))
    spec = ArraySpec(path, shape, chunks, dtype.name, ("row", *dims)[: len(shape)])
    return write_chunks(step, [spec], table.block, _OneArray(rows), table.graph)[0]


class _OneArray:
    def __init__(self, rows: RowMap) -> None:
        self._rows = rows

    def __call__(self, block: Block) -> list[NDArray[Any]]:
        return [self._rows(block)]


def _write(
    function: Callable[[Any], Sequence[NDArray[Any]]], arrays: list[StoredArray], index: int, item: object
) -> None:
    for array, chunk in zip(arrays, function(item), strict=True):
        array.write_chunk((index, *[0] * (chunk.ndim - 1)), chunk)
