"""Where the discrete unknowns begin: at one set of values for the search, and apart for the chains."""

from collections.abc import Iterator

import numpy as np

from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import Adapter
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains
from tallgrass.mcmc.kernels.integers import Sweep
from tallgrass.mcmc.targets.base import Target, long_walk
from tallgrass.mcmc.tuning.blocks import Streams, TolerantDensity

# Sweeps that spread the chains, and those that are all the warm-up of a model with no continuous unknown.
_SPREADING, SWEEPS_ALONE = 4, 200
_TRIED_PAIRS = 512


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
    _require_separate(model, target, spread.position[:, :1], streams(2))
    if not model.continuous:
        spread = long_walk(target, sweep, spread, keys, SWEEPS_ALONE, 1, 1)[0]
    return spread


def _require_separate(model: Adapter, target: Target, point: Array, rng: np.random.Generator) -> None:
    """Unknowns that can change together but not alone would stay where they are in every chain, unseen."""
    assert model.integers is not None
    density, (low, high), first = TolerantDensity(target), model.integers, model.continuous

    def can_step(*steps: tuple[int, int]) -> bool:
        moved = point.copy()
        for site, step in steps:
            moved[first + site] += step
        values = moved[first:, 0]
        return bool(((low <= values) & (values <= high)).all() and np.isfinite(density.logp(moved)[0]))

    stuck = [site for site in range(len(low)) if not (can_step((site, 1)) or can_step((site, -1)))]
    for _ in range(min(_TRIED_PAIRS, 16 * len(stuck) * (len(stuck) - 1))):
        sites = rng.choice(stuck, 2, replace=False).tolist()
        if can_step(*zip(sites, rng.choice([-1, 1], 2).tolist(), strict=True)):
            one, other = (model.name_coordinates()[first + site] for site in sorted(sites))
            raise InputError(
                f"{one} and {other} can only change together, as under a fixed sum, but discrete unknowns "
                "are updated one at a time. Compute one from the others, or write a kernel for tg.run_chains."
            )
