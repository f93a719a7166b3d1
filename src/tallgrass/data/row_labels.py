"""The labels of rows: pairing those of two inputs, and finding a table's in an AnnData."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tallgrass.data.levels import spell_level
from tallgrass.data.source import Source
from tallgrass.errors import InputError

if TYPE_CHECKING:
    from tallgrass.data.table import Table


def read_row_labels(sources: Sequence[Source]) -> Any:
    """Those of the first source that has any."""
    import pandas as pd

    labelled = next((source for source in sources if source.labels.names), None)
    return pd.RangeIndex(sources[0].rows) if labelled is None else labelled.labels.read()


def require_paired_rows(sources: Sequence[Source], others: Sequence[Source]) -> None:
    """Rows pair by position, which their labels must not contradict. Text is counted once it is parsed."""
    one, other = (next((each for each in some if each.labels.names), None) for some in (sources, others))
    if one is None or other is None or other in sources:
        return
    is_same_file = one.origin.locator is not None and one.origin.locator == other.origin.locator
    if (one.labels.are_positions and other.labels.are_positions) or (
        is_same_file and not one.schema.dims and one.origin.options.variable == other.origin.options.variable
    ):
        return
    mine, theirs = one.labels.read(), other.labels.read()
    if len(mine) != len(theirs) or mine.equals(theirs):
        return
    count_rows = [_counts_rows(each) for each in (mine, theirs)]
    mine, theirs = _spell(mine), _spell(theirs)
    if all(count_rows) or mine.equals(theirs):
        return
    is_reordered = mine.isin(theirs).all() and theirs.isin(mine).all()
    if is_reordered or not any(count_rows):
        row = int(np.argmax(mine != theirs))
        fault = "the same row labels in different orders" if is_reordered else "different row labels"
        raise InputError(
            f'{one.label} and {other.label} have {fault}: row {row} is "{mine[row]}" in one and '
            f'"{theirs[row]}" in the other. To pair them by label, align them first, as in y.loc[X.index]. '
            "To pair them by position, pass tallgrass.read(y, index=False) (--no-index)."
        )


def _counts_rows(index: Any) -> bool:
    """From 0, and perhaps again in each of its parts."""
    if index.nlevels > 1 or index.dtype.kind not in "iu" or index.hasnans:
        return False
    values = index.to_numpy(np.int64)
    return bool(((values == 0) | (np.diff(values, prepend=-2) == 1)).all() and values[:1].sum() == 0)


def _spell(index: Any) -> Any:
    """So that a label is the same in any type."""
    import pandas as pd

    from tallgrass.data.arrow import to_text
    from tallgrass.data.sources.frames import to_arrow

    levels = (to_text(to_arrow(index.get_level_values(at).to_series())) for at in range(index.nlevels))
    return pd.Index(
        map(", ".join, zip(*(map(spell_level, each.to_pylist()) for each in levels), strict=True))
    )


def find_cells(table: Table, cells: Any) -> Any:
    """Where the rows that are kept are among an AnnData's: -1 where they are not."""
    is_labelled = any(each.labels.names for each in table.owners)
    own = read_row_labels(table.owners).astype(str) if is_labelled else None
    return _find_places(own, table.rows, table.positions(), cells, "cells", table.label)


def find_genes(table: Table, genes: Any) -> Any:
    """The same of the columns."""
    import pandas as pd

    schema = table.owners[0].schema
    own = pd.Index(schema.names or [f"x{at}" for at in range(schema.width)])
    if table.columns == list(own):
        used = np.arange(len(own))
    else:
        places = {name: at for at, name in enumerate(own)}
        used = np.array([places.get(name, -1) for name in table.columns])
    is_mapped = any(step.verb == "map" for step in table.steps) and table.width != schema.width
    if (used < 0).any() or (schema.names is None and is_mapped):
        raise InputError(f"The columns of {table.label}, as it was prepared, are not its genes.")
    return _find_places(own if schema.names else None, schema.width, used, genes, "genes", table.label)


def _find_places(own: Any, count: int, used: Any, theirs: Any, what: str, label: str) -> Any:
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
