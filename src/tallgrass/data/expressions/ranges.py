"""Whether a condition can hold in a run of rows, given the least and the greatest value of its columns."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tallgrass.data.expressions.dates import CALENDAR
from tallgrass.data.expressions.tree import Node, both, choice, either, negation

# Of a column, the least and the greatest value in each run. NaN where that is not known.
Extremes = Callable[[Any], Any]


def may_hold(node: Node, extremes: Extremes) -> Any:
    with np.errstate(all="ignore"):
        return _possible(node, extremes)[0]


def _possible(node: Node, extremes: Extremes) -> tuple[Any, Any]:
    """Whether it may be true, and whether false. With a missing value it is neither."""
    if node.calls(negation):
        return _possible(node.arguments[0], extremes)[::-1]
    if node.calls(both, either):
        (yes, no), (also_yes, also_no) = (_possible(each, extremes) for each in node.arguments)
        return (yes & also_yes, no | also_no) if node.calls(both) else (yes | also_yes, no & also_no)
    if node.kind == "in":
        low, high = _range(node.arguments[0], extremes)
        listed = np.sort(np.array([each.evaluate(extremes, {}) for each in node.value], np.result_type(low)))
        meets = np.searchsorted(listed, low) < np.searchsorted(listed, high, "right")
        return meets | np.isnan(low + high), np.logical_not(meets & (low == high))
    if not node.is_test or node.calls(np.isnan):
        low, high = _range(node, extremes)
        return np.logical_not((low == 0) & (high == 0)), np.logical_not((low > 0) | (high < 0))
    (low, high), (other_low, other_high) = (_range(each, extremes) for each in node.arguments)
    # Negated, so that an unknown end leaves all open.
    below, above = np.logical_not(low >= other_high), np.logical_not(high <= other_low)
    same = np.logical_not((low > other_high) | (high < other_low))
    outcomes = [(can, node.value(sign, 0)) for sign, can in ((-1, below), (0, same), (1, above))]
    yes, no = (sum(can for can, holds in outcomes if holds == wanted) > 0 for wanted in (True, False))
    return yes, no


def _range(node: Node, extremes: Extremes) -> tuple[Any, Any]:
    if node.kind == "column":
        low, high = extremes(node.value)
        return low, high
    if node.calls(np.floor) or (node.kind == "calendar" and node.value is CALENDAR["year"]):
        low, high = _range(node.arguments[0], extremes)
        return node.value(low), node.value(high)
    # These give a missing value an answer of its own, of which the extremes say nothing.
    if any(each.calls(np.isnan, choice, both, either, np.power) for each in node.walk()):
        return np.float64(np.nan), np.float64(np.nan)

    def constant(column: Any) -> Any:
        low, high = extremes(column)
        return np.where(low == high, low, np.nan).astype(low.dtype)

    value = node.evaluate(constant, {})
    return value, value
