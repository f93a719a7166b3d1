"""Tails that are too heavy for a mean to have a Monte Carlo error (Vehtari and others, 2024)."""

import numpy as np
from scipy.special import softmax

from tallgrass.mcmc.constraints import Array

# With so many independent draws behind the variance, the end of the tail has been seen.
_ENOUGH = 10
_LEAST_POINTS, _GRID = 20, 30


def fit_pareto(excesses: Array) -> tuple[Array, Array]:
    """The shape k and the scale of a generalised Pareto distribution, for each row of rising excesses.

    This is Zhang and Stephens's (2009) estimate, with k drawn weakly toward 0.5.
    """
    count = excesses.shape[-1]
    grid = np.arange(1, _GRID + int(count**0.5) + 1)
    quartile, largest = excesses[:, [int(count / 4 + 0.5) - 1]], excesses[:, -1:]
    thetas = 1 / largest + (1 - np.sqrt(len(grid) / (grid - 0.5))) / (3 * quartile)
    shapes = np.column_stack([np.log1p(-each[:, None] * excesses).mean(axis=1) for each in thetas.T])
    theta = (softmax(count * (np.log(-thetas / shapes) - shapes - 1), axis=1) * thetas).sum(axis=1)
    shape = np.log1p(-theta[:, None] * excesses).mean(axis=1)
    return (count * shape + 5) / (count + 10), -shape / theta


def find_heavy_tails(points: Array, ess: Array, kurtosis: Array) -> Array:
    """Which scalars, each a row of order statistics, have a tail whose unseen part could move their mean.

    A Pareto tail of shape k takes 10^(1 / (1 - k)) independent draws before the mean is about normal.
    """
    is_heavy, count = np.zeros(len(points), bool), points.shape[1]
    for at in np.flatnonzero(ess < _ENOUGH * kurtosis).tolist() if count >= 5 * _LEAST_POINTS else ():
        length = max(int(count * min(0.2, 3 / ess[at] ** 0.5)), _LEAST_POINTS)
        tails = np.array([points[at, -length - 1 :], -points[at, length::-1]])
        shapes = fit_pareto(tails[:, 1:] - tails[:, :1])[0]
        # Where the values are few and tied, the fit is NaN.
        is_heavy[at] = (shapes > max(0.5, 1 - 1 / np.log10(max(ess[at], 100)))).any()
    return is_heavy
