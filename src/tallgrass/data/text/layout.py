"""The delimiter, the header and the first row of data, judged from the head of a file."""

import csv
import io
import itertools
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tallgrass.data.text.cells import MISSING, NUMBER
from tallgrass.data.text.records import MOST_RECORD_BYTES, decoded, open_bytes, records, too_long
from tallgrass.errors import InputError
from tallgrass.store.remote import AnyPath

# Of those that fit equally well the first is taken, since commas turn up inside fields most often.
_DELIMITERS = "\t;|,"
_HEAD_BYTES = 1 << 16
_HEAD_LINES = 200
_LEAST_HEAD_LINES = 20


@dataclass(frozen=True)
class Layout:
    """A row has `fields` cells, of which those at `places` are the columns `names`.

    The data starts at byte `offset`, on line `line`, and its first `head` bytes are whole records.
    `labels` says that the first cell of a row is its label.
    """

    path: AnyPath
    delimiter: str
    fields: int
    names: tuple[str, ...]
    places: tuple[int, ...]
    labels: bool
    offset: int
    line: int
    head: int


class _Row(NamedTuple):
    cells: list[str]
    lines_before: int
    lines_through: int


def find_layout(path: AnyPath) -> Layout:
    skipped, lines = _head(path)
    text = decoded(b"".join(lines), path, 1)
    tables = {delimiter: _rows(text, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(
        _DELIMITERS, key=lambda each: (_fit(tables[each]), each == "," and not _fit(tables[each]))
    )
    rows = tables[delimiter]
    if not rows:
        raise InputError(f"{path} is empty. It needs a header and rows of data.")
    fields = _usual_width(rows)
    index = next((at for at, row in enumerate(rows) if not _is_title(row.cells, fields, rows[-1].cells)), 0)
    top, below = rows[index], [row.cells for row in rows[index + 1 :] if len(row.cells) == fields]
    titles = [row for row in rows[:index] if not row.cells[0].startswith("#")]
    if _is_header(path, top, below, titles):
        header, start = [top.cells[0].removeprefix("# "), *top.cells[1:]], top.lines_through
    else:
        used = [any(cells[at] for cells in [top.cells, *below]) for at in range(fields)]
        last = max(at for at in range(fields) if used[at])
        header, start = [f"x{at}" if at <= last else "" for at in range(fields)], top.lines_before
    places = tuple(at for at, name in enumerate(header) if name)
    ends = records(b"".join(lines[start:]), delimiter).ends
    return Layout(
        path,
        delimiter,
        len(header),
        tuple(header[at] for at in places),
        places,
        not header[0],
        skipped + sum(map(len, lines[:start])),
        start + 1,
        int(ends[-1]) if len(ends) else 0,
    )


def _head(path: AnyPath) -> tuple[int, list[bytes]]:
    """The size of the byte-order mark, and the first lines."""
    with open_bytes(path) as file:
        data, size = b"", _HEAD_BYTES
        while True:
            more = file.read(size)
            data += more
            lines = data.removeprefix(BOM_UTF8).splitlines(keepends=True)
            if len(more) < size:
                break
            lines.pop()
            if len(lines) >= _LEAST_HEAD_LINES or len(data) > MOST_RECORD_BYTES:
                if len(lines) < 2:
                    raise too_long(path, len(lines) + 1)
                break
            size = len(data)
    return len(BOM_UTF8) * data.startswith(BOM_UTF8), lines[:_HEAD_LINES]


def _rows(text: str, delimiter: str) -> list[_Row]:
    """Those that are not blank."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    rows, before = [], 0
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append(_Row(stripped, before, reader.line_num))
            before = reader.line_num
    except csv.Error:
        pass  # A field too long for this reader: the rows before it have to do.
    return rows


def _usual_width(rows: Sequence[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _fit(rows: Sequence[_Row]) -> int:
    """How many rows agree on a number of columns, if there are several columns."""
    width = _usual_width(rows)
    return sum(len(row.cells) == width for row in rows) if width > 1 else 0


def _is_title(cells: list[str], fields: int, data: list[str]) -> bool:
    """A spreadsheet pads a title with empty cells."""
    return len(cells) != fields or (any(data[1:]) and not any(cells[1:]) and not _is_value(cells[0]))


def _is_header(path: AnyPath, top: _Row, below: list[list[str]], titles: list[_Row]) -> bool:
    cells = top.cells
    if not any(_is_number(cell) and cell[-1] not in "fFnNyY" for cell in cells):
        return True
    if any(
        not _is_value(cell) and any(_is_number(row[at]) for row in below) for at, cell in enumerate(cells)
    ) or (not cells[0] and cells[1:] == [str(at) for at in range(len(cells) - 1)]):
        return True
    if titles:
        raise InputError(
            f"{path}, line {titles[-1].lines_before + 1}: the row has {len(titles[-1].cells)} cells, and is "
            f"followed by data with {len(cells)} and no header. Give each column one name in the header, "
            "and write numbers with a decimal point."
        )
    if all(map(_is_value, cells)) and not _looks_like_labels(cells, below):
        return False
    raise InputError(
        f"{path}, line {top.lines_before + 1}: the row could be the header or data, since it has numbers for "
        "names. Start the file with a header whose names are not numbers."
    )


def _looks_like_labels(cells: list[str], below: list[list[str]]) -> bool:
    """Rising whole numbers, such as years or 0, 1, 2, where the rows below are not like that."""

    def rising(row: list[str]) -> bool:
        return all(map(str.isdecimal, row)) and all(int(a) < int(b) for a, b in itertools.pairwise(row))

    if not rising(cells) or not below:
        return False
    if len(cells) > 2 and cells == [str(at) for at in range(len(cells))]:
        return True
    fractions = all(any("." in cell for cell in row) for row in below)
    years = len(cells) > 1 and all(1800 < int(cell) < 2200 for cell in cells)
    return (fractions and (len(cells) > 1 or cells == ["0"])) or (years and not all(map(rising, below)))


def _is_number(cell: str) -> bool:
    return re.match(NUMBER, cell) is not None


def _is_value(cell: str) -> bool:
    return cell in MISSING or _is_number(cell)
