"""Signs of a funnel in a window's draws: a coordinate that goes with the size of other ones' gradients."""

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.targets.base import Target
from tallgrass.mcmc.tuning.blocks import TolerantDensity
from tallgrass.mcmc.tuning.scaling import count_needed_draws, fit_scaling
from tallgrass.mcmc.tuning.window import ChainHistory, Window, as_columns

# Moves are fitted among so many coordinates, and among fewer where each draw is large.
_LEAST_CANDIDATES, _MOST_CANDIDATES, _CANDIDATES_BY_SIZE = 32, 512, 1 << 18
# The long windows have so many draws, if they fit in so many numbers, and at least what the moves need.
_LONG_DRAWS, _LONG_NUMBERS = (256, 512, 1024), 1 << 23
# Long windows are spent where a coordinate goes so well with the log size of the gradient in two others
# together, or on average in all, and better than chance would let it in this share of the runs.
_WITH_TWO, _WITH_ALL, _FALSE_ALARMS = 0.5, 0.2, 0.01
# A funnel is uncrossed if a log width changes by so much over one standard deviation of its scale, and the
# moves leave the second rate of that, both over all the draws and over the wider half.
_HARMFUL_RATE, _LEFT_RATE = 0.45, 0.2
# In standard errors, of the best of many rates and of one.
_BEYOND_CHANCE, _BEYOND_DOUBT = 5, 2


def count_long_draws(size: int) -> list[int]:
    """Of the windows that fit the moves, fit the metric with those in force, and see what they leave."""
    needed = count_needed_draws(_count_candidates(size))
    return [max(needed, min(each, _LONG_NUMBERS // size)) for each in _LONG_DRAWS]


@np.errstate(all="ignore")
def choose_candidates(window: Window) -> Array:
    """All the coordinates, or of very many the slowest and those whose widths go best with one of these."""
    position = as_columns(window.history.position)
    if (count := _count_candidates(size := position.shape[-2])) == size:
        return slice(None)
    slowest = np.argsort(window.measure_jumps(), kind="stable")[: count // 4]
    scores = np.abs(_correlate(position[slowest], _log_narrowness(window))).max(axis=0)
    scores[slowest] = np.inf
    return np.sort(np.argsort(-scores, kind="stable")[:count])


@np.errstate(all="ignore")
def suggests_funnel(window: Window, among: Array) -> Array:
    position, logs = (
        as_columns(window.history.position)[..., among, :],
        _log_narrowness(window)[..., among, :],
    )
    size, draws = position.shape[-2:]
    correlations = _correlate(position, logs) * (1 - np.eye(size))
    with_two = np.linalg.norm(np.sort(np.abs(correlations))[..., -2:], axis=-1)
    with_all = np.abs(correlations.mean(axis=-1))
    # The best of size³ triples and of size means, from draws that are worth a little less than their number.
    two_by_chance, all_by_chance = np.sqrt(2.7 / draws * np.log(np.array([size**3, size]) / _FALSE_ALARMS))
    return (
        (with_two > max(_WITH_TWO, two_by_chance)) | (with_all > max(_WITH_ALL, all_by_chance / size**0.5))
    ).any(axis=-1)


@np.errstate(all="ignore")
def find_uncrossed(window: Window) -> Array:
    """The coordinate along which others keep widening beyond what the moves follow, or else -1.

    A neck makes steps diverge. A wide end gives no such sign, and chains that never enter it look well mixed.
    """
    among = choose_candidates(window)
    position, states = window.history.position[..., among, :, :], (-2, -1)
    offsets = (position - np.median(position, states, keepdims=True)) / position.std(states, keepdims=True)
    whole, left = (_log_narrowness(each)[..., among, :] for each in (window, fit_scaling(window)[1]))
    everywhere, excesses = np.isfinite(offsets), []
    for outward in (offsets, -offsets):
        rates = (
            _regress_widths(whole, outward, everywhere, _HARMFUL_RATE, _BEYOND_CHANCE),
            _regress_widths(left, outward, everywhere, _LEFT_RATE, _BEYOND_DOUBT),
            _regress_widths(left, outward, outward > 0, _LEFT_RATE, _BEYOND_DOUBT),
        )
        excesses.append(np.min(rates, axis=0) * (1 - np.eye(offsets.shape[-3])))
    worst = np.max(excesses, axis=(0, -1))
    coordinates = np.arange(window.history.position.shape[-3])[among]
    return np.where(worst.max(axis=-1) > 1, coordinates[worst.argmax(axis=-1)], -1)


@np.errstate(all="ignore")
def add_differences(steps: Array, target: Target, history: ChainHistory, streams: object) -> ChainHistory:
    """With estimates of the gradients, for a density that has none."""
    position, density = as_columns(history.position), TolerantDensity(target)
    rows = np.arange(len(position))[:, None]
    logps = [density.logp(position + step * (rows == at)) for at, step in enumerate(steps)]
    grad = (np.array(logps) - history.logp.ravel()) / steps
    # A step may cross a boundary.
    return history._replace(grad=np.where(np.isfinite(grad), grad, 0).reshape(-1, *history.logp.shape))


def _count_candidates(size: int) -> int:
    return min(size, _MOST_CANDIDATES, max(_LEAST_CANDIDATES, _CANDIDATES_BY_SIZE // size))


def _regress_widths(narrowness: Array, offsets: Array, where: Array, rate: float, errors: float) -> Array:
    """The rate at which each column widens along each row, over that `rate` or so many `errors`.

    It is taken within each chain, since one that is stuck would look like a trend in every coordinate.
    """
    means = offsets.sum(axis=-2, keepdims=True, where=where) / where.sum(axis=-2, keepdims=True)
    centred = as_columns(np.where(where, offsets - means, 0))
    squares = (centred**2).sum(axis=-1, keepdims=True)
    least = np.maximum(rate, errors * narrowness.std(axis=-1)[..., None, :] / squares**0.5)
    return np.nan_to_num(-centred @ narrowness.mT / squares / least)


def _log_narrowness(window: Window) -> Array:
    sizes = np.abs(as_columns(window.history.grad))
    return np.log(sizes + 0.05 * np.median(sizes, axis=-1, keepdims=True))


def _correlate(rows: Array, columns: Array) -> Array:
    rows, columns = (
        (each - each.mean(axis=-1, keepdims=True)) / each.std(axis=-1, keepdims=True)
        for each in (rows, columns)
    )
    return np.nan_to_num(rows @ columns.mT / rows.shape[-1])
