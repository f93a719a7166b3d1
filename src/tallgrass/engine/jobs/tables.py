"""What a job does with its tables around the work itself: parsing their text, and keeping per-row fields."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallgrass.data.block import Block, RowMap, count_rows
from tallgrass.data.block_tasks import MOST_BLOCK_BYTES
from tallgrass.data.source import ColumnRequest, PartStore, Source, StagedSource
from tallgrass.data.table import Table
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.results.fields import Result
from tallgrass.engine.results.labels import Counted, with_labels
from tallgrass.engine.run import Run
from tallgrass.engine.steps.reductions import count_extra_passes
from tallgrass.engine.steps.step import Items
from tallgrass.store.arrays import ArraySpec
from tallgrass.store.checkpoints import Checkpoints


@contextmanager
def work_on_tables(call: Call, run: Run) -> Iterator[tuple[list[Table], Result]]:
    """Gives the tables over their parsed parts, which are removed afterwards, and the result."""
    with ExitStack() as stack:
        try:
            tables = [
                _prepare(run, table, stack.enter_context(run.scratch("parts"))) if table.pending else table
                for table in call.plan.tables
            ]
        finally:
            # Input that is refused so far has left no work worth keeping.
            run.steps_begun = 0
        result = call.plan.work(run, *tables)
        if tables:
            filtered = tables[0].rows - run.count_rows(tables[0]) if isinstance(result, Counted) else 0
            learnt = sum(each.pending for each in call.plan.tables[0].derived)
            result = with_labels(result, tables[0], filtered, learnt + count_extra_passes(tables[0].graph()))
        yield tables, result


def keep_rows(run: Run, path: str, dims: tuple[str, ...], table: Table, rows: RowMap) -> None:
    """Store a function of each row as the array at `path`. Later steps don't depend on it."""
    with run.independent():
        table = table.only(rows.columns)
        if table.thins:
            table = table.counted(run.fold("count", table, _count_as_tuple, operator.add))
        dtype = np.dtype(rows.dtype)
        fitting = MOST_BLOCK_BYTES // max(1, dtype.itemsize * math.prod(rows.tail_shape))
        even = table.replanned(max(1, min(table.longest_block, fitting)))
        shape = (table.rows, *rows.tail_shape)
        chunks = tuple(max(1, size) for size in (even.bounds[1], *rows.tail_shape))
        spec = ArraySpec(path, shape, chunks, dtype.name, ("row", *dims)[: len(shape)])
        run.write_chunks("write", [spec], replace(Items.of(even), plan=path), partial(_one_array, rows))


def _prepare(run: Run, table: Table, scratch: Checkpoints) -> Table:
    def each(name: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        # A part is its own checkpoint: one that passes its checksum is not parsed again.
        return (run.map if name == "scan" else run.each)(name, function, items)

    def parse(source: StagedSource, request: ColumnRequest) -> Source:
        store = PartStore(scratch.within(str(table.sources.index(source))), source.origin.options)
        return source.parse(request, store, each)

    return table.prepare(parse, run.fold)


def _count_as_tuple(block: Block) -> tuple[int, ...]:
    return (count_rows(block),)


def _one_array(rows: RowMap, block: Block) -> list[NDArray[Any]]:
    return [rows(block)]
