"""Checks against a table: of a count, and of data that a fitted result is applied to."""

from tallgrass.data.read import Data, Missing, chosen, read
from tallgrass.data.table import Table
from tallgrass.errors import InputError


def check_at_most(k: int, most: int, table: Table) -> None:
    if most and k > most:
        raise InputError(f"k is {k:,}, but {table.label} has only {most:,} to find. Pass a smaller k.")


def given_names(table: Table) -> list[str] | None:
    """The names of the columns, or None where they are known only by position."""
    return table.columns if all(part.source.names for part in table.parts) else None


def matching(data: Data, names: list[str] | None, width: int, missing: Missing) -> Table:
    """The columns that a result was fitted on: by name where both sides have names, else by position."""
    table = read(data)
    if names and (given_names(table) or table.width != width):
        return chosen(table, names, missing)
    if table.width != width:
        hint = " For a single row, pass a 2-D array such as x[None]." if table.vector else ""
        raise InputError(f"{table.label} has {table.width:,} columns, but {width:,} are needed.{hint}")
    return chosen(table, missing=missing)
