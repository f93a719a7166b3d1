"""Each line of a run of text is part of a row, or empty, or a comment."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tallgrass.data.text.layout import SHEET_ERROR, TextLayout
from tallgrass.data.text.records import decoded, field_quotes, line_ends, single_spaced, with_weights
from tallgrass.errors import InputError

_TEXT_BYTES = 256
_BLANK = r'\s\pZ\x1a"'


class Lines(NamedTuple):
    """`rows` has the text of those with data, or of the first and last alone. The next three number lines.

    `has_line_ends` says that some cell does. Of the comments that have the table's cells, `suspects` counts
    all, and `doubtful` has those with a number.
    """

    total: int
    rows: Any
    numbers: NDArray[np.intp]
    empty: NDArray[np.intp]
    comments: NDArray[np.intp]
    has_line_ends: bool
    suspects: int
    doubtful: list[int]


def sorted_lines(data: bytes, layout: TextLayout, line: int) -> Lines:
    """`line` is the number of the first."""
    path, delimiter = layout.path, layout.delimiter
    if not data.isascii() or b"\0" in data:
        decoded(data, path, line)
    data += b"" if data.endswith((b"\n", b"\r")) else b"\n"
    data = with_weights(data) if layout.options.attributes else data
    data = single_spaced(data) if delimiter == " " else data
    codes, quotes, ends = np.frombuffer(data, np.uint8), field_quotes(data, delimiter), line_ends(data)
    last_lines = np.flatnonzero(np.searchsorted(quotes, ends) % 2 == 0)
    if len(last_lines) < len(ends):
        _refuse_runaway(codes, quotes, ends, layout, line)
    offsets, numbers = np.append(0, ends[last_lines] + 1), line + np.append(0, last_lines[:-1] + 1)
    records = pa.LargeStringArray.from_buffers(len(numbers), pa.py_buffer(offsets), pa.py_buffer(data))
    first = codes[offsets[:-1]]
    starts = [*f'{delimiter}"'.encode(), *(mark.encode()[0] for mark in layout.comment_marks)]
    looked_at = np.flatnonzero((first <= 32) | (first > 127) | np.isin(first, starts))
    some = records if len(looked_at) == len(records) else records.take(looked_at)
    empty, comments, suspects, doubtful = (looked_at[each] for each in _kinds(some, layout))
    for at in comments[(line + last_lines[comments] > numbers[comments]) & (first[comments] != ord('"'))][:1]:
        raise _unclosed(layout, numbers[at])
    is_row = np.ones(len(numbers), bool)
    is_row[empty] = is_row[comments] = False
    rows = records if is_row.all() else records.filter(is_row)
    return Lines(
        len(ends),
        rows,
        numbers[is_row],
        numbers[empty],
        numbers[comments],
        len(records) < len(ends),
        len(suspects),
        numbers[doubtful].tolist(),
    )


def is_plain(data: bytes, layout: TextLayout) -> bool:
    """Whether each line is a row or empty, and needs nothing done to it."""
    marks = [b"\0", b'"', *(mark.encode()[:1] for mark in layout.comment_marks)]
    is_delimited = layout.delimiter != " " and not layout.options.attributes
    return (
        is_delimited
        and not any(mark in data for mark in marks)
        and np.frombuffer(data, np.int8).min(initial=0) >= 0
    )


def plain_lines(data: bytes, count: int, line: int) -> Lines:
    """So many lines that are all rows."""
    numbers, none = np.arange(line, line + count), np.zeros(0, np.intp)
    ends = [*data[:_TEXT_BYTES].splitlines()[:1], *data[data.rfind(b"\n", 0, -1) + 1 :].splitlines()[-1:]]
    return Lines(
        count,
        {0: pa.scalar(ends[0].decode()), count - 1: pa.scalar(ends[1].decode())},
        numbers,
        none,
        none,
        False,
        0,
        [],
    )


def buffers_of(text: Any) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """The offsets and the bytes of an Arrow array of large strings."""
    _, offsets, data = text.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
    return offsets - offsets[0], np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]


def _refuse_runaway(codes: Any, quotes: Any, ends: Any, layout: TextLayout, line: int) -> None:
    """Two stray marks make a field that spans lines, and closes in the middle of a cell."""
    opens, closes = quotes[::2], np.append(quotes[1::2], [len(codes)] * (len(quotes) % 2)).astype(int)
    is_odd = ~np.isin(np.pad(codes, (0, 2))[closes + 1], list(f'{layout.delimiter} "\r\n'.encode()))
    before, through = np.searchsorted(ends, [opens[is_odd], closes[is_odd]])
    for lines in before[before < through][:1]:
        raise _unclosed(layout, line + lines)


def _unclosed(layout: TextLayout, line: int) -> InputError:
    return InputError(
        f"{layout.path}, line {line}: a quotation mark is never closed. Close it, or remove it."
    )


def _kinds(records: Any, layout: TextLayout) -> list[NDArray[np.bool_]]:
    """Which records are empty, comments, comments with the table's cells, and such comments with a number."""

    def match(pattern: str) -> NDArray[np.bool_]:
        return np.asarray(pc.match_substring_regex(records, pattern).to_numpy(zero_copy_only=False), bool)

    gap, none = rf"\x{ord(layout.delimiter):02x}", np.zeros(len(records), bool)
    # In a lone column, "" is how a missing value is written.
    empty = match(rf"^[{_BLANK}{gap}]*$") & ~(match('^"') if layout.fields == 1 else none)
    marked = match(rf'^[\s"]*({_any_of(layout.comment_marks)})') if layout.comment_marks else none
    if layout.options.comment is not None or not marked.any():
        return [empty, marked, none, none]
    unquoted = pc.replace_substring_regex(records, rf'(^|{gap})"([^"]|"")*"', r"\1")
    is_full = pc.count_substring(unquoted, layout.delimiter).to_numpy() == layout.fields - 1
    cell_ends = rf'"?\s*({gap}|$)'
    marked = marked & ~match(rf'^[\s"]*({SHEET_ERROR}|{_any_of(layout.options.na or ["#N/A"])}){cell_ends}')
    padded = rf'^("[#%]( ([^"]|"")*)?"|[#%]( [^{gap}]*)?)[{_BLANK}{gap}]*$'
    suspects = marked & is_full & ~match(r"^[#%]+\s" if layout.delimiter == " " else padded)
    if layout.begins_with_text:
        return [empty, marked & ~suspects, none, none]
    return [
        empty,
        marked,
        suspects,
        suspects & match(rf'(^[\s"]*[#%]|{gap})[\s"]*[-+]?[.,]?\d[-+.,\deE]*{cell_ends}'),
    ]


def _any_of(marks: Any) -> str:
    return "|".join(map(re.escape, marks))
