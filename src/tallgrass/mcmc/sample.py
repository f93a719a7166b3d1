"""The `sample` operation: its arguments and its steps."""

from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any, Literal, NamedTuple, Unpack

from tallgrass.arguments import whole_number
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, JobOptions, Plan
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import Adapter
from tallgrass.mcmc.conclusion import conclude, judge
from tallgrass.mcmc.diagnostics.nans import find_nan
from tallgrass.mcmc.drawing import draw, fix_layout
from tallgrass.mcmc.goal import Length, check_goal
from tallgrass.mcmc.layout import POSTERIOR, STATS, STRIDE, Layout, draws_cost
from tallgrass.mcmc.likelihood import require_terms
from tallgrass.mcmc.model import Model, adapt, identify_model
from tallgrass.mcmc.model_checks import Start, check_model
from tallgrass.mcmc.predictive import draw_predictive_groups
from tallgrass.mcmc.runner import Runner, list_stats
from tallgrass.mcmc.samples import Samples, in_group
from tallgrass.mcmc.targets.base import choose_block
from tallgrass.mcmc.tuning.schedule import Tuning
from tallgrass.mcmc.tuning.warm_up import Method, warm_up

# What JAX calls each device.
_PLATFORMS = {"cuda": "cuda"}

KernelName = Literal["auto", "hmc", "metropolis", "slice", "tempering"]


@operation(grows=("draws", "ess", "rhat", "max_draws", "predictive", "log_likelihood"))
def sample(
    model: Model,
    chains: int | None = None,
    draws: int | None = None,
    kernel: KernelName = "auto",
    init: Any = None,
    thin: int = 1,
    seed: int = 0,
    *,
    ess: float | None = None,
    rhat: float | None = None,
    max_draws: int | None = None,
    target_accept: float | None = None,
    var_names: Sequence[str] | None = None,
    predictive: int = 0,
    log_likelihood: int = 0,
    device: Literal["cpu", "cuda"] = "cpu",
    **job: Unpack[JobOptions],
) -> Plan[Samples]:
    """Draw from a model's posterior with independent chains, and judge whether they converged.

    Args:
        model: The density and its parameters, or a PyMC or Bambi model. As a command, also a Stan file.
        chains: How many chains to run: 1,024, or with ess as many as suit it.
        draws: The draws kept from each chain, without ess: 500. More on the same out extend the run.
        kernel: "auto" follows the gradient where the model has one, and else is "metropolis". "tempering"
            crosses between separate modes.
        init: Where to start: a dict of values on the constrained scale, of one point or of several along a
            leading axis; or earlier samples, whose tuning is then reused. By default the starts are spread.
        thin: Keep one step in this many.
        seed: Fixes all random numbers.
        ess: Draw until every scalar has this bulk effective sample size, and half of it in its tails.
            A larger number on the same out extends the run, as does any after a run of fixed length.
        rhat: Draw also until ArviZ's R-hat of every scalar is under this.
        max_draws: With ess, the most draws of each chain. By default 100 x ess / chains, and at least 2,000.
        target_accept: The share of proposals that the step size is tuned to accept: 0.8 with a gradient, and
            else 0.3. Raise it where steps diverge.
        var_names: The variables to store. By default, all.
        predictive: For a NumPyro, PyMC or Bambi model, how many draws get predictive values; True is 4,000.
            It may be added or raised in a later call on the same out.
        log_likelihood: The same for the log-likelihood of each observation.
        device: Where the chains of a JAX, NumPyro or PyMC model run.
    """
    adapter = adapt(model)
    check_kernel(kernel, adapter.has_grad, target_accept)
    further = {"predictive": predictive, "log_likelihood": log_likelihood}
    further = {
        name: 4000 if count is True else whole_number(name, count or 0, 0) for name, count in further.items()
    }
    if device != "cpu":
        adapter = _place_on(adapter, _PLATFORMS[device], job.get("client") is None)
    # A black box takes more chains, for more workers.
    least_chains = 8 if adapter.has_grad or adapter.is_batched else 16
    length = Length.of_call(chains, draws, check_goal(ess, rhat, draws, max_draws), least_chains)
    names = _choose_names(adapter, var_names, any(further.values()))
    if predictive and not adapter.observed:
        raise InputError(
            "predictive needs a NumPyro, PyMC or Bambi model with observed variables and none summed out. "
            "A Stan program predicts in its generated quantities."
        )
    if log_likelihood:
        require_terms(adapter, "log_likelihood")
    tuning = _find_tuning(adapter, init) if isinstance(init, Samples) else None
    points = tuning.position if tuning else None if init is None else adapter.unconstrain(init)
    adapter, start = check_model(adapter, points, length.chains, seed)
    method = Method.of(kernel, adapter, target_accept)
    sampling = _Sampling(adapter, method, length, whole_number("thin", thin), int(seed), names, **further)
    return Plan(
        partial(sampling.run, start, tuning),
        cost=sampling.estimate_cost,
        arguments={
            **further,
            **length.describe(),
            "model": adapter,
            "kernel": method.kernel,
            "dynamics": method.dynamics,
            "init": list(tuning[:3]) if tuning else points,
            "var_names": None if var_names is None else names,
        },
        open_arguments=length.list_open(),
        code=identify_model(adapter),
    )


class _Sampling(NamedTuple):
    """`names` are of the variables to store."""

    model: Adapter
    method: Method
    length: Length
    thin: int
    seed: int
    names: list[str]
    predictive: int
    log_likelihood: int

    def estimate_cost(self) -> Cost:
        variables, layout = {name: self.model.variables[name] for name in self.names}, self._lay_out()
        layout = layout._replace(segment=min(layout.segment, STRIDE)) if self.length.goal else layout
        cost = draws_cost(variables, layout.chains, self.length.likely_draws, layout)
        return cost._replace(libraries=self.model.libraries)

    def run(self, start: Start, tuning: Tuning | None, run: Run) -> Samples:
        model, goal = self.model, self.length.goal
        variables = {name: model.variables[name] for name in self.names}
        layout, (width, checks) = fix_layout(
            run, self._lay_out(), self.length, start.width, start.evaluations
        )
        runner = Runner(model, layout, variables, {}, self.thin, self.seed)
        warm = warm_up(run, runner, self.method, start._replace(width=width), tuning)
        runner, seen = runner._replace(stats=list_stats(warm.kernel)), warm.describe(goal and goal.ess)
        arrays, verdict = draw(
            run,
            partial(runner.segment, warm.kernel),
            warm.blocks,
            layout,
            {POSTERIOR: variables, STATS: runner.stats},
            self.length,
            lambda arrays: judge(
                run, arrays, seen, warm.in_superchains, model.coords, with_lp=variables != model.variables
            ),
        )
        if verdict.lasting and (verdict.events["nan_density"] or verdict.events["diverging"]):
            verdict = verdict.with_nan_place(find_nan(run, runner, warm.kernel, warm.blocks, arrays), seen)
        if model.terms:
            counts = self.predictive, self.log_likelihood, self.seed
            arrays = arrays | draw_predictive_groups(run, model, in_group(arrays, POSTERIOR), *counts)
        return conclude(
            run,
            arrays,
            verdict,
            warm.method.kernel,
            warm.steps,
            coords=model.coords,
            gradients=checks + warm.evaluations + verdict.events["n_steps"],
            tuning=warm.tuning,
        )

    def _lay_out(self) -> Layout:
        model, chains = self.model, self.length.chains
        return Layout.of_model(
            model.variables, chains, choose_block(model, chains), model.is_batched, bool(model.device)
        )


def _place_on(model: Adapter, platform: str, is_here: bool) -> Adapter:
    if not model.in_jax:
        raise InputError(
            "Only JAX, NumPyro and PyMC models run on a GPU, and PyMC's only if each operation has a JAX "
            "version. Leave out device."
        )
    if is_here:  # Else the workers may have what this machine lacks.
        from tallgrass.mcmc.targets.jax_setup import device_of

        device_of(platform)
    return model.replace(device=platform)


def check_kernel(kernel: str, has_grad: bool, target_accept: Any) -> None:
    if kernel == "hmc" and not has_grad:
        raise InputError('kernel="hmc" needs a gradient. Give the model grad, or use Model.from_jax.')
    if target_accept is not None and not (isinstance(target_accept, Real) and 0 < float(target_accept) < 1):
        raise InputError(f"target_accept must lie between 0 and 1, such as 0.95, not {target_accept!r}.")


def _choose_names(model: Adapter, var_names: Any, goes_further: bool) -> list[str]:
    known = list(model.variables)
    asked = known if var_names is None else [var_names] if isinstance(var_names, str) else list(var_names)
    if not asked or any(name not in known for name in asked):
        raise InputError(f"var_names must be some of {', '.join(known)}, not {var_names!r}.")
    if goes_further and (lacking := [name for name in model.latent if name not in asked]):
        raise InputError(
            f"predictive and log_likelihood need every unknown. Add {', '.join(lacking)} to var_names."
        )
    return [name for name in known if name in asked]


def _find_tuning(model: Adapter, earlier: Samples) -> Tuning:
    tuning: Tuning | None = earlier._tuning
    if tuning is None and earlier._positions is not None and earlier._positions.ndim == 2:
        tuning = Tuning.of_points(earlier._positions)
    if tuning is None:
        raise InputError(
            "init takes the samples of a finished tg.sample. From others, give a dict of values."
        )
    if len(tuning.position) != (size := model.size):
        raise InputError(
            f"init was tuned for {len(tuning.position):,} unknowns, but this model has {size:,}. "
            "Give a dict of values instead."
        )
    return tuning
