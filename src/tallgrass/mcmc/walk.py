"""What kernels and targets promise one another, and the record of a walk."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.store.records import record

T = TypeVar("T")


@record
class Chains(NamedTuple):
    """The state of a block of chains, one column each. A gradient-free kernel keeps no rows of `grad`."""

    position: Array
    logp: Array
    grad: Array

    def take(self, index: Array) -> "Chains":
        return Chains(*(np.take(field, index, axis=-1) for field in self))


class Outcome(NamedTuple):
    """What became of each chain's proposal."""

    acceptance: Array
    diverging: Array
    nan_density: Array


class Trace(NamedTuple):
    """Kept draws along the first axis. A flag is set if it was at any step since the draw before."""

    position: Array
    logp: Array
    diverging: Array
    nan_density: Array


class Density(Protocol):
    """The log density on the free coordinates, in the array library `xp`."""

    xp: Any

    def logp(self, position: Array) -> Array: ...

    def grad(self, position: Array) -> Array: ...

    def repeat(self, times: int, body: Callable[[T], T], carry: T) -> T:
        """A loop, which JAX compiles without knowing `times`."""


class Noise(Protocol):
    """The part of NumPy's Generator that kernels may use."""

    def random(self, size: tuple[int, ...], /) -> Array: ...

    def standard_normal(self, size: tuple[int, ...], /) -> Array: ...


class Kernel(Protocol):
    """A named tuple of settings, which JAX takes as arguments and so compiles once for all values."""

    @property
    def stride(self) -> int:
        """How many calls of `move` make one step."""

    def noise(self, rng: Noise, size: int, chains: int) -> Any: ...

    def move(self, density: Density, chains: Chains, noise: Any) -> tuple[Chains, Outcome]: ...


def accept(xp: Any, old: Chains, new: Chains, log_ratio: Array, uniform: Array) -> tuple[Chains, Array]:
    """The Metropolis rule, and its probabilities. A ratio that is NaN or infinite is a rejection."""
    chance = xp.where(xp.isfinite(log_ratio), xp.exp(xp.minimum(log_ratio, 0.0)), 0.0)
    taken = uniform < chance
    return Chains(*(xp.where(taken, after, before) for before, after in zip(old, new, strict=True))), chance


def flagged_move(
    density: Density, kernel: Kernel, chains: Chains, rng: Noise, flags: tuple[Array, Array]
) -> tuple[Chains, tuple[Array, Array]]:
    """One move with fresh noise, adding its troubles to `flags`."""
    chains, outcome = kernel.move(density, chains, kernel.noise(rng, *chains.position.shape))
    return chains, (flags[0] | outcome.diverging, flags[1] | outcome.nan_density)
