"""Ridge regression at any width, linear or generalised: Newton's method, with conjugate gradients for a step.

Nothing is kept for a row. In least squares the first step is the answer, and later ones refine it.
"""

from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from tallgrass.data.block import batch_rows
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.conjugate_gradients import LinearSystem, Tolerance, dot_columns
from tallgrass.linalg.core.operators import Reader, Standardized, TableOperator
from tallgrass.linalg.core.rank import RANK_CUTOFF
from tallgrass.linalg.core.shift import split_means
from tallgrass.linalg.core.small import Floats, column_norms, nonzero
from tallgrass.linalg.core.survey import Survey, survey
from tallgrass.streams import stream

_MOST_STEPS, _MOST_HALVINGS = 100, 40
# Under this share of the largest column's square, a ridge is lost in the residual.
_LEAST_RIDGE = 1e-7
# A random vector is solved for to the first figure, and has an entry that is not found if it is off by the
# second.
_PROBE_TOL, _PROBE_ERROR = 1e-10, 1e-6
# At a maximum, no step still moves a row's η by this. With separation, one after another does.
_LEAST_MOVE, _SUSPECT_RESIDUAL, _SUSPECT_STEPS = 1e-2, 1e-6, 4
# A fit rests on rounding if its terms cancel by the first factor, and their rounding is this share of it.
_LEAST_CANCELLING, _MOST_ROUNDING = 10, 1e-3


class Likelihood(Protocol):
    def link(self, mean: Any) -> Any: ...

    def evaluate(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        """The part of the log-likelihood that depends on η, its gradient, and minus its curvature."""


class Responses(NamedTuple):
    """What is read with a batch: a column of `values` for each response, and one of `weights` and `offset`.

    Least squares has its offset taken from the values.
    """

    values: Floats
    weights: Floats
    offset: Any = 0.0
    folds: Any = None


class Link(NamedTuple):
    """η is measured from `base`, which fits the mean. Without a `likelihood`, it is least squares."""

    likelihood: Likelihood | None
    base: Floats

    def evaluate(self, rows: Responses, eta: Floats) -> tuple[Floats, Floats, Any]:
        if self.likelihood is None:
            residuals = (rows.values - self.base) - eta
            return residuals**2 / -2, residuals, 1.0
        return self.likelihood.evaluate(rows.values, eta + (self.base + rows.offset))


class Centres(NamedTuple):
    """What a first pass finds: the `columns` about their means, if there is an intercept, and the link."""

    survey: Survey
    columns: Standardized
    link: Link
    rows: int


class Point(NamedTuple):
    """η = base + level + B slopes, and what a pass finds there: a column or an entry for each response.

    `moved` counts the rows that the step to it took far.
    """

    level: Floats
    slopes: Floats
    gradient: Floats
    level_gradient: Floats
    kernel: Floats
    pearson: Floats
    moved: Floats


class Solution(NamedTuple):
    """`residual` is the norm of the gradient for columns of length 1, over the residuals' at `start`."""

    centres: Centres
    start: Point
    point: Point
    residual: float
    iterations: int
    converged: bool


def find_centres(
    run: Run, table: Table, read: Reader, likelihood: Likelihood | None, intercept: bool
) -> Centres:
    found = survey(run, table, read=read, weigh=_weigh_as_given)
    offset, means = found.totals[1] / found.rows, found.totals[2:] / found.rows
    columns = Standardized.unchanged(len(found.origin))
    if not intercept:
        return Centres(found, columns, Link(likelihood, 0 * means), int(found.totals[0]))
    with np.errstate(divide="ignore"):
        base = likelihood.link(means) - offset if likelihood else means
    if not np.isfinite(base).all():
        raise InputError("There is separation: the response never varies, so Intercept has no finite value.")
    columns = Standardized(
        *split_means(found.origin, found.offset, np.sqrt(found.squares / found.rows)), columns.scale
    )
    return Centres(found, columns, Link(likelihood, base), int(found.totals[0]))


def estimate_newton_cost(table: Table, responses: int, max_iter: int) -> Cost:
    vector = 8 * table.width * responses
    reading = 2 * table.held_bytes if table.sparse else 24 * table.width * batch_rows(table.width)
    return Cost((2, 2 * max_iter + 3 * _MOST_STEPS), 12 * vector + reading, 8 * vector, held=24 * vector)


def explain_missed(residual: float, iterations: int, tolerance: Tolerance) -> str:
    remedy = "max_iter" if iterations >= tolerance.max_iter else "tol"
    return (
        f"Conjugate gradients reached a residual of {residual:.1e}, and not {tolerance.tol:g}, in "
        f"{iterations:,} iterations: some columns are nearly dependent. Pass a larger ridge or {remedy}."
    )


class NewtonCG:
    """It maximises the log-likelihood less ridge ‖slopes‖² / 2. Of several maxima it finds the shortest."""

    def __init__(
        self,
        run: Run,
        table: Table,
        read: Reader,
        ridge: float,
        likelihood: Likelihood | None = None,
        intercept: bool = False,
    ) -> None:
        self._run, self._table, self._read, self._ridge, self._intercept = run, table, read, ridge, intercept
        self._centres = find_centres(run, table, read, likelihood, intercept)
        self._link, self._is_linear = self._centres.link, likelihood is None
        self._operator = TableOperator(run, table, self._centres.columns, read)

    @np.errstate(all="ignore")
    def solve(self, tolerance: Tolerance, cutoff_factors: Floats) -> Solution:
        tol, max_iter = tolerance
        level = np.zeros(len(self._link.base))
        point = start = self._evaluate(level, np.zeros((len(self._centres.columns.scale), len(level))))
        if not np.isfinite(start.pearson).all():
            raise InputError(f"The response beside {self._table.label} is too large to square. Rescale it.")
        norms, iterations, suspect, before, tied = nonzero(np.sqrt(start.pearson)), 0, 0, np.inf, None
        for steps_left in reversed(range(_MOST_STEPS)):
            system, wanted, step_of_level = self._pose(point)
            tied = self._find_dependent(system, max_iter) if tied is None else tied
            sizes = np.hypot(system.measure(wanted), step_of_level * np.sqrt(system.weight)) / norms
            residual = float(sizes.max())
            converged = residual <= tol and not point.moved.any()
            suspect = suspect + 1 if point.moved.any() and residual <= _SUSPECT_RESIDUAL else 0
            if suspect >= _SUSPECT_STEPS and not self._ridge:
                raise InputError(
                    f"There is separation: some columns can predict {int(point.moved.sum()):,} rows "
                    "perfectly, so the likelihood has no maximum. Pass ridge."
                )
            has_stalled = self._is_linear and not residual < before / 2
            if converged or has_stalled or iterations >= max_iter or not steps_left:
                break
            # Far from the maximum, an exact step would be wasted (Dembo, Eisenstat and Steihaug, 1982).
            share = 0.0 if self._is_linear else min(0.1, residual**0.5)
            goal = max(share * residual, min(tol / 2, residual / 10))
            if self._is_linear:
                self._run.set_goal("residual", goal)
            step, used = system.solve(self._run, wanted, tied, norms, goal, max_iter - iterations)
            point = self._take_step(point, step_of_level - system.shift @ step, step)
            iterations, before = iterations + used, residual
        self._refuse_rounding(np.sqrt(system.diagonal)[:, None] * point.slopes / norms, cutoff_factors)
        return Solution(self._centres, start, point, residual, iterations, converged)

    def _refuse_rounding(self, terms: Floats, cutoff_factors: Floats) -> None:
        """`terms` are the norms of each column times its slope, over those of the residuals at the start."""
        found = self._centres.survey
        shares = np.sqrt(found.find_squares(False) / nonzero(found.find_squares(self._intercept)))
        errors = (RANK_CUTOFF * cutoff_factors * shares)[:, None] * terms * (abs(terms) > _LEAST_CANCELLING)
        if (column_norms(errors) > _MOST_ROUNDING).any():
            worst = np.argsort(-abs(errors).max(axis=1))[: min(5, np.count_nonzero(errors.any(axis=1)))]
            raise InputError(
                f"Predictors {', '.join(map(str, sorted(worst)))} of {self._table.label}, counted from 0, "
                "depend on each other but for their rounding, which the fit would magnify. Leave one out, "
                "or pass a larger ridge."
            )

    def _evaluate(self, level: Floats, slopes: Floats, before: Point | None = None) -> Point:
        levels, operand = level, slopes
        if before is not None and not self._is_linear:
            levels, operand = np.append(level, before.level), np.hstack([slopes, before.slopes])
        gradient, totals = self._operator.sum_products(operand, partial(_score, self._link, levels))
        return Point(level, slopes, gradient - self._ridge * slopes, *totals)

    def _take_step(self, point: Point, step_of_level: Floats, step: Floats) -> Point:
        """One that loses is halved."""

        def find_value(at: Point) -> float:
            return float(at.kernel.sum() - self._ridge * np.vdot(at.slopes, at.slopes) / 2)

        least = find_value(point) - 1e-11 * abs(find_value(point))
        for halvings in range(_MOST_HALVINGS):
            size = 0.5**halvings
            trial = self._evaluate(point.level + size * step_of_level, point.slopes + size * step, point)
            if self._is_linear or find_value(trial) >= least:
                return trial
        return point

    def _pose(self, point: Point) -> tuple["_Hessian", Floats, Floats]:
        """The slopes' equations once the level is eliminated, their right side, and the level's own step."""
        found, columns = self._centres.survey, self._centres.columns
        if not self._is_linear:
            weigh = partial(_weigh_by_curvature, self._link, columns, point.level, point.slopes)
            found = survey(self._run, self._table, read=self._read, weigh=weigh)
        shift = ((found.origin - columns.origin) + (found.offset - columns.offset)) * self._intercept
        squares, level_gradient = found.find_squares(self._intercept), point.level_gradient * self._intercept
        diagonal = np.where(self._centres.survey.find_squares(self._intercept), squares + self._ridge, 0)
        at = None if self._is_linear else (point.level, point.slopes)
        hessian = _Hessian(
            self._operator, self._link, at, self._ridge, shift, diagonal, _invert(diagonal), found.rows
        )
        return hessian, point.gradient - np.outer(shift, level_gradient), level_gradient / found.rows

    def _find_dependent(self, hessian: "_Hessian", max_iter: int) -> Any:
        """The columns that may depend on others: where a random vector can't be found from its product."""
        is_used = hessian.diagonal > 0
        if self._ridge >= _LEAST_RIDGE * hessian.diagonal.max(initial=0):
            return np.zeros_like(is_used)
        if self._centres.rows - self._intercept < is_used.sum():
            return is_used
        lengths = np.sqrt(hessian.diagonal)[:, None]
        random = stream(0, "probe").standard_normal(lengths.shape) * is_used[:, None] / nonzero(lengths)
        wanted, none = hessian.multiply(random), np.zeros_like(is_used)
        found, _ = hessian.solve(self._run, wanted, none, np.ones(1), _PROBE_TOL, max_iter)
        return ~(np.abs(found - random) * lengths <= _PROBE_ERROR)[:, 0]


class _Hessian(NamedTuple):
    """Of the slopes `at` a level and slopes, for the columns less their weighted means, which is the `shift`.

    The `diagonal` is 0 for a column that can explain nothing, and `weight` is that of all the rows.
    """

    operator: TableOperator
    link: Link
    at: tuple[Floats, Floats] | None
    ridge: float
    shift: Floats
    diagonal: Floats
    inverse: Floats
    weight: float

    def multiply(self, x: Floats) -> Floats:
        level, operand = (None, x) if self.at is None else (self.at[0], np.hstack([self.at[1], x]))
        respond = partial(_weigh_image, self.link, level, self.shift @ x)
        return self.operator.sum_products(operand, respond)[0] + self.ridge * x

    def measure(self, residuals: Floats) -> Floats:
        return np.sqrt(dot_columns(residuals, self.inverse * residuals))

    def solve(
        self, run: Run, wanted: Floats, tied: Any, norms: Floats, tol: float, limit: int
    ) -> tuple[Floats, int]:
        """With the iterations. Columns are scaled to length 1, but those that are `tied` all alike: their
        scales decide which of many solutions is the shortest."""
        common = self.diagonal[tied].mean() if tied.any() else 0.0
        precondition = partial(np.multiply, _invert(np.where(tied, common, self.diagonal)))
        system = LinearSystem(self.multiply, precondition, lambda each: self.measure(each) / norms, tol)
        end = system.solve(run, "solve", np.zeros_like(wanted), wanted, limit)
        return end.values, end.iterations


def _invert(diagonal: Floats) -> Floats:
    return np.asarray((diagonal > 0) / nonzero(diagonal))[:, None]


def _weigh_as_given(batch: Batch, rows: Responses) -> tuple[Floats, Floats]:
    weights = rows.weights[:, 0]
    return weights, np.r_[len(weights), np.sum(rows.weights * rows.offset), weights @ rows.values]


def _weigh_by_curvature(
    link: Link, columns: Standardized, level: Floats, slopes: Floats, batch: Batch, rows: Responses
) -> tuple[Floats, float]:
    curvature = link.evaluate(rows, level + columns.times(slopes, batch))[2]
    return np.maximum(rows.weights * curvature, 1e-300)[:, 0], 0.0


def _weigh_image(
    link: Link, level: Floats | None, mean: Floats, image: Floats, rows: Responses
) -> tuple[Floats, float]:
    """With a `level`, the image's first column is the rest of η."""
    if level is None:
        return rows.weights * (image - mean), 0.0
    return rows.weights * link.evaluate(rows, level + image[:, :1])[2] * (image[:, 1:] - mean), 0.0


def _score(link: Link, levels: Floats, image: Floats, rows: Responses) -> tuple[Floats, Floats]:
    """After those for the responses, the image may have a column for the point before."""
    eta, before = np.hsplit(image + levels, [len(link.base)])
    kernel, gradient, curvature = link.evaluate(rows, eta)
    weights, pearson = rows.weights[:, 0], gradient**2 / np.maximum(curvature, 1e-300)
    moved = np.abs(eta - (before if before.size else eta)) > _LEAST_MOVE
    return rows.weights * gradient, np.array(
        [weights @ gradient, weights @ kernel, weights @ pearson, moved.sum(axis=0)]
    )
