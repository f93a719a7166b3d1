"""Random-scan Gibbs sampling of exp(-beta x energy) on a finite space (Geman and Geman 1984)."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, Unpack

import numpy as np

from tallgrass.arguments import whole_number
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Code, JobOptions, Plan
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.mcmc import own_kernel
from tallgrass.mcmc.conclusion import conclude
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics import verdict
from tallgrass.mcmc.drawing import fix_layout
from tallgrass.mcmc.goal import Length, check_goal
from tallgrass.mcmc.layout import SUPERCHAINS, Variable, draws_cost, lay_out
from tallgrass.mcmc.own_kernel import State, Step, UsersFunction
from tallgrass.mcmc.samples import Samples
from tallgrass.mcmc.tuning.burn_in import burn_in
from tallgrass.streams import stream

Energy = Callable[[Array], Any]

_TRIED_STARTS = 256
# However few chains are asked for, this many burn in, so that the test can see something.
_LEAST_CHAINS = 8 * SUPERCHAINS


@operation(grows=("draws", "ess", "rhat", "max_draws"))
def gibbs(
    energy: Callable[..., Any],
    sites: int,
    levels: int = 2,
    beta: float = 1.0,
    init: Any = None,
    chains: int | None = None,
    draws: int | None = None,
    *,
    ess: float | None = None,
    rhat: float | None = None,
    max_draws: int | None = None,
    thin: int = 1,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> Plan[Samples]:
    """Draw from exp(-beta x energy) on a finite space, by random-scan Gibbs sampling.

    Args:
        energy: Takes x, chains by sites, and gives each chain's energy. Infinity forbids a state.
        sites: How many sites a state has.
        levels: A site takes the values from 0 to levels - 1.
        beta: The inverse temperature.
        init: A state to start from, or rows of several. By default, constant and random ones.
        chains: How many chains to run: 1,024, or with ess as many as suit it.
        draws: The draws kept from each chain, without ess: 500. A step has as many updates as sites.
        ess: As for sample: draw until every scalar has this effective sample size.
        rhat: As for sample.
        max_draws: As for sample.
        thin: Keep one step in this many.
        seed: Fixes all random numbers.
    """
    if not (isinstance(beta, Real) and math.isfinite(beta)):
        raise InputError(f"beta must be a finite number, not {beta!r}.")
    function, start = UsersFunction(energy, "energy"), None if init is None else np.asarray(init)
    length = Length.of_call(chains, draws, check_goal(ess, rhat, draws, max_draws), 2 * SUPERCHAINS)
    whole_number("sites", sites)
    whole_number("thin", thin)
    starts = choose_starts(energy, sites, whole_number("levels", levels, 2), start, seed)
    step = partial(_sweep, energy, levels, float(beta))
    return Plan(
        lambda run: _sample(run, energy, step, starts, length, thin, seed),
        cost=lambda: draws_cost({"x": Variable((sites + 1,))}, length.chains, length.likely_draws),
        arguments={"energy": function, "init": start, **length.describe()},
        open_arguments=length.list_open(),
        code=Code({"energy": energy}, "kernel"),
    )


def _sample(
    run: Run,
    energy: Energy,
    step: Step,
    starts: Array,
    length: Length,
    thin: int,
    seed: int,
) -> Samples:
    variables = {"x": Variable(starts.shape[1:], "int64", ("site",)), "energy": Variable()}
    layout, _ = fix_layout(run, lay_out(variables, length.chains), length)
    blocks = [
        {"x": starts[block % SUPERCHAINS], "energy": _energies(energy, starts)[block % SUPERCHAINS]}
        for block in lay_out(variables, max(layout.chains, _LEAST_CHAINS)).members()
    ]
    warm = burn_in(run, "rounds", partial(_burn, step, seed), None, blocks, _watched)
    everyone = {name: np.concatenate([block[name] for block in warm.blocks]) for name in variables}
    blocks = [{name: values[block] for name, values in everyone.items()} for block in layout.members()]
    problems = [] if warm.mixed else [verdict.unmixed_burn_in(warm.steps, 1, "gibbs")]
    # Superchains that all began at one state can't disagree, so then the chains are compared one by one.
    apart = len(np.unique(starts, axis=0)) > 1
    found = own_kernel.draw_by_steps(
        run, step, blocks, variables, layout, length, thin, seed, apart, problems
    )
    return conclude(run, *found, "gibbs", warm.steps)


def choose_starts(energy: Energy, sites: int, levels: int, init: Array | None, seed: int) -> Array:
    """A start for each superchain."""
    rng = stream(seed, "starts")
    # Constant states are the likeliest to be allowed, and to lie in separate modes.
    constant = np.repeat(
        np.unique(np.linspace(0, levels - 1, SUPERCHAINS // 2).astype(int))[:, None], sites, 1
    )
    tried = np.vstack([constant, rng.integers(levels, size=(_TRIED_STARTS, sites))])
    energies = _energies(energy, tried)
    if init is None:
        starts = tried[np.isfinite(energies)]
        if not len(starts):
            raise InputError(
                "The energy is infinite at every state that was tried. Pass an allowed one as init."
            )
    else:
        if init.ndim not in (1, 2) or init.shape[-1] != sites or not np.isin(init, np.arange(levels)).all():
            raise InputError(
                f"init must hold {sites:,} whole numbers from 0 to {levels - 1}, or rows of them."
            )
        starts = np.atleast_2d(init).astype(np.int64)
        if not np.isfinite(_energies(energy, starts)).all():
            raise InputError("The energy is infinite at init. Start from an allowed state.")
    return starts[np.arange(SUPERCHAINS) % len(starts)]


def _sweep(energy: Energy, levels: int, beta: float, state: State, rng: np.random.Generator) -> State:
    """As many updates as there are sites, each of a site that the chain picks at random."""
    x, current = state["x"], state["energy"]
    chains = np.arange(len(x))
    for _ in range(x.shape[1]):
        site = rng.integers(x.shape[1], size=len(x))
        old, energies = x[chains, site], [current]
        for shift in range(1, levels):
            x[chains, site] = (old + shift) % levels
            energies.append(_energies(energy, x))
        choices = np.array(energies)
        log_weights = np.where(choices < np.inf, -beta * np.where(choices < np.inf, choices, 0), -np.inf)
        totals = np.cumsum(np.exp(log_weights - log_weights.max(axis=0)), axis=0)
        chosen = (totals[:-1] <= rng.random(len(x)) * totals[-1]).sum(axis=0)
        x[chains, site], current = (old + chosen) % levels, choices[chosen, chains]
    return {"x": x, "energy": current}


def _energies(energy: Energy, x: Array) -> Array:
    values = np.asarray(energy(x.copy()))
    if values.shape != x.shape[:1] or values.dtype.kind not in "biuf":
        raise InputError(
            f"For x of shape {x.shape}, chains by sites, energy returned {values.dtype} of shape "
            f"{values.shape}. Return one real number for each chain: sum with axis=1."
        )
    if not (values > -np.inf).all():
        state = x[np.argmin(values > -np.inf)]
        raise InputError(f"The energy is NaN or -inf at {state}. Return +inf for a forbidden state.")
    return values.astype(float)


def _burn(
    step: Step, seed: int, _: None, taken: int, steps: int, item: tuple[int, State]
) -> tuple[State, float]:
    block_number, state = item
    return own_kernel.long_walk(step, state, (seed, "burn", block_number, taken), steps), 0.0


def _watched(block: State) -> Array:
    return np.vstack([block["x"].T, block["energy"]])
