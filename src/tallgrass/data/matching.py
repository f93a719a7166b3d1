"""New data as a fit needs it: prepared as the fit's own was, and with the fit's columns in its order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tallgrass.data.coded import folded
from tallgrass.data.opening import Data, open_source
from tallgrass.data.options import ONE_ROW, Options
from tallgrass.data.prepared.computed import names_in
from tallgrass.data.prepared.steps import Inputs, Recipe, Step
from tallgrass.data.read import chosen
from tallgrass.data.source import Source
from tallgrass.data.sources.memory import ArraySource
from tallgrass.data.table import AT_ONCE_ROWS, Table
from tallgrass.errors import InputError, warn_of_input
from tallgrass.identity.contents import is_a


def opened(data: Data) -> Table:
    if isinstance(data, Table):
        return data.current()
    return Table.of(_few_numbers(data) or open_source(data, Options()))


def _few_numbers(data: Data) -> Source | None:
    """A short frame of floats as an array, since opening each of its columns takes longer than using them."""
    if not (is_a(data, "pandas", "DataFrame") and len(data) <= AT_ONCE_ROWS and data.index.names == [None]):
        return None
    if (values := data.to_numpy()).dtype.kind != "f" or not np.isfinite(values).all():
        return None
    if any(kind.kind != "f" or not isinstance(kind, np.dtype) for kind in set(data.dtypes.tolist())):
        return None
    source = ArraySource(values, "the data frame")
    source.names = tuple(map(str, data.columns.tolist()))
    return source


def matched(table: Table, wanted: Inputs) -> Table:
    """By label where both sides have labels, else by position."""
    names, width, grid = wanted
    if table.is_whole and grid and grid.dims:
        table = _turned(table, grid.dims, width)
    if names and (theirs := table.given_names) != names and (theirs or table.width != width):
        return table.one_each(names)
    if table.is_whole and grid and table.grid and (len(grid.shape) > 1) == (len(table.grid.shape) > 1):
        table = table.only(grid.places_in(table.grid, f"The fit and {table.label}"))
    if table.width != width:
        hint = " For a single row, pass a 2-D array such as x[None]." if table.vector else ""
        raise InputError(f"{table.label} has {table.width:,} columns, but {width:,} are needed.{hint}")
    return chosen(table)


def recipe_of(table: Table) -> Recipe | None:
    if not table.steps:
        return None
    is_plain = table.given_names or (table.parts[0].columns is None and table.steps[-1].verb != "assign")
    return Recipe(tuple(step.stored() for step in table.steps), None if is_plain else table.columns)


def replayed(table: Table, steps: Sequence[Step], needed: Sequence[str]) -> Table:
    """Through the steps that it has not been through. A column that is not `needed` may lack its inputs."""
    done, failed = list(table.steps), dict[str, InputError]()
    is_behind = False
    for step in steps:
        if same := next((each for each in done if each.is_like(step)), None):
            done.remove(same)
            if is_behind and step.verb != "assign":
                raise InputError(
                    f"{table.label} has been through {step.verb}, but not through all that came before it "
                    "for the fit. Pass the data unprepared."
                )
        elif step.takes is None:
            table = _assigned(table, step, failed)
        else:
            _require(step.takes.names or (), failed)
            if any(each.verb == step.verb and not any(map(each.is_like, steps)) for each in done):
                warn_of_input(
                    f"{table.label} has been through another {step.verb} than the fit's data, and goes "
                    "through the fit's as well. Pass the data unprepared, or prepared in the same way."
                )
            table, is_behind = _mapped(matched(table, step.takes), step, step.takes), True
    _require(needed, failed)
    return table


def _assigned(table: Table, step: Step, failed: dict[str, InputError]) -> Table:
    """Data may bring a derived column in place of its inputs."""
    try:
        _require(names_in(step.argument), failed)
        table = table.assign(**{step.name: step.argument})
        failed.pop(folded(step.name), None)
    except InputError as error:
        if step.replaces or step.name not in table.named:
            failed[folded(step.name)] = error
    return table


def _require(names: Sequence[str], failed: dict[str, InputError]) -> None:
    for name in names if failed else ():
        if error := failed.get(folded(name)):
            raise InputError(f'The fit computes "{name}" from other columns. {error}')


def _mapped(table: Table, step: Step, takes: Inputs) -> Table:
    if step.verb == "map" and step.argument is None:
        raise InputError(
            f"The fit's data went through your function {step.name}, and code is never stored. Pass the "
            f"new data through the same steps, as in tallgrass.read(source).map({step.name})."
        )
    verbs: dict[str, Callable[[Any], Table]] = {
        "map": table.map,
        "normalize": table.normalize,
        "log1p": lambda _: table.log1p(),
    }
    table = verbs[step.verb](step.argument)
    if table.width == takes.width:  # Later steps know its columns as the fit's were known.
        source = table.parts[0].source
        source.names, source.grid = None if takes.names is None else tuple(takes.names), takes.grid
    return table


def _turned(table: Table, dims: tuple[str, ...], width: int) -> Table:
    """A labelled array, with its rows along the dimension that the fit's columns lack."""
    source = table.parts[0].source
    others = [dim for dim in source.dims if dim not in dims]
    if source.along is None or table.filters or set(dims) == set(getattr(source.grid, "dims", None) or ()):
        return table
    if len(source.dims) == len(dims) and (not others or table.width != width):
        return replace(Table.of(source.along(ONE_ROW)), drop=table.drop)
    is_plain = len(others) == 1 and len(source.dims) == len(dims) + 1
    return replace(Table.of(source.along(others[0])), drop=table.drop) if is_plain else table
