"""Rows of text as columns: numbers in the `numeric` fields, and text in the others."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tallgrass.data.text.cells import MISSING
from tallgrass.data.text.layout import TextLayout
from tallgrass.data.text.lines import Lines
from tallgrass.errors import InputError

# Arrow is quickest on runs that stay in the cache.
_BLOCK_BYTES = 1 << 19
_USUAL_MISSING = sorted({each for mark in MISSING for each in (mark, mark.upper(), mark.title())})


def split(lines: Lines, layout: TextLayout, fields: list[int], numeric: set[int]) -> dict[int, Any]:
    """Each field as an Arrow array. A row with other than the table's cells is refused."""
    rows, ragged = lines.rows, list[Any]()
    offsets = np.frombuffer(rows.buffers()[1], np.int64, len(rows) + 1, 8 * rows.offset)
    data = memoryview(rows.buffers()[2] or b"")[offsets[0] : offsets[-1]]
    try:
        table = _read(data, int(np.diff(offsets).max(initial=0)), lines, layout, fields, numeric, ragged)
    except pa.ArrowInvalid:
        if not ragged:
            raise
        row = max(0, pc.index(pc.utf8_rtrim(rows, "\r\n"), ragged[0].text).as_py())
        raise InputError(
            f"{layout.path}, line {lines.numbers[row]}: the row has {ragged[0].actual_columns} cells, but "
            f"the table has {layout.fields} columns. Correct or remove the line, and put quotation marks "
            f"around a value that holds {layout.delimiter!r}."
        ) from None
    if table.num_rows != len(rows):
        raise pa.ArrowInvalid("its quotation marks can be read in two ways")
    return _to_cells(table, fields)


def split_plain(data: bytes, layout: TextLayout, fields: list[int], numeric: set[int]) -> dict[int, Any]:
    """The same, with a row for each line. Any fault is an `ArrowInvalid`."""
    return _to_cells(_read(data, data.find(b"\n"), None, layout, fields, numeric, []), fields)


def _read(
    data: Any,
    row_bytes: int,
    lines: Lines | None,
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
            newlines_in_values=lines is not None and bool(len(lines.continued)),
            ignore_empty_lines=lines is not None,
            invalid_row_handler=lambda row: ragged.append(row) or "error",  # type: ignore[func-returns-value]
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=types,
            include_columns=list(types),
            null_values=_USUAL_MISSING if layout.options.na is None else ["", *layout.options.na],
            decimal_point=layout.usual_decimal or ".",
        ),
    )


def _to_cells(table: Any, fields: list[int]) -> dict[int, Any]:
    return {field: column.combine_chunks() for field, column in zip(fields, table.columns, strict=False)}
