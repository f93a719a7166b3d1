"""What a column of text cells holds: numbers, truth values, nothing, or text."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tallgrass.data.options import Options
from tallgrass.data.source import EXACT_BELOW
from tallgrass.store.records import record

# Among numbers, in lower case.
MISSING = ("", *r"na n/a #n/a #na <na> nan null none nil missing \n . ? - --".split())  # noqa: SIM905
# A spreadsheet's error value, in any language.
SHEET_ERROR = "#[¡¿]?[A-ZÄÖÜА-Я][A-ZÄÖÜА-Я_/0]+[!?]|#N/?[ADV]"
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
# By each decimal mark, what may stand between thousands.
_GROUPS = {".": "[, \u00a0\u202f\u2009'’]", ",": "[. \u00a0\u202f\u2009'’]"}
_GROUPED = {
    mark: rf"^[+-]?[1-9]\d{{0,2}}({groups}\d{{3}})+([{mark}]\d*)?$" for mark, groups in _GROUPS.items()
}
# Numbers that can have only this decimal mark.
_SURE = {
    mark: re.compile(
        rf"[+-]?(\d*[{mark}](\d\d?|\d{{4,}}|\d+[eE][+-]?\d+)|(0|\d{{4,}}|\d+({groups}\d{{3}})+)[{mark}]\d+)"
    )
    for mark, groups in _GROUPS.items()
}
_TRUE = ("true", "True", "TRUE")
_FALSE = ("false", "False", "FALSE")
_FIRST_CELLS = 32

# "long" is numbers, among them whole ones that float64 would round.
Kind = Literal["empty", "number", "long", "truth", "text"]


class Judged(NamedTuple):
    """`row` is the first that shows the column to be truth values or text.

    `mark` is the decimal mark that the numbers were read with, if it mattered, and `is_sure` says that the
    other would not fit. `is_grouped` says that the other stands between thousands.
    """

    kind: Kind
    numbers: Any = None
    row: int = 0
    mark: str = ""
    is_sure: bool = False
    is_grouped: bool = False


@record("data.Digits")
class Digits(NamedTuple):
    """How some numbers are written. `decimals` has each count of digits that follows a decimal mark."""

    has_leading_zeros: bool
    has_trailing_zeros: bool
    decimals: list[int]
    # Whether they all are whole, and 64 bits hold them.
    are_whole: bool


def is_number(cell: str) -> bool:
    forms = (
        re.match(_NUMBER, cell.replace(",", ".").replace("−", "-")),
        *(re.match(each, cell) for each in _GROUPED.values()),
    )
    return any(forms)


def is_value(cell: str, options: Options | None = None) -> bool:
    is_marked = options is not None and cell in (options.na or ())
    return is_marked or cell.lower() in MISSING or is_number(cell) or bool(re.fullmatch(SHEET_ERROR, cell))


def find_decimal(cells: Sequence[str]) -> str | None:
    """The mark that some of them show, unless others show the other."""
    shown = [mark for mark, form in _SURE.items() if any(map(form.fullmatch, cells))]
    return shown[0] if len(shown) == 1 else None


def judge(cells: Any, marks: Sequence[str], na: Sequence[str] | None) -> Judged:
    """It may have these decimal `marks`. Where both fit, it is read with the one that it holds."""
    of_first = _judge(cells[:_FIRST_CELLS], marks, na)
    return of_first if of_first.kind == "text" or len(cells) <= _FIRST_CELLS else _judge(cells, marks, na)


def describe_digits(cells: Any, judged: Judged) -> Digits:
    distinct = cells.filter(pc.is_finite(judged.numbers)).unique()
    is_plain = pc.match_substring_regex(distinct, r"^(0|-?[1-9]\d*)$")
    odd, mark = distinct.filter(pc.invert(is_plain)), f"[{judged.mark or '.'}]"
    decimals = pc.binary_length(pc.extract_regex(odd, rf"^[+-]?\d*{mark}(?P<digits>\d+)$").flatten()[0])
    if judged.kind == "long":
        are_whole = not len(odd) and _cast(distinct, pa.int64()) is not None
    else:
        are_whole = pc.all(
            pc.and_(
                pc.equal(pc.floor(judged.numbers), judged.numbers),
                pc.less(pc.abs(judged.numbers), float(EXACT_BELOW)),
            ),
            min_count=0,
        ).as_py()
    return Digits(
        _any(odd, r"^(-?0\d|\+\d+$|\d+[eE]\d+$)"),
        _any(odd, rf"^[+-]?\d*{mark}\d+0$"),
        decimals.drop_null().unique().to_pylist(),
        bool(are_whole),
    )


def _judge(cells: Any, marks: Sequence[str], na: Sequence[str] | None) -> Judged:
    cells = pc.utf8_trim_whitespace(cells)
    is_missing = (
        pc.is_in(pc.ascii_lower(cells), pa.array(MISSING))
        if na is None
        else pc.is_in(cells, pa.array(["", *na]))
    )
    cells = pc.replace_substring(pc.if_else(is_missing, None, cells), "−", "-")
    held = [mark for mark in ".," if pc.match_substring(cells, mark).true_count]
    readings = {mark: _read_with(cells, mark) for mark in (marks if held else ".")}
    fitting = [mark for mark, each in readings.items() if each.kind != "text"]
    if not fitting:
        return max(readings.values(), key=lambda each: each.row)
    mark = fitting[0] if len(fitting) == 1 else held[0]
    if not held:
        return readings[mark]
    return readings[mark]._replace(mark=mark, is_sure=len(fitting) == 1, is_grouped=held != [mark])


def _read_with(cells: Any, mark: str) -> Judged:
    if mark == "." and (numbers := _cast(cells, pa.float64())) is not None:
        return _judge_numbers(cells, numbers)
    if (is_grouped := pc.match_substring_regex(cells, _GROUPED[mark])).true_count:
        cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, _GROUPS[mark], ""), cells)
    if mark == ",":  # A point that is left spoils its number.
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    if (numbers := _cast(cells, pa.float64())) is not None:
        return _judge_numbers(cells, numbers)
    row = max(0, pc.index(pc.match_substring_regex(cells, _NUMBER), False).as_py())
    if not pc.all(pc.is_in(cells.drop_null(), pa.array(_TRUE + _FALSE))).as_py():
        return Judged("text", None, row)
    truth = pc.if_else(cells.is_null(), None, pc.is_in(cells, pa.array(_TRUE)))
    return Judged("truth", truth.cast(pa.float64()), row)


def _any(cells: Any, pattern: str) -> bool:
    return bool(pc.match_substring_regex(cells, pattern).true_count)


def _judge_numbers(cells: Any, numbers: Any) -> Judged:
    if not pc.any(pc.equal(numbers, numbers)).as_py():
        return Judged("empty", numbers)
    large = cells.filter(pc.greater_equal(pc.abs(numbers), float(EXACT_BELOW)))
    return Judged("long" if _any(large, r"^[+-]?\d+$") else "number", numbers)


def _cast(cells: Any, kind: Any) -> Any:
    try:
        cells.drop_null()[:_FIRST_CELLS].cast(kind)  # One that fails is slow, so a few cells go first.
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None
