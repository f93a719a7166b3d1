"""A generalised linear model's maximum, by Newton's method: each round is a weighted least-squares
problem."""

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
from tallgrass.linalg.core.shift import central_point
from tallgrass.linalg.core.small import Floats, dense
from tallgrass.linalg.core.summarize import require_rows
from tallgrass.stats.formula.design import INTERCEPT
from tallgrass.stats.regression.families import FAMILIES
from tallgrass.stats.regression.linear_fit import LinearFit, solve
from tallgrass.stats.regression.newton import Climb
from tallgrass.stats.regression.projection import Problem, Projected, Rows, added_up, projected

# It has arrived when a step would move no row's η by more than this. That step is still taken.
_ARRIVED = 1e-6
_MOST_ROUNDS = 100
# A step seems to separate if no row goes against it by more than the first share of the most that one goes
# with it. So does one that only leaves an outlier behind, for some rounds. The second share leaves no doubt.
_SEEMING, _CERTAIN, _SEEMING_ROUNDS = 1e-7, 1e-12, 25
# A step that moves no row by so much is not looked into.
_FELT = 1e-2
# A column is centred if its mean is so many times its spread.
_FAR = 100
_SAMPLE_NUMBERS, _SAMPLE_BLOCKS, _SCALE_ROWS = 1 << 21, 4, 1 << 13


class Totals(NamedTuple):
    """Weighted sums over the rows. `moved` counts those that the last step took far."""

    weight: float
    response: float
    height: float
    greatest: float
    rest: float
    pearson: float
    moved: float


class Working(NamedTuple):
    """A `point` is the intercept, the slopes and then the levels' effects. Without one, η lies between the
    response and its `typical` value.

    The predictors are measured from the `origin`. A round that `is_careful` takes the greater of
    the curvature and the information. With `expected`, the weights are the information. What
    no round changes is found only then, or if it `is_first`.
    """

    family: str
    point: Floats | None
    step: Floats | None
    dispersion: float = 1.0
    expected: bool = False
    is_first: bool = False
    is_careful: bool = False
    typical: float = 0.5
    origin: Floats | None = None

    @np.errstate(all="ignore")
    def worked(self, rows: Rows, offset: Any) -> tuple[Floats, Floats, Floats, Floats]:
        family, x, y = FAMILIES[self.family], rows.values[:, :-1], rows.values[:, -1].copy()
        if self.is_first:
            family.check(y, self.family)
        if self.origin is not None:
            x -= self.origin
        given = np.ones(len(y)) if rows.weights is None else rows.weights
        eta = family.link((y + self.typical) / 2) if self.point is None else linear(self.point, rows) + offset
        height, slope, bend = family.at(y, eta)
        expected = bend if family.is_canonical else family.information(eta)
        if self.expected or self.point is None:
            bend = expected
        elif self.is_careful:
            bend = np.maximum(bend, expected)
        # A floor changes only the size of the steps, and keeps the response finite.
        bend = np.maximum(bend, 1e-7 * np.abs(slope) + 1e-300)
        counts = 1.0 if rows.weights is None else given
        greatest, rest = (
            family.constants(y, counts, self.dispersion) if self.is_first or self.expected else (0, 0)
        )
        moves: Floats = np.zeros(1)
        against = moves
        if self.step is not None and family.ends:
            moves = linear(self.step, rows)
            against = np.where(y == 0, moves, np.where((y == 1) & (family.ends == 2), -moves, np.abs(moves)))
        pearson = given @ (slope**2 / np.maximum(expected, 1e-300))
        totals = [
            given.sum(),
            given @ y,
            given @ height,
            np.sum(given * greatest),
            np.sum(rest),
            pearson,
            np.sum(np.abs(moves) > _FELT),
        ]
        peaks = np.append(
            [np.abs(moves).max(), against.max()],
            np.maximum(x.max(axis=0), -x.min(axis=0)) if self.is_first else [],
        )
        return (
            slope / bend + (eta - offset if self.point is None else 0),
            given * bend,
            np.array(totals),
            peaks,
        )


@record("stats.Round")
class Round(NamedTuple):
    """What is known at a point. `reach` is each column's largest size, and `separates` the last step, if it
    does. Steps have seemed to for the last `seeming` rounds."""

    projection: Projected
    fit: LinearFit
    ignored: list[int]
    reach: Floats
    slack: Floats | None
    separates: Floats | None = None
    seeming: int = 0

    @property
    def totals(self) -> Totals:
        return Totals(*self.projection.sums.totals)

    def find_separation(self) -> Floats | None:
        """If the effects alone separate some rows: their change that moves just those by more than 1."""
        if self.separates is None or not self.seeming:
            return None
        moves = self.moves(self.separates)
        if moves[:-1].sum() > 1e-3 * moves[-1]:
            return None
        return np.asarray(self.separates[1 + len(self.reach) :] / (_FELT * max(1, moves[-1])))

    def moves(self, step: Floats) -> Floats:
        """The most by which the intercept, each slope, and the effects change a row's η."""
        size = 1 + len(self.reach)
        return np.append(np.abs(step[:size]) * np.append(1, self.reach), np.abs(step[size:]).max(initial=0))


class Scoring(NamedTuple):
    run: Run
    table: Table
    problem: Problem
    family: str
    intercept: bool
    ridge: float
    typical: float = 0.5
    origin: Floats | None = None
    start: Floats | None = None

    def begun(self) -> "Scoring":
        """With what some rows say: of the columns' sizes and, where that saves passes, of the
        coefficients."""
        table, most = self.table, _SAMPLE_NUMBERS // max(self.table.width, self.problem.width)
        is_tall = self.problem.coding is None and table.rows >= 4 * most
        chosen = spread(table.blocks, _SAMPLE_BLOCKS if is_tall else 1).tolist()
        blocks = Items(len(chosen), lambda at: table.block(chosen[at]), chosen, table.graph)
        leaf = partial(_first_rows, most // len(chosen) if is_tall else _SCALE_ROWS)
        rows = self.run.fold("sample", blocks, leaf, lambda a, b: np.vstack([a, b]))
        if (found := self.problem.rows(rows.copy()) if len(rows) else None) is None:
            return self
        centre, mean = (
            central_point(x := found.values[:, :-1]),
            self.problem.observations.read(found.batch)[0][:, -1].mean(),
        )
        is_far = (np.abs(centre) > _FAR * np.abs(x - centre).max(axis=0)) & (
            self.intercept or self.problem.coding is not None
        )
        scoring = self._replace(
            typical=float(mean) if FAMILIES[self.family].ends < 2 and mean > 0 else 0.5,
            origin=centre * is_far if is_far.any() else None,
        )
        if is_tall and len(rows) > 20 * self.problem.width:
            with suppress(InputError):  # The whole table will say what is wrong.
                climb = scoring._replace(
                    run=Run.inline(), table=read(rows), ridge=self.ridge * len(rows) / table.rows
                ).climbed()
                if _has_arrived(climb) and not climb.found.ignored:
                    return scoring._replace(start=climb.point + climb.step)
        return scoring

    def climbed(self) -> Climb:
        """Until it has arrived, or is seen never to."""
        size = self.problem.width + (self.problem.coding.ends[-1] if self.problem.coding else 0)
        start = self.start
        first = Climb(np.zeros(size), np.zeros(size) if start is None else start)

        def advance(climb: Climb) -> Climb:
            climb = climb.further(partial(self._evaluated, climb.found, start is None and not climb.rounds))
            size = climb.found.moves(climb.step).sum()
            self.run.report(step=size, log_likelihood=climb.found.totals.height)
            # Halving a wild step would take a pass for each halving.
            return (
                climb._replace(step=climb.step * min(1, 4 / size))
                if climb.is_halved and climb.height > -np.inf
                else climb
            )

        return self.run.loop("newton", first, advance, until=_is_over, limit=_MOST_ROUNDS)

    def problems(self, climb: Climb, names: list[str]) -> list[str]:
        """Raises if a coefficient has no finite maximum."""
        last: Round = climb.found
        if last.separates is None:
            missed = f"The likelihood still rose after {_MOST_ROUNDS} rounds. Check the model, or pass ridge."
            return [] if _has_arrived(climb) else [missed]
        moves, rows = last.moves(last.separates), f"{int(last.totals.moved):,} rows"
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

    def coefficients(self, climb: Climb, last: LinearFit) -> tuple[LinearFit, Floats]:
        """The fit with the whitening of the last round, and the levels' effects, for the columns as they
        came."""
        (level,), slopes, values = np.split(climb.point + climb.step, [1, self.problem.width])
        moved, origin, offset = (
            0 * slopes if self.origin is None else self.origin,
            last.origin[:-1],
            last.offset[:-1],
        )
        if not self.intercept:
            values[: self.problem.coding.ends[1] if self.problem.coding else 0] -= moved @ slopes
            return last._replace(slopes=slopes), values
        at_means = np.append(moved, level), np.append(origin + offset, (origin + offset) @ slopes)
        return last._replace(origin=at_means[0], offset=at_means[1], slopes=slopes), values

    def with_information(self, climb: Climb, freedom: float) -> tuple[Problem, Round]:
        """The problem from which the errors follow, and its solution. With a canonical link it is the last
        round's."""
        last: Round = climb.found
        if FAMILIES[self.family].is_canonical:
            problem = self._after(last, Working(self.family, climb.point, None))
        else:
            working = Working(
                self.family, climb.point + climb.step, None, last.totals.pearson / max(freedom, 1), True
            )
            problem = self._after(last, working)
            last = self.run.once(
                "information",
                lambda: self._solved(problem, climb.found, added_up(self.run, self.table, problem))[1],
            )
        return problem._replace(means=last.projection.means), last

    def _after(self, last: Round | None, working: Working) -> Problem:
        working = working._replace(typical=self.typical, origin=self.origin)
        if last is None:
            return self.problem._replace(response=working._replace(is_first=True))
        means = last.projection.means
        if means is not None:
            means = np.hstack([means[:, :-1], np.zeros((len(means), 1))])
        return self.problem._replace(response=working, means=means, ignored=last.ignored)

    def _evaluated(
        self, last: Round | None, is_guess: bool, point: Floats, step: Floats, least: float
    ) -> tuple[float, Floats, Round] | None:
        size = 0 if last is None else last.moves(step).sum()
        problem = self._after(
            last,
            Working(
                self.family, None if is_guess else point, step if size > _FELT else None, is_careful=size > 1
            ),
        )
        sums = added_up(self.run, self.table, problem)
        require_rows(self.table, sums.rows)
        slopes = point[1 : problem.width]
        height = -np.inf if is_guess else Totals(*sums.totals).height - self.ridge * (slopes @ slopes) / 2
        if not height >= least:
            return None
        most, against = sums.peaks[:2]
        further, found = self._solved(problem, last, sums)
        if last is not None:
            by_slopes = last.moves(step)[1:-1].sum() > 1e-3 * most
            seems = most > _FELT and against <= _SEEMING * most and not (self.ridge and by_slopes)
            found = found._replace(seeming=seems * (last.seeming + 1))
            is_sure = not by_slopes or against <= _CERTAIN * most or found.seeming >= _SEEMING_ROUNDS
            # So does a column that vanishes with the weights of the only rows that tell it from the others.
            if (seems and is_sure) or len(found.fit.kept) < len(last.fit.kept):
                found = found._replace(separates=step)
        return float(height), further, found

    def _solved(self, problem: Problem, last: Round | None, sums: Any) -> tuple[Floats, Round]:
        """The step, and the round."""
        assert isinstance(problem.response, Working)
        point, reach = problem.response.point, sums.peaks[2:] if last is None else last.reach
        if last is not None and not problem.response.expected:
            sums.totals = np.array(
                Totals(*sums.totals)._replace(greatest=last.totals.greatest, rest=last.totals.rest)
            )
        found = projected(self.run, self.table, problem, sums, last is None)
        within, slopes = (
            found.within,
            np.zeros(problem.width - 1) if point is None else point[1 : problem.width],
        )
        rounded = (
            0 if self.origin is None or last else np.append(np.abs(self.origin), 0) * np.sqrt(within.rows)
        )
        # Later weights may shrink a column to its rounding, though it was told from the others.
        stored = 0 if last else problem.cutoff_factors * (sums.summary.norms() + rounded)
        fit = solve(
            within, self.intercept, self.ridge, np.maximum(found.norms + rounded, stored), problem.sort_keys
        )[0]
        # The penalty pulls on the slopes so far, too.
        pull = self.ridge * fit.whitening @ (fit.whitening.T @ slopes)
        fit = fit._replace(slopes=fit.slopes - pull)
        ignored = [at for at in range(len(slopes)) if at not in fit.kept]
        level = fit.predicted(np.zeros((1, len(slopes))))
        effects = [] if found.means is None else found.means @ np.append(-fit.slopes, 1)
        slack = found.slack if last is None else last.slack
        return np.concatenate([level, fit.slopes, effects]), Round(
            found._replace(slack=None), fit, ignored, reach, slack
        )


def linear(point: Floats, rows: Rows) -> Floats:
    width = rows.values.shape[1]
    eta: Floats = rows.values @ np.append(point[1:width], 0) + point[0]
    return eta if rows.codes is None else eta + point[width:][rows.codes].sum(axis=0)


def _has_arrived(climb: Climb) -> bool:
    return (
        climb.height > -np.inf
        and not climb.is_halved
        and bool(climb.found.moves(climb.step).sum() <= _ARRIVED)
    )


def _is_over(climb: Climb) -> bool:
    return (climb.found is not None and climb.found.separates is not None) or _has_arrived(climb)


def _first_rows(count: int, block: Block) -> Floats:
    batches = (np.array(dense(batch), float) for batch in block.batches(count))
    return next(batches, np.zeros((0, block.width)))
