"""Rows of text as columns: numbers in the `numeric` fields, and text in the others."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tallgrass.data.text.cells import MISSING
from tallgrass.data.text.layout import TextLayout
from tallgrass.data.text.lines import Lines, buffers_of
from tallgrass.errors import InputError

# Arrow is quickest on runs that stay in the cache.
_BLOCK_BYTES = 1 << 19
_USUAL_MISSING = sorted({each for mark in MISSING for each in (mark, mark.upper(), mark.title())})


def split(lines: Lines, layout: TextLayout, fields: list[int], numeric: set[int]) -> dict[int, Any]:
    """Each field as an Arrow array. A row with other than the table's cells is refused."""
    (offsets, data), ragged = buffers_of(lines.rows), list[Any]()
    longest = int(np.diff(offsets).max(initial=0))
    try:
        table = _table(data, longest, lines.has_line_ends, layout, fields, numeric, ragged)
    except pa.ArrowInvalid:
        if not ragged:
            raise
        raise InputError(
            f"{layout.path}, line {lines.numbers[ragged[0].number - 1]}: "
            f"the row has {ragged[0].actual_columns} cells, "
            f"but the table has {layout.fields} columns. Correct or remove the line, and put quotation marks "
            f"around a value that holds {layout.delimiter!r}."
        ) from None
    if table.num_rows != len(lines.rows):
        raise pa.ArrowInvalid("its quotation marks can be read in two ways")
    return _cells(table, fields, numeric)


def split_plain(data: bytes, layout: TextLayout, fields: list[int], numeric: set[int]) -> dict[int, Any]:
    """The same, with a row for each line. Any fault is an `ArrowInvalid`."""
    return _cells(_table(data, data.find(b"\n"), False, layout, fields, numeric, []), fields, numeric)


def _table(
    data: Any,
    row_bytes: int,
    has_line_ends: bool,
    layout: TextLayout,
    fields: list[int],
    numeric: set[int],
    ragged: list[Any],
) -> Any:
    types = {str(field): pa.float64() if field in numeric else pa.large_string() for field in fields or [0]}
    if not len(data):
        return pa.schema(types).empty_table()
    return pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(data)),
        pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=min(len(data) + 1, max(_BLOCK_BYTES, 500 * row_bytes)),
            column_names=list(map(str, range(layout.fields))),
        ),
        pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter,
            newlines_in_values=has_line_ends,
            ignore_empty_lines=False,
            invalid_row_handler=lambda row: ragged.append(row) or "error",  # type: ignore[func-returns-value]
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=types,
            include_columns=list(types),
            null_values=_USUAL_MISSING if layout.options.na is None else ["", *layout.options.na],
            decimal_point=layout.decimal or ".",
        ),
    )


def _cells(table: Any, fields: list[int], numeric: set[int]) -> dict[int, Any]:
    return {
        field: column if field in numeric else column.combine_chunks()
        for field, column in zip(fields, table.columns, strict=False)
    }
