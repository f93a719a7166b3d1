"""The rows that filters and `missing="drop"` keep, once counted, as a source of their own."""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from dask.task_spec import GraphNode, Task

from tallgrass.data.block import Block
from tallgrass.data.source import Batch, Columns, Origin, Schema, Source, cell_of_array, take_columns

if TYPE_CHECKING:
    from tallgrass.data.table import Table


class KeptSource(Source):
    """`counts` has the number of rows kept in each of the table's blocks."""

    def __init__(self, table: Table, counts: Sequence[int]) -> None:
        self._table, self._edges = table, [0, *itertools.accumulate(map(int, counts))]
        self.label, self.rows = table.label, self._edges[-1]
        self.schema = Schema(table.width, table.dtype, table.sparse, epsilons=table.find_epsilons())
        self.origin = Origin(graph=table.graph())

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        first = bisect_right(self._edges, start) - 1
        blocks = map(self._table.block, range(first, bisect_left(self._edges, stop)))
        return Task(None, _KeptReader, self.label, start - self._edges[first], stop - start, columns, *blocks)

    def row_bytes(self) -> int:
        return self._table.row_bytes

    def chunks(self, block_rows: int) -> Sequence[int]:
        return sorted(set(self._edges) - {self.rows})


class _KeptReader:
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
                    wanted = take_columns(batch[low:high], self._columns)
                    yield wanted.copy() if position >= self._count else wanted
            block.check()

    def locate(self, row: int, column: int) -> str:
        return cell_of_array(self._label, row, column, self._columns)
