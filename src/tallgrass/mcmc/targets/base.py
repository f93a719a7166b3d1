"""A model as the sampler sees it: a density on free coordinates, evaluated for many chains at once."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from tallgrass.engine.run import reduce_resumably
from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import Adapter
from tallgrass.mcmc.constraints import Array, Positive
from tallgrass.mcmc.kernels.base import Density, EagerDensity, Kernel, Trace, Turn
from tallgrass.mcmc.kernels.integers import Conditional
from tallgrass.mcmc.layout import batched_block, device_block, pointwise_block
from tallgrass.mcmc.space import Space
from tallgrass.streams import stream

T = TypeVar("T")


# Under this, a positive parameter would round to 0.
_LEAST_LOG = -708.0

# A seed, and the name of a stream.
Key = tuple[Any, ...]


class Target(Density, Protocol):
    """A density that takes and returns NumPy arrays, whatever computes it. Each task has its own.

    `evaluations` counts the points at which it has computed the density, its gradient or both. One that
    `is_fused` compiles whole loops, and is slow unless it gets many turns at once.
    """

    space: Space
    has_grad: bool
    is_fused: bool
    evaluations: int

    def values(self, position: Array, names: Sequence[str], seeds: Array) -> list[Array]:
        """These of the model's variables, with the chain axis first. Each column has a seed."""

    def scan(
        self, turn: Turn[T], settings: Any, state: T, marks: Array, noise: Callable[[Any], Any], rng: Any
    ) -> tuple[T, Array]:
        """A turn for each of the marks, each with its `noise(rng)`: the last state, and the rows of all."""

    def walk(
        self, kernel: Kernel, chains: Any, rng: np.random.Generator, draws: int, thin: int, room: int
    ) -> tuple[Any, Trace]:
        """Take `draws` x `thin` steps. A shorter walk is a prefix of a longer one.

        `room` is the most draws that the job will ask for at once: the size that compiled code is made for.
        """


def make_target(model: Adapter, width: int) -> Target:
    """`width` is the number of chains for which a compiled density is made."""
    if model.held is not None:
        return cast(Target, _ConditionalTarget(make_target(model.replace(held=None), width), model.held))
    if not model.in_jax:
        return NumpyTarget(model)
    from tallgrass.mcmc.targets.batched import DataSetTarget
    from tallgrass.mcmc.targets.device import DeviceTarget
    from tallgrass.mcmc.targets.jax import JaxTarget

    if model.data is not None:
        return DataSetTarget(model, width)
    return (DeviceTarget if model.device else JaxTarget)(model, width)


def choose_block(model: Adapter, chains: int) -> int:
    """How many of the chains move together, in one task. No timing has a say, since the bits depend on it."""
    if model.data is not None:
        return chains
    if not model.in_jax:
        return (
            batched_block(model.variables, chains, None)
            if model.vectorized
            else pointwise_block(chains, model.has_grad)
        )
    from tallgrass.mcmc.targets.jax import Compiled

    choose = device_block if model.device else batched_block
    return choose(model.variables, chains, Compiled.of(model).work)


def long_walk(
    target: Target, kernel: Kernel, chains: Any, keys: Sequence[Key], draws: int, thin: int, interval: int
) -> tuple[Any, Trace]:
    """A walk in intervals of `interval` draws, so that a slow one is resumed where it was. Each has a key."""

    def advance(state: tuple[Any, list[Trace]], number: int) -> tuple[Any, list[Trace]]:
        length = min(interval, draws - number * interval)
        chains, trace = target.walk(kernel, state[0], stream(*keys[number]), length, thin, interval)
        return chains, [*state[1], trace]

    traces: list[Trace] = []
    chains, traces = run_intervals(target, (chains, traces), advance, -(-draws // interval))
    return chains, Trace(*map(np.concatenate, zip(*traces, strict=True)))


def run_intervals(target: Any, state: T, advance: Callable[[T, int], T], intervals: int) -> T:
    """`reduce_resumably`, with the same count of evaluations whether or not it was resumed."""

    def counted(carry: tuple[T, int], interval: int) -> tuple[T, int]:
        target.evaluations = carry[1]
        return advance(carry[0], interval), target.evaluations

    state, target.evaluations = reduce_resumably((state, target.evaluations), counted, range(intervals))
    return state


def cut_intervals(at_once: bool, turns: int) -> list[Array]:
    """The numbers of the turns, all in one interval or each in its own."""
    return list(np.arange(turns).reshape(1 if at_once else turns, -1))


class _ConditionalTarget(Conditional):
    def __init__(self, target: Target, held: Array) -> None:
        super().__init__(target, held)
        self._target, self.space, self.has_grad = target, target.space, target.has_grad

    @property
    def evaluations(self) -> int:
        return self._target.evaluations

    @evaluations.setter
    def evaluations(self, count: int) -> None:
        self._target.evaluations = count


class NumpyTarget(EagerDensity):
    def __init__(self, model: Adapter) -> None:
        self.model = model
        self.space = Space(model.params)
        self.has_grad = model.has_grad
        kinds = model.params.values()
        self._logs = np.repeat([isinstance(each, Positive) for each in kinds], [each.size for each in kinds])
        self.evaluations = 0

    def logp(self, position: Array) -> Array:
        self.evaluations += position.shape[1]
        return self.logp_after(position, None)

    def logp_after(self, position: Array, memo: Array) -> Array:
        if self.model.logp_and_grad is not None:
            return self.model.logp_and_grad(position)[0] if memo is None else memo
        position, values, lost = self._finite(position)
        arguments = self._arguments(values)
        if self.model.vectorized:
            logp = _checked("logp", self.model.logp(*arguments), position.shape[1:], vectorized=True)
        else:
            logp = _stacked("logp", [self.model.logp(*point) for point in zip(*arguments, strict=True)], ())
        logp = logp + self.space.log_jacobian(np, position)
        return logp if lost is None else np.where(lost, -np.inf, logp)

    def gradient(self, position: Array) -> tuple[Array, Array]:
        self.evaluations += position.shape[1]
        if self.model.logp_and_grad is not None:
            return self.model.logp_and_grad(position)[::-1]
        return self._grad(position), None

    def _grad(self, position: Array) -> Array:
        position, values, lost = self._finite(position)
        arguments = self._arguments(values)
        labels = [f'grad for "{name}"' for name in self.space.params]
        if self.model.vectorized:
            grads = [
                _checked(label, grad, argument.shape, vectorized=True)
                for label, grad, argument in zip(labels, self._grads(arguments), arguments, strict=True)
            ]
        else:
            columns = zip(*(self._grads(point) for point in zip(*arguments, strict=True)), strict=True)
            grads = [
                _stacked(label, column, argument.shape[1:])
                for label, column, argument in zip(labels, columns, arguments, strict=True)
            ]
        grad = self.space.pull_back(np, position, values, grads)
        # Always a copy: the user's function may return a buffer that it will write to again.
        return np.array(grad, order="C") if lost is None else np.where(lost, np.nan, grad)

    def values(self, position: Array, names: Sequence[str], seeds: Array) -> list[Array]:
        return self.model.evaluate(position, names, seeds)

    def _finite(self, position: Array) -> tuple[Array, list[Array], Array | None]:
        """Positions and values that are safe to show the user's code, and which chains had overflowed.

        A diverging trajectory reaches infinity or 0, which many libraries refuse with an exception.
        """
        values = self.space.constrain(np, position)
        lost = None
        is_lost = ~np.isfinite(np.concatenate(values) if values[1:] else values[0])
        if is_lost.any() or position[self._logs].min(initial=0) < _LEAST_LOG:
            lost = is_lost.any(axis=0) | (position[self._logs] < _LEAST_LOG).any(axis=0)
            position = np.where(lost, 0.0, position)
            values = self.space.constrain(np, position)
        return position, values, lost

    def _arguments(self, values: list[Array]) -> list[Array]:
        """Copies, so that `x -= mean` in the user's code can't move the chains."""
        return self.space.arguments([value.copy() for value in values])

    def _grads(self, arguments: Any) -> Any:
        assert self.model.grad is not None
        grads = self.model.grad(*arguments)
        if len(arguments) == 1 and not (isinstance(grads, tuple) and len(grads) == 1):
            return (grads,)
        if not isinstance(grads, tuple | list) or len(grads) != len(arguments):
            raise InputError(
                f"grad must return a tuple with one array for each of {', '.join(self.space.params)}."
            )
        return grads


def _checked(what: str, returned: Any, shape: tuple[int, ...], vectorized: bool) -> Array:
    value = np.asarray(returned)
    if value.dtype.kind not in "iuf":
        raise InputError(f"{what} must return real numbers, but returned {returned!r:.60}.")
    if value.shape != shape:
        advice = (
            f"The first axis is that of the {shape[0]} chains: keep it, and sum with axis=-1. "
            "For a function of one point, pass vectorized=False."
            if vectorized
            else "With vectorized=False it gets one point, with no chain axis."
        )
        raise InputError(f"{what} returned shape {value.shape}, where {shape} is needed. {advice}")
    return value.astype(float, copy=False)


def _stacked(what: str, returned: Any, shape: tuple[int, ...]) -> Array:
    _checked(what, returned[0], shape, vectorized=False)
    return np.array(returned, dtype=float)
