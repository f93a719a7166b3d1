"""From whatever the user passes as data to a `Table`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from tallgrass.data.opening import Data as Data
from tallgrass.data.opening import open_source
from tallgrass.data.options import Options
from tallgrass.data.table import Table
from tallgrass.errors import InputError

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
    totals: bool | None = None,
    index: bool | None = None,
    units: str | None = None,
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
        totals: Whether a text file ends, or begins, with a row of totals, which is then left out.
        index: False takes the rows by position, and without their labels.
        units: The unit that all the stacked files are in, however they spell it.
    """
    options = Options(
        delimiter,
        decimal,
        encoding,
        skip_rows,
        header,
        variable,
        (),
        na,
        comment,
        dim,
        totals=totals,
        units=units,
    )._replace(has_index=False if index is False else None)
    if isinstance(source, Table):
        given = [name for name in options.describe() if name not in ("as_text", "variable")]
        if variable is not None and all(variable != each.origin.options.variable for each in source.owners):
            given.append("variable")
        if given:
            raise InputError(
                f"The table is open already. Give {given[0]} with its source, to tallgrass.read."
            )
        table = source.current()
    else:
        table = Table.of(opened := open_source(source, options.checked()))
        if likelier := opened.schema.likelier_dim:
            first = opened.schema.dims[0]
            raise InputError(
                f'The rows of {table.label} could lie along "{first}", its first dimension, or along its '
                f'times. Say which, with dim="{likelier}" or dim="{first}" (--dim).'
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
