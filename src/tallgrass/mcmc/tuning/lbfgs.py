"""Scouts that go uphill by L-BFGS (Nocedal 1980), each a column, and each in units of its own."""

from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import take
from tallgrass.mcmc.targets.base import Target, counted_legs
from tallgrass.mcmc.tuning.blocks import Forgiving, Streams
from tallgrass.mcmc.tuning.starts import Starts

_MEMORY = 8
_MOST_ITERATIONS = 80
# A scout has arrived when a full step promises less log density than this.
_ARRIVED = 1e-3
_PROBE = 0.003


@record("mcmc.Places")
class Places(NamedTuple):
    """`widths` has, for each coordinate, the distance over which the log density bends by about 1."""

    points: Array
    heights: Array
    widths: Array
    arrived: Array


@record("mcmc.Scouts")
class _Scouts(NamedTuple):
    """`reach` is the most that a coordinate may move in a step. The latest steps and the changes in the slope
    over them are in `steps` and `changes`. `fitted` says that the widths can be believed."""

    points: Array
    heights: Array
    widths: Array
    arrived: Array
    slope: Array
    fitted: Array
    reach: Array
    steps: Array
    changes: Array


def climb(starts: Starts, target: Target, places: Places, streams: Streams) -> Places:
    """An iteration tries one step for every scout, and a failure shortens the next try. That is a line
    search in which no scout waits for another."""
    # What follows forgives errors, which would hide one that only a worker has.
    target.logp(starts.points[:, :1])
    density, (size, count) = Forgiving(target), places.points.shape

    def advance(scouts: _Scouts | None, iteration: int) -> _Scouts:
        if scouts is not None:
            return _stepped(density, target.has_grad, scouts)
        points, heights = starts.drawn_in(density, places.points)
        never, history = np.zeros(count, bool), np.zeros((_MEMORY, size, count))
        widths = np.full_like(points, 0.1)
        if target.has_grad:
            slope = np.nan_to_num(density.slope(points)[0], posinf=0, neginf=0)
            widths = np.where(slope == 0, 1.0, np.abs(slope) ** -0.5)
        else:
            slope, widths, _ = _differences(density, points, heights, widths)
        return _Scouts(points, heights, widths, never, slope, never, np.ones(count), history, history)

    ended = counted_legs(target, None, advance, _MOST_ITERATIONS)
    assert ended is not None
    # A scout that leapt onto a spike still has the widths of the slope below it.
    probe = _PROBE * ended.widths * streams(0).choice([-1, 1], (size, count))
    fall = 2 * ended.heights - density.logp(ended.points + probe) - density.logp(ended.points - probe)
    excess = fall / (size * _PROBE**2)
    widths = ended.widths / np.where(np.isfinite(excess) & (excess > 25), np.sqrt(excess), 1)
    return Places(ended.points, ended.heights, widths, ended.arrived)


def secant_widths(moves: Array, bends: Array, old: Array, growth: float, xp: Any = np) -> Array:
    """From sums of squared moves, and of the gradient's squared changes. Exact for independent normals."""
    found = xp.where(bends > 0, xp.sqrt(xp.sqrt(moves / bends)), xp.inf)
    return xp.clip(xp.where(found > 0, xp.minimum(found, growth * old), old), 1e-100, 1e100)


def _stepped(density: Forgiving, has_grad: bool, everyone: _Scouts) -> _Scouts:
    active = np.flatnonzero(~everyone.arrived & (everyone.reach > 0))
    if not len(active):
        return everyone
    scouts: _Scouts = take(everyone, active)
    direction = _direction(scouts)
    promised = _dot(direction, scouts.slope)
    arrived = scouts.fitted & (
        np.maximum(promised, _dot(*[scouts.widths * scouts.slope] * 2) / 10) < _ARRIVED
    )
    length = np.abs(direction).max(axis=0)
    share = np.minimum(1.0, scouts.reach / length)
    tried = scouts.points + share * direction
    slope: Array
    heights, slope = density.both(tried) if has_grad else (density.logp(tried), scouts.slope.copy())
    rose = (heights > scouts.heights + 1e-4 * np.abs(share * promised)) & np.isfinite(slope).all(axis=0)
    points, heights = np.where(rose, tried, scouts.points), np.where(rose, heights, scouts.heights)
    slope = np.where(rose, slope, scouts.slope)
    widths, fitted = scouts.widths.copy(), scouts.fitted.copy()
    if not has_grad and (new := np.asarray((rose | ~fitted) & ~arrived)).any():
        slope[:, new], widths[:, new], fitted[new] = _differences(
            density, points[:, new], heights[new], widths[:, new]
        )
    steps, changes = (
        np.where(rose, np.concatenate([history[1:], latest[None]]), history)
        for history, latest in (
            (scouts.steps, points - scouts.points),
            (scouts.changes, scouts.slope - slope),
        )
    )
    if has_grad:
        widths = np.where(
            rose, secant_widths((steps**2).sum(axis=0), (changes**2).sum(axis=0), widths, 1e3), widths
        )
        fitted = steps[-2].any(axis=0)
    reach = np.where(rose, np.clip(3 * share * length, scouts.reach, 1e12), share * length / 4)
    # One that a boundary has stopped gives up.
    reach = np.where((reach < 1e-6 * widths.min(axis=0)) & fitted, 0.0, np.where(reach > 0, reach, 1.0))
    after = _Scouts(*map(np.copy, everyone))
    for field, values in zip(
        after, (points, heights, widths, arrived, slope, fitted, reach, steps, changes), strict=True
    ):
        field[..., active] = values
    return after


def _direction(scouts: _Scouts) -> Array:
    """The two-loop recursion. A pair that shows no curvature has no effect."""
    bends = np.einsum("kij,kij->kj", scouts.steps, scouts.changes)
    history = list(zip(scouts.steps, scouts.changes, np.where(bends > 0, 1 / bends, 0.0), strict=True))
    direction, shares, variances = scouts.slope.copy(), [], scouts.widths**2
    for step, change, weight in reversed(history):
        shares.append(weight * _dot(step, direction))
        direction -= shares[-1] * change
    last = scouts.changes[-1]
    direction *= variances * np.where(bends[-1] > 0, bends[-1] / _dot(variances * last, last), 1.0)
    for (step, change, weight), share in zip(history, reversed(shares), strict=True):
        direction += (share - weight * _dot(change, direction)) * step
    return np.nan_to_num(direction)


def _differences(density: Forgiving, points: Array, heights: Array, widths: Array) -> tuple[Array, ...]:
    """Central differences give the slope, and better widths. Also gives whether those were right already."""
    # Far from a mode, a small bend would be lost in the rounding of the height.
    wanted = np.maximum(0.01, 1e-10 * np.abs(heights))
    steps, (above, below) = widths * np.sqrt(wanted), np.empty((2, *points.shape))
    for row, step in enumerate(steps):
        moved = np.tile(points, 2)
        moved[row] += np.concatenate([step, -step])
        above[row], below[row] = density.logp(moved).reshape(2, -1) - heights
    bend = np.abs(above + below) / wanted
    slope = np.nan_to_num((above - below) / (2 * steps), posinf=0, neginf=0)
    widths = np.clip(widths * np.clip(bend**-0.5, 0.05, 10), 1e-14 * np.abs(points) + 1e-100, 1e100)
    return slope, widths, (np.abs(np.log(bend)) < 2).all(axis=0)


def _dot(first: Array, second: Array) -> Array:
    return np.einsum("ij,ij->j", first, second)
