"""Formulas of plain columns. They are parsed, never evaluated, so a formula can't run code."""

import re
from typing import NamedTuple

from formulaic.errors import FormulaicError  # type: ignore[import-untyped, unused-ignore]
from formulaic.parser import DefaultFormulaParser  # type: ignore[import-untyped, unused-ignore]
from formulaic.parser.types import Factor, Term  # type: ignore[import-untyped, unused-ignore]

from tallgrass.errors import InputError

_EXAMPLE = 'Write it as in "y ~ a + b", with backticks around a name that has spaces or signs.'
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Formula(NamedTuple):
    response: str
    predictors: list[str]
    intercept: bool


def parse_formula(text: str) -> Formula:
    parser = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.TWOSIDED)
    try:
        _refuse_expansion(text, parser)
        sides = parser.get_terms(text)
    except (FormulaicError, SyntaxError) as error:
        reason = _COLOURS.sub("", str(error)).partition("\n")[0].rstrip(".")
        raise InputError(f"The formula {text!r} can't be read: {reason}. {_EXAMPLE}") from None
    responses = list(getattr(sides, "lhs", ()))
    if len(responses) != 1:
        raise InputError(f"The formula {text!r} needs exactly one column before its ~. {_EXAMPLE}")
    terms = list(sides.rhs)
    predictors = [_column(text, term) for term in terms if not _is_intercept(term)]
    return Formula(_column(text, responses[0]), predictors, any(map(_is_intercept, terms)))


def _refuse_expansion(text: str, parser: DefaultFormulaParser) -> None:
    """Products are refused before they are multiplied out, which could take for ever."""
    for token in parser.get_tokens(text):
        if token.kind is token.Kind.OPERATOR and token.token.strip("~+-"):
            raise _not_plain(text, token.token)


def _is_intercept(term: Term) -> bool:
    return [(factor.expr, factor.eval_method) for factor in term.factors] == [
        ("1", Factor.EvalMethod.LITERAL)
    ]


def _column(text: str, term: Term) -> str:
    if [factor.eval_method for factor in term.factors] != [Factor.EvalMethod.LOOKUP]:
        raise _not_plain(text, str(term))
    return str(term.factors[0].expr)


def _not_plain(text: str, part: str) -> InputError:
    return InputError(
        f"The formula {text!r} has {part!r}, but only plain columns joined by + are supported. Compute "
        "transforms, products and indicators as columns first, and put backticks around a name with signs."
    )
