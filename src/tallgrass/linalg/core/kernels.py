"""Compiled loops over the entries of sparse rows. Each sums in a fixed order."""

from typing import Any

import numpy as np

from tallgrass.linalg.core.compiling import add_from, add_to, compiled, prefetch, zero_lanes
from tallgrass.linalg.core.small import LANES, Floats

_TILE_ROWS = 2048


@compiled
def column_totals(data: Any, indices: Any, width: int) -> Floats:
    """By column: the finite entries, the others, those not 0, and their sum, least and greatest."""
    totals = np.zeros((width, 6))
    totals[:, 4], totals[:, 5] = np.inf, -np.inf
    for entry in range(len(data)):
        value, column = np.float64(data[entry]), np.uint64(indices[entry])
        if np.isfinite(value):
            totals[column, 0] += 1
            totals[column, 2] += value != 0
            totals[column, 3] += value
            totals[column, 4] = min(totals[column, 4], value)
            totals[column, 5] = max(totals[column, 5], value)
        else:
            totals[column, 1] += 1
    return totals


@compiled
def column_deviations(data: Any, indices: Any, origin: Floats, inverse_unit: Floats) -> Floats:
    """For each column, the sum and the sum of squares of its finite entries, from an origin and in a unit."""
    sums = np.zeros((len(origin), 2))
    for entry in range(len(data)):
        column = np.uint64(indices[entry])
        if np.isfinite(data[entry]):
            deviation = (data[entry] - origin[column]) * inverse_unit[column]
            sums[column, 0] += deviation
            sums[column, 1] += deviation * deviation
    return sums


@compiled
def add_product(
    data: Any, indices: Any, indptr: Any, transposed: bool, source: Floats, target: Floats, strip: int
) -> None:
    """target += X @ source, or Xᵀ @ source. Both are C-ordered, with a multiple of `LANES` columns.

    A tile of rows goes through a `strip` of X's columns at a time, whose share of them stays in the cache.
    """
    height, width, count = len(indptr) - 1, len(target if transposed else source), source.shape[1]
    cursors = indptr[:-1].astype(np.uint64)
    for top in range(0, height, _TILE_ROWS):
        for limit in range(strip, width + strip, strip):
            for row in range(top, min(top + _TILE_ROWS, height)):
                at, end = cursors[row], np.uint64(indptr[row + 1])
                while at < end and indices[at] < limit:
                    value, column = np.float64(data[at]), np.int64(indices[at])
                    to, start = (column * count, row * count) if transposed else (row * count, column * count)
                    for lane in range(0, count, LANES):
                        add_to(
                            add_from(zero_lanes(LANES), 1.0, source, start + lane), value, target, to + lane
                        )
                    at += np.uint64(1)
                cursors[row] = at


@compiled
def add_gram_product(
    data: Any, indices: Any, indptr: Any, weights: Floats, centre: Floats, sums: Floats
) -> None:
    """sums += [X | 1]ᵀ (X @ weights - centre), for `LANES` columns. Each row is used twice while at hand."""
    for row in range(len(indptr) - 1):
        first, stop = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
        image = add_from(zero_lanes(LANES), -1.0, centre, 0)
        for at in range(first, stop):
            image = add_from(image, np.float64(data[at]), weights, np.int64(indices[at]) * LANES)
            prefetch(sums, np.int64(indices[at]) * LANES)
        for at in range(first, stop):
            add_to(image, np.float64(data[at]), sums, np.int64(indices[at]) * LANES)
        add_to(image, 1.0, sums, len(weights) * LANES)


@compiled
def add_gram(data: Any, indices: Any, indptr: Any, total: Floats) -> None:
    """Add the upper triangle of XᵀX, for rows in canonical order. A row at a time, for the cache."""
    height, width = len(indptr) - 1, len(total)
    for top in range(0, height, _TILE_ROWS):
        bottom = min(top + _TILE_ROWS, height)
        firsts = np.zeros(width + 2, np.int64)
        for at in range(indptr[top], indptr[bottom]):
            firsts[indices[at] + 2] += 1
        firsts = np.cumsum(firsts)
        spans = np.empty((firsts[-1], 2), np.uint64)
        for row in range(top, bottom):
            for at in range(indptr[row], indptr[row + 1]):
                place = firsts[indices[at] + 1]
                spans[place, 0], spans[place, 1] = at, indptr[row + 1]
                firsts[indices[at] + 1] += 1
        for column in range(width):
            own = total[column]
            for place in range(firsts[column], firsts[column + 1]):
                value = np.float64(data[spans[place, 0]])
                for other in range(spans[place, 0], spans[place, 1]):
                    own[np.uint64(indices[other])] += value * data[other]
