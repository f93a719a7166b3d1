"""A command's input: read, and then prepared."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

from tallgrass.cli.options import Repeated
from tallgrass.data.read import chosen, read
from tallgrass.data.table import Table
from tallgrass.errors import InputError


def prepare(
    source: Any,
    reading: dict[str, Any],
    *,
    assign: Repeated | None = None,
    fill: str | None = None,
    normalize: float | None = None,
    norm: Literal["l1", "l2"] = "l1",
    log1p: bool = False,
    map: Callable[..., Any] | None = None,
    select: Sequence[str] | None = None,
) -> Table:
    """The order is --assign, --where, --columns, and then as here.

    Args:
        assign: A new column, as in "speed = distance / air_time". It may be given several times.
        fill: A number, or "mean", to put in place of missing numbers.
        normalize: Scale each row to this sum.
        norm: With l2, --normalize gives each row's length.
        log1p: Take log(1 + x) of every value.
        map: A function from a block of rows to as many rows, as FILE.py:NAME.
        select: The columns to use after these steps.
    """
    where, columns, missing = (reading.pop(name, None) for name in ("where", "columns", "missing"))
    table = read(source, **reading)
    for each in assign or ():
        if not (match := re.fullmatch(r"\s*(?:`([^`]+)`|([^=<>!]+?))\s*=(?!=)(.+)", each, re.DOTALL)):
            raise InputError(
                f'--assign takes a name and an expression, as in "speed = distance / air_time", not {each!r}.'
            )
        table = table.assign(**{match[1] or match[2]: match[3].strip()})
    table = chosen(table if where is None else table.where(where), columns, missing or "error")
    if fill is not None:
        value: Any = fill.lower()
        with suppress(ValueError):
            value = float(fill)
        table = table.fill(value)
    if normalize is None and norm != "l1":
        raise InputError("--norm goes with --normalize, as in --normalize 1 --norm l2.")
    table = table if normalize is None else table.normalize(normalize, norm=norm)
    table = table.log1p() if log1p else table
    return chosen(table if map is None else table.map(map), select)
