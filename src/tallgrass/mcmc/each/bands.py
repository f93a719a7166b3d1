"""Simultaneous bands on the distribution function of uniform ranks (Säilynoja, Bürkner and Vehtari 2022)."""

from functools import lru_cache

import numpy as np
from scipy.stats import binom, poisson

from tallgrass.mcmc.constraints import Array


@lru_cache(16)
def bands(count: int, levels: int, false_alarms: float) -> tuple[Array, Array]:
    """The fewest and the most of `count` ranks, on so many `levels`, that may be at or below each.

    Uniform ranks leave them anywhere with at most that chance.
    """
    shares = np.arange(1, levels + 1) / levels

    def pointwise(chance: float) -> tuple[Array, Array]:
        return binom.ppf(chance / 2, count, shares).astype(int), binom.isf(chance / 2, count, shares).astype(
            int
        )

    safe, unsafe = false_alarms / levels, 2 * false_alarms
    for _ in range(12):
        middle = (safe * unsafe) ** 0.5
        safe, unsafe = (
            (middle, unsafe)
            if 1 - _chance_inside(count, *pointwise(middle)) <= false_alarms
            else (safe, middle)
        )
    return pointwise(safe)


def _chance_inside(count: int, low: Array, high: Array) -> float:
    """Exact: the counts at the levels are independent Poisson ones, given their total."""
    mean = count / len(low)
    least, most = (int(each) for each in poisson.interval(1 - 1e-14, mean))
    steps, chances, first = poisson.pmf(np.arange(least, most + 1), mean), np.ones(1), 0
    for bottom, top in zip(low, high, strict=True):
        chances, first = np.convolve(chances, steps), first + least
        chances, first = chances[max(bottom - first, 0) : max(top + 1 - first, 0)], max(first, bottom)
        if not len(chances):
            return 0.0
    return float(chances.sum() / poisson.pmf(count, count))
