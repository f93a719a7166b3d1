"""What ties a result's rows to those of its input: their numbers there, and the user's own ids."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import dask.array as da
import dask.threaded
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dask.task_spec import Task

from tallgrass.data.coded import stored_columns
from tallgrass.data.naming import Part
from tallgrass.data.numbering import numbered
from tallgrass.data.opening import open_source
from tallgrass.data.source import Panel
from tallgrass.data.table import Table
from tallgrass.engine.chunked import ChunkedArray
from tallgrass.linalg.core.small import dense

_PLAIN_NUMBER = r"^(0|-?[1-9]\d{0,17}|[1-8]\d{18}|)$"


def kept_rows(table: Table) -> da.Array:
    """The position in the input of each row that is not dropped."""
    if not table.drop:
        return da.arange(table.rows, chunks=1 << 20)  # type: ignore[no-any-return]
    return numbered(table).map_rows(_last_column, (), np.int64)


def source_rows(table: Table, kept: da.Array) -> da.Array | None:
    """The same in the file that the input was ingested from, if it was. None if no row is left out."""
    stored = getattr(table.parts[0].source, "source_rows", None)
    if stored is None:
        return kept if len(kept) < table.rows else None
    numbers = ChunkedArray.stored(stored).lazy()
    return numbers if len(kept) == table.rows else numbers[kept]


class IdColumn:
    """A column of the input, as it is there. Text becomes numbers if all of it is plain whole ones."""

    def __init__(self, table: Table, name: str) -> None:
        source = next((each for each in table.sources if name in (each.names or ())), table.parts[0].source)
        ((source, places),) = Table((Part(source),)).one_each([name]).parts
        assert places is not None
        if source.pending and not source.sparse:
            source = open_source(source.locator, source.options._replace(as_text=places))
        self._table = replace(Table((Part(source, places),)), text=True).parsed()
        self._source, self._place = self._table.parts[0].source, places[0]
        self._whole = self._source.typed and all(
            _is_whole(self._read(start, stop)) for start, stop in pairwise(self._table.bounds)
        )

    def of(self, rows: Any) -> Any:
        """Of these rising positions."""
        ids = self._read(int(rows[0]), int(rows[-1]) + 1).take(rows - rows[0])
        if self._whole and pa.types.is_large_string(ids.type):
            ids = pc.if_else(pc.equal(ids, ""), None, ids)
        return ids.cast(pa.int64()) if self._whole else ids

    def _read(self, start: int, stop: int) -> Any:
        source, columns = self._table.parts[0]
        task = Task("piece", lambda piece: piece, source.piece(start, stop, columns))
        piece = dask.threaded.get(self._table.graph() | {"piece": task}, "piece")
        is_text = self._source.fault(self._place) or (self._source.typed and self._source.exact(self._place))
        values = piece.texts()[0] if is_text else stored_columns(piece, stop - start)[0]
        return pa.chunked_array([values]) if isinstance(values, np.ndarray) else values


def _is_whole(ids: Any) -> bool:
    if pa.types.is_floating(ids.type):
        return bool(pc.all(pc.and_(pc.equal(pc.floor(ids), ids), pc.less(pc.abs(ids), 2.0**53))).as_py())
    return bool(pc.all(pc.match_substring_regex(ids, _PLAIN_NUMBER)).as_py())


def _last_column(panel: Panel) -> Any:
    return dense(panel[:, -1:])
