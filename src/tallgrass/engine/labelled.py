"""Results of tall data. They keep their input's labels and preparation, and apply to other rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tallgrass.data.dask_array import da
from tallgrass.data.grid import Grid
from tallgrass.data.matching import matched, opened, recipe_of, replayed
from tallgrass.data.prepared.steps import Inputs, Recipe, Step
from tallgrass.data.read import Data, Missing, chosen
from tallgrass.data.row_map import RowMap
from tallgrass.data.source import Panel
from tallgrass.data.table import Table
from tallgrass.engine.datasets import dataset_of
from tallgrass.engine.rows import input_of, origin_of
from tallgrass.errors import InputError
from tallgrass.store.results import Result


class Application(NamedTuple):
    """What a fit computes for the rows of a table. `usable` tells the finite rows for which it can.

    `check` refuses a table, once its text is parsed.
    """

    name: str
    table: Table
    rows: RowMap
    usable: Callable[[Panel], Any] | None = None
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
        table = replayed(table, self._with_functions(recipe.steps), needed or columns or ())
        return table[columns] if columns else table

    def _opened(self, data: Data) -> Table:
        return opened(data, self._recipe)

    def _with_functions(self, steps: Sequence[Step]) -> list[Step]:
        """The user's own, where the caller still has them."""
        live = [each for each in origin_of(self).steps if each.verb == "map"]
        return [next(filter(step.is_like, live), step) for step in steps]

    def _matching(self, data: Data, names: list[str] | None, width: int) -> Table:
        return matched(self._prepared(data, names, width), Inputs(names, width, self._grid))


def with_labels(result: Result, table: Table | None, filtered: int) -> Result:
    """An operation counts as dropped all the rows that it did not see."""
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
    return replace(result, **changes) if changes else result
