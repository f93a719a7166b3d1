"""Arithmetic with about 32 digits. A number is the sum of two floats, held along the first axis.

Products of matrices are cut into slices whose products BLAS computes exactly (Ozaki and others 2012).
"""

from collections.abc import Iterable

import numpy as np

from tallgrass.linalg.core.small import Floats

_SLICE_BITS = 20
# So many products of two slices add up without rounding.
MOST_TERMS = 1 << (52 - 2 * _SLICE_BITS)


def total(terms: Iterable[Floats]) -> Floats:
    """The sum of plain floats, with each rounding error kept (Knuth's two-sum)."""
    high: Floats | float = 0.0
    low: Floats | float = 0.0
    for term in terms:
        before, high = high, high + term
        part = high - before
        low = low + ((before - (high - part)) + (term - part))
    rounded = high + low
    return np.array([rounded, low - (rounded - high)])


def add(first: Floats, second: Floats) -> Floats:
    return total([*first, *second])


def times(pair: Floats, factor: Floats) -> Floats:
    """By a plain float, with Dekker's exact product."""
    return total([*(a * b for a in _halves(pair[0]) for b in _halves(factor)), pair[1] * factor])


def unit_scales(values: Floats) -> Floats:
    """For each column, the power of two just above its entries."""
    return np.asarray(np.ldexp(1.0, np.frexp(np.abs(values).max(axis=0))[1]))


def slices(values: Floats) -> Floats:
    """Of values under 1: three slices of a few bits each, and what is left."""
    cut = np.empty((4, *values.shape))
    cut[3] = values
    for number in range(3):
        shifter = 1.5 * 2.0 ** (52 - _SLICE_BITS * (number + 1))
        np.add(cut[3], shifter, out=cut[number])
        cut[number] -= shifter
        cut[3] -= cut[number]
    return cut


def product(matrix_slices: Floats, vector: Floats) -> Floats:
    """A sliced matrix times a vector of pairs."""
    scale = unit_scales(vector[0])
    pieces = slices(vector[0] / scale)
    pieces[3] += vector[1] / scale
    spans = [slice(start, start + MOST_TERMS) for start in range(0, pieces.shape[1], MOST_TERMS)]
    return scale * total(
        row for span in spans for each in matrix_slices for row in pieces[:, span] @ each.T[span]
    )


def _halves(values: Floats) -> tuple[Floats, Floats]:
    mantissa, exponent = np.frexp(values)
    high = np.ldexp(np.rint(mantissa * 2.0**26), exponent - 26)
    return high, values - high
