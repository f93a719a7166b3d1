"""How draws are cut into blocks of chains and segments. It never depends on the cluster or on `draws`."""

import math
from typing import NamedTuple

from tallgrass.mcmc.model import Model
from tallgrass.mcmc.space import Space
from tallgrass.store.arrays import ArraySpec

POSTERIOR = "posterior"
STATS = "sample_stats"
STAT_TYPES = {"lp": "float64", "diverging": "bool", "nan_density": "bool"}

# Chain c belongs to superchain c % SUPERCHAINS, so that every block holds all of them.
SUPERCHAINS = 16
# The few arrays of a block's state should stay in a core's own cache.
_BLOCK_NUMBERS = 1 << 15
_SEGMENT_NUMBERS = 1 << 22
_LEAST_BLOCK = 64
_SEGMENT = 125


class Layout(NamedTuple):
    chains: int
    block: int
    segment: int

    @property
    def lanes(self) -> int:
        return -(-self.chains // self.block)

    def width(self, lane: int) -> int:
        """The chains that a lane keeps. All lanes run a full block, so that JAX compiles for one shape."""
        return min(self.block, self.chains - lane * self.block)

    def specs(self, shapes: dict[str, tuple[int, ...]], draws: int) -> list[ArraySpec]:
        """The arrays of the parameters and of the sampler's statistics, named as ArviZ names them."""

        def spec(group: str, name: str, shape: tuple[int, ...], dtype: str) -> ArraySpec:
            dims = ("chain", "draw", *(f"{name}_dim_{axis}" for axis in range(len(shape))))
            chunks = (self.block, self.segment, *shape)
            return ArraySpec(f"{group}/{name}", (self.chains, draws, *shape), chunks, dtype, dims)

        return [
            *(spec(POSTERIOR, name, shape, "float64") for name, shape in shapes.items()),
            *(spec(STATS, name, (), dtype) for name, dtype in STAT_TYPES.items()),
        ]


def lay_out(model: Model, chains: int) -> Layout:
    size = Space(model.params).size
    one_at_a_time = not model.vectorized and model._jax_key is None
    most = _LEAST_BLOCK if one_at_a_time else max(_LEAST_BLOCK, _BLOCK_NUMBERS // size)
    # Lanes come in even numbers, to share out well. Each named array is a file in each lane and segment.
    multiple = 4 if len(model.params) <= 6 else 2
    lanes = min(multiple * math.ceil(chains / most / multiple), math.ceil(chains / _LEAST_BLOCK))
    block = math.ceil(chains / lanes)
    return Layout(chains, block, max(1, min(_SEGMENT, _SEGMENT_NUMBERS // (block * size))))
