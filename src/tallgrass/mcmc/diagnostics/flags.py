"""How many draws came after a troubled step or ended a round trip, and how many gradients they took."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from tallgrass.engine.results import ChunkedArray
from tallgrass.engine.run import Run
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.tiles import Tile, tiles
from tallgrass.mcmc.kernels.base import EVENTS


def count_events(run: Run, stats: Mapping[str, ChunkedArray]) -> Counter[str]:
    stored = {name: stats[name] for name in (*EVENTS, "n_steps") if name in stats}
    counts = run.fold("flags", tiles(stored), _count, np.add).tolist() if stored else []
    return Counter(dict(zip(stored, counts, strict=True)))


def _count(tile: Tile) -> Array:
    return np.array([region.read().sum(dtype=np.int64) for region in tile.regions.values()])
