"""Preconditioned conjugate gradients for A X = B, with A symmetric and positive semi-definite.

Each column takes its own steps, and all share one product with A.
"""

from collections.abc import Callable
from numbers import Real
from typing import NamedTuple

import numpy as np

from tallgrass.arguments import whole_number
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats


class Tolerance(NamedTuple):
    tol: float
    max_iter: int


TOL, MAX_ITER = 1e-10, 10_000


def check_tolerance(tol: float, max_iter: int) -> Tolerance:
    if not (isinstance(tol, Real) and 1e-14 <= tol <= 1e-4):
        raise InputError(f"tol must lie between 1e-14 and 1e-4, not {tol!r}.")
    return Tolerance(float(tol), whole_number("max_iter", max_iter))


@record("linalg.CGState")
class CGState(NamedTuple):
    """`sizes` are the squared norms of the `residuals`, in the preconditioner's metric.

    `history` has each iteration's steps, and the ratios of its sizes, which are Lanczos's coefficients.
    """

    values: Floats
    residuals: Floats
    directions: Floats
    sizes: Floats
    iterations: int
    history: Floats = np.zeros(0)


class LinearSystem(NamedTuple):
    """`measure` gives the norm of each column of residuals, which is to fall to `tol`."""

    multiply: Callable[[Floats], Floats]
    precondition: Callable[[Floats], Floats]
    measure: Callable[[Floats], Floats]
    tol: float
    gives_up: Callable[[CGState], bool] = lambda state: False

    def is_solved(self, state: CGState) -> bool:
        return not (self.measure(state.residuals) > self.tol).any()

    def solve(self, run: Run, name: str, values: Floats, residuals: Floats, limit: int) -> CGState:
        """From these values, with their residuals."""

        @np.errstate(all="ignore")
        def advance(state: CGState) -> CGState:
            products, is_active = self.multiply(state.directions), self.measure(state.residuals) > self.tol
            curvatures = dot_columns(state.directions, products)
            steps = np.where(is_active & (curvatures > 0), state.sizes / curvatures, 0.0)
            residuals = state.residuals - steps * products
            sizes = dot_columns(residuals, scaled := self.precondition(residuals))
            run.report(residual=self.measure(residuals).max())
            ratios = np.where(steps > 0, sizes / state.sizes, 0.0)
            values, directions = state.values + steps * state.directions, scaled + ratios * state.directions
            history = np.append(state.history, [steps, ratios]).reshape(-1, 2, len(steps))
            return CGState(values, residuals, directions, sizes, state.iterations + 1, history)

        scaled = self.precondition(residuals)
        start = CGState(values, residuals, scaled, dot_columns(residuals, scaled), 0)
        return run.loop(
            name,
            start,
            advance,
            until=lambda state: self.is_solved(state) or self.gives_up(state),
            limit=limit,
        )


def dot_columns(left: Floats, right: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", left, right))
