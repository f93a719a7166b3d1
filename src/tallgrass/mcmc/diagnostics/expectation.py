"""The posterior mean of a function of the draws, with its Monte Carlo standard error."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.results import ChunkedArray
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.summary import summarize_tiles
from tallgrass.mcmc.diagnostics.tiles import Tile, tiles
from tallgrass.mcmc.space import scalar_names

Function = Callable[[dict[str, Array]], Any]


class Expectation(NamedTuple):
    """Numbers, or arrays if the function gives several values for each draw."""

    mean: Any
    mcse: Any


def expectation(run: Run, posterior: Mapping[str, ChunkedArray], function: Function) -> Expectation:
    pieces = [each._replace(derive=partial(_evaluate, function)) for each in tiles(posterior)]
    (shape,) = run.map("expect", _find_shape, pieces[:1])
    size = next(iter(posterior.values())).spec.shape[:2]
    columns = summarize_tiles(run, pieces, scalar_names("f", shape), size).columns
    return Expectation(*(columns[name].reshape(shape)[()] for name in ("mean", "mcse_mean")))


def _evaluate(function: Function, draws: dict[str, Array]) -> Array:
    leading = next(iter(draws.values())).shape[:2]
    values = np.asarray(function(draws))
    if values.shape[:2] != leading or values.dtype.kind not in "biuf":
        raise InputError(
            f"f returned {values.dtype} of shape {values.shape}. It gets a dict of arrays whose first axes, "
            f"here {leading}, are chains and draws, and must return real numbers that keep both."
        )
    return values


def _find_shape(tile: Tile) -> tuple[int, ...]:
    return tuple(next(tile.read()).shape[2:])
