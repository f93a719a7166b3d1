"""A metric, a step size and a trajectory length for the kernels that follow the gradient."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.hmc import Hmc
from tallgrass.mcmc.kernels.isokinetic import Isokinetic, log_force
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.kernels.scaling import Scaling
from tallgrass.mcmc.tuning.metrics import balanced_metric, shape_for_gradients
from tallgrass.mcmc.tuning.scaling import fit_scaling
from tallgrass.mcmc.tuning.window import Window, as_columns, measure_change

_MOST_LEAPFROGS = 128
# Of a window on which the metric may be left.
_LEAST_ESS = 25
# A trajectory takes the widest direction through this angle, a little past the quarter turn that frees it.
_TURN = 2.2

Kernel = Hmc | Isokinetic


@dataclass(frozen=True)
class GradientTuner:
    kind: type[Kernel]
    acceptance: float

    def begin(self, metric: Metric, centre: Array) -> Kernel:
        kernel = self._spanning(shape_for_gradients(metric), len(centre) ** -0.25, _TURN, 8)
        return kernel._replace(scaling=Scaling.none(len(centre)))

    def windows(self, size: int) -> tuple[int, int]:
        return (2 if size <= 16 else 4, 7)

    def refit(self, kernel: Kernel, window: Window, number: int, rng: Any) -> tuple[Kernel, Array]:
        scaling, window = fit_scaling(window)
        metric = balanced_metric(window, kernel.metric, rng)
        length = _TURN * _widest(window.white_positions(metric), rng)
        # Early metrics are poor, and long trajectories in them are wasted.
        fitted = self._spanning(metric, window.step_size, _within_bounds(kernel, window, length), 8 << number)
        has_seen_enough = window.efficiency() * math.prod(window.history.logp.shape[-2:]) > _LEAST_ESS
        return _fit_to_funnels(fitted, window, scaling), has_seen_enough & (
            measure_change(kernel.metric, metric) < 1.6
        )

    def frozen(self, kernel: Kernel, window: Window) -> Kernel:
        scaling, window = fit_scaling(window)
        # Chains that only swing learn little of the tails, and the errors of their means are hard to tell.
        share = 1 - 0.25 * window.overshoots()
        length = _within_bounds(kernel, window, share * kernel.step_size * kernel.leapfrogs)
        return _fit_to_funnels(
            self._spanning(kernel.metric, window.step_size, length, _MOST_LEAPFROGS), window, scaling
        )

    def softened(self, kernel: Kernel) -> Kernel:
        """The same trajectory in steps of half the size, for when too many diverge."""
        leapfrogs = np.minimum(2 * kernel.leapfrogs, _MOST_LEAPFROGS)
        return kernel._replace(step_size=kernel.step_size / 2, leapfrogs=leapfrogs)

    def _spanning(self, metric: Metric, step_size: Array, length: Array, most: int) -> Kernel:
        """A trajectory of about this length, in steps no larger than `step_size`."""
        leapfrogs: Array = np.ceil(np.fmax(np.fmin(length / step_size - 0.15, min(most, _MOST_LEAPFROGS)), 1))
        return self.kind(metric, np.minimum(step_size, length / leapfrogs), leapfrogs.astype(int))


def _fit_to_funnels(kernel: Kernel, window: Window, scaling: Scaling) -> Kernel:
    """With the force beyond which its steps shrink, and the moves across any funnels."""
    if isinstance(kernel, Hmc):
        return kernel._replace(scaling=scaling)
    forces = log_force(np, kernel.metric.whiten_grad(as_columns(window.history.grad)))
    middle, high = np.quantile(forces, [0.5, 0.8], axis=-1)
    return kernel._replace(usual_force=middle + 2.0 * (high - middle), scaling=scaling)


@np.errstate(divide="ignore")
def _within_bounds(kernel: Kernel, window: Window, length: Array) -> Array:
    """Shorter trajectories meet fewer boundaries."""
    inside = np.maximum(1 - window.history.outside.mean(axis=(-2, -1)), 0.05)
    history = window.step_size * kernel.leapfrogs
    return np.minimum(length, np.where(inside < 0.9, history * 0.7 / -np.log(inside), np.inf))


def _widest(white: Array, rng: Any) -> Array:
    """The standard deviation along the widest direction.

    The direction is found on the earlier draws and measured on the later ones. In many dimensions the top
    eigenvalue of a single sample is mostly noise.
    """
    earlier, later = np.array_split(white, 2, axis=-1)
    direction = rng.standard_normal((1, white.shape[-2]))
    for _ in range(12):
        direction = direction @ earlier @ earlier.mT
        direction /= np.linalg.norm(direction, axis=-1, keepdims=True)
    widest = np.fmax((direction @ later).std(axis=(-2, -1)), white.std(axis=-1).max(axis=-1))
    return np.clip(np.nan_to_num(widest, nan=1.0), 0.5, 100)
