"""The proposals of the kernels that need no gradient, fitted to the warm-up's chains."""

import math
from dataclasses import dataclass

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.kernels.metropolis import Metropolis, Slice
from tallgrass.mcmc.kernels.scaling import Scaling
from tallgrass.mcmc.tuning.metrics import fitted_metric, shape_for_metropolis
from tallgrass.mcmc.tuning.scaling import fit_scaling
from tallgrass.mcmc.tuning.window import Window, measure_change

# A step is as many proposals as make it worth this share of an independent draw, up to a limit.
_WORTH = 0.15
_LONGEST_STRIDE = 64


@dataclass(frozen=True)
class MetropolisTuner:
    acceptance: float

    def begin(self, metric: Metric, centre: Array) -> Metropolis:
        metric = shape_for_metropolis(metric)
        # The step that is best for a normal posterior (Roberts, Gelman and Gilks 1997).
        step_size = 2.38 / math.sqrt(len(centre))
        return Metropolis(metric, metric.inverse(), centre, step_size, 0.5, _spacing(len(centre), 0))

    def windows(self, size: int) -> tuple[int, int]:
        return 3, 10

    def refit(
        self, kernel: Metropolis, window: Window, number: int, rng: np.random.Generator
    ) -> tuple[Metropolis, bool]:
        scaling, window = _fit_scaling(window)
        metric, spacing = fitted_metric(window, kernel.metric), _spacing(len(kernel.centre), number)
        fitted = Metropolis(
            metric,
            metric.inverse(),
            window.centre(),
            window.step_size,
            _choose_independent_share(kernel, window),
            spacing,
            scaling,
        )
        return fitted, measure_change(kernel.metric, metric) < 1.3

    def frozen(self, kernel: Metropolis, window: Window) -> Metropolis:
        scaling, window = _fit_scaling(window)
        stride = math.ceil(_WORTH * kernel.stride / window.efficiency())
        return kernel._replace(
            step_size=window.step_size,
            independent_share=_choose_independent_share(kernel, window),
            stride=min(stride, _LONGEST_STRIDE),
            scaling=scaling,
        )

    softened = None


def as_slice(kernel: Metropolis) -> Slice:
    """About the same fit. A slice is worth about four proposals."""
    return Slice(kernel.metric, kernel.whitener, kernel.centre, -(-kernel.stride // 4), kernel.scaling)


def _fit_scaling(window: Window) -> tuple[Scaling | None, Window]:
    """A window has gradients, by differences, only if it looks for funnels."""
    if not window.history.grad.size:
        return None, window
    scaling, narrowed = fit_scaling(window)
    return scaling if scaling.moves else None, narrowed


def _spacing(size: int, window: int) -> int:
    return min(2 + size * (2 + window) // 8, _LONGEST_STRIDE)


def _choose_independent_share(kernel: Metropolis, window: Window) -> float:
    """Make independent proposals as often as they are accepted."""
    return float(np.clip(4 * window.history.independent.mean() / kernel.independent_share, 0.1, 0.8))
