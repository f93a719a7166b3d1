"""The pieces in which stored draws are read: some chains, with all their draws."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tallgrass.engine.chunked import ChunkedArray, Region
from tallgrass.mcmc.constraints import Array

_TILE_NUMBERS = 1 << 24
# One cache line of a draw's scalars.
_SCALARS_AT_ONCE = 8


class Tile(NamedTuple):
    first_chain: int
    regions: dict[str, Region]

    def scalars(self) -> Iterator[Array]:
        """Each scalar's draws in turn, as (chains, draws)."""
        for region in self.regions.values():
            values = region.read()
            values = values.reshape(*values.shape[:2], -1)
            for start in range(0, values.shape[2], _SCALARS_AT_ONCE):
                few = (
                    values[:, :, start : start + _SCALARS_AT_ONCE].transpose(0, 2, 1).astype(float, order="C")
                )
                yield from few.transpose(1, 0, 2)


def tiles(arrays: Mapping[str, ChunkedArray]) -> list[Tile]:
    """Each block of chains is one tile, or as many as keep a tile under 128 MB."""
    spec = next(iter(arrays.values())).spec
    chains, block = spec.shape[0], spec.chunks[0]
    per_chain = sum(math.prod(array.spec.shape[1:]) for array in arrays.values())
    height = math.ceil(block / math.ceil(block * per_chain / _TILE_NUMBERS))
    spans = [
        slice(first, min(first + height, start + block, chains))
        for start in range(0, chains, block)
        for first in range(start, min(start + block, chains), height)
    ]
    return [
        Tile(span.start, {name: array.region((span,)) for name, array in arrays.items()}) for span in spans
    ]
