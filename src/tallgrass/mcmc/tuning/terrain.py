"""The density as the search for modes sees it: heights, slopes and curvature, with or without a gradient."""

from collections.abc import Callable

import numpy as np

from tallgrass.errors import TallgrassError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.metric import MOST_DENSE, Metric
from tallgrass.mcmc.target import Target

# Points evaluated at once. The user's code may hold a row of data for each.
_BATCH = 256


class Terrain:
    """The search visits wild places, where a sound model may overflow or fail to factor a matrix.

    Such errors count as zero density here, and here alone: one that a chain meets reaches the user.
    """

    def __init__(self, target: Target) -> None:
        self._target = target

    def height(self, points: Array) -> Array:
        logp = _forgiving(self._target.logp, points, ())
        return np.where(np.isfinite(logp), logp, -np.inf)

    def slope(self, points: Array, steps: Array) -> Array:
        """The gradient; failing one, central differences with a step for each coordinate."""
        if self._target.has_grad:
            return _forgiving(self._target.grad, points, (len(points),))
        slopes = np.empty_like(points)
        for row, step in enumerate(steps):
            moved = np.tile(points, 2)
            moved[row] += np.repeat([step, -step], points.shape[1])
            above, below = self.height(moved).reshape(2, -1)
            slopes[row] = (above - below) / (2 * step)
        return slopes

    def widths(self, point: Array, guess: Array) -> Array:
        """For each coordinate, the distance over which the log density bends by about 1."""
        here = self.height(point[:, None])[0]
        # Far from the mode, a bend of 1 would be lost in the rounding of the height.
        bend_wanted = max(1.0, 1e-10 * abs(here))
        steps = guess * np.sqrt(bend_wanted)
        rows = np.arange(len(point))
        for _ in range(24):
            above, below = (self._along_axes(point, rows, sign * steps[rows]) - here for sign in (1, -1))
            one_sided = np.isinf(above) | np.isinf(below)
            bend = np.abs(np.where(one_sided, 2 * np.maximum(above, below), above + below)) / bend_wanted
            steps[rows] *= np.clip(bend**-0.4, 0.1, 10)
            rows = rows[(bend < 0.5) | (bend > 2)]
            if not len(rows):
                break
        return np.clip(steps / np.sqrt(bend_wanted), 1e-14 * np.abs(point) + 1e-30, 1e30)

    def laplace(self, point: Array, widths: Array) -> Metric:
        """The metric whose covariance is the inverse of the Hessian, with its curvatures made positive."""
        size = len(point)
        if not 1 < size <= MOST_DENSE:
            return Metric(widths[:, None])
        steps = np.diag(widths / 4)
        slopes = self.slope(point[:, None] + np.hstack([steps, -steps]), widths / 4)
        hessian = 2 * widths[:, None] * (slopes[:, size:] - slopes[:, :size])
        hessian = np.nan_to_num((hessian + hessian.T) / 2, nan=0, posinf=0, neginf=0)
        # In these units the diagonal is near 1, except at a boundary or a kink, where the width is better.
        sound = np.abs(np.log(np.abs(np.diag(hessian)))) < 3
        curvatures, axes = np.linalg.eigh(np.where(np.outer(sound, sound), hessian, np.eye(size)))
        return Metric(widths[:, None] * axes / np.sqrt(np.clip(np.abs(curvatures), 1e-11, 1e6)))

    def _along_axes(self, point: Array, rows: Array, steps: Array) -> Array:
        heights = []
        for start in range(0, len(rows), _BATCH):
            batch = rows[start : start + _BATCH]
            moved = np.repeat(point[:, None], len(batch), axis=1)
            moved[batch, np.arange(len(batch))] += steps[start : start + _BATCH]
            heights.append(self.height(moved))
        return np.concatenate(heights)


def _forgiving(function: Callable[[Array], Array], points: Array, shape: tuple[int, ...]) -> Array:
    """The function's values, with NaN for the points at which its arithmetic raises."""
    count = points.shape[1]
    if count <= _BATCH:
        try:
            return function(points)
        except TallgrassError:
            raise
        except (ArithmeticError, ValueError):
            if count == 1:
                return np.full((*shape, 1), np.nan)
    halves = np.array_split(points, 2, axis=1)
    return np.concatenate([_forgiving(function, half, shape) for half in halves], axis=-1)
