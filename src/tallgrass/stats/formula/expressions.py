"""The arithmetic inside a formula. It is interpreted, never run as Python, and each row stands alone."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.coded import codes_of
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats

_UNARY = "abs ceil cos exp expm1 floor log log10 log1p log2 sign sin sqrt square tan tanh"
_FUNCTIONS: dict[str, Any] = {
    "I": np.positive,
    **{name: getattr(np, name) for name in (*_UNARY.split(), "maximum", "minimum", "power")},
}
_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
}
_LEARNT = ("center", "scale", "standardize")
# As R's Solar.R, or an element of a list. np.pi is no column.
_COMPOUND_NAME = re.compile(r"(?!np\.|numpy\.)[^\W\d]\w*(\.[^\W_]\w*)*(\[\d+\])?")
_TREATMENTS = ("Treatment", "contr.treatment")


class Node(NamedTuple):
    """`kind` is "column", "number", "text", "call", "category" or one of those that are learnt."""

    kind: str
    value: Any
    arguments: tuple["Node", ...] = ()

    def walk(self) -> Iterator["Node"]:
        yield self
        for argument in self.arguments:
            yield from argument.walk()

    def columns(self) -> list[str]:
        return [node.value for node in self.walk() if node.kind == "column"]

    def learnt(self) -> dict[str, "Node"]:
        """What is centred or scaled, by the key of its mean and deviation."""
        return {node.value: node.arguments[0] for node in self.walk() if node.kind in _LEARNT}

    def numeric_columns(self) -> Iterator[str]:
        """Those that are computed with, as opposed to being a category or compared with text."""
        compares = self.kind == "call" and self.value in (np.equal, np.not_equal)
        compares_text = compares and any(each.kind == "text" for each in self.arguments)
        for argument in self.arguments:
            if argument.kind == "column" and self.kind != "category" and not compares_text:
                yield argument.value
            yield from argument.numeric_columns()

    def evaluate(self, column: Callable[[str], Floats], moments: Mapping[str, tuple[float, float]]) -> Any:
        if self.kind in ("column", "number", "text"):
            return column(self.value) if self.kind == "column" else self.value
        values = [argument.evaluate(column, moments) for argument in self.arguments]
        if self.kind == "call":
            return np.asarray(self.value(*values), np.float64)
        if self.kind == "category":
            return values[0]
        mean, deviation = moments[self.value]
        return values[0] - mean if self.kind == "center" else (values[0] - mean) / deviation


def quoted_column(name: str) -> str:
    return f"Q({name!r})"


@lru_cache(maxsize=1 << 14)
def parse_expression(text: str) -> Node:
    """Also the check of a stored formula, since nothing is evaluated but through this."""
    source = re.sub(
        r"""('[^']*'|"[^"]*")|`([^`]*)`""", lambda match: match[1] or quoted_column(match[2]), text
    )
    try:
        match tree := ast.parse(source.strip(), mode="eval").body:
            case ast.Call(ast.Name("C"), [inner], []):
                node = Node("category", None, (_node(inner),))
            case ast.Call(ast.Name("C"), [inner, ast.Call(name, given, named)], []) if (
                ast.unparse(name) in _TREATMENTS and len(given) + len(named) == 1
            ):
                reference = ast.literal_eval(given[0] if given else named[0].value)
                node = Node("category", str(reference), (_node(inner),))
            case _:
                node = _node(tree)
    except InputError:
        raise
    except (SyntaxError, ValueError, RecursionError, OverflowError, MemoryError):
        raise InputError(
            f"{text!r:.80} in the formula can't be read. Write it as in log(x) or I(a * b)."
        ) from None
    if not node.columns():
        raise InputError(f"{text!r} in the formula uses no column. Write the formula as in y ~ a + b.")
    if any(inner.learnt() for inner in node.learnt().values()):
        raise InputError(f"{text!r} in the formula centres or scales twice over. Do it once.")
    return node


def _node(tree: ast.expr, may_be_text: bool = False) -> Node:
    match tree:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
            return Node("column", name)
        case ast.Attribute() | ast.Subscript() if _COMPOUND_NAME.fullmatch(name := ast.unparse(tree)):
            return Node("column", name)
        case ast.Constant(int() | float() as number):
            return Node("number", float(number))
        case ast.Constant(str(text)) if may_be_text:
            return Node("text", float(codes_of([text])[0]))
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return Node("call", _OPERATORS[type(operator)], (_node(left), _node(right)))
        case ast.Compare(left, [comparison], [right]) if type(comparison) in _OPERATORS:
            equality = isinstance(comparison, ast.Eq | ast.NotEq)
            return Node("call", _OPERATORS[type(comparison)], (_node(left, equality), _node(right, equality)))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return Node("call", _OPERATORS[type(sign)], (_node(operand),))
        case ast.Call(ast.Name(name), [inner], []) if name in _LEARNT:
            return Node(name, ast.unparse(inner), (_node(inner),))
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np" | "numpy"), name), given, []) if (
            name in _FUNCTIONS and len(given) == _FUNCTIONS[name].nin
        ):
            return Node("call", _FUNCTIONS[name], tuple(map(_node, given)))
    raise InputError(
        f"A formula may not hold {ast.unparse(tree)!r:.80}. It takes arithmetic, comparisons, C(x) and the "
        f"functions {', '.join(_FUNCTIONS)}. For a mean or a deviation, use center(x) or scale(x)."
    )
