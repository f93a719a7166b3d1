"""The tables of Arrow, Polars, DuckDB and others, taken into memory through Arrow's stream."""

from typing import Any

import pandas as pd
import pyarrow as pa

from tallgrass.data.source import Source
from tallgrass.data.sources.frames import FrameSource
from tallgrass.errors import InputError


def open_stream(data: Any) -> Source:
    kind = type(data)
    if not hasattr(kind, "__arrow_c_stream__"):  # A lazy frame of Polars, or a dataset or scanner of Arrow.
        data = data.collect() if hasattr(kind, "collect") else data.to_table()
    try:
        chunks = data if isinstance(data, pa.Table) else pa.chunked_array(data)
    except pa.ArrowException as error:
        raise InputError(f"The {kind.__name__} can't be read through Arrow: {error}") from None
    is_column = not isinstance(chunks, pa.Table) and not pa.types.is_struct(chunks.type)
    if is_column:
        table = pa.table({getattr(data, "name", "") or "x0": chunks})
    else:
        table = (
            chunks
            if isinstance(chunks, pa.Table)
            else pa.table(chunks.flatten(), [each.name for each in chunks.type])
        )
    of_pandas = table.schema.pandas_metadata
    table = table.cast(
        pa.schema([field.with_type(_usual(field.type)) for field in table.schema], table.schema.metadata)
    )

    def dtype_of(each: Any) -> Any:
        """Categories keep an order that somebody has chosen."""
        return None if pa.types.is_dictionary(each) and (each.ordered or of_pandas) else pd.ArrowDtype(each)

    frame = table.to_pandas(types_mapper=dtype_of)
    labelled = bool(of_pandas and of_pandas["index_columns"])
    return FrameSource(frame.iloc[:, 0] if is_column else frame, "the Arrow table", labelled)


def _usual(kind: Any) -> Any:
    """Few of Arrow's functions take views, and pandas takes no unsigned codes."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _usual(kind.value_type), kind.ordered)
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)
