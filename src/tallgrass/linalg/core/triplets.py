"""Leading singular triplets of B, from the eigenpairs of BᵀB (Musco and Musco, 2015).

BᵀB hides values far below the largest in its rounding; those are finished by passes that factor B V instead.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.eigensolver import Eigenproblem, KrylovState, find_eigenpairs, find_new_directions
from tallgrass.linalg.core.operators import TableOperator
from tallgrass.linalg.core.small import EPS, NOISE, Floats, column_norms, nonzero, orthonormalize

# The passes to come are estimated from so many, once there are all the vectors. Later, convergence is
# quicker than the gap says.
_JUDGED_PASSES = 3


@record("linalg.Triplets")
class Triplets(NamedTuple):
    """Values s in falling order, right vectors v as columns, and each ‖Bᵀu - s v‖ for u = B v / s."""

    values: Floats
    vectors: Floats
    residual_norms: Floats
    passes: int

    def find_excess(self, k: int, tol: float) -> float:
        """The largest of the first k residual norms, over what it may be."""
        allowed = np.maximum(tol * self.values[:k], NOISE * self.values[0])
        return float((self.residual_norms[:k] / nonzero(allowed)).max())


@record("linalg.PolishState")
class PolishState(NamedTuple):
    """The next pass factors B @ `pending`. With no such columns, it is over."""

    pending: Floats
    best: Triplets


def find_triplets(
    run: Run, b: TableOperator, start: Floats, k: int, count: int, tol: float, max_iter: int, patience: float
) -> Triplets:
    """So many, the first k of them to `tol` if the passes allow.

    It stops early where it expects to need more further passes than its `patience`.
    """
    judged = _JUDGED_PASSES * count / start.shape[1]

    def is_slow(state: KrylovState) -> bool:
        return judged - 3 < state.passes <= judged and _estimate_passes_left(state, k, tol) > patience

    problem = Eigenproblem(b.gram, k, count, tol, enough=is_slow)
    state = find_eigenpairs(run, problem, start, max_iter)
    best = _to_triplets(state, state.find_vectors())
    if (patience < np.inf and problem.find_excess(state) > 1) or best.find_excess(k, tol) <= 1:
        return best
    first, polish = PolishState(orthonormalize(best.vectors), best), partial(_polish, run, b, k, tol)
    limit = max(0, max_iter - best.passes)
    return run.loop("polish", first, polish, until=lambda state: not state.pending.size, limit=limit).best


def _to_triplets(state: KrylovState, vectors: Floats) -> Triplets:
    """The rounding of BᵀB is counted in, so that a value which it hides is never called converged."""
    values = np.sqrt(np.maximum(state.values, 0))
    residual_norms = (state.estimates + state.rounding) / np.maximum(values, EPS)
    return Triplets(values, vectors, residual_norms, state.passes)


def _estimate_passes_left(state: KrylovState, k: int, tol: float) -> float:
    """From the gap below the k-th value, by Chebyshev's bound, of which it takes about three quarters."""
    found = _to_triplets(state, np.zeros(0))
    if not found.values[-1] or k >= len(found.values):
        return 0.0
    gap = max(float(found.values[k - 1] / found.values[-1]), 1 + 1e-6)
    return 0.75 * float(np.log(max(found.find_excess(k, tol), 1)) / (2 * np.arccosh(gap)))


def _polish(run: Run, b: TableOperator, k: int, tol: float, state: PolishState) -> PolishState:
    """The next basis is the best vectors, their residuals and the best before, as in Knyazev's LOBPCG."""
    r, projected = b.factor(state.pending)
    count = len(state.best.values)
    left, values, right = np.linalg.svd(r)
    values, vectors = values[:count], state.pending @ right[:count].T
    residuals = projected.T @ left[:, :count] - vectors * values
    best = Triplets(values, vectors, column_norms(residuals), state.best.passes + 1)
    run.report(residual=(best.residual_norms / nonzero(values))[:k].max())

    basis = orthonormalize(vectors)
    more = find_new_directions(basis, np.hstack([residuals, state.best.vectors]))
    is_over = best.find_excess(k, tol) <= 1 or not more.size
    return PolishState(basis[:, :0] if is_over else np.hstack([basis, more]), best)
