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
    single_spaced,
    too_long,
    whole_records,
    with_weights,
)
from tallgrass.errors import InputError
from tallgrass.store.remote import AnyPath

# Of those that fit equally well the first is taken, since commas turn up inside fields most often.
_DELIMITERS = "\t;|, "
_COMMENT_MARKS = ("#", "%")
# A spreadsheet's error value, in any language.
SHEET_ERROR = "#[¡¿]?[A-ZÄÖÜА-Я][A-ZÄÖÜА-Я_/0]+[!?]|#N/?[ADV]"
MOST_COLUMNS = 50_000
_HEAD_BYTES = 1 << 16
_HEAD_LINES = 200
_LEAST_HEAD_LINES = 20


@dataclass(frozen=True)
class TextLayout:
    """A row has `fields` cells, of which those at `places` are the columns `names`.

    The data starts at byte `offset`, on line `line`, and its first `head` bytes are whole records.
    `labels` says that the first cell of a row is its label. `decimal` is None if the head does not tell.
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
    begins_with_text: bool
    # Whether, in the head, each record is one line that ends in a line feed.
    has_plain_lines: bool

    @property
    def comment_marks(self) -> tuple[str, ...]:
        return _marks(self.options)


class _Row(NamedTuple):
    """`spaced` says that a space follows each delimiter, as in a sentence."""

    cells: list[str]
    lines_before: int
    lines_through: int
    spaced: bool


def find_layout(path: AnyPath, options: Options) -> TextLayout:
    skipped, lines = _head(path, options)
    first_line, marks = 1 + (options.skip_rows or 0), _marks(options)
    text = decoded(with_weights(b"".join(lines)) if options.attributes else b"".join(lines), path, first_line)
    delimiter = options.delimiter or _delimiter(text, options)
    everything = _rows(text, delimiter)
    rows = _without_comments(everything, delimiter, options)
    if not rows:
        raise InputError(f"{path} is empty. It needs a header and rows of data.")
    fields = _usual_width(rows)
    index = next((at for at, row in enumerate(rows) if not _is_title(row.cells, fields, rows[-1].cells)), 0)
    header = _uneven_header(rows, index, options)
    if options.skip_rows is not None and not header:
        fields, index = len(rows[0].cells), 0
    elif options.header is not False and not header:
        index += _titles_of_full_width(
            [row for row in rows[index:] if len(row.cells) == fields], rows[index:]
        )
    if fields > MOST_COLUMNS:
        raise InputError(
            f"{path} has {fields:,} columns; the limit for text is {MOST_COLUMNS:,}. Save it as .npy or Zarr."
        )
    top, data = rows[index], [row.cells for row in rows[index:] if len(row.cells) == fields]
    where, start = f"{path}, line {first_line + top.lines_before}", top.lines_before
    if options.header is False and index and all(map(is_number, rows[index - 1].cells)):
        raise InputError(
            f"{where}: the row has {fields} cells, but the one before has not. Correct that line."
        )
    header = header or (_commented_header(everything, top, marks) if options.header is None else None)
    if not header and (options.header or (options.header is None and _is_header(where, data, rows[:index]))):
        header, start, data = top.cells, top.lines_through, data[1:]
    firsts = [cells[0] for cells in data]
    begins_with_text = not (any(map(is_number, firsts)) and all(_is_value(each, options) for each in firsts))
    if not header:
        last = max(at for at in range(fields) if any(cells[at] for cells in data))
        header = [f"x{at}" if at <= last else "" for at in range(fields)]
        # The first rows may begin like comments.
        for row in reversed(everything[: everything.index(top)]):
            if not (_may_be_data(row, marks) and len(row.cells) == fields and row not in rows):
                break
            start = row.lines_before if begins_with_text or any(map(is_number, row.cells)) else start
    places = tuple(at for at, name in enumerate(header) if name)
    return TextLayout(
        path,
        delimiter,
        len(header),
        tuple(header[at] for at in places),
        places,
        not header[0],
        skipped + sum(map(len, lines[:start])),
        first_line + start,
        whole_records(b"".join(lines[start:]) + b" ", delimiter)[0],
        options,
        options.decimal or _decimal(data),
        begins_with_text,
        "\n" in text and all(row.lines_through == row.lines_before + 1 for row in everything),
    )


def _marks(options: Options) -> tuple[str, ...]:
    return _COMMENT_MARKS if options.comment is None else tuple(options.comment)


def _head(path: AnyPath, options: Options) -> tuple[int, list[bytes]]:
    """The size of the byte-order mark and of the lines to skip, and the first lines after those."""
    with open_bytes(path, options.encoding) as file:
        data, size, skip = b"", _HEAD_BYTES, options.skip_rows or 0
        marks = tuple(mark.encode() for mark in _marks(options))
        while True:
            more = file.read(size)
            data += more
            lines = data.removeprefix(BOM_UTF8).splitlines(keepends=True)
            ended = len(more) < size
            lines = lines if ended else lines[:-1]
            filled = (
                at
                for at in range(skip, len(lines))
                if (line := lines[at].strip()) and not line.startswith(marks)
            )
            wanted = list(itertools.islice(filled, _HEAD_LINES))
            if ended or len(wanted) >= _LEAST_HEAD_LINES:
                break
            if len(data) > MOST_RECORD_BYTES:
                if len(lines) - skip < _HEAD_LINES and len(wanted) < 2:
                    raise too_long(path, len(lines) + 1)
                lines = lines if len(wanted) > 1 else lines[: skip + _HEAD_LINES]
                break
            size = len(data)
    skipped = len(BOM_UTF8) * data.startswith(BOM_UTF8) + sum(map(len, lines[:skip]))
    return skipped, lines[skip : wanted[-1] + 1 if len(wanted) == _HEAD_LINES else None]


def _delimiter(text: str, options: Options) -> str:
    decimal = options.decimal

    def merit(delimiter: str) -> tuple[float, bool]:
        rows = _without_comments(_rows(text, delimiter), delimiter, options)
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


def _without_comments(rows: list[_Row], delimiter: str, options: Options) -> list[_Row]:
    """A header may begin with the mark too, as in "#,name" or "% share,price", and so may every row."""
    marks = _marks(options)
    plain = [row for row in rows if not row.cells[0].startswith(marks) or _is_value(row.cells[0], options)]
    if not plain and options.comment is None:
        return [row for row in rows if _may_be_data(row, marks)]
    if not plain or delimiter == " ":
        return plain
    width, first = _usual_width(plain), rows.index(plain[0])
    for row in rows[:first][-1:] if width > 1 and any(map(is_number, plain[0].cells)) else ():
        is_header = len(row.cells) == width and all(row.cells) and not any(map(is_number, row.cells))
        if is_header and not row.cells[0].startswith("# "):
            return [row, *plain]
    return plain


def _may_be_data(row: _Row, marks: tuple[str, ...]) -> bool:
    """A space follows the mark of a comment."""
    return bool(row.cells[0].partition(" ")[0].strip("".join(marks)))


def _commented_header(rows: list[_Row], top: _Row, marks: tuple[str, ...]) -> list[str] | None:
    """As NumPy writes one, just above the data."""
    above = [cell for row in rows if row.lines_through == top.lines_before for cell in row.cells]
    names = [cell.lstrip("#%/ ") for cell in above if cell not in marks]
    fits = len(names) == len(top.cells) and above[0].startswith(marks) and not any(map(_is_value, names))
    return names if fits and any(map(is_number, top.cells)) else None


def _uneven_header(rows: list[_Row], index: int, options: Options) -> list[str] | None:
    """One that differs from the rows by delimiters at the end, or that leaves out R's row labels."""
    if not index or options.header is False or (options.skip_rows is not None and index > 1):
        return None
    above, fields = rows[index - 1].cells, len(rows[index].cells)
    data = [row.cells for row in rows[index:] if len(row.cells) == fields]
    names = list(itertools.takewhile(bool, above))
    if len(names) < 2 or any(above[len(names) :]) or any(map(_is_value, names)):
        return None
    if len(names) <= fields and not any(any(cells[len(names) :]) for cells in data):
        return None if _text_over_numbers(data[0], data[1:]) else names + [""] * (fields - len(names))
    is_counted = [cells[0] for cells in data] == [str(at + 1) for at in range(len(data))]
    is_said = options.header and any(map(is_number, data[0])) and not _text_over_numbers(data[0], data[1:])
    return ["", *names] if len(above) == len(names) == fields - 1 and (is_counted or is_said) else None


def _titles_of_full_width(full: list[_Row], rows: list[_Row]) -> int:
    """How many rows stand above a later header. Without a sign of a title, that may be a row of units."""
    cells = [row.cells[:100] for row in full]
    for at, (title, header, first) in enumerate(zip(full[:10], full[1:], full[2:], strict=False), 1):
        below = cells[at + 1 :]
        is_apart = title.lines_through < header.lines_before and header.lines_through == first.lines_before
        if not (
            _text_over_numbers(cells[at - 1], below)
            or (is_apart and at == 1 and not _is_value(title.cells[0]))
        ):
            break
        if any(map(is_number, first.cells)) and not any(map(_is_value, filter(None, header.cells))):
            has_sign = is_apart or (title.spaced and not header.spaced) or any(map(is_number, title.cells))
            if _text_over_numbers(cells[at], below) and not _text_over_numbers(cells[at + 1], below[1:]):
                return rows.index(header) if has_sign else 0
    return 0


def _text_over_numbers(cells: list[str], below: list[list[str]]) -> bool:
    return any(
        not _is_value(cell) and any(is_number(row[at]) for row in below) for at, cell in enumerate(cells)
    )


def _rows(text: str, delimiter: str) -> list[_Row]:
    """Those that are not blank."""
    text = single_spaced(text.encode()).decode() if delimiter == " " else text
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    rows, before = [], 0
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append(
                    _Row(stripped, before, reader.line_num, all(cell[:1] == " " for cell in cells[1:]))
                )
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


def _is_header(where: str, rows: list[list[str]], titles: list[_Row]) -> bool:
    cells, *below = rows
    if not any(is_number(cell) and cell[-1] not in "fFnNyY" for cell in cells):
        return True
    if _text_over_numbers(cells, below) or (
        not cells[0] and cells[1:] == [str(at) for at in range(len(cells) - 1)]
    ):
        return True
    if not _is_value(cells[0]) and _has_years(cells, below):
        return True
    if titles:
        raise InputError(
            f"{where}: data with {len(cells)} cells and no header follows a row with "
            f"{len(titles[-1].cells)}. "
            "Say how the file is laid out, with skip_rows, header, "
            "delimiter or decimal (--skip-rows and so on)."
        )
    if all(map(_is_value, cells)) and not _looks_like_labels(cells, below):
        return False
    raise InputError(
        f"{where}: the row could be the header or data, since it has numbers for names. "
        "Say which, with header=True or False (--header, --no-header)."
    )


def _has_years(cells: list[str], below: list[list[str]]) -> bool:
    """Whether its numbers are years in even steps, above values that mostly are no years."""
    places = [at for at, cell in enumerate(cells) if is_number(cell)]
    years, *values = (
        [bool(re.fullmatch(r"(1[6-9]|2[01])\d\d", row[at])) for at in places] for row in (cells, *below)
    )
    if not (all(years) and values) or 2 * sum(map(sum, values)) >= len(values) * len(places):
        return False
    steps = {abs(int(cells[a]) - int(cells[b])) for a, b in itertools.pairwise(places)}
    return steps == {1} or (len(steps) == 1 and len(places) > 2 and steps != {0})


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


def _is_value(cell: str, options: Options | None = None) -> bool:
    is_marked = options is not None and cell in (options.na or ())
    return (
        is_marked or cell.lower() in MISSING or is_number(cell) or re.fullmatch(SHEET_ERROR, cell) is not None
    )
