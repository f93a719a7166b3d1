"""A generalised linear model's maximum, by iteratively reweighted least squares, which is Newton's method."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.block import Block
from tallgrass.data.read import read
from tallgrass.data.table import Table
from tallgrass.engine.results import record, spread
from tallgrass.engine.run import Items, Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.conjugate_gradients import Tolerance
from tallgrass.linalg.core.shift import find_central_point
from tallgrass.linalg.core.small import Floats, dense
from tallgrass.linalg.core.summarize import require_rows
from tallgrass.stats.formula.design import INTERCEPT
from tallgrass.stats.regression.families import FAMILIES
from tallgrass.stats.regression.linear_fit import LinearFit, solve
from tallgrass.stats.regression.problem import Problem, Rows, Sums, sum_rows
from tallgrass.stats.regression.projection import Connections, Demeaned, project_out

# It has converged when a step would move no row's η by more than this. That step is still taken.
_CONVERGED = 1e-6
_MOST_ITERATIONS = 100
# A step seems to separate if no row goes against it by more than the first share of the most that one goes
# with it. So does one that only leaves an outlier behind, for a while. The second share leaves no doubt.
_SUSPECT, _CERTAIN, _SUSPECT_ITERATIONS = 1e-7, 1e-12, 25
# A step that moves no row by so much is not checked for separation.
_LEAST_MOVE = 1e-2
# A column is centred if its mean is so many times its spread.
_FAR = 100
_SAMPLE_NUMBERS, _SAMPLE_BLOCKS, _SCALE_ROWS = 1 << 21, 4, 1 << 13

# Takes a point, the step that led there, and the least value that will do. Unless the objective is lower
# there, it gives its value, the next step, and whatever else it has found.
Evaluation = Callable[[Floats, Floats, float], tuple[float, Floats, Any] | None]


@record("stats.NewtonState")
class NewtonState(NamedTuple):
    """Of a concave objective: the best `point` so far, what was `found` there, and the `step` to try."""

    point: Floats
    step: Floats
    value: float = float("-inf")
    found: Any = None
    iterations: int = 0
    is_halved: bool = False

    def advance(self, evaluate: Evaluation) -> "NewtonState":
        """By one evaluation. A step that loses is halved."""
        trial = self.point + self.step
        there = evaluate(trial, self.step, self.value - 1e-11 * abs(self.value) - 1e-300)
        if there is None:
            return self._replace(step=self.step / 2, iterations=self.iterations + 1, is_halved=True)
        return NewtonState(trial, there[1], there[0], there[2], self.iterations + 1)


class Totals(NamedTuple):
    """Weighted sums over the rows. The log-likelihood is `kernel` / dispersion + `constant`.

    `saturated` is the kernel of a perfect fit, and `moved` counts the rows that the last step took far.
    """

    weight: float
    response: float
    kernel: float
    saturated: float
    constant: float
    pearson: float
    moved: float

    def measure_fit(
        self, name: str, rows: int, df: float, has_offset: bool
    ) -> tuple[dict[str, float], float]:
        """The fields of the result, and the dispersion."""
        family, mean = FAMILIES[name], np.array([self.response / self.weight])
        dispersion = (self.pearson / df if df > 0 else np.nan) if family.has_dispersion else 1.0
        deviance = 2 * (self.saturated - self.kernel)
        null = 2 * (self.saturated - self.weight * family.evaluate(mean, family.link(mean))[0][0])
        share = np.nan if has_offset else deviance / null
        fields = {
            "r2": 1 - share,
            "adjusted_r2": 1 - share * (rows - 1) / df,
            "residual_sd": np.sqrt(self.pearson / df),
            "log_likelihood": self.kernel / dispersion + self.constant,
            "deviance": deviance,
            "dispersion": dispersion,
        }
        return fields, dispersion


class WorkingResponse(NamedTuple):
    """The response and weights whose least-squares fit is Newton's step from a point.

    Attributes:
        point: The intercept, the slopes and then the levels' effects. Without one, η lies between the
            response and its `typical` value.
        step: The one that led there, if it is to be checked for separation.
        expected: Whether the weights are the expected information.
        is_first: What no iteration changes is found only in the first, or with `expected`.
        is_damped: Whether to take the greater of the curvature and the information.
        origin: What the predictors are measured from.
    """

    family: str
    point: Floats | None
    step: Floats | None = None
    dispersion: float = 1.0
    expected: bool = False
    is_first: bool = False
    is_damped: bool = False
    typical: float = 0.5
    origin: Floats | None = None

    @np.errstate(all="ignore")
    def reweight(self, rows: Rows, offset: Any) -> Rows:
        family, x, y = FAMILIES[self.family], rows.values[:, :-1], rows.values[:, -1].copy()
        if self.is_first:
            family.check(y, self.family)
        if self.origin is not None:
            x -= self.origin
        given = np.ones(len(y)) if rows.weights is None else rows.weights
        eta = (
            family.link((y + self.typical) / 2) if self.point is None else _predict(self.point, rows) + offset
        )
        kernel, gradient, curvature = family.evaluate(y, eta)
        expected = curvature if family.is_canonical else family.information(eta)
        if self.expected or self.point is None:
            curvature = expected
        elif self.is_damped:
            curvature = np.maximum(curvature, expected)
        # A floor changes only the size of the steps, and keeps the response finite.
        curvature = np.maximum(curvature, 1e-7 * np.abs(gradient) + 1e-300)
        saturated, constant = 0, 0
        if self.is_first or self.expected:
            saturated, constant = family.constants(y, 1.0 if rows.weights is None else given, self.dispersion)
        moves: Floats = np.zeros(1)
        against = moves
        if self.step is not None and family.ends:
            moves = _predict(self.step, rows)
            against = np.where(y == 0, moves, np.where((y == 1) & (family.ends == 2), -moves, np.abs(moves)))
        totals = Totals(
            weight=given.sum(),
            response=float(given @ y),
            kernel=float(given @ kernel),
            saturated=float(np.sum(given * saturated)),
            constant=float(np.sum(constant)),
            pearson=float(given @ (gradient**2 / np.maximum(expected, 1e-300))),
            moved=float(np.sum(np.abs(moves) > _LEAST_MOVE)),
        )
        sizes = np.maximum(x.max(axis=0), -x.min(axis=0)) if self.is_first else []
        peaks = np.append([np.abs(moves).max(), against.max()], sizes)
        rows.values[:, -1] = gradient / curvature + (eta - offset if self.point is None else 0)
        return rows._replace(weights=given * curvature, totals=np.array(totals), peaks=peaks)


@record("stats.Linearization")
class Linearization(NamedTuple):
    """What is known at a point. `sizes` has each column's largest, and `separates` the last step, if it does.

    Steps have been `suspect` of that for so many iterations.
    """

    projection: Demeaned
    fit: LinearFit
    ignored: list[int]
    sizes: Floats
    connections: Connections | None
    separates: Floats | None = None
    suspect: int = 0

    @property
    def totals(self) -> Totals:
        return Totals(*self.projection.sums.totals)

    def find_separation(self) -> Floats | None:
        """If the effects alone separate some rows: their change that moves just those by more than 1."""
        if self.separates is None or not self.suspect:
            return None
        moves = self.bound_moves(self.separates)
        if moves[:-1].sum() > 1e-3 * moves[-1]:
            return None
        return np.asarray(self.separates[1 + len(self.sizes) :] / (_LEAST_MOVE * max(1, moves[-1])))

    def bound_moves(self, step: Floats) -> Floats:
        """The most by which the intercept, each slope, and the effects change a row's η."""
        size = 1 + len(self.sizes)
        return np.append(np.abs(step[:size]) * np.append(1, self.sizes), np.abs(step[size:]).max(initial=0))


class IRLS(NamedTuple):
    run: Run
    table: Table
    problem: Problem
    family: str
    intercept: bool
    ridge: float
    tolerance: Tolerance
    typical: float = 0.5
    origin: Floats | None = None
    start: Floats | None = None

    def initialize(self) -> "IRLS":
        """From some rows: the columns' sizes and, where that saves passes, the coefficients."""
        table, most = self.table, _SAMPLE_NUMBERS // max(self.table.width, self.problem.width)
        is_tall = self.problem.coding is None and table.rows >= 4 * most
        chosen = spread(table.blocks, _SAMPLE_BLOCKS if is_tall else 1).tolist()
        blocks = Items(len(chosen), lambda at: table.block(chosen[at]), chosen, table.graph)
        leaf = partial(_read_first_rows, most // len(chosen) if is_tall else _SCALE_ROWS)
        rows = self.run.fold("sample", blocks, leaf, lambda a, b: np.vstack([a, b]))
        if (found := self.problem.read(rows.copy()) if len(rows) else None) is None:
            return self
        centre = find_central_point(x := found.values[:, :-1])
        mean = self.problem.observations.read(found.batch)[0][:, -1].mean()
        has_level = self.intercept or self.problem.coding is not None
        is_far = (np.abs(centre) > _FAR * np.abs(x - centre).max(axis=0)) & has_level
        irls = self._replace(
            typical=float(mean) if FAMILIES[self.family].ends < 2 and mean > 0 else 0.5,
            origin=centre * is_far if is_far.any() else None,
        )
        if is_tall and len(rows) > 20 * self.problem.width:
            on_sample = irls._replace(
                run=Run.inline(), table=read(rows), ridge=self.ridge * len(rows) / table.rows
            )
            with suppress(InputError):  # The whole table will say what is wrong.
                if _has_converged(state := on_sample.iterate()) and not state.found.ignored:
                    return irls._replace(start=state.point + state.step)
        return irls

    def iterate(self) -> NewtonState:
        """Until it has converged, or is seen never to."""
        size = self.problem.width + (self.problem.coding.ends[-1] if self.problem.coding else 0)
        start = self.start
        first = NewtonState(np.zeros(size), np.zeros(size) if start is None else start)

        def advance(state: NewtonState) -> NewtonState:
            state = state.advance(
                partial(self._evaluate, state.found, start is None and not state.iterations)
            )
            size = state.found.bound_moves(state.step).sum()
            self.run.report(step=size, log_likelihood=state.found.totals.kernel)
            if state.is_halved and state.value > -np.inf:  # A wild step would take a pass for each halving.
                return state._replace(step=state.step * min(1, 4 / size))
            return state

        return self.run.loop("newton", first, advance, until=_is_over, limit=_MOST_ITERATIONS)

    def find_problems(self, state: NewtonState, names: list[str]) -> list[str]:
        """Raises if a coefficient has no finite maximum."""
        last: Linearization = state.found
        if last.separates is None:
            missed = f"The likelihood still rose after {_MOST_ITERATIONS} iterations."
            return [] if _has_converged(state) else [f"{missed} Check the model, or pass ridge."]
        moves, rows = last.bound_moves(last.separates), f"{int(last.totals.moved):,} rows"
        if moves[:-1].sum() <= 1e-3 * moves[-1]:
            return [f"The effects seem to predict {rows} perfectly, and have no finite value. Absorb fewer."]
        culprits = [name for name, move in zip(names, moves[1:-1], strict=True) if move > 1e-3 * moves.max()]
        if not culprits:
            raise InputError(
                f"There is separation: the response never varies, so {INTERCEPT} has no finite value."
            )
        raise InputError(
            f"There is separation: {', '.join(culprits[:20])} can predict {rows} perfectly, so the "
            "likelihood has no maximum. Leave out those terms or rows, or pass ridge."
        )

    def find_coefficients(self, state: NewtonState, last: LinearFit) -> tuple[LinearFit, Floats]:
        """For the columns as they came: the fit with the `last` one's whitening, and the levels' effects."""
        (level,), slopes, values = np.split(state.point + state.step, [1, self.problem.width])
        moved, fit = 0 * slopes if self.origin is None else self.origin, last._replace(slopes=slopes[:, None])
        if not self.intercept:
            values[: self.problem.coding.ends[1] if self.problem.coding else 0] -= moved @ slopes
            return fit, values[:, None]
        means = last.origin[:-1] + last.offset[:-1]
        return fit._replace(origin=np.append(moved, level), offset=np.append(means, means @ slopes)), values[
            :, None
        ]

    def find_information(self, state: NewtonState, df: float) -> tuple[Problem, Linearization]:
        """The problem from which the errors follow, and its solution: with a canonical link, the last one."""
        last: Linearization = state.found
        if FAMILIES[self.family].is_canonical:
            problem = self._pose(last, WorkingResponse(self.family, state.point))
        else:
            dispersion = last.totals.pearson / max(df, 1)
            working = WorkingResponse(self.family, state.point + state.step, None, dispersion, expected=True)
            problem = self._pose(last, working)
            last = self.run.once(
                "information",
                lambda: self._solve(problem, state.found, sum_rows(self.run, self.table, problem))[1],
            )
        return problem._replace(means=last.projection.means), last

    def _pose(self, last: Linearization | None, working: WorkingResponse) -> Problem:
        working = working._replace(typical=self.typical, origin=self.origin)
        if last is None:
            return self.problem._replace(reweighting=working._replace(is_first=True))
        means = last.projection.means
        if means is not None:
            means = np.hstack([means[:, :-1], np.zeros((len(means), 1))])
        return self.problem._replace(reweighting=working, means=means, ignored=last.ignored)

    def _evaluate(
        self, last: Linearization | None, is_guess: bool, point: Floats, step: Floats, least: float
    ) -> tuple[float, Floats, Linearization] | None:
        size = 0 if last is None else last.bound_moves(step).sum()
        working = WorkingResponse(
            self.family, None if is_guess else point, step if size > _LEAST_MOVE else None, is_damped=size > 1
        )
        problem = self._pose(last, working)
        sums = sum_rows(self.run, self.table, problem)
        require_rows(self.table, sums.rows)
        slopes = point[1 : problem.width]
        value = -np.inf if is_guess else Totals(*sums.totals).kernel - self.ridge * (slopes @ slopes) / 2
        if not value >= least:
            return None
        most, against = sums.peaks[:2]
        further, found = self._solve(problem, last, sums)
        if last is not None:
            by_slopes = last.bound_moves(step)[1:-1].sum() > 1e-3 * most
            is_suspect = most > _LEAST_MOVE and against <= _SUSPECT * most and not (self.ridge and by_slopes)
            found = found._replace(suspect=last.suspect + 1 if is_suspect else 0)
            is_sure = not by_slopes or against <= _CERTAIN * most or found.suspect >= _SUSPECT_ITERATIONS
            # So does a column that vanishes with the weights of the only rows that tell it from the others.
            if (is_suspect and is_sure) or len(found.fit.kept) < len(last.fit.kept):
                found = found._replace(separates=step)
        return float(value), further, found

    def _solve(
        self, problem: Problem, last: Linearization | None, sums: Sums
    ) -> tuple[Floats, Linearization]:
        """With the step."""
        assert isinstance(problem.reweighting, WorkingResponse)
        point, sizes = problem.reweighting.point, sums.peaks[2:] if last is None else last.sizes
        if last is not None and not problem.reweighting.expected:
            unchanged = {"saturated": last.totals.saturated, "constant": last.totals.constant}
            sums.totals = np.array(Totals(*sums.totals)._replace(**unchanged))
        found = project_out(self.run, self.table, problem, sums, self.tolerance, last is None)
        norms = found.norms
        # Later weights may shrink a column to its rounding, though it was told from the others.
        if last is None:
            moved = (
                0 if self.origin is None else np.append(np.abs(self.origin), 0) * np.sqrt(found.within.rows)
            )
            norms = np.maximum(norms + moved, problem.cutoff_factors * (sums.summary.norms() + moved))
        fit = solve(found.within, self.intercept, self.ridge, norms, problem.sort_keys)
        if point is not None:  # The penalty pulls on the slopes so far, too.
            slopes = point[1 : problem.width, None]
            fit = fit._replace(slopes=fit.slopes - self.ridge * fit.whitening @ (fit.whitening.T @ slopes))
        ignored = [at for at in range(len(fit.slopes)) if at not in fit.kept]
        effects = np.zeros((0, 1)) if found.means is None else found.means @ fit.to_residuals
        step = np.vstack([fit.predict(np.zeros((1, len(fit.slopes)))), fit.slopes, effects])[:, 0]
        connections = found.connections if last is None else last.connections
        return step, Linearization(found._replace(connections=None), fit, ignored, sizes, connections)


def _predict(point: Floats, rows: Rows) -> Floats:
    width = rows.values.shape[1]
    eta: Floats = rows.values @ np.append(point[1:width], 0) + point[0]
    return eta if rows.codes is None else eta + point[width:][rows.codes].sum(axis=0)


def _has_converged(state: NewtonState) -> bool:
    is_trusted = state.value > -np.inf and not state.is_halved
    return is_trusted and bool(state.found.bound_moves(state.step).sum() <= _CONVERGED)


def _is_over(state: NewtonState) -> bool:
    return (state.found is not None and state.found.separates is not None) or _has_converged(state)


def _read_first_rows(count: int, block: Block) -> Floats:
    batches = (np.array(dense(batch), float) for batch in block.batches(count))
    return next(batches, np.zeros((0, block.width)))
