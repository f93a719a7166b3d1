"""What kernels and targets promise one another, and the record of a walk."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array

T = TypeVar("T")


@record("mcmc.Chains")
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


class StepInfo(NamedTuple):
    """What became of each chain's proposal. `outside` says that it ended calmly where the density is zero."""

    acceptance: Array
    diverging: Array
    nan_density: Array
    round_trips: Array = False
    n_steps: Array = 1
    energy: Array = 0.0
    step_size: Array = 0.0
    outside: Array = False


EVENTS = ("diverging", "nan_density", "round_trips")
# Between two kept draws these are added up, and of the other figures the last is kept.
SUMMED = (*EVENTS, "n_steps", "acceptance")
FIGURES = (*SUMMED, "energy", "step_size")


@record("mcmc.Trace")
class Trace(NamedTuple):
    """Kept draws along the first axis, each with its `FIGURES`."""

    position: Array
    logp: Array
    figures: Array


class Density(Protocol):
    """The log density on the free coordinates, in the array library `xp`."""

    xp: Any

    def logp(self, position: Array) -> Array: ...

    def both(self, position: Array) -> tuple[Array, Array]:
        """The log density and its gradient."""

    def gradient(self, position: Array) -> tuple[Array, Array]:
        """The gradient, and whatever `logp_after` needs. Only some densities get both for one price."""

    def logp_after(self, position: Array, memo: Array) -> Array: ...

    def logp_where(self, wanted: Array, position: Array) -> Array:
        """Right for the wanted chains, and anything for the others."""

    def move(self, kernel: "Kernel", chains: Any, noise: Any) -> tuple[Any, StepInfo]:
        """The kernel's own move, in the quickest way."""

    def repeat(self, times: int, body: Callable[[T], T], carry: T) -> T:
        """A loop, which JAX compiles without knowing `times`."""

    def repeat_while(self, condition: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T: ...


# (density, settings, state, mark, noise) -> (state, rows with a column for each chain). It is pure.
Turn = Callable[[Density, Any, T, Array, Any], tuple[T, Sequence[Array]]]


class EagerDensity:
    """The loops of a density that computes at once, in NumPy."""

    xp: Any = np
    is_fused = False

    def logp(self, position: Array) -> Array:
        raise NotImplementedError

    def gradient(self, position: Array) -> tuple[Array, Array]:
        raise NotImplementedError

    def logp_after(self, position: Array, memo: Array) -> Array:
        return memo

    def both(self, position: Array) -> tuple[Array, Array]:
        grad, memo = self.gradient(position)
        return self.logp_after(position, memo), grad

    def move(self, kernel: "Kernel", chains: Any, noise: Any) -> tuple[Any, StepInfo]:
        return kernel.move(self, chains, noise)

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

    def scan(
        self, turn: Turn[T], settings: Any, state: T, marks: Array, noise: Callable[[Any], Any], rng: Any
    ) -> tuple[T, Array]:
        found = []
        for mark in marks:
            state, rows = turn(self, settings, state, mark, noise(rng))
            found.append(np.vstack(rows))
        return state, np.array(found)

    def walk(
        self, kernel: "Kernel", chains: Any, rng: np.random.Generator, draws: int, thin: int, room: int
    ) -> tuple[Any, Trace]:
        size, count = chains.position.shape
        shapes = ((size,), (), (len(FIGURES),))
        kept = Trace(*(np.zeros((draws, *shape, count)) for shape in shapes))
        for draw, figures in enumerate(kept.figures):
            for _ in range(thin * kernel.stride):
                chains, info = self.move(kernel, chains, kernel.noise(rng, size, count))
                figures[:] = tally(np, figures, info)
            kept.position[draw], kept.logp[draw] = chains.position, chains.logp
        return chains, kept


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

    def move(self, density: Density, chains: Any, noise: Any) -> tuple[Any, StepInfo]: ...


class Move(NamedTuple):
    """The rows of `adapting_move`. `step_size` is that for the next move."""

    chains: Chains
    info: StepInfo
    step_size: Array
    independent: Array

    @classmethod
    def of_rows(cls, rows: Array, size: int) -> "Move":
        """With the moves along the last axis but one of each field."""
        rows, last = np.moveaxis(rows, -2, 0), -len(StepInfo._fields) - 2
        *info, step_size, independent = rows[last:]
        position, grad = (np.moveaxis(each, 0, -3) for each in (rows[:size], rows[size + 1 : last]))
        return cls(Chains(position, rows[size], grad), StepInfo(*info), step_size, independent)


def adapting_move(
    density: Density, settings: tuple[Any, float], state: tuple[Chains, Array], gain: Array, noise: Any
) -> tuple[tuple[Chains, Array], list[Array]]:
    """A `Turn` after which each chain's step size moves toward the acceptance, unless the `gain` is 0."""
    xp, (kernel, acceptance), (chains, step_size) = density.xp, settings, state
    stepping = kernel._replace(step_size=step_size) if hasattr(kernel, "step_size") else kernel
    chains, info = density.move(stepping, chains, noise)
    none = xp.zeros(len(step_size))
    kernel = getattr(kernel, "continuous", kernel)
    independent = kernel.is_independent(noise) if hasattr(kernel, "is_independent") else none
    # Neither an independent proposal nor one beyond a boundary says much about the step.
    says = xp.where(independent, 0.0, xp.where(info.outside, 0.05, 1.0))
    # A trajectory that fails outright counts double, since such places hold a chain for long.
    failed = 0 if hasattr(kernel, "is_independent") else info.acceptance < 0.02
    step_size = xp.minimum(step_size * xp.exp(gain * says * (info.acceptance - failed - acceptance)), 5.0)
    return (chains, step_size), [*chains, *(none + each for each in info), step_size, independent]


def find_acceptance(xp: Any, log_ratio: Array) -> Array:
    """Metropolis's. A ratio that is NaN or infinite is a rejection."""
    return xp.where(xp.isfinite(log_ratio), xp.exp(xp.minimum(log_ratio, 0.0)), 0.0)


def accept(xp: Any, old: Chains, new: Chains, log_ratio: Array, uniform: Array) -> tuple[Chains, Array]:
    """The Metropolis rule, and its probabilities."""
    probability = find_acceptance(xp, log_ratio)
    taken = uniform < probability
    return Chains(
        *(xp.where(taken, after, before) for before, after in zip(old, new, strict=True))
    ), probability


def tally(xp: Any, figures: Array, info: StepInfo) -> list[Array]:
    """The `FIGURES` since the last kept draw, after one more move."""
    return [
        (figures[row] if name in SUMMED else xp.zeros(figures.shape[1])) + getattr(info, name)
        for row, name in enumerate(FIGURES)
    ]


def lengths_squared(xp: Any, columns: Array) -> Array:
    return xp.einsum("...ij,...ij->...j", columns, columns)
