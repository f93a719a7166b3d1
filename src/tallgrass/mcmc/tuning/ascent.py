"""L-BFGS (Nocedal 1980) from many starts at once, each a column."""

from collections import deque

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.tuning.terrain import Terrain

_MEMORY = 6
# A climber stops when its next step promises less log density than this.
_ARRIVED = 1e-5


class Climbers:
    """Points that go uphill. Each has a `reach`, the most that a coordinate may move in one step.

    An iteration tries one step for every climber, and a failure shortens the next try. That is a line
    search in which no climber waits for another.
    """

    def __init__(self, terrain: Terrain, points: Array) -> None:
        heights = terrain.height(points)
        self._terrain = terrain
        self.points = points[:, np.isfinite(heights)]
        self.heights = heights[np.isfinite(heights)]
        self._reach = np.ones_like(self.heights)

    def climb(self, metric: Metric, widths: Array, iterations: int) -> None:
        """Go on, with `metric` as the first guess at the inverse Hessian."""

        def white_slope(points: Array) -> Array:
            return metric.pull(np.nan_to_num(self._terrain.slope(points, widths / 100), posinf=0, neginf=0))

        slope = white_slope(self.points)
        history: deque[tuple[Array, Array, Array]] = deque(maxlen=_MEMORY)
        scale = np.ones_like(self.heights)
        # A climber that stalled under the last metric gets a new chance.
        self._reach = np.maximum(self._reach, np.minimum(widths.max(), 1.0))
        for _ in range(iterations):
            white = _direction(slope, history, scale)
            move = metric.colour(white)
            length = np.abs(move).max(axis=0)
            share = np.minimum(1.0, self._reach / length)
            promised = share * _dot(white, slope)
            active = np.flatnonzero(promised > _ARRIVED)
            if not len(active):
                return
            tried = self.points + share * move
            heights = np.full_like(self.heights, -np.inf)
            heights[active] = self._terrain.height(tried[:, active])
            rose = heights > self.heights + 1e-4 * np.abs(promised)
            taken = (share * length)[active]
            self._reach[active] = np.where(
                rose[active], np.clip(3 * taken, self._reach[active], 1e12), taken / 4
            )
            if not rose.any():
                continue
            change = np.zeros_like(slope)
            change[:, rose] = slope[:, rose] - white_slope(tried[:, rose])
            slope = slope - change
            self.points = np.where(rose, tried, self.points)
            self.heights = np.where(rose, heights, self.heights)

            step = np.where(rose, share * white, 0.0)
            bend = _dot(step, change)
            curved = bend > 1e-12 * np.abs(promised)
            history.append((step, change, np.where(curved, 1 / bend, 0.0)))
            scale = np.where(curved, bend / _dot(change, change), np.where(rose, 4 * scale, scale))


def _direction(slope: Array, history: deque[tuple[Array, Array, Array]], scale: Array) -> Array:
    """The two-loop recursion. A pair of weight 0 has no effect."""
    direction = slope.copy()
    shares = []
    for step, change, weight in reversed(history):
        shares.append(weight * _dot(step, direction))
        direction -= shares[-1] * change
    direction *= scale
    for (step, change, weight), share in zip(history, reversed(shares), strict=True):
        direction += (share - weight * _dot(change, direction)) * step
    return direction


def _dot(first: Array, second: Array) -> Array:
    return np.einsum("ij,ij->j", first, second)
