"""Models that the user writes as functions of declared parameters, in NumPy or in JAX."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tallgrass.mcmc.adapters.base import Adapter, Dataset, ModelOfData, find_keywords
from tallgrass.mcmc.constraints import Constraint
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
        self.logp, self.params, self.grad, self.vectorized, self.in_jax = (
            logp,
            params,
            grad,
            vectorized,
            in_jax,
        )
        self.variables = {name: Variable(kind.shape) for name, kind in params.items()}
        self.latent, self.libraries = list(params), JAX_BYTES if in_jax else 0

    def _identity(self) -> object:
        return self.logp, self.grad


class FunctionOfData(ModelOfData):
    def __init__(self, adapter: FunctionAdapter) -> None:
        super().__init__(*find_keywords(adapter.logp, len(adapter.params)))
        self._adapter = adapter
        self.in_jax, self.has_grad, self.scalars = adapter.in_jax, adapter.has_grad, adapter.size

    def trace(self, fixed: Dataset, examples: Dataset) -> Adapter:
        logp, grad = self._adapter.logp, self._adapter.grad
        return self._adapter.replace(logp=partial(logp, **fixed), grad=grad and partial(grad, **fixed))

    def identity(self) -> object:
        return self._adapter._identity(), repr(self._adapter._description())
