"""Where a table is cut into blocks, which follows from the data alone, and the task that reads each."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from dask.task_spec import Task

from tallgrass.data.block import Block, BlockShape, sparse_batch_rows
from tallgrass.data.dates import DateFormat
from tallgrass.data.names import Part, join_parts
from tallgrass.data.prepared.steps import DerivedSource
from tallgrass.data.values import Conversion, Target
from tallgrass.store.listing import ChangeCheck

if TYPE_CHECKING:
    from tallgrass.data.table import Table

MOST_BLOCK_BYTES = 1 << 26
_LEAST_BLOCK_BYTES = 1 << 22
_WANTED_BLOCKS = 16


class Skipped(NamedTuple):
    """The runs of rows in which, by what their files say, none can pass the filters."""

    starts: list[int]
    stops: list[int]

    @classmethod
    def of(cls, table: Table) -> Skipped:
        derived = (part.source for part in table.filters if isinstance(part.source, DerivedSource))
        known = [runs for each in derived if (runs := each.find_live_runs())]
        spans = sorted(
            (edges[at], edges[at + 1]) for edges, live in known for at in np.flatnonzero(~live).tolist()
        )
        starts, stops = list[int](), list[int]()
        for start, stop in spans:
            if stops and start <= stops[-1]:
                stops[-1] = max(stops[-1], stop)
            elif start < stop:
                starts.append(start)
                stops.append(stop)
        return cls(starts, stops)

    def has(self, row: int) -> bool:
        run = bisect_right(self.starts, row) - 1
        return run >= 0 and row < self.stops[run]


def find_bounds(table: Table, skipped: Skipped) -> list[int]:
    """Where each block starts, and the last one stops. A run that is skipped is one block."""
    if table.block_rows is not None:
        cuts: Sequence[int] = range(0, table.rows, table.block_rows)
    else:
        share = (table.rows - sum(skipped.stops) + sum(skipped.starts)) * table.row_bytes // _WANTED_BLOCKS
        size = min(max(share, _LEAST_BLOCK_BYTES), MOST_BLOCK_BYTES)
        widest = max(table.sources, key=lambda source: source.row_bytes())
        cuts = widest.chunks(max(1, size // table.row_bytes))
    if skipped.starts:
        cuts = [
            *(cut for cut in cuts if not skipped.has(cut)),
            *skipped.starts,
            *{*skipped.stops} - {table.rows},
        ]
    return [*sorted({0, *cuts, *table.breaks}), table.rows]


class BlockTasks:
    """Each is a task without a key that gives a `Block`, to nest in the task that uses it."""

    def __init__(self, table: Table) -> None:
        shown, self._sources = join_parts(table.parts), table.sources
        self.parts = join_parts([*shown, *_find_guards(table, shown)])
        every = (*self.parts, *table.filters)
        self._reads = [
            (each.source.as_ids() if each.use in ("ids", "text") else each.source, each.columns)
            for each in every
        ]
        widths = tuple(len(part.positions) for part in shown)
        self._shape = BlockShape(
            table.width,
            table.dtype,
            table.sparse and sparse_batch_rows(table.row_bytes, table.width),
            table.drop,
            widths,
            len(self.parts[len(widths) - 1].positions) - widths[-1],
            len(table.filters),
            tuple(at for at, fault in enumerate(table.faults()) if fault)
            if table.drop and table.text_gaps
            else (),
            tuple(_plan_conversion(part, table.verbatim) for part in every),
        )

    def block(self, start: int, stop: int, is_read: bool = True) -> Task:
        if not is_read or stop <= start:
            return Task(None, Block.watch, self._shape, start, stop, ())
        readers = [source.read(start, stop, columns) for source, columns in self._reads]
        files = tuple(listing for source in self._sources for listing in source.files(start, stop))
        if all(source.origin.lazy is None for source in self._sources):
            return Task(None, Block.watch, self._shape, start, stop, files, *readers)
        # A user's chunk is computed as an argument, and the files must be looked at before that.
        return Task(None, Block, self._shape, start, stop, Task(None, ChangeCheck, files), *readers)

    def inner_block(self, start: int, stop: int) -> Task:
        """Within another block, which watches the files."""
        readers = (source.read(start, stop, columns) for source, columns in self._reads)
        return Task(None, Block.watch, self._shape, start, stop, (), *readers)


def _find_guards(table: Table, shown: Sequence[Part]) -> list[Part]:
    """The columns of numbers that only decide which rows are dropped."""
    guards = list[Part]()
    for source, columns, _ in table.guards:
        read = {at for part in (*shown, *guards) if part.source is source for at in part.positions}
        unread = (at for at in Part(source, columns).positions if at not in read)
        if numbers := tuple(at for at in unread if not source.schema.column(at).fault):
            guards.append(Part(source, numbers))
    return guards


def _plan_conversion(part: Part, verbatim: bool) -> Conversion:
    origin, targets = part.source.origin, dict[int, Target]()
    if isinstance(part.use, DateFormat):
        targets = dict.fromkeys(range(len(part.positions)), part.use)
    elif part.source.schema.columns is not None or part.use:
        is_text = (column.fault for column in part.describe())
        targets = dict.fromkeys(itertools.compress(itertools.count(), is_text), "code")
    return Conversion(
        targets,
        origin.marks,
        origin.options.missing_numbers,
        ("NFC" if origin.is_text else "") if verbatim else None,
    )
