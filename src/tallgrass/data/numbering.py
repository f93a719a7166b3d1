"""A column that counts the rows, and so shows which of them are kept."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from dask.task_spec import GraphNode, Task

from tallgrass.data.naming import Part
from tallgrass.data.source import Batch, Columns, Source
from tallgrass.data.table import Table


def numbered(table: Table) -> Table:
    return table.beside(Table((Part(_RowNumbers(table.rows)),)))


class _RowNumbers(Source):
    def __init__(self, rows: int) -> None:
        self.adopt("the row numbers", (rows,), np.dtype(np.float64))

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        return Task(None, _Counting, start, stop)

    def row_bytes(self) -> int:
        return 0  # So that it leaves the blocks of a table as they are.


@dataclass(frozen=True)
class _Counting:
    start: int
    stop: int

    def batches(self, rows: int) -> Iterator[Batch]:
        yield np.arange(self.start, self.stop, dtype=np.float64)[:, None]
