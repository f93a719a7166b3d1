"""The fields of the moves that cross funnels, fitted to a window's draws.

Along a field u, the log density and the log volume change at the rate u . gradient + div u. For each
coordinate, least squares gives the field that moves it at unit speed, stretches each other one about some
centre, and has the least mean square of that rate.
"""

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.scaling import Scaling, count_slots, follow_field
from tallgrass.mcmc.tuning.window import Window, as_columns

# A field has two numbers for each coordinate, and is fitted only from so many draws for each of those.
_DRAWS_A_NUMBER = 4
# It is a funnel if some log width changes by so much over one standard deviation of the scale, and the field
# leaves under this share of the mean square that a shift would.
LEAST_RATE, _MOST_SHARE = 0.3, 0.7
# A move must go so many standard deviations, and changes no log width by more than the second, as a rule.
_LEAST_STEP, _MOST_STRETCH = 0.7, 1.5
# Trajectories are tuned for the width at this quantile. In narrower places their steps shrink.
REFERENCE = 0.25


def count_needed_draws(size: int) -> int:
    return 2 * size * _DRAWS_A_NUMBER


@np.errstate(all="ignore")
def fit_scaling(window: Window) -> tuple[Scaling, Window]:
    """Two moves for each funnel, the clearest first, and what is left of the window for trajectories."""
    centre, position, grad = (
        window.centre(),
        as_columns(window.history.position),
        as_columns(window.history.grad),
    )
    *leading, size, draws = position.shape
    among = np.arange(size)[window.candidates]
    if draws < count_needed_draws(len(among)):
        return Scaling.none(size, tuple(leading)), window
    fields, order, count = _fit_fields((position - centre)[..., among, :], grad[..., among, :])
    slots = max(count_slots(size), 2 * int(count.max()))
    chosen = np.take_along_axis(order, np.arange(slots) % np.maximum(count, 1)[..., None], -1)
    drifts, rates = both = np.zeros((2, *leading, slots, size, 1))
    both[..., among, 0] = np.split(np.take_along_axis(fields, chosen[..., None, :], -1).mT, 2, axis=-1)
    scaling = Scaling(rates, drifts, centre, np.asarray(2 * count, np.int64))
    for at in range(int(count.max())):
        is_scale = (np.arange(size) == among[chosen[..., at, None]])[..., None]
        is_scale &= np.expand_dims(at < count, (-2, -1))
        position, grad = _narrow(scaling, at, is_scale, position, grad)
    shape = window.history.position.shape
    return scaling, window.with_points(
        position.reshape(shape), grad.reshape(shape)
    ) if count.any() else window


def _fit_fields(offsets: Array, grad: Array) -> tuple[Array, Array, Array]:
    """A column of drifts and then rates for each coordinate; their order; and how many cross a funnel."""
    (size, draws), units = offsets.shape[-2:], offsets.std(axis=-1, keepdims=True)
    terms = np.concatenate([grad * units, offsets * grad + 1], axis=-2)
    terms = np.where(np.abs(terms).max(axis=(-2, -1), keepdims=True) < 1e100, terms, 0)
    gram = terms @ terms.mT / draws
    gram += 1e-12 * (1 + gram) * np.eye(2 * size)
    fields, squares = _find_fields(np.linalg.inv(gram))
    by_shift = 1 / np.linalg.diagonal(np.linalg.inv(gram[..., :size, :size]))
    # As they would be on other draws.
    squares, by_shift = squares / (1 - 2 * size / draws) ** 2, by_shift / (1 - size / draws) ** 2
    rates = np.abs(fields[..., size:, :]).max(axis=-2)
    steps = np.minimum(2 / np.sqrt(squares), _MOST_STRETCH / rates)
    is_funnel = (
        (rates > LEAST_RATE) & (squares < _MOST_SHARE * by_shift) & (2 / np.sqrt(squares) > _LEAST_STEP)
    )
    is_funnel &= np.isfinite(steps) & (units > 0).all(axis=-2)
    fields = np.where(is_funnel[..., None, :], fields * steps[..., None, :], 0)
    fields[..., :size, :] *= units
    order = np.argsort(np.where(is_funnel, squares / by_shift, np.inf), kind="stable")
    return fields, order, np.minimum(is_funnel.sum(axis=-1), size // 2)


def _narrow(scaling: Scaling, at: int, is_scale: Array, position: Array, grad: Array) -> tuple[Array, Array]:
    """The draws and their gradients, moved to one place toward the neck.

    The scale itself gets the spread that it has given all the others, as its gradients tell.
    """
    rates, drifts = scaling.rates[..., at, :, :], scaling.drifts[..., at, :, :]
    widening = np.where(rates.sum(axis=-2, keepdims=True) < 0, -1, 1)
    times = widening * np.where(is_scale, (position - scaling.centre) / drifts, 0).sum(axis=-2, keepdims=True)
    time = widening * (np.quantile(times, REFERENCE, axis=-1, keepdims=True) - times)
    moved, logs = follow_field(np, rates, drifts, scaling.centre, position, time)
    return np.where(is_scale, moved - grad / grad.var(axis=-1, keepdims=True), moved), grad * np.exp(-logs)


def _find_fields(inverse: Array) -> tuple[Array, Array]:
    """A column for each coordinate, whose own drift is 1 and own rate 0; and their mean squares."""
    size = inverse.shape[-1] // 2
    by_drift, by_rate = inverse[..., :size], inverse[..., size:]
    drift, both, rate = (
        np.linalg.diagonal(each)
        for each in (by_drift[..., :size, :], by_rate[..., :size, :], by_rate[..., size:, :])
    )
    squares = 1 / (drift - both**2 / rate)
    return (by_drift - by_rate * (both / rate)[..., None, :]) * squares[..., None, :], squares
