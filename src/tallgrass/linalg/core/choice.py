"""What the exact method costs, in passes of the randomized one.

The constants are nanoseconds on two cores, fitted to `benchmarks/choices.py`. They are the same on every
machine, since the choice decides the bits.
"""

from tallgrass.data.table import Table
from tallgrass.linalg.core.products import MOST_GRAM_DENSITY
from tallgrass.linalg.core.triplets import block_width

# Up to this, the exact answer is worth its price whatever the other would take.
_NEGLIGIBLE = 2e8


def exact_in_passes(a: Table, k: int, by_gram: bool) -> float:
    shorter, vectors = min(a.rows, a.width), block_width(k, a.width)
    factoring, density, reading = (
        0.19 * shorter**2 * a.width,
        1.0,
        (1.5 if all(each.origin.is_held for each in a.owners) else 2.1) * a.rows * a.width,
    )
    if a.sparse:
        # All of a row is read, whichever columns are used.
        stored = max(1.0, (a.row_bytes - 8) / 12)
        density, reading = min(1.0, stored / sum(each.schema.width for each in a.owners)), 9 * a.rows * stored
    entries = a.rows * a.width * density
    gram = 0.022 * a.rows * shorter * a.width
    if density < MOST_GRAM_DENSITY:
        gram = entries * (20 + 0.5 * density * a.width)
    exact = reading + gram + factoring / (2 if by_gram else 1)
    products = vectors * (0.25 * entries + 3 * a.rows if a.sparse else 0.06 * entries)
    return 0.0 if exact < _NEGLIGIBLE else exact / (reading + products + 5 * a.width * vectors**2 + 1e7)
