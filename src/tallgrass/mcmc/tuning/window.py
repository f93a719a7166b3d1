"""A window of the pilot: a stretch of its chains' history, and what can be learnt from it."""

from typing import Any, NamedTuple

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.walk import Chains, take
from tallgrass.store.records import record


@record
class Pilot(NamedTuple):
    """The pilot between two windows. `origin` is the mode that each chain began in."""

    chains: Chains
    origin: Array
    kernel: Any
    windows: int
    steady: bool


class Window:
    """Successive states of the pilot's chains, less those of chains that are stuck or lost."""

    def __init__(self, states: list[Chains], origin: Array) -> None:
        position, logp, grad = (np.stack(field, axis=-2) for field in zip(*states, strict=True))
        sound = (position[:, 0] != position[:, -1]).any(axis=0)
        for mode in np.unique(origin):
            # Judged within its own mode only, so that a mode is never lost.
            peers = origin == mode
            low, high = np.quantile(logp[-1, peers], [0.25, 0.75])
            sound[peers] &= logp[:, peers].max(axis=0) >= low - 5 * (high - low) - 10
            if not sound[peers].any():
                sound[peers] = True
        self._last, self._sound, self._origin = states[-1], sound, origin
        self._position, self._logp, self._grad = position[..., sound], logp[..., sound], grad[..., sound]

    def survivors(self, rng: np.random.Generator) -> Chains:
        """The last state, with each unsound chain replaced by a copy of a sound one from its mode."""
        source = np.arange(len(self._sound))
        for chain in np.flatnonzero(~self._sound):
            source[chain] = rng.choice(np.flatnonzero(self._sound & (self._origin == self._origin[chain])))
        survivors: Chains = take(self._last, source)
        return survivors

    def centre(self) -> Array:
        return self._position.mean(axis=(1, 2))[:, None]

    def white_positions(self, metric: Metric) -> Array:
        return metric.whiten(self._centred(self._position))

    def white_grads(self, metric: Metric) -> Array:
        return metric.pull(self._centred(self._grad))

    def efficiency(self) -> float:
        """The least effective sample size per step, (1 - ρ) / (1 + ρ) from the correlation ρ at lag 1.

        Distances from the mean count too: a chain that only flips sides learns nothing of the spread.
        """
        offsets = self._centred(self._position).reshape(self._position.shape)
        series = np.concatenate([offsets, np.abs(offsets)])
        jumps = (np.diff(series, axis=1) ** 2).mean(axis=(1, 2)) / (2 * series.var(axis=(1, 2)))
        least = float(np.clip(np.nan_to_num(jumps).min(), 1e-6, 1))
        return least / (2 - least)

    def drifting(self) -> bool:
        """Whether the chains' log density still rises or falls together."""
        change = self._logp[-1] - self._logp[0]
        return bool(abs(change.mean()) > 3.5 * change.std() / np.sqrt(len(change)))

    def _centred(self, values: Array) -> Array:
        """As columns, about the mean of each chain's own mode: the gap between modes is not a scale."""
        origin = self._origin[self._sound]
        centred = np.empty_like(values)
        for mode in np.unique(origin):
            own = values[..., origin == mode]
            centred[..., origin == mode] = own - own.mean(axis=(1, 2), keepdims=True)
        return centred.reshape(len(values), -1)


def root(covariance: Array, power: float, least: float) -> Array:
    """A symmetric matrix to a power, with its eigenvalues first raised to `least`."""
    values, axes = np.linalg.eigh(covariance)
    return (axes * np.maximum(values, least) ** power) @ axes.T


def stretch(old: Metric, new: Metric) -> float:
    """The largest factor by which the scale of any coordinate changed."""
    ratio = new.scales() / old.scales()
    return float(np.exp(np.abs(np.log(ratio)).max()))
