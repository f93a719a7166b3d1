"""The norms of what a truncated SVD leaves, where its own search has not shown them.

Beside far larger values the remainder is lost in the rounding of AᵀA, and a search that ends in a pass or two
has hardly looked at it. Then it is measured by itself: A (I - V Vᵀ), by block Lanczos.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from tallgrass.data.block import Block, batch_rows
from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.eigensolver import new_directions
from tallgrass.linalg.core.small import NOISE, Floats, dense, norm
from tallgrass.linalg.core.spectrum import Spectrum

_VECTORS, _LEAST_PASSES, _MOST_PASSES = 8, 3, 8
# Under this share of the whole, a difference of squares has lost its digits.
_SMALL = 1e-5
# The residual, over its value, at which the next singular value counts as found.
_SETTLED = 0.15


@record("linalg.Remainder")
class Remainder(NamedTuple):
    """`image` is the remainder's Gram matrix times `basis`."""

    basis: Floats
    image: Floats
    pending: Floats
    largest: float
    passes: int


def with_remainder(run: Run, a: Table, found: Spectrum) -> Spectrum:
    values, vectors, _, passes = found.triplets
    is_small = found.frobenius_error < _SMALL * found.total
    if found.method == "exact" or not found.total or len(values) >= min(found.rows, a.width):
        return found
    if not is_small and found.next_residual <= _SETTLED * found.spectral_error:
        return found
    vectors = np.linalg.qr(vectors)[0]
    start = new_directions(vectors, run.rng("remainder").standard_normal((a.width, _VECTORS)))

    matrix = found.matrix._replace(scale=found.matrix.scale * found.total)

    def advance(state: Remainder) -> Remainder:
        product = matrix.gram_times(run, a, state.pending)
        product -= vectors @ (vectors.T @ product)
        basis, image = np.hstack([state.basis, state.pending]), np.hstack([state.image, product])
        largest = float(np.sqrt(max(np.linalg.eigvalsh(basis.T @ image)[-1], 0)))
        is_over = state.passes + 1 >= _LEAST_PASSES and largest < 1.02 * state.largest
        more = (
            basis[:, :0] if is_over or not largest else new_directions(np.hstack([vectors, basis]), product)
        )
        return Remainder(basis, image, more, largest, state.passes + 1)

    first = Remainder(start[:, :0], start[:, :0], start, 0.0, 0)
    last = run.loop(
        "remainder", first, advance, until=lambda state: not state.pending.size, limit=_MOST_PASSES
    )
    spectral, frobenius = last.largest * found.total, found.frobenius_error
    if is_small:
        frobenius = run.fold("rest", a, partial(_norm_of_rest, vectors), np.hypot)
    else:
        spectral = max(spectral, found.spectral_error)
    if frobenius < NOISE * values[0]:
        spectral = frobenius = 0.0
    return found._replace(
        triplets=found.triplets._replace(passes=passes + last.passes + is_small),
        frobenius_error=float(frobenius),
        spectral_error=float(spectral),
    )


def _norm_of_rest(vectors: Floats, block: Block) -> float:
    batches = (np.asarray(dense(batch), float) for batch in block.batches(batch_rows(block.width)))
    return norm(np.array([0, *(norm(rows - rows @ vectors @ vectors.T) for rows in batches)]))
