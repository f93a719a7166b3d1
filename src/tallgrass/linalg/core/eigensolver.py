"""Extreme eigenpairs of a symmetric matrix, by block Krylov iteration with thick restarts.

The basis is kept orthonormal beside its product with the matrix, and pairs are extracted by Rayleigh-Ritz.
A block finds as many copies of a repeated value as it is wide.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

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

Multiply = Callable[[Floats], Floats]
Which = Literal["magnitude", "largest", "smallest"]

_BASIS_BYTES = 1 << 27
# A basis has at least so many blocks and, within those bytes, as many more as make so many vectors.
_LEAST_BLOCKS, _USUAL_BLOCKS, _MOST_BLOCKS, _VECTORS = 4, 12, 20, 200
# Of two values whose magnitudes differ by less, the positive comes first.
_TIE = 1e-8


@record("linalg.RitzPairs")
class RitzPairs(NamedTuple):
    """`values` in the order wanted, `vectors` as columns, and each ‖A v - value v‖.

    `norm` is that of A, from below. `history` has each pass's largest relative residual.
    """

    values: Floats
    vectors: Floats
    residual_norms: Floats
    norm: float
    history: Floats

    @property
    def passes(self) -> int:
        return len(self.history)


class Eigenproblem(NamedTuple):
    """The first k pairs, each to `tol` of its own value, or else until they are `enough`."""

    multiply: Multiply
    k: int
    tol: float
    which: Which = "largest"
    enough: Callable[[RitzPairs], bool] = lambda pairs: False

    def find_excess(self, pairs: RitzPairs) -> float:
        """The largest of the residuals that matter, over what it may be. At most 1 is convergence."""
        k, sizes, residuals = self.k, np.abs(pairs.values), pairs.residual_norms
        allowed = nonzero(np.maximum(self.tol * sizes[:k] - 4 * EPS * pairs.norm, NOISE * pairs.norm))
        excess = (residuals[:k] / allowed).max()
        # A value at the other end of the spectrum may converge later, and yet be the larger.
        if self.which == "magnitude" and k < len(sizes) and sizes[k] + residuals[k] > sizes[k - 1]:
            excess = max(excess, residuals[k] / allowed[-1])
        return float(excess)

    def order(self, rising: Floats) -> Any:
        """By magnitude, the first spare place goes to the best value at the other end from the k-th."""
        if self.which != "magnitude":
            return np.arange(len(rising))[:: -1 if self.which == "largest" else 1]
        wanted, rest = np.split(
            np.argsort(-np.abs(rising) * (1 + _TIE * (rising > 0)), kind="stable"), [self.k]
        )
        rival = rest.min(initial=len(rising)) if rising[wanted[-1]] > 0 else rest.max(initial=-1)
        return np.concatenate([wanted, rest[rest == rival], rest[rest != rival]])


@record("linalg.KrylovState")
class KrylovState(NamedTuple):
    """`image` is A @ basis, and `small` is basisᵀ image. With no directions `pending`, the search is over.

    `best` may be from one pass before the last. `gain` is the factor by which its own pass improved it.
    """

    basis: Floats
    image: Floats
    small: Floats
    pending: Floats
    best: RitzPairs
    passes: int = 0
    gain: float = np.inf


def find_eigenpairs(
    run: Run, problem: Eigenproblem, start: Floats, most_passes: int, image: Floats | None = None
) -> RitzPairs:
    """As many pairs as the orthonormal `start` has columns. Its `image`, if known, counts as a pass."""
    unknown, nothing = np.zeros(start.shape[1]), start[:, :0]
    first = KrylovState(
        nothing, nothing, nothing[:0], start, RitzPairs(unknown, start, unknown, 0, unknown[:0])
    )
    if image is not None:
        first = _take_in(problem, first, image)

    def is_over(state: KrylovState) -> bool:
        return not state.pending.size or (state.best.passes > 0 and problem.enough(state.best))

    last = run.loop(
        "krylov", first, partial(_extend, run, problem), until=is_over, limit=most_passes - first.passes
    )
    if last.passes <= last.best.passes:
        return last.best
    if last.best.passes and problem.enough(last.best):  # The pass that was under way counts too.
        return last.best._replace(history=np.pad(last.best.history, (0, 1), "edge"))
    return _extract(problem, last)[0].best


def new_directions(basis: Floats, candidates: Floats) -> Floats:
    """Orthonormal columns for what the candidates add to the span of the orthonormal `basis`."""
    rest = candidates / nonzero(column_norms(candidates))
    rest -= basis @ (basis.T @ rest)
    if (directions := quickly_orthonormalized(rest)) is None:
        directions, sizes, _ = np.linalg.svd(rest, full_matrices=False)
        directions = directions[:, sizes > 1e-8]
    return _reorthogonalize(basis, directions)


def _extend(run: Run, problem: Eigenproblem, state: KrylovState) -> KrylovState:
    """The next block needs no pairs. So while the end is far, they are extracted during the next pass."""
    with ThreadPoolExecutor(1) as aside:
        late = aside.submit(_extract, problem, state) if state.passes > state.best.passes else None
        product = problem.multiply(state.pending)
    state = _take_in(problem, state if late is None else late.result()[0], product)
    if state.best.passes:
        run.report(residual=state.best.history[-1])
    return state


def _take_in(problem: Eigenproblem, state: KrylovState, product: Floats) -> KrylovState:
    """With the product of the pending directions."""
    count, known = len(state.best.values), len(state.small)
    basis, image = _beside(state.basis, state.pending), _beside(state.image, product)
    edge = basis.T @ product
    small = np.block([[state.small, edge[:known]], [edge[:known].T, (edge[known:] + edge[known:].T) / 2]])
    state = state._replace(basis=basis, image=image, small=small, passes=state.passes + 1)
    blocks = np.clip(_VECTORS // count, _USUAL_BLOCKS, _MOST_BLOCKS)
    most = count * int(np.clip(_BASIS_BYTES // (8 * count * len(basis)), _LEAST_BLOCKS, blocks))
    is_full = basis.shape[1] + count > most
    # Convergence speeds up as it goes, so the last gain is counted twice over.
    is_far = problem.find_excess(state.best) > 4 * max(state.gain, 1) ** 2
    if is_far and not is_full and product.shape[1] == count:
        rest = (product - basis @ edge) / nonzero(column_norms(product))
        if (directions := quickly_orthonormalized(rest)) is not None:
            return state._replace(pending=_reorthogonalize(basis, directions))
    state, residuals, rotation = _extract(problem, state)
    if not residuals.size:
        return KrylovState(basis[:, :0], image[:, :0], small[:0, :0], basis[:, :0], state.best)
    if is_full:
        # A thick restart (Wu and Simon, 2000) keeps the better half of what has been learnt.
        kept = rotation[:, : most // 2]
        state = state._replace(basis=basis @ kept, image=image @ kept, small=kept.T @ small @ kept)
    # The residuals span the next Krylov block.
    return state._replace(pending=new_directions(state.basis, residuals))


def _extract(problem: Eigenproblem, state: KrylovState) -> tuple[KrylovState, Floats, Floats]:
    """Rayleigh-Ritz. Gives too the residuals to go on with, if any, and the rotation to all Ritz vectors."""
    count, before = len(state.best.values), state.best
    rising, rotation = np.linalg.eigh(state.small)
    order = problem.order(rising)
    values, rotation = rising[order[:count]], np.ascontiguousarray(rotation[:, order])
    vectors = state.basis @ rotation[:, :count]
    residuals = state.image @ rotation[:, :count] - vectors * values
    sizes = column_norms(residuals)
    norm = float(max(before.norm, np.abs(rising).max(), np.hypot(values, sizes).max()))
    worst = (sizes / nonzero(np.abs(values)))[: problem.k].max()
    best = RitzPairs(values, vectors, sizes, norm, np.append(before.history, worst))
    excess = problem.find_excess(best)
    gain = problem.find_excess(before) / excess if before.passes and excess else np.inf
    return state._replace(best=best, gain=gain), residuals[:, (sizes > NOISE * norm) & (excess > 1)], rotation


def _beside(old: Floats, new: Floats) -> Floats:
    """In Fortran order, in which that is two plain copies."""
    both = np.empty((len(old), old.shape[1] + new.shape[1]), order="F")
    both[:, : old.shape[1]], both[:, old.shape[1] :] = old, new
    return both


def _reorthogonalize(basis: Floats, directions: Floats) -> Floats:
    """Twice is enough (Kahan): the first round leaves 1e-6 at most, and the second only rounding."""
    rest = directions - basis @ (basis.T @ directions)
    found = quickly_orthonormalized(rest)
    return orthonormalize(rest) if found is None else found
