"""Linear regression with classical standard errors, from the summary of [X | y]."""

from typing import NamedTuple

import dask.array as da
import numpy as np
from scipy import special
from scipy.linalg import solve_triangular

from tallgrass.data.read import Data, Missing, read
from tallgrass.data.source import Panel
from tallgrass.data.table import RowMap, Table
from tallgrass.engine.rows import per_row
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.arguments import matching
from tallgrass.linalg.rank import independent_columns
from tallgrass.linalg.small import Floats, column_norms, dense, norm, pad_rows, upper_factor
from tallgrass.linalg.summarize import summarize
from tallgrass.linalg.summary import Summary
from tallgrass.store.records import record
from tallgrass.store.results import Result, array, hidden, result
from tallgrass.store.tables import TextTable

INTERCEPT = "Intercept"


@record
class LinearFit(NamedTuple):
    """A fit about the means, so that large predictors cost its per-row values no digits.

    `origin` and `offset` sum to the means of [X | y], or are zero without an intercept. `whitening` is
    R⁻¹. It and `slopes` have zero rows for aliased columns.
    """

    origin: Floats
    offset: Floats
    slopes: Floats
    whitening: Floats
    least_leverage: float

    def predicted(self, panel: Panel) -> Floats:
        """Of rows that begin with the predictors."""
        return np.asarray(self._centred(panel) @ self.slopes + self.offset[-1] + self.origin[-1])

    def residuals(self, panel: Panel) -> Floats:
        response = dense(panel[:, -1:])[:, 0] - self.origin[-1] - self.offset[-1]
        return np.asarray(response - self._centred(panel) @ self.slopes)

    def leverage(self, panel: Panel) -> Floats:
        return np.asarray(self.least_leverage + ((self._centred(panel) @ self.whitening) ** 2).sum(axis=1))

    def _centred(self, panel: Panel) -> Floats:
        return np.asarray(dense(panel[:, : len(self.slopes)]) - self.origin[:-1] - self.offset[:-1])


@result
class Regression(Result):
    """Ordinary least squares, with errors that assume independent noise of one variance.

    A column that depends on earlier ones is named in `aliased`, and has NaN for its coefficient and
    tests. Without an intercept, `r2` is uncentred. `dropped` counts rows left out for missing values.
    """

    names: list[str]
    coef: Floats = array("term")
    stderr: Floats = array("term")
    tvalues: Floats = array("term")
    pvalues: Floats = array("term")
    nobs: int
    dropped: int
    rank: int
    r2: float
    residual_sd: float
    aliased: list[str]
    predictors: list[str] | None = hidden()
    fit: LinearFit = hidden()

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Each term's lower and upper bound, at confidence 1 - alpha, from Student's t."""
        if not 0 < alpha < 1:
            raise InputError(f"alpha must lie strictly between 0 and 1, not {alpha!r}.")
        reach = -special.stdtrit(self.nobs - self.rank, alpha / 2) * self.stderr
        return np.column_stack([self.coef - reach, self.coef + reach])

    def predict(self, data: Data, missing: Missing = "error") -> da.Array:
        """The fitted mean of each row of other data, lazily. Aliased columns have no part in it."""
        width = len(self.fit.slopes)
        table = matching(data, self.predictors, width, missing) if width else _any_column(data, missing)
        return table.map_rows(self.fit.predicted, (), np.float64)

    @per_row()
    def fitted(self) -> RowMap:
        """The fitted mean of each row."""
        return RowMap(self.fit.predicted)

    @per_row()
    def residuals(self) -> RowMap:
        """The response minus the fitted mean."""
        return RowMap(self.fit.residuals)

    @per_row()
    def leverage(self) -> RowMap:
        """The diagonal of the hat matrix X(XᵀX)⁻¹Xᵀ."""
        return RowMap(self.fit.leverage)

    def _tables(self) -> list[TextTable]:
        scalars = super()._tables()[0]
        columns = self.coef, self.stderr, self.tvalues, self.pvalues, *self.conf_int().T
        rows = [
            [name, "aliased", *[""] * 5] if np.isnan(figures[0]) else [name, *figures]
            for name, *figures in zip(self.names, *columns, strict=True)
        ]
        return [scalars, TextTable(["term", "coef", "stderr", "t", "p", "2.5%", "97.5%"], rows)]


def regress(run: Run, table: Table, *, predictors: list[str] | None, intercept: bool) -> Regression:
    """The table is [X | y]. `predictors` are X's names, or None where it is known only by position."""
    if table.width == 1 and not intercept:
        raise InputError("The model has neither predictors nor an intercept, so there is nothing to fit.")
    summary = summarize(run, table)
    fit, kept, unexplained, total = _solve(summary, intercept)
    coef, unit_errors = np.full((2, table.width - 1), np.nan)
    coef[kept], unit_errors[kept] = fit.slopes[kept], column_norms(fit.whitening.T)[kept]
    names = list(predictors or (f"x{position}" for position in range(table.width - 1)))
    if intercept:
        # The intercept is the prediction at zero, and its variance the leverage there.
        zero = np.zeros((1, table.width))
        names, coef = [INTERCEPT, *names], np.append(fit.predicted(zero), coef)
        unit_errors = np.append(np.sqrt(fit.leverage(zero)), unit_errors)

    rank = len(kept) + intercept
    freedom = summary.rows - rank
    residual_sd = unexplained / np.sqrt(freedom) if freedom else np.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        tvalues = coef / (residual_sd * unit_errors)
    return Regression(
        names=names,
        coef=coef,
        stderr=residual_sd * unit_errors,
        tvalues=tvalues,
        pvalues=2 * special.stdtr(freedom, -np.abs(tvalues)),
        nobs=summary.rows,
        dropped=table.rows - summary.rows,
        rank=rank,
        r2=1 - (unexplained / total) ** 2 if total else np.nan,
        residual_sd=float(residual_sd),
        aliased=[name for name, value in zip(names, coef, strict=True) if np.isnan(value)],
        predictors=predictors,
        fit=fit,
    )


def _solve(summary: Summary, intercept: bool) -> tuple[LinearFit, list[int], float, float]:
    """The fit, the columns that it uses, and the norms of its residuals and of the response."""
    r = summary.r if intercept else summary.uncentred()
    width = r.shape[1] - 1
    kept = independent_columns(r[:, :width], summary.norms()[:width])
    rank = len(kept)
    # Where every column is kept, R is already triangular and passes through QR unchanged.
    factor = upper_factor(pad_rows(r[:, [*kept, width]], rank + 1))
    slopes, whitening = np.zeros(width), np.zeros((width, rank))
    slopes[kept] = solve_triangular(factor[:rank, :rank], factor[:rank, rank])
    whitening[kept] = solve_triangular(factor[:rank, :rank], np.eye(rank))
    origin, offset = (summary.origin, summary.offset) if intercept else np.zeros((2, width + 1))
    fit = LinearFit(origin, offset, slopes, whitening, 1 / summary.rows if intercept else 0.0)
    return fit, kept, abs(float(factor[rank, rank])), norm(r[:, width])


def _any_column(data: Data, missing: Missing) -> Table:
    """A model without predictors needs only the rows."""
    table = read(data)
    return read(table, table.columns[:1], missing)
