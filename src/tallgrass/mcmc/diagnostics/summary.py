"""The summary of stored draws, in two passes: one for their ranks, and one for how they mix."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from tallgrass.engine.chunked import ChunkedArray
from tallgrass.engine.run import Run
from tallgrass.engine.steps.step import items_of
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics import mixing
from tallgrass.mcmc.diagnostics.mixing import HalfSums, half_sums
from tallgrass.mcmc.diagnostics.ranks import (
    Sketch,
    merge_sketches,
    normal_scores,
    order_statistics,
    sketch_points,
)
from tallgrass.mcmc.diagnostics.tiles import Tile, tiles
from tallgrass.mcmc.layout import SUPERCHAINS
from tallgrass.mcmc.space import scalar_names
from tallgrass.store.records import record

COLUMNS = ("mean", "sd", "q05", "q50", "q95", "mcse_mean", "ess_bulk", "ess_tail", "rhat")
FURTHER_COLUMNS = ("split_rhat", "mcse_q05", "mcse_q50", "mcse_q95")
# Each half of a chain needs a variance.
LEAST_DRAWS = 4
LEAST_NESTED_CHAINS = 2 * SUPERCHAINS


class DrawSummary(NamedTuple):
    """`columns` has a value for each name, and so has `drift`: the shift between the chains' halves, in
    standard deviations, where it is beyond chance. `moves` counts each chain's changes of place."""

    names: list[str]
    columns: dict[str, Array]
    drift: Array
    moves: Array
    draws: int
    nested: bool


@record
class _ScalarSums(NamedTuple):
    """`powers` sums the offsets from the median, and their squares. `series` is empty with too few draws."""

    powers: Array
    series: dict[str, HalfSums]


class _Scale(NamedTuple):
    """What the first pass tells the second about one scalar."""

    points: Array
    low: float
    median: float
    high: float

    @property
    def unit(self) -> float:
        return float(self.high - self.low or self.points[-1] - self.points[0] or 1.0)


def summarise(run: Run, posterior: Mapping[str, ChunkedArray], superchains: bool) -> DrawSummary:
    """Each array is (chains, draws, ...), and all are chunked alike along the chains."""
    names = [label for name, array in posterior.items() for label in scalar_names(name, array.spec.shape[2:])]
    chains, draws = next(iter(posterior.values())).spec.shape[:2]
    pieces, nested = tiles(posterior), superchains and chains >= LEAST_NESTED_CHAINS
    sketch = run.fold("ranks", items_of(pieces), partial(_sketch, sketch_points(len(names))), merge_sketches)
    scales = list(map(_Scale, sketch.points, *(sketch.quantile(share) for share in (0.05, 0.5, 0.95))))
    packed, moves = run.fold("mixing", items_of(pieces), partial(_sums, scales), _add)
    with np.errstate(all="ignore"):
        rows = [
            _row(_pick(packed, index), scale, chains, draws, nested) for index, scale in enumerate(scales)
        ]
    *columns, drift = np.array(rows).T.copy()
    return DrawSummary(
        names, dict(zip((*COLUMNS, *FURTHER_COLUMNS), columns, strict=True)), drift, moves, draws, nested
    )


def _sketch(points: int, tile: Tile) -> Sketch:
    rows = []
    for values in tile.scalars():
        rows.append(order_statistics(values, points))
    return Sketch(np.array(rows), values.size)


@np.errstate(all="ignore")
def _sums(scales: list[_Scale], tile: Tile) -> tuple[_ScalarSums, Array]:
    """The sums of all scalars, stacked so that they are stored as a few arrays, and each chain's moves."""
    each = []
    moved: Array = False
    for scale, values in zip(scales, tile.scalars(), strict=True):
        each.append(_scalar_sums(values, scale, tile.first_chain))
        moved = moved | (values[:, 1:] != values[:, :-1])
    series = {
        name: HalfSums(*map(np.array, zip(*(sums.series[name] for sums in each), strict=True)))
        for name in each[0].series
    }
    return _ScalarSums(np.array([sums.powers for sums in each]), series), moved.sum(axis=1)


def _scalar_sums(values: Array, scale: _Scale, first_chain: int) -> _ScalarSums:
    offsets = values - scale.median
    offsets *= 1 / scale.unit
    powers = np.array([offsets.sum(), np.vdot(offsets, offsets)])
    if values.shape[1] < LEAST_DRAWS:
        return _ScalarSums(powers, {})
    offsets = offsets.astype(np.float32)
    reference = ((scale.points - scale.median) * (1 / scale.unit)).astype(np.float32)
    bulk, folded = normal_scores(offsets, reference)
    series = {"mean": offsets, "bulk": bulk, "low": values <= scale.low, "high": values <= scale.high}
    series["middle"] = offsets <= 0
    sums = {name: half_sums(each, first_chain) for name, each in series.items()}
    return _ScalarSums(powers, sums | {"folded": half_sums(folded, first_chain, lags=False)})


def _add(first: tuple[_ScalarSums, Array], second: tuple[_ScalarSums, Array]) -> tuple[_ScalarSums, Array]:
    (one, early_moves), (other, late_moves) = first, second
    series = {name: HalfSums(*map(np.add, sums, other.series[name])) for name, sums in one.series.items()}
    return _ScalarSums(one.powers + other.powers, series), np.concatenate([early_moves, late_moves])


def _pick(packed: _ScalarSums, index: int) -> _ScalarSums:
    series = {name: HalfSums(*(field[index] for field in sums)) for name, sums in packed.series.items()}
    return _ScalarSums(packed.powers[index], series)


def _row(sums: _ScalarSums, scale: _Scale, chains: int, draws: int, nested: bool) -> list[float]:
    """The values of all the columns, and the drift."""
    count = chains * draws
    total, squares = sums.powers
    sd = scale.unit * np.sqrt(np.maximum(squares - total**2 / count, 0) / (count - 1))
    plain = [scale.median + scale.unit * total / count, sd, scale.low, scale.median, scale.high]
    if not sums.series:
        return [*plain, *[np.nan] * (len(COLUMNS) + len(FURTHER_COLUMNS) - len(plain)), 0.0]
    ess = {name: mixing.effective_size(each) for name, each in sums.series.items() if name != "folded"}
    ranked = [sums.series["bulk"], sums.series["folded"]]
    split = np.fmax.reduce([mixing.split_rhat(each, draws // 2) for each in ranked])
    # With few chains the standard error is itself unsure, and split R-hat looks for the same thing.
    many = chains >= LEAST_NESTED_CHAINS
    drifts = [abs(shift) for shift, error in map(mixing.drift, ranked) if many and abs(shift) > 6 * error]
    shares = {"low": 0.05, "middle": 0.5, "high": 0.95}
    return [
        *plain,
        sd / np.sqrt(ess["mean"]),
        ess["bulk"],
        min(ess["low"], ess["high"]),
        np.fmax.reduce(list(map(mixing.nested_rhat, ranked))) if nested else split,
        split,
        *(_quantile_error(scale.points, share, ess[name]) for name, share in shares.items()),
        max(drifts, default=0.0),
    ]


def _quantile_error(points: Array, share: float, ess: float) -> float:
    """The error of the quantile's rank, from sampling and from the sketch, times the slope around it."""
    rank_error = np.hypot(np.sqrt(share * (1 - share) / ess), 0.5 / len(points))
    reach = np.clip(rank_error, 0.004, 0.05)
    if np.isnan(reach):
        return np.nan
    low, high = np.quantile(points, [share - reach, share + reach])
    return float(rank_error * (high - low) / (2 * reach))
