"""Models that the user writes as functions of declared parameters, in NumPy or in JAX."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import Adapter, Dataset, ModelOfData, find_keywords, join_bounds
from tallgrass.mcmc.constraints import Array, Constraint, Integer
from tallgrass.mcmc.layout import Variable

# What a worker holds once it has compiled with JAX.
JAX_BYTES = 400_000_000


class FunctionAdapter(Adapter):
    def __init__(
        self,
        logp: Callable[..., Any],
        params: Mapping[str, Constraint],
        grad: Callable[..., Any] | None,
        vectorized: bool,
        in_jax: bool,
    ) -> None:
        self.declared, self.vectorized, self.in_jax = (logp, grad, params), vectorized, in_jax
        discrete = {name: kind for name, kind in params.items() if isinstance(kind, Integer)}
        self.params = {name: kind for name, kind in params.items() if name not in discrete} | discrete
        self.logp, self.grad = (self._logp, grad and self._grad) if discrete else (logp, grad)
        self.integers = join_bounds(
            {name: (kind.low, kind.high) for name, kind in discrete.items()},
            {name: kind.shape for name, kind in discrete.items()},
        )
        self.variables = {
            name: Variable(kind.shape, "int64" if name in discrete else "float64")
            for name, kind in params.items()
        }
        self.latent, self.libraries = list(params), JAX_BYTES if in_jax else 0

    def _identity(self) -> object:
        return self.declared[:2]

    def _logp(self, *values: Array, **data: Array) -> Array:
        return self.declared[0](*self._as_declared(values), **data)

    def _grad(self, *values: Array) -> tuple[Array, ...]:
        """The user's has an entry for each continuous parameter, or for each of all."""
        grad, names = (
            self.declared[1],
            [name for name in self.latent if not isinstance(self.params[name], Integer)],
        )
        assert grad is not None
        found = grad(*self._as_declared(values))
        found = found if isinstance(found, tuple) else (found,)
        if len(found) not in (len(names), len(values)):
            raise InputError(f"grad must return a tuple with one array for each of {', '.join(names)}.")
        given = dict(zip(names if len(found) == len(names) else self.latent, found, strict=True))
        return (*(given[name] for name in names), *map(np.zeros_like, values[len(names) :]))

    def _as_declared(self, values: Sequence[Array]) -> list[Array]:
        given = dict(zip(self.params, values, strict=True))
        return [given[name].astype(each.dtype) for name, each in self.variables.items()]


class FunctionOfData(ModelOfData):
    def __init__(self, adapter: FunctionAdapter) -> None:
        super().__init__(*find_keywords(adapter.declared[0], len(adapter.params)))
        self._adapter = adapter
        self.in_jax, self.has_grad, self.scalars = adapter.in_jax, adapter.has_grad, adapter.size

    def trace(self, fixed: Dataset, examples: Dataset) -> Adapter:
        (logp, grad, params), vectorized = self._adapter.declared, self._adapter.vectorized
        return FunctionAdapter(
            partial(logp, **fixed), params, grad and partial(grad, **fixed), vectorized, self.in_jax
        )

    def identity(self) -> object:
        return self._adapter._identity(), repr(self._adapter._description())
