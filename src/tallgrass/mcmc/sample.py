"""Sampling a model: the pilot, the burn-in, the draws, and their summary."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tallgrass.engine.cost import costs
from tallgrass.engine.run import Run
from tallgrass.engine.streams import stream
from tallgrass.mcmc.conclusion import conclude
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics import verdict
from tallgrass.mcmc.layout import POSTERIOR, STATS, SUPERCHAINS, Layout, Variable, draws_cost, lay_out
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.model_checks import check_density, check_gradient
from tallgrass.mcmc.programs.further import further_groups
from tallgrass.mcmc.samples import Samples, in_group
from tallgrass.mcmc.target import check_unchanged, long_walk, target_of
from tallgrass.mcmc.tuning.burn_in import LEAST_CHAINS, burn_in
from tallgrass.mcmc.tuning.pilot import run_pilot, tuner_of
from tallgrass.mcmc.tuning.starts import given_starts, near_starts, spread_out
from tallgrass.mcmc.walk import EVENTS, Kernel, side_by_side, take

_STATS = {"lp": Variable(), "diverging": Variable(dtype="bool"), "nan_density": Variable(dtype="bool")}


@costs(lambda model, chains, draws, **_: draws_cost(model._variables, chains, draws))
def sample(
    run: Run,
    model: Model,
    *,
    chains: int,
    draws: int,
    kernel: str,
    init: Array | None,
    thin: int,
    predictive: int,
    log_likelihood: int,
    seed: int,
) -> Samples:
    """`init` holds positions on the free scale, one in each column."""
    tuner, batched = tuner_of(kernel, model), model.vectorized or model._jax_key is not None
    pilot = run_pilot(run, model, tuner, _checked_starts(model, init, seed), seed)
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
    arrays = run.segments(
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
