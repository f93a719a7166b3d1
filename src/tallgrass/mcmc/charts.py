"""Charts of a scalar's draws, from a few of the stored chunks."""

import numpy as np

from tallgrass.display.charts import Bands, Chart, Heat, Histogram, label
from tallgrass.engine.results import ChunkedArray, spread
from tallgrass.mcmc.layout import SUPERCHAINS
from tallgrass.streams import stream

_BLOCKS, _DRAWS = 4, 300
# Enough segments are read for so many draws, within these.
_READ_DRAWS, _LEAST_SEGMENTS, _MOST_SEGMENTS = 1500, 12, 60
_BLOCK_CHAINS, _BINS = 512, 20


def of_scalar(name: str, draws: ChunkedArray, element: int) -> list[Chart]:
    spec, name = draws.spec, label(name)
    element_box = tuple(slice(at, at + 1) for at in map(int, np.unravel_index(element, spec.shape[2:])))
    wanted = int(np.clip(_READ_DRAWS // spec.chunks[1], _LEAST_SEGMENTS, _MOST_SEGMENTS))
    blocks, segments = (
        [slice(at * size, min((at + 1) * size, length)) for at in spread(count, most)]
        for count, most, size, length in zip(
            spec.grid, (_BLOCKS, wanted), spec.chunks, spec.shape, strict=False
        )
    )
    blocks = [slice(block.start, min(block.stop, block.start + _BLOCK_CHAINS)) for block in blocks]
    values = np.block(
        [[_flat(draws.region((block, part, *element_box)).read()) for part in segments] for block in blocks]
    )
    times = np.r_[tuple(segments)]
    shown = spread(len(times), _DRAWS)
    # No line is drawn across draws that were not read.
    gaps = 1 + np.flatnonzero(np.diff(times[shown]) > np.diff(shown))
    surplus, noise = _surplus(values, np.r_[tuple(blocks)] % SUPERCHAINS)
    return [
        Histogram(name, "", "sampled draws", values.ravel()),
        Bands(
            f"Trace of {len(values):,} chains: 90%, 50%, and two",
            "draw",
            name,
            np.insert(times[shown], gaps, times[shown][gaps]),
            np.insert(values[:, shown], gaps, np.nan, axis=1),
        ),
        Heat(
            f"Ranks of {name}: pale if the groups agree",
            "rank, in twentieths",
            "group of chains",
            surplus,
            float(np.clip(8 * noise, 0.5, 5)),
        ),
    ]


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(values.shape[:2]).astype(float)


def _surplus(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, float]:
    """Each group's count in each bin over an even share, less 1, and about what chance makes of that.

    Ties are broken at random.
    """
    ranks = np.argsort(np.lexsort([stream(0, "ties").random(values.size), values.ravel()]))
    bins = (ranks * _BINS // values.size).reshape(values.shape)
    counts = np.array(
        [np.bincount(bins[groups == group].ravel(), minlength=_BINS) for group in np.unique(groups)]
    )
    return counts / counts.mean(axis=1, keepdims=True) - 1, float(counts.mean() ** -0.5)
