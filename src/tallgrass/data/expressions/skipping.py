"""A filter as one of Arrow's, by which it skips partitions and row groups.

Arrow's is true wherever ours is, and may be elsewhere. None stands for a part of which nothing can be said.
"""

import math
import operator
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tallgrass.data.dates import CALENDAR, MICROSECONDS_A_DAY, TICKS_A_DAY, days_of
from tallgrass.data.expressions.tree import EQUALITIES, ORDERS, Node, both, either, negation

_MOST_LISTED = 200


def translate_filter(node: Node, fields: Mapping[str, str], schema: Any) -> Any:
    """`fields` has the names in the schema of the columns that are in it."""
    return _Translator(fields, schema).find_where(node, True)


class _Translator:
    def __init__(self, fields: Mapping[str, str], schema: Any) -> None:
        self._fields = {name: schema.field(field) for name, field in fields.items() if field in schema.names}

    def find_where(self, node: Node, truth: bool) -> Any:
        """Where it may be true, or may be false. With a missing value it is neither."""
        if node.calls(negation):
            return self.find_where(node.arguments[0], not truth)
        if node.calls(both, either):
            return _combine(
                [self.find_where(each, truth) for each in node.arguments], node.calls(both) == truth
            )
        if node.kind == "in" and 0 < len(node.value) <= _MOST_LISTED:
            sign = np.equal if truth else np.not_equal
            return _combine([self._compare(node.arguments[0], sign, each) for each in node.value], not truth)
        if node.kind == "column":
            return self._compare(node, np.not_equal if truth else np.equal, Node("number", 0.0))
        if not node.calls(*EQUALITIES, *ORDERS):
            return None
        (left, right), flip = node.arguments, -1 if node.arguments[0].kind in ("number", "text") else 1
        left, right = (left, right)[::flip]
        return self._compare(left, lambda one, other: node.value(flip * one, other) == truth, right)

    def _compare(self, node: Node, sign: Callable[[int, int], Any], literal: Node) -> Any:
        """`sign` says of -1, 0 and 1, against 0, whether values below, at and above the literal count."""
        below, at, above = (bool(sign(each, 0)) for each in (-1, 0, 1))
        try:
            if literal.kind == "text":
                return self._compare_text(node, literal.value, at)
            bounds = self._find_bounds(node, literal.value) if literal.kind == "number" else None
        except (ValueError, OverflowError, pa.ArrowException):
            return None
        if bounds is None:
            return None
        value, low, high = bounds
        if below and above:
            return (value < low) | (value >= high)
        ends = [value >= (low if at else high)] * (not below) + [value < (high if at else low)] * (not above)
        return _combine(ends, True)

    def _compare_text(self, node: Node, text: str, is_equal: bool) -> Any:
        field = self._find_field(node)
        # Other text, and times, have several spellings.
        if field is None or not _is_string(field.type) or not text.isascii() or text[4:5] == "-":
            return None
        value = pc.field(field.name)
        if not is_equal:
            return value != text
        # Spaces around a value don't count.
        text = text.strip(" \t\r\n")
        return ((value >= text) & (value < f"{text}!")) | (value < "!")

    def _find_bounds(self, node: Node, number: float) -> tuple[Any, Any, Any] | None:
        """A value, and the range of it over which the node equals the number, without its upper end."""
        low, high = math.ceil(number), math.floor(number) + 1
        if node.kind == "calendar" and node.value is CALENDAR["year"]:
            first, stop = (days_of(datetime(year, 1, 1), False) for year in (low, high))
            return self._bound_dates(node.arguments[0], first, stop)
        if node.calls(np.floor):
            return self._bound_dates(node.arguments[0], low, high)
        if node.kind == "column" and node.value.kind == "date":
            return self._bound_dates(node, number, number + 1 / MICROSECONDS_A_DAY)
        field = self._find_field(node)
        if field is not None and field.type in (pa.float32(), pa.float64()):
            value = field.type.to_pandas_dtype()(number)
            return pc.field(field.name), pa.scalar(value), pa.scalar(np.nextafter(value, type(value)(np.inf)))
        if field is not None and pa.types.is_boolean(field.type):
            return pc.field(field.name).cast(pa.int64()), low, high
        whole = self._translate_whole(node)
        if whole is None or abs(number) >= 2**53:
            return None
        kind = pa.int64() if field is None else field.type
        return whole, pa.scalar(low, kind), pa.scalar(high, kind)

    def _bound_dates(self, node: Node, first: float, stop: float) -> tuple[Any, Any, Any] | None:
        if (value := self._translate_date(node)) is None:
            return None
        kind = self._fields[node.value.name].type
        kind = pa.timestamp("us") if _is_string(kind) else kind
        unit = "D" if pa.types.is_date32(kind) else getattr(kind, "unit", "ms")
        microseconds = (round(each * MICROSECONDS_A_DAY) for each in (first, stop))
        low, high = (-(-each * TICKS_A_DAY[unit] // TICKS_A_DAY["us"]) for each in microseconds)
        return value, pa.scalar(low, kind), pa.scalar(high, kind)

    def _translate_date(self, node: Node) -> Any:
        field = self._find_field(node)
        if field is None or node.value.kind != "date" or node.value.pattern:
            return None
        if _is_string(field.type):  # As in the name of a partition.
            return pc.field(field.name).cast(pa.timestamp("us"))
        # A clock that is set back would put its times out of order.
        is_in_order = node.value.utc or getattr(field.type, "tz", None) in (None, "UTC")
        return pc.field(field.name) if is_in_order and pa.types.is_temporal(field.type) else None

    def _translate_whole(self, node: Node) -> Any:
        """Arrow computes these for a partition."""
        if node.kind == "number":
            return pc.scalar(int(node.value)) if float(node.value).is_integer() else None
        if node.kind == "calendar" and (date := self._translate_date(node.arguments[0])) is not None:
            name = next(name for name, function in CALENDAR.items() if function is node.value)
            return getattr(pc, "day_of_week" if name == "weekday" else name)(date)
        if (field := self._find_field(node)) is not None:
            is_whole = node.value.kind == "number" and pa.types.is_integer(field.type)
            return pc.field(field.name) if is_whole else None
        if not node.calls(np.add, np.subtract, np.multiply, np.mod):
            return None
        one, other = map(self._translate_whole, node.arguments)
        if one is None or other is None:
            return None
        one, other = one.cast(pa.float64()), other.cast(pa.float64())
        if node.calls(np.mod):
            return one - pc.floor(one / other) * other
        return one + other if node.calls(np.add) else one - other if node.calls(np.subtract) else one * other

    def _find_field(self, node: Node) -> Any:
        return self._fields.get(node.value.name) if node.kind == "column" else None


def _is_string(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string())


def _combine(conditions: list[Any], needs_all: bool) -> Any:
    known = [each for each in conditions if each is not None]
    if not known or (len(known) < len(conditions) and not needs_all):
        return None
    return reduce(operator.and_ if needs_all else operator.or_, known)
