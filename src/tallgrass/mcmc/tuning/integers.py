"""Where the discrete unknowns begin: at one set of values for the search, and apart for the chains."""

from collections.abc import Iterator

import numpy as np

from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import Adapter
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains
from tallgrass.mcmc.kernels.integers import Sweep
from tallgrass.mcmc.targets.base import Target, long_walk
from tallgrass.mcmc.tuning.blocks import Streams

# Sweeps that spread the chains, and those that are all the warm-up of a model with no continuous unknown.
_SPREADING, SWEEPS_ALONE = 4, 200


def list_guesses(model: Adapter, rng: np.random.Generator) -> Iterator[Array]:
    """Columns of values that may have a density. A count may have to be far above its prior's."""
    assert model.integers is not None
    (low, high), initial = model.integers, model.initial_point[model.continuous :]
    is_bounded = np.isfinite(high - low)
    for shares in (rng.random(len(low)), None, 0.0, 1.0):
        within = initial if shares is None else np.minimum(np.floor(low + shares * (high - low + 1)), high)
        yield np.where(is_bounded, within, initial)[:, None]
    for rise in (10, 1000, 100_000) if not is_bounded.all() else ():
        yield np.where(is_bounded, initial, np.minimum(initial + rise, high))[:, None]


def require_allowed(model: Adapter, values: Array) -> Array:
    assert model.integers is not None
    low, high = (each[:, None] for each in model.integers)
    for row in np.flatnonzero(((values < low) | (values > high) | (values % 1 != 0)).any(axis=1))[:1]:
        name = model.name_coordinates()[model.continuous + row]
        raise InputError(f"init for {name} must be a whole number from {low[row, 0]:g} to {high[row, 0]:g}.")
    return values


def spread_integers(model: Adapter, target: Target, chains: Chains, streams: Streams) -> Chains:
    """Those with two bounds go anywhere that has a density, so that R-hat sees any that then stay there."""
    assert model.integers is not None
    sweep, keys = Sweep.of(*model.integers), streams(0).integers(2**62, size=(SWEEPS_ALONE, 1)).tolist()
    flat = sweep._replace(power=1.0 * np.isinf(sweep.high - sweep.low))
    chains = chains._replace(logp=target.logp(chains.position))
    spread: Chains = target.walk(flat, chains, streams(1), 1, _SPREADING, 1)[0]
    if not model.continuous:
        spread = long_walk(target, sweep, spread, keys, SWEEPS_ALONE, 1, 1)[0]
    return spread
