"""Chains that format 1 stored. They go on with its kernel, layout and random streams."""

import numpy as np

from tallgrass.engine.arrays import earlier_segments
from tallgrass.engine.run import Run
from tallgrass.mcmc.diagnostics import verdict
from tallgrass.mcmc.drawing import Walker, stats_of
from tallgrass.mcmc.kernels.tempering import Tempering
from tallgrass.mcmc.layout import STATS, Layout
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.target import Key
from tallgrass.mcmc.tuning.warm_up import Warmed
from tallgrass.mcmc.walk import side_by_side, take


def carried_on(run: Run, model: Model, thin: int, seed: int) -> tuple[Warmed, Walker, str] | None:
    """Also gives the step that wrote the draws. A job that had not begun to draw is warmed up anew."""
    if (found := earlier_segments(run, "chains", "rounds")) is None:
        return None
    writer, specs, burnt = found
    block, segment = specs[0].chunks[:2]
    layout = Layout(specs[0].shape[0], block, segment, min(16, 1 << (segment.bit_length() - 1)))
    paths, everyone = {spec.path for spec in specs}, side_by_side(burnt.blocks)
    stats = {name: each for name, each in stats_of(burnt.kernel).items() if f"{STATS}/{name}" in paths}
    kernel = "tempering" if isinstance(burnt.kernel, Tempering) else "hmc"
    warm = Warmed(
        burnt.kernel,
        [take(everyone, members) for members in layout.members()],
        burnt.steps,
        (np.array(everyone.position[:, :128]), np.array(everyone.logp[:128])),
        [] if burnt.mixed else [verdict.unmixed_burn_in(burnt.steps, 1, kernel)],
    )
    return warm, Walker(model, layout, model._variables, stats, thin, seed, _stream_of_leg), writer


def _stream_of_leg(layout: Layout, lane: int, segment: int, leg: int) -> Key:
    return "draws", lane, segment, leg
