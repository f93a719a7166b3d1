"""From a run of text to columns: straight to numbers where that works, and else cell by cell."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tallgrass.data.source import EXACT_BELOW
from tallgrass.data.text.cells import Judged, Kind, judge
from tallgrass.data.text.layout import TextLayout
from tallgrass.data.text.lines import Lines, buffers_of, is_plain, plain_lines, sorted_lines
from tallgrass.data.text.records import read_at
from tallgrass.data.text.splitting import split, split_plain
from tallgrass.errors import InputError
from tallgrass.store.records import record

_HINTS = {
    r"[+-]?(\d+[.,])+\d+": " If it is one, name its decimal mark with decimal (--decimal).",
    r"[-+.\deE]+([\s;|]+[-+.\deE]+)+": " If it is several, name their delimiter (--delimiter).",
    r"[^\w\s]+|#.*[!?]|[A-Za-z]\.?[A-Za-z]?\.?": " If it marks a missing value, name it with na (--na).",
}


@record("data.Finding")
class Finding(NamedTuple):
    """What a part holds in a column and, unless that is numbers, the error for using it as numbers."""

    kind: Kind
    fault: str
    mark: str = ""
    line: int = 0


@record("data.Facts")
class Facts(NamedTuple):
    """`numeric` are the columns with numbers, whose `sums` these are. See `Lines` for the last two.

    The `ends` are the first and the last row that has numbers: its line, its text and those numbers.
    Lines count from the part's first, until it is `placed`.
    """

    lines: int
    rows: int
    findings: list[Finding]
    numeric: list[int]
    sums: NDArray[np.float64]
    ends: list[tuple[int, str, NDArray[np.float64]]]
    suspects: int
    doubtful: list[int]

    def placed(self, path: object, first: int) -> "Facts":
        return self._replace(
            findings=[
                each._replace(fault=f"{path}, line {first + each.line}, {each.fault}") if each.fault else each
                for each in self.findings
            ],
            ends=[(first + line, text, numbers) for line, text, numbers in self.ends],
            doubtful=[first + line for line in self.doubtful],
        )


@record("data.Parsed")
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
    unnamed = sorted(set(range(layout.labels, layout.fields)) - set(layout.places))
    fields, names = (
        sorted({*wanted.fields.values(), *unnamed}),
        dict(zip(layout.places, layout.names, strict=True)),
    )
    expected = {wanted.fields[at] for at in wanted.expected - wanted.as_text if at in wanted.fields}
    lines, cells = _lines_and_cells(data, layout, line, fields, expected)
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
            findings.append(Finding("text", f'column "{name}": it is read as text.'))
            continue
        judged = column if isinstance(column, Judged) else judge(column, layout.decimal, layout.options)
        fault, at_line = "", 0
        if judged.kind in ("text", "truth"):
            value = column[judged.row].as_py()
            hint = next((hint for form, hint in _HINTS.items() if re.fullmatch(form, value[:40].strip())), "")
            at_line = int(lines.numbers[judged.row]) - line
            fault = (
                f'column "{name}": ' + f"{json.dumps(value[:60], ensure_ascii=False)} is not a number.{hint}"
            )
        findings.append(Finding(judged.kind, fault, judged.mark, at_line))
        if judged.numbers is not None:
            numbers[at] = np.asarray(judged.numbers)
    matrix = np.array(list(numbers.values())).reshape(len(numbers), len(lines.numbers))
    with np.errstate(all="ignore"):
        sums = matrix.sum(axis=1)
        has_gaps = np.isnan(sums).any()
        filled = np.flatnonzero(~np.isnan(matrix).all(axis=0)) if has_gaps else range(len(matrix.T))
        sums = np.nansum(matrix, axis=1) if has_gaps else sums
    ends = [
        (int(lines.numbers[at]) - line, lines.rows[at].as_py()[:80], matrix[:, at].copy())
        for at in (*filled[:1], *filled[-1:])
    ]
    doubtful = [each - line for each in lines.doubtful[:3]]
    facts = Facts(
        lines.total, len(lines.numbers), findings, list(numbers), sums, ends, lines.suspects, doubtful
    )
    text = {str(at): buffers_of(cells[wanted.fields[at]]) for at in sorted(wanted.as_text)}
    return Parsed(
        facts,
        matrix,
        text,
        lines.numbers - line,
        {"empty": lines.empty - line, "comment": lines.comments - line},
    )


def parse_head(layout: TextLayout) -> Parsed:
    """The first rows, with every column as written too."""
    data, columns = (
        read_at(layout.path, layout.options.encoding, layout.offset, layout.head),
        dict(enumerate(layout.places)),
    )
    parsed = parse(data, layout, layout.line, Wanted(columns, frozenset(columns)))
    return parsed._replace(
        facts=parsed.facts.placed(layout.path, layout.line), lines=layout.line + parsed.lines
    )


def _lines_and_cells(
    data: bytes, layout: TextLayout, line: int, fields: list[int], expected: set[int]
) -> tuple[Lines, dict[int, Any]]:
    """Plain lines are not looked at one by one, unless some row has no number and so may be an empty line."""
    tried = bool(expected) and bool(data) and is_plain(data, layout)
    cells = _straight(partial(split_plain, data), data, layout, fields, expected) if tried else {}
    columns = [cells[field].numbers for field in expected if cells]
    if any(not np.isnan(each).any() for each in columns):
        return plain_lines(data, len(columns[0]), line), cells
    lines = sorted_lines(data, layout, line)
    if not tried or len(lines.empty):
        cells = _straight(partial(split, lines), buffers_of(lines.rows)[1], layout, fields, expected)
    return lines, cells or _as_text(lines, layout, fields)


def _straight(
    splitter: Callable[..., dict[int, Any]],
    text: Any,
    layout: TextLayout,
    fields: list[int],
    expected: set[int],
) -> dict[int, Any]:
    """The expected fields as judged numbers, and the others as text. Nothing, if any cell needs a look."""
    if not expected:
        return {}
    try:
        cells = splitter(layout, fields, expected)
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
    return {} if is_unsure and ord(".") in text else cells


def _as_text(lines: Lines, layout: TextLayout, fields: list[int]) -> dict[int, Any]:
    try:
        return split(lines, layout, fields, set())
    except pa.ArrowInvalid as error:
        raise InputError(
            f"{layout.path}, from line {lines.numbers[0]} on: {error}. Save it again as CSV."
        ) from error
