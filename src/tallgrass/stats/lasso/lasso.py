"""The operation `lasso`, and its result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np
from scipy import sparse

from tallgrass.arguments import whole_number
from tallgrass.data.block import RowMap
from tallgrass.data.dask_array import da
from tallgrass.data.read import Data, Missing
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Paths
from tallgrass.display.tables import TextTable
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, Plan, TallOptionsBesideMissing
from tallgrass.engine.results import Application, Labelled, array, hidden, if_any, per_row, result
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.charts import draw_vector
from tallgrass.linalg.core.small import Floats
from tallgrass.linalg.core.summarize import estimate_summary_cost
from tallgrass.stats.formula.parts import CONTROL, Parts
from tallgrass.stats.formula.terms import OFFSET
from tallgrass.stats.lasso.losses import MOST_GRADIENT_ENTRIES, Loss, StreamedLoss, SummarizedLoss
from tallgrass.stats.lasso.path import Path, PathSolver
from tallgrass.stats.regression.iterative import RowReader
from tallgrass.stats.regression.linear_fit import LinearFit
from tallgrass.stats.regression.model import FittedModel
from tallgrass.stats.regression.observations import Observations, check_columns, find_design
from tallgrass.stats.regression.roles import Roles, assign_parts

if TYPE_CHECKING:
    import pandas as pd

_MOST_SUMMARIZED_COLUMNS = 1000
_MOST_PENALTIES, _MOST_FOLDS = 1000, 100
_MOST_DRAWN = 50


@result("stats.Lasso")
class Lasso(Labelled):
    """The fit at the `penalty` with the least cross-validated error, or without folds at the last one.

    Along the path, `cv_errors` are mean squared errors or deviances, `explained` is the share of the
    deviance, and `nonzero` counts the slopes. Each of the `gaps` bounds how far the objective is above its
    minimum, for all the rows and for every fold, as a share of its value without slopes.
    """

    names: list[str]
    coef: Floats = array("term", shown=False)
    penalty: float
    penalties: Floats = array("penalty", shown=False)
    cv_errors: Floats | None = array("penalty", shown=False)
    cv_stderrs: Floats | None = array("penalty", shown=False)
    explained: Floats = array("penalty", shown=False)
    nonzero: Any = array("penalty", shown=False)
    gaps: Floats = array("penalty", shown=False)
    family: str
    l1_ratio: float
    nobs: int
    dropped: int
    converged: bool
    model: FittedModel = hidden()
    _path: tuple[Any, Any, Any] = hidden()
    problems: Sequence[str] = if_any(default=())

    @cached_property
    def path(self) -> sparse.csr_array:
        """The coefficients, with a row for each of the `penalties` and a column for each of the `names`."""
        return sparse.csr_array(self._path, (len(self.penalties), len(self.names)))

    def summary(self) -> pd.DataFrame:
        """A row for each term whose coefficient is not 0."""
        import pandas as pd

        return pd.DataFrame({"coef": self.coef}, pd.Index(self.names, name="term"))[self.coef != 0]

    def predict(self, data: Data, missing: Missing = "error") -> da.Array:
        """The fitted mean of each row of other data, lazily."""
        return self._applied(data).lazily(missing)

    @per_row()
    def fitted(self) -> RowMap:
        """The fitted mean of each row."""
        return RowMap(self.model.find_fitted)

    @per_row()
    def residuals(self) -> RowMap:
        """The response minus the fitted mean."""
        return RowMap(self.model.find_residuals)

    def _applied(self, data: Data) -> Application:
        return self.model.apply(self, data)

    def _warning(self) -> str | None:
        return "\n".join(self.problems) or None

    def _labels(self) -> Mapping[str, Any]:
        return {"term": self.names}

    def _tables(self) -> list[TextTable]:
        at = int(np.argmin(np.abs(self.penalties - self.penalty)))
        figures = {"nonzero": self.nonzero, "explained": self.explained, "cv_error": self.cv_errors}
        scalars: list[Any] = [[name, each[at]] for name, each in figures.items() if each is not None]
        scalars += [["largest gap", self.gaps.max()], *super()._tables()[0].rows]
        terms = [[self.names[term], self.coef[term]] for term in np.flatnonzero(self.coef)]
        return [TextTable(None, scalars), TextTable(["term", "coef"], terms)]

    def _charts(self) -> list[Chart]:
        first = len(self.model.fit.level)
        slopes = self.path[:, first:]
        drawn = np.argsort(-abs(slopes).max(axis=0).toarray().ravel(), kind="stable")[:_MOST_DRAWN]
        lines = slopes[:, drawn].toarray().T
        charts: list[Chart] = [
            Paths("The path", "penalty", "coefficient", self.penalties, lines, self.penalty)
        ]
        if self.cv_errors is not None:
            errors = self.penalties, self.cv_errors[None], self.penalty, self.cv_stderrs
            charts.append(Paths("Cross-validation", "penalty", "error", *errors))
        return [*charts, draw_vector("Largest coefficients", self.coef[first:], self.names[first:])]


@operation
def lasso(
    data: Data,
    formula: Data,
    l1_ratio: float = 1.0,
    penalties: int | Sequence[float] = 100,
    folds: int | None = 10,
    family: Literal["gaussian", "logistic", "poisson"] = "gaussian",
    *,
    weights: str | Data = None,
    missing: Missing = "error",
    intercept: bool = True,
    standardize: bool = True,
    tol: float = 1e-7,
    **job: Unpack[TallOptionsBesideMissing],
) -> Plan[Lasso]:
    """Fit the path of the lasso or the elastic net, and choose a penalty by cross-validation.

    It minimises the mean deviance / 2 + penalty (l1_ratio Σ|b| + (1 - l1_ratio) Σb² / 2), where b are the
    slopes of the standardised columns.

    Args:
        data: The table, or the predictors alone.
        formula: As for regress, without bars, or the response as data.
        l1_ratio: From 1 for the lasso down to 0 for ridge regression.
        penalties: How many to fit, from the least that leaves no slope down; or a list of them.
        folds: Into how many parts cross-validation deals the rows, or 0 for none.
        family: The distribution of the response.
        weights: What each row's deviance is multiplied by: a column's name, or data.
        missing: Whether a missing or infinite value in a column used is an error, or drops its row.
        intercept: Whether to fit one. It has no penalty.
        standardize: Whether the penalty is on columns of variance 1. Coefficients are in the data's units.
        tol: The most that a duality gap may be, as a share of the objective without slopes.
    """
    if not (isinstance(l1_ratio, Real) and 0 <= l1_ratio <= 1):
        raise InputError(f"l1_ratio must lie between 0 and 1, not {l1_ratio!r}.")
    if not (isinstance(tol, Real) and 1e-12 <= tol <= 1e-2):
        raise InputError(f"tol must lie between 1e-12 and 1e-2, not {tol!r}.")
    if folds and whole_number("folds", folds, 2) > _MOST_FOLDS:
        raise InputError(f"folds is {folds:,}; the limit is {_MOST_FOLDS}.")
    wanted, link = _check_penalties(penalties), None if family == "gaussian" else family
    table, roles, parts = assign_parts(data, formula, intercept, missing, None, weights)
    if parts.has_bar or not set(parts.kinds) <= {CONTROL, OFFSET}:
        raise InputError("lasso takes one response, and no bar. Write a category as C(name).")
    check_columns(table, roles)

    def work(run: Run, table: Table) -> Lasso:
        read, kinds = _open_rows(run, table, roles, parts, link)
        is_narrow = read.predictors <= _MOST_SUMMARIZED_COLUMNS
        kind = SummarizedLoss if is_narrow and link is None else StreamedLoss
        loss = kind(run, table, read, folds, standardize)
        ratio = 1e-4 if is_narrow and loss.rows > read.predictors else 1e-2
        path = PathSolver(run, loss, wanted, ratio, float(l1_ratio), tol).solve()
        fields = _describe_path(path, loss, read, kinds) | _judge_path(path, wanted, tol)
        return Lasso(**fields, family=family, l1_ratio=float(l1_ratio), dropped=table.rows - loss.rows)

    def estimate_cost(table: Table) -> Cost:
        if table.width <= _MOST_SUMMARIZED_COLUMNS and link is None:
            cost = estimate_summary_cost(table).more(0, bool(roles.formula))
            return cost._replace(memory=cost.memory + 2 * (folds or 0) * cost.stored, libraries=130_000_000)
        gradients = 8 * min(MOST_GRADIENT_ENTRIES, 100 * (1 + (folds or 0)) * table.width)
        memory = 3 * gradients + 100_000_000
        return Cost((4, 400 if link else 40), memory, 64 * table.width, held=memory, libraries=130_000_000)

    arguments = {"roles": roles, "parts": None if parts.is_plain else parts, "intercept": roles.intercept}
    arguments["penalties"] = wanted if isinstance(wanted, int) else wanted.tolist()
    return Plan(work, [table], cost=estimate_cost, arguments=arguments)


def _check_penalties(given: Any) -> Any:
    penalties: Any
    if isinstance(given, Integral):
        count, penalties = whole_number("penalties", given), int(given)
    else:
        values = np.ravel(given)
        if not (
            values.size and values.dtype.kind in "iuf" and np.isfinite(values).all() and values.min() > 0
        ):
            raise InputError(f"penalties must be a count, or numbers above 0, not {given!r:.80}.")
        count, penalties = values.size, np.unique(values.astype(float))[::-1].copy()
    if count > _MOST_PENALTIES:
        raise InputError(f"There are {count:,} penalties; the limit is {_MOST_PENALTIES:,}.")
    return penalties


def _open_rows(
    run: Run, table: Table, roles: Roles, parts: Parts, family: str | None
) -> tuple[RowReader, list[str]]:
    design, kinds = parts.order_columns(find_design(run, table, roles))
    read = RowReader.of(Observations(roles, design), kinds, family)
    if not read.predictors:
        raise InputError("The model has no predictors, so there is nothing to choose among.")
    return read, kinds


def _describe_path(path: Path, loss: Loss, read: RowReader, kinds: list[str]) -> dict[str, Any]:
    """The fields of the result, in the units of the data."""
    if not path.points:
        raise InputError(
            "Even the first penalty keeps too many columns. Pass a larger one, a larger l1_ratio or fewer "
            "folds. For ridge regression on wide data, use regress with ridge."
        )
    (origin, offset, scale), first = loss.columns, int(read.observations.roles.intercept)
    places, values = [], []
    for point in path.points:
        slopes = point.slopes / scale[point.columns]
        intercept = loss.base + point.level - (origin + offset)[point.columns] @ slopes
        places.append(np.append(np.zeros(first, int), first + point.columns))
        values.append(np.append([intercept] * first, slopes))
    errors = stderrs = None
    if len(weights := path.fold_weights):
        held_out = 2 * np.array([each.held_out for each in path.points])
        errors = held_out.sum(axis=1) / weights.sum()
        deviations = (held_out - np.outer(errors, weights)) / np.sqrt(np.maximum(weights, 1e-300))
        stderrs = np.sqrt((deviations**2).sum(axis=1) / weights.sum() / (len(weights) - 1))
    at = len(values) - 1 if errors is None else int(np.argmin(errors))
    coef = np.zeros(first + read.predictors)
    coef[places[at]] = values[at]
    origin, offset = np.append(origin, loss.base), np.append(offset, path.points[at].level)
    fit = LinearFit.of_slopes(origin, offset, coef[first:].copy(), bool(first))
    return {
        "names": read.name_terms(),
        "coef": coef,
        "penalty": float(path.penalties[at]),
        "penalties": path.penalties,
        "cv_errors": errors,
        "cv_stderrs": stderrs,
        "explained": 1 - np.array([each.loss for each in path.points]) / path.null,
        "nonzero": np.array([len(each.columns) for each in path.points]),
        "nobs": loss.rows,
        "model": FittedModel.of_fit(read.observations, kinds, fit, read.family),
        "_path": (np.concatenate(values), np.concatenate(places), np.cumsum([0, *map(len, places)])),
    }


def _judge_path(path: Path, wanted: Any, tol: float) -> dict[str, Any]:
    gaps, problems = np.array([each.gap for each in path.points]), []
    if missed := np.count_nonzero(gaps > tol):
        problems.append(
            f"At {missed} of the penalties the duality gap is up to {gaps.max():.1e}, and not {tol:g}. Pass "
            "larger penalties, a larger tol or a smaller l1_ratio."
        )
    errors = [each.held_out.sum() for each in path.points]
    has_passed_least = isinstance(wanted, int) and 0 < np.argmin(errors) < len(errors) - 1
    if path.is_cut and not has_passed_least:
        problems.append(
            f"The path ends at the penalty {path.penalties[-1]:.3g}, since the next needs more columns than "
            "can be solved together. Pass fewer folds or a larger l1_ratio, or use ridge."
        )
    return {"gaps": gaps, "converged": not problems, "problems": problems}
