"""Windowed adaptation: up to 32 chains tune one kernel for all."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import take
from tallgrass.mcmc.kernels.integers import add_sweep
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.targets.base import Target
from tallgrass.mcmc.tuning.blocks import BlockMap, Streams
from tallgrass.mcmc.tuning.funnels import (
    add_differences,
    choose_candidates,
    count_long_draws,
    find_uncrossed,
    suggests_funnel,
)
from tallgrass.mcmc.tuning.hmc import GradientTuner
from tallgrass.mcmc.tuning.integers import SWEEPS_ALONE
from tallgrass.mcmc.tuning.lbfgs import secant_widths
from tallgrass.mcmc.tuning.metropolis import MetropolisTuner
from tallgrass.mcmc.tuning.modes import (
    Peak,
    holds_mass,
    refill,
)
from tallgrass.mcmc.tuning.window import ChainHistory, Window, as_columns, walk_on
from tallgrass.streams import stream

# The states of each of eight chains in successive windows. More chains take fewer.
WINDOWS = (12, 16, 24, 32, 48)
LAST_WINDOW = 16
_ALL = slice(None)

Tuner = GradientTuner | MetropolisTuner


@record("mcmc.Tuning")
class Tuning(NamedTuple):
    """What a later run may begin from: positions in the posterior, the mode of each, and its shape."""

    position: Array
    origin: Array
    metric: Metric
    peak: Peak | None = None

    @classmethod
    def of_points(cls, position: Array) -> "Tuning":
        spread = np.maximum(position.std(axis=1, keepdims=True), 1e-100)
        return cls(position, np.zeros(position.shape[1], int), Metric(spread))

    def resized(self, count: int) -> "Tuning":
        chosen = np.arange(count) % len(self.origin)
        return self._replace(position=self.position[:, chosen], origin=self.origin[chosen])


@record("mcmc.TuningState")
class TuningState(NamedTuple):
    """The adaptation between two windows. `evaluations` and `steps` are those of the windows so far.

    `uncrossed` is the coordinate along a funnel that no move crosses, or -1.
    For a batch of posteriors, every field has a leading axis.
    """

    history: ChainHistory
    origin: Array
    kernel: Any
    windows: Any = 0
    steps: Any = 0
    evaluations: Any = 0
    steady: Any = False
    diverged: Any = False
    uncrossed: Any = -1


# (kernel, target, the chains' last states, streams) -> their further states
Walk = Callable[[Any, Any, ChainHistory, Streams], ChainHistory]
Step = Callable[["Posteriors", TuningState], TuningState]


class Posteriors(Protocol):
    """What is tuned: one posterior on the workers, or a batch of them in one task."""

    def run_window(
        self, walk: Walk, skipped: int, state: TuningState, needs_gradients: bool
    ) -> tuple[TuningState, Window]:
        """A chain that is not `near_mass` gives way to a copy of another. The first states are `skipped`."""

    def make_rng(self, window: int) -> Any: ...

    def repeat(self, name: str, step: Step, state: TuningState, least: int, most: int) -> TuningState:
        """For each posterior until it is steady, within these numbers of windows."""


def adapt(posteriors: Posteriors, tuner: Tuner, state: TuningState, least: int, most: int) -> TuningState:
    """Adapt window by window until the metric and the chains are steady, and then fit the last step size."""
    state = posteriors.repeat("tuning", partial(_adapt_next_window, tuner), state, least, most)
    state, window = _freeze(tuner, posteriors, state, _count_states(LAST_WINDOW, state))
    among, size = choose_candidates(window), window.history.position.shape[-3]
    if not (is_suspect := suggests_funnel(window, among)).any():
        return state
    step = partial(_adapt_to_funnel, tuner, most + 1, among, count_long_draws(size))
    return posteriors.repeat("funnel", step, state._replace(steady=~is_suspect), 0, 1)


def tune(tasks: BlockMap, tuner: Tuner, tuning: Tuning, is_reused: bool) -> TuningState:
    """One posterior. Its chains are left with the modes in turn, so that the first few show them all."""
    size, count = tasks.model.continuous, tuning.position.shape[1]
    none = np.zeros((1, count))
    first = ChainHistory(tuning.position[:, None], none, none[:0, None], none, none, none, none)
    first = tasks.each("weigh", partial(_evaluate, size * isinstance(tuner, GradientTuner)), first)
    if not size:  # Discrete unknowns have nothing to tune.
        return TuningState(first, tuning.origin, None, steps=0 if is_reused else SWEEPS_ALONE)
    kernel = tuner.begin(tuning.metric, tuning.position[:size].mean(axis=1, keepdims=True))
    first = first._replace(step_size=none + kernel.step_size)
    least, most = (1, tuner.windows(size)[1]) if is_reused else tuner.windows(size)
    state = adapt(_OnWorkers(tasks), tuner, TuningState(first, tuning.origin, kernel), least, most)
    tasks.evaluations += state.evaluations
    if tasks.model.data is None and not (state.kernel.scaling and state.kernel.scaling.moves):
        # It need not share compiled code with other fits, so it draws no noise for moves that it lacks.
        state = state._replace(kernel=state.kernel._replace(scaling=None))
    turns = np.argsort(
        [np.sum(state.origin[:at] == mode) for at, mode in enumerate(state.origin)], kind="stable"
    )
    return state._replace(history=take(state.history, turns), origin=state.origin[turns])


class _OnWorkers(NamedTuple):
    tasks: BlockMap

    def run_window(
        self, walk: Walk, skipped: int, state: TuningState, needs_gradients: bool
    ) -> tuple[TuningState, Window]:
        own = copy.copy(self.tasks)
        own.evaluations = 0
        size, kernel = own.model.continuous, add_sweep(state.kernel, own.model.integers)
        history: ChainHistory = own.each("window", partial(walk, kernel), state.history, state.windows).after(
            skipped
        )
        kept = near_mass(history, state.kernel.metric)
        seen = take(history, np.flatnonzero(kept))
        if needs_gradients and not seen.grad.size:
            steps = 1e-6 * as_columns(seen.position[:size]).std(axis=1, keepdims=True)
            seen = own.each("differences", partial(add_differences, steps), seen)
        window = Window(seen._replace(position=seen.position[:size]), state.origin[kept])
        own.run.report(step_size=window.step_size, log_density=np.median(window.history.logp))
        source = refill(kept)
        after = state._replace(
            history=take(history.after(-1), source),
            origin=state.origin[source],
            evaluations=state.evaluations + own.evaluations,
        )
        return after, window

    def make_rng(self, window: int) -> Any:
        return stream(self.tasks.seed, "metric", window)

    def repeat(self, name: str, step: Step, state: TuningState, least: int, most: int) -> TuningState:
        return self.tasks.run.loop(
            name,
            state,
            partial(step, self),
            until=lambda state: state.steady and state.windows >= least,
            limit=most,
        )


def _adapt_next_window(tuner: Tuner, posteriors: Posteriors, state: TuningState) -> TuningState:
    number = int(np.max(state.windows)) + 1
    states = _count_states(WINDOWS[min(number, len(WINDOWS)) - 1], state)
    return _adapt_window(tuner, posteriors, state, number, states)


def _adapt_to_funnel(
    tuner: Tuner, number: int, among: Array, lengths: list[int], posteriors: Posteriors, state: TuningState
) -> TuningState:
    """Again, in windows that are long enough to fit scaling moves and to see what those leave."""
    *fitting, last = (draws * 4 // (3 * state.origin.shape[-1]) + 2 for draws in lengths)
    for states in fitting:
        state = _adapt_window(tuner, posteriors, state, number, states, among)
    state, window = _freeze(tuner, posteriors, state, last, among)
    return state._replace(steady=~np.zeros_like(state.steady), uncrossed=find_uncrossed(window))


def _freeze(
    tuner: Tuner, posteriors: Posteriors, before: TuningState, states: int, among: Array = _ALL
) -> tuple[TuningState, Window]:
    state, window = _sample_window(tuner, posteriors, before, states, among)
    kernel = tuner.frozen(state.kernel, window)
    return state._replace(kernel=kernel, diverged=before.diverged | state.diverged), window


def _count_states(of_eight_chains: int, state: TuningState) -> int:
    return int(max(12, round(of_eight_chains * (8 / state.origin.shape[-1]) ** 0.5)))


def _adapt_window(
    tuner: Tuner, posteriors: Posteriors, state: TuningState, number: int, states: int, among: Array = None
) -> TuningState:
    state, window = _sample_window(tuner, posteriors, state, states, among)
    with np.errstate(all="ignore"):
        kernel, steady = tuner.refit(state.kernel, window, number, posteriors.make_rng(number))
        old, new = (np.expand_dims(each, (-2, -1)) for each in (window.step_size, kernel.step_size))
        # A chain in a narrow place keeps its shorter step.
        steps = np.minimum(state.history.step_size / old, 1) * new
        history = state.history._replace(step_size=np.where(steps < new / 3, steps, new))
        return state._replace(history=history, kernel=kernel, steady=steady & ~window.drifting())


def _sample_window(
    tuner: Tuner, posteriors: Posteriors, state: TuningState, states: int, among: Array
) -> tuple[TuningState, Window]:
    """One that looks for funnels `among` some coordinates needs gradients, if only by differences."""
    walk = partial(walk_on, states, tuner.acceptance)
    state, window = posteriors.run_window(walk, states // 6, state, among is not None)
    window.candidates = _ALL if among is None else among
    diverged = window.history.diverging.any(axis=(-2, -1))
    return state._replace(windows=state.windows + 1, steps=state.steps + states, diverged=diverged), window


@np.errstate(all="ignore")
def near_mass(history: ChainHistory, metric: Metric) -> Array:
    """For each chain, by its density times the volume that it has to move in."""
    *many, unknowns, states, count = history.position.shape
    size = metric.scales().shape[-1]
    half = history.after(states // 2)
    if history.grad.size:
        moves, grad_changes = (
            (white(as_columns(np.diff(field, axis=-2))).reshape(*many, size, -1, count) ** 2).sum(axis=-2)
            for white, field in (
                (metric.whiten, history.position[..., :size, :, :]),
                (metric.whiten_grad, history.grad),
            )
        )
        volume = np.log(secant_widths(moves, grad_changes, np.ones(1), 3.0)).sum(axis=-2)
    else:
        volume = size * np.log(np.minimum(half.step_size.mean(axis=0) / np.median(half.step_size), 1))
    return holds_mass(half.logp.mean(axis=-2) + volume, unknowns)


def _evaluate(gradients: int, target: Target, state: ChainHistory, streams: Streams) -> ChainHistory:
    position = state.position[:, 0]
    logp, grad = target.both(position) if gradients else (target.logp(position), position[:0])
    return state._replace(logp=logp[None], grad=grad[:gradients, None])
