"""NumPy arrays and SciPy sparse matrices in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import scipy.sparse
from dask.task_spec import GraphNode, Task
from numpy.typing import NDArray

from tallgrass.data.source import Batch, Columns, Source, cell_of_array, taken
from tallgrass.errors import Changed
from tallgrass.hashes import hash_array, hash_in_parallel
from tallgrass.store.records import Json


@dataclass(frozen=True)
class HeldRows:
    """Rows that are already in memory, from row `first` of their source on."""

    label: str
    first: int
    columns: Columns
    slabs: tuple[Batch, ...]

    def batches(self, rows: int) -> Iterator[Batch]:
        for slab in self.slabs:
            for start in range(0, slab.shape[0], rows):
                yield taken(slab if rows >= slab.shape[0] else slab[start : start + rows], self.columns)

    def where(self, row: int, column: int) -> str:
        return cell_of_array(self.label, self.first + row, column, self.columns)


class ArraySource(Source):
    is_held = True

    def __init__(self, values: NDArray[Any], label: str = "the array") -> None:
        self.adopt(label, values.shape, values.dtype)
        self._values = values.reshape(self.rows, self.width)

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        return Task(None, HeldRows, self.label, start, columns, (self._values[start:stop],))

    def fingerprint(self) -> Json:
        return [self.cells, hash_in_parallel(self._values), *(self.names or ())]

    def snapshot(self, start: int, stop: int) -> Callable[[HeldRows], None]:
        return partial(_require_same, hash_in_parallel(self._values[start:stop]))


class SparseSource(Source):
    sparse = is_held = True

    def __init__(self, matrix: Any, label: str = "the sparse matrix") -> None:
        self.adopt(label, matrix.shape, matrix.dtype)
        self._matrix = scipy.sparse.csr_array(matrix.reshape((self.rows, self.width)))

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        return Task(None, HeldRows, self.label, start, columns, (self._matrix[start:stop],))

    def fingerprint(self) -> Json:
        arrays = self._matrix.data, self._matrix.indices, self._matrix.indptr
        return [self.width, *map(hash_array, arrays), *(self.names or ())]

    def row_bytes(self) -> int:
        return 8 + 12 * int(self._matrix.nnz) // max(1, self.rows)


def _require_same(expected: str, rows: HeldRows) -> None:
    if hash_in_parallel(rows.slabs[0]) != expected:
        raise Changed(
            "The array has changed since this lazy array was made from it. Make the lazy one again."
        )
