"""Windowed adaptation: up to 32 chains tune one kernel for all."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import take
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.targets.base import Target
from tallgrass.mcmc.tuning.blocks import BlockMap, Streams
from tallgrass.mcmc.tuning.funnels import add_differences
from tallgrass.mcmc.tuning.hmc import GradientTuner
from tallgrass.mcmc.tuning.lbfgs import secant_widths
from tallgrass.mcmc.tuning.metropolis import MetropolisTuner
from tallgrass.mcmc.tuning.modes import (
    Peak,
    holds_mass,
    refill,
)
from tallgrass.mcmc.tuning.window import History, Window, as_columns, walk_on
from tallgrass.streams import stream

# The states of each of eight chains in successive windows. More chains take fewer.
WINDOWS = (12, 16, 24, 32, 48)
LAST_WINDOW = 16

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
    """The adaptation between two windows. `evaluations` and `steps` are those of the windows so far."""

    history: History
    origin: Array
    kernel: Any
    windows: int = 0
    steps: int = 0
    evaluations: int = 0
    steady: bool = False
    diverged: bool = False


def tune(tasks: BlockMap, tuner: Tuner, tuning: Tuning, is_reused: bool) -> TuningState:
    """Adapt window by window until the metric and the chains are steady, and then fit the last step size."""
    size, count = tuning.position.shape
    kernel = tuner.begin(tuning.metric, tuning.position.mean(axis=1, keepdims=True))
    none = np.zeros((1, count))
    first = History(tuning.position[:, None], none, none[:0, None], none + kernel.step_size, none, none, none)
    first = tasks.each("weigh", partial(_evaluate, isinstance(tuner, GradientTuner)), first)
    least, most = (1, tuner.windows(size)[1]) if is_reused else tuner.windows(size)
    state = tasks.run.loop(
        "tuning",
        TuningState(first, tuning.origin, kernel),
        partial(_adapt_window, tasks, tuner),
        until=lambda state: state.steady and state.windows >= least,
        limit=most,
    )
    diverged = state.diverged
    state, window = _run_window(tasks, tuner, state, LAST_WINDOW)
    state = state._replace(diverged=diverged or state.diverged)
    tasks.evaluations += state.evaluations
    # The modes in turn, so that the first few chains show them all.
    turns = np.argsort(
        [np.sum(state.origin[:at] == mode) for at, mode in enumerate(state.origin)], kind="stable"
    )
    return state._replace(
        history=take(state.history, turns),
        origin=state.origin[turns],
        kernel=tuner.frozen(state.kernel, window),
    )


@np.errstate(all="ignore")
def refit(
    tuner: Tuner, kernel: Any, last: History, window: Window, number: int, rng: Any
) -> tuple[Any, History, Array]:
    """The kernel and the chains for the next window, and whether they are steady."""
    kernel, steady = tuner.refit(kernel, window, number, rng)
    old, new = (np.expand_dims(each, (-2, -1)) for each in (window.step_size, kernel.step_size))
    # A chain in a narrow place keeps its shorter step.
    steps = np.minimum(last.step_size / old, 1) * new
    return kernel, last._replace(step_size=np.where(steps < new / 3, steps, new)), steady & ~window.drifting()


def _adapt_window(tasks: BlockMap, tuner: Tuner, state: TuningState) -> TuningState:
    state, window = _run_window(tasks, tuner, state, WINDOWS[min(state.windows, len(WINDOWS) - 1)])
    rng = stream(tasks.seed, "metric", state.windows)
    kernel, history, steady = refit(tuner, state.kernel, state.history, window, state.windows, rng)
    tasks.run.report(step_size=kernel.step_size, log_density=np.median(state.history.logp))
    return state._replace(history=history, kernel=kernel, steady=bool(steady))


def _run_window(tasks: BlockMap, tuner: Tuner, state: TuningState, states: int) -> tuple[TuningState, Window]:
    """One window. A chain that it shows to be where no mass is gives way to a copy of another."""
    own = BlockMap(tasks.run, tasks.model, tasks.width, tasks.count, tasks.seed)
    states = max(12, round(states * (8 / len(state.origin)) ** 0.5))
    walk = partial(walk_on, state.kernel, states, tuner.acceptance)
    history: History = own.each("window", walk, state.history, state.windows).after(states // 6)
    kept = near_mass(history, state.kernel.metric)
    window = Window(take(history, np.flatnonzero(kept)), state.origin[kept])
    if isinstance(tuner, MetropolisTuner):
        window = add_differences(window, partial(own.logps, "differences"))
    source = refill(kept)
    after = state._replace(
        history=take(history.after(-1), source),
        origin=state.origin[source],
        windows=state.windows + 1,
        steps=state.steps + states,
        evaluations=state.evaluations + own.evaluations,
        diverged=bool(history.diverging[:, kept].any()),
    )
    return after, window


@np.errstate(all="ignore")
def near_mass(history: History, metric: Metric) -> Array:
    """For each chain, by its density times the volume that it has to move in."""
    *many, size, states, count = history.position.shape
    half = history.after(states // 2)
    if history.grad.size:
        moves, grad_changes = (
            (white(as_columns(np.diff(field, axis=-2))).reshape(*many, size, -1, count) ** 2).sum(axis=-2)
            for white, field in ((metric.whiten, history.position), (metric.whiten_grad, history.grad))
        )
        volume = np.log(secant_widths(moves, grad_changes, np.ones(1), 3.0)).sum(axis=-2)
    else:
        volume = size * np.log(np.minimum(half.step_size.mean(axis=0) / np.median(half.step_size), 1))
    return holds_mass(half.logp.mean(axis=-2) + volume, size)


def _evaluate(by_gradient: bool, target: Target, state: History, streams: Streams) -> History:
    position = state.position[:, 0]
    logp, grad = target.both(position) if by_gradient else (target.logp(position), position[:0])
    return state._replace(logp=logp[None], grad=grad[:, None])
