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

from tallgrass.data.arrow import trim_text
from tallgrass.data.options import TEXT_MARKS
from tallgrass.data.source import EXACT_BELOW
from tallgrass.data.text.cells import Digits, Judged, Kind, describe_digits, judge
from tallgrass.data.text.layout import TextLayout
from tallgrass.data.text.lines import Lines, is_plain, sort_lines
from tallgrass.data.text.records import read_at
from tallgrass.data.text.splitting import split, split_plain
from tallgrass.errors import InputError
from tallgrass.store.records import record

_HINTS = {
    r"[+-]?(\d+[.,])+\d+": " If it is one, name its decimal mark with decimal (--decimal).",
    r"[-+.\deE]+([\s;|]+[-+.\deE]+)+": " If it is several, name their delimiter (--delimiter).",
    r"[^\w\s]+|#.*[!?]|[A-Za-z]\.?[A-Za-z]?\.?": " If it marks a missing value, name it with na (--na).",
}
_LABEL_BYTES = 80
LINE = "line"


@record("data.Finding")
class Finding(NamedTuple):
    """What a part holds in a column and, unless that is numbers, the error for using it as numbers.

    `mark`, `is_sure` and `is_grouped` are as in `Judged`. Of text, `na_line` has an NA, and `are_pairs` says
    that all its values are two capitals.
    """

    kind: Kind
    fault: str = ""
    line: int = 0
    mark: str = ""
    is_sure: bool = False
    is_grouped: bool = False
    digits: Digits | None = None
    na_line: int | None = None
    are_pairs: bool = True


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

    def place(self, path: object, first: int) -> "Facts":
        findings = [
            each._replace(
                fault=each.fault and f"{path}, line {first + each.line}, {each.fault}",
                na_line=None if each.na_line is None else first + each.na_line,
            )
            for each in self.findings
        ]
        return self._replace(
            findings=findings,
            ends=[(first + line, text, numbers) for line, text, numbers in self.ends],
            doubtful=[first + line for line in self.doubtful],
        )


class Parsed(NamedTuple):
    """The batch has a column "3" for the numbers of column 3, and "3 text" for its text.

    Unless each line is a row, it also has the `LINE` of each, counted from the part's first.
    """

    facts: Facts
    batch: Any


class Wanted(NamedTuple):
    """`fields` has each column's place in a row. Those in `as_text` are kept as written too.

    Those in `expected` are likely to be numbers, and `marks` has the decimal marks that are settled.
    """

    fields: Mapping[int, int]
    as_text: frozenset[int] = frozenset()
    expected: frozenset[int] = frozenset()
    marks: Mapping[int, str] = {}


class _Rows(NamedTuple):
    """`numbers` has the line of each, and `text` gives how the first or the last begins."""

    total: int
    numbers: NDArray[np.intp]
    text: Callable[[int], str]
    suspects: int = 0
    doubtful: list[int] = []  # noqa: RUF012


def parse(data: bytes, layout: TextLayout, line: int, wanted: Wanted, left_out: int | None = None) -> Parsed:
    """`line` is the number of the first, and `left_out` that of a row of totals, counted from there."""
    unnamed = sorted(set(range(layout.labels, layout.fields)) - set(layout.places))
    fields = sorted({*wanted.fields.values(), *unnamed})
    straight = wanted.expected - wanted.as_text - wanted.marks.keys()
    expected = {wanted.fields[at] for at in straight if at in wanted.fields}
    data = data.replace(b"\r\r\n", b"\n") if b"\r" in data else data
    rows, cells = _split_rows(
        data, layout, line, fields, expected, None if left_out is None else line + left_out
    )
    for field in unnamed:
        for row in np.flatnonzero(pc.not_equal(pc.utf8_trim_whitespace(cells[field]), ""))[:1]:
            raise InputError(
                f"{layout.path}, line {rows.numbers[row]}: column {field + 1} has a value, but no name in "
                f"the header on line {layout.line - 1}. Name it or, "
                "if the header is further down, pass skip_rows (--skip-rows)."
            )
    lines, names = rows.numbers - line, dict(zip(layout.places, layout.names, strict=True))
    findings, numbers, text = [], {}, {}
    for at, field in wanted.fields.items():
        column, settled = cells[field], wanted.marks.get(at) or layout.options.decimal
        if at in layout.options.as_text:
            judged, finding = Judged("text"), Finding("text", f'column "{names[field]}": it is read as text.')
        else:
            judged = (
                column if isinstance(column, Judged) else judge(column, settled or ".,", layout.options.na)
            )
            finding = _describe(judged, column, lines, names.get(field, ""))
        if judged.numbers is not None:
            numbers[at] = judged.numbers.to_numpy(zero_copy_only=False)
        if at in wanted.as_text:
            # What is missing among numbers is so in their text too.
            is_number = judged.kind in ("number", "long")
            text[at] = trim_text(pc.if_else(judged.numbers.is_valid(), column, None) if is_number else column)
            finding = _describe_text(finding, judged, text[at], lines)
        findings.append(finding)
    sums, ends = _sum_up(list(numbers.values()), len(lines))
    facts = Facts(
        rows.total,
        len(lines),
        findings,
        list(numbers),
        sums,
        [(int(lines[at]), rows.text(at), values) for at, values in ends],
        rows.suspects,
        [each - line for each in rows.doubtful[:1]],
    )
    columns = {str(at): each for at, each in numbers.items()} | {
        f"{at} text": each for at, each in text.items()
    }
    return Parsed(facts, pa.record_batch(columns | ({LINE: lines} if len(lines) < rows.total else {})))


def parse_head(layout: TextLayout) -> Parsed:
    """The first rows, with every column as written too."""
    data = read_at(layout.path, layout.options.encoding, layout.offset, layout.head)
    columns = dict(enumerate(layout.places))
    facts, batch = parse(data, layout, layout.line, Wanted(columns, frozenset(columns)))
    return Parsed(facts.place(layout.path, layout.line), batch)


def find_line(batch: Any, row: int) -> int:
    """Counted from the part's first."""
    return int(batch[LINE][row].as_py()) if LINE in batch.schema.names else row


def _describe(judged: Judged, cells: Any, lines: NDArray[np.intp], name: str) -> Finding:
    if judged.kind not in ("text", "truth"):
        return Finding(judged.kind, mark=judged.mark, is_sure=judged.is_sure, is_grouped=judged.is_grouped)
    value = cells[judged.row].as_py()
    hint = next((hint for form, hint in _HINTS.items() if re.fullmatch(form, value[:40].strip())), "")
    fault = f'column "{name}": {json.dumps(value[:60], ensure_ascii=False)} is not a number.{hint}'
    return Finding(judged.kind, fault, int(lines[judged.row]))


def _describe_text(finding: Finding, judged: Judged, text: Any, lines: NDArray[np.intp]) -> Finding:
    if judged.kind in ("number", "long"):
        return finding._replace(digits=describe_digits(text, judged))
    values, na_row = (
        text.filter(pc.invert(pc.is_in(text, pa.array(TEXT_MARKS)))),
        pc.index(text, "NA").as_py(),
    )
    are_short = not pc.not_equal(pc.binary_length(values), 2).true_count
    return finding._replace(
        na_line=int(lines[na_row]) if na_row >= 0 else None,
        are_pairs=are_short and not pc.match_substring_regex(values, "[^A-Z]").true_count,
    )


@np.errstate(all="ignore")
def _sum_up(columns: list[Any], rows: int) -> tuple[Any, list[tuple[int, Any]]]:
    """The sum of each, and the first and the last row that has a number, with its values."""
    sums, filled = np.array([each.sum() for each in columns]), range(rows if columns else 0)
    if np.isnan(sums).any():
        sums = np.array(list(map(np.nansum, columns)))
        filled = np.flatnonzero(~np.logical_and.reduce(list(map(np.isnan, columns))))  # type: ignore[assignment]
    return sums, [(at, np.array([each[at] for each in columns])) for at in (*filled[:1], *filled[-1:])]


def _split_rows(
    data: bytes, layout: TextLayout, line: int, fields: list[int], expected: set[int], left_out: int | None
) -> tuple[_Rows, dict[int, Any]]:
    """Plain lines are not looked at one by one, unless some row has no number and so may be an empty line."""
    # Where the head has shown no decimal mark, each one is a cell to look at.
    if layout.usual_decimal is None and (b"." in data or b"," in data):
        expected = set()
    has_gaps = b"\n\n" in data[:256] or b"\n\r" in data[:256]
    tried = bool(expected and data) and left_out is None and not has_gaps and is_plain(data, layout)
    cells = _convert_straight(partial(split_plain, data), layout, fields, expected) if tried else {}
    for column in (cells[field].numbers for field in expected if cells):
        if not column.null_count and not pc.is_nan(column).true_count:
            return _Rows(len(column), line + np.arange(len(column)), partial(_find_end, data)), cells
    lines = sort_lines(data, layout, line, left_out)
    if not tried or len(lines.numbers) < lines.total:
        cells = _convert_straight(partial(split, lines), layout, fields, expected)

    def text(row: int) -> str:
        return str(lines.rows[row].as_py()[:_LABEL_BYTES])

    rows = _Rows(lines.total, lines.numbers, text, lines.suspects, lines.doubtful)
    return rows, cells or _split_as_text(lines, layout, fields)


def _find_end(data: bytes, row: int) -> str:
    """The start of the first line, or else of the last."""
    start = data.rfind(b"\n", 0, -1) + 1 if row else 0
    return data[start : start + _LABEL_BYTES].splitlines()[0].decode()


def _convert_straight(
    splitter: Callable[..., dict[int, Any]], layout: TextLayout, fields: list[int], expected: set[int]
) -> dict[int, Any]:
    """The expected fields as judged numbers, and the others as text. Nothing, if any cell needs a look."""
    if not expected:
        return {}
    try:
        cells = splitter(layout, fields, expected)
    except pa.ArrowInvalid:
        return {}
    for field in expected:
        values = cells[field].to_numpy(zero_copy_only=False)
        largest = max(np.fmax.reduce(values, initial=-np.inf), -np.fmin.reduce(values, initial=np.inf))
        if largest >= EXACT_BELOW:
            return {}
        cells[field] = Judged(
            "number" if largest >= 0 else "empty", cells[field], 0, layout.usual_decimal or ""
        )
    return cells


def _split_as_text(lines: Lines, layout: TextLayout, fields: list[int]) -> dict[int, Any]:
    try:
        return split(lines, layout, fields, set())
    except pa.ArrowInvalid as error:
        raise InputError(
            f"{layout.path}, from line {lines.numbers[0]} on: {error}. Save it again as CSV."
        ) from error
