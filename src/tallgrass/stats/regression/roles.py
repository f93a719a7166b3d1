"""From the arguments of a regression to one table, and the role of each of its columns."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.read import Data, Missing, chosen, read
from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.errors import InputError
from tallgrass.stats.formula.parts import CONTROL, RESPONSE, Parts, parse_parts
from tallgrass.stats.formula.terms import Formula


@record("stats.Roles")
class Roles(NamedTuple):
    """After the model's columns, a table has the `absorbed` ids, the weights, and the clusters' ids."""

    formula: Formula | None
    predictors: list[str] | None
    intercept: bool
    absorbed: int
    weighted: bool
    clusterings: int

    def model_width(self, table: Table) -> int:
        """The columns of the predictors and the response."""
        return table.width - self.clusterings - self.weighted - self.absorbed


def assign_roles(
    data: Data, formula: Data, intercept: bool, missing: Missing, absorb: Any = None, weights: Any = None
) -> tuple[Table, Roles]:
    """For a model that has one response, and only predictors beside it."""
    table, roles, parts = assign_parts(data, formula, intercept, missing, absorb, weights)
    if not parts.is_plain:
        raise InputError(
            "Only regress and glm take a bar or an offset in the formula, and only regress several responses."
        )
    return table, roles


def assign_parts(
    data: Data,
    formula: Data,
    intercept: bool,
    missing: Missing,
    absorb: Any = None,
    weights: Any = None,
    groups: Any = None,
) -> tuple[Table, Roles, Parts]:
    """`formula` may be the response as data. Each of the last three is data, or names columns of `data`."""
    source = read(data)
    given = [find_names(each, source) or each for each in (absorb, weights, groups)]
    named = [
        source.named.spelled(name) for each in (absorb, weights, groups) for name in find_names(each, source)
    ]
    others = [name for name in source.columns if name not in named] if named or _is_formula(formula) else None
    if isinstance(formula, Formula):
        formula = Parts(formula, [CONTROL] * len(formula.terms), [], False)
    if isinstance(formula, Parts) or _is_formula(formula):
        parts = formula if isinstance(formula, Parts) else parse_parts(formula, others or ())
        parts = parts.spread(source.named.elements)
        if parts.effects and absorb is not None:
            raise InputError("Give the effects either after the bar or as absorb, not both.")
        has_level = (parts.formula.intercept and intercept) or absorb is not None or bool(parts.effects)
        parts = parts._replace(formula=(parsed := parts.formula._replace(intercept=has_level)))
        table = source.one_each([*parsed.predictor_columns, *parsed.response_columns])
        if len(set(table.columns)) < len({*parsed.predictor_columns, *parsed.response_columns}):
            raise InputError(
                f"The formula has a column in two letter cases. Spell them as {source.label} does."
            )
        table = table.with_ids([parsed.predictor_columns.index(name) for name in parsed.category_columns])
        predictors, intercept = None, parsed.intercept
    else:
        table, response = source if others is None else source[others], read(formula)
        kinds = [CONTROL] * table.width + [RESPONSE] * (response.width - 1)
        parsed, predictors, parts = (
            None,
            table.given_names,
            Parts(Formula("", [], {}, intercept), kinds, [], False),
        )
        predictors = predictors and [*predictors, *response.columns[:-1]]
        table = replace(table.beside(response), response_steps=response.steps)
    if ids := [name for effect in parts.effects for name in effect]:
        table = table.beside(source.one_each(ids).with_ids(range(len(ids))))
    widths = []
    for role, each, most in zip(("absorb", "weights", "groups"), given, (1, 1, 2), strict=True):
        extra = (
            [] if each is None else [source.one_each(each)] if find_names(each, source) else _as_tables(each)
        )
        widths.append(sum(one.width for one in extra))
        if widths[-1] > most:
            raise InputError(f"{role} has {widths[-1]} columns, but may have at most {most}.")
        extra = [one if role == "weights" else one.with_ids(range(one.width)) for one in extra]
        table = reduce(Table.beside, extra, table)
    roles = Roles(
        parsed, predictors, bool(intercept), len(ids) or bool(widths[0]), bool(widths[1]), widths[2]
    )
    return replace(chosen(table, missing=missing), text=True), roles, parts


def find_names(given: Any, source: Table, most: int = 3) -> list[str]:
    """The names in it, if it names columns and not files."""
    names = [given] if isinstance(given, str) else given
    if (
        not isinstance(names, list | tuple)
        or not 0 < len(names) <= most
        or not all(isinstance(each, str) for each in names)
    ):
        return []
    is_file = (name not in source.named and ("://" in name or os.path.lexists(name)) for name in names)
    return [] if any(is_file) else list(names)


def _as_tables(given: Any) -> list[Table]:
    is_pair = (
        isinstance(given, Sequence) and len(given) == 2 and not isinstance(given, str) and np.ndim(given[0])
    )
    if is_pair:
        return [table for each in given for table in _as_tables(each)]
    if isinstance(given, np.ndarray | list) and np.asarray(given).dtype.kind in "OUT":
        import pandas as pd

        from tallgrass.data.sources.frames import FrameSource

        return [Table.of(FrameSource(pd.DataFrame(given), "the data frame", labelled=False))]
    return [read(given)]


def _is_formula(given: Data) -> bool:
    """Text is a formula, unless it looks like a path and either has no ~ or starts at the home folder."""
    if not isinstance(given, str):
        return False
    if "~" in given:
        return not (given.startswith("~/") or os.path.lexists(given))
    return not (os.path.lexists(given) or set(given) & set("/\\.*"))
