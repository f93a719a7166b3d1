"""Henderson's equations at given covariances, as products with V⁻¹, for V = I + Z Γ Zᵀ.

The main grouping, Z₁, is eliminated level by level. That leaves A = I + ΛᵀS Λ for the others, Z₂, where
Γ₂ = Λ Λᵀ and S = Z₂ᵀV₁⁻¹Z₂. A small A is factored. A large one is solved by conjugate gradients, and what
would need its inverse is estimated from probes (Hutchinson, 1989; Gardner and others, 2018).
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from tallgrass.engine.run import Run
from tallgrass.linalg.core.conjugate_gradients import MAX_ITER, LinearSystem, dot_columns
from tallgrass.linalg.core.small import Floats, nonzero
from tallgrass.stats.mixed.products import Products, flatten, pair_columns, times
from tallgrass.stats.mixed.sums import CrossProducts

_TOL, _ROUGH_TOL = 1e-7, 1e-5


class Traces(NamedTuple):
    """log |V|, and for each grouping the sum over its levels of ZᵢᵀV⁻¹Zᵢ. Each has a first axis of probes."""

    log_determinants: Floats
    sums: list[Floats]


class Solved(NamedTuple):
    """For W = [X | y]: ZᵀV⁻¹W for each grouping, and WᵀV⁻¹W."""

    scores: list[Floats]
    gram: Floats
    traces: Traces


class _Reduced(NamedTuple):
    """For a right side r of the others' equations: the `effects` b = Λ A⁻¹Λᵀr, the `scores` r - S b, and rᵀb.

    Further right sides of A itself have their solutions in `more`, and their Lanczos `history`.
    """

    effects: Floats
    scores: Floats
    explained: Floats
    more: Any = None
    history: Any = None


class Equations:
    """`gammas` are the groupings' covariances, over the noise's variance. Without `probes`, it is exact."""

    def __init__(self, run: Run, sums: CrossProducts, gammas: Sequence[Floats], probes: int) -> None:
        self._run, self._sums, self._probes, self.has_converged = run, sums, probes, True
        self._gammas, self._roots = gammas, [take_power(each, 0.5) for each in gammas]
        # The diagonal blocks of I + ΛᵀZᵀZ Λ: exact for the main grouping, and the others' preconditioner.
        blocks = [
            np.eye(len(root)) + root @ gram @ root for root, gram in zip(self._roots, sums.grams, strict=True)
        ]
        self._blocks, self._inverses = blocks[1:], list(map(_invert, blocks))
        self._log_determinants = [float(_find_log_determinants(each).sum()) for each in blocks]
        self._gains = np.ascontiguousarray(self._roots[0] @ self._inverses[0] @ self._roots[0])
        self._keeps = np.eye(len(gammas[0])) - times(sums.grams[0], self._gains)
        self._shapes = [each.shape[:2] for each in sums.grams[1:]]
        self._ends = np.cumsum([0, *(count * size for count, size in self._shapes)])
        self._z = Products(sums.cells, self._shapes, self._gains, self._keeps)
        self._schur: Floats = np.zeros((0, 0))
        self._factor = self._schur
        if not probes and self._shapes:
            self._schur = self._z.form_schur()
            self._factor = linalg.cholesky(np.eye(self._ends[-1]) + self._root(self._root(self._schur).T))

    def solve_data(self) -> Solved:
        main, *others = self._sums.products
        width, rest = main.shape[2], self._stack(others, main.shape[2])
        fitted = times(self._gains, main)
        rest = rest + self._z.multiply(np.zeros(rest.shape), fitted)
        found, traces = self._solve_with_probes(rest) if self._probes else self._solve_exactly(rest)
        left = times(self._keeps, main - self._z.couple(found.effects[:, :width]))
        gram = np.eye(width) - flatten(main).T @ flatten(fitted) - found.explained[:width, :width]
        return Solved([left, *self._split(found.scores[:, :width].copy())], gram, traces)

    def find_gram(self, effects: Sequence[Floats]) -> Floats:
        """WᵀV⁻¹W, for W = Z times these."""
        main, others = effects[0], self._stack(effects[1:], effects[0].shape[2])
        rest = self._z.multiply(others, -times(self._keeps.mT, main))
        left = times(self._keeps, times(self._sums.grams[0], main) + self._z.couple(others))
        return flatten(main).T @ flatten(left) + others.T @ rest - self._solve(rest, _ROUGH_TOL).explained

    def _solve_exactly(self, rest: Floats) -> tuple[_Reduced, Traces]:
        main, others = times(self._keeps, self._sums.grams[0]).sum(axis=0), []
        if self._shapes:
            inverse = linalg.lapack.dtrtri(self._factor)[0]
            upper = linalg.lapack.dlauum(inverse)[0]
            main = main - self._z.sum_coupled(self._root(self._root(upper + np.triu(upper, 1).T).T))
            taken = self._split(linalg.blas.dtrmm(1.0, inverse, self._root(self._schur).T, side=1))
            for own, (first, stop), (count, size) in zip(
                taken, pairwise(self._ends), self._shapes, strict=True
            ):
                diagonal = self._schur[first:stop, first:stop].reshape(count, size, count, size)
                others.append(np.einsum("iaib->ab", diagonal) - np.einsum("iar,ibr->ab", own, own))
        log_determinant = self._log_determinants[0] + 2 * np.log(np.diag(self._factor)).sum()
        traces = Traces(np.array([log_determinant]), [each[None] for each in (main, *others)])
        return self._solve(rest, _TOL), traces

    def _solve_with_probes(self, rest: Floats) -> tuple[_Reduced, Traces]:
        """One set of probes has the preconditioner for its covariance, and gives A⁻¹ and log |A|. Another
        gives Z₂ᵀV⁻¹Z₂ itself, which that could not where a variance is 0."""
        shape = self._probes, self._ends[-1]
        signs, other_signs = (1.0 - 2 * (self._run.rng(key).random(shape).T < 0.5) for key in ("A", "S"))
        spread = self._apply([take_power(each, 0.5) for each in self._blocks], signs)
        # Each effect's probe is about as large as its estimate would be, were it fixed.
        sizes = [
            np.sqrt(np.diag(gamma) + 1 / np.maximum(np.diagonal(gram, 0, 1, 2), 1e-2))[..., None]
            for gamma, gram in zip(self._gammas[1:], self._sums.grams[1:], strict=True)
        ]
        scales = self._stack(sizes, 1)
        found = self._solve(np.hstack([rest, self._z.multiply(scales * other_signs)]), _TOL, spread)
        coupled = self._z.sum_probed(self._root(found.more), self._root(self._precondition(spread)))
        main = times(self._keeps, self._sums.grams[0]).sum(axis=0) - coupled
        others = map(
            pair_columns, self._split(other_signs / scales), self._split(found.scores[:, rest.shape[1] :])
        )
        logs = sum(self._log_determinants) + self._ends[-1] * _average_logarithms(found.history)
        return found, Traces(logs, [main, *others])

    def _solve(self, rest: Floats, tol: float, more: Floats | None = None) -> _Reduced:
        right, width = self._root(rest), rest.shape[1]
        if not self._probes:
            effects = self._root(linalg.cho_solve((self._factor, False), right)) if self._shapes else right
            return _Reduced(effects, rest - self._schur @ effects, rest.T @ effects)
        right = right if more is None else np.hstack([right, more])
        norms = nonzero(np.sqrt(dot_columns(right, self._precondition(right))))
        system = LinearSystem(
            lambda x: x + self._root(self._z.multiply(self._root(x))),
            self._precondition,
            lambda residuals: np.sqrt(dot_columns(residuals, self._precondition(residuals))) / norms,
            tol,
        )
        end = system.solve(self._run, "effects", np.zeros_like(right), right, MAX_ITER)
        self.has_converged &= system.is_solved(end)
        values, residuals = end.values[:, :width], end.residuals[:, :width]
        effects = self._root(values)
        # In a level of many rows the difference is mostly the residual, which one more step takes out.
        step = self._root(self._precondition(residuals))
        scores = rest - self._z.multiply(effects) - self._apply(self._sums.grams[1:], step)
        # With the residuals, its error is of the second order in theirs.
        explained = rest.T @ effects + values.T @ residuals
        history = end.history.reshape(-1, 2, len(norms))[..., width:]
        return _Reduced(effects, scores, explained, end.values[:, width:], history)

    def _precondition(self, x: Floats) -> Floats:
        return self._apply(self._inverses[1:], x)

    def _root(self, x: Floats) -> Floats:
        return self._apply(self._roots[1:], x)

    def _apply(self, blocks: Sequence[Floats], x: Floats) -> Floats:
        return self._stack(list(map(times, blocks, self._split(x))), x.shape[1])

    def _split(self, x: Floats) -> list[Floats]:
        spans = zip(pairwise(self._ends), self._shapes, strict=True)
        return [x[slice(*span)].reshape(*shape, x.shape[1]) for span, shape in spans]

    def _stack(self, effects: Sequence[Floats], width: int) -> Floats:
        return np.ascontiguousarray(np.vstack([np.zeros((0, width)), *map(flatten, effects)]))


def take_power(matrices: Floats, power: float) -> Floats:
    """Of symmetric ones, whose negative eigenvalues are rounding."""
    if matrices.shape[-1] == 1:
        return np.maximum(matrices, 0) ** power
    values, vectors = np.linalg.eigh(matrices)
    return np.asarray((vectors * np.maximum(values, 0)[..., None, :] ** power) @ vectors.mT)


def _invert(matrices: Floats) -> Floats:
    return 1 / matrices if matrices.shape[-1] == 1 else np.linalg.inv(matrices)


def _find_log_determinants(matrices: Floats) -> Floats:
    return np.asarray(np.log(matrices) if matrices.shape[-1] == 1 else np.linalg.slogdet(matrices).logabsdet)


def _average_logarithms(history: Floats) -> Floats:
    """Of the eigenvalues as each probe sees them, by Lanczos quadrature (Ubaru, Chen and Saad, 2017)."""
    found = []
    for steps, ratios in history.transpose(2, 1, 0):
        steps, ratios = steps[steps > 0], ratios[steps > 0]
        diagonal = 1 / steps + np.append(0, ratios / steps)[:-1]
        values, vectors = linalg.eigh_tridiagonal(diagonal, (np.sqrt(ratios) / steps)[:-1])
        found.append(vectors[0] ** 2 @ np.log(values))
    return np.array(found)
