"""Charts of a scalar's draws, from a few of the stored chunks."""

import numpy as np

from tallgrass.display.charts import Bands, Chart, Heat, Histogram, label
from tallgrass.engine.results import ChunkedArray, spread
from tallgrass.mcmc.layout import SUPERCHAINS
from tallgrass.streams import stream

_BLOCKS, _SEGMENTS, _DRAWS = 4, 12, 300
_BLOCK_CHAINS, _BINS = 512, 20


def of_scalar(name: str, draws: ChunkedArray, element: int) -> list[Chart]:
    spec, name = draws.spec, label(name)
    element_box = tuple(slice(at, at + 1) for at in map(int, np.unravel_index(element, spec.shape[2:])))
    blocks, segments = (
        [slice(at * size, min((at + 1) * size, length)) for at in spread(count, most)]
        for count, most, size, length in zip(
            spec.grid, (_BLOCKS, _SEGMENTS), spec.chunks, spec.shape, strict=False
        )
    )
    blocks = [slice(block.start, min(block.stop, block.start + _BLOCK_CHAINS)) for block in blocks]
    values = np.block(
        [[_flat(draws.region((block, part, *element_box)).read()) for part in segments] for block in blocks]
    )
    times = np.r_[tuple(segments)]
    shown = spread(len(times), _DRAWS)
    return [
        Histogram(name, "", "sampled draws", values.ravel()),
        Bands(
            f"Trace of {len(values):,} chains: 90%, 50%, and two",
            "draw",
            name,
            times[shown],
            values[:, shown],
        ),
        Heat(
            "Ranks: surplus over an even share",
            "rank, in twentieths",
            "group of chains",
            _surplus(values, np.r_[tuple(blocks)] % SUPERCHAINS),
            0.5,
        ),
    ]


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(values.shape[:2]).astype(float)


def _surplus(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Ties are broken at random."""
    ranks = np.argsort(np.lexsort([stream(0, "ties").random(values.size), values.ravel()]))
    bins = (ranks * _BINS // values.size).reshape(values.shape)
    counts = np.array(
        [np.bincount(bins[groups == group].ravel(), minlength=_BINS) for group in np.unique(groups)]
    )
    return np.asarray(counts / counts.mean(axis=1, keepdims=True) - 1)
