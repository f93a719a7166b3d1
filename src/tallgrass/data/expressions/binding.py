"""How an expression takes each of its columns: as numbers, as text or as dates."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

import numpy as np

from tallgrass.data.expressions.dates import DURATIONS, days_of, moment_of
from tallgrass.data.expressions.tree import EQUALITIES, ORDERS, Node
from tallgrass.data.naming import Place
from tallgrass.errors import InputError

_WHOLE_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:.*)?")


class Reading(NamedTuple):
    """A column, taken as "number", "text" or "date". A date may have a `form`, and go by UTC."""

    name: str
    kind: str
    form: str | None = None
    utc: bool = False


class Binder(NamedTuple):
    """Gives trees whose columns are `Reading`s, and refuses what would compare unlike things."""

    text: str
    place: Callable[[str], Place]

    def number(self, node: Node) -> Node:
        if node.kind == "column":
            source, at = self.place(node.value)
            if self._kind(node) == "text":
                raise InputError(f"{source.fault(at)} So {self.text!r:.80} can't compute with it.")
        if self._kind(node) != "number":
            raise self._unlike("takes a date or text for a number. Subtract a date, or take its year(x)")
        if node.kind in ("column", "number"):
            return Node("column", Reading(node.value, "number")) if node.kind == "column" else node
        if node.kind == "in":
            inner, *literals = self._alike([*node.arguments, *node.value], ordered=False)
            return Node("in", tuple(literals), (inner,))
        first, *others = node.arguments
        if node.calls(*EQUALITIES, *ORDERS):
            arguments = self._alike([first, *others], ordered=node.calls(*ORDERS))
        elif node.kind == "calendar":
            arguments = self._dates([first])
        elif node.calls(np.subtract) and self._kind(others[0]) != "number":
            return _rounded(node._replace(arguments=tuple(self._dates([first, *others]))))
        elif node.calls(np.isnan):
            arguments = self._alike([first], ordered=False)
        else:
            arguments = list(map(self.number, node.arguments))
        return node._replace(arguments=tuple(arguments))

    def _kind(self, node: Node) -> str:
        if node.kind == "column":
            source, at = self.place(node.value)
            return "date" if source.is_date(at) else "text" if source.fault(at) else "number"
        if node.calls(np.add, np.subtract):
            kinds = tuple(map(self._kind, node.arguments))
            is_moved = kinds == ("date", "number") or (node.calls(np.add) and kinds == ("number", "date"))
            return "date" if is_moved else "number"
        return node.kind if node.kind in ("text", "date") else "number"

    def _alike(self, sides: list[Node], ordered: bool) -> list[Node]:
        if not ordered and (digits := self._as_digits(sides)):
            return digits
        kinds = {self._kind(each) for each in sides if not self._is_unknown(each)} or {"number"}
        if "number" in kinds:
            if any(each.kind == "text" for each in sides):
                raise self._unlike(
                    "compares numbers with text. Leave out the quotation marks or, if the column has text "
                    "further down, pass where an array"
                )
            return list(map(self.number, sides))
        literals = [each.value for each in sides if each.kind == "text"]
        if ordered or "date" in kinds or (literals and all(map(_WHOLE_DATE.fullmatch, literals))):
            return self._dates(sides)
        return [
            each if each.kind == "text" else Node("column", Reading(each.value, "text")) for each in sides
        ]

    def _as_digits(self, sides: list[Node]) -> list[Node]:
        """Whole numbers that float64 would round, or that name categories, are compared as text."""
        columns = [each for each in sides if each.kind == "column"]
        numbers = [each.value for each in sides if each.kind == "number"]
        if len(columns) != 1 or not 0 < len(numbers) == len(sides) - 1:
            return []
        source, at = self.place(columns[0].value)
        is_long = any(isinstance(each, int) for each in numbers) and (source.exact(at) or source.pending)
        levels = source.level_order(at) if source.fault(at) else None
        if not (is_long or (levels and all(re.fullmatch(r"-?\d+", each) for each in levels))):
            return []
        column = Node("column", Reading(columns[0].value, "text"))
        return [
            column if each.kind == "column" else Node("text", str(each.value).removesuffix(".0"))
            for each in sides
        ]

    def _dates(self, sides: list[Node]) -> list[Node]:
        """A time that names its zone is compared in UTC, and any other by the column's own clock."""
        moments = [self._moment(each.value, None) for each in sides if each.kind == "text"]
        utc = any(each.tzinfo for each in moments) or sum(bool(each.columns()) for each in sides) > 1
        return [self._date(each, None, utc) for each in sides]

    def _date(self, node: Node, form: str | None, utc: bool) -> Node:
        if node.kind == "text":
            return Node("number", days_of(self._moment(node.value, form), utc))
        if node.kind == "date":
            form, is_whole = node.value
            if is_whole and re.search("%[HIMS]", form or ""):
                raise self._unlike("reads a time of day, which date would drop. Write datetime")
            inner = self._date(node.arguments[0], form, utc and not is_whole)
            return Node("call", np.floor, (inner,)) if is_whole else inner
        if self._kind(node) == "number" and not self._is_unknown(node):
            raise self._unlike("takes a number for a date")
        if node.kind == "column":
            return Node("column", Reading(node.value, "date", form, utc))
        moved = (
            self.number(each) if self._kind(each) == "number" else self._date(each, form, utc)
            for each in node.arguments
        )
        return _rounded(node._replace(arguments=tuple(moved)))

    def _is_unknown(self, node: Node) -> bool:
        source, at = self.place(node.value) if node.kind == "column" else (None, 0)
        return source is not None and source.is_unknown(at)

    def _moment(self, text: str, form: str | None) -> datetime:
        try:
            return moment_of(text, form)
        except ValueError as error:
            raise InputError(f"In {self.text!r:.80}, {text!r:.40} {error}") from None

    def _unlike(self, fault: str) -> InputError:
        return InputError(f"{self.text!r:.80} {fault}.")


def _rounded(days: Node) -> Node:
    return Node("call", DURATIONS["days"], (days,))
