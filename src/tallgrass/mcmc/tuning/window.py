"""A window of the pilot: a stretch of its chains' history, and what can be learnt from it."""

from typing import Any, NamedTuple

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.target import Target, counted_legs
from tallgrass.mcmc.tuning.lanes import Streams
from tallgrass.mcmc.walk import Chains
from tallgrass.store.records import record


@record
class Walked(NamedTuple):
    """Successive states of chains along the last axis but one, with what led to each."""

    position: Array
    logp: Array
    grad: Array
    step_size: Array
    # The shares of the moves since the state before that ended so.
    outside: Array
    diverging: Array
    leapt: Array

    def last(self) -> Chains:
        return Chains(*(field[..., -1, :] for field in self[:3]))

    def after(self, skipped: int) -> "Walked":
        return Walked(*(field[..., skipped:, :] for field in self))


def walk_on(
    kernel: Any, count: int, acceptance: float, target: Target, before: Walked, streams: Streams
) -> Walked:
    """`count` more states, while each chain fits its own step size to the acceptance."""

    def advance(states: list[Walked], number: int) -> list[Walked]:
        rng, chains, step_size = streams(number), states[-1].last(), states[-1].step_size[-1]
        shares = np.zeros((3, 1, len(step_size)))
        for _ in range(kernel.stride):
            noise = kernel.noise(rng, *chains.position.shape)
            chains, outcome = target.move(kernel._replace(step_size=step_size), chains, noise)
            leapt = kernel.leaps(noise) if hasattr(kernel, "leaps") else np.zeros(len(step_size), bool)
            # Neither a leap nor a proposal beyond a boundary says much about the step.
            says = np.where(leapt, 0.0, np.where(outcome.outside, 0.05, 1.0))
            # A trajectory that fails outright counts double, since such places hold a chain for long.
            failed = 0 if hasattr(kernel, "leaps") else outcome.acceptance < 0.02
            gain = max(0.25, 1.5 / (1 + number * kernel.stride / 2))
            step_size = np.minimum(
                step_size * np.exp(gain * says * (outcome.acceptance - failed - acceptance)), 5.0
            )
            for share, event in zip(
                shares, (outcome.outside, outcome.diverging, leapt * outcome.acceptance), strict=True
            ):
                share += event / kernel.stride
        return [*states, Walked(*(field[..., None, :] for field in (*chains, step_size)), *shares)]

    states = counted_legs(target, [before], advance, count)[1:]
    return Walked(*(np.concatenate(field, axis=-2) for field in zip(*states, strict=True)))


class Window:
    """What the chains' states say of the posterior. `origin` is the mode that each chain is in."""

    def __init__(self, walked: Walked, origin: Array) -> None:
        self.walked, self._origin = walked, origin

    def centre(self) -> Array:
        return self.walked.position.mean(axis=(1, 2))[:, None]

    def white_positions(self, metric: Metric) -> Array:
        return metric.whiten(self._centred(self.walked.position))

    def white_grads(self, metric: Metric) -> Array:
        return metric.pull(self._centred(self.walked.grad))

    def step_size(self) -> float:
        """On the small side of the chains' own, since one that is too large costs more."""
        return float(np.exp(np.quantile(np.log(self.walked.step_size).mean(axis=0), 0.35)))

    def efficiency(self) -> float:
        """The least effective sample size per step, (1 - ρ) / (1 + ρ) from the correlation ρ at lag 1.

        Distances from the mean count too: a chain that only flips sides learns nothing of the spread.
        """
        offsets = self._centred(self.walked.position).reshape(self.walked.position.shape)
        series = np.concatenate([offsets, np.abs(offsets)])
        jumps = (np.diff(series, axis=1) ** 2).mean(axis=(1, 2)) / (2 * series.var(axis=(1, 2)))
        least = float(np.clip(np.nan_to_num(jumps).min(), 1e-6, 1))
        return least / (2 - least)

    def overshoots(self) -> bool:
        """Whether every coordinate tends to cross its mean in a step."""
        offsets = self._centred(self.walked.position).reshape(self.walked.position.shape)
        return bool(((offsets[:, 1:] * offsets[:, :-1]).mean(axis=(1, 2)) < 0).all())

    def drifting(self) -> bool:
        """Whether the chains' log density still rises or falls together."""
        early, late = (each.mean(axis=0) for each in np.array_split(self.walked.logp, 2))
        spread = np.median(self.walked.logp.std(axis=0))
        return bool(
            abs(np.mean(late - early)) > max(0.5 * spread, 2 * np.std(late - early) / np.sqrt(len(late)))
        )

    def _centred(self, values: Array) -> Array:
        """As columns, about the mean of each chain's own mode: the gap between modes is not a scale."""
        centred = np.empty_like(values)
        for mode in np.unique(self._origin):
            own = values[..., self._origin == mode]
            centred[..., self._origin == mode] = own - own.mean(axis=(1, 2), keepdims=True)
        return centred.reshape(len(values), -1)


def root(covariance: Array, power: float, least: float) -> Array:
    """A symmetric matrix to a power, with its eigenvalues first raised to `least`."""
    values, axes = np.linalg.eigh(covariance)
    return (axes * np.maximum(values, least) ** power) @ axes.T


def stretch(old: Metric, new: Metric) -> float:
    """The largest factor by which the scale of any coordinate changed."""
    ratio = new.scales() / old.scales()
    return float(np.exp(np.abs(np.log(ratio)).max()))
