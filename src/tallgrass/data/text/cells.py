"""What a column of text cells holds: numbers, truth values, nothing, or text."""

from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tallgrass.data.options import Options
from tallgrass.data.source import EXACT_BELOW

# In lower case.
MISSING = ("", *r"na n/a #n/a #na <na> nan null none nil missing \n . ? - --".split())  # noqa: SIM905
NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
# Numbers that are sure to have a decimal comma, and those whose comma might mark thousands.
DECIMAL_COMMA = r"^[+-]?(\d*,(\d{1,2}|\d{4,}|\d+[eE][+-]?\d+)|(0|\d{4,}),\d+)$"
DECIMAL_POINT = DECIMAL_COMMA.replace("*,", r"*\.").replace("),", r")\.")
_GROUPED = r"^[+-]?\d{1,3}(THOUSANDS\d{3})+(DECIMAL\d*)?$"
# Between thousands these mean nothing else: spaces that don't break or are thin, and apostrophes.
_SURE_GROUPS = "\u00a0\u202f\u2009'’"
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


def judge(cells: Any, decimal: str | None, options: Options) -> Judged:
    """`decimal` is None where it is not known. Once it is an option, the other mark may group thousands."""
    glance = _judged(cells[:_GLANCE], decimal, options)
    return glance if glance.kind == "text" or len(cells) <= _GLANCE else _judged(cells, decimal, options)


def _missing_among(cells: Any, options: Options) -> Any:
    if options.na is None:
        return pc.is_in(pc.ascii_lower(cells), pa.array(MISSING))
    return pc.is_in(cells, pa.array(["", *options.na]))


def _judged(cells: Any, decimal: str | None, options: Options) -> Judged:
    if decimal == "," or (numbers := _cast(cells)) is None:
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(_missing_among(cells, options), None, cells)
        numbers = None if decimal == "," else _cast(cells)
    if numbers is not None:
        return _of_numbers(cells, numbers)._replace(
            mark="." * (decimal is None and _any(cells, r"\d\.|\.\d"))
        )
    cells = pc.replace_substring(cells, "−", "-")
    judged = _read_with(cells, decimal or ".", options.decimal is not None)
    if decimal is not None:
        return judged
    if judged.kind != "text":
        return judged._replace(mark="." * _any(cells, r"\d\.|\.\d"))
    other = _read_with(cells, ",", False)
    if other.kind == "text":
        return max(judged, other, key=lambda each: each.row)
    return other._replace(mark="," if _any(cells, DECIMAL_COMMA) or _any(cells, f"[{_SURE_GROUPS}]") else "?")


def _read_with(cells: Any, decimal: str, grouped: bool) -> Judged:
    groups = f"[{_SURE_GROUPS}{'.,'.replace(decimal, '') * grouped}]"
    has_groups = pc.match_substring_regex(
        cells, _GROUPED.replace("THOUSANDS", groups).replace("DECIMAL", f"[{decimal}]")
    )
    if pc.any(has_groups).as_py():
        cells = pc.if_else(has_groups, pc.replace_substring_regex(cells, groups, ""), cells)
    if decimal == ",":  # A point that is left spoils its number.
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    if (numbers := _cast(cells)) is not None:
        return _of_numbers(cells, numbers)
    row = max(0, pc.index(pc.match_substring_regex(cells, NUMBER), False).as_py())
    if not pc.all(pc.is_in(cells.drop_null(), pa.array(_TRUE + _FALSE))).as_py():
        return Judged("text", None, row)
    truth = pc.if_else(cells.is_null(), None, pc.is_in(cells, pa.array(_TRUE)))
    return Judged("truth", truth.cast(pa.float64()), row)


def _any(cells: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _of_numbers(cells: Any, numbers: Any) -> Judged:
    if not pc.any(pc.equal(numbers, numbers)).as_py():
        return Judged("empty", numbers)
    large = pc.greater_equal(pc.abs(numbers), float(EXACT_BELOW))
    if pc.any(large).as_py() and pc.any(pc.match_substring_regex(cells.filter(large), r"^[+-]?\d+$")).as_py():
        return Judged("long", numbers)
    return Judged("number", numbers)


def _cast(cells: Any) -> Any:
    try:
        cells.drop_null()[:_GLANCE].cast(pa.float64())  # One that fails is slow, so a few cells go first.
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
