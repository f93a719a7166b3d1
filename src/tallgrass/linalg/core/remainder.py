"""The norms of what a truncated SVD leaves, where its own search has not shown them.

Beside far larger values the remainder is lost in the rounding of AᵀA, and a search that ends in a pass or two
has hardly looked at it. Then it is measured by itself, as the norm of A (I - V Vᵀ).
"""

from functools import partial

import numpy as np

from tallgrass.data.block import Block, batch_rows
from tallgrass.data.table import Table
from tallgrass.engine.run import Run
from tallgrass.linalg.core.eigensolver import Eigenproblem, KrylovState, find_eigenpairs, find_new_directions
from tallgrass.linalg.core.operators import TableOperator
from tallgrass.linalg.core.small import NOISE, Floats, dense, norm
from tallgrass.linalg.core.spectrum import Spectrum

_VECTORS, _LEAST_PASSES, _MOST_PASSES = 8, 3, 8
# Under this share of the whole, a difference of squares has lost its digits.
_SMALL = 1e-5
# The residual, over its value, at which the next singular value counts as found.
_SETTLED = 0.15


def measure_remainder(run: Run, a: Table, found: Spectrum) -> Spectrum:
    values, vectors, _, passes = found.triplets
    is_small = found.frobenius_error < _SMALL * found.total
    if found.method == "exact" or not found.total:
        return found
    if len(values) >= min(found.rows, a.width):
        return found._replace(frobenius_error=0.0, spectral_error=0.0)
    if not is_small and found.next_residual <= _SETTLED * found.spectral_error:
        return found
    vectors = np.linalg.qr(vectors)[0]
    start = find_new_directions(vectors, run.rng("remainder").standard_normal((a.width, _VECTORS)))
    operator = TableOperator(run, a, found.matrix._replace(scale=found.matrix.scale * found.total))

    def deflate(x: Floats) -> Floats:
        return np.asarray(x - vectors @ (vectors.T @ x))

    def is_settled(state: KrylovState) -> bool:
        return state.passes >= _LEAST_PASSES and state.history[-1] <= _SETTLED

    problem = Eigenproblem(lambda x: deflate(deflate(operator.gram(deflate(x)))), 1, 1, 0, enough=is_settled)
    last = find_eigenpairs(run, problem, start, _MOST_PASSES)
    spectral, frobenius = np.sqrt(max(last.values[0], 0)) * found.total, found.frobenius_error
    if is_small:
        frobenius = run.fold("rest", a, partial(_measure_rest, vectors), np.hypot)
    else:
        spectral = max(spectral, found.spectral_error)
    if frobenius < NOISE * values[0]:
        spectral = frobenius = 0.0
    return found._replace(
        triplets=found.triplets._replace(passes=passes + last.passes + is_small),
        frobenius_error=float(frobenius),
        spectral_error=float(spectral),
    )


def _measure_rest(vectors: Floats, block: Block) -> float:
    batches = (np.asarray(dense(batch), float) for batch in block.batches(batch_rows(block.width)))
    return norm(np.array([0, *(norm(rows - rows @ vectors @ vectors.T) for rows in batches)]))
