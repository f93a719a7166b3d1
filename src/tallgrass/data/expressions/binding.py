"""How an expression takes each of its columns: as numbers, as text or as dates."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

import numpy as np

from tallgrass.data.dates import DURATIONS, DateFormat, days_of, parse_date
from tallgrass.data.expressions.tree import EQUALITIES, ORDERS, Node
from tallgrass.data.names import Place
from tallgrass.data.source import Column, is_pending
from tallgrass.errors import InputError

_WHOLE_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:.*)?")


class Reading(NamedTuple):
    """A column, taken as "number", "text" or "date". A date may have a `pattern`, and go by UTC."""

    name: str
    kind: str
    pattern: str | None = None
    utc: bool = False


class Binder(NamedTuple):
    """Gives trees whose columns are `Reading`s, and refuses what would compare unlike things.

    `compared_times` gets the columns that meet in UTC, and whether a time that names its zone is among them.
    """

    text: str
    places: Mapping[str, Place]
    compared_times: list[tuple[list[str], bool]]

    def bind_number(self, node: Node) -> Node:
        if node.kind == "column" and self._kind(node) == "text":
            raise InputError(f"{self._column(node).fault} So {self.text!r:.80} can't compute with it.")
        if self._kind(node) != "number":
            raise self._refuse("takes a date or text for a number. Subtract a date, or take its year(x)")
        if node.kind in ("column", "number"):
            return Node("column", Reading(node.value, "number")) if node.kind == "column" else node
        if node.kind == "in":
            inner, *literals = self._bind_alike([*node.arguments, *node.value], ordered=False)
            return Node("in", tuple(literals), (inner,))
        first, *others = node.arguments
        if node.calls(*EQUALITIES, *ORDERS):
            arguments = self._bind_alike([first, *others], ordered=node.calls(*ORDERS))
        elif node.kind == "calendar":
            arguments = self._bind_dates([first])
        elif node.calls(np.subtract) and self._kind(others[0]) != "number":
            return _round_days(node._replace(arguments=tuple(self._bind_dates([first, *others]))))
        elif node.calls(np.isnan):
            arguments = self._bind_alike([first], ordered=False)
        else:
            arguments = list(map(self.bind_number, node.arguments))
        return node._replace(arguments=tuple(arguments))

    def _column(self, node: Node) -> Column:
        source, at = self.places[node.value]
        return source.schema.column(at)

    def _kind(self, node: Node) -> str:
        if node.kind == "column":
            column = self._column(node)
            return "date" if column.kind == "date" else "text" if column.fault else "number"
        if node.calls(np.add, np.subtract):
            kinds = tuple(map(self._kind, node.arguments))
            is_moved = kinds == ("date", "number") or (node.calls(np.add) and kinds == ("number", "date"))
            return "date" if is_moved else "number"
        return node.kind if node.kind in ("text", "date") else "number"

    def _bind_alike(self, sides: list[Node], ordered: bool) -> list[Node]:
        if not ordered and (digits := self._bind_digits(sides)):
            return digits
        kinds = {self._kind(each) for each in sides if not self._is_unknown(each)} or {"number"}
        if "number" in kinds:
            if any(each.kind == "text" for each in sides):
                raise self._refuse(
                    "compares text with a column of numbers, or one without rows. Leave out the quotation "
                    "marks or, if the column has text further down, pass where an array"
                )
            return list(map(self.bind_number, sides))
        literals = [each.value for each in sides if each.kind == "text"]
        if ordered or "date" in kinds or (literals and all(map(_WHOLE_DATE.fullmatch, literals))):
            return self._bind_dates(sides)
        return [
            each if each.kind == "text" else Node("column", Reading(each.value, "text")) for each in sides
        ]

    def _bind_digits(self, sides: list[Node]) -> list[Node]:
        """Whole numbers that float64 would round, or that name categories, are compared as text."""
        columns = [each for each in sides if each.kind == "column"]
        numbers = [each.value for each in sides if each.kind == "number"]
        if len(columns) != 1 or not 0 < len(numbers) == len(sides) - 1:
            return []
        column, source = self._column(columns[0]), self.places[columns[0].value][0]
        is_long = any(isinstance(each, int) for each in numbers) and (
            column.is_whole or column.spelling or is_pending(source)
        )
        levels = column.levels() if column.levels else None
        if not (is_long or (levels and all(re.fullmatch(r"-?\d+", each) for each in levels))):
            return []
        text = Node("column", Reading(columns[0].value, "text"))
        return [
            text if each.kind == "column" else Node("text", str(each.value).removesuffix(".0"))
            for each in sides
        ]

    def _bind_dates(self, sides: list[Node]) -> list[Node]:
        """Times of two columns, or beside one that names its zone, meet in UTC. A day has no zone."""
        names_zone = any(self._names_zone(each, None) for each in sides)
        names = list(dict.fromkeys(name for each in sides for name in self._find_dates(each)))
        utc = (names_zone or len(names) > 1) and not any(map(self._has_days, sides))
        if utc:
            self.compared_times.append((names, names_zone))
        return [self._bind_date(each, None, utc) for each in sides]

    def _names_zone(self, node: Node, pattern: str | None) -> bool:
        if node.kind == "text":
            return self._parse(node.value, pattern).tzinfo is not None
        if node.kind == "date":
            return not node.value[1] and self._names_zone(node.arguments[0], node.value[0])
        return any(self._names_zone(each, pattern) for each in node.arguments if self._kind(each) != "number")

    def _find_dates(self, node: Node) -> list[str]:
        """The columns that a date is of, without those of numbers that move it."""
        if node.kind == "column":
            return [node.value] if self._kind(node) != "number" or self._is_unknown(node) else []
        moved = (each for each in node.arguments if each.kind == "column" or self._kind(each) != "number")
        return [name for each in moved for name in self._find_dates(each)]

    def _has_days(self, node: Node) -> bool:
        """Whether it is the days of a column, without their times."""
        if node.kind == "column":
            return self._kind(node) == "date" and not self._column(node).has_time
        if node.kind == "date" and node.value[1]:
            return bool(node.columns())
        return any(self._has_days(each) for each in node.arguments if self._kind(each) != "number")

    def _bind_date(self, node: Node, pattern: str | None, utc: bool) -> Node:
        if node.kind == "text":
            return Node("number", days_of(self._parse(node.value, pattern), utc))
        if node.kind == "date":
            pattern, is_whole = node.value
            if is_whole and re.search("%[HIMS]", pattern or ""):
                raise self._refuse("reads a time of day, which date would drop. Write datetime")
            inner = self._bind_date(node.arguments[0], pattern, utc and not is_whole)
            if is_whole and inner.kind == "number":
                return Node("number", float(np.floor(inner.value)))
            return Node("call", np.floor, (inner,)) if is_whole else inner
        if self._kind(node) == "number" and not self._is_unknown(node):
            raise self._refuse("takes a number for a date")
        if node.kind == "column":
            return Node("column", Reading(node.value, "date", pattern, utc))
        moved = (
            self.bind_number(each) if self._kind(each) == "number" else self._bind_date(each, pattern, utc)
            for each in node.arguments
        )
        return _round_days(node._replace(arguments=tuple(moved)))

    def _is_unknown(self, node: Node) -> bool:
        """Whether only parsing will tell what the column holds."""
        return node.kind == "column" and self._column(node).kind == "empty" and not self._column(node).fault

    def _parse(self, text: str, pattern: str | None) -> datetime:
        try:
            return parse_date(text, DateFormat(pattern))
        except ValueError as error:
            raise InputError(f"In {self.text!r:.80}, {text!r:.40} {error}") from None

    def _refuse(self, fault: str) -> InputError:
        return InputError(f"{self.text!r:.80} {fault}.")


def _round_days(days: Node) -> Node:
    return Node("call", DURATIONS["days"], (days,))
