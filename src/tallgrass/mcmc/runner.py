"""The tasks of tuned chains: a round of burn-in, and a segment of draws."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tallgrass.mcmc.adapters.base import Adapter
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import FIGURES, Kernel
from tallgrass.mcmc.kernels.hmc import Hmc
from tallgrass.mcmc.kernels.integers import add_sweep
from tallgrass.mcmc.kernels.isokinetic import Isokinetic
from tallgrass.mcmc.kernels.tempering import Tempering
from tallgrass.mcmc.layout import POSTERIOR, STATS, Layout, Variable
from tallgrass.mcmc.targets.base import Key, long_walk, make_target
from tallgrass.streams import stream

# Few states of a burn-in are kept, since only their events are wanted.
_LOOKS = 64


def list_stats(kernel: Kernel) -> dict[str, Variable]:
    """What is stored of each step, under ArviZ's names."""
    types = {"lp": "float64", "diverging": "bool", "nan_density": "bool", "n_steps": "int32"}
    types |= {"acceptance_rate": "float32"}
    types |= {"energy": "float64", "step_size": "float32"} if isinstance(kernel, Hmc | Isokinetic) else {}
    types |= {"round_trips": "int32"} if isinstance(kernel, Tempering) else {}
    return {name: Variable(dtype=dtype) for name, dtype in types.items()}


def stream_of_interval(layout: Layout, block_number: int, segment: int, interval: int) -> Key:
    """By the interval's place in the chain, so that the draws don't depend on the length of a segment."""
    return "draws", block_number, segment * layout.segment // layout.interval + interval


class Runner(NamedTuple):
    model: Adapter
    layout: Layout
    variables: Mapping[str, Variable]
    stats: Mapping[str, Variable]
    thin: int
    seed: int

    @np.errstate(all="ignore")
    def burn(self, kernel: Kernel, taken: int, steps: int, item: tuple[int, Any]) -> tuple[Any, float, int]:
        (block_number, chains), kernel = item, add_sweep(kernel, self.model.integers)
        target, looks = make_target(self.model, len(chains.logp)), min(steps, _LOOKS)
        keys = [(self.seed, "burn", block_number, taken, number) for number in range(looks)]
        chains, kept = long_walk(target, kernel, chains, keys, looks, steps // looks, self.layout.interval)
        counts = dict(zip(FIGURES, kept.figures.sum(axis=(0, 2)), strict=True))
        return chains, counts["diverging"] / (steps * len(chains.logp)), int(counts["n_steps"])

    @np.errstate(all="ignore")
    def segment(
        self, kernel: Kernel, chains: Any, block_number: int, segment: int, length: int
    ) -> tuple[Any, dict[str, Array]]:
        layout, width = self.layout, self.layout.width(block_number)
        target, kernel = make_target(self.model, len(chains.logp)), add_sweep(kernel, self.model.integers)
        keys = [
            (self.seed, *stream_of_interval(layout, block_number, segment, interval))
            for interval in range(-(-length // layout.interval))
        ]
        chains, kept = long_walk(target, kernel, chains, keys, length, self.thin, layout.interval)
        points = kept.position[..., :width].transpose(1, 2, 0).reshape(-1, width * length)
        seeds = np.hstack(
            [stream(*key, "generated").integers(2**32, size=(width, layout.interval)) for key in keys]
        )
        values = target.values(points, list(self.variables), seeds[:, :length].ravel())
        chunks = {
            f"{POSTERIOR}/{name}": np.ascontiguousarray(own, each.dtype).reshape(width, length, *each.shape)
            for (name, each), own in zip(self.variables.items(), values, strict=True)
        }
        series = dict(zip(FIGURES, kept.figures.swapaxes(0, 1), strict=True))
        series |= {"lp": kept.logp, "acceptance_rate": series["acceptance"] / (self.thin * kernel.stride)}
        for name, variable in self.stats.items():
            chunks[f"{STATS}/{name}"] = series[name].T[:width].astype(variable.dtype, order="C")
        return chains, chunks
