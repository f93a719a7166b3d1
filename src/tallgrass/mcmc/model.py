"""What the user declares: a log density and the parameters that it takes, or a model of another library."""

import os
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from typing import Any, Self

from tallgrass.arguments import is_a
from tallgrass.engine.plan import Code
from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import Adapter, ModelOfData, require_package
from tallgrass.mcmc.adapters.functions import FunctionAdapter, FunctionOfData
from tallgrass.mcmc.constraints import Constraint, real
from tallgrass.mcmc.layout import check_name
from tallgrass.store.job import Location

_STAN_PACKAGES = "stanli", "bridgestan"


class Model:
    """A log density, up to a constant, over named and constrained parameters.

    Args:
        logp: Takes the parameters positionally, each with a leading chain axis, and returns one value a
            chain. It is written on the constrained scale: Jacobians are added for you.
        params: A number d, for one unconstrained vector "x", or a dict such as
            `{"mu": tg.real(), "tau": tg.positive(), "z": tg.real(8)}`.
        grad: Takes the same arguments and returns the gradient of `logp`: one array, or a tuple with one
            for each parameter. Without it, sampling uses Metropolis.
        vectorized: If false, `logp` and `grad` take one point, with no chain axis.
    """

    def __init__(
        self,
        logp: Callable[..., Any],
        params: int | Mapping[str, Constraint],
        grad: Callable[..., Any] | None = None,
        vectorized: bool = True,
    ) -> None:
        if not callable(logp) or not (grad is None or callable(grad)):
            raise InputError("A model is Model(logp, params, grad=None), where logp and grad are functions.")
        self.logp = logp
        self.params = _named(params)
        self.grad = grad
        self.vectorized = vectorized
        self._in_jax, self._key = False, uuid.uuid4().hex
        # Of another library's model: gives its adapter as it is now, since its data may be changed.
        self._of_library: Callable[[], Adapter] | None = None
        self._source: object = logp

    @classmethod
    def from_jax(cls, logp: Callable[..., Any], params: int | Mapping[str, Constraint]) -> Self:
        """A model whose `logp` takes one point and is written in JAX. It runs compiled, in float64."""
        require_package("jax", "Model.from_jax")
        model = cls(logp, params, vectorized=False)
        model._in_jax = True
        return model

    @classmethod
    def from_numpyro(cls, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Self:
        """The model of a NumPyro function called with these arguments. Its plates name the dimensions."""
        require_package("numpyro", "Model.from_numpyro")
        from tallgrass.mcmc.adapters.numpyro import NumpyroAdapter

        return cls._from_library(partial(NumpyroAdapter, fn, args, kwargs), fn)

    @classmethod
    def from_pymc(cls, pymc_model: Any) -> Self:
        """The model of a `pymc.Model`, with its dimensions and coordinates. It runs in JAX where it can."""
        require_package("pymc", "Model.from_pymc")
        from tallgrass.mcmc.adapters.pymc_in_jax import CurrentAdapter

        return cls._from_library(CurrentAdapter(pymc_model), pymc_model)

    @classmethod
    def from_stan(cls, program: Location, data: Location | Mapping[str, Any] | None = None) -> Self:
        """The model of a Stan program, as it and its data are now.

        Args:
            program: A .stan file, the program's text, or a .so file that BridgeStan has compiled.
            data: A dict, or a JSON file.
        """
        require_package("stan", "Model.from_stan", _STAN_PACKAGES)
        from tallgrass.mcmc.adapters.stan import Program, StanAdapter

        read = Program.read(program)
        return cls._from_library(StanAdapter(read, data).replace, read.label)

    @classmethod
    def _from_library(cls, adapt: Callable[[], Adapter], source: object) -> Self:
        adapter = adapt().check_names()
        model = cls(adapter.logp, adapter.params, adapter.grad, vectorized=False)
        model._of_library, model._source = adapt, source
        return model

    def _adapt(self) -> Adapter:
        if self._of_library is not None:
            return self._of_library()
        return FunctionAdapter(self.logp, self.params, self.grad, self.vectorized, self._in_jax)

    def _describe_source(self) -> tuple[str, object]:
        return "Model", self._source

    def _identity(self) -> object:
        return self._adapt()._identity()

    def __repr__(self) -> str:
        return (
            f"Model({', '.join(f'{name}: {each.shape}' for name, each in self._adapt().variables.items())})"
        )


def adapt(model: Any) -> Adapter:
    """Whatever `sample` takes, as it is now."""
    if is_a(model, "pymc", "Model"):
        model = Model.from_pymc(model)
    elif is_a(model, "bambi", "Model"):
        require_package("pymc", "A Bambi model")
        from tallgrass.mcmc.adapters.bambi import adapt_bambi

        model = Model._from_library(adapt_bambi(model).replace, model)
    elif names_stan(model):
        model = Model.from_stan(model)
    if not isinstance(model, Model):
        raise InputError(
            f"model must be a tg.Model(logp, params), or a PyMC or Bambi model, not a {type(model).__name__}."
        )
    adapter = model._adapt()
    if not adapter.in_jax:
        return adapter
    from tallgrass.mcmc.targets.traced import add_current_key

    return add_current_key(adapter, model._key)


def identify_model(model: Adapter) -> Code:
    """A model that is traced is known by what it computes, and not by the code that made it."""
    return Code(
        {"model": model}, "model", partial(_identify, model) if model.in_jax or model.shapes else None
    )


def _identify(model: Adapter) -> Mapping[str, object]:
    from tallgrass.mcmc.targets.traced import identify

    return identify(model)


def names_stan(model: Any) -> bool:
    is_text = isinstance(model, str) and "{" in model
    return is_text or (isinstance(model, str | os.PathLike) and str(model).endswith((".stan", ".so")))


def adapt_for_data(model: Any) -> ModelOfData:
    """Whatever `sample_each` takes."""
    if names_stan(model):
        require_package("stan", "A Stan program", _STAN_PACKAGES)
        from tallgrass.mcmc.adapters.stan import Program, StanOfData

        return StanOfData(Program.read(model))
    if is_a(model, "pymc", "Model"):
        require_package("pymc", "A PyMC model")
        from tallgrass.mcmc.adapters.pymc_in_jax import PymcOfData

        return PymcOfData(model)
    if isinstance(model, Model):
        if not isinstance(adapter := model._adapt(), FunctionAdapter):
            raise InputError(
                "This model has its data built in. Pass the NumPyro function, the PyMC model or the Stan "
                "file itself."
            )
        return FunctionOfData(adapter)
    if not callable(model):
        raise InputError(
            "model must be a NumPyro function, a PyMC model, a Stan file or a tg.Model whose logp takes "
            f"the data as keywords, not a {type(model).__name__}."
        )
    require_package("numpyro", "A NumPyro model")
    from tallgrass.mcmc.adapters.numpyro import NumpyroOfData

    return NumpyroOfData(model)


def _named(params: Any) -> dict[str, Constraint]:
    if isinstance(params, Integral):
        return {"x": real(int(params))}
    if not isinstance(params, Mapping) or not params:
        raise InputError(
            f'params is a number of dimensions or a dict such as {{"mu": tg.real()}}, not {params!r}.'
        )
    for name, kind in params.items():
        check_name(name)
        if not isinstance(kind, Constraint):
            raise InputError(
                f'The parameter "{name}" is declared as {kind!r}. Use tg.real(), tg.positive(), '
                "tg.interval(low, high), tg.integer(low, high), tg.simplex(n) or tg.ordered(n)."
            )
    return dict(params)
