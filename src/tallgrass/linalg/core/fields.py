"""The cells of a field, an array of more than two dimensions: those with values, and their weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from tallgrass.arguments import is_a
from tallgrass.data.block import Block
from tallgrass.data.folders import find_matches
from tallgrass.data.formats import format_of
from tallgrass.data.opening import list_paths
from tallgrass.data.options import ONE_ROW
from tallgrass.data.read import Data, read
from tallgrass.data.source import match_columns
from tallgrass.data.sources.axes import Axes
from tallgrass.data.sources.containers import find_variable
from tallgrass.data.table import Table
from tallgrass.engine.run import Items, Run
from tallgrass.errors import InputError, MissingValue
from tallgrass.linalg.core.small import Floats

_IMPUTE = ' Or let pca find them from the other columns: pass missing="impute" (--missing impute).'


def find_used_cells(run: Run, table: Table, only_complete: bool) -> Any:
    """Where those lie that have a value in some row, or in every row; None for all.

    Unless they must be complete, only gaps in row 0 cost a pass.
    """
    if (table.cells is None and not only_complete) or not table.rows:
        return None
    if not only_complete:
        first = replace(Items.of(replace(table, breaks=(1,))), count=1, plan=[0, 1], table=None)
        if run.fold("first rows", first, _has_values, np.logical_or).all():
            return None
    counts = _counts(run, table)
    used = counts[:-1] >= (counts[-1] if only_complete else 1)
    if only_complete and not used.any():
        raise InputError(
            f"No cell of {table.label} has a value in every row. Leave out the rows with most gaps."
        )
    return np.flatnonzero(used) if used.any() and not used.all() else None


@contextmanager
def naming_cells(run: Run, table: Table) -> Iterator[None]:
    """Around passes that a missing value ends: say which cells have gaps, and that they can be imputed."""
    try:
        yield
    except MissingValue as error:
        advice = f"{error}" + _IMPUTE * ("value is missing" in str(error))
        if table.grid is None or not table.is_whole or table.given_names:
            raise MissingValue(advice) from None
        counts = _counts(run, table)
        gappy = np.flatnonzero((counts[:-1] > 0) & (counts[:-1] < counts[-1]))
        if not len(gappy):
            raise MissingValue(advice) from None
        named = "; ".join(map(table.grid.cell_name, gappy[:3].tolist()))
        raise MissingValue(
            f"{advice} {len(gappy):,} of the cells are missing at some times only ({named}"
            f"{'; ...' * (len(gappy) > 3)}). To leave those cells out instead, pass drop_cells=True "
            "(--drop-cells)."
        ) from None


def read_column_weights(given: Data, table: Table) -> Floats:
    """One for each column, from weights that may have length 1 along some axes of a field."""
    shape = table.cells or (table.width,)
    try:
        given = _by_label(given, table)
        weights = np.asarray(read(given) if list_paths(given) else given, float)
        if weights.ndim == 1 and len(weights) == table.width:
            weights = weights.reshape(shape)
        if weights.ndim != len(shape):
            raise ValueError
        weights = np.broadcast_to(weights, shape).ravel()
    except InputError:
        raise
    except (ValueError, TypeError):
        raise InputError(
            f"column_weights must be numbers of shape {shape}, or of length 1 along some of those "
            "axes, as in weights[:, None]."
        ) from None
    # The cosine of a pole's latitude can round to just under 0.
    if not (np.isfinite(weights).all() and weights.min() > -1e-6 * weights.max()):
        raise InputError("column_weights must be finite and 0 or more, and not all 0.")
    return weights.clip(0)


def _by_label(given: Data, table: Table) -> Data:
    """A series goes by the columns' names, and a labelled array by their coordinates."""
    grid, whose = table.grid, f"column_weights and {table.label}"
    if (
        is_a(given, "pandas", "Series")
        and (names := table.given_names)
        and given.index.dtype.kind not in "iu"
    ):
        return given.to_numpy()[
            list(match_columns(names, table.label, list(map(str, given.index)), "column_weights"))
        ]
    if not (grid and grid.dims):
        return given
    if len(paths := [path for each in list_paths(given) for path in find_matches(each)]) == 1 and paths[
        0
    ].suffix.lower() in (".nc", ".nc4"):
        variable = find_variable(paths[0], format_of(paths[0]), None)
        found = variable.use_labelled(lambda each: each.load())
        given = given if found is None else found
    if not is_a(given, "xarray", "DataArray"):
        return given
    # As latitude for lat.
    alike = {
        own: dim
        for own in given.dims
        for dim in grid.dims
        if own not in grid.dims and str(own)[:3].lower() == dim[:3].lower() and dim not in given.dims
    }
    given = (
        given.rename(alike)
        if len(set(alike.values())) == len(alike) and all(own in given.coords for own in alike)
        else given
    )
    if not set(given.dims) <= set(grid.dims):
        return given
    lacking = {dim: size for dim, size in zip(grid.dims, grid.shape, strict=True) if dim not in given.dims}
    whole = given.expand_dims(lacking)
    theirs = Axes.of(whole, ONE_ROW, "column_weights").grid
    assert theirs is not None
    places = grid.places_in(theirs, whose)
    return whole.values.ravel()[slice(None) if places is None else list(places)]


def _counts(run: Run, table: Table) -> Any:
    """The values in each cell, and last the rows."""
    return run.fold("values", table, _count_values)


def _count_values(block: Block) -> Any:
    counts = np.zeros(block.width + 1, np.int64)
    for batch, _ in block.gapped(max(1, (1 << 18) // block.width), judged=False):
        counts += np.append(len(batch) - np.isnan(batch).sum(axis=0), len(batch))
    return counts


def _has_values(block: Block) -> Any:
    return _count_values(block)[:-1] > 0
