"""What ties a result's rows to those of its input: their numbers there, and the user's own ids."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import dask.threaded
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dask.task_spec import Task

from tallgrass.data.block import Block
from tallgrass.data.coded import stored_columns
from tallgrass.data.dask_array import da
from tallgrass.data.kept import count_rows
from tallgrass.data.lazy_rows import lazily, of_blocks
from tallgrass.data.naming import Names, Part
from tallgrass.data.opening import as_written
from tallgrass.data.table import Table
from tallgrass.engine.results.arrays import ChunkedArray

_PLAIN_NUMBER = r"^(0|-?[1-9]\d{0,17}|[1-8]\d{18}|)$"


def kept_rows(table: Table) -> da.Array:
    """The position in the input of each row that is not left out."""
    if not table.thins:
        return da.arange(table.rows, chunks=1 << 20)  # type: ignore[no-any-return]
    return lazily(table, Block.kept_rows, (), np.int64, of_blocks(table, count_rows))


def source_rows(table: Table, kept: da.Array) -> da.Array | None:
    """The same in the file that the input was ingested from, if it was. None if no row is left out."""
    stored = getattr(table.parts[0].source, "source_rows", None)
    if stored is None:
        return kept if len(kept) < table.rows else None
    numbers = ChunkedArray.stored(stored).lazy()
    return numbers if len(kept) == table.rows else numbers[kept]


def id_table(table: Table, name: str) -> Table:
    """A column of the input, as it is written there. One of lists stands as its first element."""
    parts = [*map(Part, table.owners), *table.parts]
    scopes = [Names([part], table.label, table.owners) for part in parts]
    names = next((each for each in scopes if each.spelled(name) in each), scopes[0])
    source, place = names.places(name)[0]
    return Table((Part(as_written(source, place), (place,)),), text=True)


def id_task(ids: Table, start: int, stop: int) -> Task:
    """A task without a key that gives those ids as an Arrow array."""
    ((source, columns),) = ids.parts
    (place,) = ids.parts[0].positions
    is_text = source.typed and bool(source.fault(place) or source.exact(place))
    return Task(None, _ids, is_text, stop - start, source.piece(start, stop, columns))


def is_whole(ids: Any) -> bool:
    """Of the ids in a text file: whether they are all plain whole numbers."""
    if pa.types.is_floating(ids.type):
        return bool(
            pc.all(pc.and_(pc.equal(pc.floor(ids), ids), pc.less(pc.abs(ids), 2.0**53)), min_count=0).as_py()
        )
    return bool(pc.all(pc.match_substring_regex(ids, _PLAIN_NUMBER), min_count=0).as_py())


def as_whole(ids: Any) -> Any:
    return (pc.if_else(pc.equal(ids, ""), None, ids) if pa.types.is_large_string(ids.type) else ids).cast(
        pa.int64()
    )


class IdColumn:
    """Read in this process. Text becomes numbers if all of it is plain whole ones."""

    def __init__(self, table: Table, name: str) -> None:
        self._table = id_table(table, name).parsed()
        self._whole = self._table.parts[0].source.typed and all(
            is_whole(self._read(start, stop)) for start, stop in pairwise(self._table.bounds)
        )

    def of(self, rows: Any) -> Any:
        """Of these rising positions."""
        spans = (span for span in pairwise(np.searchsorted(rows, self._table.bounds)) if span[0] < span[1])
        some = (
            self._read(int(rows[low]), int(rows[high - 1]) + 1).take(rows[low:high] - rows[low])
            for low, high in spans
        )
        ids = pa.chunked_array([chunk for each in some for chunk in each.chunks])
        return as_whole(ids) if self._whole else ids

    def _read(self, start: int, stop: int) -> Any:
        task = Task("ids", lambda ids: ids, id_task(self._table, start, stop))
        return dask.threaded.get(self._table.graph() | {"ids": task}, "ids")


def _ids(is_text: bool, rows: int, piece: Any) -> Any:
    values = piece.texts()[0] if is_text else stored_columns(piece, rows)[0]
    values = pa.chunked_array([values]) if isinstance(values, np.ndarray) else values
    return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values
