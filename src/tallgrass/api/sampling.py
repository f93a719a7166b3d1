"""The public functions of MCMC."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Literal, Unpack

import numpy as np

from tallgrass.api.operation import operation
from tallgrass.data.read import Data, Missing
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.errors import InputError
from tallgrass.linalg.core.arguments import whole_number
from tallgrass.mcmc import gibbs as discrete
from tallgrass.mcmc import own_kernel
from tallgrass.mcmc import sample as sampling
from tallgrass.mcmc.glm import sample as glm
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.own_kernel import UsersFunction
from tallgrass.mcmc.samples import Samples
from tallgrass.mcmc.space import Space
from tallgrass.stats.regression.roles import assign_roles


@operation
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
    if device == "cuda":
        model = model._on(device)
        if job.get("client") is None:  # Else the workers may have what this machine lacks.
            from tallgrass.mcmc.device_target import device_of

            device_of(device)
    further = {"predictive": predictive, "log_likelihood": log_likelihood}
    if any(further.values()) and not (model._program and model._program.observed):
        raise InputError(
            "predictive and log_likelihood need a NumPyro or PyMC model with observed variables."
        )
    arguments = {
        "model": model,
        **_counts(chains=chains, draws=draws, thin=thin),
        "kernel": ("hmc" if model._has_grad else "metropolis") if kernel == "auto" else kernel,
        "init": None if init is None else _free_init(model, init),
        **{
            name: 4000 if count is True else whole_number(name, count or 0, 0)
            for name, count in further.items()
        },
        "seed": int(seed),
    }

    def recheck(samples: Samples) -> None:
        sampling.require_same_model(model, samples._witness)

    return Plan(sampling.sample, Samples, None, arguments, job, recheck)


@operation
def run_chains(
    step: Callable[..., Any],
    init: Callable[..., Any],
    chains: int,
    draws: int,
    warmup: int = 0,
    *,
    thin: int = 1,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> Plan[Samples]:
    """Run many chains of your own kernel, and judge whether they converged.

    Args:
        step: step(state, rng) gives the next state, a dict of arrays with a leading chain axis.
        init: init(rng, n) gives the first state of n chains.
        chains: How many chains to run.
        draws: The draws kept from each chain. A larger number on the same out extends the run.
        warmup: The steps before the first that is kept.
        thin: Keep one step in this many.
        seed: Fixes the random numbers that rng gives.
    """
    arguments = {
        "step": UsersFunction(step, "step"),
        "init": UsersFunction(init, "init"),
        **_counts(chains=chains, draws=draws, thin=thin),
        "warmup": whole_number("warmup", warmup, 0),
        "seed": int(seed),
    }

    def recheck(samples: Samples) -> None:
        own_kernel.require_same(own_kernel.probe(step, init, seed)[1], samples._witness)

    return Plan(own_kernel.run_chains, Samples, None, arguments, job, recheck)


@operation
def gibbs(
    energy: Callable[..., Any],
    sites: int,
    levels: int = 2,
    beta: float = 1.0,
    init: Any = None,
    chains: int = 1024,
    draws: int = 500,
    *,
    thin: int = 1,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> Plan[Samples]:
    """Draw from exp(-beta x energy) on a finite space, by random-scan Gibbs sampling.

    Args:
        energy: Takes x, chains by sites, and gives each chain's energy. Infinity forbids a state.
        sites: How many sites a state has.
        levels: A site takes the values from 0 to levels - 1.
        beta: The inverse temperature.
        init: A state to start from, or rows of several. By default, constant and random ones.
        chains: How many chains to run.
        draws: The draws kept from each chain. A step is as many updates as there are sites.
        thin: Keep one step in this many.
        seed: Fixes all random numbers.
    """
    if not (isinstance(beta, Real) and math.isfinite(beta)):
        raise InputError(f"beta must be a finite number, not {beta!r}.")
    start = None if init is None else np.asarray(init)
    arguments = {
        "energy": UsersFunction(energy, "energy"),
        **_counts(sites=sites, chains=chains, draws=draws, thin=thin),
        "levels": whole_number("levels", levels, 2),
        "beta": float(beta),
        "init": start,
        "seed": int(seed),
    }

    def recheck(samples: Samples) -> None:
        own_kernel.require_same(
            discrete.starts_and_witness(energy, sites, levels, start, seed)[1], samples._witness
        )

    return Plan(discrete.gibbs, Samples, None, arguments, job, recheck)


@operation
def sample_glm(
    data: Data,
    formula: Data,
    family: Literal["logistic", "poisson", "gaussian"] = "logistic",
    prior: Mapping[str, Any] | None = None,
    chains: int = 64,
    draws: int = 100,
    *,
    missing: Missing = "error",
    intercept: bool = True,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> Plan[Samples]:
    """Draw from the exact posterior of a generalised linear model on tall data.

    Args:
        data: The table, or the predictors alone.
        formula: A formula of the table's columns, or the response as data.
        family: The law of the response.
        prior: A normal prior on the coefficients, as a dict of mean and cov. By default a weak one, scaled
            to the columns.
        chains: How many chains to run. Each draw of each costs a product with all the rows.
        draws: The draws kept from each chain. A larger number on the same out extends the run.
        missing: Whether a missing or infinite value in a column used is an error, or drops its row.
        intercept: Whether to fit one.
        seed: Fixes all random numbers.
    """
    table, roles = assign_roles(data, formula, intercept, missing)
    arguments = {"roles": roles, "family": family, "prior": prior, **_counts(chains=chains, draws=draws)}
    return Plan(glm.sample_glm, Samples, table, arguments | {"seed": int(seed)}, job)


def _counts(**counts: int) -> dict[str, int]:
    return {name: whole_number(name, count) for name, count in counts.items()}


def _free_init(model: Model, init: Any) -> Any:
    program = model._program
    if program is None:
        return Space(model.params).unconstrain(init)
    if not isinstance(init, Mapping) or init.keys() - program.variables.keys():
        raise InputError(f"init must be a dict with values for some of {', '.join(program.variables)}.")
    return Space(model.params).unconstrain(program.unconstrain(init))
