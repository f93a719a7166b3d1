"""Data frames of pandas, Dask, Arrow and others. Rows count by position, and the index labels them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dask.task_spec import GraphNode, Task

from tallgrass.data.arrow import describe_column, is_list, is_number, to_text
from tallgrass.data.source import UNNAMED, Column, Columns, Origin, RowLabels, Source
from tallgrass.data.sources.columns import ColumnReader, ColumnSource, Span
from tallgrass.data.sources.lazy import ForeignGraph, LazySource
from tallgrass.errors import InputError
from tallgrass.hashes import hash_array
from tallgrass.store.listing import Listing, blamed_on
from tallgrass.store.records import Json

_BATCH_BYTES = 1 << 23
_OBJECT_TYPES = {
    "integer": pa.int64(),
    "decimal": pa.decimal128(38),
    "boolean": pa.bool_(),
    "floating": pa.float64(),
    "mixed-integer-float": pa.float64(),
}


class FrameSource(ColumnSource):
    origin = Origin(is_held=True)

    def __init__(self, frame: Any, label: str, labelled: bool = True) -> None:
        self.frame = frame
        _declare(self, label, frame, [len(frame)])
        if labelled:
            index = frame.index
            are_positions = isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1)
            self.labels = RowLabels(_name_levels(index), partial(getattr, frame, "index"), {}, are_positions)

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        rows, picks = _as_frame(self.frame.iloc[start:stop]), self.pick(columns)
        held = _Frame(self.label, start, rows.take([pick.column for pick in picks], axis=1))
        picks = [pick._replace(column=at) for at, pick in enumerate(picks)]
        return Task(None, ColumnReader, picks, Span(held, 0, stop - start))

    def chunks(self, block_rows: int) -> Sequence[int]:
        return range(0, self.rows, block_rows)

    def files(self, start: int, stop: int) -> Sequence[Listing]:
        return ()

    def fingerprint(self) -> Json:
        columns = (column for _, column in _as_frame(self.frame).items())
        return [self.schema.names, *(_hash_text(column) or _hash(column) for column in columns)]


class DaskFrameSource(LazySource, ColumnSource):
    """Its partitions are counted on opening, which computes them once."""

    def __init__(self, frame: Any) -> None:
        optimized = frame.optimize()
        super().__init__(frame, ForeignGraph(optimized.__dask_graph__(), optimized.__dask_keys__()))
        with blamed_on(self.origin.listings):
            sizes = optimized.map_partitions(len).compute()
        _declare(self, "the Dask data frame", frame._meta, list(map(int, sizes)))
        self.labels = RowLabels(_name_levels(frame._meta.index), partial(_compute_index, frame))

    def segment(self, index: int, whole: bool) -> object:
        return Task(None, _Frame, self.label, self.edges[index], self._foreign.chunk(index, whole))


def open_label(owner: Source, name: str) -> Source:
    """A label or an annotation of a source's rows, as a column. It is read whole, and known by its values."""
    labels, names = owner.labels, [each or UNNAMED for each in owner.labels.names]
    if name in labels.annotations:
        values = labels.annotations[name]()
    elif name in names:
        values = labels.read().get_level_values(names.index(name)).to_series()
    else:
        raise InputError(f'The rows of {owner.label} have no label "{name}".')
    source, origin = (
        FrameSource(values.reset_index(drop=True).to_frame(name), owner.label, False),
        owner.origin,
    )
    options = origin.options._replace(label=name)
    reopen = origin.reopen if origin.locator else None
    source.origin = Origin(origin.locator, origin.listings, options, reopen, is_held=True)
    return source


def open_stream(data: Any) -> Source:
    """The tables of Arrow, Polars, DuckDB and others, taken into memory through Arrow's stream."""
    kind = type(data)
    if not hasattr(kind, "__arrow_c_stream__"):  # A lazy frame of Polars, or a dataset or scanner of Arrow.
        data = data.collect() if hasattr(kind, "collect") else data.to_table()
    try:
        table = data if isinstance(data, pa.Table) else pa.chunked_array(data)
    except pa.ArrowException as error:
        raise InputError(f"The {kind.__name__} can't be read through Arrow: {error}") from None
    if is_column := not isinstance(table, pa.Table) and not pa.types.is_struct(table.type):
        table = pa.table({getattr(data, "name", "") or "x0": table})
    elif not isinstance(table, pa.Table):
        table = pa.table(table.flatten(), [each.name for each in table.type])
    of_pandas = table.schema.pandas_metadata
    fields = [field.with_type(_usual_type(field.type)) for field in table.schema]

    def dtype_of(each: Any) -> Any:
        """Categories keep an order that somebody has chosen, and pandas' own types come back."""
        is_ordered = pa.types.is_dictionary(each) and (each.ordered or of_pandas)
        return None if is_ordered or isinstance(each, pa.ExtensionType) else pd.ArrowDtype(each)

    frame = table.cast(pa.schema(fields, table.schema.metadata)).to_pandas(types_mapper=dtype_of)
    labelled = bool(of_pandas and of_pandas["index_columns"])
    return FrameSource(frame.iloc[:, 0] if is_column else frame, "the Arrow table", labelled)


def _usual_type(kind: Any) -> Any:
    """Few of Arrow's functions take views, and pandas takes no unsigned codes."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _usual_type(kind.value_type), kind.ordered)
    views = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
    return views.get(str(kind), kind)


def _declare(source: ColumnSource, label: str, example: Any, sizes: Sequence[int]) -> None:
    frame, columns, lengths = _as_frame(example), list[Column](), dict[int, int]()
    for at, (name, values) in enumerate(frame.items()):
        kind = _arrow_type(values)
        if is_list(kind) and values.count() and (length := len(values.dropna().iloc[0])):
            lengths[at], kind = length, kind.value_type
        column = describe_column(kind, None if is_number(kind) else _find_fault(label, str(name), values))
        if isinstance(values.dtype, pd.CategoricalDtype | pd.IntervalDtype):
            column = column._replace(levels=_spell_levels(values).copy)
        columns.append(column)
    source.label = label
    source.declare(list(map(str, frame.columns)), columns, sizes, lengths)
    source.schema = replace(source.schema, vector=example.ndim == 1)


def _name_levels(index: Any) -> tuple[str, ...]:
    return tuple("" if name is None else str(name) for name in index.names)


def _compute_index(frame: Any) -> Any:
    return frame.index.compute()


@dataclass(frozen=True)
class _Frame:
    label: str
    first: int
    rows: Any

    def batches(self, start: int, stop: int, columns: Sequence[int]) -> Iterator[list[Any]]:
        frame = _as_frame(self.rows)
        series = [frame.iloc[:, at] for at in columns]
        size = max(1024, _BATCH_BYTES // (8 * len(columns)))
        for low in range(start, stop, size):
            yield [to_arrow(column.iloc[low : min(low + size, stop)]) for column in series]

    def locate(self, row: int) -> str:
        return f"{self.label}, row {self.first + row}"


def _as_frame(data: Any) -> Any:
    return data.to_frame("x0" if data.name is None else data.name) if data.ndim == 1 else data


def to_arrow(column: Any) -> Any:
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    # Arrow would give the parts of an interval, and the number of a period.
    if isinstance(getattr(column.dtype, "categories", column).dtype, pd.IntervalDtype | pd.PeriodDtype):
        column = column.astype("category").cat.rename_categories(str)
    try:
        array = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        array = pa.array(column.astype("string"), from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _spell_levels(column: Any) -> list[str]:
    """Spelled as its values are."""
    levels = column.astype("category").cat.categories.to_series().astype(column.dtype)
    return list(to_text(to_arrow(levels)).to_pylist())


def _arrow_type(column: Any) -> Any:
    if column.dtype == object:
        first = column.dropna()[:1] if len(column) else column
        if len(first) and isinstance(first.iloc[0], list | tuple | np.ndarray):
            kind = to_arrow(first).type
            return kind if is_list(kind) else pa.string()
        return _OBJECT_TYPES.get(pd.api.types.infer_dtype(column, skipna=True), pa.string())
    return to_arrow(column.iloc[:0]).type


def _find_fault(label: str, name: str, column: Any) -> str:
    if column.dtype == object or isinstance(column.dtype, pd.StringDtype):
        for row, value in enumerate(column):
            if not (isinstance(value, Real | Decimal) or value is None or value is pd.NA):
                return f'{label}, row {row}, column "{name}": {value!r:.60} is not a real number.'
    return f'{label}, column "{name}": {column.dtype} values are not real numbers.'


def _hash_text(column: Any) -> list[str] | None:
    """The same however pandas holds the text, and quicker than its own hash. None for other values."""
    if pd.api.types.infer_dtype(column, skipna=True) != "string":
        return None
    text = pa.table({"text": column})["text"].cast(pa.large_string())
    lengths = pc.binary_length(text).fill_null(-1).to_numpy()
    # A copy has only its own bytes, where a slice has its neighbours' too.
    characters = pa.concat_arrays(text.drop_null().chunks or [pa.array([], text.type)]).buffers()[2]
    return [hash_array(lengths), hash_array(np.frombuffer(characters or b"", np.uint8))]


def _hash(column: Any) -> str:
    if is_list(_arrow_type(column)) and is_list((lists := to_arrow(column)).type):
        return hash_array(pc.list_flatten(lists).to_numpy(zero_copy_only=False).astype(float))
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return hash_array(column.to_numpy())
    hashable = column.astype("string") if column.dtype == object else column
    try:
        return hash_array(pd.util.hash_pandas_object(hashable, index=False).to_numpy())
    except (TypeError, ValueError, pa.ArrowException):  # Lists and other nested values.
        return _hash(column.astype(object))
