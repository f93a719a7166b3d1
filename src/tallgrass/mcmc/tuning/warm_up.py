"""The one warm-up: a pilot of a few chains, which are the chains themselves unless more are asked for."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import Adapter
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics import verdict
from tallgrass.mcmc.kernels.base import take
from tallgrass.mcmc.kernels.hmc import Hmc
from tallgrass.mcmc.kernels.isokinetic import Isokinetic
from tallgrass.mcmc.layout import SUPERCHAINS, pilots_of
from tallgrass.mcmc.model_checks import find_jump, require_enough_digits
from tallgrass.mcmc.runner import Walker
from tallgrass.mcmc.tuning.blocks import Lanes
from tallgrass.mcmc.tuning.burn_in import burn_in
from tallgrass.mcmc.tuning.exploring import explored
from tallgrass.mcmc.tuning.hmc import GradientTuner
from tallgrass.mcmc.tuning.ladder import laddered
from tallgrass.mcmc.tuning.metropolis import LeapTuner
from tallgrass.mcmc.tuning.modes import narrow_peak
from tallgrass.mcmc.tuning.schedule import Tuner, Tuning, tuned
from tallgrass.mcmc.tuning.starts import Starts
from tallgrass.streams import stream

# Steps so short that a trajectory takes this many may be held down by jumps in the density.
_SUSPECT_LEAPFROGS = 64


class Method(NamedTuple):
    """`dynamics` is None for a kernel that takes no gradient. One that `is_automatic` may give way."""

    kernel: str
    dynamics: str | None
    acceptance: float
    is_automatic: bool = False

    @classmethod
    def of(cls, kernel: str, model: Adapter, acceptance: float | None) -> "Method":
        if not model.has_grad or kernel in ("metropolis", "slice"):
            return cls("metropolis" if kernel == "auto" else kernel, None, acceptance or 0.3)
        dynamics = "isokinetic" if kernel == "auto" and model.size > 1 else "newtonian"
        return cls("hmc" if kernel == "auto" else kernel, dynamics, acceptance or 0.8, kernel == "auto")

    def tuner(self) -> Tuner:
        if self.dynamics is None:
            return LeapTuner(self.kernel == "slice", self.acceptance)
        return GradientTuner(Isokinetic if self.dynamics == "isokinetic" else Hmc, self.acceptance)


class Warmed(NamedTuple):
    """Blocks of chains that are ready to draw."""

    method: Method
    kernel: Any
    blocks: list[Any]
    steps: int
    problems: list[str]
    in_superchains: bool = True
    modes: int = 1
    evaluations: int = 0
    tuning: Tuning | None = None

    def describe(self, goal: float | None) -> verdict.Circumstances:
        method, peak = self.method, self.tuning and self.tuning.peak
        return verdict.Circumstances(
            method.kernel, self.modes, goal, method.acceptance if method.dynamics else None, peak
        )


def warm_up(
    run: Run, walker: Walker, method: Method, starts: Starts, width: int, earlier: Tuning | None
) -> Warmed:
    layout, tuner = walker.layout, method.tuner()
    pilots = pilots_of(layout.chains)
    lanes = Lanes(run, walker.model, width, -(-pilots // width), walker.seed)
    if earlier is None:
        found, summits = explored(
            lanes, bool(method.dynamics), starts, pilots, int(np.clip(layout.chains, 8, 64))
        )
        pilot = tuned(lanes, tuner, found, False)
        peak = narrow_peak(
            lanes, summits, pilot.walked.logp, pilot.kernel.metric, stream(walker.seed, "peak")
        )
    else:
        pilot, peak = tuned(lanes, tuner, earlier.resized(pilots), True), earlier.peak
    chains: Any
    kernel, chains, modes = pilot.kernel, pilot.walked.last(), len(np.unique(pilot.origin))
    if (
        method.dynamics
        and kernel.leapfrogs >= _SUSPECT_LEAPFROGS
        and lanes.map("jumps", find_jump, [chains])[0]
    ):
        if not method.is_automatic:
            raise InputError(
                "The density jumps, as at a switch point, and its gradient can't see that. Pass "
                'kernel="metropolis", or make the switch smooth.'
            )
        warm = warm_up(run, walker, Method.of("metropolis", walker.model, None), starts, width, None)
        return warm._replace(evaluations=warm.evaluations + lanes.evaluations)
    if walker.model.in_jax:
        run.map("digits", partial(require_enough_digits, walker.model), [chains.position])
    tuning = Tuning(chains.position, pilot.origin, kernel.metric, peak)
    softened = tuner.softened
    if method.kernel == "tempering":
        (kernel, chains), softened = laddered(lanes, kernel, chains), None

    many = layout.chains > pilots
    members = np.arange(layout.chains) % (SUPERCHAINS if many else pilots)
    blocks = [take(chains, members[at : at + layout.block]) for at in range(0, layout.chains, layout.block)]
    unseen = modes > layout.chains and method.kernel != "tempering"
    problems = [verdict.unweighed_modes(modes, method.kernel)] if unseen else []
    warm = Warmed(method, kernel, blocks, pilot.steps, problems, many, modes, lanes.evaluations, tuning)
    if not (many or (softened and pilot.diverged)):
        return warm
    burnt = burn_in(run, "burn-in", walker.burn, kernel, blocks, _watched if many else None, softened)
    return warm._replace(
        kernel=burnt.kernel,
        blocks=burnt.blocks,
        steps=burnt.steps + (0 if many else pilot.steps),
        problems=problems if burnt.mixed else [verdict.unmixed_burn_in(burnt.steps, modes, method.kernel)],
        evaluations=warm.evaluations + burnt.evaluations,
    )


def _watched(block: Any) -> Array:
    return np.vstack([block.position, block.logp])
