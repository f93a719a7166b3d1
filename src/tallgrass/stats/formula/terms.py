"""Formulas, parsed by formulaic into terms whose factors are checked expressions."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from tallgrass.data.expressions.parsing import parse_factor, quoted_column
from tallgrass.engine.results import record
from tallgrass.errors import InputError

_EXAMPLE = 'Write it as in "y ~ a + b", with backticks around a name that has spaces or signs.'
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_TOKENS = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`|.""", re.DOTALL)
OFFSET = "offset"
_MOST_CHARACTERS = 100_000
_MOST_PRODUCTS = 20_000
_REMEDY = "Signs in a formula choose its terms. Put arithmetic in I(), as in I(a - b) or I(a ** 2)."
_POWERS, _PRODUCTS = ("**", "^"), ("*", ":", "/")


@record("stats.Formula")
class Formula(NamedTuple):
    """Each term lists the labels of its factors, and `expressions` has the expression of each label."""

    response: str
    terms: list[list[str]]
    expressions: dict[str, str]
    intercept: bool

    @property
    def predictor_columns(self) -> list[str]:
        return self._columns([label for term in self.terms for label in term])

    @property
    def response_columns(self) -> list[str]:
        return self._columns([self.response])

    @property
    def category_columns(self) -> list[str]:
        """Those that stand only in C(), and so need not be numbers."""
        nodes = [parse_factor(self.expressions[label]) for term in self.terms for label in term]
        are_bare = [each.kind == "category" and each.arguments[0].kind == "column" for each in nodes]
        others = (each for each, is_bare in zip(nodes, are_bare, strict=True) if not is_bare)
        computed = {*(name for each in others for name in each.columns()), *self.response_columns}
        return [name for name in self.predictor_columns if name not in computed]

    def spread(self, elements_of: Callable[[str], list[str]]) -> "Formula":
        """With a term for each element, where a predictor is a column of lists."""
        nodes = {label: parse_factor(self.expressions[label]) for term in self.terms for label in term}
        lists = {
            label: found
            for label, node in nodes.items()
            if node.kind == "column" and (found := elements_of(node.value))
        }
        if not lists:
            return self
        choices = [[lists.get(label, [label]) for label in term] for term in self.terms]
        if sum(math.prod(map(len, term)) for term in choices) > _MOST_PRODUCTS:
            raise InputError(
                f"The formula's lists multiply out to over {_MOST_PRODUCTS:,} terms. Write fewer."
            )
        terms = dict.fromkeys(each for term in choices for each in itertools.product(*term))
        expressions = {
            label: each
            for label, each in self.expressions.items()
            if label not in lists or label == self.response
        }
        expressions |= {name: quoted_column(name) for names in lists.values() for name in names}
        return self._replace(terms=list(map(list, terms)), expressions=expressions)

    def _columns(self, labels: list[str]) -> list[str]:
        found = (parse_factor(self.expressions[label]).columns() for label in labels)
        return list(dict.fromkeys(name for names in found for name in names))


def is_offset(label: str) -> bool:
    return label.startswith(f"{OFFSET}(")


def is_indicators(expression: str) -> bool:
    """Whether it is fixest's i()."""
    return expression.startswith("i(")


def parse_sides(text: str, available: Sequence[str] = ()) -> tuple[list[str], Formula]:
    """The labels of all the responses, of which the formula has the last."""
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    if len(text) > _MOST_CHARACTERS:
        raise InputError(
            f"The formula is past the limit of {_MOST_CHARACTERS:,} characters. Use a dot, or arrays."
        )
    parser = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.TWOSIDED)
    context = {"__formulaic_variables_available__": list(available)}
    try:
        tree = parser.get_ast(text := _compute_response(text), context=context)
        if _products(tree, len(available)) > _MOST_PRODUCTS:
            raise InputError(
                f"The formula multiplies out to over {_MOST_PRODUCTS:,} terms. Write fewer interactions."
            )
        sides: Any = parser.get_terms(text, context=context)
    except (FormulaicError, SyntaxError, RecursionError, MemoryError) as error:
        reason = _COLOURS.sub("", str(error)).partition("\n")[0].rstrip(".")
        raise InputError(f"The formula {text!r:.200} can't be read: {reason}. {_EXAMPLE}") from None
    responses = [factor for term in getattr(sides, "lhs", ()) for factor in term.factors]
    if (
        not responses
        or any(is_indicators(each.expr) for each in responses)
        or any(len(term.factors) > 1 for term in sides.lhs)
    ):
        raise InputError(f"The formula {text!r} needs exactly one response before its ~. {_EXAMPLE}")
    terms = sorted((term.factors for term in sides.rhs if term != "1"), key=len)
    expressions = {
        factor.expr: quoted_column(factor.expr) if factor.eval_method.value == "lookup" else factor.expr
        for factors in (responses, *terms)
        for factor in factors
    }
    expressions |= {
        label: f"I{label.removeprefix(OFFSET)}" for label in expressions if is_offset(expressions[label])
    }
    crossed = {label: _split_indicators(each) for label, each in expressions.items() if is_indicators(each)}
    expressions = {label: each for label, each in expressions.items() if label not in crossed}
    expressions |= {label: each for own in crossed.values() for label, each in own.items()}
    for expression in expressions.values():
        parse_factor(expression)
    intercept = len(terms) < len(sides.rhs)
    require_no_arithmetic(tree, available, intercept)
    labels = [
        [label for each in factors for label in crossed.get(each.expr, [each.expr])] for factors in terms
    ]
    formula = Formula(responses[-1].expr, labels, expressions, intercept)
    return [each.expr for each in responses], formula


def split_at(text: str, sign: str) -> list[str]:
    """At the signs that are outside brackets and quotes."""
    cuts, depth = [-1], 0
    for token in _TOKENS.finditer(text) if sign in text else ():
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if token[0] == sign and not depth:
            cuts.append(token.start())
    return [text[start + 1 : stop] for start, stop in zip(cuts, [*cuts[1:], len(text)], strict=True)]


def _split_indicators(text: str) -> dict[str, str]:
    """The factors of i(f, x, ref), by their labels: f with any reference, and any x."""
    first, *others = (each.strip() for each in split_at(text[2:-1], ","))
    named = [each for each in others if split_at(each, "=")[1:] and not split_at(each, "=")[2:]]
    others = [each for each in others if each not in named]
    category = f"i({', '.join([first, *(f'ref={each}' for each in others[1:]), *named])})"
    factors = {category: category}
    for each in others[:1]:
        factors[node.value if (node := parse_factor(each)).kind == "column" else each] = each
    return factors


def _compute_response(text: str) -> str:
    """Before the ~, signs compute, as in R. Only + lists several responses."""
    left, *right = split_at(text, "~")
    responses = split_at(left, "+")
    computes = [any(split_at(each, sign)[1:] for sign in "-*/^") for each in responses]
    is_bracketed = left.strip().startswith("(") and not computes[0]
    if not right or not (any(computes) or is_bracketed):
        return text
    if responses[1:] or (is_bracketed and "+" in left):
        raise InputError(
            f"{left.strip()!r:.80} could be one response or several. For one, write I({left.strip():.80}); "
            "for several, put the arithmetic of each in I(), and + between them."
        )
    if not computes[0] and not re.search(r"[-*/^]", left):
        return text
    arithmetic = "".join("**" if token == "^" else token for token in _TOKENS.findall(left.strip()))
    return "~".join([f"I({arithmetic}) ", *right])


def _products(tree: Any, dot: int) -> float:
    """At most how many terms multiplying out makes on the way, which could take for ever."""
    pending, count = [tree], 0.0
    while pending:
        node = pending.pop()
        symbol = sign_of(node)
        if symbol in ("**", "^"):
            power = str(getattr(node.args[1], "token", ""))
            count += min(_products(node.args[0], dot) + 1, 1e9) ** min(
                int(power) if power.isdecimal() else 1, 20
            )
        elif symbol in (":", "*", "/", "in"):
            left, right = (_products(each, dot) for each in node.args)
            count += left * right + (left + right) * (symbol != ":")
        elif symbol and symbol != ".":
            pending.extend(node.args)
        else:
            count += dot if symbol else 1
    return count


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
