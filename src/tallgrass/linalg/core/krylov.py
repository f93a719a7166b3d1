"""Leading singular triplets of B by block Krylov iteration on BᵀB (Musco and Musco, 2015).

The whole basis is kept and orthogonalised, and triplets are extracted by Rayleigh-Ritz. BᵀB hides values
far below the largest in its rounding; those are finished by passes that factor B V instead.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from tallgrass.data.table import Table
from tallgrass.engine.run import Run
from tallgrass.engine.steps.step import blocks_of
from tallgrass.linalg.core.small import EPS, NOISE, Floats, column_norms, nonzero, orthonormalize
from tallgrass.linalg.core.standardized import Standardized, merge_factored
from tallgrass.store.records import record

MOST_PASSES = 100
_BASIS_BYTES = 1 << 27


@record
class Triplets(NamedTuple):
    """Values s in falling order, right vectors v as columns, and each ‖Bᵀu - s v‖ for u = B v / s."""

    values: Floats
    vectors: Floats
    residual_norms: Floats
    passes: int

    def excess(self, k: int, tol: float) -> Floats:
        """The first k residual norms, each over what it may be."""
        allowed = np.maximum(tol * self.values[:k], NOISE * self.values[0])
        return self.residual_norms[:k] / nonzero(allowed)


@record
class KrylovState(NamedTuple):
    """`image` is BᵀB @ basis. The next pass takes the directions `pending`; with none, the search is over."""

    basis: Floats
    image: Floats
    pending: Floats
    best: Triplets


def block_width(k: int, width: int) -> int:
    """Spare vectors widen the gap that sets the rate, and BLAS kernels work in multiples of 8."""
    return min(width, 8 * -(-(k + max(4, k // 5)) // 8))


def leading_triplets(run: Run, a: Table, b: Standardized, start: Floats, k: int, tol: float) -> Triplets:
    """As many triplets as `start` has columns, the first k of them to `tol` if the passes allow."""
    nothing = np.zeros((a.width, 0))
    unknown = np.zeros(start.shape[1])
    first = KrylovState(nothing, nothing, start, Triplets(unknown, start, unknown, 0))

    def is_over(state: KrylovState) -> bool:
        return not state.pending.size

    extend = partial(_extend, run, a, b, k, tol)
    best = run.loop("krylov", first, extend, until=is_over, limit=MOST_PASSES).best
    if best.excess(k, tol).max() <= 1:
        return best
    polish = partial(_polish, run, a, b, k, tol)
    first = KrylovState(nothing, nothing, orthonormalize(best.vectors), best)
    return run.loop("polish", first, polish, until=is_over, limit=MOST_PASSES - best.passes).best


def _extend(run: Run, a: Table, b: Standardized, k: int, tol: float, state: KrylovState) -> KrylovState:
    product: Floats = run.fold("multiply", blocks_of(a), partial(b.gram_times, state.pending), np.add)
    basis, image = np.hstack([state.basis, state.pending]), np.hstack([state.image, product])
    count = len(state.best.values)

    small = basis.T @ image
    squares, rotation = np.linalg.eigh((small + small.T) / 2)
    squares, rotation = np.maximum(squares[::-1][:count], 0), np.ascontiguousarray(rotation[:, ::-1])
    vectors = basis @ rotation[:, :count]
    residuals = image @ rotation[:, :count] - vectors * squares
    sizes, values = column_norms(residuals), np.sqrt(squares)
    # The rounding of BᵀB is counted in, so that a value which it hides is never called converged.
    bounds = (sizes + 4 * EPS * squares[0]) / np.maximum(values, EPS)
    best = Triplets(values, vectors, bounds, state.best.passes + 1)
    _report(run, best, k)

    measurable = sizes > NOISE * squares[0]
    if not (measurable[:k] & (best.excess(k, tol) > 1)).any():
        return KrylovState(basis[:, :0], image[:, :0], basis[:, :0], best)
    most = count * int(np.clip(_BASIS_BYTES // vectors.nbytes, 4, 12))
    if basis.shape[1] + count > most:
        # A thick restart (Wu and Simon, 2000) keeps the better half of what has been learnt.
        basis, image = basis @ rotation[:, : most // 2], image @ rotation[:, : most // 2]
    # The residuals span the next Krylov block.
    return KrylovState(basis, image, new_directions(basis, residuals[:, measurable]), best)


def _polish(run: Run, a: Table, b: Standardized, k: int, tol: float, state: KrylovState) -> KrylovState:
    """The next basis is the best vectors, their residuals and the best before, as in Knyazev's LOBPCG."""
    r, projected = run.fold("factor", blocks_of(a), partial(b.factor, state.pending), merge_factored)
    count = len(state.best.values)
    left, values, right = np.linalg.svd(r)
    values, vectors = values[:count], state.pending @ right[:count].T
    residuals = projected.T @ left[:, :count] - vectors * values
    best = Triplets(values, vectors, column_norms(residuals), state.best.passes + 1)
    _report(run, best, k)

    basis = orthonormalize(vectors)
    more = new_directions(basis, np.hstack([residuals, state.best.vectors]))
    is_over = best.excess(k, tol).max() <= 1 or not more.size
    return state._replace(pending=basis[:, :0] if is_over else np.hstack([basis, more]), best=best)


def new_directions(basis: Floats, candidates: Floats) -> Floats:
    """Orthonormal columns for what the candidates add to the span of the orthonormal `basis`."""
    rest = candidates / nonzero(column_norms(candidates))
    rest -= basis @ (basis.T @ rest)
    directions, sizes, _ = np.linalg.svd(rest, full_matrices=False)
    rest = directions[:, sizes > 1e-8]
    # Twice is enough (Kahan): the first round leaves 1e-8 of the basis at most, the second only rounding.
    return orthonormalize(rest - basis @ (basis.T @ rest))


def _report(run: Run, best: Triplets, k: int) -> None:
    run.report(residual=(best.residual_norms / nonzero(best.values))[:k].max())
