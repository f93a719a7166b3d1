"""The summary of stored draws, in two passes: one for their ranks, and one for how they mix."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tallgrass.engine.results import ChunkedArray, record
from tallgrass.engine.run import Run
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
from tallgrass.mcmc.diagnostics.tails import find_heavy_tails
from tallgrass.mcmc.diagnostics.tiles import Tile, tiles
from tallgrass.mcmc.layout import SUPERCHAINS
from tallgrass.mcmc.space import scalar_names

COLUMNS = ("mean", "sd", "q05", "q50", "q95", "mcse_mean", "ess_bulk", "ess_tail", "rhat")
FURTHER_COLUMNS = ("split_rhat", "mcse_q05", "mcse_q50", "mcse_q95")
# Each half of a chain needs a variance.
LEAST_DRAWS = 4
LEAST_NESTED_CHAINS = 2 * SUPERCHAINS
_SHARES = {"low": 0.05, "middle": 0.5, "high": 0.95}
# An MCSE is widened so that an interval of so many of them covers on the side of the longer tail too.
_REACH = 3
# Up to so many numbers, a call costs more than its arithmetic, and all the series share one.
_FEW = 1 << 14


class DrawSummary(NamedTuple):
    """`columns` has a value for each name, and so has `drift`: the shift between the chains' halves, in
    standard deviations, where it is beyond chance; and so has `ranks_ess`: the ESS of what R-hat looks at.
    `mean_ess` is that of the draws as they are. `moves` counts each chain's changes of place."""

    names: list[str]
    columns: dict[str, Array]
    drift: Array
    ranks_ess: Array
    mean_ess: Array
    moves: Array
    draws: int
    nested: bool


@record("mcmc.ScalarSums")
class _ScalarSums(NamedTuple):
    """`powers` sums the offsets from the median, and their second, third and fourth powers.

    `series` is empty with too few draws."""

    powers: Array
    series: dict[str, HalfSums]


class _Scales(NamedTuple):
    """What the first pass tells the second about each scalar."""

    points: Array
    low: Array
    median: Array
    high: Array
    unit: Array


def summarize_draws(
    run: Run, posterior: Mapping[str, ChunkedArray], superchains: bool, of_fits: bool = False
) -> DrawSummary:
    """Each array is (chains, draws, ...), and all are chunked alike along the chains.

    The scalars `of_fits` are those of many short runs, and none may depend on how many there are.
    """
    names = [label for name, array in posterior.items() for label in scalar_names(name, array.spec.shape[2:])]
    chains, draws = next(iter(posterior.values())).spec.shape[:2]
    return summarize_tiles(run, tiles(posterior), names, (chains, draws), superchains, of_fits)


@np.errstate(all="ignore")
def summarize_tiles(
    run: Run,
    pieces: Sequence[Tile],
    names: list[str],
    shape: tuple[int, ...],
    superchains: bool = False,
    of_fits: bool = False,
) -> DrawSummary:
    chains, draws = shape
    nested = superchains and chains >= LEAST_NESTED_CHAINS
    sketch = run.fold(
        "ranks",
        pieces,
        partial(_sketch, sketch_points(1 if of_fits else len(names))),
        merge_sketches,
    )
    shares = np.array(list(_SHARES.values()))[:, None]
    low, median, high = sketch.quantile(shares)
    unit = np.where(high != low, high - low, sketch.points[:, -1] - sketch.points[:, 0])
    scales = _Scales(sketch.points, low, median, high, np.where(unit != 0, unit, 1.0))
    sums, moves = run.fold("lags", pieces, partial(_sums, scales), _add)
    count, (total, squares, _, fourths) = chains * draws, sums.powers.T
    columns = {name: np.full(len(names), np.nan) for name in (*COLUMNS, *FURTHER_COLUMNS)} | {
        "mean": median + scales.unit * total / count,
        "sd": scales.unit * np.sqrt(np.maximum(squares - total**2 / count, 0) / (count - 1)),
        "q05": low,
        "q50": median,
        "q95": high,
    }
    if not sums.series:
        none = np.zeros(len(names))
        return DrawSummary(names, columns, none, none, none, moves, draws, nested)
    ranked = [sums.series["bulk"], sums.series["folded"]]
    together = HalfSums(*map(np.concatenate, zip(*sums.series.values(), strict=True)))
    ess = dict(zip(sums.series, mixing.effective_size(together).reshape(-1, len(names)), strict=True))
    ess["mean"] = mixing.effective_size(sums.series["mean"], unbiased=True) if of_fits else ess["mean"]
    split = np.fmax(*(mixing.split_rhat(each, draws // 2) for each in ranked))
    columns |= {
        "mcse_mean": _mean_error(columns["sd"], sums.powers / count, ess["mean"]),
        "ess_bulk": ess["bulk"],
        "ess_tail": np.minimum(ess["low"], ess["high"]),
        "rhat": np.fmax(*map(mixing.nested_rhat, ranked)) if nested else split.copy(),
        "split_rhat": split,
    }
    is_heavy = find_heavy_tails(sketch.points, ess["mean"], count * fourths / squares**2)
    columns["mcse_mean"][is_heavy] = np.inf
    errors = _quantile_error(sketch, shares, np.array([ess[name] for name in _SHARES]))
    columns |= dict(zip(FURTHER_COLUMNS[1:], errors, strict=True))
    drifted = np.zeros(len(names))
    # With few chains the standard error is itself unsure, and split R-hat looks for the same thing.
    for shift, error in map(mixing.drift, ranked if chains >= LEAST_NESTED_CHAINS else ()):
        drifted = np.maximum(drifted, np.where(abs(shift) > 6 * error, abs(shift), 0))
    return DrawSummary(
        names, columns, drifted, np.fmin(ess["bulk"], ess["folded"]), ess["mean"], moves, draws, nested
    )


def _sketch(points: int, tile: Tile) -> Sketch:
    rows = []
    for values in tile.batches():
        rows.append(order_statistics(values, points))
    return Sketch(np.concatenate(rows), values[0].size)


@np.errstate(all="ignore")
def _sums(scales: _Scales, tile: Tile) -> tuple[_ScalarSums, Array]:
    """The sums of all scalars, and each chain's moves."""
    each, first = [], 0
    moved: Array = False
    for values in tile.batches():
        own = _Scales(*(field[first : first + len(values)] for field in scales))
        each.append(_batch_sums(values, own, tile.first_chain))
        moved, first = moved | (values[..., 1:] != values[..., :-1]).any(axis=0), first + len(values)
    if len(each) == 1:
        return each[0], moved.sum(axis=1)
    series = {
        name: HalfSums(*map(np.concatenate, zip(*(sums.series[name] for sums in each), strict=True)))
        for name in each[0].series
    }
    return _ScalarSums(np.concatenate([sums.powers for sums in each]), series), moved.sum(axis=1)


def _batch_sums(values: Array, scales: _Scales, first_chain: int) -> _ScalarSums:
    low, median, high, unit = (field[:, None, None] for field in scales[1:])
    offsets = np.subtract(values, median, order="C")
    offsets *= 1 / unit
    flat = offsets.reshape(len(values), -1)
    squares = flat * flat
    powers = np.column_stack(
        [flat.sum(axis=1), np.vecdot(flat, flat), np.vecdot(squares, flat), np.vecdot(squares, squares)]
    )
    if values.shape[2] < LEAST_DRAWS:
        return _ScalarSums(powers, {})
    offsets = offsets.astype(np.float32)
    references = ((scales.points - median[:, 0]) * (1 / unit[:, 0])).astype(np.float32)
    bulk, folded = map(np.array, zip(*map(normal_scores, offsets, references), strict=True))
    series = {"mean": offsets, "bulk": bulk, "low": values <= low, "high": values <= high}
    series |= {"middle": offsets <= 0, "folded": folded}
    if offsets.size > _FEW:
        return _ScalarSums(powers, {name: half_sums(each, first_chain) for name, each in series.items()})
    together = half_sums(np.concatenate(list(series.values())), first_chain)
    parts = zip(*(field.reshape(len(series), -1, *field.shape[1:]) for field in together), strict=True)
    return _ScalarSums(powers, dict(zip(series, map(HalfSums._make, parts), strict=True)))


def _add(first: tuple[_ScalarSums, Array], second: tuple[_ScalarSums, Array]) -> tuple[_ScalarSums, Array]:
    (one, early_moves), (other, late_moves) = first, second
    series = {name: mixing.added(sums, other.series[name]) for name, sums in one.series.items()}
    return _ScalarSums(one.powers + other.powers, series), np.concatenate([early_moves, late_moves])


def _mean_error(sd: Array, moments: Array, ess: Array) -> Array:
    """The error on the side of the longer tail, from a score interval.

    Draws that saw little of that tail have both a mean that falls short and a small spread. Their variance
    grows with their mean by the skewness, so it is taken at the far end of the interval.
    """
    first, second, third, _ = moments.T
    skewness = (third - 3 * first * second + 2 * first**3) / (second - first**2) ** 1.5
    lean = _REACH / 2 * np.abs(np.nan_to_num(skewness, posinf=0, neginf=0)) / np.sqrt(ess)
    return sd / np.sqrt(ess) * (lean + np.hypot(1, lean))


def _quantile_error(sketch: Sketch, share: Array, ess: Array) -> Array:
    """The error of the quantile's rank, from sampling and from the sketch, times the slope around it.

    The slope is taken over that reach, on the steeper side. In a skewed tail it is too noisy over one, and
    an estimate that fell short lies where the slope is gentler than on the way to the truth.
    """
    rank_error = np.hypot(np.sqrt(share * (1 - share) / ess), 0.5 / sketch.points.shape[1])
    reach = np.clip(_REACH * np.nan_to_num(rank_error), 0.004, 0.04)
    low, middle, high = (sketch.quantile(share + side * reach) for side in (-1, 0, 1))
    return rank_error * np.maximum(high - middle, middle - low) / reach
