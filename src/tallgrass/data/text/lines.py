"""Each line of a run of text is part of a row, or empty, or a comment."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tallgrass.data.text.cells import SHEET_ERROR
from tallgrass.data.text.layout import TextLayout
from tallgrass.data.text.records import (
    are_quoted,
    decode,
    field_quotes,
    line_ends,
    single_spaced,
    with_weights,
)
from tallgrass.errors import InputError

_BLANK = r'\s\pZ\x1a"'


class Lines(NamedTuple):
    """`rows` has the text of those with data, with any empty lines after each. The next three number lines.

    Those that are `continued` lie within a cell. Of the comments that have the table's cells, `suspects`
    counts all, and `doubtful` has those with a number.
    """

    total: int
    rows: Any
    numbers: NDArray[np.intp]
    comments: NDArray[np.intp]
    continued: NDArray[np.intp]
    suspects: int
    doubtful: list[int]


def sort_lines(data: bytes, layout: TextLayout, line: int, left_out: int | None = None) -> Lines:
    """`line` is the number of the first. The row on the line that is `left_out` counts as a comment."""
    path, delimiter = layout.path, layout.delimiter
    if not data.isascii() or b"\0" in data:
        decode(data, path, line)
    data += b"" if data.endswith((b"\n", b"\r")) else b"\n"
    data = with_weights(data) if layout.options.attributes else data
    data = single_spaced(data) if delimiter == " " else data
    codes, quotes, ends = np.frombuffer(data, np.uint8), field_quotes(data, delimiter), line_ends(data)
    if are_quoted(ends, quotes).any():
        _refuse_runaway(codes, quotes, ends, layout, line)
    starts = np.append(np.int32(0), ends[:-1] + 1)
    is_continued, first = are_quoted(starts, quotes), codes[starts]
    filled = np.flatnonzero((first != ord("\n")) & (first != ord("\r")) & ~is_continued)
    offsets, first = np.append(starts[filled].astype(np.int64), len(data)), first[filled]
    numbers, continued = line + filled, line + np.flatnonzero(is_continued)
    records = pa.LargeStringArray.from_buffers(len(numbers), pa.py_buffer(offsets), pa.py_buffer(data))
    odd_starts = [*f'{delimiter}"'.encode(), *(mark.encode()[0] for mark in layout.comment_marks)]
    looked_at = np.flatnonzero((first <= 32) | (first > 127) | np.isin(first, odd_starts))
    some = records if len(looked_at) == len(records) else records.take(looked_at)
    empty, comments, suspects, doubtful = (looked_at[each] for each in _kinds(some, layout))
    for at in comments[np.isin(numbers[comments] + 1, continued) & (first[comments] != ord('"'))][:1]:
        raise _unclosed(layout, numbers[at])
    comments = np.union1d(comments, np.flatnonzero(numbers == left_out))
    is_row = np.ones(len(numbers), bool)
    is_row[empty] = is_row[comments] = False
    rows = records if is_row.all() else records.filter(is_row)
    return Lines(
        len(ends),
        rows,
        numbers[is_row],
        numbers[comments],
        continued,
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
