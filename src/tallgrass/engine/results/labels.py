"""Results of tall data. They keep their input's labels and preparation, and apply to other rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.block import RowMap
from tallgrass.data.dask_array import da
from tallgrass.data.grid import Grid
from tallgrass.data.matching import match_inputs, open_like_fit, recipe_of, replay_steps
from tallgrass.data.prepared.steps import Inputs, Recipe, Step
from tallgrass.data.read import Data, Missing, chosen
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.results.fields import Result
from tallgrass.engine.results.rows import input_of, origin_of, row_fields
from tallgrass.errors import InputError, StoreError


class Application(NamedTuple):
    """What a fit computes for the rows of a table. `usable` tells the finite rows for which it can.

    `check` refuses a table, once its text is parsed.
    """

    name: str
    table: Table
    rows: RowMap
    usable: Callable[[Batch], Any] | None = None
    check: Callable[[Table], None] | None = None

    def lazily(self, missing: Missing) -> da.Array:
        table = chosen(self.table, missing=missing)
        if self.check is not None:
            self.check(table := table.parsed())
        return table.map_rows(*self.rows, if_small_at_once=True)


@dataclass(frozen=True, eq=False, repr=False)
class Counted(Result):
    """`filtered` counts the rows that `where` left out."""

    filtered: int = field(default=0, kw_only=True, metadata={"if any": True})


@dataclass(frozen=True, eq=False, repr=False)
class Labelled(Counted):
    _grid: Grid | None = field(default=None, kw_only=True, metadata={"hidden": True})
    _recipe: Recipe | None = field(default=None, kw_only=True, metadata={"hidden": True})

    @property
    def coords(self) -> dict[str, Any]:
        """The coordinates of the columns, if the input was a labelled array."""
        return {name: values for name, _, values in self._grid.coords} if self._grid else {}

    def row_labels(self) -> Any:
        """A pandas index with the label of each row that was used, read from the input."""
        return input_of(self).only(getattr(self, "used", None)).row_labels()

    def to_xarray(self) -> Any:
        """A Dataset of the arrays, on the input's coordinates. Per-row fields need the input."""
        return dataset_of(self, self._grid, self.row_labels)

    def _applied(self, data: Data) -> Application:
        """What `apply` writes."""
        raise InputError(f"A {type(self).__name__} has nothing to compute for other rows.")

    def _prepared(self, data: Data, needed: Sequence[str] | None, width: int | None = None) -> Table:
        """As the input was. Of columns without names, it gives the first `width` that the fit had."""
        table, recipe = self._opened(data), self._recipe
        if recipe is None or not recipe.steps:
            return table
        columns = recipe.columns[:width] if recipe.columns and needed is None else None
        table = replay_steps(table, self._with_functions(recipe.steps), needed or columns or ())
        return table[columns] if columns else table

    def _opened(self, data: Data) -> Table:
        return open_like_fit(data, self._recipe)

    def _with_functions(self, steps: Sequence[Step]) -> list[Step]:
        """The user's own, where the caller still has them."""
        live = [each for each in origin_of(self).steps if each.verb == "map"]
        return [next(filter(step.is_like, live), step) for step in steps]

    def _matching(self, data: Data, names: list[str] | None, width: int) -> Table:
        return match_inputs(self._prepared(data, names, width), Inputs(names, width, self._grid))


def with_labels(result: Result, table: Table | None, filtered: int, extra_passes: int) -> Result:
    """An operation counts as dropped all the rows that it did not see, and only the passes that it made."""
    changes: dict[str, Any] = {}
    if table is not None and isinstance(result, Labelled):
        changes = {
            name: each
            for name, each in (("_grid", table.grid), ("_recipe", result._recipe or recipe_of(table)))
            if each
        }
    if filtered and isinstance(result, Counted):
        changes["filtered"] = result.filtered + filtered
        changes |= {"dropped": vars(result)["dropped"] - filtered} if "dropped" in vars(result) else {}
    if extra_passes and "passes" in vars(result):
        changes["passes"] = vars(result)["passes"] + extra_passes
    return replace(result, **changes) if changes else result


# Larger per-row fields stay lazy.
_MOST_LOADED_BYTES = 1 << 26


def dataset_of(result: Result, grid: Grid | None, row_labels: Callable[[], Any]) -> Any:
    import xarray

    variables, attributes = {}, {}
    for declared in result._public_fields():
        value = getattr(result, declared.name)
        if isinstance(value, np.ndarray) and "dims" in declared.metadata:
            variables[declared.name] = _on_grid(declared.metadata["dims"], value, grid)
        elif isinstance(value, bool | int | float | str):
            attributes[declared.name] = (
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
    for name, row_field in fields.items():
        values = getattr(result, name)
        dataset[name] = (
            (dim, *row_field.dims),
            values.compute() if values.nbytes <= _MOST_LOADED_BYTES else values,
        )
    levels = [] if index is None else list(map(index.get_level_values, range(index.nlevels)))
    levels = [each.tz_convert(None) if getattr(each, "tz", None) else each for each in levels]  # To UTC.
    names = [dim] if len(levels) == 1 else [str(each.name or f"level_{at}") for at, each in enumerate(levels)]
    return dataset.assign_coords(
        {name: (dim, np.asarray(each)) for name, each in zip(names, levels, strict=True)}
    )
