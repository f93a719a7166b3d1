"""What a regression keeps of its fit, to compute each row's values and to take in more rows."""

from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.block import RowMap
from tallgrass.data.read import Data
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.results import Application, Labelled, record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats, dense
from tallgrass.stats.regression.groups import GroupSums, keys_of
from tallgrass.stats.regression.linear_fit import LinearFit
from tallgrass.stats.regression.observations import Observations, RowTotals
from tallgrass.stats.regression.predictor import Effect
from tallgrass.stats.regression.sandwich import leverages


@record("stats.FittedModel")
class FittedModel(NamedTuple):
    """`covariance` is in the fit's whitened coordinates, and in squares of `unit`.

    `named` has the columns of absorb and weights, and `cutoff_factors` is the predictors'.
    """

    observations: Observations
    fit: LinearFit
    covariance: Floats
    totals: RowTotals
    named: tuple[str | None, str | None]
    unit: float = 1.0
    cutoff_factors: Any = 1.0

    def residuals(self, batch: Batch) -> Floats:
        return self.fit.residuals(self.fit.centred(self.observations.read(batch)[0]))

    def fitted(self, batch: Batch) -> Floats:
        batch = np.asarray(dense(batch), np.float64)
        return self._predicted(batch, self.observations.design.table_width)[0]

    def leverage(self, batch: Batch) -> Floats:
        batch = np.asarray(dense(batch), np.float64)
        white = self.fit.whitened(self.fit.centred(self.observations.read(batch)[0]))
        return leverages(self.observations, batch, white)

    def predicted(self, batch: Batch) -> Floats:
        return self._predicted(np.asarray(dense(batch), np.float64), -1)[0]

    def application(self, fit: Labelled, data: Data) -> Application:
        absorb = self.named[0]
        if self.observations.effects and not (absorb and self.observations.design.columns is not None):
            raise InputError("To predict with an absorbed category, fit with absorb as a column's name.")
        return self.observations.application(fit, data, RowMap(self.predicted), [absorb] if absorb else [])

    def effects_in(self, table: Table) -> list[Effect]:
        """The levels' labels are read from the input."""
        if (means := self.observations.effects) is None:
            return []
        from tallgrass.stats.effects.levels import find_levels

        columns = [[self.observations.design.table_width]]
        (tally,) = find_levels(Run.unstored(), table.parsed(), self.observations, columns, False, 0).tallies
        if len(tally.keys) < len(means.keys):
            raise InputError(
                "After update, the levels of the earlier rows have no labels. Fit all the rows at once."
            )
        values = means.sums[:, -1] + self.fit.predicted(-means.sums[:, 1:-1])
        return [
            Effect(
                [self.named[0] or ""],
                GroupSums(means.keys, np.column_stack([values, 0 * values])),
                tally.labels,
            )
        ]

    def intervals(self, variance: float, noise: float, reach: float, batch: Batch) -> Floats:
        mean, x, share = self._predicted(np.asarray(dense(batch), np.float64), -1)
        white = self.fit.whitened(self.fit.centred(x))
        error = self.unit * np.sqrt(
            ((white @ self.covariance) * white).sum(axis=1) + variance * (share + noise)
        )
        return np.column_stack([mean, mean - reach * error, mean + reach * error])

    def _predicted(self, batch: Floats, absorbed_at: int) -> tuple[Floats, Floats, Any]:
        """The mean, the predictors less their level's means, and 1 over the level's weight."""
        x, effects = self.observations.design.matrix(batch, response=False), self.observations.effects
        if effects is None:
            return self.fit.predicted(x), x, 0.0
        places = effects.places(keys_of(batch[:, absorbed_at, None]))
        if absorbed_at < 0 and (places < 0).any():
            raise InputError("The absorbed category has a level that was not fitted. Leave out those rows.")
        level = np.where(places[:, None] < 0, np.nan, effects.sums[places])
        x = x - level[:, 1:-1]
        return level[:, -1] + self.fit.predicted(x), x, 1 / level[:, 0]
