"""The contract of a data source: any range of rows, any columns, read inside the task that uses them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np
from dask.task_spec import GraphNode
from dask.typing import Key

from tallgrass.data.grid import Grid
from tallgrass.data.options import Options
from tallgrass.errors import Changed, InputError
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json

# Rows as a NumPy array or a SciPy CSR array.
Batch = Any
Graph = dict[Key, Any]
# Positions of columns in a source; None for all of them, so that wide data needs no list.
Columns = tuple[int, ...] | None
# float64 tells apart all whole numbers below this.
EXACT_BELOW = 2**53
# As AnnData calls row labels that have no name.
UNNAMED = "_index"
# In text files. "None" and "na" are not among them, being common names of levels.
SPELLED_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
_MOST_AXES, _MOST_ROWS, _MOST_COLUMNS, _MOST_SPARSE_COLUMNS = 16, 1 << 40, 1 << 24, 1 << 31


class Piece(Protocol):
    """Some rows and columns of a source, ready to be read."""

    def batches(self, rows: int) -> Iterator[Batch]:
        """The rows in order, best in batches of this many. A batch is valid until the next is asked for."""

    def where(self, row: int, column: int) -> str:
        """Name a cell, given by its place in this piece, as its user would look for it."""


class TextPiece(Protocol):
    """What the piece of a source with names is as well, for columns that have a `fault` or are `exact`."""

    def texts(self) -> list[Any]:
        """Each column as a chunked Arrow array of large strings, empty where there is none."""


class Extremes(NamedTuple):
    """The least and the greatest value between each two `edges`, as Arrow arrays. Null where unknown."""

    edges: Sequence[int]
    low: Any
    high: Any


class Excerpt(Protocol):
    """As `Source`, of one that reads late."""

    def watched(self, start: int, stop: int) -> Sequence[Listing]: ...

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode: ...


class Source:
    """Subclasses set the attributes and define `piece`; the rest are defaults."""

    label: str
    rows: int
    width: int
    stored_dtype: np.dtype[Any]
    names: tuple[str, ...] | None = None
    # The columns that a table begins with, where the others hold the row labels.
    shown: Columns = None
    # The names of the row labels, if it has any. Labels without a name have "".
    index_names: tuple[str, ...] = ()
    find_index: Callable[[], Any]
    vector: bool = False
    sparse: bool = False
    # Whether its text is as someone typed it, with spaces around a value and NA for a missing one.
    typed: bool = False
    # What `open_source` opens again, or None for data in memory.
    locator: Json = None
    options = Options()
    # Its files as they were when it was opened, and how to open them again.
    listings: tuple[Listing, ...] = ()
    reopen: "Callable[[], Source] | None" = None
    # The user's Dask collection, if it is one.
    lazy: Any = None
    # Whether it is an array or a frame in this process's memory.
    is_held = False
    # Whether only one thread of a process can decode it at a time, as with compressed HDF5.
    holds_lock = False
    # Whether its pieces touch no file until their batches are asked for.
    reads_late = False
    # Of an array that is labelled, or has more than two dimensions.
    grid: Grid | None = None
    # Of a labelled array: its dimensions as they are stored, a time that may be meant for its rows, and
    # the same array with other rows.
    dims: tuple[str, ...] = ()
    likelier_dim: str | None = None
    along: "Callable[[str], Source] | None" = None
    # What `InputWarning` says of it, once it is parsed.
    doubts: Sequence[str] = ()
    # The positions of each column of lists, by its name.
    lists: Mapping[str, Sequence[int]] = MappingProxyType({})
    # Columns that describe its rows and are no part of it, as AnnData's obs. Each gives a pandas series.
    annotations: Mapping[str, Callable[[], Any]] = MappingProxyType({})
    # Text has to be parsed before its rows are known. Then `resolved` gives the source of its pieces.
    pending: bool = False

    @property
    def locations(self) -> list[str]:
        """The paths and URLs that it reads."""
        return [self.locator] if isinstance(self.locator, str) else list(self.locator or ())

    @property
    def cells(self) -> tuple[int, ...] | None:
        """The shape of a row, in an array of more than two dimensions."""
        return self.grid.shape if self.grid and len(self.grid.shape) > 1 else None

    @property
    def absent(self) -> tuple[str, ...]:
        """The text that stands for a missing value."""
        if self.options.na is not None:
            return ("", *self.options.na)
        return SPELLED_MISSING if self.typed else ("",)

    def index(self) -> Any:
        """All the row labels, as a pandas index. Only a source with `index_names` has any."""
        return self.find_index()

    def skipped_lines(self) -> list[tuple[str, int, str]]:
        """The file, the number and the kind of each line of text that is not a row."""
        return []

    def resolved(self, columns: Sequence[int]) -> "Source":
        """A source that has these columns ready."""
        return self

    def outline(self) -> "Source":
        """Itself or, of text that is not parsed yet, a stand-in with about as many rows."""
        return self

    def current(self) -> "Source":
        """Itself or, if its files have changed since, the same files opened again."""
        try:
            for listing in self.listings:
                listing.require_current()
        except Changed:
            again = self.reopen() if self.reopen else None
            if again is None or (again.names, again.width) != (self.names, self.width):
                raise
            return again
        return self

    def watched(self, start: int, stop: int) -> Sequence[Listing]:
        """The files that these rows come from, unless the piece holds them against their listing itself."""
        return self.listings

    def excerpt(self, start: int, stop: int) -> "Excerpt | None":
        """What can stand in for it on a worker, for these rows. It makes a plan of many blocks smaller."""
        return None

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        """A task without a key that gives the `Piece`. It holds no more than these rows need."""
        raise NotImplementedError

    def fingerprint(self) -> Json:
        """Of the files as they were listed. Of data in memory, it is taken afresh at each call."""
        return [listing.fingerprint for listing in self.listings]

    def types(self) -> str:
        """What decides the meaning of values in memory, where their fingerprint does not show it."""
        return ""

    def snapshot(self, start: int, stop: int) -> "Callable[[Any], None] | None":
        """For rows that the user can change in place: a check that their piece is still as it is now."""
        return None

    def graph(self) -> Mapping[Key, Any]:
        """The tasks that pieces refer to."""
        return {}

    def dtype(self, columns: Columns) -> np.dtype[Any]:
        """The common type of the columns. Raises `InputError` for one that is not numbers."""
        return self.stored_dtype

    def fault(self, column: int) -> str | None:
        """Why the column can't be used as numbers, if it can't: a sentence that says where."""
        return None

    def exact(self, column: int) -> bool:
        """Whether the column's text may hold digits that float64 loses."""
        return False

    def read_like(self, text: Sequence[str], decimal: str | None) -> "Source":
        """Of a text file: with these columns as text, and this decimal mark unless its head shows one."""
        return self

    def is_unknown(self, column: int) -> bool:
        """Whether only parsing will tell what the column holds."""
        return False

    def is_date(self, column: int) -> bool:
        """Whether the column is stored as dates or times."""
        return False

    def extremes(self, column: int) -> "Extremes | None":
        """What its files say of the column without being read."""
        return None

    def level_order(self, column: int) -> list[str] | None:
        """The levels of a column that is declared a category."""
        return None

    def numeric(self, columns: Columns) -> Columns:
        """Those of the columns that hold numbers."""
        if self.names is None:
            return columns
        return tuple(at for at in columns or range(self.width) if self.fault(at) is None)

    def row_bytes(self) -> int:
        """What reading one row costs."""
        return 8 * self.width

    def held_bytes(self, rows: int) -> int:
        """What a task holds at once to read a block of this many rows, beside a batch or two."""
        return rows * self.row_bytes()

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
        if not 0 < len(shape) <= _MOST_AXES:
            raise InputError(f"{label} has {len(shape)} dimensions. Reshape it to rows by columns.")
        self.label, self.stored_dtype, self.vector = label, dtype, len(shape) == 1
        self.rows, self.width = shape[0], math.prod(shape[1:])
        self.grid = Grid(tuple(shape[1:])) if len(shape) > 2 else None
        most = _MOST_SPARSE_COLUMNS if self.sparse else _MOST_COLUMNS
        if self.width > most or self.rows > _MOST_ROWS:
            raise InputError(
                f"{label} has shape {shape}, past the limit of {_MOST_ROWS:,} rows by {most:,} columns. "
                "Check that its rows are the observations."
            )


class NamedSource(Source):
    """Columns with names, of which those in `faults` are not numbers."""

    names: tuple[str, ...]
    faults: Mapping[int, str]

    def number_type(self, columns: Columns) -> np.dtype[Any]:
        raise NotImplementedError

    def fault(self, column: int) -> str | None:
        return self.faults.get(column)

    def dtype(self, columns: Columns) -> np.dtype[Any]:
        if bad := [at for at in columns or range(self.width) if at in self.faults]:
            others = f" Nor are these columns numbers: {quoted([self.names[at] for at in bad[1:]])}."
            raise InputError(
                f"{self.faults[bad[0]]}{others * (len(bad) > 1)} Correct the data, or choose the columns "
                "to use, as in tallgrass.read(source, columns=[...]) (--columns)."
            )
        return self.number_type(columns)


def matched_columns(
    names: Sequence[str], label: str, others: Sequence[str], other_label: str
) -> Sequence[int]:
    """Where each of the names is among the others, which must be the same in some order."""
    if names == others:
        return range(len(names))
    if sorted(names) != sorted(others) or len(set(names)) < len(names):
        odd = sorted(set(names) ^ set(others))
        fault = f"only one of them has {quoted(odd)}" if odd else "a name is used twice"
        raise InputError(
            f"{label} and {other_label} are matched by the names of their columns, but {fault}. "
            "Give them the same columns."
        )
    places = {name: place for place, name in enumerate(others)}
    return [places[name] for name in names]


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in names[:10]) + ", ..." * (len(names) > 10)


def taken(batch: Batch, columns: Columns) -> Batch:
    """The columns of a batch; a view where they are adjacent."""
    if columns is None:
        return batch
    if columns == tuple(range(columns[0], columns[0] + len(columns))):
        return batch[:, columns[0] : columns[0] + len(columns)]
    return batch[:, list(columns)]


def canonical(rows: Batch) -> Batch:
    """Sparse rows with each entry once, in the order of the columns."""
    if not rows.has_canonical_format:
        (rows := rows.copy()).sum_duplicates()
    return rows


def cell_of_array(label: str, row: int, column: int, columns: Columns) -> str:
    """Rows and columns count from 0, as in NumPy."""
    return f"{label}, row {row}, column {column if columns is None else columns[column]}"
