"""What a column of text cells holds: numbers, truth values, nothing, or text."""

from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tallgrass.data.source import EXACT_BELOW

MISSING = ("", "NA", "N/A", "n/a", "na", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N")
NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
_TRUE = ("true", "True", "TRUE")
_FALSE = ("false", "False", "FALSE")
_GLANCE = 32

# "long" is numbers, among them whole ones that float64 would round.
Kind = Literal["empty", "number", "long", "truth", "text"]


class Judged(NamedTuple):
    """`row` is the first that shows the column to be truth values or text."""

    kind: Kind
    numbers: Any = None
    row: int = 0


def judge(cells: Any) -> Judged:
    # A cast that fails is slow, so a few cells go first.
    numbers = _cast(cells) if _cast(cells[:_GLANCE]) is not None else None
    if numbers is None:
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(pc.is_in(cells, pa.array(MISSING)), None, cells)
        numbers = _cast(cells) if _cast(cells.drop_null()[:_GLANCE]) is not None else None
    if numbers is None:
        row = max(0, pc.index(pc.match_substring_regex(cells, NUMBER), False).as_py())
        if pc.all(pc.is_in(cells.drop_null(), pa.array(_TRUE + _FALSE))).as_py():
            truth = pc.if_else(cells.is_null(), None, pc.is_in(cells, pa.array(_TRUE)))
            return Judged("truth", truth.cast(pa.float64()), row)
        return Judged("text", None, row)
    if numbers.null_count == len(numbers):
        return Judged("empty", numbers)
    large = pc.greater_equal(pc.abs(numbers), float(EXACT_BELOW))
    if pc.any(large).as_py() and pc.any(pc.match_substring_regex(cells.filter(large), r"^[+-]?\d+$")).as_py():
        return Judged("long", numbers)
    return Judged("number", numbers)


def _cast(cells: Any) -> Any:
    try:
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
