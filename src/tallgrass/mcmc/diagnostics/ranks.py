"""Quantiles and rank-normalised scores of more draws than memory holds."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array

# A float32's leading 15 bits: its sign, its exponent, and 64 bins within each power of two.
_DROPPED_BITS = 17
_HALF = 1 << 14


@record("mcmc.Sketch")
class Sketch(NamedTuple):
    """For each scalar, a row of evenly spaced order statistics of `total` draws; of few draws, all."""

    points: Array
    total: int

    def quantile(self, share: Array) -> Array:
        """The scalars are along the last axis of the shares, and of what it gives."""
        count = self.points.shape[1]
        return _between(self.points, (share * (self.total - 1) + 0.5) * (count / self.total) - 0.5)


def sketch_points(scalars: int) -> int:
    """How many points a row keeps. A quantile's rank is right to about one part in so many."""
    return max(1024, min(8192, (1 << 20) // scalars))


def order_statistics(values: Array, most: int) -> Array:
    """Of each scalar, along the first axis."""
    ordered = np.sort(values.reshape(len(values), -1))
    if ordered.shape[1] <= most:
        return ordered
    ranks = _ranks(most, ordered.shape[1])
    below = ranks.astype(int)
    return ordered[:, below] + (ranks - below) * (ordered[:, below + 1] - ordered[:, below])


def merge_sketches(first: Sketch, second: Sketch) -> Sketch:
    points, total = np.hstack([first.points, second.points]), first.total + second.total
    most = sketch_points(len(points))
    if total <= most:
        return Sketch(np.sort(points), total)
    weights = np.concatenate([np.full(len(each.T), count / len(each.T)) for each, count in (first, second)])
    merged = np.empty((len(points), most))
    for row, values in zip(merged, points, strict=True):
        order = np.argsort(values, kind="stable")
        ranks = np.cumsum(weights[order]) - (weights[order] + 1) / 2
        row[:] = np.interp(_ranks(most, total), ranks, values[order])
    return Sketch(merged, total)


def normal_scores(offsets: Array, reference: Array) -> tuple[Array, Array]:
    """Φ⁻¹ of the ranks of float32 offsets from the median, and of their sizes, among those in `reference`.

    This is the rank normalisation of Vehtari and others (2021), with offsets that agree to about 1% taken
    as ties. A rank is then one look in a table, indexed by the offset's leading bits, and needs no sort.
    """
    known = _bins(reference)
    # Only the bins between the least and the largest size in the reference are told apart.
    sizes = known & (_HALF - 1)
    most = sizes.max()
    least = max(sizes.min(initial=most, where=sizes > 0) - 1, 0)
    span = most + 1 - least

    def narrowed(bins: Array) -> Array:
        return np.minimum(np.maximum((bins & (_HALF - 1)) - least, 0), span - 1) + span * (bins >= _HALF)

    above, below = np.bincount(narrowed(known), minlength=2 * span).reshape(2, span)
    signed, folded = _scores(np.concatenate([below[::-1], above])), _scores(above + below)
    tables = np.concatenate([signed[span:], signed[span - 1 :: -1], folded, folded]).reshape(2, -1)
    if offsets.size > _HALF:
        tables, bins = tables[:, narrowed(np.arange(2 * _HALF))], _bins(offsets)
    else:
        bins = narrowed(_bins(offsets))
    return tables[0].take(bins), tables[1].take(bins)


def _ranks(points: int, total: int) -> Array:
    """The rank, from 0, in the middle of each of `points` equal shares of the draws."""
    return (np.arange(points) + 0.5) * (total / points) - 0.5


def _between(rows: Array, place: Array) -> Array:
    """Each row's value at a place that need not be whole."""
    place, each = np.clip(place, 0, rows.shape[1] - 1), np.arange(len(rows))
    low, high = rows[each, np.floor(place).astype(int)], rows[each, np.ceil(place).astype(int)]
    return np.where(low == high, low, low + place % 1 * (high - low))


def _bins(offsets: Array) -> Array:
    return (offsets.view(np.uint32) >> _DROPPED_BITS).astype(np.intp)


def _scores(counts: Array) -> Array:
    """Each bin's score, that of its middle rank. An empty bin takes that of a neighbour."""
    ends = np.cumsum(counts)
    twice_middle = np.maximum.accumulate(
        np.where(counts > 0, 2 * ends - counts, counts[(counts > 0).argmax()])
    )
    return _blom_scores(int(ends[-1]))[twice_middle]


@lru_cache(8)
def _blom_scores(total: int) -> Array:
    """At each half rank."""
    return ndtri(((np.arange(2 * total) + 1) / 2 - 3 / 8) / (total + 1 / 4)).astype(np.float32)
