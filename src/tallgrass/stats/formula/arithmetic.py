"""Arithmetic that was written among a formula's terms, where it has no effect."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from tallgrass.errors import InputError

_REMEDY = "Signs in a formula choose its terms. Put arithmetic in I(), as in I(a - b) or I(a ** 2)."
_POWERS, _PRODUCTS = ("**", "^"), ("*", ":", "/")


def require_no_arithmetic(tree: Any, available: Sequence[str], intercept: bool) -> None:
    """In formulaic's syntax tree. A dot stands for the `available` columns."""
    terms = tree.args[1]
    for fault in chain(_idle_removals(terms, available), _idle_powers(terms), _idle_ones(terms, intercept)):
        raise InputError(f"{fault}. {_REMEDY}")


def _idle_removals(terms: Any, available: Sequence[str]) -> Iterator[str]:
    tokens = [(node, is_removed) for node, is_removed in _nodes(terms) if not sign_of(node)]
    present = {"1", *(str(token) for token, is_removed in tokens if not is_removed)}
    if "." in _signs(terms):
        # A dot has already left out the weights and the like. So only another letter case is a typo.
        folded = {name.casefold() for name in available}
        names = (str(token) for token, _ in tokens if token.kind.value == "name")
        present |= {*available, *(name for name in names if name.casefold() not in folded)}
    for token, _ in tokens:
        if str(token) not in present:
            yield f"There is no term {token!s:.80} to take away"


def _idle_powers(terms: Any) -> Iterator[str]:
    for node, _ in _nodes(terms):
        if sign_of(node) in _POWERS + _PRODUCTS and "." not in _signs(node):
            names = [
                str(each) for each, _ in _nodes(node) if not sign_of(each) and each.kind.value != "value"
            ]
            if len(set(names)) == 1 and (names[1:] or sign_of(node) in _POWERS):
                yield f"A power of {names[0]:.80} is just that term"


def _idle_ones(terms: Any, intercept: bool) -> Iterator[str]:
    """The parser has written each 0 as - 1."""
    products = (node for node, _ in _nodes(terms) if sign_of(node) in _POWERS + _PRODUCTS)
    for part in [terms] if intercept else products:
        if any(is_removed and not sign_of(each) and str(each) == "1" for each, is_removed in _nodes(part)):
            yield "A - 1 or 0 takes the intercept away only outside brackets, with no + 1 after it"


def _nodes(tree: Any) -> Iterator[tuple[Any, bool]]:
    """Each with whether it is taken away. Without recursion, since a long sum is a deep tree."""
    pending = [(tree, False)]
    while pending:
        node, is_removed = pending.pop()
        yield node, is_removed
        for each in getattr(node, "args", ()):
            pending.append((each, is_removed or (sign_of(node) == "-" and each is node.args[-1])))


def sign_of(node: Any) -> str:
    return node.operator.symbol if hasattr(node, "operator") else ""


def _signs(tree: Any) -> list[str]:
    return [sign for node, _ in _nodes(tree) if (sign := sign_of(node))]
