"""The linear map that makes a posterior look like a standard normal."""

from typing import NamedTuple

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.store.records import record

# Past this size a dense metric costs more than most gradients do, and the pilot can't estimate one.
MOST_DENSE = 300


@record
class Metric(NamedTuple):
    """A factor L of the covariance L Lᵀ: a matrix, or a single column that holds the diagonal of L."""

    factor: Array

    @property
    def dense(self) -> bool:
        return bool(self.factor.shape[1] > 1)

    def colour(self, white: Array) -> Array:
        """L z: a displacement, from whitened coordinates."""
        return self.factor @ white if self.dense else self.factor * white

    def pull(self, grad: Array) -> Array:
        """Lᵀ g: a gradient, to whitened coordinates."""
        return self.factor.T @ grad if self.dense else self.factor * grad

    def inverse(self) -> "Metric":
        """The metric whose `colour` whitens."""
        if not self.dense:
            return Metric(1 / self.factor)
        scale = np.abs(self.factor).max(axis=1)
        return Metric(np.linalg.inv(self.factor / scale[:, None]) / scale)

    def log_volume(self) -> float:
        return float(np.linalg.slogdet(self.factor)[1] if self.dense else np.log(self.factor).sum())
