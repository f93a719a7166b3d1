"""From whatever the user passes as data to a `Table`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from tallgrass.data.opening import Data as Data
from tallgrass.data.opening import open_source
from tallgrass.data.options import Options
from tallgrass.data.table import Table
from tallgrass.errors import InputError, warn_of_input

Missing = Literal["error", "drop"]
# An expression, or true or false for each row.
Condition = str | Data


def read(
    source: Data,
    columns: Sequence[str] | None = None,
    missing: Missing = "error",
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int | None = None,
    header: bool | None = None,
    variable: str | None = None,
    na: str | float | Sequence[str] | None = None,
    comment: str | Sequence[str] | None = None,
    dim: str | None = None,
    where: Condition = None,
) -> Table:
    """Open data as a table. No rows are read until they are used.

    Args:
        source: A path, a list or glob of paths, an array, a data frame, a sparse matrix or a table.
        columns: The columns to use. By default, all.
        missing: Whether a missing or infinite value in those columns is an error, or drops its row.
        delimiter: In a text file, the character between cells; "space" is any run of spaces. By default it is
            found out, as are decimal, skip_rows and header.
        decimal: The decimal mark, "." or ",". Once it is given, the other may stand between thousands.
        encoding: That of a text file that is not UTF-8, such as cp1252 or utf-16.
        skip_rows: The lines above the header or the data.
        header: Whether the first row has the columns' names.
        variable: The array to read in a Zarr group, in an HDF5, NetCDF or .npz file, or in an AnnData.
        na: The marks of a missing value, in place of the usual ones. An empty cell is always missing.
        comment: What begins a line of text that is no row; "" for nothing. By default # and %, with care.
        dim: The dimension of a labelled array that makes the rows. By default, its first.
        where: The rows to use, as in "month <= 6 and origin in ['JFK', 'LGA']". It may name any column.
    """
    if isinstance(source, Table):
        if any(each is not None for each in (na, comment, dim)):
            raise InputError("The table is open already. Give na, comment and dim with its source.")
        if variable is not None and all(variable != each.options.variable for each in source.owners):
            raise InputError("The table is open already. Give variable with its source, to tallgrass.read.")
        table = source.current()
    else:
        options = Options(delimiter, decimal, encoding, skip_rows, header, variable, (), na, comment, dim)
        table = Table.of(open_source(source, options.checked()))
        if likelier := (opened := table.parts[0].source).likelier_dim:
            warn_of_input(
                f'The rows of {table.label} lie along "{opened.dims[0]}", its first dimension. '
                "For a row at each "
                f'time, pass dim="{likelier}" (--dim); to keep them, dim="{opened.dims[0]}".'
            )
    return chosen(table if where is None else table.where(where), columns, missing)


def chosen(table: Table, columns: Sequence[str] | None = None, missing: Missing = "error") -> Table:
    if missing not in ("error", "drop"):
        raise InputError(f'missing must be "error" or "drop", not {missing!r}.')
    if columns is not None:
        table = table[columns]
    if not table.width:
        raise InputError(f"{table.label} has no columns.")
    return replace(table, drop=True) if missing == "drop" else table
