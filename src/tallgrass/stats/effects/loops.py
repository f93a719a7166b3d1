"""Compiled loops over the codes of levels. Each sums in a fixed order.

A cell is a row's codes for the effects but the main one, and the cells of each main level lie together.
`weights` are empty where all are 1.
"""

from typing import Any

import numpy as np

from tallgrass.linalg.core.compiling import add_from, add_to, compiled, prefetch, zero_lanes

LANES = 4
# Levels lie anywhere in memory, so each is asked for so many rows before it is needed.
_AHEAD = 24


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
def look_up_whole(by_id: Any, lowest: float, ids: Any, first: int, codes: Any) -> None:
    for row in range(len(ids)):
        at = ids[row] - lowest
        place = by_id[int(at)] if 0 <= at < len(by_id) and at == int(at) else -1
        codes[row] = first + place if place >= 0 else -1


@compiled
def add_to_levels(codes: Any, columns: Any, weights: Any, sums: Any) -> None:
    """A level's sums begin with its weight."""
    for effect in range(len(codes)):
        for row in range(columns.shape[1]):
            weight, code = weights[row] if len(weights) else 1.0, np.uint32(codes[effect, row])
            later = codes[effect, min(row + _AHEAD, codes.shape[1] - 1)] * sums.shape[1]
            prefetch(sums, later)
            prefetch(sums, later + len(columns))
            sums[code, 0] += weight
            for column in range(len(columns)):
                sums[code, column + 1] += weight * columns[column, row]


@compiled
def subtract_levels(codes: Any, values: Any, columns: Any) -> None:
    for effect in range(len(codes)):
        for row in range(columns.shape[1]):
            code = np.uint32(codes[effect, row])
            later = codes[effect, min(row + _AHEAD, codes.shape[1] - 1)] * values.shape[1]
            prefetch(values, later)
            prefetch(values, later + len(columns) - 1)
            for column in range(len(columns)):
                columns[column, row] -= values[code, column]


@compiled
def add_rows(places: Any, rows: Any, sums: Any) -> None:
    for row in range(len(rows)):
        later = places[min(row + _AHEAD, len(rows) - 1)] * sums.shape[1]
        prefetch(sums, later)
        prefetch(sums, later + sums.shape[1] - 1)
        for column in range(rows.shape[1]):
            sums[places[row], column] += rows[row, column]


@compiled
def file_cells(codes: Any, weights: Any, first: int, rest: int, free: Any, cells: Any, filed: Any) -> None:
    """Each row into the next `free` place of its main level, which count from `first`. The others count from
    `rest`. A row may have several `weights`, one in each row of that matrix."""
    for row in range(codes.shape[1]):
        at = free[codes[0, row] - first]
        free[codes[0, row] - first] += 1
        for effect in range(1, len(codes)):
            cells[at, effect - 1] = codes[effect, row] - rest
        for each in range(len(weights)):
            filed[at * len(weights) + each] = weights[each, row]


@compiled
def multiply(ends: Any, cells: Any, weights: Any, values: Any, products: Any) -> None:
    """By the normal equations of the other effects, once the main one is taken out by its means.

    Here and in `means_of_others`, the columns are a multiple of `LANES`.
    """
    width, mean = values.shape[1], np.zeros(LANES)
    for level in range(len(ends) - 1):
        first, stop = np.uint64(ends[level]), np.uint64(ends[level + 1])
        for lane in range(0, width, LANES):
            sums, total = zero_lanes(LANES), 0.0
            for cell in range(first, stop):
                weight = weights[cell] if len(weights) else 1.0
                total += weight
                for effect in range(cells.shape[1]):
                    sums = add_from(sums, weight, values, cells[cell, effect] * width + lane)
                    later = cells[min(np.int64(cell) + _AHEAD, len(cells) - 1), effect] * width + lane
                    prefetch(values, later)
                    prefetch(products, later)
            for at in range(LANES):
                mean[at] = 0.0
            add_to(sums, 1 / total, mean, 0)
            for cell in range(first, stop):
                weight = weights[cell] if len(weights) else 1.0
                own = add_from(zero_lanes(LANES), -1.0, mean, 0)
                for effect in range(cells.shape[1]):
                    own = add_from(own, 1.0, values, cells[cell, effect] * width + lane)
                for effect in range(cells.shape[1]):
                    add_to(own, weight, products, cells[cell, effect] * width + lane)


@compiled
def means_of_others(ends: Any, cells: Any, weights: Any, values: Any, means: Any) -> None:
    width = values.shape[1]
    for level in range(len(ends) - 1):
        for lane in range(0, width, LANES):
            sums, total = zero_lanes(LANES), 0.0
            for cell in range(np.uint64(ends[level]), np.uint64(ends[level + 1])):
                weight = weights[cell] if len(weights) else 1.0
                total += weight
                for effect in range(cells.shape[1]):
                    sums = add_from(sums, weight, values, cells[cell, effect] * width + lane)
            add_to(sums, 1 / total, means, level * width + lane)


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
def join_levels(ends: Any, cells: Any, roots: Any) -> None:
    """Union-find: a level's root becomes the lowest of its effect that main levels join it to."""
    for level in range(len(ends) - 1):
        for cell in range(ends[level] + 1, ends[level + 1]):
            for effect in range(cells.shape[1]):
                one, other = roots[cells[cell - 1, effect]], roots[cells[cell, effect]]
                while one != other:
                    low, high = min(one, other), max(one, other)
                    one, other = low, roots[high]
                    roots[high] = min(other, low)
                    if other == high:
                        break
    for level in range(len(roots)):
        roots[level] = roots[roots[level]]
