"""JAX models, in float64. On a CPU only the density is compiled: a whole walk takes longer to compile than
it saves."""

import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.space import Space
from tallgrass.mcmc.walk import EagerDensity

# Evaluations are cut and padded to this many chains, since every other width would compile anew.
_WIDTH = 128


class JaxTarget(EagerDensity):
    has_grad = True

    def __init__(self, model: Model) -> None:
        self.space = Space(model.params)
        self.traced = TracedDensity(model.logp, self.space)
        self._both = jax.jit(self.traced.both)
        self._values = jax.jit(jax.vmap(model._program.values, in_axes=1)) if model._program else None
        self._latest = threading.local()

    def logp(self, position: Array) -> Array:
        return self._evaluated(position)[0]

    def grad(self, position: Array) -> Array:
        return self._evaluated(position)[1:]

    def values(self, position: Array) -> list[Array]:
        if self._values is None:
            return self.space.arguments(self.space.constrain(np, position))
        with jax.enable_x64(True):
            return list(map(np.asarray, self._values(position)))

    def _evaluated(self, position: Array) -> Array:
        """A trajectory asks for the density where it has just asked for the gradient."""
        known, both = getattr(self._latest, "pair", (np.zeros(0), np.zeros(0)))
        if not np.array_equal(known, position):
            count = position.shape[1]
            padded = position[:, np.arange(count + -count % _WIDTH) % count] if count % _WIDTH else position
            with jax.enable_x64(True):
                pieces = [
                    np.asarray(self._both(padded[:, at : at + _WIDTH])) for at in range(0, count, _WIDTH)
                ]
            both = np.concatenate(pieces, axis=1)[:, :count]
            self._latest.pair = position.copy(), both
        return both.copy()


class TracedDensity:
    """The density in JAX's own arrays, for code that JAX compiles."""

    xp: Any = jnp

    def __init__(self, logp: Callable[..., Any], space: Space) -> None:
        self._user_logp = logp
        self._space = space

    def both(self, position: Array) -> Array:
        """The log density, above the gradient."""
        values = self._space.constrain(jnp, position)
        logp, grads = jax.vmap(jax.value_and_grad(self._one))(self._space.arguments(values))
        logp += self._space.log_jacobian(jnp, position)
        return jnp.vstack([logp, self._space.pull_back(jnp, position, values, grads)])

    def logp(self, position: Array) -> Array:
        return self.both(position)[0]

    def grad(self, position: Array) -> Array:
        return self.both(position)[1:]

    def logp_where(self, wanted: Array, position: Array) -> Array:
        return self.logp(position)

    def repeat(self, times: int, body: Callable[[Any], Any], carry: Any) -> Any:
        return jax.lax.fori_loop(0, times, lambda _, carry: body(carry), carry)

    def repeat_while(self, condition: Callable[[Any], Array], body: Callable[[Any], Any], carry: Any) -> Any:
        return jax.lax.while_loop(condition, body, carry)

    def _one(self, point: list[Array]) -> Array:
        logp = jnp.asarray(self._user_logp(*point))
        if logp.shape != () or jnp.iscomplexobj(logp):
            raise InputError(
                f"logp returned {logp.dtype} of shape {logp.shape}. A JAX model's logp takes one point and "
                "returns one real number: sum its terms."
            )
        return logp.astype(float)
