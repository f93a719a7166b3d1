"""All the columns of a table, through a function of each row."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import GraphNode, Task
from scipy import sparse

from tallgrass.data.block import Block, ComputedRows, Mask, scattered
from tallgrass.data.selection import Derived, Selection
from tallgrass.data.source import Batch, Columns, canonical, taken
from tallgrass.errors import InputError
from tallgrass.store.records import Json

_MOST_NAMES = 100


class Shape(NamedTuple):
    """What a function gives for a row."""

    width: int
    dtype: np.dtype[Any]
    sparse: bool
    vector: bool


class MappedSource(Derived):
    """`verb` is "normalize", "log1p" or "map". The `argument` is the total, None, or the function."""

    def __init__(self, verb: str, argument: Any, inputs: Selection, shape: Shape | None = None) -> None:
        self.verb, self.argument, self.inputs, self.label = verb, argument, inputs, inputs.label
        self._shape = shape or Shape(inputs.width, inputs.dtype, inputs.sparse, False)
        self.width, self.stored_dtype, self.sparse, self.vector = self._shape
        if self.width == inputs.width:
            self.names = inputs.parts[0].source.names if inputs.is_whole else tuple(inputs.columns)
            self.grid = inputs.grid if inputs.is_whole else None
            self.lists = _lists_in(inputs)

    def over(self, inputs: Selection) -> Derived:
        other = copy.copy(self)
        other.inputs, _ = inputs, inputs.dtype  # Parsing may have shown a column to be text.
        return other

    def described(self) -> Json:
        return {"verb": self.verb, "argument": self.width if self.verb == "map" else self.argument}

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        # Only the columns in use need their logarithms.
        is_narrowed = self.verb == "log1p" and not self.inputs.drop
        block = (self.inputs.only(columns) if is_narrowed else self.inputs).inner_task(start, stop)
        names = self.names and tuple(self.names[at] for at in (columns or range(self.width))[:_MOST_NAMES])
        work = _Work(self.verb, self.argument, self._shape, None if is_narrowed else columns, names)
        return Task(None, _MappedRows, work, block)


def shape_of(rows: Any, count: int) -> Shape:
    """Of what the user's function gave for so many rows."""
    if rows.ndim not in (1, 2) or rows.shape[0] != count or 0 in rows.shape or rows.dtype.kind not in "biuf":
        raise InputError(
            f"The function of map gave {rows.dtype} values of shape {rows.shape} for {count:,} rows. It must "
            "give a row of numbers for each. To leave rows out, use where."
        )
    dtype = np.dtype(np.float32 if rows.dtype.kind == "f" and rows.dtype.itemsize <= 4 else np.float64)
    return Shape(1 if rows.ndim == 1 else rows.shape[1], dtype, sparse.issparse(rows), rows.ndim == 1)


def called(function: Callable[[Batch], Any], batch: Batch) -> Any:
    """On a copy, which is the user's to change."""
    rows = function(batch.copy())
    return sparse.csr_array(rows) if sparse.issparse(rows) else np.asarray(rows)


class _Work(NamedTuple):
    """`names` has those of the first columns that it gives."""

    verb: str
    argument: Any
    shape: Shape
    columns: Columns
    names: tuple[str, ...] | None

    @np.errstate(all="ignore")
    def __call__(self, batch: Batch) -> Batch:
        if self.verb == "normalize":
            return _scaled(taken(batch, self.columns), _factors(batch, self.argument))
        if self.verb == "log1p":
            return _log1p(taken(batch, self.columns))
        rows = called(self.argument, batch)
        if (width := shape_of(rows, batch.shape[0]).width) != self.shape.width:
            raise InputError(
                f"The function of map gave {self.shape.width:,} columns at first, and then {width:,}."
            )
        rows = rows.reshape((-1, width)).astype(self.shape.dtype, copy=False)
        if sparse.issparse(rows) != self.shape.sparse:
            rows = sparse.csr_array(rows) if self.shape.sparse else rows.toarray()
        return taken(rows.tocsr() if self.shape.sparse else rows, self.columns)


class _MappedRows(ComputedRows):
    def __init__(self, work: _Work, block: Block) -> None:
        self._work, self._block = work, block

    def batches_of(self, rows: int, chosen: Mask) -> Iterator[Batch]:
        """A row that is dropped never reaches the function, and stays missing."""
        for batch, bad in self._block.within(chosen).gapped(rows, judged=self._block.drops):
            if bad is None:
                yield self._work(batch)
            else:
                yield self._with_gaps(None if bad.all() else self._work(batch[~bad]), bad)

    def where(self, row: int, column: int) -> str:
        """A missing input is refused by its own name."""
        block, work = self._block, self._work
        deque(block.within(np.arange(block.stop - block.start) == row).batches(), maxlen=0)
        name = f'"{work.names[column]}"' if work.names and column < len(work.names) else column
        return f"{block.row_name(row)}, column {name}, after {work.verb}"

    def _with_gaps(self, rows: Batch, bad: Any) -> Batch:
        shape = self._work.shape
        width = len(self._work.columns or range(shape.width))
        if not shape.sparse:
            return scattered(np.empty((0, width), shape.dtype) if rows is None else rows, ~bad, np.nan)
        gap = sparse.csr_array(([np.nan], ([0], [0])), (1, width), shape.dtype)
        both = gap if rows is None else sparse.vstack([gap, rows], format="csr")
        return both[np.where(bad, 0, np.cumsum(~bad))]


def _factors(batch: Batch, total: float) -> Any:
    """A row of zeros stays so. Any other that sums to 0 can't be scaled."""
    is_sparse = sparse.issparse(batch)
    if is_sparse:
        sums, filled = np.zeros(batch.shape[0]), np.flatnonzero(np.diff(batch.indptr))
        sums[filled] = np.add.reduceat(batch.data, batch.indptr[filled], dtype=np.float64)
    else:
        sums = batch.sum(axis=1, dtype=np.float64)
    factors, zero = np.where(np.isfinite(sums), total / sums, np.nan), np.flatnonzero(sums == 0)
    factors[zero] = np.where(abs(batch[zero]).sum(axis=1) > 0, np.nan, 0)
    return factors


def _scaled(batch: Batch, factors: Any) -> Batch:
    if not sparse.issparse(batch):
        return (batch * factors[:, None]).astype(batch.dtype, copy=False)
    scaled = _with_data(batch, batch.data * np.repeat(factors.astype(batch.dtype), np.diff(batch.indptr)))
    if len(gaps := np.flatnonzero(np.isnan(factors))):  # Such a row may have no entry among these columns.
        scaled += sparse.csr_array((factors[gaps], (gaps, 0 * gaps)), batch.shape, batch.dtype)
    return scaled


def _log1p(batch: Batch) -> Batch:
    if not sparse.issparse(batch):
        return np.log1p(batch)
    batch = canonical(batch)
    return _with_data(batch, np.log1p(batch.data))


def _with_data(matrix: Any, data: Any) -> Any:
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


def _lists_in(inputs: Selection) -> dict[str, range]:
    """The columns of lists that are whole among the inputs."""
    lists = {
        name: [source.names[at] for at in run]
        for source, _ in inputs.parts
        if source.names
        for name, run in source.lists.items()
    }
    places = {name: at for at, name in enumerate(inputs.columns)} if lists else {}
    runs = {
        name: range(places[each[0]], places[each[0]] + len(each))
        for name, each in lists.items()
        if each[0] in places
    }
    return {name: run for name, run in runs.items() if inputs.columns[run.start : run.stop] == lists[name]}
