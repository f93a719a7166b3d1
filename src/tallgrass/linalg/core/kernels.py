"""Compiled loops over the entries of sparse rows. Each sums in a fixed order, and releases the GIL.

Importing this loads Numba, so only sparse data does. The first use on a machine compiles, and is cached.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from tallgrass.linalg.core.small import Floats

F = TypeVar("F", bound=Callable[..., Any])


def _compiled(function: F) -> F:
    try:
        return cast(F, numba.njit(nogil=True, cache=True)(function))
    except RuntimeError:  # No folder for the cache can be written.
        return cast(F, numba.njit(nogil=True)(function))


@_compiled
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


@_compiled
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
