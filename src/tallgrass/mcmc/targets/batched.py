"""JAX models that take data. Whole loops are compiled, once for all data sets of the same shapes.

A call takes several data sets one after another. That is as quick as side by side, none waits for another's
longer trajectory, and each has the bits that it would have alone.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tallgrass.mcmc.adapters.base import Adapter
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import FIGURES, SUMMED, Chains, Move, Trace, Turn, adapting_move
from tallgrass.mcmc.space import Space
from tallgrass.mcmc.targets.jax import Compiled, JaxTarget, TracedDensity
from tallgrass.mcmc.targets.jax_setup import over_points

T = TypeVar("T")

# A compiled call has room for so many data sets and so many turns, unless they are large.
_MOST_SLOTS, _MOST_TURNS, _MOST_NUMBERS = 16, 50, 1 << 17


class BatchedTarget:
    """As a `Target`, for models that share their code. Every array has a leading axis for them."""

    is_fused, evaluations = True, 0

    def __init__(self, models: Sequence[Adapter], width: int) -> None:
        model = models[0]
        self._compiled, self._model, self._width = Compiled.of(model), model, width
        self.space, self._count = Space(model.params), len(models)
        self._data = jax.tree.map(lambda *each: np.array(each), *(each.data for each in models))
        numbers = sum(each[0].size for each in self._data.values()) + _MOST_TURNS * width * self.space.size
        self._slots = min(max(1, _MOST_NUMBERS // numbers), _MOST_SLOTS)

    def among(self, chosen: Array) -> "BatchedTarget":
        some = copy.copy(self)
        some._data, some._count = pick(self._data, chosen), len(chosen)
        return some

    def both(self, position: Array) -> tuple[Array, Array]:
        rows = self._of_points("gradient", _gradient_along, position, self.space.size)
        return rows[:, 0], rows[:, 1:]

    def scalars(self, position: Array, names: Sequence[str]) -> Array:
        """A row for each scalar of these variables."""
        if self._model.constrain is None:
            count, size, points = position.shape
            values = dict(
                zip(
                    self.space.params,
                    self.space.constrain(np, position.swapaxes(0, 1).reshape(size, -1)),
                    strict=True,
                )
            )
            return np.concatenate([values[name] for name in names]).reshape(-1, count, points).swapaxes(0, 1)
        rows = sum(math.prod(self._model.variables[name].shape) for name in names)
        return self._of_points(tuple(names), partial(_values, self._model, names), position, rows)

    def scan(
        self,
        turn: Turn[T],
        settings: Any,
        state: T,
        marks: Array,
        noise: Callable[[Any], Any],
        rng: "Streams",
    ) -> tuple[T, Array]:
        settings = jax.tree.map(lambda each: each if np.ndim(each) else np.full(self._count, each), settings)
        key = turn, jax.tree.structure(settings), *(np.shape(each)[1:] for each in jax.tree.leaves(settings))
        room, found = self._room(self.space.size), []
        for first in range(0, len(marks), room):
            some = np.tile(marks[first : first + room], (self._count, 1))
            state, rows = self._looped(
                key, turn, settings, state, [some, *noise(rng.for_turns(some.shape[1]))], room
            )
            found.append(rows)
        return state, np.concatenate(found, axis=1)

    def walk(
        self, kernel: Any, chains: Chains, rng: "Streams", draws: int, thin: int
    ) -> tuple[Chains, Trace]:
        size, apart, parts = self.space.size, thin * int(np.max(kernel.stride)), []
        noise, at_once = (
            partial(kernel.noise, size=size, chains=self._width),
            max(1, self._room(size) // apart),
        )
        state = chains, np.zeros_like(chains.logp) + np.expand_dims(getattr(kernel, "step_size", 0.0), -1)
        for first in range(0, draws, at_once):
            gains = np.zeros(min(at_once, draws - first) * apart)
            state, rows = self.scan(adapting_move, (kernel, 0.0), state, gains, noise, rng)
            rows = rows.reshape(self._count, -1, apart, *rows.shape[2:])
            last, summed = Move.of_rows(rows[:, :, -1], size), Move.of_rows(rows.sum(axis=2), size)
            figures = [getattr((summed if name in SUMMED else last).info, name) for name in FIGURES]
            parts.append([last.chains.position.swapaxes(1, 2), last.chains.logp, np.stack(figures, axis=2)])
        return state[0], Trace(*(np.concatenate(each, axis=1) for each in zip(*parts, strict=True)))

    def _room(self, rows: int) -> int:
        return min(max(1, _MOST_NUMBERS // (self._width * rows + 1)), _MOST_TURNS)

    def _of_points(self, key: object, turn: Turn[Any], position: Array, rows: int) -> Array:
        (count, size, points), room = position.shape, self._room(max(rows, self.space.size))
        filled = position[..., np.arange(points + -points % self._width) % points]
        pieces = filled.reshape(count, size, -1, self._width).swapaxes(1, 2)
        found = [
            self._looped(key, turn, (), (), [pieces[:, at : at + room]], room)[1]
            for at in range(0, pieces.shape[1], room)
        ]
        return np.concatenate(found, axis=1).swapaxes(1, 2).reshape(count, -1, filled.shape[2])[..., :points]

    def _looped(
        self, key: object, turn: Turn[T], settings: Any, state: T, inputs: list[Array], room: int
    ) -> tuple[T, Array]:
        turns, found = inputs[0].shape[1], []
        for first in range(0, self._count, self._slots):
            some, count = slice(first, first + self._slots), min(self._slots, self._count - first)
            whole = pick((self._data, settings, state, np.full(self._count, turns)), some)
            given = jax.tree.map(lambda each: _filled(each, self._slots), whole)
            series = [_filled(each[some], self._slots, room) for each in inputs]
            ended, rows = jax.tree.map(
                np.asarray, self._compiled.call(key, partial(_loops, turn), *given, series)
            )
            found.append((pick(ended, slice(count)), rows[:count, :turns]))
        joined: tuple[T, Array] = jax.tree.map(lambda *each: np.concatenate(each), *found)
        return joined


class Streams:
    """A generator for each data set, asked as one."""

    def __init__(self, each: Sequence[np.random.Generator], turns: tuple[int, ...] = ()) -> None:
        self.each, self._turns = each, turns

    def among(self, chosen: Array) -> "Streams":
        return Streams([self.each[at] for at in chosen])

    def for_turns(self, turns: int) -> "Streams":
        return Streams(self.each, (turns,))

    def random(self, size: tuple[int, ...]) -> Array:
        return np.array([each.random((*self._turns, *size)) for each in self.each])

    def standard_normal(self, size: tuple[int, ...]) -> Array:
        return np.array([each.standard_normal((*self._turns, *size)) for each in self.each])


class DataSetTarget(JaxTarget):
    """One data set, on the same code."""

    is_fused = True

    def __init__(self, model: Adapter, width: int) -> None:
        super().__init__(model, width)
        self._alone = BatchedTarget([model], width)

    def gradient(self, position: Array) -> tuple[Array, Array]:
        self.evaluations += position.shape[1]
        logp, grad = self._alone.both(position[None])
        return grad[0], logp[0]

    def values(self, position: Array, names: Sequence[str], seeds: Array) -> list[Array]:
        shapes = [self._model.variables[name].shape for name in names]
        pieces = np.split(
            self._alone.scalars(position[None], names)[0], list(accumulate(map(math.prod, shapes[:-1])))
        )
        return [
            piece.T.reshape(position.shape[1], *shape) for piece, shape in zip(pieces, shapes, strict=True)
        ]

    def scan(
        self, turn: Turn[T], settings: Any, state: T, marks: Array, noise: Callable[[Any], Any], rng: Any
    ) -> tuple[T, Array]:
        return pick(self._alone.scan(turn, *pick((settings, state), None), marks, noise, Streams([rng])), 0)

    def walk(
        self, kernel: Any, chains: Any, rng: np.random.Generator, draws: int, thin: int, room: int
    ) -> tuple[Any, Trace]:
        if not isinstance(chains, Chains):
            return super().walk(kernel, chains, rng, draws, thin, room)
        return pick(self._alone.walk(*pick((kernel, chains), None), Streams([rng]), draws, thin), 0)


class _OfData(TracedDensity):
    """Along a trajectory it leaves out the density itself, whose logarithms are often most of the work."""

    def gradient(self, position: Array) -> tuple[Array, Array]:
        values = self._space.constrain(jnp, position)
        grads = self._over(
            lambda point: jax.grad(self.of_point)(point, self.data), self._space.arguments(values)
        )
        grad = self._space.pull_back(jnp, position, values, grads)
        # As beyond a boundary. The Metropolis test is right for any force that depends on the place alone.
        return jnp.where(jnp.isnan(grad), 0.0, grad), position[0]

    def logp_after(self, position: Array, memo: Array) -> Array:
        return self.logp(position)


def pick(tree: T, index: Any) -> T:
    """Each array in nested tuples and dicts, at an index of its first axis."""
    found: T = jax.tree.map(lambda each: np.asarray(each)[index], tree)
    return found


def _filled(values: Array, *lengths: int) -> Array:
    whole = np.zeros((*lengths, *values.shape[len(lengths) :]), values.dtype)
    whole[tuple(map(slice, values.shape))] = values
    return whole


def _loops(turn: Turn[T], density: TracedDensity, *slots: Any) -> Any:
    @jax.jit  # So that it is traced once, for its shape and for the loop.
    def stacked(data: Any, settings: Any, state: T, mark: Array, *noise: Array) -> tuple[T, Array]:
        state, rows = turn(_OfData.given(density, data), settings, state, mark, noise)
        return state, jnp.vstack(rows, dtype=float)

    def loop(data: Any, settings: Any, state: T, turns: Array, inputs: list[Array]) -> Any:
        def advance(at: int, carry: tuple[T, Array]) -> tuple[T, Array]:
            state, rows = stacked(data, settings, carry[0], *(each[at] for each in inputs))
            return state, carry[1].at[at].set(rows)

        shape = jax.eval_shape(stacked, data, settings, state, *(each[0] for each in inputs))[1].shape
        return jax.lax.fori_loop(0, turns, advance, (state, jnp.zeros((len(inputs[0]), *shape))))

    return jax.lax.map(lambda slot: loop(*slot), slots)


def _gradient_along(
    density: Any, _: object, state: T, position: Array, noise: object
) -> tuple[T, Sequence[Array]]:
    return state, density.both(position)


def _values(
    model: Adapter, names: Sequence[str], density: Any, _: object, state: T, position: Array, noise: object
) -> tuple[T, list[Array]]:
    assert model.constrain is not None
    values = over_points(partial(model.constrain, **density.data), position.T)
    found = dict(zip(model.variables, values, strict=True))
    return state, [found[name].reshape(position.shape[1], -1).T for name in names]
