"""The warm-up's work on the workers: a block of chains, or of points, in each task."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tallgrass.engine.run import Run
from tallgrass.errors import TallgrassError
from tallgrass.mcmc.adapters.base import Adapter
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Density, EagerDensity, side_by_side, take
from tallgrass.mcmc.targets.base import Target, make_target
from tallgrass.streams import stream

# Gives a generator for each interval of a task.
Streams = Callable[[int], np.random.Generator]


class BlockMap:
    """`count` tasks of `width` chains. `evaluations` adds up those of the steps taken through it."""

    def __init__(self, run: Run, model: Adapter, width: int, count: int, seed: int) -> None:
        self.run, self.model, self.width, self.count, self.seed = run, model, width, count, seed
        self.evaluations = 0

    def each(self, name: str, function: Callable[[Target, Any, Streams], Any], chains: Any, *key: int) -> Any:
        """The function of each block of a named tuple with the chains on its last axes, joined again."""
        count = np.shape(chains[0])[-1]
        size = self._size(count)
        blocks = [take(chains, np.arange(at, min(at + size, count))) for at in range(0, count, size)]
        return side_by_side(self.map(name, function, blocks, *key))

    def logps(self, name: str, points: Array) -> Array:
        """The log density, which is -inf where it fails."""
        size = self._size(points.shape[1])
        blocks = [points[:, at : at + size] for at in range(0, points.shape[1], size)]
        return np.concatenate(self.map(name, _find_logps, blocks))

    def map(
        self, name: str, function: Callable[[Target, Any, Streams], Any], items: Sequence[Any], *key: int
    ) -> list[Any]:
        task = partial(_counted, self.model, self.width, function, (self.seed, name, *key))
        values, counts = zip(*self.run.map(name, task, list(enumerate(items))), strict=True)
        self.evaluations += sum(counts)
        return list(values)

    def _size(self, columns: int) -> int:
        return self.width * -(-columns // (self.width * self.count))


class TolerantDensity(EagerDensity):
    """The search visits wild places, where a sound model may overflow, or refuse to compute.

    Such errors count as zero density there, and there alone: one that a tuned chain meets reaches the user.
    """

    def __init__(self, density: Density) -> None:
        self._density = density

    def logp(self, position: Array) -> Array:
        return _finite(_tolerate(self._density.logp, position, ()))

    def gradient(self, position: Array) -> tuple[Array, Array]:
        def stacked(points: Array) -> Array:
            grad, memo = self._density.gradient(points)
            return np.vstack([grad, grad[0] if memo is None else memo])

        both = _tolerate(stacked, position, (len(position) + 1,))
        return both[:-1], both[-1]

    def logp_after(self, position: Array, memo: Array) -> Array:
        both = np.vstack([position, memo])
        return _finite(_tolerate(lambda each: self._density.logp_after(each[:-1], each[-1]), both, ()))


def _finite(logp: Array) -> Array:
    return np.where(np.isfinite(logp), logp, -np.inf)


def _tolerate(function: Callable[[Array], Array], points: Array, shape: tuple[int, ...]) -> Array:
    """The function's values, with NaN for the points at which it raises."""
    try:
        return function(points)
    except (TallgrassError, MemoryError):
        raise
    except Exception:
        if points.shape[1] == 1:
            return np.full((*shape, 1), np.nan)
    halves = np.array_split(points, 2, axis=1)
    return np.concatenate([_tolerate(function, half, shape) for half in halves], axis=-1)


def _find_logps(target: Target, points: Array, streams: Streams) -> Array:
    # The user's code may hold a row of data for each point.
    parts = np.array_split(points, -(-points.shape[1] // 128), axis=1)
    return np.concatenate([TolerantDensity(target).logp(part) for part in parts])


@np.errstate(all="ignore")
def _counted(
    model: Adapter,
    width: int,
    function: Callable[[Target, Any, Streams], Any],
    key: tuple[Any, ...],
    item: tuple[int, Any],
) -> tuple[Any, int]:
    target = make_target(model, width)
    return function(target, item[1], partial(stream, *key, item[0])), target.evaluations
