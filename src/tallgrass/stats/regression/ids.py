"""Refusing ids of another type than a fit's, which would pass for new levels, or for other ones."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from tallgrass.data.levels import codes_of
from tallgrass.data.table import Table
from tallgrass.engine.results import Application
from tallgrass.errors import InputError
from tallgrass.stats.formula.design import Design

# As in 007 or 1.10, which a number loses.
_HAS_ZEROS = re.compile(r"[+-]?(0\d[\d.]*|\d*\.\d*0)")


class Levels(Protocol):
    @property
    def labels(self) -> list[Any]:
        """The levels' ids, in each of their columns."""


def check_ids_of(application: Application, effects: Sequence[Levels]) -> Application:
    """Whose table ends with the effects' columns."""
    labels = [ids for each in effects for ids in each.labels]
    return application._replace(check=partial(_check_last_columns, application.check, labels))


def _check_last_columns(check_others: Any, labels: list[Any], table: Table) -> None:
    check_others(table)
    for at, ids in enumerate(labels, table.width - len(labels)):
        require_same_ids(ids, table.only([at]))


def require_same_categories(design: Design, table: Table, factors: Iterable[str]) -> None:
    """In those of these categorical factors that are one column each."""
    for factor in factors:
        node, (labels, keys) = design.node(factor), design.levels[factor]
        if (inner := node.arguments[0] if node.arguments else node).kind == "column":
            ids = np.array(labels) if np.array_equal(codes_of(labels), keys) else keys
            require_same_ids(ids, table.only([design.position(inner.value)]))


def require_same_ids(ids: Any, given: Table) -> None:
    """`given` is one column."""
    (part,), (name,) = given.parts, given.columns
    if ids.dtype.kind == "f":
        if fault := given.faults()[0]:
            raise InputError(f'{fault} The fit has numbers for the levels of "{name}". Give them so.')
        lost = _find_rounded(ids, bool(given.find_epsilons()[0]))
    else:
        (column,) = part._replace(use=None).describe()
        is_spelled = column.fault or column.spelling or part.source.origin.is_text
        lost = [] if is_spelled else [each for each in map(str, ids) if _HAS_ZEROS.fullmatch(each)]
    if len(lost):
        raise InputError(
            f'The fit has levels of "{name}" such as {lost[0]}, which the numbers in {given.label} would '
            "not equal. Give them in the type that was fitted."
        )


def _find_rounded(ids: Any, is_single: bool) -> Any:
    """Those that float32 can't hold or, for numbers that are not float32, that came from it."""
    singles = ids.astype(np.float32)
    if is_single:
        return ids[singles != ids]
    fractions = (singles == ids) & (ids % 1 != 0)
    return ids[fractions][singles[fractions].astype(str).astype(float) != ids[fractions]]
