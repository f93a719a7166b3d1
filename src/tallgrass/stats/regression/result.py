"""The result of a linear regression."""

from functools import partial
from typing import Any, Literal, NamedTuple, Unpack

import dask.array as da
import numpy as np
from scipy import special

from tallgrass.data.read import Data, Missing
from tallgrass.data.row_map import RowMap
from tallgrass.data.source import Panel
from tallgrass.display.charts import Bars, Chart, Histogram, Points
from tallgrass.display.tables import TextTable
from tallgrass.engine.plan import JobOptions
from tallgrass.engine.rows import per_row, some_rows
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats, dense
from tallgrass.stats.regression.groups import keys_of
from tallgrass.stats.regression.linear_fit import LinearFit
from tallgrass.stats.regression.observations import Observations, RowTotals
from tallgrass.stats.regression.sandwich import leverages
from tallgrass.store.records import record
from tallgrass.store.results import Result, array, hidden, result


@record
class FittedModel(NamedTuple):
    """`covariance` is in the fit's whitened coordinates. `named` has the columns of absorb and weights."""

    observations: Observations
    fit: LinearFit
    covariance: Floats
    totals: RowTotals
    named: tuple[str | None, str | None]

    def residuals(self, panel: Panel) -> Floats:
        return self.fit.residuals(self.fit.centred(self.observations.read(panel)[0]))

    def fitted(self, panel: Panel) -> Floats:
        panel = np.asarray(dense(panel), np.float64)
        return self._predicted(panel, self.observations.design.table_width)[0]

    def leverage(self, panel: Panel) -> Floats:
        panel = np.asarray(dense(panel), np.float64)
        white = self.fit.whitened(self.fit.centred(self.observations.read(panel)[0]))
        return leverages(self.observations, panel, white)

    def predicted(self, panel: Panel) -> Floats:
        return self._predicted(np.asarray(dense(panel), np.float64), -1)[0]

    def intervals(self, variance: float, noise: float, reach: float, panel: Panel) -> Floats:
        mean, x, share = self._predicted(np.asarray(dense(panel), np.float64), -1)
        white = self.fit.whitened(self.fit.centred(x))
        error = np.sqrt(((white @ self.covariance) * white).sum(axis=1) + variance * (share + noise))
        return np.column_stack([mean, mean - reach * error, mean + reach * error])

    def _predicted(self, panel: Floats, absorbed_at: int) -> tuple[Floats, Floats, Any]:
        """The mean, the predictors less their level's means, and 1 over the level's weight."""
        x, effects = self.observations.design.matrix(panel, response=False), self.observations.effects
        if effects is None:
            return self.fit.predicted(x), x, 0.0
        places = effects.places(keys_of(panel[:, absorbed_at, None]))
        if absorbed_at < 0 and (places < 0).any():
            raise InputError("The absorbed category has a level that was not fitted. Leave out those rows.")
        level = effects.sums[places]
        x = x - level[:, 1:-1]
        return level[:, -1] + self.fit.predicted(x), x, 1 / level[:, 0]


@result
class Regression(Result):
    """A linear model, with standard errors of the kind `cov`.

    A column that depends on earlier ones is named in `aliased`, and has NaN for its coefficient and tests.
    `rank` counts the `absorbed` levels too. `dropped` counts rows left out for a missing value or a weight
    of 0. `cv_errors` has the cross-validated mean squared error of each of the `penalties`.
    """

    names: list[str]
    coef: Floats = array("term")
    stderr: Floats = array("term")
    tvalues: Floats = array("term")
    pvalues: Floats = array("term")
    nobs: int
    dropped: int
    rank: int
    df_resid: float
    r2: float
    adjusted_r2: float
    residual_sd: float
    fvalue: float
    f_pvalue: float
    log_likelihood: float
    aic: float
    bic: float
    cov: str
    clusters: list[int]
    absorbed: int | None
    ridge: float
    penalties: Floats | None = array("penalty")
    cv_errors: Floats | None = array("penalty")
    refined: bool
    aliased: list[str]
    model: FittedModel = hidden()

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Each term's lower and upper bound, at confidence 1 - alpha, from Student's t."""
        reach = self._reach(alpha) * self.stderr
        return np.column_stack([self.coef - reach, self.coef + reach])

    def cov_params(self) -> Floats:
        """The covariance of the coefficients."""
        loadings = self.model.fit.loadings() + 0 * self.coef[:, None]
        return loadings @ self.model.covariance @ loadings.T

    def predict(
        self,
        data: Data,
        missing: Missing = "error",
        *,
        interval: Literal["confidence", "prediction"] | None = None,
        alpha: float = 0.05,
    ) -> da.Array:
        """The fitted mean of each row of other data, lazily. With an interval: mean, lower and upper bound.

        A prediction interval is for one new observation of weight 1.
        """
        model, absorb = self.model, self.model.named[0]
        if interval not in (None, "confidence", "prediction"):
            raise InputError(f'interval must be "confidence" or "prediction", not {interval!r}.')
        if self.absorbed and not (absorb and model.observations.design.columns is not None):
            raise InputError("To predict with an absorbed category, fit with absorb as a column's name.")
        table = model.observations.new_rows(data, missing, absorb)
        if interval is None:
            return table.map_rows(model.predicted, (), np.float64)
        bounds = partial(model.intervals, self.residual_sd**2, interval == "prediction", self._reach(alpha))
        return table.map_rows(bounds, (3,), np.float64)

    def update(
        self,
        more_data: Data,
        y: Data = None,
        *,
        weights: Data = None,
        missing: Missing = "error",
        **job: Unpack[JobOptions],
    ) -> "Regression":
        """The fit to the old rows and these, which alone are read. Its per-row fields are for these rows.

        `y`, and `weights` if they were not a named column, are for a fit that was made from arrays.
        """
        from tallgrass.stats.regression.regress import update

        return update(self, more_data, y, weights, missing, job)

    @per_row()
    def fitted(self) -> RowMap:
        """The fitted mean of each row."""
        return RowMap(self.model.fitted)

    @per_row()
    def residuals(self) -> RowMap:
        """The response minus the fitted mean."""
        return RowMap(self.model.residuals)

    @per_row()
    def leverage(self) -> RowMap:
        """The diagonal of the hat matrix."""
        return RowMap(self.model.leverage)

    def _reach(self, alpha: float) -> float:
        if not 0 < alpha < 1:
            raise InputError(f"alpha must lie strictly between 0 and 1, not {alpha!r}.")
        return float(-special.stdtrit(min(self.clusters) - 1 if self.clusters else self.df_resid, alpha / 2))

    def _description(self) -> object:
        return [self.names, self.coef, self.nobs]

    def _charts(self) -> list[Chart]:
        first, rows = (
            int(self.names[0] == "Intercept" and len(self.names) > 1),
            some_rows(self, "fitted", "residuals"),
        )
        charts: list[Chart] = [
            Bars(
                "Coefficients, with 95% intervals",
                "",
                "",
                self.names[first:],
                self.coef[first:],
                self.conf_int()[first:],
            )
        ]
        if rows is not None:
            charts.append(Points("A sample of residuals", "fitted", "residual", rows))
            charts.append(Histogram("Their distribution", "residual", "rows", rows[:, 1]))
        if self.penalties is not None and self.cv_errors is not None:
            names = [f"{penalty:.3g}" for penalty in self.penalties]
            charts.append(Bars("Cross-validation", "mean squared error", "penalty", names, self.cv_errors))
        return charts

    def _labels(self) -> dict[str, Any]:
        return {"term": self.names}

    def _tables(self) -> list[TextTable]:
        scalars = [row for row in super()._tables()[0].rows if row[0] != "ridge" or self.ridge]
        scalars += [["clusters", " and ".join(f"{count:,}" for count in self.clusters)]] * bool(self.clusters)
        columns = self.coef, self.stderr, self.tvalues, self.pvalues, *self.conf_int().T
        rows = [
            [name, "aliased", *[""] * 5] if np.isnan(figures[0]) else [name, *figures]
            for name, *figures in zip(self.names, *columns, strict=True)
        ]
        return [
            TextTable(None, scalars),
            TextTable(["term", "coef", "stderr", "t", "p", "2.5%", "97.5%"], rows),
        ]
