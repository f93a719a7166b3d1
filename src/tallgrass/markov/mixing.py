"""The mixing time of the average distribution a(t) = (p(0) + ... + p(t - 1)) / t."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tallgrass.linalg.core.small import Floats

MOST_EXACT = 1000
_OPERATIONS = 4e11
_SPARSE_OPERATIONS = 3e8
_MOST_STEPS = 100_000
_ROUNDING = 1e-12


@dataclass(frozen=True)
class MixingTime:
    """The mixing time lies from `lower` to `upper`. `order_bound` is ln(1 / π_min) / (Φ² ε³), which gives
    its order of growth and is no guarantee."""

    lower: float
    upper: float
    order_bound: float

    @property
    def exact(self) -> bool:
        return self.lower == self.upper


def doublings(moves: Floats) -> Iterator[tuple[Floats, Floats]]:
    """For t = 1, 2, 4 and so on, P^t and I + P + ... + P^(t - 1)."""
    power, total = moves, np.eye(len(moves))
    while True:
        yield power, total
        power, total = power @ power, total + total @ power
        power /= power.sum(axis=1, keepdims=True)


def by_all_starts(moves: Floats, pi: Floats, eps: float) -> tuple[float, float]:
    """Exact, unless that takes too long. The distance need not fall with t, so bisection would be wrong.

    But t x the distance falls by at most ‖p(t) - π‖ a step, which never grows: that allows long jumps.
    """
    ladder, upper = [], math.inf
    for level, (power, total) in zip(range(200), doublings(moves), strict=False):
        ladder.append((power, total))
        if _distance(total / 2**level, pi) <= eps + _ROUNDING:
            upper = 2**level
            break
    (power, total), time = ladder[0], 1
    for _ in range(int(min(_MOST_STEPS, _OPERATIONS / (4 * len(pi) ** 3)))):
        excess = _distance(total / time, pi) - eps - _ROUNDING
        if excess <= 0:
            return time, time
        safe = time * excess / (_distance(power, pi) + eps + _ROUNDING)
        level = min(max(0, int(safe).bit_length() - 1), len(ladder) - 1)
        power, total, time = power @ ladder[level][0], total + power @ ladder[level][1], time + 2**level
    return time, upper


def by_bounds(
    moves: Any, pi: Floats, eps: float, cut: Any, conductance: float, gap: float
) -> tuple[float, float]:
    """From below by a cut and by a few starts, and from above by the spectral gap of (P + P*) / 2."""
    # From the stationary distribution on the cut's light side, at most t x conductance has left by step t.
    lower = (
        max(1, math.ceil((1 + (2 * (1 - pi[cut].sum()) - eps) / conductance) * (1 - 1e-9)))
        if conductance
        else 1
    )
    starts = np.unique([np.argmin(pi), cut[0], 0, len(pi) - 1])
    steps = int(min(_MOST_STEPS / 10, _SPARSE_OPERATIONS / (len(starts) * (moves.nnz + 3 * len(pi)))))
    far = measure_distances(moves, pi, starts, eps if lower < steps else 2, steps)
    lower = max(lower, len(far) + int(far[-1] > eps + _ROUNDING))
    if gap <= 0 or pi.min() <= 0:
        return lower, math.inf
    # t (a(t) - π) = (I - P^t) D, where D is half the sum over s of the lazy chain's distance at step s.
    # That distance is at most 2, and at most exp(-s x gap / 4) / √π_min (Fill 1991).
    deviation = 4 / gap * (1 + max(0, math.log(0.5 / math.sqrt(pi.min())))) + 2
    return lower, max(lower, math.ceil(2 * deviation / eps))


def measure_distances(moves: Any, pi: Floats, starts: Any, eps: float, steps: int) -> Floats:
    """The worst distance of a(t) from π, over these starts, for t from 1 until it is within eps."""
    here = np.zeros((len(starts), len(pi)))
    here[np.arange(len(starts)), starts] = 1
    total, found = here.copy(), [_distance(here, pi)]
    while len(found) < steps and found[-1] > eps + _ROUNDING:
        here = here @ moves
        total += here
        found.append(_distance(total / (len(found) + 1), pi))
    return np.array(found)


def _distance(rows: Floats, pi: Floats) -> float:
    return float(np.abs(rows - pi).sum(axis=1).max())
