"""Data frames and series of pandas and Dask. Rows count by position, and the index labels them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dask.task_spec import GraphNode, Task

from tallgrass.data.source import Columns
from tallgrass.data.sources.columns import ColumnRows, ColumnSource, Span, as_text, is_list, is_number
from tallgrass.data.sources.lazy import ForeignGraph, LazySource
from tallgrass.hashes import hash_array, hash_json
from tallgrass.store.listing import blamed_on
from tallgrass.store.records import Json

_BATCH_BYTES = 1 << 23
_OBJECT_TYPES = {
    "integer": pa.int64(),
    "decimal": pa.decimal128(38),
    "boolean": pa.bool_(),
    "floating": pa.float64(),
    "mixed-integer-float": pa.float64(),
}


class _FrameColumns(ColumnSource):
    def describe(self, label: str, example: Any, sizes: Sequence[int]) -> None:
        self.vector = example.ndim == 1
        frame = _as_frame(example)
        self.label, self.names = label, tuple(map(str, frame.columns))
        self.index_names = tuple("" if name is None else str(name) for name in frame.index.names)
        columns = [column for _, column in frame.items()]
        types = list(map(_arrow_type, columns))
        faults = {
            at: _fault(label, self.names[at], columns[at])
            for at, kind in enumerate(types)
            if not is_number(kind)
        }
        lengths = {
            at: len(columns[at].dropna().iloc[0])
            for at, kind in enumerate(types)
            if is_list(kind) and columns[at].count()
        }
        self.declare(types, faults, sizes, {at: length for at, length in lengths.items() if length})
        self._levels = {
            self._cells.index((at, 0)): _levels(column)
            for at, column in enumerate(columns)
            if isinstance(column.dtype, pd.CategoricalDtype | pd.IntervalDtype)
        }

    def level_order(self, column: int) -> list[str] | None:
        return self._levels.get(column)


class FrameSource(_FrameColumns):
    is_held = True

    def __init__(self, frame: Any, label: str, labelled: bool = True) -> None:
        self._frame = frame
        self.describe(label, frame, [len(frame)])
        self.index_names *= labelled

    def index(self) -> Any:
        return self._frame.index

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        rows = _as_frame(self._frame.iloc[start:stop])
        picks = self.picks(columns)
        held = _Frame(self.label, start, rows.take([pick.column for pick in picks], axis=1))
        picks = [pick._replace(column=at) for at, pick in enumerate(picks)]
        return Task(None, ColumnRows, picks, Span(held, 0, stop - start))

    def cuts(self, block_rows: int) -> Sequence[int]:
        return range(0, self.rows, block_rows)

    def types(self) -> str:
        frame = _as_frame(self._frame)
        levels = map(frame.index.get_level_values, range(frame.index.nlevels))
        found = [_describe_type(each) for each in (*frame.dtypes, *(level.dtype for level in levels))]
        return repr(found) if any(found) else ""

    def fingerprint(self) -> Json:
        columns = (column for _, column in _as_frame(self._frame).items())
        return [self.names, *(_hashed_text(column) or _hashed(column) for column in columns)]


def _describe_type(kind: Any) -> str | None:
    """A zone, or an order of categories that is not that of their values."""
    if isinstance(kind, pd.CategoricalDtype) and (
        kind.ordered or not kind.categories.is_monotonic_increasing
    ):
        return f"{kind.ordered} {hash_json(list(map(str, kind.categories)))}"
    return (
        str(getattr(kind, "tz", None) or getattr(getattr(kind, "pyarrow_dtype", None), "tz", None) or "")
        or None
    )


class DaskFrameSource(LazySource, _FrameColumns):
    """Its partitions are counted on opening, which computes them once."""

    def __init__(self, frame: Any) -> None:
        optimized = frame.optimize()
        self.adopt_graph(frame, ForeignGraph(optimized.__dask_graph__(), optimized.__dask_keys__()))
        with blamed_on(self.listings):
            sizes = optimized.map_partitions(len).compute()
        self.describe("the Dask data frame", frame._meta, list(map(int, sizes)))

    def index(self) -> Any:
        return self.lazy.index.compute()

    def segment(self, index: int, whole: bool) -> object:
        return Task(None, _Frame, self.label, self.edges[index], self.foreign.chunk(index, whole))


@dataclass(frozen=True)
class _Frame:
    label: str
    first: int
    rows: Any

    def batches(self, start: int, stop: int, columns: Sequence[int], text: bool) -> Iterator[list[Any]]:
        frame = _as_frame(self.rows)
        series = [frame.iloc[:, at] for at in columns]
        size = max(1024, _BATCH_BYTES // (8 * len(columns)))
        for low in range(start, stop, size):
            yield [_arrow(column.iloc[low : min(low + size, stop)]) for column in series]

    def where(self, row: int) -> str:
        return f"{self.label}, row {self.first + row}"


def _as_frame(data: Any) -> Any:
    return data.to_frame("x0" if data.name is None else data.name) if data.ndim == 1 else data


def _arrow(column: Any) -> Any:
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    # Arrow would give the parts of an interval, and the number of a period.
    if isinstance(getattr(column.dtype, "categories", column).dtype, pd.IntervalDtype | pd.PeriodDtype):
        column = column.astype("category").cat.rename_categories(str)
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array(column.astype("string"), from_pandas=True)


def _levels(column: Any) -> list[str]:
    """Spelled as its values are."""
    levels = column.astype("category").cat.categories.to_series().astype(column.dtype)
    return list(as_text(_arrow(levels)).to_pylist())


def _arrow_type(column: Any) -> Any:
    if column.dtype == object:
        first = column.dropna()[:1] if len(column) else column
        if len(first) and isinstance(first.iloc[0], list | tuple | np.ndarray):
            kind = _arrow(first).type
            return kind if is_list(kind) else pa.string()
        return _OBJECT_TYPES.get(pd.api.types.infer_dtype(column, skipna=True), pa.string())
    return _arrow(column.iloc[:0]).type


def _fault(label: str, name: str, column: Any) -> str:
    if column.dtype == object:
        for row, value in enumerate(column):
            if not (isinstance(value, Real | Decimal) or value is None or value is pd.NA):
                return f'{label}, row {row}, column "{name}": {value!r:.60} is not a real number.'
    return f'{label}, column "{name}": {column.dtype} values are not real numbers.'


def _hashed_text(column: Any) -> list[str] | None:
    """The same however pandas holds the text, and quicker than its own hash. None for other values."""
    if pd.api.types.infer_dtype(column, skipna=True) != "string":
        return None
    text = pa.table({"text": column})["text"].cast(pa.large_string())
    lengths = pc.binary_length(text).fill_null(-1).to_numpy()
    # A copy has only its own bytes, where a slice has its neighbours' too.
    characters = pa.concat_arrays(text.drop_null().chunks or [pa.array([], text.type)]).buffers()[2]
    return [hash_array(lengths), hash_array(np.frombuffer(characters or b"", np.uint8))]


def _hashed(column: Any) -> str:
    if is_list(_arrow_type(column)) and is_list((lists := _arrow(column)).type):
        return hash_array(pc.list_flatten(lists).to_numpy(zero_copy_only=False).astype(float))
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return hash_array(column.to_numpy())
    hashable = column.astype("string") if column.dtype == object else column
    try:
        return hash_array(pd.util.hash_pandas_object(hashable, index=False).to_numpy())
    except (TypeError, ValueError, pa.ArrowException):  # Lists and other nested values.
        return _hashed(column.astype(object))
