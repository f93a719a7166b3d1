"""Checks of the arguments that several algorithms share, and of data that a fitted result is applied to."""

import math
from numbers import Integral, Real

from tallgrass.data.read import Data, Missing, read
from tallgrass.data.table import Table
from tallgrass.errors import InputError


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def check_not_negative(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise InputError(f"{name} must be a number, 0 or more, not {value!r}.")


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
        return read(table, names, missing)
    if table.width != width:
        hint = " For a single row, pass a 2-D array such as x[None]." if table.vector else ""
        raise InputError(f"{table.label} has {table.width:,} columns, but {width:,} are needed.{hint}")
    return read(table, missing=missing)
