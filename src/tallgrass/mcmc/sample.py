"""The `sample` operation: its arguments, and the checks that come before any work."""

import math
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, Literal, Unpack

from tallgrass.arguments import whole_number
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Code, JobOptions, Plan
from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.goal import LEAST_LIMIT, Goal, chains_for
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.model_checks import checked_start
from tallgrass.mcmc.samples import Samples
from tallgrass.mcmc.sampling import Settings, sampled, sampling_cost
from tallgrass.mcmc.space import Space
from tallgrass.mcmc.tuning.pilot import Tuning
from tallgrass.mcmc.tuning.warm_up import Method

_CHAINS, _DRAWS = 1024, 500

KernelName = Literal["auto", "hmc", "metropolis", "slice", "tempering"]


@operation(grows=("draws", "ess", "max_draws", "predictive", "log_likelihood"))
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
        model: The density and its parameters, or a PyMC model.
        chains: How many chains to run: 1,024, or with ess as many as suit it.
        draws: The draws kept from each chain, without ess: 500. More on the same out extend the run.
        kernel: "auto" follows the gradient where the model has one, and else is "metropolis". "tempering"
            crosses between separate modes.
        init: Where to start: a dict of values on the constrained scale, of one point or of several along a
            leading axis; or earlier samples, whose tuning is then reused. By default the starts are spread.
        thin: Keep one step in this many.
        seed: Fixes all random numbers.
        ess: Draw until every scalar has this bulk effective sample size, and half of it in its tails.
            A larger number on the same out extends the run.
        max_draws: With ess, the most draws of each chain. By default 100 x ess / chains, and at least 2,000.
        target_accept: The share of proposals that the step size is tuned to accept: 0.8 with a gradient, and
            else 0.3. Raise it where steps diverge.
        var_names: The variables to store. By default, all.
        predictive: For a NumPyro or PyMC model, how many draws get predictive values; True is 4,000.
            It may be added or raised in a later call on the same out.
        log_likelihood: The same for the log-likelihood of each observation.
        device: Where the chains of a JAX, NumPyro or PyMC model run.
    """
    model = _as_model(model)
    check_kernel(kernel, model._has_grad, target_accept)
    further = {"predictive": predictive, "log_likelihood": log_likelihood}
    further = {
        name: 4000 if count is True else whole_number(name, count or 0, 0) for name, count in further.items()
    }
    if device == "cuda":
        model = model._on(device)
        if job.get("client") is None:  # Else the workers may have what this machine lacks.
            from tallgrass.mcmc.jax_setup import device_of

            device_of(device)
    chains = None if chains is None else whole_number("chains", chains)
    goal = checked_goal(ess, draws, max_draws)
    if goal is None:
        chains, draws = chains or _CHAINS, whole_number("draws", _DRAWS if draws is None else draws)
    count = chains_for(goal.ess, model) if goal and not chains else chains or _CHAINS
    names = _stored_names(model, var_names, any(further.values()))
    tuning = _tuning_of(model, init) if isinstance(init, Samples) else None
    points = tuning.position if tuning else None if init is None else _free_init(model, init)
    model, start = checked_start(model, points, count, seed)
    method = Method.of(kernel, model, target_accept)
    settings = Settings(
        method, count, draws or 0, goal, whole_number("thin", thin), int(seed), names, **further
    )
    return Plan(
        partial(sampled, model, settings, start, tuning),
        cost=partial(sampling_cost, model, settings),
        arguments=further
        | {
            "model": model,
            "chains": chains,
            "draws": draws,
            "kernel": method.kernel,
            "dynamics": method.dynamics,
            "init": list(tuning[:3]) if tuning else points,
            # The default depends on the chains that the first call chose. It is this or more.
            "max_draws": goal and (goal.most or LEAST_LIMIT),
            "var_names": None if var_names is None else names,
        },
        code=Code(
            {"model": model}, "model", partial(_traced, model) if model._jax_key or model._program else None
        ),
    )


def _as_model(model: Any) -> Model:
    if "pymc" in sys.modules and isinstance(model, sys.modules["pymc"].Model):
        return Model.from_pymc(model)
    if not isinstance(model, Model):
        raise InputError(
            f"model must be a tg.Model(logp, params) or a PyMC model, not a {type(model).__name__}."
        )
    current: Model = model._current()
    if current._jax_key is None:
        return current
    from tallgrass.mcmc.traced import with_current_key

    return with_current_key(current)


def check_kernel(kernel: str, has_grad: bool, target_accept: Any) -> None:
    if kernel == "hmc" and not has_grad:
        raise InputError('kernel="hmc" needs a gradient. Give the model grad, or use Model.from_jax.')
    if target_accept is not None and not (isinstance(target_accept, Real) and 0 < float(target_accept) < 1):
        raise InputError(f"target_accept must lie between 0 and 1, such as 0.95, not {target_accept!r}.")


def checked_goal(ess: Any, draws: Any, max_draws: Any) -> Goal | None:
    if ess is None:
        if max_draws is not None:
            raise InputError("max_draws limits a run that has ess. For a fixed length, give draws.")
        return None
    if isinstance(ess, bool) or not (isinstance(ess, Real) and 1 <= float(ess) < math.inf):
        raise InputError(f"ess must be a number, 1 or more, such as 1000, not {ess!r}.")
    if draws is not None:
        raise InputError("Give ess or draws, not both. max_draws limits a run that has ess.")
    return Goal(float(ess), None if max_draws is None else whole_number("max_draws", max_draws, 4))


def _stored_names(model: Model, var_names: Any, goes_further: bool) -> list[str]:
    program, known = model._program, list(model._variables)
    if goes_further and not (program and program.observed):
        raise InputError(
            "predictive and log_likelihood need a NumPyro or PyMC model with observed variables."
        )
    asked = known if var_names is None else [var_names] if isinstance(var_names, str) else list(var_names)
    if not asked or any(name not in known for name in asked):
        raise InputError(f"var_names must be some of {', '.join(known)}, not {var_names!r}.")
    if goes_further and program and (lacking := [name for name in program.latent if name not in asked]):
        raise InputError(
            f"predictive and log_likelihood need every unknown. Add {', '.join(lacking)} to var_names."
        )
    return [name for name in known if name in asked]


def _tuning_of(model: Model, earlier: Samples) -> Tuning:
    tuning: Tuning | None = earlier._tuning
    if tuning is None and earlier._positions is not None and earlier._positions.ndim == 2:
        tuning = Tuning.of_points(earlier._positions)
    if tuning is None:
        raise InputError(
            "init takes the samples of a finished tg.sample. From others, give a dict of values."
        )
    if len(tuning.position) != (size := Space(model.params).size):
        raise InputError(
            f"init was tuned for {len(tuning.position):,} unknowns, but this model has {size:,}. "
            "Give a dict of values instead."
        )
    return tuning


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
