"""A table's blocks as pandas frames, with each column in its own type and missing values left in."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dask.task_spec import Task

from tallgrass.data.block import Block, Mask, rows_of
from tallgrass.data.coded import stored_columns
from tallgrass.data.options import Options
from tallgrass.data.source import NamedSource, Source
from tallgrass.data.table import Table
from tallgrass.errors import InputError
from tallgrass.store.listing import ChangeCheck

# Floats; as the source stores them; text as it was typed; whole numbers that float64 would round.
_Kind = Literal["numbers", "stored", "text", "long"]


@dataclass(frozen=True)
class FrameBlock:
    """Rows `start` to `stop`. Only the first columns are `shown`: the rest decide which rows are dropped."""

    names: list[str]
    drop: bool
    start: int
    stop: int
    watch: ChangeCheck
    pieces: tuple["_Columns", ...]
    # The same rows as numbers, for their filters.
    filtered: Block | None

    def check(self) -> None:
        self.watch.check()

    @property
    def count(self) -> int:
        """The rows that pass the filters."""
        return self.stop - self.start if self.filtered is None else self.filtered.count

    def read(self) -> Any:
        """Its index is each row's position in the source."""
        if not self.count:
            return pd.DataFrame(columns=self.names)
        size, chosen = self.stop - self.start, None if self.filtered is None else self.filtered.chosen
        columns = [column for piece in self.pieces for column in piece.read(size, chosen)]
        frame = pd.DataFrame(dict(enumerate(columns)))
        index = pd.RangeIndex(self.start, self.stop)
        frame = frame.set_axis(index if chosen is None else index[chosen])
        if self.drop:
            numbers = frame.select_dtypes("floating")
            frame = frame[frame.notna().all(axis=1) & np.isfinite(numbers).all(axis=1)]
        return frame.iloc[:, : len(self.names)].set_axis(self.names, axis=1)


def frame_block(table: Table, index: int, nullable: bool = False) -> Task:
    """As `Table.block`. Stored integers with gaps are floats, unless they may be `nullable`."""
    if table.sparse:
        raise InputError(f"{table.label} is sparse, and a frame would make it dense. Leave out frames.")
    start, stop = table.bounds[index : index + 2]
    pieces = [
        Task(
            None,
            _Columns,
            kind,
            part.source.absent,
            part.source.options,
            nullable,
            part.source.piece(start, stop, tuple(run)),
        )
        for part in (
            *table.parts,
            *(each._replace(columns=each.source.numeric(each.columns)) for each in table.guards),
        )
        for kind, run in itertools.groupby(part.positions, lambda at, source=part.source: _kind(source, at))  # type: ignore[misc]
    ]
    files = tuple(listing for source in table.sources for listing in source.watched(start, stop))
    return Task(
        None,
        _block,
        table.columns,
        table.drop,
        start,
        stop,
        Task(None, ChangeCheck, files),
        table.block(index) if table.filters else None,
        *pieces,
    )


def _kind(source: Source, column: int) -> _Kind:
    if not isinstance(source, NamedSource) and not source.typed:
        return "numbers"
    if any(column in run for run in source.lists.values()):
        return "numbers"
    if not source.typed:
        return "stored"
    return "text" if source.fault(column) else "long" if source.exact(column) else "numbers"


def _block(
    names: list[str],
    drop: bool,
    start: int,
    stop: int,
    watch: ChangeCheck,
    filtered: Block | None,
    *pieces: Any,
) -> FrameBlock:
    return FrameBlock(names, drop, start, stop, watch, pieces, filtered)


@dataclass(frozen=True)
class _Columns:
    kind: _Kind
    absent: tuple[str, ...]
    options: Options
    nullable: bool
    piece: Any

    def read(self, rows: int, chosen: Mask) -> Iterator[Any]:
        marks = [*(self.options.na or ()), *self.options.missing_numbers]
        if self.kind == "numbers":
            columns: Iterable[Any] = map(
                pd.Series, np.concatenate([batch.copy() for batch in rows_of(self.piece, rows, chosen)]).T
            )
        else:
            whole = map(pd.Series, self._others(rows))
            columns = whole if chosen is None else (each[chosen].reset_index(drop=True) for each in whole)
        return (column.mask(column.isin(marks)) if marks else column for column in columns)

    def _others(self, rows: int) -> Iterator[Any]:
        if self.kind == "stored":
            for column in stored_columns(self.piece, rows):
                is_whole = self.nullable and pa.types.is_integer(column.type) and column.null_count
                yield column.to_pandas(types_mapper=pd.ArrowDtype if is_whole else None)
        else:
            for column in map(pc.utf8_trim_whitespace, self.piece.texts()):
                text = pc.if_else(pc.is_in(column, pa.array(self.absent, column.type)), None, column)
                if self.kind == "long":
                    with suppress(pa.ArrowInvalid):  # Past 64 bits, they stay text.
                        text = text.cast(pa.int64())
                yield text.to_pandas(integer_object_nulls=True)
