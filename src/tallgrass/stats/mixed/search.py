"""The covariances of least deviance, by Newton steps that stay within the positive semi-definite matrices."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats
from tallgrass.stats.mixed.equations import take_power
from tallgrass.stats.mixed.likelihood import Point, ProfiledLikelihood

# It has converged when a step would gain no more deviance, without probes and with them.
_EXACT_GAIN, _PROBED_GAIN = 1e-11, 1e-5
# Where halving a step finds nothing lower, a gain under this is lost in the deviance's rounding.
_LOST_GAIN = 1e-4
_MOST_STEPS, _MOST_HALVINGS = 300, 12
# In one step, in units of the spread.
_MOST_FALL, _MOST_RISE = 0.8, 10.0
# Of the information that a level's own rows would give, less is none.
_LEAST_INFORMATION = 1e-7


@record("stats.MixedState")
class State(NamedTuple):
    """The best `point`, and the `step` that is to `gain` so much by the `hessian`, before any `halvings`."""

    point: Point
    hessian: Floats
    step: Floats
    gain: float
    halvings: int = 0
    iterations: int = 0

    @property
    def has_converged(self) -> bool:
        wanted = _EXACT_GAIN if len(self.point.deviances) == 1 else _PROBED_GAIN
        return self.gain <= (_LOST_GAIN if self.halvings > 2 else wanted)


def find_frame(likelihood: ProfiledLikelihood, root: Floats) -> Floats:
    """From coordinates to parameters. For a root of the spread, the Hessian in them is about I."""
    scaled = root * likelihood.levels**-0.25
    return likelihood.to_theta(scaled @ likelihood.basis @ scaled.T).T


def search(run: Run, likelihood: ProfiledLikelihood, starts: list[Floats], probes: int) -> State:
    """The best end, with the iterations from all the starts."""
    ends = [end for theta in starts if (end := _descend(run, likelihood, theta, probes)) is not None]
    if not ends:
        raise InputError("The random effects fit the response exactly, so the noise has no variance.")
    best = min(ends, key=lambda end: end.point.deviances.mean() + _LOST_GAIN * (not end.has_converged))
    return best._replace(iterations=sum(end.iterations for end in ends))


def _descend(run: Run, likelihood: ProfiledLikelihood, theta: Floats, probes: int) -> State | None:
    if (first := run.once("start", partial(_try, likelihood, theta, probes))) is None:
        return None

    def advance(state: State) -> State:
        before, iterations = state.point, state.iterations + 1
        step = state.step / 2**state.halvings
        point = _try(likelihood, before.theta + step, probes)
        if point is None or _has_lost(before, point):
            return state._replace(halvings=state.halvings + 1, iterations=iterations)
        hessian, change = point.hessian, point.gradient - before.gradient
        # Near the end, the gradient's change tells how far the average information is off (a BFGS update).
        if state.gain < 1 and min(step @ change, step @ hessian @ step) > 0:
            expected = hessian @ step
            hessian = hessian + np.outer(change, change) / (step @ change)
            hessian -= np.outer(expected, expected) / (step @ expected)
        found = _propose(likelihood, point, hessian)._replace(iterations=iterations)
        run.report(gain=found.gain, deviance=point.deviances.mean() + likelihood.find_constant())
        return found

    def is_over(state: State) -> bool:
        return state.has_converged or state.halvings > _MOST_HALVINGS

    start = _propose(likelihood, first, first.hessian)
    return run.loop("search", start, advance, until=is_over, limit=_MOST_STEPS)


@np.errstate(all="ignore")
def _try(likelihood: ProfiledLikelihood, theta: Floats, probes: int) -> Point | None:
    """None where the variances are so far apart that no digit is left."""
    try:
        point = likelihood.evaluate(theta, probes)
    except np.linalg.LinAlgError:
        return None
    return point if point.rss > 1e-13 and np.isfinite(point.gradients + point.hessian.sum()).all() else None


def _has_lost(before: Point, after: Point) -> bool:
    """With probes, the deviance and its gradient are separate estimates, and may disagree a little."""
    changes = after.deviances - before.deviances
    rounding = 1e-12 * (1 + np.abs(before.deviances).max())
    return not changes.mean() <= rounding + (2 * changes.std() + 1e-2 if changes[1:].size else 0)


def _propose(likelihood: ProfiledLikelihood, point: Point, hessian: Floats) -> State:
    """The least of the quadratic model over the cone, by ADMM where that is not its own minimum."""
    root = take_power(point.spread, 0.5)
    frame = find_frame(likelihood, root)
    values, vectors = np.linalg.eigh(frame.T @ hessian @ frame)
    values, gradient = np.maximum(values, _LEAST_INFORMATION), frame.T @ point.gradient
    sizes = np.sqrt(likelihood.levels)

    def clip(coordinates: Floats) -> Floats:
        matrix = likelihood.to_matrix(coordinates)
        return likelihood.to_theta(
            block_diag(*(take_power(matrix[each, each], 1) for each in likelihood.blocks))
        )

    now = np.linalg.solve(frame, point.theta)
    room = now - clip(now - likelihood.to_theta(np.diag(_MOST_FALL * sizes)))
    step = -vectors @ (vectors.T @ gradient / values)
    if not np.allclose(clip(room + step), room + step, rtol=0, atol=1e-12 * (1 + np.abs(room).max())):
        penalty = np.sqrt(values[-1] * max(values[0], values[-1] / 1e3))
        inside, dual = room, np.zeros(len(room))
        for _ in range(3000):
            free = room + vectors @ (
                vectors.T @ (penalty * (inside - room - dual) - gradient) / (values + penalty)
            )
            before, inside = inside, clip(free + dual)
            dual += free - inside
            if np.abs([free - inside, before - inside]).max() <= 1e-6 * np.abs(inside - room).max() + 1e-13:
                break
        step = inside - room
    gain = -gradient @ step - values @ (vectors.T @ step) ** 2 / 2
    rise = np.linalg.eigvalsh(likelihood.to_matrix(step) / sizes).max()
    step = step * _MOST_RISE / max(rise, _MOST_RISE)
    return State(point, hessian, frame @ step, float(abs(gain)))
