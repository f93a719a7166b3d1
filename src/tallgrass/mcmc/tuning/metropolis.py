"""The proposals of the kernels that need no gradient, fitted to the pilot's chains."""

import math

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.kernels.metropolis import Metropolis
from tallgrass.mcmc.kernels.slice import Slice
from tallgrass.mcmc.target import Target
from tallgrass.mcmc.tuning.window import Pilot, Window, root, stretch
from tallgrass.mcmc.walk import Chains

_ACCEPTANCE = 0.33
_KEPT_STATES = 24
# A step is as many proposals as make it worth this share of an independent draw, up to a limit.
_WORTH = 0.15
_LONGEST_STRIDE = 64


def begin(target: Target, position: Array, metric: Metric) -> tuple[Chains, Metropolis]:
    centre = position.mean(axis=1, keepdims=True)
    # The step that is best for a normal posterior (Roberts, Gelman and Gilks 1997).
    kernel = Metropolis(metric, metric.inverse(), centre, 2.38 / math.sqrt(len(position)), 0.5, 1)
    return Chains(position, target.logp(position), position[:0]), kernel


def adapt(target: Target, pilot: Pilot, rng: np.random.Generator) -> Pilot:
    """One window: fit the step size while walking, then the metric and centre to where the chains went."""
    size = len(pilot.chains.position)
    spacing = min(2 + size * (1 + pilot.windows) // 4, _LONGEST_STRIDE)
    kernel, window, _ = _walk(target, pilot.kernel, pilot, spacing, rng)
    metric = _fitted_metric(window, kernel.metric)
    steady = stretch(kernel.metric, metric) < 1.25 and not window.drifting()
    kernel = kernel._replace(metric=metric, whitener=metric.inverse(), centre=window.centre())
    return Pilot(window.survivors(rng), pilot.origin, kernel, pilot.windows + 1, steady)


def finish(target: Target, pilot: Pilot, rng: np.random.Generator) -> Pilot:
    """Leap as often as leaps succeed, and make a step long enough to be worth storing."""
    kernel, window, leap_acceptance = _walk(target, pilot.kernel, pilot, 1, rng)
    kernel = kernel._replace(leap_share=float(np.clip(4 * leap_acceptance, 0.1, 0.8)))
    pilot = pilot._replace(chains=window.survivors(rng))
    kernel, window, _ = _walk(target, kernel, pilot, 1, rng)
    stride = min(math.ceil(_WORTH / window.efficiency()), _LONGEST_STRIDE)
    return pilot._replace(chains=window.survivors(rng), kernel=kernel._replace(stride=stride))


def finish_slice(target: Target, pilot: Pilot, rng: np.random.Generator) -> Pilot:
    """Slice about the fit that the Metropolis windows made."""
    kernel = Slice(pilot.kernel.metric, pilot.kernel.whitener, pilot.kernel.centre, 1)
    states = [pilot.chains]
    for _ in range(_KEPT_STATES):
        states.append(kernel.move(target, states[-1], kernel.noise(rng, *pilot.chains.position.shape))[0])
    window = Window(states, pilot.origin)
    stride = min(math.ceil(_WORTH / window.efficiency()), _LONGEST_STRIDE // 4)
    return pilot._replace(chains=window.survivors(rng), kernel=kernel._replace(stride=stride))


def _walk(
    target: Target, kernel: Metropolis, pilot: Pilot, spacing: int, rng: np.random.Generator
) -> tuple[Metropolis, Window, float]:
    """The kernel with its step size fitted, every `spacing`-th state, and the acceptance of leaps."""
    chains, states, leap_acceptances = pilot.chains, [], []
    for move in range(1, _KEPT_STATES * spacing + 1):
        noise = kernel.noise(rng, *chains.position.shape)
        chains, outcome = kernel.move(target, chains, noise)
        leaps = kernel.leaps(noise)
        leap_acceptances.append(outcome.acceptance[leaps])
        excess = (outcome.acceptance[~leaps] - _ACCEPTANCE).sum() / len(leaps)
        kernel = kernel._replace(step_size=kernel.step_size * math.exp(excess))
        if move % spacing == 0:
            states.append(chains)
    return kernel, Window(states[4:], pilot.origin), float(np.concatenate(leap_acceptances).mean())


def _fitted_metric(window: Window, old: Metric) -> Metric:
    """The draws' covariance, shrunk toward the old metric's shape by as much as noise would explain.

    The weight is that of Ledoit and Wolf (2004): the expected squared error over the squared distance.
    """
    draws = window.white_positions(old)
    if not (np.isfinite(np.sum(draws**2)) and draws.any()):
        return old
    size, count = draws.shape
    effective = max(count * window.efficiency(), 128)
    covariance = np.cov(draws) if old.dense else draws.var(axis=1, keepdims=True)
    round_one = (draws**2).mean() * (np.eye(size) if old.dense else 1)
    noise = size * (size + 1 if old.dense else 2) / effective * (draws**2).mean() ** 2
    weight = min(1.0, noise / max(np.sum((covariance - round_one) ** 2), 1e-300))
    covariance = weight * round_one + (1 - weight) * covariance
    if old.dense:
        return Metric(old.factor @ root(covariance, 1 / 2, least=1e-12))
    return Metric(old.factor * np.sqrt(np.maximum(covariance, 1e-12)))
