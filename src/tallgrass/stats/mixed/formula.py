"""lme4's formulas, such as "y ~ x + (1 + x | worker) + (1 | firm/plant)", and their columns."""

from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.stats.formula.design import INTERCEPT, Design
from tallgrass.stats.formula.learning import expand_terms, learn_design
from tallgrass.stats.formula.parts import CONTROL, Parts, parse_column, parse_parts, split_random_terms
from tallgrass.stats.formula.terms import OFFSET, Formula, is_offset, split_at
from tallgrass.stats.regression.observations import Observations, drop_weightless
from tallgrass.stats.regression.roles import Roles

_EXAMPLE = 'Write it as in "y ~ x + (1 + x | group)".'
_MOST_GROUPINGS, _MOST_COLUMNS = 32, 20


@record("stats.RandomTerm")
class RandomTerm(NamedTuple):
    """The `formula`'s columns have an effect in each level of the `grouping`'s combinations."""

    formula: Formula
    grouping: list[str]
    is_correlated: bool


@record("stats.MixedFormula")
class MixedFormula(NamedTuple):
    fixed: Formula
    random: list[RandomTerm]

    @property
    def groupings(self) -> list[list[str]]:
        found: dict[frozenset[str], list[str]] = {}
        for term in self.random:
            found.setdefault(frozenset(term.grouping), term.grouping)
        return list(found.values())

    def to_parts(self) -> Parts:
        """With every term that any part has."""
        formulas = [self.fixed, *(each.formula for each in self.random)]
        terms: dict[frozenset[str], list[str]] = {}
        for term in (term for each in formulas for term in each.terms):
            terms.setdefault(frozenset(term), term)
        expressions = {label: text for each in formulas for label, text in each.expressions.items()}
        whole = self.fixed._replace(terms=list(terms.values()), expressions=expressions)
        return Parts(whole, [CONTROL] * len(terms), self.groupings, False)


@record("stats.Predictors")
class Predictors(NamedTuple):
    """Some of a design's `columns`, after any `intercept`."""

    columns: list[int]
    intercept: bool

    def name(self, design: Design) -> list[str]:
        names = design.names()
        return [INTERCEPT] * self.intercept + [names[at] for at in self.columns]

    def take(self, matrix: Any) -> Any:
        return np.hstack([np.ones((len(matrix), int(self.intercept))), matrix[:, self.columns]])


@record("stats.Layout")
class RandomTerms(NamedTuple):
    """Each grouping has `blocks` of random effects, which are correlated within a block only."""

    observations: Observations
    fixed: Predictors
    offsets: list[int]
    groupings: list[list[str]]
    blocks: list[list[Predictors]]

    @property
    def names(self) -> list[str]:
        return [":".join(each) for each in self.groupings]

    def name_terms(self, grouping: int) -> list[str]:
        return [name for block in self.blocks[grouping] for name in block.name(self.observations.design)]


def parse_mixed(text: str, source: Table, weights: Any) -> MixedFormula:
    """A dot stands for the columns that are neither groupings nor weights."""
    if not isinstance(text, str):
        raise InputError(f"The formula must be text, not {text!r:.60}. {_EXAMPLE}")
    rest, random = split_random_terms(text)
    if not random:
        raise InputError(f"{text!r:.200} has no random term. {_EXAMPLE} Without one, use regress.")
    found = []
    for term in random:
        left, *doubled, right = split_at(term, "|")
        if doubled not in ([], [""]) or not left.strip():
            raise InputError(f"({term:.80}) can't be read. {_EXAMPLE}")
        found += [(left, each, not doubled) for each in _parse_groupings(right, source)]
    taken = {name for _, each, _ in found for name in each}
    taken |= {source.named.spelled(weights)} if isinstance(weights, str) else set()
    available = [name for name in source.columns if name not in taken]

    def parse_side(side: str, kinds: set[str]) -> Formula:
        parts = parse_parts(side, available).spread(source.named.elements)
        if parts.has_bar or not set(parts.kinds) <= kinds:
            raise InputError(
                f"mixed takes one response, and bars and offsets only in their places. {_EXAMPLE}"
            )
        return parts.formula

    fixed, response = parse_side(rest, {CONTROL, OFFSET}), split_at(rest, "~")[0]
    terms = [
        RandomTerm(parse_side(f"{response}~{left}", {CONTROL}), ids, joint) for left, ids, joint in found
    ]
    if len(terms) > _MOST_GROUPINGS:
        raise InputError(f"The formula has {len(terms):,} random terms; the limit is {_MOST_GROUPINGS}.")
    return MixedFormula(fixed, terms)


def _parse_groupings(text: str, source: Table) -> list[list[str]]:
    """a/b is b:a and a, as lme4 names them."""
    nested = [
        [
            source.named.spelled(parse_column(each, "can't be a grouping", ": or /"))
            for each in split_at(part, ":")
        ]
        for part in split_at(text, "/")
    ]
    return list(accumulate(nested, lambda outer, inner: [*inner, *outer]))[::-1]


def find_layout(run: Run, table: Table, roles: Roles, formula: MixedFormula) -> RandomTerms:
    """Categories and centring take a pass. The offsets are the design's last columns."""
    assert roles.formula is not None
    learnt = learn_design(run, table, roles.formula, partial(drop_weightless, roles))

    def expand(own: Formula, offsets: bool = False) -> list[tuple[tuple[str, bool], ...]]:
        terms = [term for term in own.terms if is_offset(term[0]) == offsets]
        categories = learnt.levels.keys() & {label for term in terms for label in term}
        return list(map(tuple, expand_terms(own._replace(terms=terms), categories)))

    parts = [
        expand(formula.fixed),
        *(expand(each.formula) for each in formula.random),
        expand(formula.fixed, True),
    ]
    distinct = list(dict.fromkeys(block for part in parts for block in part))
    design = learnt._replace(formula=roles.formula, blocks=list(map(list, distinct)))
    spans = dict(
        zip(distinct, pairwise(accumulate(map(design.block_width, design.blocks), initial=0)), strict=True)
    )
    fixed, *random, offsets = ([at for block in part for at in range(*spans[block])] for part in parts)
    blocks: dict[frozenset[str], list[Predictors]] = {frozenset(each): [] for each in formula.groupings}
    for term, columns in zip(formula.random, random, strict=True):
        has_level = term.formula.intercept
        apart = [Predictors([], True)] * has_level + [Predictors([at], False) for at in columns]
        if not 0 < len(apart) <= _MOST_COLUMNS:
            raise InputError(
                f"A random term of {':'.join(term.grouping)} has {len(apart):,} columns, and may have 1 to "
                f"{_MOST_COLUMNS}. For a category of many levels, write (1 | group:category)."
            )
        blocks[frozenset(term.grouping)] += [Predictors(columns, has_level)] if term.is_correlated else apart
    layout = RandomTerms(
        Observations(roles, design),
        Predictors(fixed, formula.fixed.intercept),
        offsets,
        formula.groupings,
        list(blocks.values()),
    )
    for at, name in enumerate(layout.names):
        if len(set(terms := layout.name_terms(at))) < len(terms):
            raise InputError(
                f"{name} has a random {max(terms, key=terms.count)} twice. Leave the intercept out of a "
                f"second term, as in (0 + x | {name})."
            )
    return layout
