"""Pareto-smoothed leave-one-out (Vehtari, Gelman and Gabry, 2017), from batches of draws.

Only the largest importance ratios of an observation are smoothed, so only those are kept, beside two sums.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.tails import fit_pareto

# Observations are worked on together while so many of their numbers stay in a core's own cache.
_CACHED_NUMBERS = 1 << 16
_LEAST_TAIL = 5


def count_kept(draws: int, ess: float) -> int:
    """The tail and the ratio just below it, for draws whose means have this ESS on average."""
    return math.ceil(min(draws / 5, 3 * draws / math.sqrt(ess))) + 1


def find_reliable_shape(draws: int) -> float:
    """Beyond this Pareto shape, so many draws don't make an estimate reliable."""
    return min(1 - 1 / math.log10(draws), 0.7)


@np.errstate(all="ignore")
def leave_out(batches: Iterable[Array], observations: int, kept: int) -> Array:
    """From log-likelihoods with a row for each draw: each observation's elpd, Pareto shape and plain lpd."""
    largest, (rest, total), draws = (
        np.full((observations, kept), -np.inf),
        np.full((2, observations), -np.inf),
        0,
    )
    for batch in batches:
        draws += len(batch)
        for some in _cut(observations, kept + len(batch)):
            own = np.ascontiguousarray(batch[:, some].T)
            ratios = np.hstack([largest[some], -own])
            ratios.partition(len(batch), axis=1)
            largest[some] = ratios[:, len(batch) :]
            rest[some] = np.logaddexp(rest[some], _add_logs(ratios[:, : len(batch)]))
            total[some] = np.logaddexp(total[some], _add_logs(own))
    found = [_smooth(np.sort(largest[some]), rest[some], draws) for some in _cut(observations, kept)]
    return np.vstack([np.hstack(found), total - math.log(draws)])


def add_up(pointwise: Array) -> tuple[float, float]:
    """The sum over the observations, and its standard error."""
    return float(pointwise.sum()), float(np.sqrt(len(pointwise) * pointwise.var()))


def _smooth(largest: Array, rest: Array, draws: int) -> Array:
    top = largest[:, -1]
    ratios = largest - top[:, None]
    cutoffs = np.maximum(ratios[:, :1], math.log(np.finfo(float).tiny))
    # Draws that repeat may tie with the cutoff. Where all do, nothing needs smoothing.
    lengths, weights = (ratios > cutoffs).sum(axis=1), ratios.copy()
    is_constant = (ratios[:, 0] == 0) & (rest - top > math.log(draws - len(largest.T)) - 1e-9)
    shapes = np.where(is_constant, 0.0, np.inf)
    for length in np.unique(lengths[lengths >= _LEAST_TAIL]).tolist():
        rows = np.flatnonzero(lengths == length)
        floor, tail = np.exp(cutoffs[rows]), ratios[rows, -length:]
        shapes[rows], scales = fit_pareto(np.exp(tail) - floor)
        shape, logs = shapes[rows, None], -np.log1p(-(np.arange(length) + 0.5) / length)
        smoothed = np.log(floor + scales[:, None] * np.expm1(shape * logs) / shape)
        weights[rows, -length:] = np.where(np.isfinite(smoothed), np.minimum(smoothed, 0), tail)
    # A ratio that is not smoothed cancels its likelihood.
    weighted = np.logaddexp(math.log(draws - len(largest.T)), _add_logs(weights - ratios))
    elpd = weighted - top - np.logaddexp(rest - top, _add_logs(weights))
    return np.array([elpd, np.where(np.isnan(shapes), np.inf, shapes)])


def _add_logs(logs: Array) -> Array:
    top = np.nan_to_num(logs.max(axis=1), neginf=0)
    return top + np.log(np.exp(logs - top[:, None]).sum(axis=1))


def _cut(observations: int, width: int) -> Iterator[slice]:
    step = max(1, _CACHED_NUMBERS // width)
    return (slice(first, first + step) for first in range(0, observations, step))
