"""What the user declares: a log density and the parameters that it takes."""

import copy
import importlib.util
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from typing import Any, Self

from tallgrass.errors import InputError, missing_extra
from tallgrass.mcmc.constraints import Constraint, real
from tallgrass.mcmc.layout import Variable, check_name
from tallgrass.mcmc.programs.program import Program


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
        # Names a JAX model's compiled code, which a worker keeps across the copies that it receives.
        self._jax_key: str | None = None
        self._program: Program | None = None
        # The JAX platform on which whole walks are compiled, if any.
        self._device = ""
        # Of one among many data sets: what `logp` takes as keywords, and the code that its like share.
        self._data: Mapping[str, Any] | None = None
        self._compiled: Any = None
        # Gives the program of another library's model as that is now, since its data may be changed.
        self._rebuild: Callable[[], Program] | None = None

    @classmethod
    def from_jax(cls, logp: Callable[..., Any], params: int | Mapping[str, Constraint]) -> Self:
        """A model whose `logp` takes one point and is written in JAX. It runs compiled, in float64."""
        require_package("jax", "Model.from_jax")
        model = cls(logp, params, vectorized=False)
        model._jax_key = uuid.uuid4().hex
        return model

    @classmethod
    def from_numpyro(cls, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Self:
        """The model of a NumPyro function called with these arguments. Its plates name the dimensions."""
        require_package("numpyro", "Model.from_numpyro")
        from tallgrass.mcmc.programs.numpyro import NumpyroProgram

        model = cls._of_program(NumpyroProgram(fn, args, kwargs))
        model._rebuild = partial(NumpyroProgram, fn, args, kwargs)
        return model

    @classmethod
    def from_pymc(cls, pymc_model: Any) -> Self:
        """The model of a `pymc.Model`, with its dimensions and coordinates. It runs in JAX where it can."""
        require_package("pymc", "Model.from_pymc")
        from tallgrass.mcmc.programs.pymc_in_jax import CurrentProgram

        rebuild = CurrentProgram(pymc_model)
        model = cls._of_program(rebuild())
        model._rebuild = rebuild
        return model

    @classmethod
    def _of_program(cls, program: Program) -> Self:
        for name in (*program.variables, *program.observed, *program.coords):
            check_name(name)
        if program.in_jax:
            model = cls.from_jax(program.logp, program.size)
        else:
            model = cls(program.logp, program.size, program.grad, vectorized=False)
        model._program = program
        return model

    def _current(self) -> Self:
        """As it is now, for a job."""
        if self._rebuild is None:
            return self
        model = self._of_program(self._rebuild())
        model._jax_key = model._jax_key and self._jax_key
        return model

    def _on(self, platform: str) -> Self:
        if self._jax_key is None:
            raise InputError(
                "Only JAX, NumPyro and PyMC models run on a GPU, and PyMC's only if each operation has a JAX "
                "version. Leave out device."
            )
        model = copy.copy(self)
        model._device = platform
        return model

    @property
    def _has_grad(self) -> bool:
        return self.grad is not None or self._jax_key is not None

    @property
    def _is_batched(self) -> bool:
        """Whether many points cost less than as many calls."""
        return self.vectorized or self._jax_key is not None

    @property
    def _variables(self) -> Mapping[str, Variable]:
        """What is stored of each draw."""
        if self._program is not None:
            return self._program.variables
        return {name: Variable(kind.shape) for name, kind in self.params.items()}

    def _description(self) -> dict[str, Any]:
        """What a job records beside the identity of the code."""
        kinds = {} if self._program else self.params
        return {
            "params": [[name, repr(kinds.get(name)), each.shape] for name, each in self._variables.items()],
            "device": self._device,
            "functions": "jax" if self._jax_key else "vectorized" if self.vectorized else "pointwise",
        }

    def _identity(self) -> object:
        return (self.logp, self.grad) if self._program is None else self._program.functions()

    def __repr__(self) -> str:
        return f"Model({', '.join(f'{name}: {each.shape}' for name, each in self._variables.items())})"


def require_package(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None or importlib.util.find_spec("jax") is None:
        raise missing_extra(purpose, package)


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
                "tg.interval(low, high), tg.simplex(n) or tg.ordered(n)."
            )
    return dict(params)
