"""The compiled loop of the mixed-model equations, over rows that are sorted by their main level."""

from typing import Any

import numpy as np

from tallgrass.linalg.core.compiling import add_from, add_to, compiled, prefetch, zero_lanes
from tallgrass.linalg.core.small import LANES

_AHEAD = 12


@compiled
def eliminate(
    ends: Any, cells: Any, values: Any, places: Any, x: Any, gains: Any, shifts: Any, sums: Any, products: Any
) -> None:
    """With Z₁ for the main effects and Z₂ for the others: sums = Z₁ᵀZ₂ x, and then products += Z₂ᵀ(Z₂ x - Z₁
    (gains sums + shifts)). Any of the last three may be empty.

    A cell's `values` are its row of [Z₁ | Z₂], or none where all are 1. For each column of Z₂, `places` has
    its place among a cell's codes, and the start and the stride of its rows in x.
    """
    size, width, count = gains.shape[1], x.shape[1], gains.shape[1] + len(places)
    own, taken = np.zeros((size, LANES)), np.zeros((size, LANES))
    for level in range(len(ends) - 1):
        for lane in range(0, width, LANES):
            for main in range(size):
                total = zero_lanes(LANES)
                for cell in range(ends[level], ends[level + 1]):
                    weight = values[cell * count + main] if len(values) else 1.0
                    for at in range(len(places)):
                        effect, start, stride = places[at, 0], places[at, 1], places[at, 2]
                        value = weight * values[cell * count + size + at] if len(values) else 1.0
                        total = add_from(
                            total, value, x, (start + stride * cells[cell, effect]) * width + lane
                        )
                        later = (start + stride * cells[min(cell + _AHEAD, len(cells) - 1), effect]) * width
                        prefetch(x, later + lane)
                        prefetch(products, later + lane)
                own[main] = 0.0
                add_to(total, 1.0, own, main * LANES)
                if len(sums):
                    add_to(total, 1.0, sums, (level * size + main) * width + lane)
            if not len(products):
                continue
            for main in range(size):
                total = zero_lanes(LANES)
                if len(shifts):
                    total = add_from(total, 1.0, shifts, (level * size + main) * width + lane)
                for other in range(size):
                    total = add_from(total, gains[level, main, other], own, other * LANES)
                taken[main] = 0.0
                add_to(total, -1.0, taken, main * LANES)
            for cell in range(ends[level], ends[level + 1]):
                row = zero_lanes(LANES)
                for main in range(size):
                    row = add_from(
                        row, values[cell * count + main] if len(values) else 1.0, taken, main * LANES
                    )
                for at in range(len(places)):
                    value = values[cell * count + size + at] if len(values) else 1.0
                    place = places[at, 1] + places[at, 2] * cells[cell, places[at, 0]]
                    row = add_from(row, value, x, place * width + lane)
                for at in range(len(places)):
                    value = values[cell * count + size + at] if len(values) else 1.0
                    place = places[at, 1] + places[at, 2] * cells[cell, places[at, 0]]
                    add_to(row, value, products, place * width + lane)
