"""The reference and the ladder of parallel tempering, tuned so that every swap is equally likely."""

import math

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.hmc import Hmc
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.kernels.tempering import Ladders, Tempering
from tallgrass.mcmc.layout import SUPERCHAINS
from tallgrass.mcmc.target import Target
from tallgrass.mcmc.tuning.window import Pilot
from tallgrass.mcmc.walk import take

_FIRST_RUNGS = 16
_MOST_RUNGS = 64
_ROUNDS = (8, 16, 32, 32, 64)
# The reference's least variance, in units of a mode's.
_WIDER = 9.0
_LONGEST_STRIDE = 64


def build_ladder(target: Target, pilot: Pilot, rng: np.random.Generator) -> Pilot:
    """From a pilot whose kernel is tuned within the modes. A ladder begins with its rungs at one point."""
    kernel = _first_kernel(pilot)
    cold = take(pilot.chains, np.arange(2 * SUPERCHAINS))
    count = len(cold.logp)
    ladders = Ladders(
        cold.position[:, None], cold.logp[None], np.zeros((1, count), bool), np.zeros(count, int)
    )
    ladders = _on_rungs(ladders, np.zeros(_FIRST_RUNGS, int))
    for scans in _ROUNDS:
        kernel, ladders, refusals = _scan(target, kernel, ladders, scans, rng)
        barrier = np.concatenate([[0], np.cumsum(refusals + 1e-6)])
        # Round trips are most frequent for their cost with about two rungs for each unit of the barrier.
        rungs = int(np.clip(math.ceil(2.5 * barrier[-1]) + 1, 4, _MOST_RUNGS))
        places = np.interp(np.linspace(0, barrier[-1], rungs), barrier, np.arange(len(barrier)))
        shift = 1 / kernel.variances.max()
        betas = np.exp(_at(places, np.log(kernel.betas + shift))) - shift
        betas[[0, -1]] = 0, 1
        kernel = kernel._replace(betas=betas, step_sizes=_at(places, kernel.step_sizes))
        # Upward, since only the reference's rung may hold a point of zero density.
        ladders = _on_rungs(ladders, np.ceil(places).astype(int))
    kernel, ladders, refusals = _scan(target, kernel, ladders, _ROUNDS[-1], rng)
    scans_between_trips = 2 + 2 * np.sum(refusals / np.maximum(1 - refusals, 0.01))
    slowness = 1 if kernel.leapfrogs is not None else len(cold.position)
    stride = min(math.ceil(max(scans_between_trips / 3, slowness)), _LONGEST_STRIDE)
    return pilot._replace(chains=ladders, kernel=kernel._replace(stride=stride))  # type: ignore[arg-type]


def _first_kernel(pilot: Pilot) -> Tempering:
    """The reference covers every mode that was found, in coordinates that make it diagonal too."""
    local, position = pilot.kernel, pilot.chains.position
    metric, centre = Metric(local.metric.factor), position.mean(axis=1, keepdims=True)
    white = metric.whiten(position - centre)
    variances = white.var(axis=1)
    if metric.dense:
        variances, axes = np.linalg.eigh(np.cov(white))
        metric = Metric(metric.factor @ axes)
    variances = _WIDER + 2 * np.abs(variances[:, None])
    betas = np.geomspace(1, 1 + variances.max(), _FIRST_RUNGS) - 1
    leapfrogs = min(local.leapfrogs, 8) if isinstance(local, Hmc) else None
    steps = np.full(_FIRST_RUNGS, local.step_size)
    return Tempering(metric, metric.inverse(), centre, variances, betas / betas[-1], steps, leapfrogs, 1)


def _scan(
    target: Target, kernel: Tempering, ladders: Ladders, scans: int, rng: np.random.Generator
) -> tuple[Tempering, Ladders, Array]:
    """Walk while fitting each rung's step size. Also gives how often each swap is refused."""
    rungs, swaps = len(kernel.betas), []
    wanted = 0.3 if kernel.leapfrogs is None else 0.85
    for _ in range(scans):
        ladders, outcome = kernel.move(target, ladders, kernel.noise(rng, *ladders.position.shape))
        acceptance = outcome.acceptance.mean(axis=1)
        steps = kernel.step_sizes * np.exp((acceptance[:rungs] - wanted) / 2)
        kernel = kernel._replace(step_sizes=np.append(steps[1], steps[1:]))
        swaps.append(acceptance[rungs:])
    return kernel, ladders, 1 - np.mean(swaps[scans // 2 :], axis=0)


def _on_rungs(ladders: Ladders, rungs: Array) -> Ladders:
    return Ladders(ladders.positions[:, rungs], ladders.logps[rungs], ladders.rising[rungs], ladders.parity)


def _at(places: Array, values: Array) -> Array:
    return np.interp(places, np.arange(len(values)), values)
