"""Sampling a model: the pilot, the burn-in, the draws, and their summary."""

from functools import partial

import numpy as np

from tallgrass.engine.run import Run
from tallgrass.engine.streams import stream
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics import verdict
from tallgrass.mcmc.diagnostics.flags import count_flags
from tallgrass.mcmc.diagnostics.summary import summarise
from tallgrass.mcmc.layout import POSTERIOR, STAT_TYPES, STATS, Layout, lay_out
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.model_checks import check_density, check_gradient, check_unchanged
from tallgrass.mcmc.samples import Samples, in_group
from tallgrass.mcmc.target import target_of
from tallgrass.mcmc.tuning.burn_in import LEAST_CHAINS, burn_in
from tallgrass.mcmc.tuning.pilot import TUNERS, run_pilot
from tallgrass.mcmc.tuning.starts import given_starts, near_starts, spread_out
from tallgrass.mcmc.walk import Chains, Kernel


def sample(
    run: Run, model: Model, *, chains: int, draws: int, kernel: str, init: Array | None, thin: int, seed: int
) -> Samples:
    """`init` holds positions on the free scale, one in each column."""
    tuner, layout = TUNERS[kernel], lay_out(model, chains)
    pilot = run_pilot(run, model, tuner, _checked_starts(model, init, seed), seed)
    witness = (pilot.chains.position, pilot.chains.logp)
    require_same_model(model, witness)

    warm = burn_in(run, model, tuner, pilot, lay_out(model, max(chains, LEAST_CHAINS)), seed)
    everyone = Chains(*(np.concatenate(field, axis=-1) for field in zip(*warm.blocks, strict=True)))
    blocks = np.arange(layout.lanes * layout.block).reshape(layout.lanes, -1)
    arrays = run.segments(
        "chains",
        partial(_segment, model, warm.kernel, layout, thin, seed),
        [everyone.take(block) for block in blocks],
        layout.specs({name: kind.shape for name, kind in model.params.items()}, draws),
    )

    divergences, nan_rejections = count_flags(run, in_group(arrays, STATS))
    run.report(divergences=divergences)
    summary = summarise(run, in_group(arrays, POSTERIOR))
    problems = [
        *([] if warm.mixed else [verdict.unmixed_burn_in(warm.steps, int(pilot.origin.max()) + 1)]),
        *verdict.problems_in_steps(divergences, nan_rejections, chains * draws),
        *verdict.problems_in_draws(summary),
    ]
    return Samples(
        kernel=kernel,
        chains=chains,
        draws=draws,
        warmup=warm.steps,
        divergences=divergences,
        nan_rejections=nan_rejections,
        converged=not problems,
        problems=problems,
        names=np.array(summary.names),
        **summary.columns,
        _arrays=arrays,
        _witness=witness,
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


@np.errstate(all="ignore")
def _segment(
    model: Model,
    kernel: Kernel,
    layout: Layout,
    thin: int,
    seed: int,
    chains: Chains,
    lane: int,
    segment: int,
    length: int,
) -> tuple[Chains, dict[str, Array]]:
    target = target_of(model)
    check_unchanged(target, chains.position, chains.logp)
    rng = stream(seed, "draws", lane, segment)
    chains, trace = target.walk(kernel, chains, rng, length, thin, layout.segment)

    space, width = target.space, layout.width(lane)
    chunks = {
        f"{POSTERIOR}/{name}": np.empty((width, length, *kind.shape)) for name, kind in model.params.items()
    }
    for draw, position in enumerate(trace.position):
        values = space.arguments(space.constrain(np, position[:, :width]))
        for chunk, value in zip(chunks.values(), values, strict=True):
            chunk[:, draw] = value
    for name, values in zip(STAT_TYPES, (trace.logp, trace.diverging, trace.nan_density), strict=True):
        chunks[f"{STATS}/{name}"] = values.T[:width].copy()
    return chains, chunks
