"""The contract of a data source: any range of rows, any columns, read inside the task that uses them."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import dask.threaded
import numpy as np
from dask.task_spec import GraphNode, Task
from dask.typing import Key
from numpy.typing import NDArray

from tallgrass.data.grid import Grid
from tallgrass.data.options import Options
from tallgrass.errors import Changed, InputError
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json
from tallgrass.store.scratch import Scratch

# Rows as a NumPy array or a SciPy CSR array.
Batch = Any
Graph = dict[Key, Any]
# Positions of columns in a source; None for all of them, so that wide data needs no list.
Columns = tuple[int, ...] | None
# The first row of each of some runs and the end of the last, and whether a row of each may pass a filter.
Runs = tuple[Sequence[int], Any]
# (name of the step, function, items) -> the function of each item
Mapper = Callable[[str, Callable[[Any], Any], Sequence[Any]], list[Any]]
# What a number loses of its text: digits past float64's, zeros in front as in 007, or behind as in 1.10.
Spelling = Literal["long", "leading zeros", "trailing zeros"]

# float64 tells apart all whole numbers below this.
EXACT_BELOW = 2**53
# As AnnData calls row labels that have no name.
UNNAMED = "_index"
_MOST_AXES, _MOST_ROWS, _MOST_COLUMNS, _MOST_SPARSE_COLUMNS = 16, 1 << 40, 1 << 24, 1 << 31


class Reader(Protocol):
    """Some rows and columns of a source."""

    def batches(self, rows: int) -> Iterator[Any]:
        """The rows in order, best this many at a time. Each is valid until the next is asked for.

        A matrix gives a `Batch`. A table gives a list of Arrow arrays, in which a matrix may stand for
        several columns.
        """

    def locate(self, row: int, column: int) -> str:
        """Name a cell, given by its place among these, as its user would look for it."""


class Column(NamedTuple):
    """Of a table. `fault` is a sentence that says where it is not numbers. An empty one has no values yet.

    `levels` gives those of a column that is declared a category, in their order. `epsilon` is that of the
    coarsest floats that its values were ever stored as, or 0 for float64.
    """

    kind: Literal["number", "text", "date", "empty"] = "number"
    fault: str | None = None
    is_single: bool = False
    epsilon: float = 0.0
    is_whole: bool = False
    spelling: Spelling | None = None
    # Of dates: whether they have a time of day, and its zone.
    has_time: bool = False
    zone: str | None = None
    levels: Callable[[], list[str]] | None = None


@dataclass(frozen=True)
class Schema:
    """A matrix has one `dtype`. A table has `names`, and describes its `columns` one by one."""

    width: int
    dtype: np.dtype[Any] = field(default=np.dtype(np.float64))
    sparse: bool = False
    vector: bool = False
    names: tuple[str, ...] | None = None
    columns: Sequence[Column] | None = None
    # The positions of each column of lists, by its name.
    lists: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # The columns that a table begins with, where the others hold the row labels.
    shown: Columns = None
    # Of an array that is labelled, or has more than two dimensions.
    grid: Grid | None = None
    # Of a labelled array: its dimensions as they are stored, and a time that may be meant for its rows.
    dims: tuple[str, ...] = ()
    likelier_dim: str | None = None
    # Of a matrix whose values were once stored more coarsely than `dtype`: one for all columns, or each's.
    epsilons: Any = field(default=0.0, compare=False)

    @property
    def cells(self) -> tuple[int, ...] | None:
        """The shape of a row, in an array of more than two dimensions."""
        return self.grid.shape if self.grid and len(self.grid.shape) > 1 else None

    def column(self, at: int) -> Column:
        if self.columns is not None:
            return self.columns[at]
        own = self.epsilons[at] if np.ndim(self.epsilons) else self.epsilons
        return Column(is_single=is_single(self.dtype), epsilon=max(own, find_epsilon(self.dtype)))

    def find_epsilons(self) -> NDArray[np.float64]:
        """The `epsilon` of each column."""
        if self.columns is not None:
            return np.array([each.epsilon for each in self.columns])
        return np.broadcast_to(np.maximum(self.epsilons, find_epsilon(self.dtype)), self.width)


class RowLabels(NamedTuple):
    """`read` gives them all as a pandas index, whose levels have the `names`; "" is none.

    `annotations` describe the rows and are no part of the source, as AnnData's obs. Each gives a series.
    """

    names: tuple[str, ...] = ()
    read: Callable[[], Any] = list
    annotations: Mapping[str, Callable[[], Any]] = {}
    # Whether they are known to only count the rows.
    are_positions: bool = False


class Origin(NamedTuple):
    """Where a source comes from. `locator` is what opens it again, or None for data in memory."""

    locator: Json = None
    # Its files as they were when it was opened.
    listings: tuple[Listing, ...] = ()
    options: Options = Options()
    reopen: "Callable[[Options], Source] | None" = None
    # The user's Dask collection, the tasks that reads refer to, and the names of the user's code in those.
    lazy: Any = None
    graph: Mapping[Key, Any] = {}
    code_names: Sequence[tuple[str, str]] = ()
    # Whether it is an array or a frame in this process's memory.
    is_held: bool = False
    # Whether its values were written as text, and what is then missing unless the options say.
    is_text: bool = False
    usual_marks: tuple[str, ...] = ()
    # Whether only one thread of a process can decode it at a time, as with compressed HDF5.
    holds_lock: bool = False

    @property
    def marks(self) -> tuple[str, ...]:
        return self.usual_marks if self.options.na is None else tuple(self.options.na)

    @property
    def locations(self) -> list[str]:
        """The paths and URLs that it reads."""
        return [self.locator] if isinstance(self.locator, str) else list(self.locator or ())


class Source:
    """Subclasses set the attributes and define `read`; the rest are defaults."""

    label: str
    rows: int
    schema: Schema
    labels = RowLabels()
    origin = Origin()

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        """A task without a key that gives the `Reader`. Only that reads, and no more than these rows need."""
        raise NotImplementedError

    def chunks(self, block_rows: int) -> Sequence[int]:
        """The first row of each block, for blocks of about this many rows."""
        return range(0, self.rows, block_rows)

    def fingerprint(self) -> Json:
        """Of the files as they were listed. Of data in memory, it is taken afresh at each call."""
        return [listing.fingerprint for listing in self.origin.listings]

    def files(self, start: int, stop: int) -> Sequence[Listing]:
        """Those that these rows come from, unless the reader holds them against their listing itself."""
        return self.origin.listings

    def row_bytes(self) -> int:
        """What reading one row costs."""
        return 8 * self.schema.width

    def held_bytes(self, rows: int) -> int:
        """What a task holds at once to read a block of this many rows, beside a batch or two."""
        return rows * self.row_bytes()

    def find_runs(self, condition: Callable[[Any], Any]) -> Runs | None:
        """What its files say of a filter without being read. `condition` gives Arrow's, for a schema."""
        return None

    def as_ids(self) -> "Source":
        """With numbers that were written as text as whole ones or, if they have a spelling, as that text."""
        return self


class ColumnRequest(NamedTuple):
    """The columns to parse, and those of them that may be ids. Without `keeps_text`, only numbers count."""

    columns: frozenset[int] = frozenset()
    ids: frozenset[int] = frozenset()
    keeps_text: bool = True


class PartStore(NamedTuple):
    """Where parts are put. `options` are those of reading, and `owner` must live for the parts to exist."""

    parts: Checkpoints
    options: object
    owner: Scratch | None = None

    def _identity(self) -> object:
        return self.options


class StagedSource(Source):
    """One that is converted once, into parts that every later pass reads."""

    pending = True
    # What has been parsed outside any job.
    _parsed: tuple[tuple[ColumnRequest, Source], ...] = ()

    def parse(self, request: ColumnRequest, store: PartStore, mapper: Mapper) -> Source:
        raise NotImplementedError

    def outline(self) -> Source:
        """For planning: a stand-in with about as many rows, which can't be read."""
        raise NotImplementedError

    def parse_here(self, request: ColumnRequest) -> Source:
        """On threads, into a temporary folder."""
        for done, source in self._parsed:
            if done.columns >= request.columns and done.ids >= request.ids:
                return source
        scratch, request = Scratch(), request._replace(keeps_text=True)
        store = PartStore(Checkpoints(scratch.folder, "parts"), self.origin.options, scratch)
        self._parsed += ((request, source := self.parse(request, store, _on_threads)),)
        return source

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parsed": ()}  # The temporary folder is this process's.


def is_pending(source: Source) -> bool:
    return isinstance(source, StagedSource) and source.pending


def refresh(source: Source) -> Source:
    """Itself or, if its files have changed since, the same files opened again."""
    origin = source.origin
    try:
        for listing in origin.listings:
            listing.require_current()
    except Changed:
        again = origin.reopen(origin.options) if origin.reopen and origin.locator else None
        if again is None or (again.schema.names, again.schema.width) != (
            source.schema.names,
            source.schema.width,
        ):
            raise
        return again
    return source


def matrix_schema(label: str, shape: Sequence[int], dtype: np.dtype[Any], sparse: bool = False) -> Schema:
    """Of an array with rows along its first axis. Refuses what is not a real matrix."""
    if dtype.kind == "c":
        raise InputError(
            f"{label} holds complex numbers, which Tallgrass does not handle. "
            "Pass the real and imaginary parts as separate columns."
        )
    if dtype.kind not in "biuf":
        raise InputError(f"{label} holds {dtype} values, not numbers. Convert it to a numeric type.")
    if not 0 < len(shape) <= _MOST_AXES:
        raise InputError(f"{label} has {len(shape)} dimensions. Reshape it to rows by columns.")
    width, most = math.prod(shape[1:]), _MOST_SPARSE_COLUMNS if sparse else _MOST_COLUMNS
    if width > most or shape[0] > _MOST_ROWS:
        raise InputError(
            f"{label} has shape {shape}, past the limit of {_MOST_ROWS:,} rows by {most:,} columns. "
            "Check that its rows are the observations."
        )
    grid = Grid(tuple(shape[1:])) if len(shape) > 2 else None
    return Schema(width, dtype, sparse, len(shape) == 1, grid=grid)


def is_single(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" and dtype.itemsize <= 4


def find_epsilon(dtype: np.dtype[Any]) -> float:
    return float(np.finfo(dtype).eps) if is_single(dtype) else 0.0


def match_columns(names: Sequence[str], label: str, others: Sequence[str], other_label: str) -> Sequence[int]:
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


def overlaps(edges: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each run between two edges that holds some of the rows, with their range within it."""
    for index in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
        low, high = edges[index : index + 2]
        if low < high:
            yield index, max(start, low) - low, min(stop, high) - low


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in names[:10]) + ", ..." * (len(names) > 10)


def take_columns(batch: Batch, columns: Columns) -> Batch:
    """A view where they are adjacent."""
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


def _on_threads(name: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    graph = {(name, at): Task((name, at), function, item) for at, item in enumerate(items)}
    return list(dask.threaded.get(graph, list(graph)))
