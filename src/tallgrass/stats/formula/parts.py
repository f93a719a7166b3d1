"""fixest's formulas: "y ~ controls + offset(t) | effects | endogenous ~ instruments"."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tallgrass.data.expressions.parsing import parse_factor
from tallgrass.engine.results import record
from tallgrass.errors import InputError
from tallgrass.stats.formula.design import Design
from tallgrass.stats.formula.learning import expand_terms
from tallgrass.stats.formula.terms import OFFSET, Formula, is_offset, parse_sides, split_at

CONTROL, ENDOGENOUS, INSTRUMENT, RESPONSE = "control", "endogenous", "instrument", "response"
_EXAMPLE = 'Write it as in "y ~ a | firm + year", or with instruments "y ~ a | firm | x ~ z".'
_MOST_EFFECTS = 32


@record("stats.Parts")
class Parts(NamedTuple):
    """The `formula` has the terms of all the parts, and `kinds` says of which each is.

    Each of the `effects` is the columns whose combinations are its levels.
    """

    formula: Formula
    kinds: list[str]
    effects: list[list[str]]
    has_bar: bool

    @property
    def is_plain(self) -> bool:
        return not self.has_bar and set(self.kinds) <= {CONTROL}

    def spread(self, elements_of: Callable[[str], list[str]]) -> "Parts":
        whole = self.formula.spread(elements_of)
        if whole is self.formula or self.is_plain:
            return self._replace(
                formula=whole, kinds=self.kinds if whole is self.formula else [CONTROL] * len(whole.terms)
            )
        kinds = {
            tuple(each): kind
            for term, kind in zip(self.formula.terms, self.kinds, strict=True)
            for each in self.formula._replace(terms=[term]).spread(elements_of).terms
        }
        return self._replace(formula=whole, kinds=[kinds[tuple(term)] for term in whole.terms])

    def order_columns(self, design: Design) -> tuple[Design, list[str]]:
        """By their kinds, which it gives too. A part's categories leave out only what the controls span."""
        if design.formula is None or set(self.kinds) <= {CONTROL}:
            return design, self.kinds if design.formula is None else [CONTROL] * design.width

        def blocks_with(*kinds: str) -> list[list[tuple[str, bool]]]:
            terms = [
                term
                for kind in kinds
                for term, own in zip(self.formula.terms, self.kinds, strict=True)
                if own == kind
            ]
            return expand_terms(
                self.formula._replace(terms=terms),
                design.levels.keys() & {label for term in terms for label in term},
            )

        found = {CONTROL: blocks_with(CONTROL)}
        for kind in (OFFSET, ENDOGENOUS, INSTRUMENT, RESPONSE):
            found[kind] = blocks_with(CONTROL, kind)[len(found[CONTROL]) :] if kind in self.kinds else []
        kinds = [
            kind
            for kind, blocks in found.items()
            for block in blocks
            for _ in range(design.block_width(block))
        ]
        return design._replace(blocks=[block for blocks in found.values() for block in blocks]), kinds


def parse_parts(text: str, available: Sequence[str] = ()) -> Parts:
    """A dot stands for the `available` columns that have no other part."""
    if random := split_random_terms(text)[1]:
        raise InputError(
            f"({random[0]:.80}) is a random effect, which mixed fits. For a fixed effect of each level, "
            'write the group after a bar, as in "y ~ a | firm".'
        )
    first, *others = split_at(text, "|")
    stages = [each for each in others[-1:] if len(split_at(each, "~")) > 1]
    if len(others) - len(stages) > 1 or not all(each.strip() for each in others):
        raise InputError(f"The formula {text!r:.200} can't be read. {_EXAMPLE}")
    effects = _effects(others[0]) if len(others) > len(stages) else []
    more, expressions = list[tuple[list[str], str]](), dict[str, str]()
    for stage in stages:
        for side, kind in zip(split_at(stage, "~")[:2], (ENDOGENOUS, INSTRUMENT), strict=True):
            own = parse_sides(f"`{kind}` ~ {side}")[1]
            if not own.terms or len(split_at(stage, "~")) > 2 or any(map(is_offset, own.expressions)):
                raise InputError(f"The formula {text!r:.200} can't be read. {_EXAMPLE}")
            more += [(term, kind) for term in own.terms]
            expressions |= {label: own.expressions[label] for term in own.terms for label in term}
    taken = {
        *(name for each in effects for name in each),
        *(name for each in expressions.values() for name in parse_factor(each).columns()),
    }
    responses, formula = parse_sides(first, [name for name in available if name not in taken])
    if any(len(term) > 1 and any(map(is_offset, term)) for term in formula.terms):
        raise InputError("An offset is added as it is, and can't be crossed with another term.")
    terms = [(term, OFFSET if is_offset(term[0]) else CONTROL) for term in formula.terms]
    terms = sorted(
        [*terms, *more, *(([each], RESPONSE) for each in responses[:-1])], key=lambda pair: len(pair[0])
    )
    seen = {frozenset([formula.response]): RESPONSE} if more or responses[1:] else {}
    for term, kind in terms:
        if seen.setdefault(frozenset(term), kind) != kind:
            raise InputError(
                f"{':'.join(term)} stands in two parts of the formula. Keep it in one: for a product "
                "alone, write a:b and not a*b."
            )
    whole = formula._replace(terms=[term for term, _ in terms], expressions=formula.expressions | expressions)
    return Parts(whole, [kind for _, kind in terms], effects, bool(others))


def split_random_terms(text: str) -> tuple[str, list[str]]:
    """The formula without lme4's terms such as (1 | group), and what stands in each one's brackets."""
    left, *right = split_at(text, "~")
    kept, random = [], []
    for piece in split_at("~".join(right), "+"):
        head, *removed = split_at(piece, "-")
        inner = head.strip()[1:-1]
        if head.strip() == f"({inner})" and split_at(inner, "|")[1:]:
            random.append(inner)
            kept += ["-".join(["", *removed])] if removed else []
        else:
            kept.append(piece)
    return f"{left}~{'+'.join(kept) or '1'}", random


def _effects(text: str) -> list[list[str]]:
    if text.strip() == "0":
        return []
    found = {
        frozenset(columns): columns
        for term in split_at(text, "+")
        for columns in [
            [parse_column(each, "can't be absorbed", "+ or combined by ^") for each in split_at(term, "^")]
        ]
    }
    if len(found) > _MOST_EFFECTS:
        raise InputError(f"The formula absorbs {len(found):,} effects; the limit is {_MOST_EFFECTS}.")
    return list(found.values())


def parse_column(text: str, fault: str, signs: str) -> str:
    node = None
    with suppress(InputError):
        node = parse_factor(text.strip())
        node = node.arguments[0] if node.kind == "category" else node
    if node is None or node.kind != "column":
        raise InputError(
            f"{text.strip()!r:.80} {fault}. After the bar stand columns, joined by {signs}. Make any other "
            "first, with assign."
        )
    return str(node.value)
