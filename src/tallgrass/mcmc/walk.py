"""What kernels and targets promise one another, and the record of a walk."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.store.records import record

T = TypeVar("T")


@record
class Chains(NamedTuple):
    """The state of a block of chains, one column each. A gradient-free kernel keeps no rows of `grad`.

    A kernel may have a named tuple of its own, with a `position` and a `logp`, and the chains on last axes.
    """

    position: Array
    logp: Array
    grad: Array


def take(chains: Any, index: Array) -> Any:
    return type(chains)(*(np.take(field, index, axis=-1) for field in chains))


def side_by_side(blocks: Sequence[Any]) -> Any:
    return type(blocks[0])(*(np.concatenate(field, axis=-1) for field in zip(*blocks, strict=True)))


class Outcome(NamedTuple):
    """What became of each chain's proposal. The fields after `acceptance` are the events."""

    acceptance: Array
    diverging: Array
    nan_density: Array
    round_trips: Array = False


EVENTS = Outcome._fields[1:]


@record
class Trace(NamedTuple):
    """Kept draws along the first axis. `events` counts each kind since the draw before."""

    position: Array
    logp: Array
    events: Array


class Density(Protocol):
    """The log density on the free coordinates, in the array library `xp`."""

    xp: Any

    def logp(self, position: Array) -> Array: ...

    def grad(self, position: Array) -> Array: ...

    def logp_where(self, wanted: Array, position: Array) -> Array:
        """Right for the wanted chains, and anything for the others."""

    def repeat(self, times: int, body: Callable[[T], T], carry: T) -> T:
        """A loop, which JAX compiles without knowing `times`."""

    def repeat_while(self, condition: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T: ...


class EagerDensity:
    """The loops of a density that computes at once, in NumPy."""

    xp: Any = np

    def logp(self, position: Array) -> Array:
        raise NotImplementedError

    def grad(self, position: Array) -> Array:
        raise NotImplementedError

    def logp_where(self, wanted: Array, position: Array) -> Array:
        logp = np.full(len(wanted), -np.inf)
        logp[wanted] = self.logp(position[:, wanted])
        return logp

    def repeat(self, times: int, body: Callable[[T], T], carry: T) -> T:
        for _ in range(times):
            carry = body(carry)
        return carry

    def repeat_while(self, condition: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
        while condition(carry):
            carry = body(carry)
        return carry

    def walk(
        self, kernel: "Kernel", chains: Any, rng: np.random.Generator, draws: int, thin: int, room: int
    ) -> tuple[Any, Trace]:
        size, count = chains.position.shape
        clear = tuple(np.zeros((len(EVENTS), count), np.int32))
        counts = np.empty((draws, len(EVENTS), count), np.int32)
        trace = Trace(np.empty((draws, size, count)), np.empty((draws, count)), counts)
        for draw in range(draws):
            events = clear
            for _ in range(thin * kernel.stride):
                chains, events = counted_move(self, kernel, chains, rng, events)
            for field, value in zip(trace, (chains.position, chains.logp, events), strict=True):
                field[draw] = value
        return chains, trace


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

    def move(self, density: Density, chains: Any, noise: Any) -> tuple[Any, Outcome]: ...


def accept(xp: Any, old: Chains, new: Chains, log_ratio: Array, uniform: Array) -> tuple[Chains, Array]:
    """The Metropolis rule, and its probabilities. A ratio that is NaN or infinite is a rejection."""
    chance = xp.where(xp.isfinite(log_ratio), xp.exp(xp.minimum(log_ratio, 0.0)), 0.0)
    taken = uniform < chance
    return Chains(*(xp.where(taken, after, before) for before, after in zip(old, new, strict=True))), chance


def counted_move(density: Density, kernel: Kernel, chains: Any, rng: Noise, events: Any) -> tuple[Any, Any]:
    """One move with fresh noise, adding to the count of each event."""
    chains, outcome = kernel.move(density, chains, kernel.noise(rng, *chains.position.shape))
    return chains, tuple(count + new for count, new in zip(events, outcome[1:], strict=True))
