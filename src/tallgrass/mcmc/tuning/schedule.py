"""The pilot: up to 32 chains that find the posterior, and tune one kernel for all."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import take
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.targets.base import Target
from tallgrass.mcmc.tuning.blocks import Lanes, Streams
from tallgrass.mcmc.tuning.funnels import add_differences
from tallgrass.mcmc.tuning.hmc import GradientTuner
from tallgrass.mcmc.tuning.lbfgs import secant_widths
from tallgrass.mcmc.tuning.metropolis import LeapTuner
from tallgrass.mcmc.tuning.modes import (
    Peak,
    holds_mass,
    refilled,
)
from tallgrass.mcmc.tuning.window import Walked, Window, as_columns, walk_on
from tallgrass.streams import stream

# The states of each of eight chains in successive windows. More chains take fewer.
WINDOWS = (12, 16, 24, 32, 48)
LAST_WINDOW = 16

Tuner = GradientTuner | LeapTuner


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


@record("mcmc.Piloted")
class Piloted(NamedTuple):
    """The pilot between two windows. `evaluations` and `steps` are those of the windows so far."""

    walked: Walked
    origin: Array
    kernel: Any
    windows: int = 0
    steps: int = 0
    evaluations: int = 0
    steady: bool = False
    diverged: bool = False


def tuned(lanes: Lanes, tuner: Tuner, tuning: Tuning, is_reused: bool) -> Piloted:
    """Adapt window by window until the metric and the chains are steady, and then fit the last step size."""
    size, count = tuning.position.shape
    kernel = tuner.begin(tuning.metric, tuning.position.mean(axis=1, keepdims=True))
    none = np.zeros((1, count))
    first = Walked(tuning.position[:, None], none, none[:0, None], none + kernel.step_size, none, none, none)
    first = lanes.each("weigh", partial(_weighed, isinstance(tuner, GradientTuner)), first)
    least, most = (1, tuner.windows(size)[1]) if is_reused else tuner.windows(size)
    pilot = lanes.run.loop(
        "tuning",
        Piloted(first, tuning.origin, kernel),
        partial(_adapted, lanes, tuner),
        until=lambda pilot: pilot.steady and pilot.windows >= least,
        limit=most,
    )
    diverged = pilot.diverged
    pilot, window = _walked(lanes, tuner, pilot, LAST_WINDOW)
    pilot = pilot._replace(diverged=diverged or pilot.diverged)
    lanes.evaluations += pilot.evaluations
    # The modes in turn, so that the first few chains show them all.
    turns = np.argsort(
        [np.sum(pilot.origin[:at] == mode) for at, mode in enumerate(pilot.origin)], kind="stable"
    )
    return pilot._replace(
        walked=take(pilot.walked, turns),
        origin=pilot.origin[turns],
        kernel=tuner.frozen(pilot.kernel, window),
    )


@np.errstate(all="ignore")
def refitted(
    tuner: Tuner, kernel: Any, last: Walked, window: Window, number: int, rng: Any
) -> tuple[Any, Walked, Array]:
    """The kernel and the chains for the next window, and whether they are steady."""
    kernel, steady = tuner.refitted(kernel, window, number, rng)
    old, new = (np.expand_dims(each, (-2, -1)) for each in (window.step_size, kernel.step_size))
    # A chain in a narrow place keeps its shorter step.
    steps = np.minimum(last.step_size / old, 1) * new
    return kernel, last._replace(step_size=np.where(steps < new / 3, steps, new)), steady & ~window.drifting()


def _adapted(lanes: Lanes, tuner: Tuner, pilot: Piloted) -> Piloted:
    pilot, window = _walked(lanes, tuner, pilot, WINDOWS[min(pilot.windows, len(WINDOWS) - 1)])
    rng = stream(lanes.seed, "metric", pilot.windows)
    kernel, walked, steady = refitted(tuner, pilot.kernel, pilot.walked, window, pilot.windows, rng)
    lanes.run.report(step_size=kernel.step_size, log_density=np.median(pilot.walked.logp))
    return pilot._replace(walked=walked, kernel=kernel, steady=bool(steady))


def _walked(lanes: Lanes, tuner: Tuner, pilot: Piloted, states: int) -> tuple[Piloted, Window]:
    """One window. A chain that it shows to be where no mass is gives way to a copy of another."""
    own = Lanes(lanes.run, lanes.model, lanes.width, lanes.count, lanes.seed)
    states = max(12, round(states * (8 / len(pilot.origin)) ** 0.5))
    walk = partial(walk_on, pilot.kernel, states, tuner.acceptance)
    walked: Walked = own.each("window", walk, pilot.walked, pilot.windows).after(states // 6)
    kept = near_mass(walked, pilot.kernel.metric)
    window = Window(take(walked, np.flatnonzero(kept)), pilot.origin[kept])
    if isinstance(tuner, LeapTuner):
        window = add_differences(window, partial(own.heights, "differences"))
    source = refilled(kept)
    after = pilot._replace(
        walked=take(walked.after(-1), source),
        origin=pilot.origin[source],
        windows=pilot.windows + 1,
        steps=pilot.steps + states,
        evaluations=pilot.evaluations + own.evaluations,
        diverged=bool(walked.diverging[:, kept].any()),
    )
    return after, window


@np.errstate(all="ignore")
def near_mass(walked: Walked, metric: Metric) -> Array:
    """For each chain, by its density times the volume that it has to move in."""
    *many, size, states, count = walked.position.shape
    half = walked.after(states // 2)
    if walked.grad.size:
        moves, bends = (
            (white(as_columns(np.diff(field, axis=-2))).reshape(*many, size, -1, count) ** 2).sum(axis=-2)
            for white, field in ((metric.whiten, walked.position), (metric.pull, walked.grad))
        )
        volume = np.log(secant_widths(moves, bends, np.ones(1), 3.0)).sum(axis=-2)
    else:
        volume = size * np.log(np.minimum(half.step_size.mean(axis=0) / np.median(half.step_size), 1))
    return holds_mass(half.logp.mean(axis=-2) + volume, size)


def _weighed(by_gradient: bool, target: Target, state: Walked, streams: Streams) -> Walked:
    position = state.position[:, 0]
    logp, grad = target.both(position) if by_gradient else (target.logp(position), position[:0])
    return state._replace(logp=logp[None], grad=grad[:, None])
