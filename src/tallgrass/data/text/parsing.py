"""From a run of text to columns: straight to numbers where that works, and else cell by cell."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from tallgrass.data.source import EXACT_BELOW
from tallgrass.data.text.cells import MISSING, Judged, Kind, judge
from tallgrass.data.text.layout import TextLayout
from tallgrass.data.text.lines import Lines, sorted_lines
from tallgrass.data.text.records import read_at
from tallgrass.errors import InputError
from tallgrass.store.records import record

# Arrow is quickest on runs that stay in the cache.
_BLOCK_BYTES = 1 << 17
_USUAL_MISSING = sorted({each for mark in MISSING for each in (mark, mark.upper(), mark.title())})
_HINTS = {
    r"[+-]?(\d+[.,])+\d+": " If it is one, name its decimal mark with decimal (--decimal).",
    r"[-+.\deE]+([\s;|]+[-+.\deE]+)+": " If it is several, name their delimiter (--delimiter).",
    r"[^\w\s]+|#.*[!?]|[A-Za-z]\.?[A-Za-z]?\.?": " If it marks a missing value, name it with na (--na).",
}


@record
class Finding(NamedTuple):
    """What a part holds in a column and, unless that is numbers, the error for using it as numbers."""

    kind: Kind
    fault: str
    mark: str = ""


@record
class Facts(NamedTuple):
    """`numeric` are the columns with numbers, whose `sums` these are. See `Lines` for the last two.

    The `ends` are the first and the last row that has numbers: its line, its text and those numbers.
    """

    rows: int
    findings: list[Finding]
    numeric: list[int]
    sums: NDArray[np.float64]
    ends: list[tuple[int, str, NDArray[np.float64]]]
    suspects: int
    doubtful: list[int]


@record
class Parsed(NamedTuple):
    """`numbers` has a row for each numeric column, and `text` has offsets and UTF-8 by column."""

    facts: Facts
    numbers: NDArray[np.float64]
    text: dict[str, tuple[NDArray[np.int64], NDArray[np.uint8]]]
    lines: NDArray[np.intp]
    skipped: dict[str, NDArray[np.intp]]

    def column(self, at: int) -> Any:
        """As it was written, as an Arrow array."""
        offsets, data = self.text[str(at)]
        return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


class Wanted(NamedTuple):
    """`fields` has each column's place in a row. Those in `as_text` are kept as written too.

    Those in `expected` are likely to be numbers.
    """

    fields: Mapping[int, int]
    as_text: frozenset[int] = frozenset()
    expected: frozenset[int] = frozenset()


def parse(data: bytes, layout: TextLayout, line: int, wanted: Wanted) -> Parsed:
    lines = sorted_lines(data, layout, line)
    unnamed = sorted(set(range(layout.labels, layout.fields)) - set(layout.places))
    fields, names = (
        sorted({*wanted.fields.values(), *unnamed}),
        dict(zip(layout.places, layout.names, strict=True)),
    )
    expected = {wanted.fields[at] for at in wanted.expected - wanted.as_text if at in wanted.fields}
    cells = _straight(lines, layout, fields, expected) or _as_text(lines, layout, fields)
    for field in unnamed:
        for row in np.flatnonzero(pc.not_equal(pc.utf8_trim_whitespace(cells[field]), ""))[:1]:
            raise InputError(
                f"{layout.path}, line {lines.numbers[row]}: column {field + 1} has a value, but no name in "
                f"the header on line {layout.line - 1}. Name it, or remove what stands above the header."
            )
    findings, numbers = [], {}
    for at, field in wanted.fields.items():
        column, name = cells[field], names.get(field, "")
        if at in layout.options.as_text:
            findings.append(Finding("text", f"{name} is read as text."))
            continue
        judged = column if isinstance(column, Judged) else judge(column, layout.decimal, layout.options)
        fault = ""
        if judged.kind in ("text", "truth"):
            value = column[judged.row].as_py()
            hint = next((hint for form, hint in _HINTS.items() if re.fullmatch(form, value[:40].strip())), "")
            where = f'{layout.path}, line {lines.numbers[judged.row]}, column "{name}"'
            fault = f"{where}: {json.dumps(value[:60], ensure_ascii=False)} is not a number.{hint}"
        findings.append(Finding(judged.kind, fault, judged.mark))
        if judged.numbers is not None:
            numbers[at] = np.asarray(judged.numbers)
    matrix = np.array(list(numbers.values())).reshape(len(numbers), len(lines.numbers))
    with np.errstate(all="ignore"):
        sums = matrix.sum(axis=1)
        filled = (
            np.flatnonzero(~np.isnan(matrix).all(axis=0)) if np.isnan(sums).any() else range(len(matrix.T))
        )
        sums = np.nansum(matrix, axis=1) if np.isnan(sums).any() else sums
    ends = [
        (int(lines.numbers[at]), lines.rows[at].as_py()[:80], matrix[:, at].copy())
        for at in (*filled[:1], *filled[-1:])
    ]
    facts = Facts(len(lines.numbers), findings, list(numbers), sums, ends, lines.suspects, lines.doubtful[:3])
    text = {str(at): _buffers(cells[wanted.fields[at]]) for at in sorted(wanted.as_text)}
    return Parsed(facts, matrix, text, lines.numbers, {"empty": lines.empty, "comment": lines.comments})


def parse_head(layout: TextLayout) -> Parsed:
    """The first rows, with every column as written too."""
    data, columns = (
        read_at(layout.path, layout.options.encoding, layout.offset, layout.head),
        dict(enumerate(layout.places)),
    )
    return parse(data, layout, layout.line, Wanted(columns, frozenset(columns)))


def _straight(lines: Lines, layout: TextLayout, fields: list[int], expected: set[int]) -> dict[int, Any]:
    """The expected fields as judged numbers, and the others as text. Nothing, if any cell needs a look."""
    try:
        cells = _split(lines, layout, fields, expected) if expected else {}
    except pa.ArrowInvalid:
        return {}
    for field in expected:
        values = cells[field].to_numpy()
        largest = max(np.fmax.reduce(values, initial=-np.inf), -np.fmin.reduce(values, initial=np.inf))
        if largest >= EXACT_BELOW:
            return {}
        has_points = layout.decimal is None and bool((np.floor(values) < values).any())
        cells[field] = Judged("number" if largest >= 0 else "empty", values, 0, "." * has_points)
    # A whole number with a point, such as 4.000, may have to be held against decimal commas elsewhere.
    is_unsure = (
        layout.decimal is None and layout.delimiter != "," and not any(cells[at].mark for at in expected)
    )
    return {} if is_unsure and (_buffers(lines.rows)[1] == ord(".")).any() else cells


def _as_text(lines: Lines, layout: TextLayout, fields: list[int]) -> dict[int, Any]:
    try:
        return _split(lines, layout, fields, set())
    except pa.ArrowInvalid as error:
        raise InputError(
            f"{layout.path}, from line {lines.numbers[0]} on: {error}. Save it again as CSV."
        ) from error


def _split(lines: Lines, layout: TextLayout, fields: list[int], numeric: set[int]) -> dict[int, Any]:
    """Each field as an Arrow array. A row with other than the table's cells is refused."""
    (offsets, data), ragged = _buffers(lines.rows), []
    types = {str(field): pa.float64() if field in numeric else pa.large_string() for field in fields or [0]}
    table = pa.schema(types).empty_table()
    try:
        table = (
            table
            if not len(data)
            else pyarrow.csv.read_csv(
                pa.BufferReader(pa.py_buffer(data)),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=min(len(data) + 1, max(_BLOCK_BYTES, 500 * int(np.diff(offsets).max()))),
                    column_names=list(map(str, range(layout.fields))),
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.delimiter,
                    newlines_in_values=lines.has_line_ends,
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
        )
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
    return {
        field: column if field in numeric else column.combine_chunks()
        for field, column in zip(fields, table.columns, strict=False)
    }


def _buffers(text: Any) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """The offsets and the bytes of an Arrow array of large strings."""
    _, offsets, data = text.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
    return offsets - offsets[0], np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
