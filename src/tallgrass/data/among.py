"""Where a table's rows and columns are among the cells and the genes of an AnnData: -1 where they are not."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tallgrass.data.naming import row_labels
from tallgrass.data.table import Table
from tallgrass.errors import InputError


def cells_among(table: Table, cells: Any) -> Any:
    """Of the rows that are kept."""
    own = row_labels(table.owners).astype(str) if any(each.index_names for each in table.owners) else None
    return _places(own, table.rows, table.positions(), cells, "cells", table.label)


def genes_among(table: Table, genes: Any) -> Any:
    import pandas as pd

    source = table.owners[0]
    numbered = [f"x{at}" for at in range(source.width)]
    own = pd.Index(source.names or numbered)
    if table.columns == list(own):
        used = np.arange(len(own))
    else:
        places = {name: at for at, name in enumerate(own)}
        used = np.array([places.get(name, -1) for name in table.columns])
    if (used < 0).any() or (
        source.names is None
        and any(step.verb == "map" for step in table.steps)
        and table.width != source.width
    ):
        raise InputError(f"The columns of {table.label}, as it was prepared, are not its genes.")
    return _places(own if source.names else None, source.width, used, genes, "genes", table.label)


def _places(own: Any, count: int, used: Sequence[int] | Any, theirs: Any, what: str, label: str) -> Any:
    """Where one side has no names, or both have the same ones, by position."""
    if own is None and count != len(theirs):
        raise InputError(f"{label} has {count:,} {what} without names, but the AnnData has {len(theirs):,}.")
    if own is None or own.equals(theirs):
        return np.asarray(used)
    if not (own[used].is_unique and theirs.is_unique):
        raise InputError(f"The names of the {what} are not unique, so they can't be matched. Make them so.")
    if ((places := theirs.get_indexer(own[used])) < 0).all():
        raise InputError(f"The AnnData has none of the {what} of {label}, such as {own[used[0]]}.")
    return places
