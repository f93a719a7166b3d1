"""The parts that `where` and `assign` add to a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tallgrass.arguments import is_a
from tallgrass.data.naming import Names, Part, Place
from tallgrass.data.opening import open_source
from tallgrass.data.options import Options
from tallgrass.data.prepared.computed import ExpressionSource, names_in
from tallgrass.data.prepared.steps import Step
from tallgrass.data.selection import Selection, joined
from tallgrass.data.source import Source
from tallgrass.errors import InputError


def computed(table: Selection, steps: Sequence[Step], expression: str, name: str | None) -> Part:
    assigned = {step.name for step in steps if step.verb == "assign"}
    places = [_place(table, each, each in assigned) for each in names_in(expression)]
    return Part(
        ExpressionSource(expression, name, Selection(tuple(Part(source, (at,)) for source, at in places)))
    )


def with_column(table: Selection, name: str, part: Part) -> tuple[Part, ...]:
    """In place of any column of that name, or else after the others."""
    if name not in table.columns:
        return (*table.parts, part)
    single = (Part(each.source, (at,)) for each in table.parts for at in each.positions)
    return joined(
        [part if column == name else each for column, each in zip(table.columns, single, strict=True)]
    )


def mask_source(mask: Any) -> Source:
    is_labelled = is_a(mask, "pandas", "Series") or is_a(mask, "dask.dataframe", "Series")
    values = mask if is_labelled or is_a(mask, "dask.array", "Array") else np.asarray(mask)
    if values.ndim != 1 or values.dtype.kind != "b":
        raise InputError(
            f'where takes a condition, such as "x > 0", or True or False for each row, not {mask!r:.60}.'
        )
    source = open_source(values, Options())
    source.label = "the mask of where"
    return source


def _place(table: Selection, name: str, is_assigned: bool) -> Place:
    """An annotation, a column of the table, or else one that it has left behind."""
    if not is_assigned and any(name in source.annotations for source in table.owners):
        return table.named.label_place(name)
    scopes = [table.named]
    if not is_assigned and name not in table.named:
        sources = dict.fromkeys(source for source, _ in Selection(table.parts).every_part())
        scopes += [
            Names([Part(source)], source.label, ())
            for source in sources
            if source.names or source.width < 1 << 20
        ]
    names = next((each for each in scopes if each.spelled(name) in each), table.named)
    if names.elements(name):
        raise InputError(
            f'{table.label}, column "{name}": it holds lists. Name one element, as in {name}[0].'
        )
    return names.places(name)[0]
