"""What ties a result's rows to those of its input: their numbers there, and the user's own ids."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from tallgrass.data.arrow import concatenate, decode_dictionary
from tallgrass.data.block import Block, count_rows
from tallgrass.data.dask_array import da
from tallgrass.data.lazy import compute_blocks, compute_each, make_lazy
from tallgrass.data.names import Names, Part
from tallgrass.data.table import Table
from tallgrass.engine.results.arrays import ChunkedArray


def kept_rows(table: Table) -> da.Array:
    """The position in the input of each row that is not left out."""
    if not table.thins:
        return da.arange(table.rows, chunks=1 << 20)  # type: ignore[no-any-return]
    return make_lazy(table, Block.kept_rows, (), np.int64, compute_blocks(table, count_rows))


def source_rows(table: Table, kept: da.Array) -> da.Array | None:
    """The same in the file that the input was ingested from, if it was. None if no row is left out."""
    stored = getattr(table.parts[0].source, "source_rows", None)
    if stored is None:
        return kept if len(kept) < table.rows else None
    numbers = ChunkedArray.stored(stored).lazy()
    return numbers if len(kept) == table.rows else numbers[kept]


def list_ids(given: str | Sequence[str] | None) -> list[str]:
    return list(dict.fromkeys([given] if isinstance(given, str) else given or ()))


def id_table(table: Table, name: str) -> Table:
    """A column of the input, in all its rows. One of lists is its elements, and any other a vector."""
    parts = [*map(Part, table.owners), *table.parts]
    scopes = [Names([part], table.label, table.owners) for part in parts]
    names = next((each for each in scopes if each.spelled(name) in each), scopes[0])
    places = names.places(name)
    ids = Table(
        (Part(places[0][0], tuple(at for _, at in places)),), vector=not names.elements(name), text=True
    )
    return ids.with_ids([0]) if ids.vector else ids


def read_ids(is_vector: bool, block: Block) -> Any:
    """As a chunked Arrow array."""
    columns = block.columns(as_written=True)
    if is_vector:
        return decode_dictionary(columns[0])
    values = np.column_stack([each.to_numpy() for each in columns])
    return pa.chunked_array([pa.FixedSizeListArray.from_arrays(values.ravel(), len(columns))])


class IdColumn:
    """Read in this process."""

    def __init__(self, table: Table, name: str) -> None:
        self._table = id_table(table, name).parsed()

    def take(self, rows: Any) -> Any:
        """At these rising positions."""
        table, chunks = self._table, []
        for low, high in pairwise(np.searchsorted(rows, table.bounds)):
            if low < high:
                block = table.tasks.block(int(rows[low]), int(rows[high - 1]) + 1)
                (ids,) = compute_each(table, partial(read_ids, table.vector), [block])
                chunks += ids.take(rows[low:high] - rows[low]).chunks
        return concatenate(chunks)
