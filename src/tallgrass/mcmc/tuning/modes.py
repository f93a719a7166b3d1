"""The search for modes, and the rule by which a place is given up.

Height is not mass: the highest points of a hierarchical model are deep in a funnel's neck. So a summit only
earns a few of the chains, and a chain is only given up for the mass around it.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import take
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.tuning.blocks import Lanes
from tallgrass.mcmc.tuning.lbfgs import Places, climb
from tallgrass.mcmc.tuning.starts import Starts, opposite_pairs

# The curvature of a black box takes the square of its size in calls.
_MOST_CURVED = 100
_RADII = np.geomspace(0.5, 3000, 30)
_WEIGHING_POINTS = 32


def climbed(lanes: Lanes, starts: Starts, points: Array) -> Places:
    unknown = np.zeros(points.shape[1])
    found: Places = lanes.each("search", partial(climb, starts), Places(points, unknown, points, unknown))
    return found


class Survey(NamedTuple):
    """Heights along rays from the posterior's centre, at `_RADII` in its own units.

    One pair of rays is the diagonal, which no random direction comes near in many dimensions.
    """

    centre: Array
    rays: Array
    heights: Array

    @classmethod
    def around(
        cls, lanes: Lanes, centre: Array, widths: Array, count: int, rng: np.random.Generator
    ) -> "Survey":
        rays, points = cls.layout(centre, widths, count, rng)
        return cls(centre, rays, lanes.heights("rays", points).reshape(count, -1))

    @staticmethod
    def layout(centre: Array, widths: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """The rays, and the points on them."""
        rays = widths * opposite_pairs(len(centre), count, rng)
        rays[:, -2:] = np.exp(np.log(widths).mean()) * np.array([1, -1])
        return rays, (centre[..., None] + rays[..., None] * _RADII).reshape(len(centre), -1)

    def outposts(self) -> Array:
        """A start for a scout on each ray: far out, or best of all where the density rises again."""
        rises = np.where(np.diff(self.heights, axis=1) > 1, self.heights[:, 1:], -np.inf)
        far = np.repeat(np.geomspace(5, 100, -(-len(rises) // 2)), 2)[: len(rises)]
        return self.centre + self.rays * np.where(
            rises.max(axis=1) > -np.inf, _RADII[1:][rises.argmax(axis=1)], far
        )

    def shelf(self) -> float | None:
        """A radius beyond a dip that holds mass again, as the slab around a spike does. It has no summit."""
        masses = np.median(self.heights, axis=0) + len(self.centre) * np.log(_RADII)
        first = int(masses[_RADII < 5].argmax())
        rises = masses[first:] > np.minimum.accumulate(masses[first:]) + 1
        outer = np.where(rises & (masses[first:] > masses[first] - 8), masses[first:], -np.inf)
        return float(_RADII[first + outer.argmax()]) if outer.max() > -np.inf else None


def distinct_summits(lanes: Lanes, found: Places, most: int) -> Places:
    """Those that scouts have arrived at and that may hold mass, the heaviest first."""
    masses = found.heights + np.log(found.widths).sum(axis=0)
    left = np.array([at for at in np.argsort(-masses, kind="stable") if found.arrived[at]], int)
    left, summits = left[holds_mass(masses[left], len(found.points))] if len(left) else left, list[int]()
    while len(left) and len(summits) < most:
        summits.append(top := left[0])
        level = left[np.abs(found.heights[left] - found.heights[top]) < 0.2]
        gaps = (found.points[:, level] - found.points[:, [top]]) / found.widths[:, [top]]
        # On a ridge, scouts stop many widths apart.
        if len(far := level[np.abs(gaps).max(axis=0) > 1]):
            between = lanes.heights("ridges", found.points[:, far] * 0.6 + found.points[:, [top]] * 0.4)
            level = np.setdiff1d(level, far[np.abs(between - found.heights[top]) > 0.4])
        left = left[~np.isin(left, level)]
    return take(found, np.array(summits, int))  # type: ignore[no-any-return]


def holds_mass(log_masses: Array, size: int) -> Array:
    """Which are not negligible beside the largest, by a margin that allows for how roughly each is known."""
    log_masses = np.where(np.isnan(log_masses), -np.inf, log_masses)
    return log_masses >= log_masses.max(axis=-1, keepdims=True) - 10 - min(size, 4 * math.sqrt(size))


def refilled(kept: Array) -> Array:
    """For each chain, itself or one of those that are kept."""
    return np.where(kept, np.arange(len(kept)), np.flatnonzero(kept)[np.cumsum(~kept) % kept.sum()])


def nearest(summits: Places, points: Array) -> Array:
    """For each point, the number of its summit."""
    pairs = zip(summits.points.T, summits.widths.T, strict=True)
    distances = [(((points.T - summit) / widths) ** 2).sum(axis=1) for summit, widths in pairs]
    return np.argmin(distances, axis=0) if distances else np.zeros(points.shape[1], int)


@record("mcmc.Peak")
class Peak(NamedTuple):
    """About this share of the posterior has a log density above the level."""

    level: float
    share: float


def narrow_peak(
    lanes: Lanes, summits: Places, logp: Array, metric: Metric, rng: np.random.Generator
) -> Peak | None:
    """A summit above the chains that holds mass, by importance sampling. They may never come by it.

    The mass that the chains do see is taken to be that of a normal with their metric.
    """
    size = len(summits.points)
    seen = np.median(logp) + size / 2 + metric.log_volume()
    masses = summits.heights + np.log(summits.widths).sum(axis=0)
    for top in np.flatnonzero((summits.heights > np.median(logp) + size / 2 + 3) & (masses > seen - 8))[:1]:
        white = rng.standard_normal((size, _WEIGHING_POINTS))
        heights = lanes.heights("peak", summits.points[:, [top]] + summits.widths[:, [top]] * white)
        level = np.quantile(heights, 0.25, method="lower")
        weights = (heights + (white**2).sum(axis=0) / 2)[heights >= level]
        share = expit(
            logsumexp(weights) - math.log(_WEIGHING_POINTS) + masses[top] - summits.heights[top] - seen
        )
        return Peak(float(level), float(share)) if share > 0.01 else None
    return None


def curvature(lanes: Lanes, summit: Places) -> Metric | None:
    """The metric whose covariance is the inverse of the Hessian, from heights alone."""
    size, widths = len(summit.points), summit.widths
    if not 1 < size <= _MOST_CURVED:
        return None
    rows, columns = np.triu_indices(size)
    offsets = widths * (np.eye(size)[:, rows] + np.eye(size)[:, columns]) / 8
    heights = lanes.heights("curvature", summit.points + np.hstack([offsets, -offsets]))
    bends = np.zeros((size, size))
    bends[rows, columns] = bends[columns, rows] = 64 * (
        2 * summit.heights - heights.reshape(2, -1).sum(axis=0)
    )
    hessian = (bends - np.add.outer(np.diag(bends), np.diag(bends)) / 4) / 2
    if not np.isfinite(hessian).all():
        return None
    curvatures, axes = np.linalg.eigh(hessian)
    return Metric(widths * axes / np.sqrt(np.clip(np.abs(curvatures), 1e-10, 1e6)))
