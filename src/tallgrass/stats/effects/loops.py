"""Compiled loops over the codes of levels. Each sums in a fixed order.

A cell is a row's codes for the effects but the main one, and the cells of each main level lie together.
`weights` are empty where all are 1.
"""

from typing import Any

import numpy as np

from tallgrass.linalg.core.compiling import compiled


@compiled
def look_up(keys: Any, starts: Any, wanted: Any, first: int, codes: Any) -> None:
    """`first` plus the place of each among the rising keys, or -1. `starts` cuts those into equal ranges."""
    ranges = np.uint64(len(starts) - 1)
    for row in range(len(wanted)):
        codes[row] = starts[((wanted[row] >> np.uint64(32)) * ranges) >> np.uint64(32)]
    for row in range(len(wanted)):
        at = codes[row]
        while at < len(keys) and keys[at] < wanted[row]:
            at += 1
        codes[row] = first + at if at < len(keys) and keys[at] == wanted[row] else -1


@compiled
def add_to_levels(codes: Any, rows: Any, weights: Any, sums: Any) -> None:
    """A level's sums begin with its weight."""
    for effect in range(len(codes)):
        for row in range(len(rows)):
            weight, own = weights[row] if len(weights) else 1.0, sums[codes[effect, row]]
            own[0] += weight
            for column in range(rows.shape[1]):
                own[column + 1] += weight * rows[row, column]


@compiled
def subtract_levels(codes: Any, values: Any, rows: Any) -> None:
    for effect in range(len(codes)):
        for row in range(len(rows)):
            own = values[codes[effect, row]]
            for column in range(rows.shape[1]):
                rows[row, column] -= own[column]


@compiled
def add_rows(places: Any, rows: Any, sums: Any) -> None:
    for row in range(len(rows)):
        own = sums[places[row]]
        for column in range(rows.shape[1]):
            own[column] += rows[row, column]


@compiled
def file_cells(codes: Any, weights: Any, first: int, rest: int, free: Any, cells: Any, filed: Any) -> None:
    """Each row into the next `free` place of its main level, which count from `first`. The others count from
    `rest`."""
    for row in range(codes.shape[1]):
        at = free[codes[0, row] - first]
        free[codes[0, row] - first] += 1
        for effect in range(1, len(codes)):
            cells[at, effect - 1] = codes[effect, row] - rest
        if len(weights):
            filed[at] = weights[row]


@compiled
def multiply(ends: Any, cells: Any, weights: Any, values: Any, products: Any) -> None:
    """By the normal equations of the other effects, once the main one is taken out by its means."""
    width = values.shape[1]
    mean, own = np.empty(width), np.empty(width)
    for level in range(len(ends) - 1):
        _mean(ends[level], ends[level + 1], cells, weights, values, mean)
        for cell in range(ends[level], ends[level + 1]):
            weight = weights[cell] if len(weights) else 1.0
            for column in range(width):
                own[column] = -mean[column]
            for effect in range(cells.shape[1]):
                code = np.uint32(cells[cell, effect])
                for column in range(width):
                    own[column] += values[code, column]
            for effect in range(cells.shape[1]):
                code = np.uint32(cells[cell, effect])
                for column in range(width):
                    products[code, column] += weight * own[column]


@compiled
def means_of_others(ends: Any, cells: Any, weights: Any, values: Any, means: Any) -> None:
    for level in range(len(ends) - 1):
        _mean(ends[level], ends[level + 1], cells, weights, values, means[level])


@compiled
def spread_means(ends: Any, cells: Any, weights: Any, means: Any, sums: Any) -> None:
    """For each other level: the diagonal of `multiply`, and then the sums of its rows' main `means`."""
    shared = np.zeros(len(sums))
    for level in range(len(ends) - 1):
        total = 0.0
        for cell in range(ends[level], ends[level + 1]):
            weight = weights[cell] if len(weights) else 1.0
            total += weight
            for effect in range(cells.shape[1]):
                code = np.uint32(cells[cell, effect])
                shared[code] += weight
                for column in range(means.shape[1]):
                    sums[code, column + 1] += weight * means[level, column]
        for cell in range(ends[level], ends[level + 1]):
            for effect in range(cells.shape[1]):
                code = np.uint32(cells[cell, effect])
                sums[code, 0] += shared[code] * (1 - shared[code] / total)
                shared[code] = 0


@compiled
def _mean(start: int, stop: int, cells: Any, weights: Any, values: Any, mean: Any) -> None:
    total = 0.0
    for column in range(len(mean)):
        mean[column] = 0
    for cell in range(start, stop):
        weight = weights[cell] if len(weights) else 1.0
        total += weight
        for effect in range(cells.shape[1]):
            code = np.uint32(cells[cell, effect])
            for column in range(len(mean)):
                mean[column] += weight * values[code, column]
    for column in range(len(mean)):
        mean[column] /= total
