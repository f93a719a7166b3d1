"""Ridge regression of several responses, which share one pass and one penalty."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from tallgrass.data.block import RowMap
from tallgrass.data.dask_array import da
from tallgrass.data.read import Data, Missing
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.display.charts import Bars, Chart
from tallgrass.engine.results import Application, Labelled, array, hidden, per_row, result
from tallgrass.engine.run import Run
from tallgrass.linalg.core.small import Floats, dense, norm, upper_factor
from tallgrass.linalg.core.summary import Summary
from tallgrass.stats.formula.design import INTERCEPT, Design
from tallgrass.stats.formula.parts import RESPONSE, Parts
from tallgrass.stats.regression.inference import coefficients, spans_constant
from tallgrass.stats.regression.linear_fit import cross_validate, factor_of, solve
from tallgrass.stats.regression.observations import Observations, design_of, merge_totals, total_up
from tallgrass.stats.regression.roles import Roles

if TYPE_CHECKING:
    import pandas as pd


@result("stats.RidgeFits")
class RidgeFits(Labelled):
    """`coef` has a column for each response. `cv_errors` has each of the `penalties`' error, averaged over
    them."""

    names: list[str]
    responses: list[str]
    coef: Floats = array("term", "response")
    r2: Floats = array("response")
    nobs: int
    dropped: int
    ridge: float
    penalties: Floats | None = array("penalty")
    cv_errors: Floats | None = array("penalty")
    _observations: Observations = hidden()
    _is_predictor: list[bool] = hidden()

    def summary(self) -> pd.DataFrame:
        """The coefficients, with a row for each term."""
        import pandas as pd

        return pd.DataFrame(self.coef, pd.Index(self.names, name="term"), self.responses)

    def predict(self, data: Data, missing: Missing = "error") -> da.Array:
        """A row of the responses' fitted means for each row of other data, lazily."""
        return self._applied(data).lazily(missing)

    @per_row("response")
    def fitted(self) -> RowMap:
        """The fitted means of each row."""
        return self._means(self._observations.design, self._is_predictor)

    def _applied(self, data: Data) -> Application:
        design = self._observations.design.only(self._is_predictor)
        return self._observations._replace(design=design).application(
            self, data, self._means(design, slice(None))
        )

    def _means(self, design: Design, columns: Any) -> RowMap:
        return RowMap(partial(_predicted, design, columns, self.coef), (len(self.responses),))

    def _charts(self) -> list[Chart]:
        return [Bars("Explained", "R²", "response", self.responses, self.r2), *penalty_charts(self)]

    def _labels(self) -> Mapping[str, Any]:
        return {"term": self.names, "response": self.responses}


def penalty_charts(fit: Any) -> list[Chart]:
    """One, if the penalty was chosen among several."""
    if fit.cv_errors is None:
        return []
    names = [f"{penalty:.3g}" for penalty in fit.penalties]
    return [Bars("Cross-validation", "mean squared error", "penalty", names, fit.cv_errors)]


def ridge_fits(
    roles: Roles, parts: Parts, penalties: Sequence[float], folds: int, run: Run, table: Table
) -> RidgeFits:
    design, kinds = parts.coded(design_of(run, table, roles))
    totals = total_up(
        run, table, observations := Observations(roles, design, None), folds if penalties[1:] else 1
    )
    whole, is_predictor = reduce(merge_totals, totals), [kind != RESPONSE for kind in kinds]
    predictors, responses = (
        np.flatnonzero(is_predictor).tolist(),
        np.flatnonzero(~np.append(is_predictor, False)),
    )
    errors = None
    if penalties[1:]:
        each_fold = ([_of(fold.summary, [*predictors, at]) for fold in totals] for at in responses)
        errors = np.mean(
            [cross_validate(each, roles.intercept, np.array(penalties)) for each in each_fold], axis=0
        )
    penalty, coef, r2 = float(penalties[0 if errors is None else int(np.argmin(errors))]), [], []
    norms = whole.summary.norms() * observations.find_cutoff_factors(table)
    is_centred = design.spans_constant or spans_constant(whole.summary, norms, predictors)
    for at in responses.tolist():
        summary = _of(whole.summary, [*predictors, at])
        fit, unexplained = solve(summary, roles.intercept, penalty, norms[[*predictors, at]])
        coef.append(coefficients(fit))
        r2.append(1 - (unexplained / (norm(factor_of(summary, is_centred)[:, -1]) or np.nan)) ** 2)
    names = (
        [*design.names(), parts.formula.response]
        if roles.formula
        else [*design.names()[: len(predictors)], *table.columns[len(predictors) :]]
    )
    return RidgeFits(
        [INTERCEPT] * roles.intercept + [names[at] for at in predictors],
        [names[at] for at in responses],
        np.column_stack(coef),
        np.array(r2),
        whole.nobs,
        table.rows - whole.nobs,
        penalty,
        None if errors is None else np.array(penalties),
        errors,
        observations,
        is_predictor,
    )


def _of(summary: Summary, columns: list[Any]) -> Summary:
    return Summary(
        summary.rows, summary.origin[columns], summary.offset[columns], upper_factor(summary.r[:, columns])
    )


def _predicted(design: Design, columns: Any, coef: Floats, batch: Batch) -> Floats:
    x, first = (
        design.matrix(np.asarray(dense(batch), np.float64), response=False)[:, columns],
        int(design.intercept),
    )
    return np.asarray(x @ coef[first:] + coef[:first].sum(axis=0))
