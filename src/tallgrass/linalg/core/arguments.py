"""The check of a count against a table."""

from tallgrass.data.table import Table
from tallgrass.errors import InputError


def check_at_most(k: int, most: int, table: Table) -> None:
    if most and k > most:
        raise InputError(f"k is {k:,}, but {table.label} has only {most:,} to find. Pass a smaller k.")
