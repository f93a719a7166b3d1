"""JAX models on an accelerator: the same kernels, with each interval of a segment compiled as one loop."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import FIGURES, Kernel, Trace, tally
from tallgrass.mcmc.targets.jax import JaxTarget, TracedDensity


class DeviceTarget(JaxTarget):
    def walk(
        self, kernel: Kernel, chains: Any, rng: np.random.Generator, draws: int, thin: int, room: int
    ) -> tuple[Any, Trace]:
        # As arrays, settings have the same types whether they were just tuned or read from the store.
        arguments = jax.tree.map(np.asarray, (kernel, chains, rng.integers(2**32, size=2, dtype=np.uint32)))
        key = (room, jax.tree.structure(arguments), *map(np.shape, jax.tree.leaves(arguments)))
        chains, kept = self._call(key, partial(_walk, room=room), *arguments, draws, thin)
        return jax.tree.map(np.array, chains), Trace(*(np.asarray(field)[:draws] for field in kept))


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
    """The trip counts are arguments, so the burn-in and a short last interval use the same compiled code."""
    size, count = chains.position.shape
    clear = jnp.zeros((len(FIGURES), count))

    def move(carry: Any) -> Any:
        chains, figures, key = carry
        rng = _KeyedNoise(key)
        chains, info = kernel.move(density, chains, kernel.noise(rng, size, count))
        return chains, jnp.stack(tally(jnp, figures, info)), rng.key

    def keep(draw: int, carry: Any) -> Any:
        chains, kept, key = carry
        chains, figures, key = density.repeat(thin * kernel.stride, move, (chains, clear, key))
        pairs = zip(kept, (chains.position, chains.logp, figures), strict=True)
        return chains, Trace(*(field.at[draw].set(value) for field, value in pairs)), key

    empty = Trace(*(jnp.zeros((room, *shape, count)) for shape in ((size,), (), (len(FIGURES),))))
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    chains, kept, _ = jax.lax.fori_loop(0, draws, keep, (chains, empty, key))
    return chains, kept
