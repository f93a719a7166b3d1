"""The first attempt at many fits at once: the warm-up of `sample` without its search for modes.

Each has its own metric, step size, windows and random numbers, and stops when it has enough.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.verdict import Circumstances
from tallgrass.mcmc.each.binding import CHAINS, Bound
from tallgrass.mcmc.each.judging import Fit, assessed, thinned
from tallgrass.mcmc.goal import Goal
from tallgrass.mcmc.kernels.base import Chains
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.targets.batched import Streams, Together, picked
from tallgrass.mcmc.tuning.hmc import GradientTuner
from tallgrass.mcmc.tuning.initial import Settlers, fallen
from tallgrass.mcmc.tuning.modes import Survey, holds_mass, refilled
from tallgrass.mcmc.tuning.schedule import LAST_WINDOW, WINDOWS, near_mass, refitted
from tallgrass.mcmc.tuning.starts import opposite_pairs
from tallgrass.mcmc.tuning.warm_up import Method
from tallgrass.mcmc.tuning.window import Walked, Window, walk_on

T = TypeVar("T")

# Half of the chains start as far out as scouts would.
_REACH = np.array([1, 1, 1, 1, 10, 10, 100, 100])
_HEATED = np.arange(CHAINS) < 2
# In standard deviations.
_FAR = 6


def attempted(
    alike: Sequence[Bound],
    centre: Array,
    rngs: Sequence[np.random.Generator],
    method: Method,
    goal: Goal,
    draws: int,
) -> list[tuple[Fit, Array] | None]:
    """Each fit and where its chains ended, or None where it takes the whole warm-up."""
    target, rng, tuner = Together([each.model for each in alike], CHAINS), Streams(rngs), method.tuner()
    assert isinstance(tuner, GradientTuner)
    found: list[tuple[Fit, Array] | None] = [None] * len(alike)
    position = centre + _REACH * np.array([opposite_pairs(len(centre), CHAINS, each) for each in rngs])
    going, settlers = _settled(target, position, _HEATED, rng)
    if not len(going):
        return found
    kernel, chains, steps = _tuned(target.among(going), tuner, settlers, rng.among(going))
    masses = settlers.log_masses()
    alone = ~_have_far_mass(target.among(going), kernel.metric, chains, masses, rng.among(going))
    going, kernel, chains, steps = picked((going, kernel, chains, steps), alone)
    seen, kept, thin = Circumstances(method.kernel, goal=goal.ess, acceptance=method.acceptance), None, 1
    while len(going):
        some = target.among(going)
        chains, more = some.walk(
            kernel, chains, rng.among(going), draws if kept is None else draws // 2, thin
        )
        kept = more if kept is None else thinned(kept, more)
        scalars = some.scalars(
            kept.position.swapaxes(1, 2).reshape(len(going), len(centre), -1), alike[0].names
        )
        each = assessed(alike[0], kept, scalars.reshape(len(going), -1, draws, CHAINS), thin, seen)
        goes_on = np.array([one.goes_on(goal) for one in each])
        for at in np.flatnonzero(~goes_on):
            fit = each[at].fit(alike[going[at]], goal, steps[at])
            found[going[at]] = None if fit.brief.problems else (fit, chains.position[at])
        going, kernel, chains, kept, steps = picked((going, kernel, chains, kept, steps), goes_on)
        thin *= 2
    return found


def _settled(target: Together, position: Array, heated: Array, rng: Streams) -> tuple[Array, Settlers]:
    """Of those that have a density at two starts or more, which it gives too."""
    logp, grad = target.both(position)
    is_finite = np.isfinite(logp) & np.isfinite(grad).all(axis=1)
    going = np.flatnonzero(is_finite.sum(axis=1) > 1)
    starts = Settlers.at(position, np.nan * position, np.tile(heated, (len(logp), 1))).weighed(logp, grad)
    if not len(going):
        return going, picked(starts, going)
    return going, fallen(
        target.among(going), _refilled(picked(starts, going), is_finite[going]), rng.among(going)
    )


def _tuned(
    target: Together, tuner: GradientTuner, settlers: Settlers, rng: Streams
) -> tuple[Any, Chains, Array]:
    """Also gives the steps that each took."""
    count, size, _ = settlers.position.shape
    settlers = _refilled(settlers, holds_mass(settlers.log_masses(), size))
    widths = np.median(settlers.widths, axis=-1, keepdims=True)
    kernel = jax.tree.map(lambda *each: np.array(each), *(tuner.begin(Metric(each), each) for each in widths))
    none = np.zeros((count, 1, CHAINS))
    position, logp, grad = (each[..., None, :] for each in settlers[:3])
    last = Walked(position, logp, grad, none + kernel.step_size[:, None, None], none, none, none)
    (least, most), going, steps = tuner.windows(size), np.arange(count), np.zeros(count, int)
    diverged = np.zeros(count, bool)
    for number in range(1, most + 1):
        states, own = WINDOWS[min(number, len(WINDOWS)) - 1], picked(kernel, going)
        window = _window(target.among(going), tuner, own, picked(last, going), states, rng.among(going))
        steps[going] += states
        diverged[going] = window.walked.diverging.any(axis=(1, 2))
        *after, steady = refitted(tuner, own, window.walked.after(-1), window, number, rng.among(going))
        kernel, last = _put((kernel, last), going, tuple(after))
        if not len(going := going[~steady | (number < least)]):
            break
    window = _window(target, tuner, kernel, last, LAST_WINDOW, rng)
    kernel, careful = tuner.frozen(kernel, window), diverged | window.walked.diverging.any(axis=(1, 2))
    kernel = _put(kernel, careful, tuner.softened(picked(kernel, careful)))
    return kernel, window.walked.last(), steps + LAST_WINDOW


def _window(
    target: Together, tuner: GradientTuner, kernel: Any, last: Walked, states: int, rng: Any
) -> Window:
    walked = walk_on(kernel, states, tuner.acceptance, target, last, lambda leg: rng).after(states // 6)
    return Window(_refilled(walked, near_mass(walked, kernel.metric)), np.zeros(CHAINS, int))


def _have_far_mass(
    target: Together, metric: Metric, chains: Chains, log_masses: Array, rng: Streams
) -> Array:
    """By a look along rays in each posterior's own units. Where one rises again, chains are sent to see."""
    centres, widths = chains.position.mean(axis=-1, keepdims=True), metric.scales()[..., None]
    rays, points = zip(*map(Survey.layout, centres, widths, [CHAINS] * len(widths), rng.each), strict=True)
    heights = target.both(np.array(points))[0].reshape(len(widths), CHAINS, -1)
    heights = np.where(np.isfinite(heights), heights, -np.inf)
    surveys = list(map(Survey, centres, rays, heights))
    found = np.array([each.shelf() is not None for each in surveys])
    if len(rising := np.flatnonzero((np.diff(heights) > 1).any(axis=(1, 2)))):
        outposts = np.array([surveys[at].outposts() for at in rising])
        going, sent = _settled(target.among(rising), outposts, np.zeros(CHAINS, bool), rng.among(rising))
        own = rising[going]
        is_far = np.abs(picked(metric, own).whiten(sent.position - centres[own])).max(axis=1) > _FAR
        holds = holds_mass(np.hstack([sent.log_masses(), log_masses[own]]), centres.shape[1])[:, :CHAINS]
        found[own] |= (is_far & holds).any(axis=1)
    return found


def _refilled(chains: Any, kept: Array) -> Any:
    """With the chains that are not kept replaced by copies of others."""
    source = np.array([np.arange(CHAINS) if each.all() else refilled(each) for each in kept])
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
