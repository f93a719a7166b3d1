"""NumPy arrays and SciPy sparse matrices in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import scipy.sparse
from dask.task_spec import GraphNode, Task

from tallgrass.data.source import Batch, Columns, Origin, Source, cell_of_array, matrix_schema, take_columns
from tallgrass.errors import Changed
from tallgrass.hashes import hash_array, hash_in_parallel
from tallgrass.store.records import Json


@dataclass(frozen=True)
class HeldReader:
    """Rows that are already in memory, from row `first` of their source on."""

    label: str
    first: int
    columns: Columns
    slabs: tuple[Batch, ...]

    def batches(self, rows: int) -> Iterator[Batch]:
        for slab in self.slabs:
            for start in range(0, slab.shape[0], rows):
                yield take_columns(
                    slab if rows >= slab.shape[0] else slab[start : start + rows], self.columns
                )

    def locate(self, row: int, column: int) -> str:
        return cell_of_array(self.label, self.first + row, column, self.columns)


class MemorySource(Source):
    """`values` has a row for each, as an array or CSR."""

    origin = Origin(is_held=True)

    def __init__(self, values: Any, label: str | None = None) -> None:
        is_sparse = scipy.sparse.issparse(values)
        self.label = label or ("the sparse matrix" if is_sparse else "the array")
        self.schema = matrix_schema(self.label, values.shape, values.dtype, is_sparse)
        self.rows = values.shape[0]
        rows = values.reshape((self.rows, self.schema.width))
        self.values = scipy.sparse.csr_array(rows) if is_sparse else rows

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        return Task(None, HeldReader, self.label, start, columns, (self.values[start:stop],))

    def fingerprint(self) -> Json:
        values, schema = self.values, self.schema
        if not schema.sparse:
            return [schema.cells, hash_in_parallel(values), *(schema.names or ())]
        arrays = values.data, values.indices, values.indptr
        return [schema.width, *map(hash_array, arrays), *(schema.names or ())]

    def row_bytes(self) -> int:
        return sparse_row_bytes(self.values.nnz, self.rows) if self.schema.sparse else super().row_bytes()


def sparse_row_bytes(entries: int, rows: int) -> int:
    return 8 + 12 * int(entries) // max(1, rows)


def watch_rows(source: Source, start: int, stop: int) -> Callable[[HeldReader], None] | None:
    """For rows that the user can change in place: a check that their reader has them as they are now."""
    if isinstance(source, MemorySource) and not source.schema.sparse:
        return partial(_require_same, hash_in_parallel(source.values[start:stop]))
    return None


def _require_same(expected: str, rows: HeldReader) -> None:
    if hash_in_parallel(rows.slabs[0]) != expected:
        raise Changed(
            "The array has changed since this lazy array was made from it. Make the lazy one again."
        )
