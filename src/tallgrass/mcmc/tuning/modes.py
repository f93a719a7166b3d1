"""The search for the places that hold the posterior's mass, and a normal fit to each.

The highest point need not be one: a funnel's is deep in its neck. So fits are also made on the way up, and
all are judged by the mass that their draws find, as in Pathfinder (Zhang and others 2022).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.tuning.ascent import Climbers
from tallgrass.mcmc.tuning.terrain import Terrain

_ROUNDS = (2, 4, 8, 16, 32, 32, 64, 64, 64, 64)
_MOST_MODES = 16
# A mode is dropped only if its log mass is this far below the best one's.
_NEGLIGIBLE = 12.0


class Fit(NamedTuple):
    """A normal fit, an importance estimate of the log mass around it, and the spread of the log weights."""

    centre: Array
    metric: Metric
    log_mass: float
    doubt: float

    def draw(self, terrain: Terrain, count: int, rng: np.random.Generator) -> Array:
        """Draws from the fit, each pulled toward the centre until its density is plausible."""
        size = len(self.centre)
        offsets = self.metric.colour(rng.standard_normal((size, count)))
        floor = terrain.height(self.centre)[0] - size - 10
        for _ in range(60):
            low = terrain.height(self.centre + offsets) < floor
            if not low.any():
                break
            offsets[:, low] /= 2
        return self.centre + np.where(low, 0.0, offsets)


def find_modes(terrain: Terrain, starts: Array, rng: np.random.Generator) -> list[Fit]:
    """A fit for each mode that some start climbs to and that may hold mass, the heaviest first."""
    climbers = Climbers(terrain, starts)
    widths = np.ones(len(starts))
    on_the_way = []
    for iterations in _ROUNDS:
        before = climbers.heights
        fit, widths = _fit(terrain, climbers.points[:, np.argmax(before)], widths, rng)
        on_the_way.append(fit)
        climbers.climb(fit.metric, widths, iterations)
        # Climbers that would need hundreds more rounds like this one are not worth waiting for.
        behind = climbers.heights.max() - climbers.heights
        if iterations >= 16 and (climbers.heights - before < 0.01 + behind / 300).all():
            break

    summits: list[Fit] = []
    points = climbers.points[:, np.argsort(-climbers.heights, kind="stable")]
    while points.shape[1] and len(summits) < _MOST_MODES:
        fit, _ = _fit(terrain, points[:, 0], widths, rng)
        summits.append(fit)
        white = fit.metric.whiten(points - fit.centre)
        points = points[:, (white**2).sum(axis=0) > 4]

    best = max(summits + on_the_way, key=lambda fit: fit.log_mass)
    kept = [
        fit for fit in summits if fit.log_mass >= best.log_mass - _NEGLIGIBLE - min(best.doubt, len(starts))
    ]
    return sorted(kept, key=lambda fit: -fit.log_mass) or [best]


def _fit(terrain: Terrain, point: Array, guess: Array, rng: np.random.Generator) -> tuple[Fit, Array]:
    widths = terrain.widths(point, guess)
    metric = terrain.laplace(point, widths)
    white = rng.standard_normal((len(point), 128))
    heights = terrain.height(point[:, None] + metric.colour(white))
    log_weights = heights + (white**2).sum(axis=0) / 2 + metric.log_volume()
    finite = log_weights[np.isfinite(log_weights)]
    doubt = float(finite.max() - np.median(finite)) if len(finite) else np.inf
    return Fit(point[:, None], metric, float(logsumexp(log_weights)), doubt), widths
