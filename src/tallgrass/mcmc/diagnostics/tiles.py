"""The pieces in which stored draws are read: some chains, with all their draws."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from tallgrass.engine.results import ChunkedArray, Region
from tallgrass.engine.run import Run
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import EVENTS

_TILE_NUMBERS, _LEAST_TILE_NUMBERS = 1 << 24, 1 << 19
# Scalars are worked on together while they stay in a core's own cache.
_BATCH_NUMBERS = 1 << 16
# One cache line of a draw's scalars.
_SCALARS_AT_ONCE = 8


class Tile(NamedTuple):
    """With `derive`, its scalars are that function of the draws of all its regions."""

    first_chain: int
    regions: dict[str, Region]
    derive: Callable[[dict[str, Array]], Array] | None = None

    def read(self) -> Iterator[Array]:
        if self.derive is None:
            return (region.read() for region in self.regions.values())
        return iter([self.derive({name: region.read() for name, region in self.regions.items()})])

    def batches(self) -> Iterator[Array]:
        """The draws of a few scalars at a time, as (scalars, chains, draws)."""
        for values in self.read():
            values = values.reshape(*values.shape[:2], -1)
            batch = max(1, _BATCH_NUMBERS // math.prod(values.shape[:2]))
            for start in range(0, values.shape[2], turned := max(batch, _SCALARS_AT_ONCE)):
                few = values[:, :, start : start + turned].transpose(0, 2, 1).astype(float, order="C")
                yield from (few[:, at : at + batch].swapaxes(0, 1) for at in range(0, few.shape[1], batch))


def tiles(arrays: Mapping[str, ChunkedArray]) -> list[Tile]:
    """A tile is a block of chains, a few small ones, or a part that keeps it under 128 MB."""
    spec = next(iter(arrays.values())).spec
    chains, block = spec.shape[0], spec.chunks[0]
    per_chain = sum(math.prod(array.spec.shape[1:]) for array in arrays.values())
    block *= max(1, _LEAST_TILE_NUMBERS // (block * per_chain))
    height = math.ceil(block / math.ceil(block * per_chain / _TILE_NUMBERS))
    spans = [
        slice(first, min(first + height, start + block, chains))
        for start in range(0, chains, block)
        for first in range(start, min(start + block, chains), height)
    ]
    return [
        Tile(span.start, {name: array.region((span,)) for name, array in arrays.items()}) for span in spans
    ]


def count_events(run: Run, stats: Mapping[str, ChunkedArray]) -> Counter[str]:
    stored = {name: stats[name] for name in (*EVENTS, "n_steps") if name in stats}
    counts = run.fold("flags", tiles(stored), _count, np.add).tolist() if stored else []
    return Counter(dict(zip(stored, counts, strict=True)))


def count_above(run: Run, array: ChunkedArray, level: float) -> int:
    pieces = [each._replace(derive=partial(_is_above, level)) for each in tiles({"values": array})]
    return int(run.fold("above", pieces, _count, np.add)[0])


def _is_above(level: float, draws: dict[str, Array]) -> Array:
    return draws["values"] >= level


def _count(tile: Tile) -> Array:
    return np.array([values.sum(dtype=np.int64) for values in tile.read()])
