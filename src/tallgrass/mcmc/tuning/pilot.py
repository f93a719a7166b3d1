"""The pilot: a hundred or so chains that find the posterior and tune one kernel for all the others."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.run import Run
from tallgrass.engine.streams import stream
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.target import Target, check_unchanged, target_of
from tallgrass.mcmc.tuning import hmc, metropolis
from tallgrass.mcmc.tuning.ladder import build_ladder
from tallgrass.mcmc.tuning.modes import find_modes
from tallgrass.mcmc.tuning.starts import PILOT_CHAINS
from tallgrass.mcmc.tuning.terrain import Terrain
from tallgrass.mcmc.tuning.window import Pilot
from tallgrass.mcmc.walk import Chains

_LEAST_WINDOWS = 2
_MOST_WINDOWS = 12

Stage = Callable[[Target, Pilot, np.random.Generator], Pilot]


class Tuner(NamedTuple):
    """How one kind of kernel is set up, adapted in each window, frozen, and perhaps made more careful."""

    begin: Callable[[Target, Array, Metric], tuple[Chains, Any]]
    adapt: Stage
    finish: tuple[Stage, ...]
    soften: Callable[[Any], Any] | None = None


_TUNERS = {
    "hmc": Tuner(hmc.begin, hmc.adapt, (hmc.finish,), hmc.soften),
    "metropolis": Tuner(metropolis.begin, metropolis.adapt, (metropolis.finish,)),
    "slice": Tuner(metropolis.begin, metropolis.adapt, (metropolis.finish_slice,)),
}


def tuner_of(kernel: str, model: Model) -> Tuner:
    if kernel != "tempering":
        return _TUNERS[kernel]
    local = _TUNERS["hmc" if model._has_grad else "metropolis"]
    return local._replace(finish=(*local.finish, build_ladder), soften=None)


def run_pilot(run: Run, model: Model, tuner: Tuner, starts: Array, seed: int) -> Pilot:
    """Search for modes, then adapt window by window until the metric and the chains are steady."""

    def step(stage: Stage, word: str, pilot: Pilot) -> Pilot:
        return run.map("pilot", partial(_stage, model, stage, seed, word), [pilot])[0]

    (pilot,) = run.map("search", partial(_search, model, tuner, seed), [starts])
    pilot = run.loop(
        "windows",
        pilot,
        partial(step, tuner.adapt, "adapt"),
        until=lambda pilot: pilot.steady and pilot.windows >= _LEAST_WINDOWS,
        limit=_MOST_WINDOWS,
    )
    for stage in tuner.finish:
        pilot = step(stage, stage.__name__, pilot)
    return pilot


@np.errstate(all="ignore")
def _search(model: Model, tuner: Tuner, seed: int, starts: Array) -> Pilot:
    target, rng = target_of(model), stream(seed, "search")
    # The search forgives errors, which would hide one that only a worker has.
    target.logp(starts[:, :1])
    terrain = Terrain(target)
    fits = find_modes(terrain, starts, rng)
    # Equal shares, whatever the modes' masses: a mode with no chains would be invisible to the verdict.
    origin = np.arange(PILOT_CHAINS) % len(fits)
    position = np.empty((len(starts), PILOT_CHAINS))
    for mode, fit in enumerate(fits):
        position[:, origin == mode] = fit.draw(terrain, int((origin == mode).sum()), rng)
    chains, kernel = tuner.begin(target, position, fits[0].metric)
    return Pilot(chains, origin, kernel, windows=0, steady=False)


@np.errstate(all="ignore")
def _stage(model: Model, stage: Stage, seed: int, word: str, pilot: Pilot) -> Pilot:
    target = target_of(model)
    check_unchanged(target, pilot.chains.position, pilot.chains.logp)
    return stage(target, pilot, stream(seed, word, pilot.windows))
