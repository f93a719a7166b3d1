"""The search for modes, and the rule by which a place is given up.

Density is not mass: a hierarchical model is densest deep in a funnel's neck. So an optimum only
earns a few of the chains, and a chain is only given up for the mass around it.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import take
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.tuning.blocks import BlockMap
from tallgrass.mcmc.tuning.lbfgs import Optima, maximize
from tallgrass.mcmc.tuning.scaling import REFERENCE
from tallgrass.mcmc.tuning.starts import Starts, opposite_pairs

# The curvature of a black box takes the square of its size in calls.
_MOST_CURVED = 100
_RADII = np.geomspace(0.5, 3000, 30)
_WEIGHING_POINTS = 32


def search_from(tasks: BlockMap, starts: Starts, points: Array) -> Optima:
    unknown = np.zeros(points.shape[1])
    found: Optima = tasks.each("search", partial(maximize, starts), Optima(points, unknown, points, unknown))
    return found


class Rays(NamedTuple):
    """Log densities along rays from the posterior's centre, at `_RADII` in its own units.

    One pair of rays is the diagonal, which no random direction comes near in many dimensions.
    """

    centre: Array
    rays: Array
    logps: Array

    @classmethod
    def around(
        cls, tasks: BlockMap, centre: Array, widths: Array, count: int, rng: np.random.Generator
    ) -> "Rays":
        rays, points = cls.layout(centre, widths, count, rng)
        return cls(centre, rays, tasks.logps("rays", points).reshape(count, -1))

    @staticmethod
    def layout(centre: Array, widths: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """The rays, and the points on them."""
        rays = widths * opposite_pairs(len(centre), count, rng)
        rays[:, -2:] = np.exp(np.log(widths).mean()) * np.array([1, -1])
        return rays, (centre[..., None] + rays[..., None] * _RADII).reshape(len(centre), -1)

    def choose_starts(self) -> Array:
        """A start for a search on each ray: far out, or best of all where the density rises again."""
        rises = np.where(np.diff(self.logps, axis=1) > 1, self.logps[:, 1:], -np.inf)
        far = np.repeat(np.geomspace(5, 100, -(-len(rises) // 2)), 2)[: len(rises)]
        return self.centre + self.rays * np.where(
            rises.max(axis=1) > -np.inf, _RADII[1:][rises.argmax(axis=1)], far
        )

    def plateau(self) -> float | None:
        """A radius beyond a dip that holds mass again, as the slab around a spike does. It has no mode."""
        masses = np.median(self.logps, axis=0) + len(self.centre) * np.log(_RADII)
        first = int(masses[_RADII < 5].argmax())
        rises = masses[first:] > np.minimum.accumulate(masses[first:]) + 1
        outer = np.where(rises & (masses[first:] > masses[first] - 8), masses[first:], -np.inf)
        return float(_RADII[first + outer.argmax()]) if outer.max() > -np.inf else None


def find_distinct_modes(tasks: BlockMap, found: Optima, most: int) -> Optima:
    """Those that searches have converged to and that may hold mass, the heaviest first."""
    masses = found.logps + np.log(found.widths).sum(axis=0)
    left = np.array([at for at in np.argsort(-masses, kind="stable") if found.arrived[at]], int)
    left, optima = left[holds_mass(masses[left], len(found.points))] if len(left) else left, list[int]()
    while len(left) and len(optima) < most:
        optima.append(top := left[0])
        level = left[np.abs(found.logps[left] - found.logps[top]) < 0.2]
        gaps = (found.points[:, level] - found.points[:, [top]]) / found.widths[:, [top]]
        # On a ridge, searches stop many widths apart.
        if len(far := level[np.abs(gaps).max(axis=0) > 1]):
            between = tasks.logps("ridges", found.points[:, far] * 0.6 + found.points[:, [top]] * 0.4)
            level = np.setdiff1d(level, far[np.abs(between - found.logps[top]) > 0.4])
        left = left[~np.isin(left, level)]
    return take(found, np.array(optima, int))  # type: ignore[no-any-return]


def holds_mass(log_masses: Array, size: int) -> Array:
    """Which are not negligible beside the largest, by a margin that allows for how roughly each is known."""
    log_masses = np.where(np.isnan(log_masses), -np.inf, log_masses)
    return log_masses >= log_masses.max(axis=-1, keepdims=True) - 10 - min(size, 4 * math.sqrt(size))


def refill(kept: Array) -> Array:
    """For each chain, itself or one of those that are kept."""
    return np.where(kept, np.arange(len(kept)), np.flatnonzero(kept)[np.cumsum(~kept) % kept.sum()])


def nearest(optima: Optima, points: Array) -> Array:
    """For each point, the number of its optimum."""
    pairs = zip(optima.points.T, optima.widths.T, strict=True)
    distances = [(((points.T - optimum) / widths) ** 2).sum(axis=1) for optimum, widths in pairs]
    return np.argmin(distances, axis=0) if distances else np.zeros(points.shape[1], int)


@record("mcmc.Peak")
class Peak(NamedTuple):
    """About this share of the posterior has a log density above the level."""

    level: float
    share: float


def narrow_peak(
    tasks: BlockMap, optima: Optima, logp: Array, kernel: Any, rng: np.random.Generator
) -> Peak | None:
    """An optimum above the chains that holds mass, by importance sampling. They may never come by it.

    The mass that the chains do see is taken to be that of a normal with their metric. In a funnel that is
    fitted toward the neck, where the density is higher.
    """
    size = len(optima.points)
    at_metric = 1 - REFERENCE if kernel.scaling and kernel.scaling.moves else 0.5
    seen = np.quantile(logp, at_metric) + size / 2 + kernel.metric.log_volume()
    masses = optima.logps + np.log(optima.widths).sum(axis=0)
    for top in np.flatnonzero((optima.logps > np.median(logp) + size / 2 + 3) & (masses > seen - 8))[:1]:
        white = rng.standard_normal((size, _WEIGHING_POINTS))
        logps = tasks.logps("peak", optima.points[:, [top]] + optima.widths[:, [top]] * white)
        level = np.quantile(logps, 0.25, method="lower")
        weights = (logps + (white**2).sum(axis=0) / 2)[logps >= level]
        share = expit(
            logsumexp(weights) - math.log(_WEIGHING_POINTS) + masses[top] - optima.logps[top] - seen
        )
        return Peak(float(level), float(share)) if share > 0.01 else None
    return None


def curvature(tasks: BlockMap, optimum: Optima) -> Metric | None:
    """The metric whose covariance is the inverse of the Hessian, from log densities alone."""
    size, widths = len(optimum.points), optimum.widths
    if not 1 < size <= _MOST_CURVED:
        return None
    rows, columns = np.triu_indices(size)
    offsets = widths * (np.eye(size)[:, rows] + np.eye(size)[:, columns]) / 8
    logps = tasks.logps("curvature", optimum.points + np.hstack([offsets, -offsets]))
    grad_changes = np.zeros((size, size))
    grad_changes[rows, columns] = grad_changes[columns, rows] = 64 * (
        2 * optimum.logps - logps.reshape(2, -1).sum(axis=0)
    )
    hessian = (grad_changes - np.add.outer(np.diag(grad_changes), np.diag(grad_changes)) / 4) / 2
    if not np.isfinite(hessian).all():
        return None
    curvatures, axes = np.linalg.eigh(hessian)
    return Metric(widths * axes / np.sqrt(np.clip(np.abs(curvatures), 1e-10, 1e6)))
