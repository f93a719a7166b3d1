"""The contract of a data source: any range of rows, any columns, read inside the task that uses them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from dask.task_spec import GraphNode
from dask.typing import Key

from tallgrass.errors import InputError
from tallgrass.store.records import Json

# Rows as a NumPy array or a SciPy CSR array.
Panel = Any
Graph = dict[Key, Any]
# Positions of columns in a source; None for all of them, so that wide data needs no list.
Columns = tuple[int, ...] | None


class Piece(Protocol):
    """Some rows and columns of a source, ready to be read."""

    def panels(self, rows: int) -> Iterator[Panel]:
        """The rows in order, best in panels of this many. A panel is valid until the next is asked for."""

    def where(self, row: int, column: int) -> str:
        """Name a cell, given by its place in this piece, as its user would look for it."""


class Source:
    """Subclasses set the attributes and define `piece` and `fingerprint`; the rest are defaults."""

    label: str
    rows: int
    width: int
    stored_dtype: np.dtype[Any]
    names: tuple[str, ...] | None = None
    vector: bool = False
    sparse: bool = False
    # What `open_source` opens again, or None for data in memory.
    locator: Json = None

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        """A task without a key that gives the `Piece`. It holds no more than these rows need."""
        raise NotImplementedError

    def fingerprint(self) -> Json:
        """A value that changes when the data does, taken afresh at each call."""
        raise NotImplementedError

    def graph(self) -> Mapping[Key, Any]:
        """The tasks that pieces refer to."""
        return {}

    def dtype(self, columns: Columns) -> np.dtype[Any]:
        """The common type of the columns. Raises `InputError` for one that is not numbers."""
        return self.stored_dtype

    def numeric(self, columns: Columns) -> Columns:
        """Those of the columns that hold numbers."""
        return columns

    def row_bytes(self) -> int:
        """What reading one row costs."""
        return 8 * self.width

    def cuts(self, block_rows: int) -> Sequence[int]:
        """The first row of each block, for blocks of about this many rows."""
        return range(0, self.rows, block_rows)

    def adopt(self, label: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        """Set the attributes from an array's shape and type, refusing what is not a real matrix."""
        if dtype.kind == "c":
            raise InputError(
                f"{label} holds complex numbers, which Tallgrass does not handle. "
                "Pass the real and imaginary parts as separate columns."
            )
        if dtype.kind not in "biuf":
            raise InputError(f"{label} holds {dtype} values, not numbers. Convert it to a numeric type.")
        if len(shape) not in (1, 2):
            raise InputError(f"{label} has shape {shape}. Reshape it to rows by columns.")
        self.label, self.stored_dtype, self.vector = label, dtype, len(shape) == 1
        self.rows, self.width = shape[0], 1 if self.vector else shape[1]


def taken(panel: Panel, columns: Columns) -> Panel:
    """The columns of a panel; a view where they are adjacent."""
    if columns is None:
        return panel
    if columns == tuple(range(columns[0], columns[0] + len(columns))):
        return panel[:, columns[0] : columns[0] + len(columns)]
    return panel[:, list(columns)]


def cell_of_array(label: str, row: int, column: int, columns: Columns) -> str:
    """Rows and columns count from 0, as in NumPy."""
    return f"{label}, row {row}, column {column if columns is None else columns[column]}"
