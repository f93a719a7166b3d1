"""Sampling a model: the pilot, the burn-in, the draws, and their summary."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np

from tallgrass.arguments import whole_number
from tallgrass.engine.arrays import write_segments
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.engine.run import Run
from tallgrass.engine.streams import stream
from tallgrass.errors import InputError
from tallgrass.mcmc.conclusion import conclude
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics import verdict
from tallgrass.mcmc.layout import POSTERIOR, STATS, SUPERCHAINS, Layout, Variable, draws_cost, lay_out
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.model_checks import check_density, check_gradient
from tallgrass.mcmc.programs.further import further_groups
from tallgrass.mcmc.samples import Samples, in_group
from tallgrass.mcmc.space import Space
from tallgrass.mcmc.target import check_unchanged, long_walk, target_of
from tallgrass.mcmc.tuning.burn_in import LEAST_CHAINS, burn_in
from tallgrass.mcmc.tuning.pilot import run_pilot, tuner_of
from tallgrass.mcmc.tuning.starts import given_starts, near_starts, spread_out
from tallgrass.mcmc.walk import EVENTS, Kernel, side_by_side, take

_STATS = {"lp": Variable(), "diverging": Variable(dtype="bool"), "nan_density": Variable(dtype="bool")}


class _Settings(NamedTuple):
    chains: int
    draws: int
    kernel: str
    thin: int
    predictive: int
    log_likelihood: int
    seed: int


@operation(grows=("draws", "predictive", "log_likelihood"))
def sample(
    model: Model,
    chains: int = 1024,
    draws: int = 500,
    kernel: Literal["auto", "hmc", "metropolis", "slice", "tempering"] = "auto",
    init: Any = None,
    thin: int = 1,
    seed: int = 0,
    *,
    predictive: int = 0,
    log_likelihood: int = 0,
    device: Literal["cpu", "cuda"] = "cpu",
    **job: Unpack[JobOptions],
) -> Plan[Samples]:
    """Draw from a model's posterior with many independent chains, and judge whether they converged.

    Args:
        model: The density and its parameters.
        chains: How many chains to run.
        draws: The draws kept from each chain. A larger number on the same out extends the run.
        kernel: "auto" is "hmc" where the model has a gradient, and else "metropolis". "tempering" crosses
            between separate modes.
        init: Where the search for modes starts: a dict of values on the constrained scale, of one point or
            of several along a leading axis. By default the starts are spread widely.
        thin: Keep one step in this many.
        seed: Fixes all random numbers.
        predictive: For a NumPyro or PyMC model, how many draws get predictive values; True is 4,000.
            It may be added or raised in a later call on the same out.
        log_likelihood: The same for the log-likelihood of each observation.
        device: Where the chains of a JAX, NumPyro or PyMC model run.
    """
    if not isinstance(model, Model):
        raise InputError(f"model must be a tg.Model(logp, params), not a {type(model).__name__}.")
    if kernel == "hmc" and not model._has_grad:
        raise InputError('kernel="hmc" needs a gradient. Give the model grad, or use Model.from_jax.')
    if (predictive or log_likelihood) and not (model._program and model._program.observed):
        raise InputError(
            "predictive and log_likelihood need a NumPyro or PyMC model with observed variables."
        )
    settings = _Settings(
        whole_number("chains", chains),
        whole_number("draws", draws),
        ("hmc" if model._has_grad else "metropolis") if kernel == "auto" else kernel,
        whole_number("thin", thin),
        _further_draws("predictive", predictive),
        _further_draws("log_likelihood", log_likelihood),
        int(seed),
    )
    placed = model._on(device) if device == "cuda" else model
    if device == "cuda" and job.get("client") is None:  # Else the workers may have what this machine lacks.
        from tallgrass.mcmc.device_target import device_of

        device_of(device)
    free = None if init is None else _free_init(model, init)
    return Plan(
        partial(_sampled, placed, _checked_starts(model, free, seed), settings),
        cost=lambda: draws_cost(model._variables, chains, draws),
        arguments=settings._asdict() | {"model": placed, "init": free},
        code={"model": model},
        code_name="model",
        identified=partial(_traced, model) if model._jax_key else None,
        probe=lambda samples: require_same_model(model, samples._witness),
    )


def _further_draws(name: str, count: int) -> int:
    return 4000 if count is True else whole_number(name, count or 0, 0)


def _free_init(model: Model, init: Any) -> Array:
    """Positions on the free scale, one in each column."""
    program = model._program
    if program is None:
        return Space(model.params).unconstrain(init)
    if not isinstance(init, Mapping) or init.keys() - program.variables.keys():
        raise InputError(f"init must be a dict with values for some of {', '.join(program.variables)}.")
    return Space(model.params).unconstrain(program.unconstrain(init))


def _traced(model: Model) -> Mapping[str, object]:
    from tallgrass.mcmc.traced import traced

    return traced(model)


def _sampled(model: Model, tried: Array, settings: _Settings, run: Run) -> Samples:
    chains, draws, kernel, thin, predictive, log_likelihood, seed = settings
    tuner, batched = tuner_of(kernel, model), model.vectorized or model._jax_key is not None
    pilot = run_pilot(run, model, tuner, tried, seed)
    witness = (pilot.chains.position, pilot.chains.logp)
    require_same_model(model, witness)

    layout = lay_out(model._variables, max(chains, LEAST_CHAINS), batched, bool(model._device))
    # The pilot's chains take the modes in turn, so its first few start a superchain in each.
    starts = [take(pilot.chains, block % SUPERCHAINS) for block in layout.members()]
    warm = burn_in(run, partial(_burn, model, layout.leg, seed), pilot.kernel, starts, _watched, tuner.soften)

    everyone, layout = (
        side_by_side(warm.blocks),
        lay_out(model._variables, chains, batched, bool(model._device)),
    )
    stats = _STATS | ({"round_trips": Variable(dtype="int32")} if kernel == "tempering" else {})
    arrays = write_segments(
        run,
        "chains",
        partial(_segment, model, warm.kernel, stats, layout, thin, seed),
        [take(everyone, block) for block in layout.members()],
        [*layout.specs(POSTERIOR, model._variables, draws), *layout.specs(STATS, stats, draws)],
    )
    program, further = model._program, None
    if program is not None:
        posterior = in_group(arrays, POSTERIOR)
        further = partial(further_groups, run, program, posterior, predictive, log_likelihood, seed)
    return conclude(
        run,
        arrays,
        kernel,
        warm.steps,
        [] if warm.mixed else [verdict.unmixed_burn_in(warm.steps, int(pilot.origin.max()) + 1, kernel)],
        witness=witness,
        coords=program.coords if program else {},
        further=further,
    )


@np.errstate(all="ignore")
def require_same_model(model: Model, witness: tuple[Array, Array] | None) -> None:
    if witness is not None:
        check_unchanged(target_of(model), *witness)


@np.errstate(all="ignore")
def _checked_starts(model: Model, init: Array | None, seed: int) -> Array:
    """The starts of the search, once the model has passed its checks at the tamest of them."""
    target, rng = target_of(model), stream(seed, "starts")
    tame = near_starts(target, rng) if init is None else given_starts(target, init)
    check_density(target, tame)
    if model.grad is not None:
        check_gradient(target, tame)
    return spread_out(tame, rng) if init is None else tame


def _watched(block: Any) -> Array:
    return np.vstack([block.position, block.logp])


@np.errstate(all="ignore")
def _burn(
    model: Model, leg: int, seed: int, kernel: Kernel, taken: int, steps: int, item: tuple[int, Any]
) -> tuple[Any, float]:
    lane, chains = item
    # Few states are kept, since only their events are wanted.
    looks = min(steps, 4 * leg)
    key = (seed, "burn", lane, taken)
    chains, traces = long_walk(target_of(model), kernel, chains, key, looks, steps // looks, leg)
    diverging = sum(int(trace.events[:, EVENTS.index("diverging")].sum()) for trace in traces)
    return chains, diverging / (steps * len(chains.logp))


@np.errstate(all="ignore")
def _segment(
    model: Model,
    kernel: Kernel,
    stats: Mapping[str, Variable],
    layout: Layout,
    thin: int,
    seed: int,
    chains: Any,
    lane: int,
    segment: int,
    length: int,
) -> tuple[Any, dict[str, Array]]:
    target, width = target_of(model), layout.width(lane)
    chains, traces = long_walk(
        target, kernel, chains, (seed, "draws", lane, segment), length, thin, layout.leg
    )
    chunks = {
        f"{POSTERIOR}/{name}": np.empty((width, length, *each.shape), each.dtype)
        for name, each in model._variables.items()
    }
    for draw, position in enumerate(position for trace in traces for position in trace.position):
        for chunk, value in zip(chunks.values(), target.values(position), strict=True):
            chunk[:, draw] = value[:width]
    events = np.concatenate([trace.events for trace in traces]).transpose(1, 0, 2)
    series = {
        "lp": np.concatenate([trace.logp for trace in traces]),
        **dict(zip(EVENTS, events, strict=True)),
    }
    for name, variable in stats.items():
        chunks[f"{STATS}/{name}"] = series[name].T[:width].astype(variable.dtype, order="C")
    return chains, chunks
