"""The rows that filters and `missing="drop"` keep, once counted, as a source of their own."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from dask.task_spec import GraphNode, Task
from dask.typing import Key

from tallgrass.data.block import Block
from tallgrass.data.source import Batch, Columns, Source, cell_of_array, taken


class _Dropping(Protocol):
    """What this needs of a table."""

    @property
    def label(self) -> str: ...
    @property
    def width(self) -> int: ...
    @property
    def sparse(self) -> bool: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def row_bytes(self) -> int: ...
    def block(self, index: int) -> Task: ...
    def graph(self) -> Mapping[Key, Any]: ...


def count_rows(block: Block) -> int:
    return len(block.kept_rows())


class KeptSource(Source):
    """`counts` has the number of rows kept in each of the table's blocks."""

    def __init__(self, table: _Dropping, counts: Sequence[int]) -> None:
        self._table = table
        self._edges = [0, *itertools.accumulate(map(int, counts))]
        self.sparse = table.sparse
        self.adopt(table.label, (self._edges[-1], table.width), table.dtype)

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        first = bisect_right(self._edges, start) - 1
        blocks = map(self._table.block, range(first, bisect_left(self._edges, stop)))
        return Task(None, _KeptRows, self.label, start - self._edges[first], stop - start, columns, *blocks)

    def graph(self) -> Mapping[Key, Any]:
        return self._table.graph()

    def row_bytes(self) -> int:
        return self._table.row_bytes

    def cuts(self, block_rows: int) -> Sequence[int]:
        return sorted(set(self._edges) - {self.rows})


class _KeptRows:
    def __init__(self, label: str, skip: int, count: int, columns: Columns, *blocks: Block) -> None:
        self._label, self._skip, self._count, self._columns = label, skip, count, columns
        self._blocks = blocks

    def batches(self, rows: int) -> Iterator[Batch]:
        position = -self._skip
        # Blocks are read to their end, where their checksums are.
        for block in self._blocks:
            for batch in block.batches(rows):
                low, high = max(-position, 0), min(self._count - position, batch.shape[0])
                position += batch.shape[0]
                if low < high:
                    # The last is kept by its reader while the rest of its block passes through the buffer.
                    wanted = taken(batch[low:high], self._columns)
                    yield wanted.copy() if position >= self._count else wanted
            block.check()

    def where(self, row: int, column: int) -> str:
        return cell_of_array(self._label, row, column, self._columns)
