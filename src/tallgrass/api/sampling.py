"""The public functions of MCMC."""

from numbers import Integral
from typing import Any, Literal, Unpack

from tallgrass.api.operation import operation
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.errors import InputError
from tallgrass.mcmc import sample as sampling
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.samples import Samples
from tallgrass.mcmc.space import Space


@operation
def sample(
    model: Model,
    chains: int = 1024,
    draws: int = 500,
    kernel: Literal["auto", "hmc", "metropolis"] = "auto",
    init: Any = None,
    thin: int = 1,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> Plan[Samples]:
    """Draw from a model's posterior with many independent chains, and judge whether they converged.

    Args:
        model: The density and its parameters.
        chains: How many chains to run.
        draws: The draws kept from each chain. A larger number on the same out extends the run.
        kernel: "auto" is "hmc" where the model has a gradient, and else "metropolis".
        init: Where the search for modes starts: a dict of values on the constrained scale, of one point or
            of several along a leading axis. By default the starts are spread widely.
        thin: Keep one step in this many.
        seed: Fixes all random numbers.
    """
    if not isinstance(model, Model):
        raise InputError(f"model must be a tg.Model(logp, params), not a {type(model).__name__}.")
    has_grad = model.grad is not None or model._jax_key is not None
    if kernel == "hmc" and not has_grad:
        raise InputError('kernel="hmc" needs a gradient. Give the model grad, or use Model.from_jax.')
    arguments = {
        "model": model,
        "chains": _count("chains", chains),
        "draws": _count("draws", draws),
        "kernel": ("hmc" if has_grad else "metropolis") if kernel == "auto" else kernel,
        "init": None if init is None else Space(model.params).unconstrain(init),
        "thin": _count("thin", thin),
        "seed": int(seed),
    }

    def recheck(samples: Samples) -> None:
        sampling.require_same_model(model, samples._witness)

    return Plan(sampling.sample, Samples, None, arguments, job, recheck)


def _count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    return int(value)
