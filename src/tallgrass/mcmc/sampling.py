"""The steps of `sample`: the warm-up, the draws, and their verdict."""

from functools import partial
from typing import NamedTuple

from tallgrass.engine.plan import Cost
from tallgrass.engine.run import Run
from tallgrass.mcmc.conclusion import conclude, judge
from tallgrass.mcmc.diagnostics.running import RunningFigures
from tallgrass.mcmc.diagnostics.verdict import Circumstances
from tallgrass.mcmc.drawing import Walker, stats_of
from tallgrass.mcmc.goal import Goal
from tallgrass.mcmc.layout import POSTERIOR, STRIDE, Layout, draws_cost
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.model_checks import Start
from tallgrass.mcmc.programs.further import further_groups
from tallgrass.mcmc.samples import Samples, in_group
from tallgrass.mcmc.sighting import nan_sighting
from tallgrass.mcmc.target import block_of
from tallgrass.mcmc.tuning.pilot import Tuning
from tallgrass.mcmc.tuning.warm_up import Method, warm_up

# What a worker holds once it has compiled with JAX, and loaded NumPyro or PyMC.
_JAX_BYTES, _PROGRAM_BYTES = 400_000_000, 100_000_000


class Settings(NamedTuple):
    """`draws` counts only where there is no `goal`. `names` are of the variables to store."""

    method: Method
    chains: int
    draws: int
    goal: Goal | None
    thin: int
    seed: int
    names: list[str]
    predictive: int
    log_likelihood: int


def sampling_cost(model: Model, settings: Settings) -> Cost:
    chains, goal = settings.chains, settings.goal
    variables = {name: model._variables[name] for name in settings.names}
    draws = 2 * goal.first(chains) if goal else settings.draws
    cost = draws_cost(variables, chains, draws, _layout(model, chains, block_of(model, chains), goal))
    return cost._replace(libraries=_JAX_BYTES * bool(model._jax_key) + _PROGRAM_BYTES * bool(model._program))


def _layout(model: Model, chains: int, block: int, goal: Goal | None) -> Layout:
    layout = Layout.of_model(model._variables, chains, block, model._is_batched, bool(model._device))
    return layout._replace(segment=min(layout.segment, STRIDE)) if goal else layout


def sampled(model: Model, settings: Settings, start: Start, tuning: Tuning | None, run: Run) -> Samples:
    method, goal, program = settings.method, settings.goal, model._program
    variables = {name: model._variables[name] for name in settings.names}
    # A later call, with a larger goal or another JAX, finds here what the first one chose.
    wanted = settings.chains, block_of(model, settings.chains), start.width, start.evaluations
    ((chains, block, width, checks),) = run.map("layout", tuple, [wanted])
    walker = Walker(model, _layout(model, chains, block, goal), variables, {}, settings.thin, settings.seed)
    warm = warm_up(run, walker, method, start.starts, width, tuning)
    walker = walker._replace(stats=stats_of(warm.kernel))

    # A run with a goal is judged as it goes.
    figures = None if goal else RunningFigures(run, walker.layout)
    segments = run.write_segments("draws", partial(walker.segment, warm.kernel), warm.blocks, figures)
    acceptance, peak = method.acceptance if method.dynamics else None, warm.tuning and warm.tuning.peak
    seen = Circumstances(method.kernel, warm.modes, goal.ess if goal else None, acceptance, peak)
    coords, draws = (
        program.coords if program else {},
        goal.first(walker.layout.chains) if goal else settings.draws,
    )
    while True:
        arrays = segments.fill(walker.specs(draws))
        judged = judge(run, arrays, seen, warm.in_superchains, coords, with_lp=variables != model._variables)
        if goal is None or (draws := goal.after(judged) or 0) == 0:
            break
    if judged.lasting and (judged.events["nan_density"] or judged.events["diverging"]):
        judged = judged.with_sighting(nan_sighting(run, walker, warm.kernel, warm.blocks, arrays), seen)

    further = None
    if program is not None:
        counts = settings.predictive, settings.log_likelihood, settings.seed
        further = partial(further_groups, run, program, in_group(arrays, POSTERIOR), *counts)
    return conclude(
        run,
        arrays,
        method.kernel,
        warm.steps,
        warm.problems,
        judged=judged._replace(passing=[*judged.passing, *(goal.missed(judged) if goal else ())]),
        coords=coords,
        further=further,
        gradients=checks + warm.evaluations + judged.events["n_steps"],
        tuning=warm.tuning,
    )
