"""Where the searches for modes and the warm-up's chains begin."""

from typing import NamedTuple

import numpy as np

from tallgrass.errors import InputError, TallgrassError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Density
from tallgrass.mcmc.targets.base import Target


class NoDensity(InputError):
    """No start was found."""


class Starts(NamedTuple):
    """`points` have a finite density. Unless the user gave them, others are spread about them by `scale`."""

    points: Array
    scale: float | None

    def for_chains(self, count: int, rng: np.random.Generator) -> Array:
        if self.scale is None:
            return _farthest_apart(self.points, count)[:, np.arange(count) % min(count, self.points.shape[1])]
        return self.points + self.scale * opposite_pairs(len(self.points), count, rng)

    def for_searches(self, count: int, rng: np.random.Generator) -> Array:
        """Over scales up to 100, to fall into other basins."""
        if self.scale is None:
            return _farthest_apart(self.points, count)
        reach = np.repeat(np.maximum(np.geomspace(0.1, 100, count // 2), 2), 2)
        return self.points + self.scale * reach * opposite_pairs(len(self.points), count, rng)

    def move_inside(self, density: Density, points: Array) -> tuple[Array, Array]:
        """Each point, moved toward the first start until its density is finite, and that density."""
        points, logp = points.copy(), density.logp(points)
        for share in (0.5, 0.5, 0.3, 0.1, 0.01, 0):
            if (lost := ~np.isfinite(logp)).any():
                points[:, lost] = self.points[:, :1] + share * (points[:, lost] - self.points[:, :1])
                logp[lost] = density.logp(points[:, lost])
        return points, logp


def find_start(target: Target, centre: Array, at_once: int, rng: np.random.Generator) -> tuple[Starts, Array]:
    """One point of finite density, as near the centre as there is one, and that density."""
    errors: list[Exception] = []
    for scale in (1.0, 0.1, 10.0, 0.01, 100.0, 1e-4, 1e4):
        for spread in (0.01, *[2.0] * 15):
            offsets = scale * spread * rng.uniform(-1, 1, (len(centre), at_once))
            # Mixed signs would never find a density that needs all its many coordinates positive.
            for tried in (centre + offsets, centre + np.abs(offsets)):
                try:
                    logp = target.logp(tried)
                except TallgrassError:
                    raise
                except Exception as error:
                    errors.append(error)
                    continue
                if len(finite := np.flatnonzero(np.isfinite(logp))[:1]):
                    return Starts(tried[:, finite], scale), logp[finite]
        # Where every start so far has raised, the fault is in the code and not in the place.
        if len(errors) == 32:
            break
    if errors:
        raise errors[0]
    raise NoDensity(
        "logp is NaN or infinite at every start that was tried. Declare each parameter's constraint, "
        "such as tg.positive(), or pass init with a point where logp is finite."
    )


def check_starts(target: Target, points: Array, checked: int) -> tuple[Starts, Array]:
    logp = target.logp(points[:, :checked])
    if not np.isfinite(logp).all():
        bad = np.argmin(np.isfinite(logp))
        raise InputError(f"logp is {logp[bad]} at point {bad} of init. Start where it is finite.")
    return Starts(points, None), logp[:1]


def opposite_pairs(size: int, count: int, rng: np.random.Generator) -> Array:
    """So that even a few fall on both sides of any plane through the centre."""
    half = rng.uniform(-1, 1, (size, -(-count // 2)))
    return np.stack([half, -half], axis=2).reshape(size, -1)[:, :count]


def _farthest_apart(points: Array, most: int) -> Array:
    """So that no cluster of the user's points is lost."""
    if points.shape[1] <= most:
        return points
    scaled = points / np.maximum(points.std(axis=1, keepdims=True), 1e-300)
    chosen, distance = [0], np.full(points.shape[1], np.inf)
    while len(chosen) < most:
        distance = np.minimum(distance, ((scaled - scaled[:, chosen[-1:]]) ** 2).sum(axis=0))
        chosen.append(int(np.argmax(distance)))
    return points[:, chosen]
