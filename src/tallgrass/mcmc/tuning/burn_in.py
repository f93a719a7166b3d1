"""Superchains: groups of chains that share a start, run until the groups can't be told apart.

See Margossian and others (2024), "Nested R-hat".
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import fdtri

from tallgrass.engine.run import Run
from tallgrass.engine.streams import stream
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.layout import SUPERCHAINS, Layout
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.model_checks import check_unchanged
from tallgrass.mcmc.target import target_of
from tallgrass.mcmc.tuning.pilot import Tuner
from tallgrass.mcmc.tuning.window import Pilot
from tallgrass.mcmc.walk import Chains, Kernel
from tallgrass.store.records import record

# However few chains are asked for, this many burn in, so that the test can see something.
LEAST_CHAINS = 8 * SUPERCHAINS
_FIRST_ROUND = 16
_MOST_STEPS = 1024
_DIVERGENCES_ALLOWED = 2e-4
_MOST_SOFTENINGS = 3
# The share of the variance that the starts may still explain.
_MEMORY_ALLOWED = 0.005


@record
class BurnIn(NamedTuple):
    """`softened` holds the rate of divergences at each time that the kernel was made more careful."""

    blocks: list[Chains]
    kernel: Any
    steps: int
    softened: list[float]
    mixed: bool
    done: bool


def burn_in(run: Run, model: Model, tuner: Tuner, pilot: Pilot, layout: Layout, seed: int) -> BurnIn:
    """Rounds that each double the steps taken, until the test passes or the limit is reached."""

    def one_round(state: BurnIn) -> BurnIn:
        steps = max(_FIRST_ROUND, state.steps)
        walk = partial(_walk, model, state.kernel, layout, seed, state.steps, steps)
        blocks, rates = zip(*run.units("burn", walk, list(enumerate(state.blocks))), strict=True)
        rhat, mixed = _nested_rhat(blocks)
        run.report(rhat=rhat, divergences=round(float(np.sum(rates)) * steps * layout.block))
        state = state._replace(blocks=list(blocks), steps=state.steps + steps, mixed=mixed)
        rate = float(np.mean(rates))
        helps = not state.softened or rate < 0.8 * state.softened[-1]
        if rate > _DIVERGENCES_ALLOWED and helps and len(state.softened) < _MOST_SOFTENINGS:
            return state._replace(kernel=tuner.soften(state.kernel), softened=[*state.softened, rate])
        return state._replace(done=mixed)

    # The pilot's chains take the modes in turn, so its first few start a superchain in each.
    starts = np.arange(layout.lanes * layout.block).reshape(layout.lanes, -1) % SUPERCHAINS
    return run.iterate(
        "rounds",
        BurnIn([pilot.chains.take(block) for block in starts], pilot.kernel, 0, [], mixed=False, done=False),
        one_round,
        until=lambda state: state.done or state.steps >= _MOST_STEPS,
        limit=_MOST_STEPS,
    )


@np.errstate(all="ignore")
def _walk(
    model: Model, kernel: Kernel, layout: Layout, seed: int, taken: int, steps: int, item: tuple[int, Chains]
) -> tuple[Chains, float]:
    """The block after `steps` more steps, and about how many of them diverged."""
    lane, chains = item
    target = target_of(model)
    check_unchanged(target, chains.position, chains.logp)
    looks = min(_FIRST_ROUND, 1 << (layout.segment.bit_length() - 1))
    rng = stream(seed, "burn", lane, taken)
    chains, trace = target.walk(kernel, chains, rng, looks, steps // looks, layout.segment)
    return chains, float(trace.diverging.mean()) * looks / steps


@np.errstate(all="ignore")
def _nested_rhat(blocks: tuple[Chains, ...]) -> tuple[float, bool]:
    """The worst nested R-hat of the chains' present states, and whether chance explains it.

    With one draw from each of M chains a group, M (R-hat² - 1) has an F distribution at convergence.
    """
    values = np.hstack([np.vstack([block.position, block.logp]) for block in blocks])
    members = values.shape[1] // SUPERCHAINS
    values = values[:, : members * SUPERCHAINS]
    low, median, high = np.quantile(values, [0.1, 0.5, 0.9], axis=1, keepdims=True)
    # Bounded, so that heavy tails don't decide the test.
    bounded = np.tanh((values - median) / np.maximum(high - low, 1e-300))
    worst = max(_between_over_within(series, members).max() for series in (bounded, np.abs(bounded)))
    chance = fdtri(SUPERCHAINS - 1, SUPERCHAINS * (members - 1), 1 - 0.01 / len(values)) / members
    return float(np.sqrt(1 + worst)), bool(worst <= chance + _MEMORY_ALLOWED)


def _between_over_within(series: Array, members: int) -> Array:
    groups = series.reshape(len(series), members, SUPERCHAINS)
    ratio = groups.mean(axis=1).var(axis=1, ddof=1) / groups.var(axis=1, ddof=1).mean(axis=1)
    return np.nan_to_num(ratio, nan=0.0)
