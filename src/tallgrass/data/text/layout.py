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

from tallgrass.data.options import Options
from tallgrass.data.text.cells import DECIMAL_COMMA, DECIMAL_POINT, MISSING, NUMBER
from tallgrass.data.text.records import (
    MOST_RECORD_BYTES,
    decoded,
    open_bytes,
    records,
    single_spaced,
    too_long,
)
from tallgrass.errors import InputError
from tallgrass.store.remote import AnyPath

# Of those that fit equally well the first is taken, since commas turn up inside fields most often.
_DELIMITERS = "\t;|, "
COMMENT_MARKS = ("#", "%")
MOST_COLUMNS = 50_000
_HEAD_BYTES = 1 << 16
_HEAD_LINES = 200
_LEAST_HEAD_LINES = 20


@dataclass(frozen=True)
class TextLayout:
    """A row has `fields` cells, of which those at `places` are the columns `names`.

    The data starts at byte `offset`, on line `line`, and its first `head` bytes are whole records.
    `labels` says that the first cell of a row is its label, and `numbered` that it is a number.
    `decimal` is None where the head shows neither mark. `sample` has the first cells of the first rows.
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
    options: Options
    decimal: str | None
    numbered: bool
    sample: list[list[str]]


class _Row(NamedTuple):
    cells: list[str]
    lines_before: int
    lines_through: int


def find_layout(path: AnyPath, options: Options) -> TextLayout:
    skipped, lines = _head(path, options)
    first_line = 1 + (options.skip_rows or 0)
    text = decoded(b"".join(lines), path, first_line)
    delimiter = options.delimiter or _delimiter(text, options.decimal)
    everything = _rows(text, delimiter)
    rows = _without_comments(everything, delimiter)
    if not rows:
        raise InputError(f"{path} is empty. It needs a header and rows of data.")
    fields, index = len(rows[0].cells), 0
    if options.skip_rows is None:
        fields = _usual_width(rows)
        index = next(
            (at for at, row in enumerate(rows) if not _is_title(row.cells, fields, rows[-1].cells)), 0
        )
    if fields > MOST_COLUMNS:
        raise InputError(
            f"{path} has {fields:,} columns; the limit for text is {MOST_COLUMNS:,}. Save it as .npy or Zarr."
        )
    top, below = rows[index], [row.cells for row in rows[index + 1 :] if len(row.cells) == fields]
    where = f"{path}, line {first_line + top.lines_before}"
    if options.header is False and index and all(map(is_number, rows[index - 1].cells)):
        raise InputError(
            f"{where}: the row has {fields} cells, but the one before has not. Correct that line."
        )
    # R names all columns but that of the row labels.
    above = rows[index - 1].cells if index and options.header is None else []
    if len(above) == fields - 1 and _has_row_labels(above, [top.cells, *below]):
        header, start, below = ["", *above], top.lines_before, [top.cells, *below]
    elif options.header is None and (names := _commented_header(everything, top)):
        header, start, below = names, top.lines_before, [top.cells, *below]
    elif options.header or (options.header is None and _is_header(where, top, below, rows[:index])):
        header, start = top.cells, top.lines_through
    else:
        below, start = [top.cells, *below], top.lines_before
        last = max(at for at in range(fields) if any(cells[at] for cells in below))
        header = [f"x{at}" if at <= last else "" for at in range(fields)]
    places = tuple(at for at, name in enumerate(header) if name)
    ends = records(b"".join(lines[start:]), delimiter).ends
    return TextLayout(
        path,
        delimiter,
        len(header),
        tuple(header[at] for at in places),
        places,
        not header[0],
        skipped + sum(map(len, lines[:start])),
        first_line + start,
        int(ends[-1]) if len(ends) else 0,
        options,
        options.decimal or _decimal(below),
        any(is_number(cells[0]) for cells in below),
        [cells[:3] for cells in below],
    )


def _head(path: AnyPath, options: Options) -> tuple[int, list[bytes]]:
    """The size of the byte-order mark and of the lines to skip, and the first lines after those."""
    with open_bytes(path, options.encoding) as file:
        data, size, skip = b"", _HEAD_BYTES, options.skip_rows or 0
        while True:
            more = file.read(size)
            data += more
            lines = data.removeprefix(BOM_UTF8).splitlines(keepends=True)
            ended = len(more) < size
            lines = lines if ended else lines[:-1]
            filled = (at for at in range(skip, len(lines)) if lines[at].strip()[:1] not in b"#%")
            wanted = list(itertools.islice(filled, _HEAD_LINES))
            if ended or len(wanted) >= _LEAST_HEAD_LINES:
                break
            if len(data) > MOST_RECORD_BYTES:
                if len(wanted) < 2:
                    raise too_long(path, len(lines) + 1)
                break
            size = len(data)
    skipped = len(BOM_UTF8) * data.startswith(BOM_UTF8) + sum(map(len, lines[:skip]))
    return skipped, lines[skip : wanted[-1] + 1 if len(wanted) == _HEAD_LINES else None]


def _delimiter(text: str, decimal: str | None) -> str:
    def merit(delimiter: str) -> tuple[float, bool]:
        rows = _without_comments(_rows(text, delimiter), delimiter)
        fit = float(_fit(rows))
        if delimiter == " " and fit and _has_spaced_numbers(text):
            fit += 0.5
        elif delimiter == " ":  # Titles and values have spaces too.
            fit = fit / 2 if fit >= 0.6 * len(rows) else 0
        if delimiter == decimal:
            fit /= 4
        return fit, delimiter == ("," if decimal != "," else ";") and not fit

    best = max(_DELIMITERS, key=merit)
    # Without quotation marks, a comma can't be both.
    return ";" if best == decimal and '"' not in text else best


def _has_spaced_numbers(text: str) -> bool:
    """Whether the last line is numbers alone, some of which only spaces keep apart."""
    line = text.rstrip().rpartition("\n")[2]
    return all(re.match(NUMBER, cell) for cell in line.split()) and bool(re.search(r"\S +\S", line))


def _decimal(rows: list[list[str]]) -> str | None:
    cells = [cell for row in rows for cell in row[:1000]]
    commas, points = (any(map(re.compile(each).match, cells)) for each in (DECIMAL_COMMA, DECIMAL_POINT))
    return None if commas == points else "," if commas else "."


def _without_comments(rows: list[_Row], delimiter: str) -> list[_Row]:
    """A header may begin with the mark too, as in "#,name" or "% share,price"."""
    plain = [row for row in rows if not row.cells[0].startswith(COMMENT_MARKS)]
    if not plain or delimiter == " ":
        return plain
    width, first = _usual_width(plain), rows.index(plain[0])
    has_numbers = width > 1 and any(map(is_number, plain[0].cells))
    for row in rows[:first][-1:] if has_numbers else ():
        if (
            len(row.cells) == width
            and all(row.cells)
            and not row.cells[0].startswith("# ")
            and not any(map(is_number, row.cells))
        ):
            return [row, *plain]
    return plain


def _commented_header(rows: list[_Row], top: _Row) -> list[str] | None:
    """As NumPy writes one, just above the data."""
    above = [cell for row in rows if row.lines_through == top.lines_before for cell in row.cells]
    names = [cell.lstrip("#% ") for cell in above if cell not in COMMENT_MARKS]
    fits = (
        len(names) == len(top.cells) and above[0].startswith(COMMENT_MARKS) and not any(map(_is_value, names))
    )
    return names if fits and any(map(is_number, top.cells)) else None


def _has_row_labels(names: list[str], rows: list[list[str]]) -> bool:
    return (
        len(names) > 1
        and [row[0] for row in rows] == [str(at + 1) for at in range(len(rows))]
        and not any(map(_is_value, names))
    )


def _rows(text: str, delimiter: str) -> list[_Row]:
    """Those that are not blank."""
    text = single_spaced(text.encode()).decode() if delimiter == " " else text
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


def _is_header(where: str, top: _Row, below: list[list[str]], titles: list[_Row]) -> bool:
    cells = top.cells
    if not any(is_number(cell) and cell[-1] not in "fFnNyY" for cell in cells):
        return True
    if any(
        not _is_value(cell) and any(is_number(row[at]) for row in below) for at, cell in enumerate(cells)
    ) or (not cells[0] and cells[1:] == [str(at) for at in range(len(cells) - 1)]):
        return True
    if titles:
        raise InputError(
            f"{where}: data with {len(cells)} cells and no header follows a row with "
            f"{len(titles[-1].cells)}. "
            "Say how the file is laid out, with skip_rows, header, delimiter or decimal "
            "(--skip-rows and so on)."
        )
    if all(map(_is_value, cells)) and not _looks_like_labels(cells, below):
        return False
    raise InputError(
        f"{where}: the row could be the header or data, since it has numbers for names. "
        "Say which, with header=True or False (--header, --no-header)."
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


def is_number(cell: str) -> bool:
    return re.match(NUMBER, cell.replace(",", ".")) is not None


def _is_value(cell: str) -> bool:
    return cell.lower() in MISSING or is_number(cell)
