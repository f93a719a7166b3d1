"""How draws are cut into blocks of chains and segments. It never depends on the cluster or on `draws`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.plan import Cost
from tallgrass.engine.results import ArraySpec
from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array

POSTERIOR = "posterior"
STATS = "sample_stats"
DRAW_DIMS = ("chain", "draw")

# Chain c belongs to superchain c % SUPERCHAINS, so that every block holds all of them.
SUPERCHAINS = 16
# The few arrays of a block's state should stay in a core's own cache.
_BLOCK_NUMBERS = 1 << 15
_SEGMENT_NUMBERS = 1 << 22
_DEVICE_NUMBERS = 1 << 20
_DEVICE_SEGMENT_NUMBERS = 1 << 24
_LEAST_BLOCK = 64
_SEGMENT = 125
# A run with a goal is judged at multiples of this many draws.
STRIDE = 25
_LEAST_WARM_UP_CHAINS, _MOST_WARM_UP_CHAINS = 4, 32
_MOST_CHAINS_IN_A_BLOCK = 32
# What JAX computes on the way to the densities of a block.
_WORK_NUMBERS = 1 << 19
# That is 8 GB on a GPU, of which the compiler keeps only a part at a time.
_DEVICE_WORK_NUMBERS = 1 << 30


class Variable(NamedTuple):
    """What one draw holds of a stored quantity. A dimension without a name gets ArviZ's default."""

    shape: tuple[int, ...] = ()
    dtype: str = "float64"
    dims: tuple[str | None, ...] = ()

    def named_dims(self, name: str) -> tuple[str, ...]:
        given = self.dims or [None] * len(self.shape)
        return tuple(dim or f"{name}_dim_{axis}" for axis, dim in enumerate(given))


class Layout(NamedTuple):
    """`interval` is the draws between two chances to store a slow walk."""

    chains: int
    block: int
    segment: int
    interval: int = 1

    @classmethod
    def of_model(
        cls, variables: Mapping[str, Variable], chains: int, block: int, batched: bool, device: bool
    ) -> "Layout":
        fitting = (_DEVICE_SEGMENT_NUMBERS if device else _SEGMENT_NUMBERS) // (block * _size(variables))
        segment = next((each for each in (_SEGMENT, STRIDE, 5) if each <= fitting), 1)
        return cls(chains, block, segment, min(segment, STRIDE if device else 5 if batched else 1))

    @property
    def blocks(self) -> int:
        return -(-self.chains // self.block)

    def width(self, block_number: int) -> int:
        """The chains that a block keeps."""
        return min(self.block, self.chains - block_number * self.block)

    def members(self) -> Array:
        """The numbers of the chains of each block, with the last filled up."""
        return np.arange(self.blocks * self.block).reshape(self.blocks, -1)

    def specs(self, group: str, variables: Mapping[str, Variable], draws: int) -> list[ArraySpec]:
        return [
            ArraySpec(
                f"{group}/{name}",
                (self.chains, draws, *variable.shape),
                (self.block, self.segment, *variable.shape),
                variable.dtype,
                (*DRAW_DIMS, *variable.named_dims(name)),
            )
            for name, variable in variables.items()
        ]


def lay_out(variables: Mapping[str, Variable], chains: int) -> Layout:
    size = _size(variables)
    most = max(_LEAST_BLOCK, _BLOCK_NUMBERS // size)
    # Blocks come in even numbers, to share out well. Each named array is a file in each block and segment.
    multiple = 4 if len(variables) <= 6 else 2
    blocks = min(multiple * math.ceil(chains / most / multiple), math.ceil(chains / _LEAST_BLOCK))
    block = math.ceil(chains / blocks)
    return Layout(chains, block, max(1, min(_SEGMENT, _SEGMENT_NUMBERS // (block * size))))


def count_warm_up_chains(chains: int) -> int:
    return int(np.clip(chains, _LEAST_WARM_UP_CHAINS, _MOST_WARM_UP_CHAINS))


def pointwise_block(chains: int, has_grad: bool = False) -> int:
    """Points that cost a call each gain much from more workers.

    But a trajectory's own arithmetic is done once for a block, so few chains with a gradient share blocks.
    """
    shared = min(_MOST_CHAINS_IN_A_BLOCK // chains, math.ceil(chains / 2)) if has_grad else 1
    return min(max(math.ceil(chains / _MOST_CHAINS_IN_A_BLOCK), shared), _LEAST_BLOCK)


def batched_block(variables: Mapping[str, Variable], chains: int, work: int | None) -> int:
    """`work` is the numbers that go into one density, where that is known. A costly one gets more blocks."""
    block = min(lay_out(variables, chains).block, math.ceil(chains / (4 if work is None else 2)))
    fitting = 1 << max(0, (_WORK_NUMBERS // (work or 1)).bit_length() - 1)
    return min(block, max(fitting, pointwise_block(chains)))


def device_block(variables: Mapping[str, Variable], chains: int, work: int) -> int:
    """It is fastest with all the chains at once, if their draws and their densities' `work` fit."""
    most = max(1, min(_DEVICE_NUMBERS // _size(variables), _DEVICE_WORK_NUMBERS // max(work, 1)))
    return math.ceil(chains / math.ceil(chains / most))


def draws_cost(
    variables: Mapping[str, Variable], chains: int, draws: int, layout: Layout | None = None
) -> Cost:
    """The passes are the summary's, over the draws. What the user's own code holds comes on top.

    A run with a `layout` of its own stores the statistics of its steps too.
    """
    # Each segment of a block also has a commit marker and an end state.
    arrays = len(variables) + 2 + 7 * (layout is not None)
    layout, size = layout or lay_out(variables, chains), 8 * _size(variables)
    tile, segment = min(layout.block * draws * size, 1 << 27), layout.block * layout.segment * size
    return Cost(
        (2, 2),
        max(3 * tile + 80 * layout.block * draws, 4 * segment) + (1 << 24),
        chains * draws * (size + 30),
        blocks=layout.blocks,
        files=layout.blocks * -(-draws // layout.segment) * arrays + 4 * arrays + 20,
    )


def check_name(name: Any) -> None:
    """A variable's or dimension's name becomes that of a stored array."""
    if name in DRAW_DIMS:
        raise InputError(f'"{name}" names a dimension of the draws. Choose another name.')
    if not isinstance(name, str) or not name.strip(".") or name.startswith("__") or {"/", "\\"} & set(name):
        raise InputError(f"{name!r} can't name a stored array. Choose text with no slash and no leading __.")
    if name == "zarr.json":
        raise InputError('"zarr.json" can\'t name a stored array. Choose another name.')


def _size(variables: Mapping[str, Variable]) -> int:
    return max(1, sum(math.prod(variable.shape) for variable in variables.values()))
