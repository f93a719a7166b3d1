"""A result as an xarray Dataset."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tallgrass.data.grid import Grid
from tallgrass.engine.rows import origin_of, row_fields
from tallgrass.errors import StoreError
from tallgrass.store.results import Result

# Larger per-row fields stay lazy.
_MOST_LOADED_BYTES = 1 << 26


def dataset_of(result: Result, grid: Grid | None, row_labels: Callable[[], Any]) -> Any:
    import xarray

    variables, attributes = {}, {}
    for field in result._public_fields():
        value = getattr(result, field.name)
        if isinstance(value, np.ndarray) and "dims" in field.metadata:
            variables[field.name] = _on_grid(field.metadata["dims"], value, grid)
        elif isinstance(value, bool | int | float | str):
            attributes[field.name] = (
                int(value) if isinstance(value, bool) else value
            )  # NetCDF has no booleans.
    dataset = xarray.Dataset(variables, attrs=attributes)
    labels = {dim: names for dim, names in result._labels().items() if dim in dataset.dims}
    dataset = dataset.assign_coords(
        labels
        | {dim: np.arange(dataset.sizes[dim]) for dim in ("component", "factor") if dim in dataset.dims}
    )
    if grid and grid.dims and set(grid.dims) <= set(dataset.dims):
        dataset = dataset.assign_coords(
            {
                name: ([grid.dims[axis] for axis in axes], values, (grid.attributes or {}).get(name))
                for name, axes, values in grid.coords
            }
        )
    return _with_rows(dataset, result, row_labels)


def _on_grid(dims: tuple[str, ...], values: Any, grid: Grid | None) -> tuple[tuple[str, ...], Any]:
    """The axis of the columns becomes those of the grid. Some results have it in that shape already."""
    if grid is not None and "column" in dims[: values.ndim]:
        at = dims.index("column")
        before, after = (
            values.shape[:at],
            values.shape[values.ndim - min(len(dims) - at - 1, values.ndim - at - 1) :],
        )
        if values.size == math.prod((*before, *grid.shape, *after)):
            own = grid.dims or tuple(f"column_{axis}" for axis in range(len(grid.shape)))
            return (*dims[:at], *own, *dims[at + 1 :][: len(after)]), values.reshape(
                *before, *grid.shape, *after
            )
    return dims[: values.ndim], values


def _with_rows(dataset: Any, result: Result, row_labels: Callable[[], Any]) -> Any:
    fields, index = row_fields(type(result)), None
    with suppress(StoreError):
        index = row_labels() if fields else None
    if index is None:
        fields = {name: each for name, each in fields.items() if name in origin_of(result).kept}
    dim = "row" if index is None or index.name is None or index.name in dataset else str(index.name)
    for name, field in fields.items():
        values = getattr(result, name)
        dataset[name] = (
            (dim, *field.dims),
            values.compute() if values.nbytes <= _MOST_LOADED_BYTES else values,
        )
    levels = [] if index is None else list(map(index.get_level_values, range(index.nlevels)))
    levels = [each.tz_convert(None) if getattr(each, "tz", None) else each for each in levels]  # To UTC.
    names = [dim] if len(levels) == 1 else [str(each.name or f"level_{at}") for at, each in enumerate(levels)]
    return dataset.assign_coords(
        {name: (dim, np.asarray(each)) for name, each in zip(names, levels, strict=True)}
    )
