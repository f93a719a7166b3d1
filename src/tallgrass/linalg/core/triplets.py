"""Leading singular triplets of B, from the eigenpairs of BᵀB (Musco and Musco, 2015).

BᵀB hides values far below the largest in its rounding; those are finished by passes that factor B V instead.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.eigensolver import Eigenproblem, RitzPairs, find_eigenpairs, new_directions
from tallgrass.linalg.core.small import EPS, NOISE, Floats, column_norms, nonzero, orthonormalize
from tallgrass.linalg.core.standardized import Standardized, merge_factored

# Later, convergence is quicker than the gap says.
_JUDGED_PASSES = 3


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


@record("linalg.PolishState")
class PolishState(NamedTuple):
    """The next pass factors B @ `pending`. With no such columns, it is over."""

    pending: Floats
    best: Triplets


def block_width(k: int, width: int) -> int:
    """Spare vectors widen the gap that sets the rate, and BLAS kernels work in multiples of 8."""
    return min(width, 8 * -(-(k + max(4, k // 5)) // 8))


def leading_triplets(
    run: Run, a: Table, b: Standardized, start: Floats, k: int, tol: float, max_iter: int, patience: float
) -> Triplets:
    """As many triplets as `start` has columns, the first k of them to `tol` if the passes allow.

    It stops early where it expects to need more further passes than its `patience`.
    """

    def is_slow(pairs: RitzPairs) -> bool:
        return _to_triplets(pairs).passes_left(k, tol) > patience

    problem = Eigenproblem(partial(b.gram_times, run, a), k, tol, enough=is_slow)
    pairs = find_eigenpairs(run, problem, start, max_iter)
    best = _to_triplets(pairs)
    if (patience < np.inf and problem.find_excess(pairs) > 1) or best.excess(k, tol).max() <= 1:
        return best
    first, polish = PolishState(orthonormalize(best.vectors), best), partial(_polish, run, a, b, k, tol)
    return run.loop(
        "polish", first, polish, until=lambda state: not state.pending.size, limit=max_iter - best.passes
    ).best


def _to_triplets(pairs: RitzPairs) -> Triplets:
    """The rounding of BᵀB is counted in, so that a value which it hides is never called converged."""
    values = np.sqrt(np.maximum(pairs.values, 0))
    residual_norms = (pairs.residual_norms + 4 * EPS * pairs.norm) / np.maximum(values, EPS)
    return Triplets(values, pairs.vectors, residual_norms, pairs.passes)


def _polish(run: Run, a: Table, b: Standardized, k: int, tol: float, state: PolishState) -> PolishState:
    """The next basis is the best vectors, their residuals and the best before, as in Knyazev's LOBPCG."""
    r, projected = run.fold("factor", a, partial(b.factor, state.pending), merge_factored)
    count = len(state.best.values)
    left, values, right = np.linalg.svd(r)
    values, vectors = values[:count], state.pending @ right[:count].T
    residuals = projected.T @ left[:, :count] - vectors * values
    best = Triplets(values, vectors, column_norms(residuals), state.best.passes + 1)
    run.report(residual=(best.residual_norms / nonzero(values))[:k].max())

    basis = orthonormalize(vectors)
    more = new_directions(basis, np.hstack([residuals, state.best.vectors]))
    is_over = best.excess(k, tol).max() <= 1 or not more.size
    return PolishState(basis[:, :0] if is_over else np.hstack([basis, more]), best)
