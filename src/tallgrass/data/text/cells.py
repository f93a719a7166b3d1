"""What a column of text cells holds: numbers, truth values, nothing, or text."""

from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tallgrass.data.source import EXACT_BELOW

# In lower case.
MISSING = (
    "",
    "na",
    "n/a",
    "#n/a",
    "#na",
    "<na>",
    "nan",
    "null",
    "none",
    "nil",
    "missing",
    "\\n",
    ".",
    "?",
    "-",
    "--",
)
NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
# Numbers that are sure to have a decimal comma, and those whose comma might mark thousands.
DECIMAL_COMMA = r"^[+-]?(\d*,(\d{1,2}|\d{4,}|\d+[eE][+-]?\d+)|(0|\d{4,}),\d+)$"
DECIMAL_POINT = DECIMAL_COMMA.replace("*,", r"*\.").replace("),", r")\.")
_GROUPED = r"^[+-]?\d{1,3}(THOUSANDS\d{3})+(DECIMAL\d*)?$"
_TRUE = ("true", "True", "TRUE")
_FALSE = ("false", "False", "FALSE")
_GLANCE = 32

# "long" is numbers, among them whole ones that float64 would round.
Kind = Literal["empty", "number", "long", "truth", "text"]


class Judged(NamedTuple):
    """`row` is the first that shows the column to be truth values or text.

    `mark` is the decimal mark that was guessed from the cells: "?" for a comma that might mark thousands.
    """

    kind: Kind
    numbers: Any = None
    row: int = 0
    mark: str = ""


def judge(cells: Any, decimal: str | None, grouped: bool) -> Judged:
    """`decimal` is None where it is not known. If `grouped`, the other mark may stand between thousands."""
    if decimal is not None:
        return _judged(_with_points(cells, decimal, grouped))
    judged = _judged(cells)
    if judged.kind != "text":
        return judged._replace(mark="." * _any(cells, r"\d\.|\.\d"))
    other = _judged(_with_points(cells, ",", False))
    if other.kind == "text":
        return max(judged, other, key=lambda each: each.row)
    return other._replace(mark="," if _any(pc.utf8_trim_whitespace(cells), DECIMAL_COMMA) else "?")


def _with_points(cells: Any, decimal: str, grouped: bool) -> Any:
    if grouped:
        other = "," if decimal == "." else "."
        pattern = _GROUPED.replace("THOUSANDS", f"[{other}]").replace("DECIMAL", f"[{decimal}]")
        has_groups = pc.match_substring_regex(pc.utf8_trim_whitespace(cells), pattern)
        cells = pc.if_else(has_groups, pc.replace_substring(cells, other, ""), cells)
    if decimal == ".":
        return cells
    # A point that is left becomes "?", which spoils a number but still marks a missing one.
    return pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")


def _any(cells: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _judged(cells: Any) -> Judged:
    # A cast that fails is slow, so a few cells go first.
    numbers = _cast(cells) if _cast(cells[:_GLANCE]) is not None else None
    if numbers is None:
        cells = pc.replace_substring(pc.utf8_trim_whitespace(cells), "−", "-")
        cells = pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING)), None, cells)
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
