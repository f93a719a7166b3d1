"""The likelihoods of the families, for many points in one pass.

A point holds coefficients of the centred and scaled columns, with the intercept's first.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from tallgrass.data.block import Block
from tallgrass.data.table import Table
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array
from tallgrass.stats.regression.irls import Totals, WorkingResponse
from tallgrass.stats.regression.observations import Observations
from tallgrass.stats.regression.problem import Problem, sum_rows

# A tile of rows by points stays in the cache, and a product of so many numbers up to 2 is finite.
_TILE_ROWS, _TILE_POINTS = 256, 256


class Likelihood(Protocol):
    def logps(self, points: Array) -> Array:
        """The log-likelihood at each column."""

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
        """The log-likelihood, its gradient, and the information matrix."""


class GaussianErrors(NamedTuple):
    """It needs only the R of the scaled [X | y]. A point ends with log sigma."""

    r: Array
    rows: int

    def logps(self, points: Array) -> Array:
        squares = ((self.r[:, :-1] @ points[:-1] - self.r[:, -1:]) ** 2).sum(axis=0)
        return -self.rows * points[-1] - squares * np.exp(-2 * points[-1]) / 2

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
        x, precision = self.r[:, :-1], np.exp(-2 * point[-1])
        misfit = self.r[:, -1] - x @ point[:-1]
        information = np.zeros((len(point), len(point)))
        information[:-1, :-1], information[-1, -1] = (
            precision * x.T @ x,
            self.rows + precision * misfit @ misfit,
        )
        gradient = np.append(precision * misfit @ x, precision * misfit @ misfit - self.rows)
        return self.logps(point[:, None])[0], gradient, information


class GlmRows(NamedTuple):
    observations: Observations
    family: str
    means: Array
    scales: Array

    def of(self, block: Block) -> Iterator[tuple[Array, Array]]:
        first = int(self.observations.design.intercept)
        for batch in block.batches(16 * _TILE_ROWS):
            rows = self.observations.read(batch)[0]
            x, y = np.ones((len(rows), first + len(self.means))), rows[:, -1]
            x[:, first:] = (rows[:, :-1] - self.means) / self.scales
            bad = (y != 0) & (y != 1) if self.family == "logistic" else (y < 0) | (y % 1 != 0)
            if bad.any():
                wanted = "0 or 1" if self.family == "logistic" else "a count"
                raise InputError(
                    f"The response has the value {y[bad][0]:g}, but a {self.family} one must be {wanted}."
                )
            yield x, y


class Tall(NamedTuple):
    """Logistic or Poisson. Each call is a pass over the table."""

    run: Run
    table: Table
    rows: GlmRows

    def logps(self, points: Array) -> Array:
        return self.run.fold("score", self.table, partial(_find_logps, self.rows, points), np.add)

    def curvature(self, point: Array) -> tuple[float, Array, Array]:
        """From the weighted least-squares problem of `glm` at that point."""
        observations, family, means, scales = self.rows
        first = int(observations.design.intercept)
        working = WorkingResponse(
            family, np.append(point[:first].sum(), point[first:] / scales), origin=means
        )
        sums = sum_rows(self.run, self.table, Problem(observations, reweighting=working))
        weight, r = sums.summary.rows, sums.summary.r
        whole = np.vstack([np.sqrt(weight) * np.append(1, sums.summary.mean), np.pad(r, ((0, 0), (1, 0)))])
        x = whole[:, 1 - first : -1] / np.append(np.ones(first), scales)
        return Totals(*sums.totals).kernel, whole[:, -1] @ x, x.T @ x


@np.errstate(all="ignore")
def _find_logps(rows: GlmRows, points: Array, block: Block) -> Array:
    logps, logistic = np.zeros(points.shape[1]), rows.family == "logistic"
    work, ones = np.empty((_TILE_ROWS, _TILE_POINTS)), np.ones(_TILE_ROWS)
    spans = [slice(first, first + _TILE_POINTS) for first in range(0, len(logps), _TILE_POINTS)]
    some_points = [np.ascontiguousarray(points[:, span]) for span in spans]
    for x, y in rows.of(block):
        logps += (y - logistic / 2) @ x @ points
        for first in range(0, len(x), _TILE_ROWS):
            tile = x[first : first + _TILE_ROWS]
            for span, some in zip(spans, some_points, strict=True):
                eta = np.matmul(tile, some, out=work[: len(tile), : some.shape[1]])
                if logistic:
                    # log(1 + exp(η)) = η / 2 + |η| / 2 + log(1 + exp(-|η|)), with one log for a whole column.
                    logps[span] += ones[: len(tile)] @ np.copysign(eta, -1.0, out=eta) / 2
                    np.exp(eta, out=eta)
                    eta += 1
                    logps[span] -= np.log(eta.prod(axis=0))
                else:
                    logps[span] -= ones[: len(tile)] @ np.exp(eta, out=eta)
    return logps
