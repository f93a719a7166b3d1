"""Leading singular triplets of B by block Krylov iteration on BᵀB (Musco and Musco, 2015).

The whole basis is kept and orthogonalised, and triplets are extracted by Rayleigh-Ritz. BᵀB hides values
far below the largest in its rounding; those are finished by passes that factor B V instead.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.small import (
    EPS,
    NOISE,
    Floats,
    column_norms,
    nonzero,
    orthonormalize,
    quickly_orthonormalized,
)
from tallgrass.linalg.core.standardized import Standardized, merge_factored

MOST_PASSES = 100
# Later, convergence is quicker than the gap says.
_JUDGED_PASSES = 3
_BASIS_BYTES = 1 << 27


@record("linalg.Triplets")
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

    def passes_left(self, k: int, tol: float) -> float:
        """From the gap below the k-th value, by Chebyshev's bound, of which it takes about three quarters."""
        if not 1 <= self.passes <= _JUDGED_PASSES or not self.values[-1] or k >= len(self.values):
            return 0.0
        gap = max(float(self.values[k - 1] / self.values[-1]), 1 + 1e-6)
        return 0.75 * float(np.log(max(self.excess(k, tol).max(), 1)) / (2 * np.arccosh(gap)))


@record("linalg.KrylovState")
class KrylovState(NamedTuple):
    """`image` is BᵀB @ basis. The next pass takes the directions `pending`; with none, the search is over.

    `best` may be from fewer than all the `passes`. `gain` is the factor by which its last pass improved it.
    """

    basis: Floats
    image: Floats
    pending: Floats
    best: Triplets
    passes: int = 0
    gain: float = np.inf
    # basisᵀ image, or the corner of it that is known.
    small: Floats = np.zeros((0, 0))


def block_width(k: int, width: int) -> int:
    """Spare vectors widen the gap that sets the rate, and BLAS kernels work in multiples of 8."""
    return min(width, 8 * -(-(k + max(4, k // 5)) // 8))


def leading_triplets(
    run: Run, a: Table, b: Standardized, start: Floats, k: int, tol: float, patience: float
) -> Triplets:
    """As many triplets as `start` has columns, the first k of them to `tol` if the passes allow.

    It stops early where it expects to need more further passes than its `patience`.
    """
    nothing = np.zeros((a.width, 0))
    unknown = np.zeros(start.shape[1])
    first = KrylovState(nothing, nothing, start, Triplets(unknown, start, unknown, 0))

    def is_over(state: KrylovState) -> bool:
        return not state.pending.size or state.best.passes_left(k, tol) > patience

    extend = partial(_extend, run, a, b, k, tol)
    last = run.loop("krylov", first, extend, until=is_over, limit=MOST_PASSES)
    if last.best.passes_left(k, tol) > patience:
        return last.best._replace(passes=max(last.passes, last.best.passes))
    best = (_extracted(k, tol, last)[0] if last.passes > last.best.passes else last).best
    if best.excess(k, tol).max() <= 1:
        return best
    polish = partial(_polish, run, a, b, k, tol)
    first = KrylovState(nothing, nothing, orthonormalize(best.vectors), best)
    return run.loop("polish", first, polish, until=is_over, limit=MOST_PASSES - best.passes).best


def _extend(run: Run, a: Table, b: Standardized, k: int, tol: float, state: KrylovState) -> KrylovState:
    """The next block needs no triplets. So while the end is far, they are extracted during the next pass."""
    with ThreadPoolExecutor(1) as aside:
        late = aside.submit(_extracted, k, tol, state) if state.passes > state.best.passes else None
        product = b.gram_times(run, a, state.pending)
    if late is not None:
        state = late.result()[0]
        _report(run, state.best, k)
    count, passes = len(state.best.values), max(state.passes, state.best.passes) + 1
    basis, image = _beside(state.basis, state.pending), _beside(state.image, product)
    known = len(state.small)
    edge = basis.T @ image[:, known:]
    small = np.block([[state.small, edge[:known]], [edge[:known].T, (edge[known:] + edge[known:].T) / 2]])
    state = state._replace(basis=basis, image=image, passes=passes, small=small)
    most = count * int(np.clip(_BASIS_BYTES // (8 * count * a.width), 4, 12))
    is_full = basis.shape[1] + count > most
    # Convergence speeds up as it goes, so the last gain is counted twice over.
    is_far = state.best.excess(k, tol).max() > 4 * max(state.gain, 1) ** 2
    if is_far and not is_full and product.shape[1] == count:
        rest = (product - basis @ edge[:, -count:]) / nonzero(column_norms(product))
        if (directions := quickly_orthonormalized(rest)) is not None:
            return state._replace(pending=_cleaned(basis, directions))
    state, residuals, rotation = _extracted(k, tol, state)
    _report(run, state.best, k)
    if not residuals.size:
        return KrylovState(basis[:, :0], image[:, :0], basis[:, :0], state.best)
    if is_full:
        # A thick restart (Wu and Simon, 2000) keeps the better half of what has been learnt.
        kept = rotation[:, : most // 2]
        state = state._replace(basis=basis @ kept, image=image @ kept, small=kept.T @ small @ kept)
    # The residuals span the next Krylov block.
    return state._replace(pending=new_directions(state.basis, residuals))


def _beside(old: Floats, new: Floats) -> Floats:
    """In Fortran order, in which that is two plain copies."""
    both = np.empty((len(old), old.shape[1] + new.shape[1]), order="F")
    both[:, : old.shape[1]], both[:, old.shape[1] :] = old, new
    return both


def _extracted(k: int, tol: float, state: KrylovState) -> tuple[KrylovState, Floats, Floats]:
    """Rayleigh-Ritz. Gives too the residuals to go on with, if any, and the rotation to all Ritz vectors."""
    count = len(state.best.values)
    squares, rotation = np.linalg.eigh(state.small)
    squares, rotation = np.maximum(squares[::-1][:count], 0), np.ascontiguousarray(rotation[:, ::-1])
    vectors = state.basis @ rotation[:, :count]
    residuals = state.image @ rotation[:, :count] - vectors * squares
    sizes, values = column_norms(residuals), np.sqrt(squares)
    # The rounding of BᵀB is counted in, so that a value which it hides is never called converged.
    best = Triplets(values, vectors, (sizes + 4 * EPS * squares[0]) / np.maximum(values, EPS), state.passes)
    measurable, excess = sizes > NOISE * squares[0], best.excess(k, tol)
    gain = state.best.excess(k, tol).max() / excess.max() if state.best.passes and excess.any() else np.inf
    goes_on = (measurable[:k] & (excess > 1)).any()
    return state._replace(best=best, gain=float(gain)), residuals[:, measurable & goes_on], rotation


def _polish(run: Run, a: Table, b: Standardized, k: int, tol: float, state: KrylovState) -> KrylovState:
    """The next basis is the best vectors, their residuals and the best before, as in Knyazev's LOBPCG."""
    r, projected = run.fold("factor", a, partial(b.factor, state.pending), merge_factored)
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
    if (directions := quickly_orthonormalized(rest)) is None:
        directions, sizes, _ = np.linalg.svd(rest, full_matrices=False)
        directions = directions[:, sizes > 1e-8]
    return _cleaned(basis, directions)


def _cleaned(basis: Floats, directions: Floats) -> Floats:
    """Twice is enough (Kahan): the first round leaves 1e-6 at most, and the second only rounding."""
    rest = directions - basis @ (basis.T @ directions)
    found = quickly_orthonormalized(rest)
    return orthonormalize(rest) if found is None else found


def _report(run: Run, best: Triplets, k: int) -> None:
    run.report(residual=(best.residual_norms / nonzero(best.values))[:k].max())
