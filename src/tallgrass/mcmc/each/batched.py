"""The first attempt at many fits at once: the warm-up of `sample` without its search for modes.

Each has its own metric, step size, windows and random numbers, and stops when it has enough.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.verdict import Circumstances
from tallgrass.mcmc.each.binding import CHAINS, Variant
from tallgrass.mcmc.each.judging import Fit, assess, thin_and_join
from tallgrass.mcmc.goal import Goal
from tallgrass.mcmc.kernels.base import Chains
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.targets.batched import BatchedTarget, Streams, pick
from tallgrass.mcmc.tuning.hmc import GradientTuner
from tallgrass.mcmc.tuning.initial import InitialChains, follow_gradient
from tallgrass.mcmc.tuning.modes import Rays, holds_mass, refill
from tallgrass.mcmc.tuning.schedule import Step, TuningState, Walk, adapt, near_mass
from tallgrass.mcmc.tuning.starts import opposite_pairs
from tallgrass.mcmc.tuning.warm_up import Method
from tallgrass.mcmc.tuning.window import ChainHistory, Window

T = TypeVar("T")

# Half of the chains start as far out as the searches for modes do.
_REACH = np.array([1, 1, 1, 1, 10, 10, 100, 100])
_HEATED = np.arange(CHAINS) < 2
# In standard deviations.
_FAR = 6


def fit_batch(
    alike: Sequence[Variant],
    centre: Array,
    rngs: Sequence[np.random.Generator],
    method: Method,
    goal: Goal,
    draws: int,
) -> list[tuple[Fit, Array] | None]:
    """Each fit and where its chains ended, or None where it takes the whole warm-up."""
    target, rng, tuner = BatchedTarget([each.model for each in alike], CHAINS), Streams(rngs), method.tuner()
    assert isinstance(tuner, GradientTuner)
    found: list[tuple[Fit, Array] | None] = [None] * len(alike)
    position = centre + _REACH * np.array([opposite_pairs(len(centre), CHAINS, each) for each in rngs])
    going, initial = _place_chains(target, position, _HEATED, rng)
    if not len(going):
        return found
    kernel, chains, steps, is_crossed = _tune(target.among(going), tuner, initial, rng.among(going))
    masses = initial.log_masses()
    alone = ~_have_far_mass(target.among(going), kernel.metric, chains, masses, rng.among(going))
    going, kernel, chains, steps = pick((going, kernel, chains, steps), alone & is_crossed)
    seen, kept, thin = Circumstances(method.kernel, goal=goal.ess, acceptance=method.acceptance), None, 1
    while len(going):
        some = target.among(going)
        chains, more = some.walk(
            kernel, chains, rng.among(going), draws if kept is None else draws // 2, thin
        )
        kept = more if kept is None else thin_and_join(kept, more)
        scalars = some.scalars(
            kept.position.swapaxes(1, 2).reshape(len(going), len(centre), -1), alike[0].names
        )
        each = assess(alike[0], kept, scalars.reshape(len(going), -1, draws, CHAINS), thin, seen)
        goes_on = np.array([one.goes_on(goal) for one in each])
        for at in np.flatnonzero(~goes_on):
            fit = each[at].fit(alike[going[at]], goal, steps[at])
            found[going[at]] = None if fit.brief.problems else (fit, chains.position[at])
        going, kernel, chains, kept, steps = pick((going, kernel, chains, kept, steps), goes_on)
        thin *= 2
    return found


def _place_chains(
    target: BatchedTarget, position: Array, heated: Array, rng: Streams
) -> tuple[Array, InitialChains]:
    """Of those that have a density at two starts or more, which it gives too."""
    logp, grad = target.both(position)
    is_finite = np.isfinite(logp) & np.isfinite(grad).all(axis=1)
    going = np.flatnonzero(is_finite.sum(axis=1) > 1)
    starts = InitialChains.at(position, np.nan * position, np.tile(heated, (len(logp), 1))).with_density(
        logp, grad
    )
    if not len(going):
        return going, pick(starts, going)
    return going, follow_gradient(
        target.among(going), _refill(pick(starts, going), is_finite[going]), rng.among(going)
    )


def _tune(
    target: BatchedTarget, tuner: GradientTuner, initial: InitialChains, rng: Streams
) -> tuple[Any, Chains, Array, Array]:
    """Also gives the steps that each took, and whether its moves cross any funnel that it has."""
    count, size, _ = initial.position.shape
    initial = _refill(initial, holds_mass(initial.log_masses(), size))
    widths = np.median(initial.widths, axis=-1, keepdims=True)
    kernel = jax.tree.map(lambda *each: np.array(each), *(tuner.begin(Metric(each), each) for each in widths))
    none = np.zeros((count, 1, CHAINS))
    position, logp, grad = (each[..., None, :] for each in initial[:3])
    last = ChainHistory(position, logp, grad, none + kernel.step_size[:, None, None], none, none, none)
    zeros, falses = np.zeros(count, int), np.zeros(count, bool)
    state = TuningState(
        last, np.zeros((count, CHAINS), int), kernel, zeros, zeros, zeros, falses, falses, zeros - 1
    )
    state = adapt(_Batch(target, rng), tuner, state, *tuner.windows(size))
    kernel = _put(state.kernel, state.diverged, tuner.softened(pick(state.kernel, state.diverged)))
    return kernel, state.history.last(), state.steps, state.uncrossed < 0


class _Batch(NamedTuple):
    target: BatchedTarget
    rng: Streams

    def run_window(
        self, walk: Walk, skipped: int, state: TuningState, needs_gradients: bool
    ) -> tuple[TuningState, Window]:
        rng: Any = self.rng
        history = walk(state.kernel, self.target, state.history, lambda interval: rng).after(skipped)
        history = _refill(history, near_mass(history, state.kernel.metric))
        return state._replace(history=history.after(-1)), Window(history, np.zeros(CHAINS, int))

    def make_rng(self, window: int) -> Streams:
        return self.rng

    def repeat(self, name: str, step: Step, state: TuningState, least: int, most: int) -> TuningState:
        for number in range(most):
            if len(going := np.flatnonzero(~state.steady | (number < least))):
                some = _Batch(self.target.among(going), self.rng.among(going))
                state = _put(state, going, step(some, pick(state, going)))
        return state


def _have_far_mass(
    target: BatchedTarget, metric: Metric, chains: Chains, log_masses: Array, rng: Streams
) -> Array:
    """By a look along rays in each posterior's own units. Where one rises again, chains are sent to see."""
    centres, widths = chains.position.mean(axis=-1, keepdims=True), metric.scales()[..., None]
    rays, points = zip(*map(Rays.layout, centres, widths, [CHAINS] * len(widths), rng.each), strict=True)
    logps = target.both(np.array(points))[0].reshape(len(widths), CHAINS, -1)
    logps = np.where(np.isfinite(logps), logps, -np.inf)
    probes = list(map(Rays, centres, rays, logps))
    found = np.array([each.plateau() is not None for each in probes])
    if len(rising := np.flatnonzero((np.diff(logps) > 1).any(axis=(1, 2)))):
        starts = np.array([probes[at].choose_starts() for at in rising])
        going, sent = _place_chains(target.among(rising), starts, np.zeros(CHAINS, bool), rng.among(rising))
        own = rising[going]
        is_far = np.abs(pick(metric, own).whiten(sent.position - centres[own])).max(axis=1) > _FAR
        holds = holds_mass(np.hstack([sent.log_masses(), log_masses[own]]), centres.shape[1])[:, :CHAINS]
        found[own] |= (is_far & holds).any(axis=1)
    return found


def _refill(chains: Any, kept: Array) -> Any:
    """With the chains that are not kept replaced by copies of others."""
    source = np.array([np.arange(CHAINS) if each.all() else refill(each) for each in kept])
    return type(chains)(
        *(
            np.take_along_axis(each, np.expand_dims(source, tuple(range(1, each.ndim - 1))), -1)
            for each in chains
        )
    )


def _put(tree: T, chosen: Array, values: T) -> T:
    def put(old: Array, new: Array) -> Array:
        (changed := old.copy())[chosen] = new
        return changed

    found: T = jax.tree.map(put, tree, values)
    return found
