"""JAX models on an accelerator: the same kernels, with each leg of a segment compiled as one loop."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.jax_target import JaxTarget, TracedDensity
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.walk import EVENTS, Kernel, Trace, counted_move


class DeviceTarget(JaxTarget):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._platform = model._device
        self._walk = jax.jit(partial(_walk, self.traced), static_argnames="room")

    def walk(
        self, kernel: Kernel, chains: Any, rng: np.random.Generator, draws: int, thin: int, room: int
    ) -> tuple[Any, Trace]:
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        with jax.enable_x64(True), jax.default_device(device_of(self._platform)):
            # As arrays, settings have the same types whether they were just tuned or read from the store.
            kernel = jax.tree.map(np.asarray, kernel)
            chains, trace = self._walk(kernel, chains, key, draws, thin, room=room)
            return jax.tree.map(np.array, chains), Trace(*(np.asarray(field)[:draws] for field in trace))


def device_of(platform: str) -> Any:
    try:
        return jax.devices(platform)[0]
    except RuntimeError:
        raise InputError(
            f'device="{platform}" needs an NVIDIA GPU and JAX\'s CUDA build, which this machine lacks. '
            'Leave out device, or run: pip install "jax[cuda12]"'
        ) from None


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
    density: TracedDensity, kernel: Kernel, chains: Any, key: Array, draws: int, thin: int, room: int
) -> tuple[Any, Trace]:
    """The trip counts are arguments, so the burn-in and a short last leg use the same compiled code."""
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
