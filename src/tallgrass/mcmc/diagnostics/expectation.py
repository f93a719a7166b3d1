"""The posterior mean of a function of the draws, with its Monte Carlo standard error."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.results import ChunkedArray
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.mixing import HalfSums, added, effective_size, half_sums
from tallgrass.mcmc.diagnostics.summary import LEAST_DRAWS
from tallgrass.mcmc.diagnostics.tiles import Tile, tiles

Function = Callable[[dict[str, Array]], Any]


class Expectation(NamedTuple):
    """Numbers, or arrays if the function gives several values for each draw."""

    mean: Any
    mcse: Any


def expectation(run: Run, posterior: Mapping[str, ChunkedArray], function: Function) -> Expectation:
    """Two passes: one for the mean and spread, and one for the autocorrelation in those units."""
    pieces = tiles(posterior)
    count, mean, squares = run.fold("expect", pieces, partial(_moments, function), _merge_moments)
    if next(iter(posterior.values())).spec.shape[1] < LEAST_DRAWS:
        return Expectation(mean[()], (mean * np.nan)[()])
    sd = np.sqrt(squares / (count - 1))
    sums = run.fold("expect", pieces, partial(_sums, function, mean, np.where(sd > 0, sd, 1)), added)
    ess = effective_size(sums).reshape(np.shape(mean))
    return Expectation(mean[()], (sd / np.sqrt(ess))[()])


def _values(function: Function, tile: Tile) -> Array:
    draws = {name: region.read() for name, region in tile.regions.items()}
    leading = next(iter(draws.values())).shape[:2]
    values = np.asarray(function(draws))
    if values.shape[:2] != leading or values.dtype.kind not in "biuf":
        raise InputError(
            f"f returned {values.dtype} of shape {values.shape}. It gets a dict of arrays whose first axes, "
            f"here {leading}, are chains and draws, and must return real numbers that keep both."
        )
    return values.astype(float, copy=False)


def _moments(function: Function, tile: Tile) -> tuple[int, Array, Array]:
    values = _values(function, tile)
    count = values.shape[0] * values.shape[1]
    return count, values.mean(axis=(0, 1)), count * values.var(axis=(0, 1))


def _merge_moments(
    first: tuple[int, Array, Array], second: tuple[int, Array, Array]
) -> tuple[int, Array, Array]:
    count, gap = first[0] + second[0], second[1] - first[1]
    share = second[0] / count
    return count, first[1] + share * gap, first[2] + second[2] + first[0] * share * gap**2


def _sums(function: Function, mean: Array, unit: Array, tile: Tile) -> HalfSums:
    offsets = (_values(function, tile) - mean) / unit
    return half_sums(np.moveaxis(offsets.reshape(*offsets.shape[:2], -1), 2, 0), tile.first_chain)
