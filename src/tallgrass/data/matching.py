"""New data as a fit needs it: prepared as the fit's own was, and with the fit's columns in its order."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tallgrass.arguments import is_a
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


def opened(data: Data, recipe: Recipe | None = None) -> Table:
    """As a fit's own input was read."""
    table = _opened(data, recipe)
    if recipe is None:
        return table
    own = table.owners[0]
    is_x = own.annotations or own.label.endswith("/X") or is_a(data, "anndata", "AnnData")
    if recipe.variable not in (None, "X") and own.options.variable is None and is_x:
        warn_of_input(f'The fit is of "{recipe.variable}", but {table.label} gives X. Name its variable.')
    if not table.pending:
        return table
    return table.over({each: each.read_like(recipe.text, recipe.decimal) for each in table.sources})


def _opened(data: Data, recipe: Recipe | None) -> Table:
    """With the fit's marks of a missing value, and its variable if there is one of that name."""
    variable, na = (recipe.variable, recipe.na) if recipe else (None, None)
    if isinstance(data, Table):
        own = data.owners[0]
        if Options(na=na).missing_numbers and own.options.na is None:
            warn_of_input(
                f"The fit's input was read with na={list(na or ())}, but {data.label} is not. Pass na."
            )
        return data.current()
    with suppress(InputError):
        if variable is not None:
            return Table.of(open_source(data, Options(variable=variable, na=na)))
    return Table.of((None if na else _few_numbers(data)) or open_source(data, Options(na=na)))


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
    options, steps = table.owners[0].options, table.steps
    is_plain = (
        not steps or table.given_names or (table.parts[0].columns is None and steps[-1].verb != "assign")
    )
    named = (part for part in table.every_part() if part.source.typed and part.source.names)
    text = tuple(
        {
            name: None
            for part in named
            for name, at in zip(part.names(), part.positions, strict=True)
            if part.source.fault(at)
        }
    )
    stored, response = (tuple(step.stored() for step in each) for each in (steps, table.response_steps))
    recipe = Recipe(
        stored,
        None if is_plain else table.columns,
        options.variable,
        options.na,
        response,
        options.decimal,
        text,
    )
    return recipe if any(recipe) else None


def replayed(table: Table, steps: Sequence[Step], needed: Sequence[str]) -> Table:
    """Through the steps that it has not been through. A column that is not `needed` may lack its inputs."""
    done, failed = list(table.steps), dict[str, InputError]()
    # Once it has had to go through a step of all columns, nothing later can have been done rightly.
    is_behind = False
    for step in steps:
        same = next((each for each in done if each.is_like(step) or _stands_in(each, step)), None)
        if same is not None:
            skipped = [
                each for each in done[: done.index(same)] if each.takes and any(map(each.is_like, steps))
            ]
            if step.takes and (is_behind or skipped or not _take_alike(same, step)):
                raise InputError(
                    f"{table.label} has been through {step.verb}, but with other columns or not through "
                    "all that came before it for the fit. Pass the data unprepared."
                )
            done.remove(same)
            continue
        if (step.takes or step.replaces) and any(
            each.verb == step.verb
            and (step.takes or each.name == step.name)
            and not any(map(each.is_like, steps))
            for each in done
        ):
            warn_of_input(
                f"{table.label} has been through another {step.verb} than the fit's data, and goes through "
                "the fit's as well. Pass the data unprepared, or prepared in the same way."
            )
        if step.takes is None:
            table = _assigned(table, step, failed)
            continue
        takes = step.takes
        if step.verb == "log1p" and takes.names and table.given_names:  # It needs only the columns in use.
            names = [
                name
                for name in takes.names
                if table.named.spelled(name) in table.named and folded(name) not in failed
            ]
            takes = Inputs(names, len(names)) if 0 < len(names) < takes.width else takes
        _require(takes.names or (), failed)
        if takes.names and not table.given_names and all(re.fullmatch(r"x\d+", name) for name in takes.names):
            table = table[takes.names]  # An array's columns, in the order in which they were chosen.
        table, is_behind = _mapped(matched(table, takes), step, takes), True
    _require(needed, failed)
    return table


def _stands_in(given: Step, step: Step) -> bool:
    """For a function that is not stored, any of its name has to do."""
    if step.verb != "map" or step.argument is not None or given[:2] != step[:2]:
        return False
    warn_of_input(
        f"The function {step.name} is not the same code as the fit's was, or this is another Python."
    )
    return True


def _take_alike(given: Step, step: Step) -> bool:
    assert given.takes and step.takes
    (names, width, _), (wanted, wanted_width, _) = given.takes, step.takes
    order: Any = sorted if step.verb == "normalize" else list
    return step.verb == "log1p" or (
        width == wanted_width and (not (names and wanted) or order(names) == order(wanted))
    )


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
