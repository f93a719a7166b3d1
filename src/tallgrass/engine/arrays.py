"""The arrays that our own operations fill: stored in the job folder or, without one, held in memory."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallgrass.data.block import Block
from tallgrass.data.cutting import MOST_BLOCK_BYTES
from tallgrass.data.kept import count_rows
from tallgrass.data.row_map import RowMap
from tallgrass.data.table import Table
from tallgrass.engine.chunked import ChunkedArray
from tallgrass.engine.run import Run
from tallgrass.engine.steps import segments as lanes
from tallgrass.engine.steps import writing
from tallgrass.engine.steps.step import Items, blocks_of
from tallgrass.store.arrays import ArraySpec
from tallgrass.store.saving import whole_spec, write_whole


def write_chunks(
    run: Run,
    name: str,
    specs: Sequence[ArraySpec],
    items: Items,
    function: Callable[[Any], Sequence[NDArray[Any]]],
) -> dict[str, ChunkedArray]:
    """Fill arrays that are chunked alike, along their first axis only: a chunk of each from each item."""
    step = run._steps.begin(name, items.plan, items.table)
    return {each.spec.path: each for each in writing.write_chunks(step, specs, items, function)}


def write_rows(run: Run, path: str, dims: tuple[str, ...], table: Table, rows: RowMap) -> ChunkedArray:
    """Store a function of each row as the array at `path`. Later steps don't depend on it."""
    with run._steps.aside():
        table = table.only(rows.columns)
        if table.thins:
            table = table.counted(run.fold("count", blocks_of(table), _count_as_tuple, operator.add))
        dtype = np.dtype(rows.dtype)
        fitting = MOST_BLOCK_BYTES // max(1, dtype.itemsize * math.prod(rows.tail_shape))
        even = table.replanned(max(1, min(table.longest_block, fitting)))
        shape = (table.rows, *rows.tail_shape)
        chunks = tuple(max(1, size) for size in (even.bounds[1], *rows.tail_shape))
        spec = ArraySpec(path, shape, chunks, dtype.name, ("row", *dims)[: len(shape)])
        items = replace(blocks_of(even), plan=path)
        return write_chunks(run, "write", [spec], items, partial(_one_array, rows))[path]


def write_small(
    run: Run, arrays: Mapping[str, tuple[tuple[str, ...], NDArray[Any]]]
) -> dict[str, ChunkedArray]:
    """Store arrays that the driver holds, given by path with their dimensions."""
    step = run._steps.begin("store", [(path, values.shape) for path, (_, values) in arrays.items()])
    held = {whole_spec(path, values, dims): values for path, (dims, values) in arrays.items()}
    if step.job is not None:
        return {
            each.spec.path: ChunkedArray.stored(each)
            for each in write_whole(step.job, held, step.checkpoints.prefix)
        }
    return {path: ChunkedArray.held(path, values, dims) for path, (dims, values) in arrays.items()}


def write_segments(
    run: Run,
    name: str,
    advance: lanes.Advance,
    starts: Sequence[Any],
    specs: Sequence[ArraySpec],
    onlooker: lanes.Onlooker | None = None,
) -> dict[str, ChunkedArray]:
    """Advance each start, a lane, segment by segment. Longer arrays carry the same step on."""
    return growing_segments(run, name, advance, starts, onlooker)(specs, False)


def growing_segments(
    run: Run,
    name: str,
    advance: lanes.Advance,
    starts: Sequence[Any],
    onlooker: lanes.Onlooker | None,
) -> Callable[[Sequence[ArraySpec], bool], dict[str, ChunkedArray]]:
    """Gives a function of the arrays, and of whether longer ones may follow, which have whole segments.

    The steps after each call are known by its length alone.
    """
    steps = run._steps
    step = steps.begin(name)
    segments, history = lanes.Segments(step, advance, starts, onlooker), steps.history

    def grown(specs: Sequence[ArraySpec], goes_on: bool) -> dict[str, ChunkedArray]:
        written, steps.history = segments.reach(specs, goes_on), history
        steps.remember(specs[0].shape)
        return written

    return grown


def _count_as_tuple(block: Block) -> tuple[int, ...]:
    return (count_rows(block),)


def _one_array(rows: RowMap, block: Block) -> list[NDArray[Any]]:
    return [rows(block)]
