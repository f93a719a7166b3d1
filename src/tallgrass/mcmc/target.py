"""A model as the sampler sees it: a density on free coordinates, evaluated for many chains at once."""

import threading
from typing import Any, Protocol

import numpy as np

from tallgrass.engine.steps.stopovers import in_legs
from tallgrass.engine.streams import stream
from tallgrass.errors import InputError, ProbeFailed
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.space import Space
from tallgrass.mcmc.walk import Density, EagerDensity, Kernel, Trace

_WITNESSES = 32
_MOST_COMPILED = 4

_compiled: "dict[tuple[str, str], Target]" = {}
_lock = threading.Lock()


class Target(Density, Protocol):
    """A density that takes and returns NumPy arrays, whatever computes it."""

    space: Space
    has_grad: bool

    def values(self, position: Array) -> list[Array]:
        """Each of the model's variables, with the chain axis first."""

    def walk(
        self, kernel: Kernel, chains: Any, rng: np.random.Generator, draws: int, thin: int, room: int
    ) -> tuple[Any, Trace]:
        """Take `draws` x `thin` steps. A shorter walk is a prefix of a longer one.

        `room` is the most draws that the job will ask for at once: the size that compiled code is made for.
        """


def target_of(model: Model) -> Target:
    if model._jax_key is None:
        return NumpyTarget(model)
    from tallgrass.mcmc.device_target import DeviceTarget
    from tallgrass.mcmc.jax_target import JaxTarget

    # A process keeps its latest targets, so that it compiles once a worker, not once a task.
    with _lock:
        key = model._jax_key, model._device
        kind = DeviceTarget if model._device else JaxTarget
        target = _compiled[key] = _compiled.pop(key) if key in _compiled else kind(model)
        if len(_compiled) > _MOST_COMPILED:
            del _compiled[next(iter(_compiled))]
        return target


def long_walk(
    target: Target, kernel: Kernel, chains: Any, key: tuple[Any, ...], draws: int, thin: int, leg: int
) -> tuple[Any, list[Trace]]:
    """A walk in legs of `leg` draws, so that a slow one is resumed where it was. `key` names its streams."""

    def advance(state: tuple[Any, list[Trace]], number: int) -> tuple[Any, list[Trace]]:
        length = min(leg, draws - number * leg)
        chains, trace = target.walk(kernel, state[0], stream(*key, number), length, thin, leg)
        return chains, [*state[1], trace]

    check_unchanged(target, chains.position, chains.logp)
    traces: list[Trace] = []
    return in_legs((chains, traces), advance, range(-(-draws // leg)))


def check_unchanged(target: Target, position: Array, stored_logp: Array) -> None:
    """Chains may go on only under the density that brought them here."""
    position, stored_logp = position[:, :_WITNESSES], stored_logp[:_WITNESSES]
    if not np.allclose(target.logp(position), stored_logp, rtol=1e-9, atol=1e-7, equal_nan=True):
        raise ProbeFailed(
            "The model has changed: the stored states no longer give the stored densities. "
            "Use another out, or pass overwrite=True to start again."
        )


class NumpyTarget(EagerDensity):
    def __init__(self, model: Model) -> None:
        self.model = model
        self.space = Space(model.params)
        self.has_grad = model.grad is not None

    def logp(self, position: Array) -> Array:
        position, values, lost = self._finite(position)
        arguments = self._arguments(values)
        if self.model.vectorized:
            logp = _checked("logp", self.model.logp(*arguments), position.shape[1:], vectorized=True)
        else:
            logp = _stacked("logp", [self.model.logp(*point) for point in zip(*arguments, strict=True)], ())
        logp = logp + self.space.log_jacobian(np, position)
        return logp if lost is None else np.where(lost, -np.inf, logp)

    def grad(self, position: Array) -> Array:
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

    def values(self, position: Array) -> list[Array]:
        return self.space.arguments(self.space.constrain(np, position))

    def _finite(self, position: Array) -> tuple[Array, list[Array], Array | None]:
        """Positions and values that are safe to show the user's code, and which chains had overflowed.

        A diverging trajectory reaches infinity, which many libraries refuse with an exception.
        """
        values = self.space.constrain(np, position)
        lost = None
        if not all(np.isfinite(value).all() for value in values):
            lost = ~np.isfinite(np.concatenate(values)).all(axis=0)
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
