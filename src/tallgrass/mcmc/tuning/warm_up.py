"""The one warm-up: a few chains, which are the chains themselves unless more are asked for."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import Adapter
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics import verdict
from tallgrass.mcmc.kernels.base import Chains, side_by_side, take
from tallgrass.mcmc.kernels.hmc import Hmc
from tallgrass.mcmc.kernels.isokinetic import Isokinetic
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.layout import SUPERCHAINS, count_warm_up_chains
from tallgrass.mcmc.model_checks import Start, find_jump, require_enough_digits
from tallgrass.mcmc.runner import Runner
from tallgrass.mcmc.tuning.blocks import BlockMap
from tallgrass.mcmc.tuning.burn_in import burn_in
from tallgrass.mcmc.tuning.hmc import GradientTuner
from tallgrass.mcmc.tuning.initial import InitialChains, adapt_initially
from tallgrass.mcmc.tuning.integers import spread_integers
from tallgrass.mcmc.tuning.ladder import tune_ladder
from tallgrass.mcmc.tuning.lbfgs import Optima
from tallgrass.mcmc.tuning.metropolis import MetropolisTuner, as_slice
from tallgrass.mcmc.tuning.modes import (
    Rays,
    curvature,
    find_distinct_modes,
    holds_mass,
    narrow_peak,
    nearest,
    refill,
    search_from,
)
from tallgrass.mcmc.tuning.schedule import Tuner, Tuning, tune
from tallgrass.mcmc.tuning.starts import Starts
from tallgrass.mcmc.tuning.traps import find_trapped
from tallgrass.streams import stream

# Steps of under so many standard deviations may be held down by jumps in the density.
_SUSPECT_STEP = 0.04


class Method(NamedTuple):
    """`dynamics` is None for a kernel that takes no gradient. One that `is_automatic` may give way."""

    kernel: str
    dynamics: str | None
    acceptance: float
    is_automatic: bool = False

    @classmethod
    def of(cls, kernel: str, model: Adapter, acceptance: float | None) -> "Method":
        if kernel == "tempering" and model.integers:
            raise InputError(
                'kernel="tempering" takes no discrete unknowns. Sum them out, or leave out kernel.'
            )
        if not model.has_grad or kernel in ("metropolis", "slice"):
            return cls("metropolis" if kernel == "auto" else kernel, None, acceptance or 0.3)
        dynamics = "isokinetic" if kernel == "auto" and model.continuous > 1 else "newtonian"
        return cls("hmc" if kernel == "auto" else kernel, dynamics, acceptance or 0.8, kernel == "auto")

    def tuner(self) -> Tuner:
        if self.dynamics is None:
            return MetropolisTuner(self.acceptance)
        return GradientTuner(Isokinetic if self.dynamics == "isokinetic" else Hmc, self.acceptance)


class WarmedChains(NamedTuple):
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
    trapped: Sequence[str] = ()

    def describe(self, goal: float | None) -> verdict.Circumstances:
        method, peak = self.method, self.tuning and self.tuning.peak
        return verdict.Circumstances(
            method.kernel,
            self.modes,
            goal,
            method.acceptance if method.dynamics else None,
            peak,
            self.problems,
            self.trapped,
        )


def warm_up(run: Run, runner: Runner, method: Method, start: Start, earlier: Tuning | None) -> WarmedChains:
    layout, tuner, model = runner.layout, method.tuner(), runner.model
    tuning_chains = count_warm_up_chains(layout.chains)
    tasks = BlockMap(run, model, start.width, -(-tuning_chains // start.width), runner.seed)
    if earlier is None:
        found, optima = _begin(
            tasks, bool(method.dynamics), start, tuning_chains, int(np.clip(layout.chains, 8, 64))
        )
    else:
        found, optima = earlier.resized(tuning_chains), None
    state, peak = tune(tasks, tuner, found, earlier is not None), found.peak
    if optima is not None:
        peak = narrow_peak(tasks, optima, state.history.logp, state.kernel, stream(runner.seed, "peak"))
    chains: Any
    kernel, chains, modes = state.kernel, state.history.last(), len(np.unique(state.origin))
    if (
        method.dynamics
        and not model.integers
        and kernel.step_size < _SUSPECT_STEP
        and tasks.map("jumps", find_jump, [chains])[0]
    ):
        if not method.is_automatic:
            raise InputError(
                "The density jumps, as at a switch point, and its gradient can't see that. Pass "
                'kernel="metropolis", or make the switch smooth.'
            )
        warm = warm_up(run, runner, Method.of("metropolis", runner.model, None), start, None)
        return warm._replace(evaluations=warm.evaluations + tasks.evaluations)
    if runner.model.in_jax:
        run.map("digits", partial(require_enough_digits, runner.model), [chains.position])
    tuning = Tuning(chains.position, state.origin, kernel.metric if kernel else found.metric, peak)
    softened, trapped = tuner.softened, find_trapped(tasks, kernel, state.history)
    if method.kernel == "slice" and kernel:
        kernel = as_slice(kernel)
    if method.kernel == "tempering":
        (kernel, chains), softened = tune_ladder(tasks, kernel, chains), None

    many = layout.chains > tuning_chains
    members = np.arange(layout.chains) % (SUPERCHAINS if many else tuning_chains)
    blocks = [take(chains, members[at : at + layout.block]) for at in range(0, layout.chains, layout.block)]
    unseen = modes > layout.chains and method.kernel != "tempering"
    problems = [verdict.unweighed_modes(modes, method.kernel)] if unseen else []
    if state.uncrossed >= 0 and method.kernel != "tempering":
        problems.append(verdict.uncrossed_funnel(runner.model.name_coordinates()[state.uncrossed]))
    warm = WarmedChains(
        method, kernel, blocks, state.steps, problems, many, modes, tasks.evaluations, tuning, trapped
    )
    if not (many or (softened and state.diverged)):
        return warm
    burnt = burn_in(run, "burn-in", runner.burn, kernel, blocks, _watched if many else None, softened)
    return warm._replace(
        kernel=burnt.kernel,
        blocks=burnt.blocks,
        steps=burnt.steps + (0 if many else state.steps),
        problems=problems if burnt.mixed else [verdict.unmixed_burn_in(burnt.steps, modes, method.kernel)],
        evaluations=warm.evaluations + burnt.evaluations,
    )


def _begin(
    tasks: BlockMap, by_gradient: bool, start: Start, count: int, searches: int
) -> tuple[Tuning, Optima | None]:
    """With discrete unknowns, it searches among the others given those, and gives no optima."""
    if start.held is None:
        return explore(tasks, by_gradient, start.starts, count, searches)
    found, model = Tuning.of_points(np.zeros((0, count))), tasks.model
    if model.continuous:
        given = BlockMap(tasks.run, model.replace(held=start.held), tasks.width, tasks.count, tasks.seed)
        found = explore(given, by_gradient, start.starts, count, searches)[0]
        tasks.evaluations += given.evaluations
    chains = Chains(
        np.vstack([found.position, start.held.repeat(count, 1)]), np.zeros(count), np.zeros((0, count))
    )
    chains = tasks.each("spread", partial(spread_integers, model), chains)
    return Tuning(chains.position, np.zeros(count, int), found.metric), None


def _watched(block: Any) -> Array:
    return np.vstack([block.position, block.logp])


@np.errstate(all="ignore")
def explore(
    tasks: BlockMap, by_gradient: bool, starts: Starts, count: int, searches: int
) -> tuple[Tuning, Optima]:
    """Also gives the optima. Once the chains know the posterior's scale, the search is repeated, unless the
    user has said where to start."""
    rng, settled = stream(tasks.seed, "starts"), partial(_place_chains, tasks, starts, by_gradient)
    found = search_from(tasks, starts, starts.for_searches(searches, rng))
    optima, free = find_distinct_modes(tasks, found, count // 2), starts.for_chains(count, rng)
    heated = (np.arange(count) % 4 < 2) & (starts.scale is not None)
    initial, is_placed = settled(optima, InitialChains.at(free, np.nan * free, heated))
    if starts.scale is not None:
        centre, widths = initial.position[:, -1:], np.median(initial.widths, axis=1, keepdims=True)
        centre = optima.points[:, nearest(optima, centre)] if len(optima.logps) else centre
        rays, known = Rays.around(tasks, centre, widths, searches, rng), optima.logps
        found = side_by_side([found, search_from(tasks, starts, rays.choose_starts())])
        optima = find_distinct_modes(tasks, found, count // 2)
        position, own_widths = initial.position[:, ::-1].copy(), initial.widths[:, ::-1].copy()
        if plateau := rays.plateau():
            few = slice(count // 4)
            position[:, few], own_widths[:, few] = (
                centre + plateau * rays.rays[:, few],
                plateau * widths / 2,
            )
        is_higher = any(optima.logps[:1] > known.max(initial=-np.inf) + 1)
        if plateau or is_higher or len(optima.logps) > len(known):
            initial, is_placed = settled(
                optima, InitialChains.at(position, own_widths, np.zeros(count, bool))
            )
    origin = nearest(optima, initial.position)
    metric = curvature(tasks, take(optima, origin[[0]])) if is_placed and not by_gradient else None
    metric = metric or Metric(np.median(initial.widths, axis=1, keepdims=True))
    return Tuning(initial.position, origin, metric), optima


def _place_chains(
    tasks: BlockMap, starts: Starts, by_gradient: bool, optima: Optima, free: InitialChains
) -> tuple[InitialChains, bool]:
    """The first chains begin at the optima, in place of the last free ones. Also says if that held."""
    count, found = len(free.logp), len(optima.logps)
    share = count // 2 if found > 1 else max(found, found * count // 8)
    placed: Optima = take(optima, np.arange(share) % max(found, 1))
    at_modes = InitialChains.at(placed.points, placed.widths, np.zeros(share, bool))
    initial = side_by_side([at_modes, take(free, np.arange(count - share))])
    initial = tasks.each("settle", partial(adapt_initially, starts, by_gradient), initial)
    kept = holds_mass(initial.log_masses(), len(initial.position))
    return take(initial, refill(kept)), bool(found and kept[0])
