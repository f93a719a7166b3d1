"""Writing per-row output to stored arrays, with one task for each row of chunks."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallgrass.data.block import Block
from tallgrass.data.row_map import RowMap
from tallgrass.data.source import Graph
from tallgrass.data.table import MOST_BLOCK_BYTES, Table
from tallgrass.engine.chunked import ChunkedArray
from tallgrass.engine.executors.executor import StepGraph
from tallgrass.engine.steps.audit import faults
from tallgrass.engine.steps.step import Step
from tallgrass.store.arrays import ArraySpec, StoredArray
from tallgrass.store.saving import whole_spec


def write_chunks(
    step: Step,
    specs: Sequence[ArraySpec],
    item: Callable[[int], object],
    function: Callable[[Any], Sequence[NDArray[Any]]],
    base: Callable[[], Graph] = dict,
) -> list[ChunkedArray]:
    """Fill arrays that are chunked alike, by rows only. `function(item(i))` gives chunk i of each."""
    if step.job is None or step.checkpoints is None:
        graph = StepGraph(step.name, base())
        operand = graph.operand(function)
        wanted = [graph.add(step.name, operator.call, operand, item(at)) for at in range(specs[0].grid[0])]
        columns = zip(*step.compute(graph, wanted, len(wanted)), strict=True)
        return [
            ChunkedArray(spec, dict(zip(spec.indices(), chunks, strict=True)))
            for spec, chunks in zip(specs, columns, strict=True)
        ]
    # An array is its own checkpoint: a chunk that passes its checksum is finished.
    arrays = step.job.declare(specs, step.checkpoints.prefix)
    missing = sorted({index[0] for _, index in faults(step, arrays)})
    graph = StepGraph(step.name, base() if missing else None)
    operand = graph.operand(function)
    wanted = [graph.add(step.name, _write, operand, arrays, index, item(index)) for index in missing]
    step.compute(graph, wanted, specs[0].grid[0])
    return [ChunkedArray.stored(array) for array in arrays]


def write_whole(step: Step, arrays: Mapping[str, tuple[tuple[str, ...], NDArray[Any]]]) -> list[ChunkedArray]:
    """Store small arrays that the driver holds, each given with its dimensions."""
    held = [(whole_spec(path, values, dims), values) for path, (dims, values) in arrays.items()]
    chunks = [{index: values[spec.slices(index)] for index in spec.indices()} for spec, values in held]
    if step.job is None or step.checkpoints is None:
        return [ChunkedArray(spec, each) for (spec, _), each in zip(held, chunks, strict=True)]
    stored = step.job.declare([spec for spec, _ in held], step.checkpoints.prefix)
    for array, each in zip(stored, chunks, strict=True):
        for index, chunk in each.items():
            array.write_chunk(index, chunk)
    return list(map(ChunkedArray.stored, stored))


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
