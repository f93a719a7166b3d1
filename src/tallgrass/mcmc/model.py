"""What the user declares: a log density and the parameters that it takes."""

import importlib.util
import uuid
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, Self

from tallgrass.errors import InputError, missing_extra
from tallgrass.mcmc.constraints import Constraint, real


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

    @classmethod
    def from_jax(cls, logp: Callable[..., Any], params: int | Mapping[str, Constraint]) -> Self:
        """A model whose `logp` takes one point and is written in JAX. It runs compiled, in float64."""
        if importlib.util.find_spec("jax") is None:
            raise missing_extra("Model.from_jax", "jax")
        model = cls(logp, params, vectorized=False)
        model._jax_key = uuid.uuid4().hex
        return model

    def _description(self) -> dict[str, Any]:
        """What a job records. The density itself is known by its values, since code has no stable name."""
        return {
            "params": [[name, repr(kind), kind.shape] for name, kind in self.params.items()],
            "functions": "jax" if self._jax_key else "vectorized" if self.vectorized else "pointwise",
        }

    def __repr__(self) -> str:
        return f"Model({', '.join(f'{name}: {kind}' for name, kind in self.params.items())})"


def _named(params: Any) -> dict[str, Constraint]:
    if isinstance(params, Integral):
        return {"x": real(int(params))}
    if not isinstance(params, Mapping) or not params:
        raise InputError(
            f'params is a number of dimensions or a dict such as {{"mu": tg.real()}}, not {params!r}.'
        )
    for name, kind in params.items():
        # A name becomes that of a stored array, beside the dimensions "chain" and "draw".
        if not isinstance(name, str) or not name.isidentifier() or name.startswith("__"):
            raise InputError(f"The parameter {name!r} needs a name that would do for a Python variable.")
        if name in ("chain", "draw"):
            raise InputError(f'"{name}" names a dimension of the draws. Give the parameter another name.')
        if not isinstance(kind, Constraint):
            raise InputError(
                f'The parameter "{name}" is declared as {kind!r}. Use tg.real(), tg.positive(), '
                "tg.interval(low, high), tg.simplex(n) or tg.ordered(n)."
            )
    return dict(params)
