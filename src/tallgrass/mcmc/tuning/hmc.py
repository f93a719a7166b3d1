"""One step size, one trajectory length and one metric for HMC, learnt from all the pilot's chains at once."""

import math

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.hmc import Hmc
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.target import Target
from tallgrass.mcmc.tuning.metrics import balanced_metric
from tallgrass.mcmc.tuning.window import Pilot, Window, stretch
from tallgrass.mcmc.walk import Chains

_ACCEPTANCE = 0.85
_MOST_LEAPFROGS = 128
# The cost of a draw beyond its gradients (noise, storing, diagnostics), in gradients of a cheap model.
_OVERHEAD = 3


def begin(target: Target, position: Array, metric: Metric) -> tuple[Chains, Hmc]:
    chains = Chains(position, target.logp(position), target.grad(position))
    return chains, _spanning(metric, len(position) ** -0.25, math.pi / 2)


def adapt(target: Target, pilot: Pilot, rng: np.random.Generator) -> Pilot:
    """One window: fit the step size while walking, then the metric to where the chains went."""
    # Early metrics are poor, and long trajectories in them are wasted.
    kernel = pilot.kernel._replace(leapfrogs=min(pilot.kernel.leapfrogs, 8 << min(pilot.windows, 2)))
    kernel, states = _fit_step(target, kernel, pilot.chains, 24, rng)
    window = Window(states[6:], pilot.origin)
    metric = balanced_metric(window, kernel.metric, rng)
    quarter_turn = math.pi / 2 * _widest(window.white_positions(metric), rng)
    steady = stretch(kernel.metric, metric) < 1.25 and not window.drifting()
    kernel = _spanning(metric, kernel.step_size, quarter_turn)
    return Pilot(window.survivors(rng), pilot.origin, kernel, pilot.windows + 1, steady)


def finish(target: Target, pilot: Pilot, rng: np.random.Generator) -> Pilot:
    """Fit the step to the last metric, and double the trajectory for as long as that pays."""
    length = pilot.kernel.step_size * pilot.kernel.leapfrogs
    kernel, states = _fit_step(target, pilot.kernel, pilot.chains, 12, rng)
    kernel = _spanning(kernel.metric, kernel.step_size, length)
    window, acceptance = _trial(target, kernel, states[-1], pilot.origin, rng)
    # Only boundaries reject this much once the step is fitted, and shorter trajectories meet fewer.
    while acceptance < 0.4 and length > kernel.step_size / 64:
        length /= 2
        kernel = _spanning(kernel.metric, kernel.step_size, length)
        window, acceptance = _trial(target, kernel, window.survivors(rng), pilot.origin, rng)
    while window.efficiency() < 0.25 and 2 * kernel.leapfrogs <= _MOST_LEAPFROGS:
        longer = kernel._replace(leapfrogs=2 * kernel.leapfrogs)
        tried, _ = _trial(target, longer, window.survivors(rng), pilot.origin, rng)
        extra_cost = (longer.leapfrogs + _OVERHEAD) / (kernel.leapfrogs + _OVERHEAD)
        if tried.efficiency() < extra_cost * window.efficiency():
            break
        kernel, window = longer, tried
    return pilot._replace(chains=window.survivors(rng), kernel=kernel)


def soften(kernel: Hmc) -> Hmc:
    """The same trajectory in steps of half the size, for when too many diverge."""
    return kernel._replace(
        step_size=kernel.step_size / 2, leapfrogs=min(2 * kernel.leapfrogs, _MOST_LEAPFROGS)
    )


def _spanning(metric: Metric, step_size: float, length: float) -> Hmc:
    """A trajectory of about this length, in steps no larger than `step_size`."""
    leapfrogs = max(1, math.ceil(min(length / step_size - 0.15, _MOST_LEAPFROGS)))
    return Hmc(metric, float(min(step_size, length / leapfrogs)), leapfrogs)


def _fit_step(
    target: Target, kernel: Hmc, chains: Chains, steps: int, rng: np.random.Generator
) -> tuple[Hmc, list[Chains]]:
    """Stochastic approximation. The mean over a hundred chains is so steady that it needs no averaging."""
    states = []
    for step in range(steps):
        chains, outcome = kernel.move(target, chains, kernel.noise(rng, *chains.position.shape))
        states.append(chains)
        # A proposal beyond a boundary says nothing about the integrator's error, unless nearly all are.
        outside = outcome.nan_density | ((outcome.acceptance == 0) & ~outcome.diverging)
        acceptance = outcome.acceptance[~outside].mean() if outside.mean() < 0.5 else 0.5
        gain = 1.5 if step < steps / 2 or acceptance < 0.3 else 0.5
        kernel = kernel._replace(step_size=kernel.step_size * math.exp(gain * (acceptance - _ACCEPTANCE)))
    return kernel, states


def _trial(
    target: Target, kernel: Hmc, chains: Chains, origin: Array, rng: np.random.Generator
) -> tuple[Window, float]:
    states, acceptances = [chains], []
    for _ in range(12):
        chains, outcome = kernel.move(target, chains, kernel.noise(rng, *chains.position.shape))
        states.append(chains)
        acceptances.append(outcome.acceptance)
    return Window(states, origin), float(np.mean(acceptances))


def _widest(white: Array, rng: np.random.Generator) -> float:
    """The standard deviation along the widest direction.

    The direction is found on the earlier draws and measured on the later ones. In many dimensions the top
    eigenvalue of a single sample is mostly noise.
    """
    earlier, later = np.array_split(white, 2, axis=1)
    direction = rng.standard_normal(len(white))
    for _ in range(12):
        direction = earlier @ (direction @ earlier)
        direction /= np.linalg.norm(direction)
    return float(np.clip(np.nan_to_num((direction @ later).std(), nan=1.0), 0.5, 100))
