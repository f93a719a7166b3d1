"""From the text of an expression to its tree. Nothing is evaluated but through this."""

import ast
import io
import itertools
import re
import tokenize
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from tallgrass.data.dates import CALENDAR, DURATIONS
from tallgrass.data.expressions.tree import LEARNT, ORDERS, Node, both, choice, either, negation
from tallgrass.data.levels import spell_level
from tallgrass.data.source import EXACT_BELOW
from tallgrass.errors import InputError

_UNARY = "abs ceil cos exp expm1 floor log log10 log1p log2 sign sin sqrt square tan tanh"
_FUNCTIONS: dict[str, Any] = {
    "I": np.positive,
    **{name: getattr(np, name) for name in (*_UNARY.split(), "maximum", "minimum", "power")},
    "clip": np.clip,
    "isna": np.isnan,
    "where": choice,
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
    ast.BitAnd: both,
    ast.BitOr: either,
    ast.And: both,
    ast.Or: either,
    ast.Not: negation,
}
# As R's Solar.R, or an element of a list. np.pi is no column.
_COMPOUND_NAME = re.compile(r"(?!np\.|numpy\.)[^\W\d]\w*(\.[^\W_]\w*)*(\[\d+\])?")
_TREATMENTS = ("Treatment", "contr.treatment")
_WORDS = {"&": " and ", "|": " or ", "~": " not "}
_MOST_DEPTH, _MOST_CHARACTERS = 300, 1_000_000


def quoted_column(name: str) -> str:
    return f"Q({name!r})"


@lru_cache(maxsize=1 << 8)
def parse_expression(text: str) -> Node:
    """That of `where` or `assign`. As in pandas, & | ~ are the words and, or, not."""
    with _refusing(
        f"{text!r:.80} can't be read. Write it as in a / b, or a > 0 and b == 'text', with backticks "
        "around a name that has spaces or signs."
    ):
        node = _node(ast.parse(f"({_to_python(text, _WORDS)})", mode="eval").body)
    if node.learnt():
        raise InputError(
            f"{text!r:.80} needs a mean of all the rows. Take that from describe, or use a formula."
        )
    return node


@lru_cache(maxsize=1 << 14)
def parse_factor(text: str) -> Node:
    """That of a formula. It is also the check of a stored one."""
    with _refusing(f"{text!r:.80} in the formula can't be read. Write it as in log(x) or I(a * b)."):
        match tree := ast.parse(_to_python(text, {}), mode="eval").body:
            case ast.Call(ast.Name("C"), [inner], []):
                node = Node("category", None, (_node(inner),))
            case ast.Call(ast.Name("C"), [inner, ast.Call(name, given, named)], []) if (
                ast.unparse(name) in _TREATMENTS and len(given) + len(named) == 1
            ):
                reference = ast.literal_eval(given[0] if given else named[0].value)
                node = Node("category", spell_level(str(reference)), (_node(inner),))
            case ast.Call(ast.Name("i"), [inner], [] | [ast.keyword("ref")] as named):
                reference = spell_level(str(ast.literal_eval(named[0].value))) if named else None
                node = Node("category", reference, (_node(inner),))
            case _:
                node = _node(tree)
    if not node.columns():
        raise InputError(f"{text!r} in the formula uses no column. Write the formula as in y ~ a + b.")
    if any(_takes_dates(each) for each in node.walk()):
        raise InputError(
            f"{text!r} in the formula orders text or dates. Make it a column first, with assign."
        )
    if any(inner.learnt() for inner in node.learnt().values()):
        raise InputError(f"{text!r} in the formula centres or scales twice over. Do it once.")
    return node


def _to_python(text: str, words: Mapping[str, str]) -> str:
    """With a call for each name in backticks, and these words in place of their signs."""
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"An expression may have {_MOST_CHARACTERS:,} characters. Pass where an array.")
    line, source, start, depth = re.sub("[\r\n\f]", " ", text), list[str](), 0, 0
    while start < len(line):
        # Python knows no backticks, so it is started afresh after each pair, inside enough brackets.
        opening, stop = "(" * (depth + 1), len(line)
        for token in tokenize.generate_tokens(io.StringIO(f"{opening}{line[start:]})").readline):
            place = start + token.start[1] - len(opening)
            if token.type == tokenize.COMMENT:
                raise SyntaxError
            if token.string == "`":
                stop = line.index("`", place + 1) + 1
                source.append(quoted_column(text[place + 1 : stop - 1]))
                break
            if start <= place < len(line) and token.start[0] == 1:
                depth += (token.string in ("(", "[", "{")) - (token.string in (")", "]", "}"))
                source.append(words.get(token.string, token.string))
            if depth < 0:
                raise SyntaxError
        start = stop
    return " ".join(source).strip()


@contextmanager
def _refusing(message: str) -> Iterator[None]:
    """What Python's parser raises, as an error of the input."""
    try:
        yield
    except InputError:
        raise
    except (SyntaxError, tokenize.TokenError, ValueError, RecursionError, OverflowError, MemoryError):
        raise InputError(message) from None


def _takes_dates(node: Node) -> bool:
    orders_text = node.calls(*ORDERS) and any(each.kind == "text" for each in node.arguments)
    return orders_text or node.kind in ("date", "calendar")


def _node(tree: ast.expr, depth: int = 0, may_be_text: bool = False) -> Node:
    def inner(each: ast.expr, may_be_text: bool = False) -> Node:
        return _node(each, depth + 1, may_be_text)

    if depth > _MOST_DEPTH:
        raise InputError(f"An expression may nest {_MOST_DEPTH} deep at most. Take it in several steps.")
    match tree:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
            return Node("column", name)
        case ast.Attribute() | ast.Subscript() if _COMPOUND_NAME.fullmatch(name := ast.unparse(tree)):
            return Node("column", name)
        case ast.Constant(int() | float() as number):
            # A whole number keeps its digits, for an id that float64 would round.
            return Node("number", number if abs(float(number)) >= EXACT_BELOW else float(number))
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return Node("number", -inner(ast.Constant(number)).value)
        case ast.Constant(str(text)) if may_be_text:
            return Node("text", text)
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return Node("call", _OPERATORS[type(operator)], (inner(left), inner(right)))
        case ast.BoolOp(word, operands):
            return _joined(_OPERATORS[type(word)], list(map(inner, operands)))
        case ast.Compare(
            left, [ast.In() | ast.NotIn() as word], [ast.List(items) | ast.Tuple(items) | ast.Set(items)]
        ):
            literals = tuple(inner(item, True) for item in items)
            if {each.kind for each in literals} in (set(), {"number"}, {"text"}):
                among = Node("in", literals, (inner(left),))
                return among if isinstance(word, ast.In) else Node("call", negation, (among,))
        case ast.Compare(left, signs, others) if all(type(sign) in _OPERATORS for sign in signs):
            sides = [inner(each, True) for each in (left, *others)]
            # a > 1 & b < 2 would be a > (1 & b) < 2.
            if len(signs) == 1 or not any(each.calls(both, either) for each in sides):
                pairs = zip(signs, itertools.pairwise(sides), strict=True)
                return _joined(both, [Node("call", _OPERATORS[type(sign)], pair) for sign, pair in pairs])
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return Node("call", _OPERATORS[type(sign)], (inner(operand),))
        case ast.Call(ast.Name(name), [argument], []) if name in LEARNT:
            return Node(name, ast.unparse(argument), (inner(argument),))
        case ast.Call(ast.Name(name), [argument], []) if name in CALENDAR:
            return Node("calendar", CALENDAR[name], (inner(argument),))
        case ast.Call(ast.Name(name), [argument], []) if name in DURATIONS:
            return Node("call", DURATIONS[name], (inner(argument),))
        case ast.Call(ast.Name("date" | "datetime" as name), [argument], []):
            return Node("date", (None, name == "date"), (inner(argument, True),))
        case ast.Call(ast.Name("date" | "datetime" as name), [argument, ast.Constant(str(form))], []):
            return Node("date", (form, name == "date"), (inner(argument, True),))
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np" | "numpy"), name), given, []) if (
            name in _FUNCTIONS and len(given) == getattr(_FUNCTIONS[name], "nin", 3)
        ):
            return Node("call", _FUNCTIONS[name], tuple(map(inner, given)))
    raise InputError(
        f"A formula or an expression may not hold {ast.unparse(tree)!r:.80}. It takes arithmetic, "
        "with ** for a power, comparisons, and, or, not, x in [...], and the functions "
        f"{', '.join([*_FUNCTIONS, 'date', 'datetime', *CALENDAR, *DURATIONS])}. A formula also takes "
        "C(x), and for a mean or a deviation, center(x) or scale(x)."
    )


def _joined(word: Any, operands: list[Node]) -> Node:
    """As a balanced tree, so that a long run is not deep."""
    if len(operands) == 1:
        return operands[0]
    half = len(operands) // 2
    return Node("call", word, (_joined(word, operands[:half]), _joined(word, operands[half:])))
