"""Superchains: groups of chains that share a start, run until the groups can't be told apart.

See Margossian and others (2024), "Nested R-hat".
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import fdtri

from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.layout import SUPERCHAINS

# Few chains take more steps to show their divergences.
_FIRST_ROUND, _FIRST_ROUND_OF_FEW = 16, 32
_MOST_STEPS = 1024
_DIVERGENCES_ALLOWED = 2e-4
_MOST_SOFTENINGS = 3
# So many divergences, so late, fail the verdict however long the burn-in goes on.
_HOPELESS_DIVERGENCES, _HOPELESS_STEPS = 0.02, 64
# The share of the variance that the starts may still explain.
_MEMORY_ALLOWED = 0.005

# (kernel, steps taken, steps to take, (block, chains)) -> (chains, the share of steps that diverged, and
# perhaps its evaluations)
Walk = Callable[[Any, int, int, tuple[int, Any]], tuple[Any, ...]]


@record("mcmc.BurnIn")
class BurnIn(NamedTuple):
    """`softened` holds the rate of divergences at each time that the kernel was made more careful."""

    blocks: list[Any]
    kernel: Any
    steps: int
    softened: list[float]
    mixed: bool
    done: bool
    evaluations: int = 0


def burn_in(
    run: Run,
    name: str,
    walk: Walk,
    kernel: Any,
    blocks: list[Any],
    watched: Callable[[Any], Array] | None,
    soften: Callable[[Any], Any] | None = None,
) -> BurnIn:
    """Rounds that each double the steps taken, until the test passes or the limit is reached.

    `watched(block)` gives the quantities to test, one chain in each column. Chains that share no start need
    no test, and only try the kernel out.
    """

    def one_round(state: BurnIn) -> BurnIn:
        steps = max(_FIRST_ROUND if watched else _FIRST_ROUND_OF_FEW, state.steps)
        further = partial(walk, state.kernel, state.steps, steps)
        blocks, rates, *counts = zip(*run.map("burn", further, list(enumerate(state.blocks))), strict=True)
        rate, mixed = float(np.mean(rates)), True
        if watched:
            values = np.hstack(list(map(watched, blocks)), dtype=float)
            rhat, mixed = _nested_rhat(values)
            run.report(
                ("step of the burn-in", state.steps + steps),
                rhat=rhat,
                divergences=round(rate * steps * values.shape[1]),
            )
        evaluations = state.evaluations + int(np.sum(counts))
        state = state._replace(
            blocks=list(blocks), steps=state.steps + steps, mixed=mixed, evaluations=evaluations
        )
        helps = not state.softened or rate < 0.8 * state.softened[-1]
        if soften and rate > _DIVERGENCES_ALLOWED and helps and len(state.softened) < _MOST_SOFTENINGS:
            return state._replace(kernel=soften(state.kernel), softened=[*state.softened, rate])
        return state._replace(done=mixed or (rate > _HOPELESS_DIVERGENCES and state.steps >= _HOPELESS_STEPS))

    return run.loop(
        name,
        BurnIn(blocks, kernel, 0, [], mixed=False, done=False),
        one_round,
        until=lambda state: state.done or state.steps >= _MOST_STEPS,
        limit=_MOST_STEPS,
    )


@np.errstate(all="ignore")
def _nested_rhat(values: Array) -> tuple[float, bool]:
    """The worst nested R-hat of the chains' present states, and whether chance explains it.

    With one draw from each of M chains a group, M (R-hat² - 1) has an F distribution at convergence.
    """
    members = values.shape[1] // SUPERCHAINS
    values = values[:, : members * SUPERCHAINS]
    low, median, high = np.quantile(values, [0.1, 0.5, 0.9], axis=1, keepdims=True)
    # Bounded, so that heavy tails don't decide the test.
    bounded = np.tanh((values - median) / np.maximum(high - low, 1e-300))
    worst = max(_between_over_within(series, members).max() for series in (bounded, np.abs(bounded)))
    probability = fdtri(SUPERCHAINS - 1, SUPERCHAINS * (members - 1), 1 - 0.01 / len(values)) / members
    return float(np.sqrt(1 + worst)), bool(worst <= probability + _MEMORY_ALLOWED)


def _between_over_within(series: Array, members: int) -> Array:
    groups = series.reshape(len(series), members, SUPERCHAINS)
    ratio = groups.mean(axis=1).var(axis=1, ddof=1) / groups.var(axis=1, ddof=1).mean(axis=1)
    # Where all values agree but for rounding, the ratio is one of rounding errors.
    return np.where(np.ptp(series, axis=1) > 1e-12, np.nan_to_num(ratio, nan=0.0), 0.0)
