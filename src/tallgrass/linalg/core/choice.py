"""A model of what the methods of `svd` and `pca` cost, to choose between them and to size their blocks.

The constants are nanoseconds on two cores, fitted to `benchmarks/choices.py`. They are the same on every
machine, since the choice decides the bits.
"""

from typing import NamedTuple

from tallgrass.data.table import Table
from tallgrass.linalg.core.eigensolver import count_basis_vectors
from tallgrass.linalg.core.products import MOST_GRAM_DENSITY
from tallgrass.linalg.core.small import LANES

# Up to this, the exact answer is worth its price whatever the other would take.
_NEGLIGIBLE = 2e8
# A search takes about so many passes, and so many more for each block that its vectors would fill.
_PASSES, _PASSES_A_BLOCK = 6.0, 2.0
# Reading is so many times as slow from another machine, or through the user's own code.
_SLOW_READING = 10


class _Entries(NamedTuple):
    """Those that are not 0 in the columns used, and the cost of reading all."""

    entries: float
    density: float
    reading: float


def count_vectors(k: int, columns: int) -> int:
    """Spare ones widen the gap that sets the rate, and the products work in multiples of `LANES`."""
    return min(columns, LANES * -(-(k + max(4, k // 5)) // LANES))


def choose_width(a: Table, count: int) -> int:
    """Of the blocks of a search for so many vectors. Wide ones save passes, and waste arithmetic."""
    widths = [count, *reversed(range(LANES, count // 2 + 1, LANES))]
    return min(widths, key=lambda width: estimate_passes(count, width) * _estimate_pass(a, count, width))


def estimate_passes(count: int, width: int) -> float:
    return _PASSES + _PASSES_A_BLOCK * count / width


def estimate_exact(a: Table, count: int, width: int, by_gram: bool) -> float:
    """In passes of that search. `by_gram`, it needs no factor."""
    shorter, (entries, density, reading) = min(a.rows, a.width), _count_entries(a)
    gram = 0.022 * a.rows * shorter * a.width
    if density < MOST_GRAM_DENSITY and a.rows >= a.width:
        gram = entries * (20 + 0.5 * density * a.width)
    exact = reading + gram + 0.19 * shorter**2 * (shorter / 2 if by_gram else a.width)
    return 0.0 if exact < _NEGLIGIBLE else exact / _estimate_pass(a, count, width)


def _estimate_pass(a: Table, count: int, width: int) -> float:
    (entries, _, reading), basis = _count_entries(a), 0.7 * count_basis_vectors(a.width, count, width)
    products = width * (0.25 * entries + 3 * a.rows if a.sparse else 0.06 * entries)
    orthogonalizing = a.width * (basis * (1 + 0.2 * width) + 30 * width)
    return reading + products + orthogonalizing + 0.3 * basis**3 + 1e7


def _count_entries(a: Table) -> _Entries:
    origins = [each.origin for each in a.owners]
    is_slow = any(each.lazy is not None or "://" in str(each.locator) for each in origins) or a.functions
    is_held, slowness = all(each.is_held for each in origins), _SLOW_READING if is_slow else 1
    if not a.sparse:
        return _Entries(a.rows * a.width, 1.0, (1.5 if is_held else 2.1) * slowness * a.rows * a.width)
    # All of a row is read, whichever columns are used.
    stored = max(1.0, (a.row_bytes - 8) / 12)
    density = min(1.0, stored / sum(each.schema.width for each in a.owners))
    return _Entries(a.rows * a.width * density, density, (2 if is_held else 6) * slowness * a.rows * stored)
