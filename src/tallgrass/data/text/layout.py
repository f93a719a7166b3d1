"""The delimiter, the header and the first row of data, judged from the head of a file."""

import csv
import io
import itertools
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tallgrass.data.options import Options
from tallgrass.data.text.cells import find_decimal, is_number, is_value
from tallgrass.data.text.header import is_header, is_text_over_numbers
from tallgrass.data.text.records import (
    MOST_RECORD_BYTES,
    decode,
    line_ends,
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
MOST_COLUMNS = 50_000
_HEAD_BYTES, _LONG_GAP_BYTES = 1 << 16, 1 << 12
_HEAD_LINES = 200
_LEAST_HEAD_LINES = 20
_LINE = re.compile(rb"[^\r\n]*(\r{0,2}\n|\r|\Z)")
_BLANK_LINES = re.compile(rb"[ \t\r\n]*[\r\n]")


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

    @property
    def usual_decimal(self) -> str | None:
        """Between commas or spaces, a point is never meant to group thousands."""
        return self.decimal or ("." if self.delimiter in ", " and self.fields > 1 else None)


class _Line(NamedTuple):
    """Or a run of blank ones, whose `text` is that of one."""

    text: bytes
    number: int
    offset: int
    size: int


class _Row(NamedTuple):
    """`spaced` says that a space follows each delimiter, as in a sentence."""

    cells: list[str]
    lines_before: int
    lines_through: int
    spaced: bool


def find_layout(path: AnyPath, options: Options) -> TextLayout:
    lines, marks = _read_head(path, options), _marks(options)
    texts = (with_weights(line.text) if options.attributes else line.text for line in lines)
    text = "".join(
        decode(each, path, line.number).rstrip("\r\n") + "\n" for each, line in zip(texts, lines, strict=True)
    )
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
    where, start = f"{path}, line {lines[top.lines_before].number}", top.lines_before
    if options.header is False and index and all(map(is_number, rows[index - 1].cells)):
        raise InputError(
            f"{where}: the row has {fields} cells, but the one before has not. Correct that line."
        )
    header = header or (_commented_header(everything, top, marks) if options.header is None else None)
    if not header and (options.header or (options.header is None and _has_header(where, data, rows[:index]))):
        header, start, data = top.cells, top.lines_through, data[1:]
    firsts = [cells[0] for cells in data]
    begins_with_text = not (any(map(is_number, firsts)) and all(is_value(each, options) for each in firsts))
    if not header:
        last = max(at for at in range(fields) if any(cells[at] for cells in data))
        header = [f"x{at}" if at <= last else "" for at in range(fields)]
        # The first rows may begin like comments.
        for row in reversed(everything[: everything.index(top)]):
            if not (_may_be_data(row, marks) and len(row.cells) == fields and row not in rows):
                break
            start = row.lines_before if begins_with_text or any(map(is_number, row.cells)) else start
    places, end = tuple(at for at, name in enumerate(header) if name), lines[-1]
    body = [*lines[start:], _Line(b"", end.number + 1, end.offset + end.size, 0)]
    near = itertools.takewhile(lambda line: line.size < _LONG_GAP_BYTES or line.text.strip(), body)
    head = b"".join(line.text.rjust(line.size) for line in near)
    return TextLayout(
        path,
        delimiter,
        len(header),
        tuple(header[at] for at in places),
        places,
        not header[0],
        body[0].offset,
        body[0].number,
        whole_records(head + b"  ", delimiter)[0],
        options,
        options.decimal or find_decimal([cell for row in data for cell in row[:1000]]),
        begins_with_text,
        any(line.text.endswith(b"\n") for line in lines if line.text.strip())
        and all(row.lines_through == row.lines_before + 1 for row in everything),
    )


def _marks(options: Options) -> tuple[str, ...]:
    return _COMMENT_MARKS if options.comment is None else tuple(options.comment)


def _read_head(path: AnyPath, options: Options) -> list[_Line]:
    """The first lines after those to skip."""
    lines, filled, size, marks = list[_Line](), 0, 0, tuple(mark.encode() for mark in _marks(options))
    with open_bytes(path, options.encoding) as file:
        for line in _read_lines(path, file, options.skip_rows or 0):
            lines.append(line)
            filled += bool(line.text.strip()) and not line.text.lstrip().startswith(marks)
            size += len(line.text)
            is_enough = filled >= _LEAST_HEAD_LINES and size > _HEAD_BYTES
            if is_enough or filled == _HEAD_LINES or size > MOST_RECORD_BYTES:
                break
    return lines


def _read_lines(path: AnyPath, file: Any, skip: int) -> Iterator[_Line]:
    data, number, offset = file.read(len(BOM_UTF8)), 1, 0
    if data == BOM_UTF8:
        data, offset = b"", len(BOM_UTF8)
    while data := data + (more := file.read(max(_HEAD_BYTES, len(data)))):
        start, stop = 0, (data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -2) + 1) if more else len(data)
        if not stop and len(data) > MOST_RECORD_BYTES:
            raise too_long(path, number)
        while start < stop:
            blank = _BLANK_LINES.match(data, start, stop) if number > skip else None
            text = (blank or next(_LINE.finditer(data, start, stop)))[0]
            if number > skip:
                yield _Line(b"\n" if blank else text, number, offset, len(text))
            number += len(line_ends(text)) if blank else 1
            start, offset = start + len(text), offset + len(text)
        data = data[stop:]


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
    return all(is_number(cell) and "," not in cell for cell in line.split()) and bool(
        re.search(r"\S +\S", line)
    )


def _without_comments(rows: list[_Row], delimiter: str, options: Options) -> list[_Row]:
    """A header may begin with the mark too, as in "#,name" or "% share,price", and so may every row."""
    marks = _marks(options)
    plain = [row for row in rows if not row.cells[0].startswith(marks) or is_value(row.cells[0], options)]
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
    fits = len(names) == len(top.cells) and above[0].startswith(marks) and not any(map(is_value, names))
    return names if fits and any(map(is_number, top.cells)) else None


def _uneven_header(rows: list[_Row], index: int, options: Options) -> list[str] | None:
    """One that differs from the rows by delimiters at the end, or that leaves out R's row labels."""
    if not index or options.header is False or (options.skip_rows is not None and index > 1):
        return None
    above, fields = rows[index - 1].cells, len(rows[index].cells)
    data = [row.cells for row in rows[index:] if len(row.cells) == fields]
    names = list(itertools.takewhile(bool, above))
    if len(names) < 2 or any(above[len(names) :]) or any(map(is_value, names)):
        return None
    if len(names) <= fields and not any(any(cells[len(names) :]) for cells in data):
        return None if is_text_over_numbers(data[0], data[1:]) else names + [""] * (fields - len(names))
    is_counted = [cells[0] for cells in data] == [str(at + 1) for at in range(len(data))]
    is_said = options.header and any(map(is_number, data[0])) and not is_text_over_numbers(data[0], data[1:])
    return ["", *names] if len(above) == len(names) == fields - 1 and (is_counted or is_said) else None


def _titles_of_full_width(full: list[_Row], rows: list[_Row]) -> int:
    """How many rows stand above a later header. Without a sign of a title, that may be a row of units."""
    cells = [row.cells[:100] for row in full]
    for at, (title, header, first) in enumerate(zip(full[:10], full[1:], full[2:], strict=False), 1):
        below = cells[at + 1 :]
        is_apart = title.lines_through < header.lines_before and header.lines_through == first.lines_before
        if not (
            is_text_over_numbers(cells[at - 1], below)
            or (is_apart and at == 1 and not is_value(title.cells[0]))
        ):
            break
        if any(map(is_number, first.cells)) and not any(map(is_value, filter(None, header.cells))):
            has_sign = is_apart or (title.spaced and not header.spaced) or any(map(is_number, title.cells))
            if is_text_over_numbers(cells[at], below) and not is_text_over_numbers(cells[at + 1], below[1:]):
                return rows.index(header) if has_sign else 0
    return 0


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
    return len(cells) != fields or (any(data[1:]) and not any(cells[1:]) and not is_value(cells[0]))


def _has_header(where: str, rows: list[list[str]], titles: list[_Row]) -> bool:
    found = is_header(rows[0], rows[1:])
    if titles and not found:
        raise InputError(
            f"{where}: data with {len(rows[0])} cells and no header follows a row with "
            f"{len(titles[-1].cells)}. Say how the file is laid out, with skip_rows, header, delimiter or "
            "decimal (--skip-rows and so on)."
        )
    if found is None:
        raise InputError(
            f"{where}: the row could be the header or data, since it has numbers for names. "
            "Say which, with header=True or False (--header, --no-header)."
        )
    return found
