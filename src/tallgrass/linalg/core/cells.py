"""The cells of a field, an array of more than two dimensions: those with values, and their weights."""

from typing import Any

import numpy as np

from tallgrass.data.block import Block
from tallgrass.data.opening import paths_of
from tallgrass.data.options import ONE_ROW
from tallgrass.data.read import Data, read
from tallgrass.data.source import matched_columns
from tallgrass.data.sources.axes import Axes
from tallgrass.data.table import Table
from tallgrass.engine.run import Run
from tallgrass.engine.steps.step import blocks_of
from tallgrass.errors import InputError
from tallgrass.identity.contents import is_a
from tallgrass.linalg.core.arguments import given_names
from tallgrass.linalg.core.small import Floats


def used_cells(run: Run, table: Table) -> Any:
    """Where those lie that have a value in some row, or None for all. Only gaps in row 0 cost a pass."""
    if table.cells is None or not table.rows:
        return None
    if run.fold("glance", blocks_of(table.head(1)), _has_values, np.logical_or).all():
        return None
    used = run.fold("cells", blocks_of(table), _has_values, np.logical_or)
    return np.flatnonzero(used) if used.any() and not used.all() else None


def weights_of(given: Data, table: Table) -> Floats:
    """One for each column, from weights that may have length 1 along some axes of a field."""
    shape = table.cells or (table.width,)
    try:
        given = _by_label(given, table)
        weights = np.asarray(read(given) if paths_of(given) else given, float)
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
        and (names := given_names(table))
        and given.index.dtype.kind not in "iu"
    ):
        return given.to_numpy()[
            list(matched_columns(names, table.label, list(map(str, given.index)), "column_weights"))
        ]
    if not (is_a(given, "xarray", "DataArray") and grid and grid.dims and set(given.dims) <= set(grid.dims)):
        return given
    lacking = {dim: size for dim, size in zip(grid.dims, grid.shape, strict=True) if dim not in given.dims}
    whole = given.expand_dims(lacking)
    theirs = Axes.of(whole, ONE_ROW, "column_weights").grid
    assert theirs is not None
    places = grid.places_in(theirs, whose)
    return whole.values.ravel()[slice(None) if places is None else list(places)]


def _has_values(block: Block) -> Any:
    found = np.zeros(block.width, bool)
    for panel in block.pieces[0].panels(max(1, (1 << 18) // block.width)):
        found |= ~np.isnan(panel).all(axis=0)
    return found
