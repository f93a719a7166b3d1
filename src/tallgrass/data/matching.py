"""New data as a fit needs it: prepared as the fit's own was, and with the fit's columns in its order."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tallgrass.arguments import is_a
from tallgrass.data.levels import fold_case
from tallgrass.data.opening import Data, open_source
from tallgrass.data.options import ONE_ROW, Options
from tallgrass.data.prepared.expression import names_in
from tallgrass.data.prepared.filled import fill_gaps
from tallgrass.data.prepared.mapped import add_step
from tallgrass.data.prepared.steps import AS_FITTED, Inputs, Recipe, Step
from tallgrass.data.read import chosen
from tallgrass.data.source import Source, is_pending
from tallgrass.data.sources.memory import MemorySource
from tallgrass.data.table import AT_ONCE_ROWS, PREPARED, Table
from tallgrass.errors import InputError


def open_like_fit(data: Data, recipe: Recipe | None = None) -> Table:
    """As a fit's own input was read."""
    table = _open(data, recipe or Recipe())
    if recipe is None:
        return table
    own = table.owners[0]
    is_x = own.labels.annotations or own.label.endswith("/X") or is_a(data, "anndata", "AnnData")
    if recipe.variable not in (None, "X") and own.origin.options.variable is None and is_x:
        raise InputError(
            f'The fit is of "{recipe.variable}", but {table.label} gives X. Name the variable to take, as in '
            'tallgrass.read(source, variable="X").'
        )
    lazy = own.origin.lazy
    if (
        recipe.steps
        and lazy is not None
        and any(name.startswith(f"{PREPARED}-") for name in lazy.dask.layers)
    ):
        raise InputError(
            "The array comes from a table that has been through some steps, and would go through the fit's "
            "as well. Pass the table itself, and not its array."
        )
    texts = (each for each in table.sources if each.origin.is_text and is_pending(each))
    table = table.over({each: _read_like(each, recipe) for each in texts}, False)
    return replace(table, verbatim=True) if recipe.verbatim else table


def take_levels_like_fit(table: Table, recipe: Recipe | None) -> Table:
    """A column is text where the fit's was, and a column of numbers stays one where the fit's was not."""
    wanted = set(map(fold_case, recipe.text if recipe else ()))
    plain = replace(table, parts=tuple(part._replace(use=None) for part in table.parts))
    columns = zip(plain.columns, plain.faults(), strict=True)
    return plain.with_ids(
        [at for at, (name, fault) in enumerate(columns) if fold_case(name) in wanted and not fault], "text"
    )


def match_inputs(table: Table, wanted: Inputs) -> Table:
    """By label where both sides have labels, else by position."""
    names, width, grid = wanted
    if table.is_whole and grid and grid.dims:
        table = _turn(table, grid.dims, width)
    if names and (theirs := table.given_names) != names and (theirs or table.width != width):
        return table.one_each(names)
    if table.is_whole and grid and table.grid and (len(grid.shape) > 1) == (len(table.grid.shape) > 1):
        table = table.only(grid.places_in(table.grid, f"The fit and {table.label}"))
    if table.width != width:
        hint = " For a single row, pass a 2-D array such as x[None]." if table.vector else ""
        raise InputError(f"{table.label} has {table.width:,} columns, but {width:,} are needed.{hint}")
    return chosen(table)


def recipe_of(table: Table) -> Recipe | None:
    options, steps = table.owners[0].origin.options, table.steps
    is_plain = (
        not steps or table.given_names or (table.parts[0].columns is None and steps[-1].verb != "assign")
    )
    guards = set(table.guards)
    named = (part for part in table.every_part() if part.source.schema.columns and part not in guards)
    columns = (pair for part in named for pair in zip(part.names(), part.describe(), strict=True))
    text = tuple({name: None for name, column in columns if column.kind == "text"})
    stored, response = (tuple(step.stored() for step in each) for each in (steps, table.response_steps))
    chosen = None if is_plain else table.columns
    recipe = Recipe(
        stored, chosen, options.variable, options.na, response, options.decimal, text, table.verbatim
    )
    return None if recipe == Recipe() else recipe


def replay_steps(table: Table, steps: Sequence[Step], needed: Sequence[str]) -> Table:
    """Those that it has not been through. A column that is not `needed` may lack its inputs."""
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
        _require_no_other(table, step, [each for each in done if not any(map(each.is_like, steps))])
        if step.takes is None:
            table = _assign(table, step, failed)
        else:
            table, is_behind = _replay(table, step, step.takes, failed), True
    _require(needed, failed)
    return table


def _open(data: Data, recipe: Recipe) -> Table:
    """With the fit's marks of a missing value, and its variable if there is one of that name."""
    variable, na = recipe.variable, recipe.na
    if isinstance(data, Table):
        if na and data.owners[0].origin.options.na is None:
            raise InputError(
                f"The fit's input was read with na={list(na)}, but {data.label} is not. Pass its source, or "
                "read it with na."
            )
        return data.current()
    with suppress(InputError):
        if variable is not None:
            return Table.of(open_source(data, Options(variable=variable, na=na)))
    return Table.of((None if na else _open_few_numbers(data)) or open_source(data, Options(na=na)))


def _open_few_numbers(data: Data) -> Source | None:
    """A short frame of floats as an array, since opening each of its columns takes longer than using them."""
    if not (is_a(data, "pandas", "DataFrame") and len(data) <= AT_ONCE_ROWS and data.index.names == [None]):
        return None
    if (values := data.to_numpy()).dtype.kind != "f" or not np.isfinite(values).all():
        return None
    if any(kind.kind != "f" or not isinstance(kind, np.dtype) for kind in set(data.dtypes.tolist())):
        return None
    source = MemorySource(values, "the data frame")
    source.schema = replace(source.schema, names=tuple(map(str, data.columns.tolist())))
    return source


def _read_like(source: Any, recipe: Recipe) -> Source:
    """A text file with the fit's columns of text, and its decimal mark unless the file's head shows one."""
    wanted, schema, options = set(map(fold_case, recipe.text)), source.schema, source.origin.options
    places = {
        at
        for at, name in enumerate(schema.names)
        if fold_case(name) in wanted and not schema.column(at).fault
    }
    others = options._replace(
        as_text=tuple(sorted({*options.as_text, *places})),
        decimal=options.decimal or (None if source.layouts[0].decimal else recipe.decimal),
    )
    return source if others == options else source.origin.reopen(others)  # type: ignore[no-any-return]


def _stands_in(given: Step, step: Step) -> bool:
    """For a function that is not stored."""
    if step.verb != "map" or given[:2] != step[:2]:
        return False
    if AS_FITTED not in (given.digest, step.digest):
        raise InputError(
            f"The function {step.name} is not the same code as the fit's was, or this is another Python. If "
            f"it does the same, pass map({step.name}, as_fitted=True)."
        )
    return True


def _take_alike(given: Step, step: Step) -> bool:
    assert given.takes and step.takes
    (names, width, _), (wanted, wanted_width, _) = given.takes, step.takes
    order: Any = sorted if step.verb == "normalize" else list
    return step.verb in ("log1p", "fill") or (
        width == wanted_width and (not (names and wanted) or order(names) == order(wanted))
    )


def _require_no_other(table: Table, step: Step, own_steps: Sequence[Step]) -> None:
    is_alike = (each.verb == step.verb and (step.takes or each.name == step.name) for each in own_steps)
    if (step.takes or step.replaces) and step.verb != "fill" and any(is_alike):
        raise InputError(
            f"{table.label} has been through another {step.verb} than the fit's data, and would go through "
            "the fit's as well. Pass the data unprepared. If both are meant, take it through the fit's too."
        )


def _assign(table: Table, step: Step, failed: dict[str, InputError]) -> Table:
    """Data may bring a derived column in place of its inputs."""
    try:
        _require(names_in(step.argument), failed)
        table = table.assign(**{step.name: step.argument})
        failed.pop(fold_case(step.name), None)
    except InputError as error:
        if step.replaces or step.name not in table.named:
            failed[fold_case(step.name)] = error
    return table


def _require(names: Sequence[str], failed: dict[str, InputError]) -> None:
    for name in names if failed else ():
        if error := failed.get(fold_case(name)):
            raise InputError(f'The fit computes "{name}" from other columns. {error}')


def _replay(table: Table, step: Step, takes: Inputs, failed: dict[str, InputError]) -> Table:
    """A step of all columns."""
    if step.verb == "map" and step.argument is None:
        raise InputError(
            f"The fit's data went through your function {step.name}, and code is never stored. Pass the "
            f"new data through the same steps, as in tallgrass.read(source).map({step.name})."
        )
    if step.argument == "mean" and step.means is None:  # The fit used none of its columns.
        return table
    if step.verb in ("log1p", "fill") and takes.names and table.given_names:  # Only those in use are needed.
        places = {name: at for at, name in enumerate(table.columns)}
        names = (table.named.spelled(name) if fold_case(name) not in failed else "" for name in takes.names)
        found = {at: name for at, name in enumerate(names) if name in places}
        if step.verb == "fill":
            means = None if step.means is None else step.means[list(found)]
            return (
                fill_gaps(table, step.argument, [places[name] for name in found.values()], means)
                if found
                else table
            )
        takes = (
            Inputs([takes.names[at] for at in found], len(found)) if 0 < len(found) < takes.width else takes
        )
    _require(takes.names or (), failed)
    if takes.names and not table.given_names and all(re.fullmatch(r"x\d+", name) for name in takes.names):
        table = table[takes.names]  # An array's columns, in the order in which they were chosen.
    table = match_inputs(table, takes)
    if step.verb == "fill":
        table = fill_gaps(table, step.argument, means=step.means)
    else:
        table = table.map(step.argument) if step.verb == "map" else add_step(table, step)
    if table.width == takes.width:  # Later steps know its columns as the fit's were known.
        source = table.parts[0].source
        source.schema = replace(source.schema, names=takes.names and tuple(takes.names), grid=takes.grid)  # type: ignore[arg-type]
    return table


def _turn(table: Table, dims: tuple[str, ...], width: int) -> Table:
    """A labelled array, with its rows along the dimension that the fit's columns lack."""
    schema, origin = table.parts[0].source.schema, table.parts[0].source.origin
    others = [dim for dim in schema.dims if dim not in dims]
    is_turned = set(dims) == set(getattr(schema.grid, "dims", None) or ())
    if not schema.dims or origin.reopen is None or table.filters or is_turned:
        return table
    if len(schema.dims) == len(dims) and (not others or table.width != width):
        dim = ONE_ROW
    elif len(others) == 1 and len(schema.dims) == len(dims) + 1:
        dim = others[0]
    else:
        return table
    return replace(Table.of(origin.reopen(origin.options._replace(dim=dim))), drop=table.drop)
