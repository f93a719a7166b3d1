"""The result of a linear regression."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np
from scipy import special

from tallgrass.arguments import check_alpha
from tallgrass.data.block import RowMap
from tallgrass.data.dask_array import da
from tallgrass.data.prepared.steps import Recipe
from tallgrass.data.read import Data, Missing
from tallgrass.data.table import Table
from tallgrass.display.charts import Bars, Chart, Histogram, Points
from tallgrass.display.tables import TextTable
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.engine.results import (
    Application,
    Json,
    Labelled,
    array,
    hidden,
    if_any,
    input_of,
    per_row,
    plain,
    result,
    some_rows,
)
from tallgrass.engine.run import Run
from tallgrass.errors import InputError, StoreError
from tallgrass.linalg.core.charts import draw_vector
from tallgrass.linalg.core.small import Floats
from tallgrass.stats.regression.estimator import Estimator
from tallgrass.stats.regression.inference import NO_VARIANCE, find_test_df
from tallgrass.stats.regression.model import Effect, FittedModel
from tallgrass.stats.regression.update import open_more_rows, require_same_levels
from tallgrass.stats.regression.wald import WaldTest, wald_test

if TYPE_CHECKING:
    import pandas as pd

# Staiger and Stock's rule of thumb.
_WEAK = 10


@result("stats.Regression")
class Regression(Labelled):
    """A linear model, with standard errors of the kind `cov`.

    A column that depends on earlier ones is named in `aliased`, and has NaN for its coefficient and tests.
    `rank` counts the `absorbed` levels too. `dropped` counts rows left out for a missing value or a weight
    of 0. `cv_errors` has the cross-validated mean squared error of each of the `penalties`. With a penalty
    there are no tests or intervals. `notes` say why a robust error is missing, or how it was mended.

    `singletons` and `separated` count the rows that were left out for being alone in a level, or since the
    effects fit them perfectly. Several effects are solved to a `residual`, and are `disconnected` if some
    of their levels can't be compared.

    The iterative method gives no errors, rank or degrees of freedom, and of dependent columns the shortest
    coefficients. Its `residual` is the norm of the gradient for columns of length 1, over the response's.
    """

    names: list[str]
    coef: Floats = array("term")
    stderr: Floats = array("term")
    tvalues: Floats = array("term")
    pvalues: Floats = array("term")
    nobs: int
    dropped: int
    rank: int | None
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
    r2_within: float | None = None
    convention: str | None = None
    converged: bool | None = None
    residual: float | None = None
    iterations: int | None = None
    singletons: int = if_any(default=0)
    separated: int = if_any(default=0)
    disconnected: bool = if_any(default=False)
    problems: Sequence[str] = if_any(default=())
    _first_stages: dict[str, float] | None = hidden(default=None)
    notes: Sequence[str] = if_any(default=())

    @cached_property
    def effects(self) -> dict[str, pd.Series]:
        """Each absorbed effect's values by level. In each but the first, the lowest level has 0."""
        return {each.name: each.label_values() for each in self._label_effects()}

    @cached_property
    def connected_sets(self) -> dict[str, pd.Series]:
        """For each effect, the connected set of each level: 0 for that with the most rows.

        Only levels of one set can be compared.
        """
        return {each.name: each.label_sets() for each in self._label_effects()}

    @property
    def first_stage_f(self) -> float | pd.Series | None:
        """The F of the instruments in the first stage, with errors of the fit's kind. Several have a
        series."""
        import pandas as pd

        found = self._first_stages or {}
        return pd.Series(found) if len(found) > 1 else next(iter(found.values()), None)

    def summary(self, alpha: float = 0.05) -> pd.DataFrame:
        """A row for each term: coef, stderr, t, p, and the low and high bounds at confidence 1 - alpha."""
        import pandas as pd

        columns = self.coef, self.stderr, self.tvalues, self.pvalues, *self.conf_int(alpha).T
        names = "coef", "stderr", "t", "p", "low", "high"
        return pd.DataFrame(dict(zip(names, columns, strict=True)), pd.Index(self.names, name="term"))

    def wald(self, constraints: str) -> WaldTest:
        """Test linear constraints together, such as "a = b, c = 0": by F or, if normal, by chi-squared."""
        self._require_no_penalty()
        loadings = self.model.unit * self.model.fit.find_loadings()
        rounding = NO_VARIANCE * np.trace(self.model.covariance) * loadings @ loadings.T
        return wald_test(
            constraints, self.names, self.coef, self.cov_params(), lambda _: self._test_df, rounding
        )

    def to_dict(self) -> dict[str, Json]:
        return super().to_dict() | (
            {"first_stage_f": plain(self._first_stages)} if self._first_stages else {}
        )

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Each term's lower and upper bound, at confidence 1 - alpha."""
        margin = self._find_quantile(alpha) * self.stderr
        return np.column_stack([self.coef - margin, self.coef + margin])

    def cov_params(self) -> Floats:
        """The covariance of the coefficients."""
        self._require_factor()
        loadings = self.model.unit * self.model.fit.find_loadings() + 0 * self.stderr[:, None]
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
        model = self.model
        if interval not in (None, "confidence", "prediction"):
            raise InputError(f'interval must be "confidence" or "prediction", not {interval!r}.')
        application = self._applied(data)
        if interval is None:
            return application.lazily(missing)
        self._require_no_penalty()
        if self.notes and np.isnan(self.stderr[~np.isnan(self.coef)]).any():
            raise InputError(f"There are no intervals. {self.notes[-1]} Choose another cov.")
        if (model.effects and model.means is None) or (model.family and interval == "prediction"):
            raise InputError(
                "There are no intervals with effects after a bar, and for a glm only those of confidence."
            )
        variance = (self.residual_sd / model.unit) ** 2
        bounds = partial(model.predict_bounds, variance, interval == "prediction", self._find_quantile(alpha))
        return application._replace(rows=RowMap(bounds, (3,))).lazily(missing)

    def update(
        self,
        more_data: Data,
        y: Data = None,
        *,
        weights: Data = None,
        missing: Missing = "error",
        **job: Unpack[JobOptions],
    ) -> Regression:
        """The fit to the old rows and these, which alone are read. Its per-row fields are for these rows.

        `y`, and `weights` if they were not a named column, are for a fit that was made from arrays.
        """
        updated: Regression = _update(self, more_data, y, weights, missing, **job)
        return updated

    @per_row()
    def fitted(self) -> RowMap:
        """The fitted mean of each row."""
        return RowMap(self.model.find_fitted)

    @per_row()
    def residuals(self) -> RowMap:
        """The response minus the fitted mean."""
        return RowMap(self.model.find_residuals)

    @per_row()
    def leverage(self) -> RowMap:
        """The diagonal of the hat matrix."""
        return RowMap(self.model.find_leverages)

    def _applied(self, data: Data) -> Application:
        return self.model.apply(self, data)

    def _label_effects(self) -> list[Effect]:
        """Where the levels' labels were not stored, they are read from the input."""
        effects, observations = self.model.effects, self.model.observations
        if all(each.labels for each in effects):
            return effects
        from tallgrass.stats.effects.levels import find_levels

        ids = [[observations.design.table_width]]
        (tally,) = find_levels(Run.unstored(), input_of(self).parsed(), observations, ids, False, 0).tallies
        if len(tally.keys) < len(effects[0].levels.keys):
            raise StoreError("The levels of the earlier rows have no labels. Fit all the rows at once.")
        return [effects[0]._replace(labels=tally.labels)]

    @property
    def _test_df(self) -> float:
        """The degrees of freedom of Student's t."""
        return find_test_df(getattr(self, "family", None), self.ridge, self.clusters, self.df_resid)

    def _require_no_penalty(self) -> None:
        if self.ridge:
            raise InputError(
                "A penalty biases the coefficients, so no test or interval would hold. Fit without ridge, or "
                "use bayes_regress."
            )
        self._require_factor()

    def _require_factor(self) -> None:
        if not self.model.fit.is_factored:
            raise InputError('The iterative method gives no errors. Fit fewer columns with method="exact".')

    def _warning(self) -> str | None:
        return "\n".join(self.problems) or None

    def _find_quantile(self, alpha: float) -> float:
        return float(-special.stdtrit(self._test_df, check_alpha(alpha) / 2))

    def _description(self) -> object:
        return [self.names, self.coef, self.nobs]

    def _charts(self) -> list[Chart]:
        first = int(self.names[:1] == ["Intercept"] and len(self.names) > 1)
        names, coef = self.names[first:], self.coef[first:]
        if not self.model.fit.is_factored:
            charts = [draw_vector("Largest coefficients", coef, names)]
        elif self.ridge:
            charts = [Bars("Coefficients", "", "", names, coef)]
        else:
            charts = [Bars("Coefficients, with 95% intervals", "", "", names, coef, self.conf_int()[first:])]
        return [*charts, *draw_residuals(self), *draw_penalties(self)]

    def _labels(self) -> dict[str, Any]:
        return {"term": self.names}

    def _whole_tables(self) -> list[TextTable]:
        tables = super()._whole_tables()
        for effect in (each for each in self.model.effects if each.labels):
            values = effect.label_values()
            sets = repeat("") if effect.sets is None else effect.label_sets()
            rows = zip(map(str, values.index), values, sets, strict=False)
            header = [effect.name, "effect", "connected set"]
            tables.append(TextTable.of_many(header, rows, len(values)))
        return tables

    def _tables(self) -> list[TextTable]:
        scalars = [row for row in super()._tables()[0].rows if row[0] != "ridge" or self.ridge]
        scalars += [["clusters", " and ".join(f"{count:,}" for count in self.clusters)]] * bool(self.clusters)
        scalars += [["note", each] for each in self.notes]
        for name, value in (self._first_stages or {}).items():
            scalars.append([f"first stage F of {name}{', which is weak' * (value < _WEAK)}", value])
        if not self.model.fit.is_factored:
            known = [row for row in scalars if row[1] == row[1] and row[0] != "cov"]
            return [
                TextTable(None, known),
                TextTable(["term", "coef"], list(zip(self.names, self.coef, strict=True))),
            ]
        columns = self.coef, self.stderr, self.tvalues, self.pvalues, *self.conf_int().T
        rows = [
            [name, "aliased", *[""] * 5] if np.isnan(figures[0]) else [name, *figures]
            for name, *figures in zip(self.names, *columns, strict=True)
        ]
        return [
            TextTable(None, scalars),
            TextTable(["term", "coef", "stderr", "t", "p", "2.5%", "97.5%"], rows),
        ]


@result("stats.GeneralizedRegression")
class GeneralizedRegression(Regression):
    """A generalised linear model. Its tests are normal, except gamma's, and `iterations` are Newton's.

    `r2` is the share of the deviance about the mean that it explains, or with an offset NaN, and
    `residual_sd` that of Pearson's residuals. `fitted`, `residuals` and `predict` are on the scale of the
    response.
    """

    family: str = ""
    deviance: float = 0.0
    dispersion: float = 1.0


def draw_residuals(fit: Labelled) -> list[Chart]:
    """None, if the input is gone."""
    if (rows := some_rows(fit, "fitted", "residuals")) is None:
        return []
    return [
        Points("A sample of residuals", "fitted", "residual", rows),
        Histogram("Their distribution", "residual", "rows", rows[:, 1]),
    ]


def draw_penalties(fit: Any) -> list[Chart]:
    """One chart, if the penalty was chosen among several."""
    if fit.cv_errors is None:
        return []
    names = [f"{penalty:.3g}" for penalty in fit.penalties]
    return [Bars("Cross-validation", "mean squared error", "penalty", names, fit.cv_errors)]


def _plan_update(
    earlier: Regression, data: Data, y: Data, weights: Data, missing: Missing, **job: Unpack[JobOptions]
) -> Plan[Regression]:
    model = earlier.model
    if model.sums is None:
        raise InputError(
            "A fit with a bar, an offset, a family, several responses or the iterative method needs the old "
            "rows. Fit again on all the files together."
        )
    if earlier.cov != "classical":
        raise InputError(
            f'Errors of the kind "{earlier.cov}" need the old rows. Fit again on all the files together.'
        )
    table, roles, parts = open_more_rows(earlier, model, data, y, weights, missing)
    estimator = Estimator(roles, parts, model.absorb, model.weights, [earlier.ridge])

    def work(run: Run, table: Table) -> Regression:
        require_same_levels(model, table)
        whole, estimates = estimator.fit(run, table, model)
        fields = estimates.find_fields(whole, 0)
        fields["dropped"] += earlier.dropped
        recipe = earlier._recipe or Recipe()
        return Regression(**fields, _grid=earlier._grid, _recipe=recipe, filtered=earlier.filtered)

    return Plan(work, [table], arguments={"roles": roles, "absorb": model.absorb, "ridge": [earlier.ridge]})


_update = operation(_plan_update, name="regress")
