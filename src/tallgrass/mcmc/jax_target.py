"""JAX models: the same kernels, with a whole segment compiled as one loop, in float64."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.space import Space
from tallgrass.mcmc.walk import EVENTS, EagerDensity, Kernel, Trace, counted_move

T = TypeVar("T")

# Evaluations outside a walk are padded to this many chains, since every other width would compile anew.
_WIDTH = 128
_MOST_KEPT = 4
_targets: dict[str | None, "JaxTarget"] = {}
_lock = threading.Lock()


def compiled(model: Model) -> "JaxTarget":
    """This process's one target for the model, so that it compiles once a worker, not once a task."""
    with _lock:
        target = _targets.pop(model._jax_key, None) or JaxTarget(model)
        _targets[model._jax_key] = target
        if len(_targets) > _MOST_KEPT:
            del _targets[next(iter(_targets))]
        return target


class JaxTarget(EagerDensity):
    has_grad = True

    def __init__(self, model: Model) -> None:
        self.space = Space(model.params)
        traced = _TracedDensity(model.logp, self.space)
        # One function for both, since compiling takes longer than all that the pilot evaluates.
        self._both = jax.jit(lambda position: jnp.vstack([traced.logp(position), traced.grad(position)]))
        self._values = jax.jit(jax.vmap(model._program.values, in_axes=1)) if model._program else None
        self._walk = jax.jit(partial(_walk, traced), static_argnames="room")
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
            both = _in_fixed_widths(self._both, position)
            self._latest.pair = position.copy(), both
        return both.copy()

    def walk(
        self, kernel: Kernel, chains: Any, rng: np.random.Generator, draws: int, thin: int, room: int
    ) -> tuple[Any, Trace]:
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        with jax.enable_x64(True):
            # As arrays, settings have the same types whether they were just tuned or read from the store.
            kernel = jax.tree.map(np.asarray, kernel)
            chains, trace = self._walk(kernel, chains, key, draws, thin, room=room)
            return jax.tree.map(np.array, chains), Trace(*(np.asarray(field)[:draws] for field in trace))


class _TracedDensity:
    xp: Any = jnp

    def __init__(self, logp: Callable[..., Any], space: Space) -> None:
        self._user_logp = logp
        self._space = space

    def logp(self, position: Array) -> Array:
        arguments = self._space.arguments(self._space.constrain(jnp, position))
        return jax.vmap(self._one)(arguments) + self._space.log_jacobian(jnp, position)

    def grad(self, position: Array) -> Array:
        values = self._space.constrain(jnp, position)
        grads = jax.vmap(jax.grad(self._one))(self._space.arguments(values))
        return self._space.pull_back(jnp, position, values, grads)

    def repeat(self, times: int, body: Callable[[T], T], carry: T) -> T:
        last: T = jax.lax.fori_loop(0, times, lambda _, carry: body(carry), carry)
        return last

    def repeat_while(self, condition: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
        return jax.lax.while_loop(condition, body, carry)

    def logp_where(self, wanted: Array, position: Array) -> Array:
        return self.logp(position)

    def _one(self, point: list[Array]) -> Array:
        logp = jnp.asarray(self._user_logp(*point))
        if logp.shape != () or jnp.iscomplexobj(logp):
            raise InputError(
                f"logp returned {logp.dtype} of shape {logp.shape}. A JAX model's logp takes one point and "
                "returns one real number: sum its terms."
            )
        return logp.astype(float)


class _KeyedNoise:
    """NumPy's way of asking for random numbers, on a JAX key."""

    def __init__(self, key: Array) -> None:
        self.key = key

    def random(self, size: tuple[int, ...]) -> Array:
        self.key, key = jax.random.split(self.key)
        return jax.random.uniform(key, size)

    def standard_normal(self, size: tuple[int, ...]) -> Array:
        self.key, key = jax.random.split(self.key)
        return jax.random.normal(key, size)


def _walk(
    density: _TracedDensity, kernel: Kernel, chains: Any, key: Array, draws: int, thin: int, room: int
) -> tuple[Any, Trace]:
    """The trip counts are arguments, so the burn-in and a short last segment use the same compiled code."""
    size, count = chains.position.shape
    clear = tuple(jnp.zeros((len(EVENTS), count), jnp.int32))

    def move(carry: Any) -> Any:
        chains, events, key = carry
        rng = _KeyedNoise(key)
        return *counted_move(density, kernel, chains, rng, events), rng.key

    def keep(draw: int, carry: Any) -> Any:
        chains, trace, key = carry
        chains, events, key = density.repeat(thin * kernel.stride, move, (chains, clear, key))
        kept = zip(trace, (chains.position, chains.logp, jnp.stack(events)), strict=True)
        return chains, Trace(*(field.at[draw].set(value) for field, value in kept)), key

    counts = jnp.zeros((room, len(EVENTS), count), jnp.int32)
    empty = Trace(jnp.zeros((room, size, count)), jnp.zeros((room, count)), counts)
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    chains, trace, _ = jax.lax.fori_loop(0, draws, keep, (chains, empty, key))
    return chains, trace


def _in_fixed_widths(function: Callable[[Array], Array], position: Array) -> Array:
    count = position.shape[1]
    if count % _WIDTH:
        position = position[:, np.arange(count + -count % _WIDTH) % count]
    with jax.enable_x64(True):
        pieces = [function(position[:, start : start + _WIDTH]) for start in range(0, count, _WIDTH)]
        return np.concatenate(pieces, axis=-1)[..., :count]
