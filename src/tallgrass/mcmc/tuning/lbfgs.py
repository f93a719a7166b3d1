"""Searches for a mode by L-BFGS (Nocedal 1980), each a column, and each in units of its own."""

from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import take
from tallgrass.mcmc.targets.base import Target, run_intervals
from tallgrass.mcmc.tuning.blocks import Streams, TolerantDensity
from tallgrass.mcmc.tuning.starts import Starts

_MEMORY = 8
_MOST_ITERATIONS = 80
# A search has converged when a full step promises less log density than this.
_ARRIVED = 1e-3
_PROBE = 0.003


@record("mcmc.Optima")
class Optima(NamedTuple):
    """`widths` has, by coordinate, the distance in which curvature changes the log density by about 1."""

    points: Array
    logps: Array
    widths: Array
    arrived: Array


@record("mcmc.Searches")
class _LbfgsState(NamedTuple):
    """`reach` is the most that a coordinate may move in a step. The latest steps and changes of gradient
    over them are in `steps` and `changes`. `fitted` says that the widths can be believed."""

    points: Array
    logps: Array
    widths: Array
    arrived: Array
    gradient: Array
    fitted: Array
    reach: Array
    steps: Array
    changes: Array


def maximize(starts: Starts, target: Target, places: Optima, streams: Streams) -> Optima:
    """An iteration tries one step for every search, and a failure shortens the next try. So none waits for
    another's line search."""
    # What follows forgives errors, which would hide one that only a worker has.
    target.logp(starts.points[:, :1])
    density, (size, count) = TolerantDensity(target), places.points.shape

    def advance(searches: _LbfgsState | None, iteration: int) -> _LbfgsState:
        if searches is not None:
            return _stepped(density, target.has_grad, searches)
        points, logps = starts.move_inside(density, places.points)
        never, history = np.zeros(count, bool), np.zeros((_MEMORY, size, count))
        widths = np.full_like(points, 0.1)
        if target.has_grad:
            gradient = np.nan_to_num(density.gradient(points)[0], posinf=0, neginf=0)
            widths = np.where(gradient == 0, 1.0, np.abs(gradient) ** -0.5)
        else:
            gradient, widths, _ = _differences(density, points, logps, widths)
        return _LbfgsState(points, logps, widths, never, gradient, never, np.ones(count), history, history)

    ended = run_intervals(target, None, advance, _MOST_ITERATIONS)
    assert ended is not None
    # A search that has just reached a spike still has the widths from outside it.
    probe = _PROBE * ended.widths * streams(0).choice([-1, 1], (size, count))
    fall = 2 * ended.logps - density.logp(ended.points + probe) - density.logp(ended.points - probe)
    excess = fall / (size * _PROBE**2)
    widths = ended.widths / np.where(np.isfinite(excess) & (excess > 25), np.sqrt(excess), 1)
    return Optima(ended.points, ended.logps, widths, ended.arrived)


def secant_widths(moves: Array, grad_changes: Array, old: Array, growth: float, xp: Any = np) -> Array:
    """From sums of squared moves, and of the gradient's squared changes. Exact for independent normals."""
    found = xp.where(grad_changes > 0, xp.sqrt(xp.sqrt(moves / grad_changes)), xp.inf)
    return xp.clip(xp.where(found > 0, xp.minimum(found, growth * old), old), 1e-100, 1e100)


def _stepped(density: TolerantDensity, has_grad: bool, everyone: _LbfgsState) -> _LbfgsState:
    active = np.flatnonzero(~everyone.arrived & (everyone.reach > 0))
    if not len(active):
        return everyone
    searches: _LbfgsState = take(everyone, active)
    direction = _direction(searches)
    promised = _dot(direction, searches.gradient)
    arrived = searches.fitted & (
        np.maximum(promised, _dot(*[searches.widths * searches.gradient] * 2) / 10) < _ARRIVED
    )
    length = np.abs(direction).max(axis=0)
    share = np.minimum(1.0, searches.reach / length)
    tried = searches.points + share * direction
    gradient: Array
    logps, gradient = density.both(tried) if has_grad else (density.logp(tried), searches.gradient.copy())
    rose = (logps > searches.logps + 1e-4 * np.abs(share * promised)) & np.isfinite(gradient).all(axis=0)
    points, logps = np.where(rose, tried, searches.points), np.where(rose, logps, searches.logps)
    gradient = np.where(rose, gradient, searches.gradient)
    widths, fitted = searches.widths.copy(), searches.fitted.copy()
    if not has_grad and (new := np.asarray((rose | ~fitted) & ~arrived)).any():
        gradient[:, new], widths[:, new], fitted[new] = _differences(
            density, points[:, new], logps[new], widths[:, new]
        )
    steps, changes = (
        np.where(rose, np.concatenate([history[1:], latest[None]]), history)
        for history, latest in (
            (searches.steps, points - searches.points),
            (searches.changes, searches.gradient - gradient),
        )
    )
    if has_grad:
        widths = np.where(
            rose, secant_widths((steps**2).sum(axis=0), (changes**2).sum(axis=0), widths, 1e3), widths
        )
        fitted = steps[-2].any(axis=0)
    reach = np.where(rose, np.clip(3 * share * length, searches.reach, 1e12), share * length / 4)
    # One that a boundary has stopped gives up.
    reach = np.where((reach < 1e-6 * widths.min(axis=0)) & fitted, 0.0, np.where(reach > 0, reach, 1.0))
    after = _LbfgsState(*map(np.copy, everyone))
    for field, values in zip(
        after, (points, logps, widths, arrived, gradient, fitted, reach, steps, changes), strict=True
    ):
        field[..., active] = values
    return after


def _direction(searches: _LbfgsState) -> Array:
    """The two-loop recursion. A pair that shows no curvature has no effect."""
    grad_changes = np.einsum("kij,kij->kj", searches.steps, searches.changes)
    history = list(
        zip(searches.steps, searches.changes, np.where(grad_changes > 0, 1 / grad_changes, 0.0), strict=True)
    )
    direction, shares, variances = searches.gradient.copy(), [], searches.widths**2
    for step, change, weight in reversed(history):
        shares.append(weight * _dot(step, direction))
        direction -= shares[-1] * change
    last = searches.changes[-1]
    direction *= variances * np.where(
        grad_changes[-1] > 0, grad_changes[-1] / _dot(variances * last, last), 1.0
    )
    for (step, change, weight), share in zip(history, reversed(shares), strict=True):
        direction += (share - weight * _dot(change, direction)) * step
    return np.nan_to_num(direction)


def _differences(density: TolerantDensity, points: Array, logps: Array, widths: Array) -> tuple[Array, ...]:
    """Central differences give the gradient, and better widths. Also says if those were right already."""
    # Far from a mode, a small curvature would be lost in the rounding of the log density.
    wanted = np.maximum(0.01, 1e-10 * np.abs(logps))
    steps, (above, below) = widths * np.sqrt(wanted), np.empty((2, *points.shape))
    for row, step in enumerate(steps):
        moved = np.tile(points, 2)
        moved[row] += np.concatenate([step, -step])
        above[row], below[row] = density.logp(moved).reshape(2, -1) - logps
    second_difference = np.abs(above + below) / wanted
    gradient = np.nan_to_num((above - below) / (2 * steps), posinf=0, neginf=0)
    widths = np.clip(
        widths * np.clip(second_difference**-0.5, 0.05, 10), 1e-14 * np.abs(points) + 1e-100, 1e100
    )
    return gradient, widths, (np.abs(np.log(second_difference)) < 2).all(axis=0)


def _dot(first: Array, second: Array) -> Array:
    return np.einsum("ij,ij->j", first, second)
