"""Charts that several results have."""

from collections.abc import Sequence

import numpy as np

from tallgrass.display.charts import Bars, Chart, Heat, Histogram, Points, label
from tallgrass.engine.rows import some_rows
from tallgrass.linalg.core.small import Floats
from tallgrass.store.results import Result


def of_rows(result: Result, name: str, axis: str) -> list[Chart]:
    """The first two columns of a per-row field."""
    rows, title = some_rows(result, name), f"A sample of {name}"
    if rows is None:
        return []
    if rows.shape[1] == 1:
        return [Histogram(title, f"{axis} 1", "rows", rows[:, 0])]
    return [Points(title, f"{axis} 1", f"{axis} 2", rows)]


def of_vector(title: str, vector: Floats, names: Sequence[str] | None) -> Chart:
    """Its largest entries; or of a field, a map of the first plane."""
    if vector.ndim > 1:
        return Heat(title, "", "", vector[(0,) * (vector.ndim - 2)])
    order = np.argsort(-np.abs(vector), kind="stable")
    return Bars(title, "", "", [names[at] for at in order] if names else order.tolist(), vector[order])


def of_gaussians(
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
