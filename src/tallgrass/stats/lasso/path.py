"""The path of the elastic net, for all the rows and without each fold, by a proximal Newton method.

A window of penalties is solved on a working set of columns. Then the optimality conditions of all columns
are checked, which gives the duality gaps and the next set (Qian and others, 2020).
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats
from tallgrass.stats.lasso.losses import Evaluation, Loss

# A set takes in columns whose score is over this share of the penalty: so many, and more for each in use.
_NEAR, _LEAST_ADDED, _ADDED_FOR_EACH = 0.8, 1000, 1.5
# Rounds on one set that end no penalty, after which the window is taken as it is.
_MOST_QUADRATIC_STALLS, _MOST_STALLS = 3, 50
# With so many columns in use, a path of our own choosing ends so many penalties after the least error.
_MANY_COLUMNS, _PATIENCE = 2000, 5


@record("stats.PathPoint")
class PathPoint(NamedTuple):
    """The fit to all the rows at one penalty. `gap` is the worst fit's, and `held_out` each fold's loss."""

    columns: Any
    slopes: Floats
    level: float
    loss: float
    gap: float
    held_out: Floats


@record("stats.PathState")
class _State(NamedTuple):
    """After the penalties that are `done`, a window of others, each with a point for every fit.

    Attributes:
        scores: Minus the gradient of the mean loss at the `points`.
        best: The least objective so far, which was reached at the `safe` points.
        has_lost: Whether a point is worse than that, so that its step is to be halved.
        size: The most penalties that the window may have, or 0 once not even one fits.
    """

    done: list[PathPoint]
    among: Any
    points: Floats
    scores: Floats
    safe: Floats
    best: Floats
    has_lost: Any
    size: int
    stalls: int = 0


class Path(NamedTuple):
    """Gaps are shares of the `null` loss. It `is_cut` where the next penalty needs too many columns."""

    penalties: Floats
    points: list[PathPoint]
    null: float
    fold_weights: Floats
    is_cut: bool


class PathSolver:
    """`penalties` fall. A count stands for so many, down to the `ratio` of the least that leaves no slope."""

    def __init__(
        self, run: Run, loss: Loss, penalties: Floats | int, ratio: float, l1_ratio: float, tol: float
    ) -> None:
        self._run, self._loss, self._l1_ratio, self._tol = run, loss, l1_ratio, tol
        self._level, self._start = self._fit_level()
        self._weights = self._start.weight[:, :1]
        self._null = float(self._start.loss[0, 0] / self._weights[0, 0])
        largest = np.abs(self._start.score[:, 0, 0]).max() / self._weights[0, 0] / max(l1_ratio, 1e-3)
        if not (self._null > 0 and largest > 0):
            raise InputError("No predictor varies with the response, so there is no path. Check the columns.")
        if not self._weights.all():
            raise InputError("One fold has all the rows that count. Pass folds=None.")
        self._may_end_early = isinstance(penalties, int) and loss.fits > 1
        if isinstance(penalties, int):
            penalties = (1 + 1e-9) * largest * ratio ** np.linspace(0, 1, penalties)
        self._penalties = penalties
        # With the columns that they are of. It is no state: a resumed run finds the same again.
        self._hessians: tuple[Any, list[Any] | None] = None, None

    @np.errstate(all="ignore")
    def solve(self) -> Path:
        size, start = min(self._loss.window, len(self._penalties)), self._start
        points, none = np.full((self._loss.fits, 1, 1), self._level), np.zeros((self._loss.fits, 1), bool)
        first = _State([], np.zeros(0, int), points, points, points, start.loss, none, size)
        first = self._move_window(first, start, np.zeros(size, int), 0)
        self._run.set_goal("penalties", len(self._penalties), rises=True)
        last = self._run.loop("path", first, self._advance, until=self._is_over, limit=1 << 30)
        fold_weights = self._weights[0, 0] - self._weights[1:, 0]
        return Path(self._penalties[: len(last.done)], last.done, self._null, fold_weights, not last.size)

    def _fit_level(self) -> tuple[float, Evaluation]:
        """Without slopes. Only an offset keeps it from 0."""
        level = 0.0
        for _ in range(100):
            found = self._loss.evaluate(np.zeros(0, int), np.full((self._loss.fits, 1, 1), level))
            step = found.level_score[0, 0] / found.curvature[0, 0]
            if self._loss.is_quadratic or not abs(step) > 1e-10:
                break
            level += np.clip(step, -2, 2)
        return level, found

    def _is_over(self, state: _State) -> bool:
        if len(state.done) == len(self._penalties) or not state.size:
            return True
        if not (self._may_end_early and state.done and len(state.done[-1].columns) > _MANY_COLUMNS):
            return False
        return bool(np.argmin([each.held_out.sum() for each in state.done]) < len(state.done) - _PATIENCE)

    def _find_penalties(self, first: int, count: int) -> tuple[Floats, Floats]:
        """Those on the absolute values and on the squares."""
        window = self._penalties[first : first + count]
        return self._l1_ratio * window, (1 - self._l1_ratio) * window

    def _advance(self, state: _State) -> _State:
        count, first = state.points.shape[1], len(state.done)
        if (hessians := self._find_hessians(state)) is None:
            return self._narrow(state)
        l1, l2 = self._find_penalties(first, count)
        solver = _StepSolver(hessians, self._loss.is_quadratic, self._weights, l1, l2, self._null, self._tol)
        points = np.array(self._run.map("descend", partial(solver.solve, state), range(self._loss.fits)))
        found = self._loss.evaluate(state.among, points)
        values = found.loss / self._weights + _penalize(points, l1, l2)
        has_lost = ~(values <= state.best + 1e-12 * self._null) & (not self._loss.is_quadratic)
        gaps = np.where(has_lost, np.inf, self._find_gaps(state.among, points, found, l1, l2)).max(axis=0)

        is_stuck = state.stalls >= (_MOST_QUADRATIC_STALLS if self._loss.is_quadratic else _MOST_STALLS)
        ended = count if is_stuck else int(np.append(gaps <= self._tol, False).argmin())
        self._run.report(penalties=first + ended, gap=gaps[0])
        done = [self._keep(state.among, points, found, at, gaps[at]) for at in range(ended)]
        state = state._replace(
            done=state.done + done,
            points=points,
            safe=np.where(has_lost[..., None], state.safe, points),
            best=np.where(has_lost, state.best, values),
            has_lost=has_lost,
            stalls=0 if ended else state.stalls + 1,
        )
        # A new penalty starts from the last one that is sound.
        added = min(state.size, len(self._penalties) - len(state.done)) - (count - ended)
        source = np.flatnonzero(~has_lost.any(axis=0)).max(initial=0)
        sources = np.append(np.arange(ended, count), np.full(added, source))
        return self._move_window(state, found, sources, count - ended) if len(sources) else state

    def _find_hessians(self, state: _State) -> list[Any] | None:
        if len(state.among) > self._loss.most_columns:
            return None
        if not (self._loss.is_quadratic and np.array_equal(self._hessians[0], state.among)):
            self._hessians = None, None
            with self._run.independent():
                self._hessians = state.among, self._loss.find_hessians(state.among, state.safe[:, 0])
        return self._hessians[1]

    def _find_gaps(self, among: Any, points: Floats, found: Evaluation, l1: Floats, l2: Floats) -> Floats:
        """The dual point is the residuals, which without l2 are scaled until no score exceeds l1. That costs
        a Kullback-Leibler divergence, which is at most Pearson's χ²."""
        along = np.einsum("jfk,fkj->fk", found.score[among], points[..., :-1]) / self._weights
        gaps = _penalize(points, l1, l2) + np.abs(found.level_score) / self._weights * np.sqrt(2 * self._null)
        for fit, weight in enumerate(self._weights):
            scores = np.abs(found.score[:, fit]) / weight
            if self._l1_ratio < 1:
                gaps[fit] += (np.maximum(scores - l1, 0) ** 2).sum(axis=0) / (2 * l2) - along[fit]
            else:
                share = l1 / np.maximum(scores.max(axis=0), l1)
                gaps[fit] += (1 - share) ** 2 * found.pearson[fit] / weight - share * along[fit]
        return np.where(np.isnan(gaps), np.inf, np.maximum(gaps, 0) / self._null)

    def _keep(self, among: Any, points: Floats, found: Evaluation, at: int, gap: float) -> PathPoint:
        slopes, level, loss = points[0, at, :-1], points[0, at, -1], found.loss[0, at] / self._weights[0, 0]
        used = np.flatnonzero(slopes)
        return PathPoint(among[used], slopes[used], level, loss, gap, found.held_out[1:, at].copy())

    def _move_window(self, state: _State, found: Evaluation, sources: Any, kept: int) -> _State:
        """Each penalty of the next window takes the points of its source. The first so many are their own."""
        l1, l2 = self._find_penalties(len(state.done), len(sources))
        points, is_new = state.points[:, sources], np.arange(len(sources)) >= kept
        safe = np.where(is_new[:, None], points, state.safe[:, sources])
        values = found.loss[:, sources] / self._weights + _penalize(points, l1, l2)
        has_lost = state.has_lost[:, sources] & ~is_new
        # Each column's score beside the least penalty that it has to meet.
        least = np.full(found.loss.shape[1], np.inf)
        np.minimum.at(least, sources, np.maximum(l1, 1e-300))
        ratios = np.zeros(len(found.score))
        for fit, weight in enumerate(self._weights):
            limits = np.where(state.has_lost[fit], np.inf, weight * least)
            ratios = np.fmax(ratios, np.fmax.reduce(np.abs(found.score[:, fit]) / limits, axis=1))
        among = self._choose_set(state.among, state.among[_find_support(points, safe)], ratios)
        scores = np.concatenate([found.score[among], found.level_score[None]])[..., sources].transpose(
            1, 2, 0
        )
        return state._replace(
            among=among,
            points=_move_points(points, state.among, among),
            scores=np.ascontiguousarray(scores / self._weights[..., None]),
            safe=_move_points(safe, state.among, among),
            best=np.ascontiguousarray(np.where(is_new, values, state.best[:, sources])),
            has_lost=np.ascontiguousarray(has_lost),
            stalls=state.stalls * bool(np.isin(among, state.among).all() or not self._loss.is_quadratic),
        )

    def _choose_set(self, among: Any, support: Any, ratios: Floats) -> Any:
        """One column more than the most means that they don't suffice."""
        ratios[support] = 0
        count = min(
            _LEAST_ADDED + int(_ADDED_FOR_EACH * len(support)), self._loss.most_columns - len(support)
        )
        best = np.argsort(-ratios, kind="stable")[: max(count, int(ratios.max() > 1))]
        if self._loss.is_quadratic and np.isin(best[ratios[best] > 1], among).all():
            return among
        return np.union1d(support, best[ratios[best] > _NEAR])

    def _narrow(self, state: _State) -> _State:
        """The later penalties of a window need more columns than the first, so it is halved."""
        size = state.points.shape[1] // 2
        if not size:
            return state._replace(size=0)
        points, safe = state.points[:, :size], state.safe[:, :size]
        l1, _ = self._find_penalties(len(state.done), size)
        is_used = _find_support(points, safe) | (np.abs(state.scores[:, :size, :-1]) > l1[:, None]).any(
            axis=(0, 1)
        )
        among = state.among[is_used]
        return state._replace(
            among=among,
            points=_move_points(points, state.among, among),
            scores=_move_points(state.scores[:, :size], state.among, among),
            safe=_move_points(safe, state.among, among),
            best=state.best[:, :size].copy(),
            has_lost=state.has_lost[:, :size].copy(),
            size=size,
        )


class _StepSolver(NamedTuple):
    hessians: list[Any]
    is_quadratic: bool
    weights: Floats
    l1: Floats
    l2: Floats
    null: float
    tol: float

    def solve(self, state: _State, fit: int) -> Floats:
        """One fit's next point for each penalty."""
        from tallgrass.stats.lasso.descent import minimize

        hessian, points = self._find_hessian(fit), state.points[fit]
        found, is_slope = np.array(points, float), np.append(np.ones(len(state.among)), 0)
        for at, point in enumerate(points):
            if state.has_lost[fit, at]:
                found[at] = (point + state.safe[fit, at]) / 2
                continue
            start = found[at - 1] if at and np.array_equal(point, points[at - 1]) else point
            # What the optimality conditions may be off by, for a gap well within the tolerance.
            allowed = self.tol * self.null / (np.abs(start).sum() + np.sqrt(self.null))
            allowed = min(allowed, np.sqrt(self.tol) * (self.l1[at] + self.l2[at])) / 100
            linear, l1, l2 = state.scores[fit, at] + hessian @ point, self.l1[at], self.l2[at]
            found[at] = minimize(
                hessian, linear, start, l1 * is_slope, l2 * is_slope, max(allowed, 1e-15 * np.sqrt(self.null))
            )
        return found

    def _find_hessian(self, fit: int) -> Any:
        hessian = self.hessians[fit]
        if self.is_quadratic and fit:
            hessian = self.hessians[0] - hessian
            # Of a column that only the fold has, rounding is all that is left.
            kept = sparse.diags_array(1.0 * (hessian.diagonal() > 1e-12 * self.hessians[0].diagonal()))
            hessian = kept @ hessian
        return hessian / self.weights[fit, 0]


def _penalize(points: Floats, l1: Floats, l2: Floats) -> Floats:
    slopes = points[..., :-1]
    return np.asarray(l1 * np.abs(slopes).sum(axis=-1) + l2 * (slopes**2).sum(axis=-1) / 2)


def _find_support(points: Floats, safe: Floats) -> Any:
    return points[..., :-1].any(axis=(0, 1)) | safe[..., :-1].any(axis=(0, 1))


def _move_points(points: Floats, among: Any, others: Any) -> Floats:
    _, old, new = np.intersect1d(among, others, assume_unique=True, return_indices=True)
    moved = np.zeros((*points.shape[:-1], len(others) + 1))
    moved[..., np.append(new, -1)] = points[..., np.append(old, -1)]
    return moved
