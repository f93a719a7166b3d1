"""The linear map L that makes a posterior look like a standard normal: its covariance is about L Lᵀ."""

from typing import NamedTuple

import numpy as np

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array

# Past this size a dense metric costs more than most gradients do, and the warm-up can't estimate one.
MOST_DENSE = 300
_MOST_SUMMED = 8


@record("mcmc.Metric")
class Metric(NamedTuple):
    """L = F (I + U diag(gains - 1) Uᵀ), for orthonormal `axes` U, if there are any.

    The `factor` F is a matrix, or a single column that holds a diagonal. Without axes, it may be a
    stack of those, one for each of many posteriors.
    """

    factor: Array
    axes: Array = None
    gains: Array = None

    @property
    def dense(self) -> bool:
        return bool(self.factor.shape[-1] > 1)

    def unwhiten(self, white: Array) -> Array:
        """L z: a displacement, from whitened coordinates."""
        return _product(self.factor, white) if self.dense else self.factor * self._stretched(white, 1)

    def whiten_grad(self, grad: Array) -> Array:
        """Lᵀ g: a gradient, to whitened coordinates."""
        return _product(self.factor.mT, grad) if self.dense else self._stretched(self.factor * grad, 1)

    def whiten(self, offsets: Array) -> Array:
        """L⁻¹ x."""
        return self.inverse().unwhiten(offsets) if self.dense else self._stretched(offsets / self.factor, -1)

    def inverse(self) -> "Metric":
        """Of a metric without axes, the one whose `unwhiten` whitens."""
        if not self.dense:
            return Metric(1 / self.factor)
        scale = np.abs(self.factor).max(axis=-1, keepdims=True)
        return Metric(np.linalg.inv(self.factor / scale) / scale.mT)

    def scales(self) -> Array:
        """Each coordinate's standard deviation."""
        spread = 1 if self.axes is None else np.sqrt(1 + self.axes**2 @ (self.gains[:, 0] ** 2 - 1))
        return np.linalg.norm(self.factor, axis=-1) * spread

    def log_volume(self) -> float:
        plain = np.linalg.slogdet(self.factor)[1] if self.dense else np.log(np.abs(self.factor)).sum()
        return float(plain + (0 if self.gains is None else np.log(self.gains).sum()))

    def _stretched(self, columns: Array, power: int) -> Array:
        if self.axes is None:
            return columns
        return columns + self.axes @ ((self.gains**power - 1) * (self.axes.T @ columns))


def _product(matrix: Array, columns: Array) -> Array:
    """JAX would hand even a tiny product to its threads, but joins a sum to what comes before and after."""
    if isinstance(matrix, np.ndarray) or len(matrix) > _MOST_SUMMED:
        return matrix @ columns
    return (matrix[:, :, None] * columns).sum(axis=1)
