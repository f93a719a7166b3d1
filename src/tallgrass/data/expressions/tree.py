"""An expression as a tree, and its value. What depends on a missing value is missing too, as in SQL."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.levels import codes_of, spell_level

LEARNT = ("center", "scale", "standardize")
EQUALITIES = (np.equal, np.not_equal)
ORDERS = (np.less, np.less_equal, np.greater, np.greater_equal)


class Node(NamedTuple):
    """`kind` is "column", "number", "text", "call", "in", "date", "calendar", "category" or one of `LEARNT`.

    The `value` of "in" is its literals, and that of "date" any format and whether to drop the time.
    """

    kind: str
    value: Any
    arguments: tuple["Node", ...] = ()

    def walk(self) -> Iterator["Node"]:
        yield self
        for argument in self.arguments:
            yield from argument.walk()

    def columns(self) -> list[Any]:
        return [node.value for node in self.walk() if node.kind == "column"]

    def learnt(self) -> dict[str, "Node"]:
        """What is centred or scaled, by the key of its mean and deviation."""
        return {node.value: node.arguments[0] for node in self.walk() if node.kind in LEARNT}

    def calls(self, *functions: Any) -> bool:
        return self.kind == "call" and self.value in functions

    @property
    def is_test(self) -> bool:
        """Whether its value is true or false."""
        return self.kind == "in" or self.calls(*EQUALITIES, *ORDERS, both, either, negation, np.isnan)

    def numeric_columns(self) -> Iterator[str]:
        """Those that are computed with, as opposed to being a category or compared with text."""
        beside = self.value if self.kind == "in" else self.arguments if self.calls(*EQUALITIES) else ()
        takes_text = self.kind == "category" or any(each.kind == "text" for each in beside)
        for argument in self.arguments:
            if argument.kind == "column" and not takes_text:
                yield argument.value
            yield from argument.numeric_columns()

    def evaluate(self, column: Callable[[Any], Any], moments: Mapping[str, tuple[float, float]]) -> Any:
        """Text comes as codes. A float32 column is compared in float32, and computed with in float64."""
        if self.kind == "column":
            return column(self.value)
        if self.kind in ("number", "text"):
            return float(self.value if self.kind == "number" else codes_of([spell_level(self.value)])[0])
        values = [argument.evaluate(column, moments) for argument in self.arguments]
        if self.kind == "in":
            literals = [each.evaluate(column, moments) for each in self.value]
            return _known(np.isin(values[0], np.array(literals, np.result_type(values[0]))), *values)
        if self.calls(*EQUALITIES, *ORDERS):
            return _known(self.value(*values), *values)
        if self.kind in ("call", "calendar"):
            return np.asarray(self.value(*(np.asarray(each, np.float64) for each in values)), np.float64)
        if self.kind == "category":
            return values[0]
        mean, deviation = moments[self.value]
        return values[0] - mean if self.kind == "center" else (values[0] - mean) / deviation


def both(one: Any, other: Any) -> Any:
    return np.where((one == 0) | (other == 0), 0.0, _known(True, one, other))


def either(one: Any, other: Any) -> Any:
    return np.where((np.abs(one) > 0) | (np.abs(other) > 0), 1.0, _known(False, one, other))


def negation(value: Any) -> Any:
    return _known(value == 0, value)


def choice(condition: Any, one: Any, other: Any) -> Any:
    return _known(np.where(condition, one, other), condition)


def _known(result: Any, *operands: Any) -> Any:
    return np.where(np.isnan(operands[0]) | np.isnan(operands[-1]), np.nan, result)
