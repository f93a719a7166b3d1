"""The reference and the ladder of parallel tempering, tuned so that every swap is equally likely."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains
from tallgrass.mcmc.kernels.hmc import Hmc
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.kernels.tempering import Ladders, Tempering
from tallgrass.mcmc.targets.base import Target, run_intervals
from tallgrass.mcmc.tuning.blocks import BlockMap, Streams

_FIRST_RUNGS = 16
_MOST_RUNGS = 64
_ROUNDS = (8, 16, 32, 32, 64)
# The reference's least variance, in units of a mode's.
_WIDER = 9.0
_LONGEST_STRIDE = 64


@record("mcmc.Scanned")
class _Scanned(NamedTuple):
    """The fields of `Ladders`, and then each rung's step size and its share of refused swaps."""

    positions: Array
    logps: Array
    rising: Array
    parity: Array
    step_sizes: Array
    refusals: Array


def tune_ladder(tasks: BlockMap, local: Any, cold: Chains) -> tuple[Tempering, Ladders]:
    """From a kernel that is tuned within the modes. A ladder begins with its rungs at one point."""
    kernel, count = _first_kernel(local, cold.position), len(cold.logp)
    ladders = Ladders(
        cold.position[:, None], cold.logp[None], np.zeros((1, count), bool), np.zeros(count, int)
    )
    ladders = _on_rungs(ladders, np.zeros(_FIRST_RUNGS, int))
    for number, scans in enumerate(_ROUNDS):
        kernel, ladders, refusals = _round(tasks, kernel, ladders, scans, number)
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
    kernel, ladders, refusals = _round(tasks, kernel, ladders, _ROUNDS[-1], len(_ROUNDS))
    scans_between_trips = 2 + 2 * np.sum(refusals / np.maximum(1 - refusals, 0.01))
    slowness = 1 if kernel.leapfrogs is not None else len(cold.position)
    stride = min(math.ceil(max(scans_between_trips / 3, slowness)), _LONGEST_STRIDE)
    return kernel._replace(stride=stride), ladders


def _first_kernel(local: Any, position: Array) -> Tempering:
    """The reference covers every mode that was found, in coordinates that make it diagonal too."""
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


def _round(
    tasks: BlockMap, kernel: Tempering, ladders: Ladders, scans: int, number: int
) -> tuple[Tempering, Ladders, Array]:
    """Also gives how often each swap is refused."""
    steps = np.repeat(kernel.step_sizes[:, None], len(ladders.parity), axis=1)
    ended = tasks.each(
        "ladder", partial(_scan, kernel, scans), _Scanned(*ladders, steps, 0 * steps[1:]), number
    )
    fitted = kernel._replace(step_sizes=np.exp(np.log(ended.step_sizes).mean(axis=1)))
    return fitted, Ladders(*ended[:4]), ended.refusals.mean(axis=1)


def _scan(kernel: Tempering, scans: int, target: Target, first: _Scanned, streams: Streams) -> _Scanned:
    """Walk while fitting each rung's step size."""
    rungs, wanted = len(kernel.betas), 0.3 if kernel.leapfrogs is None else 0.85

    def advance(state: _Scanned, number: int) -> _Scanned:
        ladders, present = Ladders(*state[:4]), kernel._replace(step_sizes=state.step_sizes[:, 0])
        ladders, _, acceptance = present.scan(
            target, ladders, kernel.noise(streams(number), *ladders.position.shape)
        )
        steps = state.step_sizes * np.exp((acceptance[:rungs].mean(axis=1, keepdims=True) - wanted) / 2)
        refused = (1 - acceptance[rungs:]) * (2 * number >= scans) / (scans // 2)
        return _Scanned(*ladders, np.vstack([steps[1], steps[1:]]), state.refusals + refused)

    return run_intervals(target, first, advance, scans)


def _on_rungs(ladders: Ladders, rungs: Array) -> Ladders:
    return Ladders(ladders.positions[:, rungs], ladders.logps[rungs], ladders.rising[rungs], ladders.parity)


def _at(places: Array, values: Array) -> Array:
    return np.interp(places, np.arange(len(values)), values)
