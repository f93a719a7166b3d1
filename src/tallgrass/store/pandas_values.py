"""Pandas objects, taken apart into plainer values and built again."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tallgrass.errors import StoreError


def parts_of(value: Any) -> tuple[Any, ...] | None:
    """Its kind and its parts, or None for an object that holds no data."""
    if isinstance(value, pd.DataFrame):
        return "frame", value.index, value.columns, [_values(column) for _, column in value.items()]
    if isinstance(value, pd.Series):
        return "series", value.index, value.name, _values(value)
    if isinstance(value, pd.RangeIndex):
        return "range", value.name, value.start, value.stop, value.step
    if isinstance(value, pd.MultiIndex):
        return "levels", list(value.names), list(value.levels), list(map(np.asarray, value.codes))
    if isinstance(value, pd.Index):
        frequency = value.freqstr if isinstance(value, pd.DatetimeIndex | pd.TimedeltaIndex) else None
        return "index", value.name, _values(value), frequency
    if isinstance(value, pd.Categorical):
        return "categories", value.codes, value.categories, bool(value.ordered)
    if isinstance(value, pd.arrays.SparseArray):
        return "sparse column", np.asarray(value), value.fill_value
    if isinstance(value, pd.arrays.ArrowExtensionArray) and isinstance(value.dtype, pd.ArrowDtype):
        return "arrow", _to_bytes(pa.table({"values": pa.array(value)}))
    if isinstance(value, pd.api.extensions.ExtensionArray):
        storage = getattr(value.dtype, "storage", None) if str(value.dtype) == "string" else None
        return "column", _to_bytes(pa.Table.from_pandas(pd.DataFrame({"values": value}))), storage
    if isinstance(value, pd.Timestamp | pd.Timedelta | pd.Period | pd.Interval):
        return "first", pd.array([value])
    return ("absent", value is pd.NA) if value is pd.NA or value is pd.NaT else None


def built(kind: str, parts: list[Any]) -> Any:
    whole: list[Any] = [kind, *parts]
    match whole:
        case "frame", index, names, columns:
            frame = pd.DataFrame(
                {at: pd.Series(column, dtype=column.dtype) for at, column in enumerate(columns)},
                index=pd.RangeIndex(len(index)),
            )
            return frame.set_axis(index).set_axis(names, axis=1)
        case "series", index, name, values:
            return pd.Series(values, index, values.dtype, name)
        case "range", name, start, stop, step:
            return pd.RangeIndex(start, stop, step, name=name)
        case "levels", names, levels, codes:
            return pd.MultiIndex(levels, codes, names=names)
        case "index", name, values, frequency:
            index = pd.Index(values, values.dtype, name=name, tupleize_cols=False)
            return type(index)(index, freq=frequency) if frequency else index
        case "categories", codes, categories, ordered:
            return pd.Categorical.from_codes(codes, categories, ordered)
        case "sparse column", values, fill:
            return pd.arrays.SparseArray(values, fill_value=fill)
        case "arrow", data:
            return pd.arrays.ArrowExtensionArray(pa.ipc.open_stream(data).read_all()["values"])
        case "column", data, storage:
            values = pa.ipc.open_stream(data).read_pandas()["values"].array
            return values.astype(pd.StringDtype(storage)) if storage else values
        case "first", values:
            return values[0]
        case "absent", is_na:
            return pd.NA if is_na else pd.NaT
    raise StoreError(f'This Tallgrass has no stored type "{kind}". Upgrade it to open this job.')


def _values(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _to_bytes(table: Any) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())
