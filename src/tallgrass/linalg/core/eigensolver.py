"""Extreme eigenpairs of a symmetric matrix, by block Lanczos with thick restarts (Wu and Simon, 2000).

The basis is kept orthonormal in full, and pairs are extracted by Rayleigh-Ritz. A block finds only as many
copies of a repeated value as it is wide, so a search that finds so many begins again with a wider one.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.small import EPS, NOISE, Floats, column_norms, nonzero, orthonormalize
from tallgrass.streams import stream

Multiply = Callable[[Floats], Floats]
Which = Literal["magnitude", "largest", "smallest"]

_BASIS_BYTES = 1 << 27
# Within those bytes, a basis has the usual number of blocks, or up to the most to make so many vectors.
_VECTORS, _USUAL_BLOCKS, _MOST_BLOCKS = 200, 12, 20
# Of two values whose magnitudes differ by less, the positive comes first.
_TIE = 1e-8
# Values that lie within so many residuals of each other may be copies of one.
_CLUSTER = 10
_RESTART_ENTRIES = 1 << 18


@record("linalg.KrylovState")
class KrylovState(NamedTuple):
    """The search between two passes. With no directions pending, it is over.

    Attributes:
        basis: Orthonormal rows: V, which has been multiplied, and then the pending directions.
        projected: The matrix for which A Vᵀ = basisᵀ projected.
        values: The best Ritz values, in the order wanted.
        rotation: From V to their vectors.
        estimates: Each one's residual norm by that relation, which itself holds to within `rounding`.
        norm: That of A, from below.
        history: Each pass's largest relative residual.
    """

    basis: Floats
    projected: Floats
    values: Floats
    rotation: Floats
    estimates: Floats
    rounding: float
    norm: float
    history: Floats

    @classmethod
    def of_start(cls, start: Floats, history: Floats) -> "KrylovState":
        none = np.zeros(0)
        return cls(start.T, np.zeros((start.shape[1], 0)), none, np.zeros((0, 0)), none, 0.0, 0.0, history)

    @property
    def passes(self) -> int:
        return len(self.history)

    @property
    def pending(self) -> Floats:
        return self.basis[len(self.rotation) :]

    @property
    def residual_norms(self) -> Floats:
        """Each ‖A v - value v‖."""
        return np.hypot(self.estimates, self.rounding)

    def find_vectors(self, count: int | None = None) -> Floats:
        """The first so many, as columns."""
        return (self.rotation[:, :count].T @ self.basis[: len(self.rotation)]).T


class Eigenproblem(NamedTuple):
    """The first k of so many `vectors`, each to `tol` of its own value, or else until they are `enough`."""

    multiply: Multiply
    k: int
    vectors: int
    tol: float
    which: Which = "largest"
    enough: Callable[[KrylovState], bool] = lambda state: False

    def find_excess(self, state: KrylovState) -> float:
        """The largest of the residuals that matter, over what it may be. At most 1 is convergence."""
        k, sizes, residuals = self.k, np.abs(state.values), state.estimates
        if len(sizes) < self.vectors:
            return np.inf
        allowed = self.find_allowed(state)
        excess = (residuals[:k] / allowed).max()
        # A value at the other end of the spectrum may converge later, and yet be the larger.
        if self.which == "magnitude" and k < len(sizes) and sizes[k] + residuals[k] > sizes[k - 1]:
            excess = max(excess, residuals[k] / allowed[-1])
        return float(excess)

    def find_allowed(self, state: KrylovState) -> Floats:
        wanted = self.tol * np.abs(state.values[: self.k]) - state.rounding - 4 * EPS * state.norm
        return nonzero(np.maximum(wanted, NOISE / 2 * state.norm))

    def may_lack_copies(self, state: KrylovState, width: int) -> bool:
        """Whether a value before the k-th has shown as often as a block of that width can show it."""
        if width >= self.k:
            return False
        values, close = (
            state.values[: self.k],
            _CLUSTER * np.maximum(self.find_allowed(state), state.estimates[: self.k]),
        )
        firsts = slice(self.k - width)
        is_repeated = np.abs(values[firsts] - values[width - 1 : -1]) <= close[firsts]
        return bool((is_repeated & (np.abs(values[firsts] - values[-1]) > close[firsts] / _CLUSTER)).any())

    def order(self, rising: Floats) -> Any:
        """By magnitude, the first spare place goes to the best value at the other end from the k-th."""
        if self.which != "magnitude":
            return np.arange(len(rising))[:: -1 if self.which == "largest" else 1]
        wanted, rest = np.split(
            np.argsort(-np.abs(rising) * (1 + _TIE * (rising > 0)), kind="stable"), [self.k]
        )
        rival = rest.min(initial=len(rising)) if rising[wanted[-1]] > 0 else rest.max(initial=-1)
        return np.concatenate([wanted, rest[rest == rival], rest[rest != rival]])


def find_eigenpairs(
    run: Run, problem: Eigenproblem, start: Floats, most_passes: int, image: Floats | None = None
) -> KrylovState:
    """Its blocks are as wide as the orthonormal `start`, whose `image`, if known, counts as a pass.

    However few passes are allowed, it takes those that give it all its vectors.
    """
    size, width = start.shape
    state = _Lanczos(problem, size, width).search(
        run, KrylovState.of_start(start, np.zeros(0)), most_passes, image
    )
    if problem.find_excess(state) > 1 or not problem.may_lack_copies(state, width):
        return state
    # A random part in each vector lets the copies in.
    random = stream(0, "widen").standard_normal((size, problem.vectors)) / np.sqrt(size)
    wider = KrylovState.of_start(orthonormalize(state.find_vectors() + random), state.history)
    return _Lanczos(problem, size, problem.vectors).search(run, wider, most_passes)


def count_basis_vectors(size: int, count: int, width: int) -> int:
    """The most that a search holds, for so many pairs by blocks of that width."""
    usual = max(width * np.clip(_VECTORS // width, _USUAL_BLOCKS, _MOST_BLOCKS), 3 * count)
    return int(min(size + width, max(min(usual, _BASIS_BYTES // (8 * size)), 2 * count + 2 * width)))


def find_new_directions(basis: Floats, candidates: Floats) -> Floats:
    """Orthonormal columns for what the candidates add to the span of the orthonormal `basis`."""
    rest = (candidates / nonzero(column_norms(candidates))).T
    return _complete_basis(basis.T, _orthogonalize(basis.T, rest), 1e-8, 0, 0)[0].T


class _Lanczos:
    """Its states share one array for their basis, so only the latest of them is valid."""

    def __init__(self, problem: Eigenproblem, size: int, width: int) -> None:
        self._problem, self._width = problem, width
        self._most = count_basis_vectors(size, problem.vectors, width)
        self._buffer = np.empty((self._most + width, size))

    def search(
        self, run: Run, state: KrylovState, most_passes: int, image: Floats | None = None
    ) -> KrylovState:
        problem = self._problem
        limit = max(most_passes - state.passes, -(-problem.vectors // self._width)) - (image is not None)
        if image is not None:
            state = self._extend(state, image)

        def advance(state: KrylovState) -> KrylovState:
            state = self._extend(state, problem.multiply(state.pending.T))
            run.report(residual=state.history[-1])
            return state

        def is_over(state: KrylovState) -> bool:
            return not len(state.pending) or (len(state.values) == problem.vectors and problem.enough(state))

        run.set_goal("residual", problem.tol)
        return run.loop("krylov", state, advance, until=is_over, limit=limit)

    def _extend(self, state: KrylovState, product: Floats) -> KrylovState:
        """With the product of the pending directions."""
        problem, known, total = self._problem, len(state.rotation), len(state.basis)
        if state.basis.base is not self._buffer:
            self._buffer[:total] = state.basis
        basis, rest = self._buffer[:total], np.array(product.T, order="C")
        scale = max(state.norm, rest.max(), -rest.min()) or 1.0  # No square overflows in it.
        rest /= scale
        norm = max(state.norm, scale * float(_measure_rows(rest).max()))
        # But for rounding, the product lies along the vectors that are coupled to the pending ones.
        first = np.append(state.projected[known:].any(axis=0), True).argmax()
        edge = np.zeros((total, len(rest)))
        edge[first:] = basis[first:] @ rest.T
        rest -= edge[first:].T @ basis[first:]
        sizes = _measure_rows(rest)
        edge += (along := basis @ rest.T)
        rest -= along.T @ basis
        noise, least, lost = NOISE * norm / scale, min(self._width, problem.vectors - total), 0.0
        directions = _orthonormalize_quickly(rest, sizes) if sizes.min() > noise else None
        if directions is None or len(directions) < least or total + len(directions) > basis.shape[1]:
            directions, lost = _complete_basis(basis, rest, noise / 4, least, total)
        projected = np.zeros((total + len(directions), total))
        projected[:total, :known] = state.projected
        projected[:, known:] = scale * np.vstack([edge, directions @ rest.T])
        self._buffer[total : len(projected)] = directions
        rounding = max(np.hypot(state.rounding, lost * scale), 4 * EPS * norm)
        state = state._replace(
            basis=self._buffer[: len(projected)], projected=projected, rounding=rounding, norm=norm
        )
        return self._extract(state)

    def _extract(self, state: KrylovState) -> KrylovState:
        """Rayleigh-Ritz, and then a restart if the basis is full or the search is over."""
        problem, known = self._problem, state.projected.shape[1]
        rising, rotation = np.linalg.eigh(state.projected[:known], "U")
        order = problem.order(rising)
        values, rotation = rising[order], rotation[:, order]
        coupling = state.projected[known:] @ rotation
        estimates = column_norms(coupling[:, : problem.vectors])
        worst = (estimates / nonzero(np.abs(values[: problem.vectors])))[: problem.k].max()
        state = state._replace(
            values=values[: problem.vectors],
            rotation=np.ascontiguousarray(rotation[:, : problem.vectors]),
            estimates=estimates,
            norm=max(state.norm, float(np.abs(rising).max())),
            history=np.append(state.history, worst),
        )
        if problem.find_excess(state) <= 1:
            return self._restart(state, rotation, values[: problem.vectors], coupling[:0])
        if len(state.basis) > self._most:
            kept = max(problem.vectors, (self._most - self._width + problem.vectors) // 2 - self._width)
            return self._restart(state, rotation, values[:kept], coupling)
        return state

    def _restart(self, state: KrylovState, rotation: Floats, values: Floats, coupling: Floats) -> KrylovState:
        """With the Ritz vectors of these values, and the pending directions of the `coupling`."""
        known, kept, buffer = len(rotation), len(values), self._buffer
        turn, step = np.ascontiguousarray(rotation[:, :kept].T), max(1, _RESTART_ENTRIES // known)
        for first in range(0, buffer.shape[1], step):
            buffer[:kept, first : first + step] = turn @ buffer[:known, first : first + step]
        buffer[kept : kept + len(coupling)] = buffer[known : known + len(coupling)]
        return state._replace(
            basis=buffer[: kept + len(coupling)],
            projected=np.vstack([np.diag(values), coupling[:, :kept]]),
            rotation=np.eye(kept, len(state.values)),
            rounding=float(np.hypot(state.rounding, 4 * EPS * state.norm)),
        )


def _measure_rows(rows: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows)))


def _orthogonalize(basis: Floats, rows: Floats) -> Floats:
    return np.asarray(rows - (rows @ basis.T) @ basis)


def _orthonormalize_quickly(rows: Floats, sizes: Floats) -> Floats | None:
    """By their Gram matrix, twice. None unless they are far from dependent, beside these earlier sizes."""
    squares, axes = np.linalg.eigh(rows @ rows.T / np.outer(sizes, sizes))
    if not squares[0] > 1e-3:
        return None
    rows = (axes / np.sqrt(squares) / sizes[:, None]).T @ rows
    return np.asarray((1.5 * np.eye(len(rows)) - 0.5 * rows @ rows.T) @ rows)


def _complete_basis(basis: Floats, rows: Floats, cutoff: float, least: int, key: int) -> tuple[Floats, float]:
    """Orthonormal rows for the span of `rows`, which are orthogonal to the basis but for rounding.

    Directions up to the `cutoff` are left out, and it gives their size too. Random ones make up the `least`.
    """
    q, r = np.linalg.qr(rows.T)
    axes, sizes, _ = np.linalg.svd(r)
    rank = min(np.count_nonzero(sizes > cutoff), basis.shape[1] - len(basis))
    random = stream(0, "complete", key).standard_normal((max(0, least - rank), basis.shape[1]))
    directions = np.vstack([axes[:, :rank].T @ q.T, random])
    # Twice is enough (Kahan).
    for _ in range(2 if len(directions) else 0):
        directions = _orthogonalize(basis, directions)
        quick = _orthonormalize_quickly(directions, np.ones(len(directions))) if not len(random) else None
        directions = orthonormalize(directions.T).T if quick is None else quick
    return directions, float(sizes[rank:].max(initial=0))
