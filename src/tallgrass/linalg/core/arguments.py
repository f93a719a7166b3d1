"""Checks against a table: of a count, and of data that a fitted result is applied to."""

from dataclasses import replace

from tallgrass.data.grid import Grid
from tallgrass.data.opening import open_source
from tallgrass.data.options import ONE_ROW, Options
from tallgrass.data.read import Data, Missing, chosen
from tallgrass.data.table import Table
from tallgrass.errors import InputError


def check_at_most(k: int, most: int, table: Table) -> None:
    if most and k > most:
        raise InputError(f"k is {k:,}, but {table.label} has only {most:,} to find. Pass a smaller k.")


def given_names(table: Table) -> list[str] | None:
    """The names of the columns, or None where they are known only by position."""
    return table.columns if all(part.source.names for part in table.parts) else None


def matching(
    data: Data, names: list[str] | None, width: int, missing: Missing, grid: Grid | None = None
) -> Table:
    """The columns that a result was fitted on: by label where both sides have labels, else by position."""
    table = data.current() if isinstance(data, Table) else Table.of(open_source(data, Options()))
    is_whole = len(table.parts) == 1 and table.parts[0].columns is None
    if is_whole and grid and grid.dims:
        table = _turned(table, grid.dims, width)
    if names and (theirs := given_names(table)) != names and (theirs or table.width != width):
        return chosen(table.one_each(names), missing=missing)
    if is_whole and grid and table.grid and (len(grid.shape) > 1) == (len(table.grid.shape) > 1):
        table = table.only(grid.places_in(table.grid, f"The fit and {table.label}"))
    if table.width != width:
        hint = " For a single row, pass a 2-D array such as x[None]." if table.vector else ""
        raise InputError(f"{table.label} has {table.width:,} columns, but {width:,} are needed.{hint}")
    return chosen(table, missing=missing)


def _turned(table: Table, dims: tuple[str, ...], width: int) -> Table:
    """A labelled array, with its rows along the dimension that the fit's columns lack."""
    source = table.parts[0].source
    others = [dim for dim in source.dims if dim not in dims]
    if source.along is None or set(dims) == set(getattr(source.grid, "dims", None) or ()):
        return table
    if len(source.dims) == len(dims) and (not others or table.width != width):
        return replace(Table.of(source.along(ONE_ROW)), drop=table.drop)
    is_plain = len(others) == 1 and len(source.dims) == len(dims) + 1
    return replace(Table.of(source.along(others[0])), drop=table.drop) if is_plain else table
