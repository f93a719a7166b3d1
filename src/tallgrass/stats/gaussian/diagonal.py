"""A Gaussian of independent coordinates, too many for a covariance matrix."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tallgrass.arguments import whole_number
from tallgrass.data.source import Batch
from tallgrass.display.charts import Chart
from tallgrass.engine.results import Json, array, plain, result
from tallgrass.errors import InputError
from tallgrass.linalg.core.charts import draw_vector
from tallgrass.linalg.core.small import Floats, dense
from tallgrass.stats.gaussian.distribution import Gaussian, GaussianDensity
from tallgrass.streams import stream

# Up to this, a fit is an ordinary `Gaussian`.
MOST_PLAIN_COLUMNS = 2048
_MOST_MATRIX_ENTRIES = 1 << 30
_MOST_JSON_ENTRIES = 1 << 27


@result("stats.DiagonalGaussian")
class DiagonalGaussian(GaussianDensity):
    """It has all that a `Gaussian` has, but makes the matrix `cov` only for what needs it."""

    mean: Floats = array("column")
    variances: Floats = array("column")
    columns: list[str] | None = None
    rows: int | None = None
    dropped: int | None = None
    log_likelihood: float | None = None

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.variances))

    @property
    def cov(self) -> Floats:
        if len(self.mean) ** 2 > _MOST_MATRIX_ENTRIES:
            raise InputError(
                f"The covariance of {len(self.mean):,} columns is too large to hold. Use variances."
            )
        return np.diag(self.variances)

    def sample(self, n: int, seed: int = 0) -> Floats:
        white = stream(seed, "gaussian").standard_normal((whole_number("n", n, 0), len(self.mean)))
        return self.mean + white * np.sqrt(self.variances)

    def marginal(self, index: int | str | Sequence[int | str]) -> Any:
        return self._part(self._positions(np.atleast_1d(np.array(index, object))))

    def condition(self, values: Mapping[int | str, float]) -> Any:
        known = self._positions(list(values))
        if any(
            not self.variances[at] and each != self.mean[at]
            for at, each in zip(known, values.values(), strict=True)
        ):
            raise InputError("Those values lie off the Gaussian's support, so they can't be observed.")
        return self._part(sorted({*range(len(self.mean))} - {*known}))

    def to_dict(self) -> dict[str, Json]:
        return super().to_dict() | (
            {"cov": plain(self.cov)} if len(self.mean) ** 2 <= _MOST_JSON_ENTRIES else {}
        )

    def __getattr__(self, name: str) -> Any:
        if name not in ("linear", "parameters", "posterior", "predictive", "principal_axes", "root"):
            raise AttributeError(f"A Gaussian has no {name}.")
        return None if name == "parameters" else getattr(self._full, name)

    @cached_property
    def _full(self) -> Gaussian:
        return Gaussian(self.mean, self.cov, self.columns, root=np.diag(np.sqrt(self.variances)))

    def _part(self, chosen: list[int]) -> Any:
        columns = self.columns and [self.columns[at] for at in chosen]
        part = diagonal_gaussian(self.mean[chosen], np.sqrt(self.variances[chosen]), columns=columns)
        return self._prepared_alike(part, chosen)

    def _distances(self, batch: Batch) -> Floats:
        varies, found = self.variances > 0, []
        step = max(1, (1 << 20) // len(self.mean))
        for offsets in (dense(batch[at : at + step]) - self.mean for at in range(0, batch.shape[0], step)):
            is_off = (np.abs(offsets[:, ~varies]) > 1e-13 * np.abs(self.mean[~varies])).any(axis=1)
            white = offsets[:, varies] / np.sqrt(self.variances[varies])
            found.append(np.where(is_off, np.inf, np.sqrt(np.einsum("ij,ij->i", white, white))))
        return np.concatenate(found)

    def _logpdf(self, batch: Batch) -> Floats:
        return np.asarray(
            -(self._distances(batch) ** 2 + np.log(2 * np.pi * self.variances[self.variances > 0]).sum()) / 2
        )

    def _charts(self) -> list[Chart]:
        return [
            draw_vector("Largest means", self.mean, self.columns),
            draw_vector("Largest variances", self.variances, self.columns),
        ]


def diagonal_gaussian(mean: Floats, deviations: Floats, **fields: Any) -> Any:
    if len(mean) > MOST_PLAIN_COLUMNS:
        return DiagonalGaussian(mean, deviations**2, **fields)
    return Gaussian(mean, np.diag(deviations**2), root=np.diag(deviations), **fields)
