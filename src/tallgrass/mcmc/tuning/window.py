"""A window of the adaptation: part of its chains' history, and what can be learnt from it.

Axes are counted from the last, so that a leading one may hold many posteriors, each with its own answers.
"""

from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains, Move, adapting_move
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.targets.base import cut_intervals, run_intervals
from tallgrass.mcmc.tuning.blocks import Streams

_STATES = (-2, -1)


@record("mcmc.History")
class ChainHistory(NamedTuple):
    """Successive states of chains along the last axis but one, with what led to each."""

    position: Array
    logp: Array
    grad: Array
    step_size: Array
    # The shares of the moves since the state before that ended so.
    outside: Array
    diverging: Array
    independent: Array

    def last(self) -> Chains:
        return Chains(*(field[..., -1, :] for field in self[:3]))

    def after(self, skipped: int) -> "ChainHistory":
        return ChainHistory(*(field[..., skipped:, :] for field in self))


def walk_on(
    count: int, acceptance: float, kernel: Any, target: Any, before: ChainHistory, streams: Streams
) -> ChainHistory:
    """`count` more states, while each chain fits its own step size to the acceptance."""

    intervals, (size, _, width), stride = (
        cut_intervals(target.is_fused, count),
        before.position.shape[-3:],
        kernel.stride,
    )
    noise = partial(kernel.noise, size=size, chains=width)

    def advance(parts: list[ChainHistory], interval: int) -> list[ChainHistory]:
        gains = np.maximum(0.25, 1.5 / (1 + intervals[interval] * stride / 2)).repeat(stride)
        state = parts[-1].last(), parts[-1].step_size[..., -1, :]
        rows = target.scan(adapting_move, (kernel, acceptance), state, gains, noise, streams(interval))[1]
        each, kept = Move.of_rows(rows, size), Move.of_rows(rows[..., stride - 1 :: stride, :, :], size)
        events = np.array([each.info.outside, each.info.diverging, each.independent * each.info.acceptance])
        shares = events.reshape(*events.shape[:-2], -1, stride, width).mean(axis=-2)
        return [*parts, ChainHistory(*kept.chains, kept.step_size, *shares)]

    parts = run_intervals(target, [before], advance, len(intervals))[1:]
    return ChainHistory(*(np.concatenate(field, axis=-2) for field in zip(*parts, strict=True)))


class Window:
    """What the chains' states say of the posterior. `origin` is the mode that each chain is in.

    Moves across funnels are fitted among the coordinates that are `candidates`.
    """

    def __init__(self, history: ChainHistory, origin: Array) -> None:
        self.history, self._origin = history, origin
        self.candidates: Array = slice(None)

    def with_points(self, position: Array, grad: Array) -> "Window":
        return Window(self.history._replace(position=position, grad=grad), self._origin)

    def centre(self) -> Array:
        return self.history.position.mean(axis=_STATES)[..., None]

    def white_positions(self, metric: Metric) -> Array:
        return metric.whiten(as_columns(self._offsets))

    def white_grads(self, metric: Metric) -> Array:
        return metric.whiten_grad(as_columns(self._centred(self.history.grad)))

    @cached_property
    def step_size(self) -> Array:
        """On the small side of the chains' own, since one that is too large costs more."""
        return np.exp(np.quantile(np.log(self.history.step_size).mean(axis=-2), 0.35, axis=-1))

    def efficiency(self) -> Array:
        """The least effective sample size per step, (1 - ρ) / (1 + ρ)."""
        least = np.clip(self.measure_jumps().min(axis=-1), 1e-6, 1)
        return least / (2 - least)

    def measure_jumps(self) -> Array:
        """1 - ρ for each coordinate, from its correlation ρ at lag 1.

        Distances from the mean count too: a chain that only flips sides learns nothing of the spread.
        """
        series = np.array([self._offsets, np.abs(self._offsets)])
        jumps = (np.diff(series, axis=-2) ** 2).mean(axis=_STATES) / (2 * series.var(axis=_STATES))
        return np.nan_to_num(jumps).min(axis=0)

    def overshoots(self) -> Array:
        """Whether every coordinate tends to cross its mean in a step."""
        return ((self._offsets[..., 1:, :] * self._offsets[..., :-1, :]).mean(axis=_STATES) < 0).all(axis=-1)

    def drifting(self) -> Array:
        """Whether the chains' log density still rises or falls together."""
        early, late = (each.mean(axis=-2) for each in np.array_split(self.history.logp, 2, axis=-2))
        rise, spread = late - early, np.median(self.history.logp.std(axis=-2), axis=-1)
        return abs(rise.mean(axis=-1)) > np.maximum(
            0.5 * spread, 2 * rise.std(axis=-1) / rise.shape[-1] ** 0.5
        )

    @cached_property
    def _offsets(self) -> Array:
        return self._centred(self.history.position)

    def _centred(self, values: Array) -> Array:
        """About the mean of each chain's own mode: the gap between modes is not a scale."""
        centred = np.empty(values.shape)
        for mode in np.unique(self._origin):
            own = np.compress(self._origin == mode, values, axis=-1)
            centred[..., self._origin == mode] = own - own.mean(axis=_STATES, keepdims=True)
        return centred


def as_columns(states: Array) -> Array:
    return states.reshape(*states.shape[:-2], -1)


def root(covariance: Array, power: float, least: float) -> Array:
    """A symmetric matrix to a power, with its eigenvalues first raised to `least`."""
    values, axes = np.linalg.eigh(covariance)
    return (axes * np.maximum(values, least)[..., None, :] ** power) @ axes.mT


def measure_change(old: Metric, new: Metric) -> Array:
    """The largest factor by which the scale of any coordinate changed."""
    return np.exp(np.abs(np.log(new.scales() / old.scales())).max(axis=-1))
