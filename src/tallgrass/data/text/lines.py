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

_BLANK = r'\s\pZ\x1a"'


class Lines(NamedTuple):
    """`rows` is an Arrow array of records, and the next three are the numbers of lines.

    `is_regular` says that quotation marks and line ends are as every parser reads them. Of the comments that
    have the table's cells, `suspects` counts all, and `doubtful` has the lines of those with a number.
    """

    rows: Any
    numbers: NDArray[np.intp]
    empty: NDArray[np.intp]
    comments: NDArray[np.intp]
    is_regular: bool
    suspects: int
    doubtful: list[int]


def sorted_lines(data: bytes, layout: TextLayout, line: int) -> Lines:
    """`line` is the number of the first. A row with other than the table's cells is refused."""
    path, delimiter = layout.path, layout.delimiter
    if not data.isascii() or b"\0" in data:
        decoded(data, path, line)
    data += b"" if data.endswith((b"\n", b"\r")) else b"\n"
    data = with_weights(data) if layout.options.attributes else data
    data = single_spaced(data) if delimiter == " " else data
    codes, quotes, ends = np.frombuffer(data, np.uint8), field_quotes(data, delimiter), line_ends(data)
    # Two stray marks make a field that spans lines, and closes in the middle of a cell.
    after = codes[np.minimum(quotes[1::2] + 1, len(codes) - 1)]
    is_odd = ~np.isin(after, list(f'{delimiter}"\r\n'.encode()))
    opened, closed = (np.searchsorted(ends, each) for each in (quotes[::2], quotes[1::2]))
    runaway = opened[: len(closed)][
        (opened[: len(closed)] < closed) & (is_odd & (after != 32) | (closed == len(ends)))
    ]
    for before in [*runaway[:1], *opened[len(closed) :]]:
        raise InputError(
            f"{path}, line {line + before}: a quotation mark is never closed. Close it, or remove it."
        )
    last_lines = np.flatnonzero(np.searchsorted(quotes, ends) % 2 == 0)
    offsets, numbers = np.append(0, ends[last_lines] + 1), line + np.append(0, last_lines[:-1] + 1)
    records = pa.LargeStringArray.from_buffers(len(numbers), pa.py_buffer(offsets), pa.py_buffer(data))

    marks = np.flatnonzero(codes == ord(delimiter))
    quoted = np.append(0, np.cumsum(np.diff(np.searchsorted(marks, quotes))[::2]))
    cells = 1 + np.diff(np.searchsorted(marks, offsets) - quoted[np.searchsorted(quotes, offsets) // 2])
    first, is_full = codes[offsets[:-1]], cells == layout.fields
    starts = list(f'{delimiter}"'.encode()) + [mark.encode()[0] for mark in layout.comment_marks]
    looked_at = np.flatnonzero(~is_full | (first <= 32) | (first > 127) | np.isin(first, starts))
    empty, comments, suspects, doubtful = (
        looked_at[each] for each in _kinds(records.take(looked_at), is_full[looked_at], layout)
    )
    for at in comments[(line + last_lines[comments] > numbers[comments]) & (first[comments] != ord('"'))][:1]:
        raise InputError(
            f"{path}, line {numbers[at]}: a quotation mark in the comment is never closed. Remove it."
        )
    is_row = np.ones(len(numbers), bool)
    is_row[empty] = is_row[comments] = False
    for at in np.flatnonzero(is_row & ~is_full)[:1]:
        raise InputError(
            f"{path}, line {numbers[at]}: the row has {cells[at]} cells, but the table has {layout.fields} "
            "columns. Correct or remove the line, "
            f"and put quotation marks around a value that holds {delimiter!r}."
        )
    has_stray_quotes = is_odd.any() or (b'"' in data and np.count_nonzero(codes == ord('"')) != len(quotes))
    return Lines(
        records if is_row.all() else records.filter(is_row),
        numbers[is_row],
        numbers[empty],
        numbers[comments],
        not has_stray_quotes and bool((codes[ends] == ord("\n")).all()),
        len(suspects),
        numbers[doubtful].tolist(),
    )


def _kinds(records: Any, is_full: NDArray[np.bool_], layout: TextLayout) -> list[NDArray[np.bool_]]:
    """Which records are empty, comments, comments with the table's cells, and such comments with a number."""

    def match(pattern: str) -> NDArray[np.bool_]:
        return np.asarray(pc.match_substring_regex(records, pattern).to_numpy(zero_copy_only=False), bool)

    gap, none = rf"\x{ord(layout.delimiter):02x}", np.zeros(len(records), bool)
    # In a lone column, "" is how a missing value is written.
    empty = match(rf"^[{_BLANK}{gap}]*$") & ~(match('^"') if layout.fields == 1 else none)
    marked = match(rf'^[\s"]*({_any_of(layout.comment_marks)})') if layout.comment_marks else none
    if layout.options.comment is not None or not marked.any():
        return [empty, marked, none, none]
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
