"""A table's blocks as pandas frames, with each column in its own type and missing values left in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa
from dask.task_spec import Task

from tallgrass.data.block import Block
from tallgrass.data.source import EXACT_BELOW
from tallgrass.data.table import Table
from tallgrass.errors import InputError


@dataclass(frozen=True)
class FrameBlock:
    """Stored integers with gaps are floats, unless they may be `nullable`."""

    names: list[str]
    nullable: bool
    block: Block

    @property
    def start(self) -> int:
        return self.block.start

    @property
    def count(self) -> int:
        """The rows that pass the filters."""
        return self.block.count

    def check(self) -> None:
        self.block.check()

    def read(self) -> Any:
        """Its index is each row's position in the source."""
        if not self.count:
            return pd.DataFrame(columns=self.names)
        frame = pd.DataFrame(dict(enumerate(map(self._to_pandas, self.block.columns()))))
        block = self.block
        index = block.kept_rows() if block.drops else pd.RangeIndex(block.start, block.stop)
        return frame.set_axis(index).set_axis(self.names, axis=1)

    def _to_pandas(self, column: Any) -> Any:
        if not (pa.types.is_integer(column.type) and column.null_count):
            return column.to_pandas()
        if self.nullable:
            return column.to_pandas(types_mapper=pd.ArrowDtype)
        # Floats would round long ids.
        return column.to_pandas(integer_object_nulls=bool(column.to_pandas().abs().max() >= EXACT_BELOW))


def frame_blocks(table: Table, nullable: bool = False) -> Callable[[int], Task]:
    """As `Table.block`. Numbers in text that are long, or begin with a zero, are ids."""
    if table.sparse:
        raise InputError(f"{table.label} is sparse, and a frame would make it dense. Leave out frames.")
    ids = [at for at, each in enumerate(table.describe()) if each.spelling in ("long", "leading zeros")]
    return partial(_frame_block, replace(table.with_ids(ids), text=True), nullable)


def _frame_block(table: Table, nullable: bool, index: int) -> Task:
    return Task(None, FrameBlock, table.columns, nullable, table.block(index))
