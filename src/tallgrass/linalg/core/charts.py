"""Charts that several results have."""

import re
from collections.abc import Sequence

import numpy as np

from tallgrass.data.grid import Coordinate, Grid
from tallgrass.display.charts import Bars, Chart, Heat, Histogram, Points, SpatialMap, label
from tallgrass.engine.results import Result, some_rows
from tallgrass.linalg.core.small import Floats


def draw_rows(result: Result, name: str, axis: str) -> list[Chart]:
    """The first two columns of a per-row field."""
    rows, title = some_rows(result, name), f"A sample of {name}"
    if rows is None:
        return []
    if rows.shape[1] == 1:
        return [Histogram(title, f"{axis} 0", "rows", rows[:, 0])]
    return [Points(title, f"{axis} 0", f"{axis} 1", rows)]


def draw_vector(title: str, vector: Floats, names: Sequence[str] | None, grid: Grid | None = None) -> Chart:
    """Its largest entries; or of a field, a map of the first plane."""
    if vector.ndim > 1:
        return _map(title, vector, grid) or Heat(title, "", "", vector[(0,) * (vector.ndim - 2)])
    order = np.argsort(-np.abs(vector), kind="stable")
    return Bars(title, "", "", [names[at] for at in order] if names else order.tolist(), vector[order])


def _map(title: str, field: Floats, grid: Grid | None) -> SpatialMap | None:
    """On latitude and longitude, or else on the coordinates of the last two axes."""
    numeric = [
        each
        for each in (grid.coords if grid else ())
        if each.values.dtype.kind in "iuf" and np.isfinite(each.values).all()
    ]

    def found(words: str, axis: int) -> Coordinate | None:
        attributes = (grid and grid.attributes) or {}
        named = (
            each
            for each in numeric
            if re.search(words, f"{each.name} {attributes.get(each.name, {}).get('units', '')}".lower())
        )
        return next(named, None) or next((each for each in numeric if each.axes == (axis,)), None)

    y, x = (
        found(r"(^|_)r?lat|^y |degrees?_n", field.ndim - 2),
        found(r"(^|_)r?lon|^x |degrees?_e", field.ndim - 1),
    )
    if y is None or x is None or len(axes := {*y.axes, *x.axes}) != 2:
        return None
    plane = tuple(slice(None) if axis in axes else 0 for axis in range(field.ndim))
    spread = (np.expand_dims(each.values, tuple({*range(field.ndim)} - {*each.axes})) for each in (x, y))
    east, north = (np.broadcast_to(each, field.shape)[plane] for each in spread)
    values = field[plane]
    for each in (x, y):
        if len(each.axes) == 1:  # A longitude may wrap round within the file.
            index = (slice(None),) * sorted(axes).index(each.axes[0]) + (np.argsort(each.values),)
            east, north, values = east[index], north[index], values[index]
    return SpatialMap(title, label(x.name), label(y.name), values, east, north)


def draw_gaussians(
    means: Floats, covariances: Floats, names: Sequence[str] | None, rows: Floats | None = None
) -> Chart:
    """In the first two columns. `rows` has those columns, and then each row's Gaussian."""
    axes, angles = list(map(label, names or ["x0", "x1"])), np.linspace(0, 2 * np.pi, 100)
    if means.shape[1] == 1:
        bounds = means + [-1.96, 1.96] * np.sqrt(covariances[:, 0])
        return Bars("95% of the mass", axes[0], "", range(len(means)), means[:, 0], bounds)
    values, turns = np.linalg.eigh(covariances[:, :2, :2])
    circle = np.sqrt(-2 * np.log(0.05)) * np.array([np.cos(angles), np.sin(angles)])
    outlines = means[:, None, :2] + (turns * np.sqrt(values.clip(0))[:, None] @ circle).mT
    points, groups = (
        (means[:, :2], range(len(means))) if rows is None else (rows[:, :2], rows[:, 2].astype(int))
    )
    return Points("95% of the mass", axes[0], axes[1], points, groups, list(outlines))
