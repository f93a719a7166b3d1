"""JAX models, in float64. The density and single trajectories are compiled, for the model's device."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.extend import core

from tallgrass.errors import InputError
from tallgrass.hashes import hash_array
from tallgrass.mcmc.adapters.base import Adapter
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains, EagerDensity, Kernel, StepInfo
from tallgrass.mcmc.kernels.hmc import Hmc
from tallgrass.mcmc.kernels.integers import Sweep, WithinGibbs
from tallgrass.mcmc.kernels.isokinetic import Isokinetic
from tallgrass.mcmc.space import Space
from tallgrass.mcmc.targets.jax_setup import (
    COMPILER_OPTIONS,
    equations_in,
    explaining_failures,
    in_float64,
    lift_constants,
    map_constants,
    over_points,
    stacks_matrices,
    wait_for_arguments,
)
from tallgrass.streams import stream

_MOST_MODELS = 4
# Draws are turned into the model's variables so many at a time, unless these are large.
_VALUES_AT_ONCE, _VALUE_NUMBERS = 256, 1 << 20

_latest: "dict[str, Compiled]" = {}
_lock, _turn = threading.Lock(), threading.Lock()


class Compiled:
    """A model's compiled functions, which a process keeps across the copies of the model that it receives."""

    def __init__(self, model: Adapter) -> None:
        self.density = TracedDensity(model.logp, Space(model.params), over_points)
        # By device: the density, and the data that each call gives it.
        self._placed: dict[str, tuple[TracedDensity, Any]] = {"": (self.density, {})}
        self._example = {
            name: jax.ShapeDtypeStruct(each.shape, each.dtype) for name, each in (model.data or {}).items()
        }
        self._functions: dict[Any, Any] = {}
        # For code of a padded length: whether it is right for data of each number of rows.
        self.serves_rows: dict[int, bool] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, model: Adapter) -> "Compiled":
        if isinstance(model.compiled, Compiled):
            return model.compiled
        return (_latest.get(model.key) or cls(model)).register(model.key)

    def register(self, key: str) -> "Compiled":
        """Gives the one that the process keeps under the key, which is this unless it has one."""
        with _lock:
            found = _latest[key] = _latest.pop(key, self)
            if len(_latest) > _MOST_MODELS:
                del _latest[next(iter(_latest))]
            return found

    @cached_property
    def work(self) -> int:
        """How many numbers go into one density."""
        equations = equations_in(self.jaxpr)
        return sum(
            times * getattr(value.aval, "size", 0) for each, times in equations for value in each.outvars
        )

    @cached_property
    def jaxpr(self) -> Any:
        """The density of one point, traced."""
        with in_float64():
            return jax.make_jaxpr(self.density.of_point)(self.density.zeros(), self._example)

    @cached_property
    def _takes_turns(self) -> bool:
        """A density that has a stack of matrices of its own runs for one thread at a time."""
        return stacks_matrices(self.jaxpr)

    def find_index_fault(self, point: list[Array], data: Mapping[str, Array]) -> str | None:
        """Of plain indexing there. A model that asks for clipping or filling is left alone."""
        if not self._indexes_plainly:
            return None
        fault = self.call("indices", _find_index_errors, point, data).get()
        return None if fault is None else fault.rpartition(": ")[2].strip(". ")

    @cached_property
    def _indexes_plainly(self) -> bool:
        plain, equations = jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS, equations_in(self.jaxpr)
        indexing = [each for each, _ in equations if each.primitive.name in ("gather", "dynamic_slice")]
        return {each.params.get("mode", plain) for each in indexing} == {plain}

    def measure_rounding(self, model: Adapter, position: Array) -> float:
        """How far the last bit of its float32 values moves the posterior, in about its standard deviations.

        That is the spread, over these draws, of the change in the log density.
        """
        data = dict(model.data or {})
        if not (model.rounded or self._nudged is not self.jaxpr):
            return 0.0
        nudged = data | {name: _nudge(data[name].astype(np.float32)).astype(float) for name in model.rounded}

        def find_changes(density: TracedDensity, position: Array, data: Any, nudged: Any) -> Array:
            def of_point(point: list[Array]) -> Array:
                (moved,) = core.jaxpr_as_fun(self._nudged)(*jax.tree.leaves((point, nudged)))
                return moved - density.of_point(point, data)

            return over_points(of_point, model_space.arguments(model_space.constrain(jnp, position)))

        model_space = Space(model.params)
        changes = np.asarray(self.call(("rounding", position.shape), find_changes, position, data, nudged))
        return float(changes[np.isfinite(changes)].std()) if np.isfinite(changes).any() else 0.0

    @cached_property
    def _nudged(self) -> Any:
        return map_constants(_nudge, self.jaxpr)

    def call(self, key: object, function: Callable[..., Any], *arguments: Any, device: str = "") -> Any:
        """`function(density, *arguments)`, compiled for each `key`: once, however many threads ask."""
        with in_float64(device or "cpu"), explaining_failures():
            if (key, device) not in self._functions:
                with self._lock:
                    if (key, device) not in self._functions:
                        self._functions[key, device] = self._compile(function, arguments, device)
            arguments = wait_for_arguments(arguments)
            # A GPU runs one program at a time, but would hold the memory of all that wait.
            with _turn if device or self._takes_turns else nullcontext():
                return jax.block_until_ready(self._functions[key, device](*arguments))

    def _compile(self, function: Callable[..., Any], arguments: Any, device: str) -> Callable[..., Any]:
        if device not in self._placed:
            self._placed[device] = self.density.place_on(device)
        density, data = self._placed[device]
        program = jax.jit(lambda data, *rest: function(TracedDensity.given(density, data), *rest))
        return partial(program.lower(data, *arguments).compile(COMPILER_OPTIONS.get(device)), data)


class JaxTarget(EagerDensity):
    """Evaluations are cut and padded to `width` points, since every other width would compile anew."""

    has_grad = True

    def __init__(self, model: Adapter, width: int) -> None:
        self.space, self.evaluations = Space(model.params), 0
        self._compiled, self._model, self._width = Compiled.of(model), model, width
        self._call = partial(self._compiled.call, device=model.device)

    def logp(self, position: Array) -> Array:
        return self.gradient(position)[1]

    def gradient(self, position: Array) -> tuple[Array, Array]:
        pieces = [
            np.asarray(self._call(self._width, _stacked, piece)) for piece in _padded(position, self._width)
        ]
        self.evaluations += len(pieces) * self._width
        both = np.concatenate(pieces, axis=1)[:, : position.shape[1]]
        return both[1:], both[0]

    def move(self, kernel: Any, chains: Any, noise: Any) -> tuple[Any, StepInfo]:
        is_trajectory = isinstance(kernel, Hmc | Isokinetic) and kernel.scaling is None
        if not (is_trajectory or isinstance(kernel, WithinGibbs | Sweep)) or len(chains.logp) != self._width:
            before = self.evaluations
            chains, info = kernel.move(self, chains, noise)
            return chains, info._replace(n_steps=(self.evaluations - before) // len(chains.logp))
        if not isinstance(kernel, Sweep):
            kernel = kernel._replace(step_size=np.full(self._width, kernel.step_size))
        leaves, structure = jax.tree.flatten((kernel, chains.grad))
        key = (structure, *map(np.shape, leaves))
        rows, size = np.asarray(self._call(key, _moved, kernel, chains, noise)), self.space.size
        info = StepInfo(*rows[(last := size + 1 + len(chains.grad)) :])
        self.evaluations += int(info.n_steps.sum())
        return Chains(rows[:size], rows[size], rows[size + 1 : last]), info

    def values(self, position: Array, names: Sequence[str], seeds: Array) -> list[Array]:
        variables = self._model.variables
        if (constrain := self._model.constrain) is None:
            return self.space.values(position, names)

        def of_point(point: Array) -> list[Array]:
            found = dict(zip(variables, constrain(point), strict=True))
            return [found[name] for name in names]

        size = sum(math.prod(variables[name].shape) for name in names)
        pieces = [
            self._compiled.call(tuple(names), lambda _, piece: over_points(of_point, piece.T), piece)
            for piece in _padded(position, int(np.clip(_VALUE_NUMBERS // max(size, 1), 1, _VALUES_AT_ONCE)))
        ]
        return [np.concatenate(each)[: position.shape[1]] for each in zip(*pieces, strict=True)]


def _padded(position: Array, width: int) -> list[Array]:
    count = position.shape[1]
    padded = position[:, np.arange(count + -count % width) % count] if count % width else position
    return [padded[:, at : at + width] for at in range(0, count, width)]


def _nudge(values: Any) -> Any:
    """Each float32 one step up or down, unless it is a whole number that float32 holds exactly."""
    if getattr(values, "dtype", None) != np.float32:
        return values
    old = np.asarray(values)
    is_rounded = np.isfinite(old) & ((np.floor(old) != old) | (np.abs(old) > 2**24))
    if not is_rounded.any():
        return values
    ways = stream(0, "nudge", hash_array(old)).choice(np.array([-np.inf, np.inf], np.float32), old.shape)
    return np.where(is_rounded, np.nextafter(old, ways), old)


def _find_index_errors(density: "TracedDensity", point: list[Array], data: Any) -> Any:
    return checkify.checkify(density.of_point, checkify.index_checks)(point, data)[0]


def _stacked(density: "TracedDensity", position: Array) -> Array:
    return jnp.vstack(density.both(position))


def _moved(density: "TracedDensity", kernel: Kernel, chains: Chains, noise: Any) -> Array:
    """As one array, since each that leaves JAX has its price."""
    chains, info = kernel.move(density, chains, noise)
    return jnp.vstack([*chains, *(each + jnp.zeros_like(chains.logp) for each in info)])


class TracedDensity:
    """The density in JAX's own arrays, for code that JAX compiles. `logp` takes the `data` as keywords."""

    xp: Any = jnp

    def __init__(self, logp: Callable[..., Any], space: Space, over: Callable[..., Any]) -> None:
        self._user_logp, self._space, self._over = logp, space, over
        self.data: Mapping[str, Array] = {}
        # So that JAX traces the user's function once, for all the code that calls it.
        self.of_point, self._of_block = jax.jit(self._one), jax.jit(self._both)

    def zeros(self) -> list[Array]:
        return [np.zeros(kind.shape) for kind in self._space.params.values()]

    @classmethod
    def given(cls, density: "TracedDensity", data: Mapping[str, Array]) -> Self:
        """The density for these data, on the code that has been traced."""
        other = cls.__new__(cls)
        vars(other).update(vars(density), data=data)
        return other

    def place_on(self, device: str) -> tuple["TracedDensity", Mapping[str, Array]]:
        """The density for the default device, and its large constants there, which are now its `data`."""
        # Else a GPU rounds the factors of a float32 product to 11 bits.
        with jax.default_matmul_precision("highest"):
            logp, data = lift_constants(lambda point: self._one(point, {}), self.zeros())
        over = over_points if device == "cpu" else lambda function, points: jax.vmap(function)(points)
        return TracedDensity(logp, self._space, over), jax.device_put(jax.tree.map(np.asarray, data))

    def both(self, position: Array) -> tuple[Array, Array]:
        logp, grad = self._of_block(position, self.data)
        return logp, grad

    def _both(self, position: Array, data: Any) -> tuple[Array, Array]:
        values = self._space.constrain(jnp, position)
        logp, grads = self._over(
            lambda point: jax.value_and_grad(self.of_point)(point, data), self._space.arguments(values)
        )
        logp += self._space.log_jacobian(jnp, position)
        # Beyond a boundary the gradient is often NaN, which would pass for a divergence.
        return logp, jnp.where(logp == -jnp.inf, 0.0, self._space.pull_back(jnp, position, values, grads))

    def logp(self, position: Array) -> Array:
        return self.both(position)[0]

    def gradient(self, position: Array) -> tuple[Array, Array]:
        return self.both(position)[::-1]

    def logp_after(self, position: Array, memo: Array) -> Array:
        return memo

    def logp_where(self, wanted: Array, position: Array) -> Array:
        return self.logp(position)

    def move(self, kernel: Kernel, chains: Any, noise: Any) -> tuple[Any, StepInfo]:
        return kernel.move(self, chains, noise)

    def repeat(self, times: int, body: Callable[[Any], Any], carry: Any) -> Any:
        return jax.lax.fori_loop(0, times, lambda _, carry: body(carry), carry)

    def repeat_while(self, condition: Callable[[Any], Array], body: Callable[[Any], Any], carry: Any) -> Any:
        return jax.lax.while_loop(condition, body, carry)

    def _one(self, point: list[Array], data: Any) -> Array:
        logp = jnp.asarray(self._user_logp(*point, **data))
        if logp.shape != () or jnp.iscomplexobj(logp):
            raise InputError(
                f"logp returned {logp.dtype} of shape {logp.shape}. A JAX model's logp takes one point and "
                "returns one real number: sum its terms."
            )
        return logp.astype(float)
