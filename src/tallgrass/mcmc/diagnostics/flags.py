"""How many draws came after a troubled step."""

from collections.abc import Mapping

import numpy as np

from tallgrass.engine.chunked import ChunkedArray
from tallgrass.engine.run import Run
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.tiles import Tile, tiles


def count_flags(run: Run, stats: Mapping[str, ChunkedArray]) -> tuple[int, int]:
    """The divergences, and the proposals rejected for a NaN density."""
    flags = {name: stats[name] for name in ("diverging", "nan_density")}
    diverging, nan_density = run.fold_items("flags", tiles(flags), _count, np.add)
    return int(diverging), int(nan_density)


def _count(tile: Tile) -> Array:
    return np.array([np.count_nonzero(region.read()) for region in tile.regions.values()])
