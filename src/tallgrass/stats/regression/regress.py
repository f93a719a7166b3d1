"""The operations `regress` and `glm`, and the checks of their arguments."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np

from tallgrass.arguments import check_not_negative, whole_number
from tallgrass.data.read import Data, Missing
from tallgrass.data.table import Table
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Plan, TallOptionsBesideMissing
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.conjugate_gradients import MAX_ITER, TOL, Tolerance, check_tolerance
from tallgrass.linalg.core.summarize import is_too_wide, summary_fits
from tallgrass.stats.formula.parts import RESPONSE
from tallgrass.stats.regression.estimator import Estimator
from tallgrass.stats.regression.observations import check_columns
from tallgrass.stats.regression.responses import Regressions
from tallgrass.stats.regression.result import GeneralizedRegression, Regression
from tallgrass.stats.regression.roles import assign_parts

Cov = Literal["classical", "hc0", "hc1", "hc2", "hc3", "cluster"]
Method = Literal["auto", "exact", "iterative"]


@operation(grows=("max_iter",))
def regress(
    data: Data,
    formula: Data,
    weights: str | Data = None,
    ridge: float | Sequence[float] = 0.0,
    cov: Cov = "classical",
    groups: Sequence[str] | Data = None,
    missing: Missing = "error",
    refine: bool | None = None,
    absorb: str | Data = None,
    *,
    intercept: bool = True,
    folds: int = 10,
    tol: float = TOL,
    max_iter: int = MAX_ITER,
    method: Method = "auto",
    **job: Unpack[TallOptionsBesideMissing],
) -> Plan[Regression]:
    """Fit a linear regression, with standard errors.

    Args:
        data: The table, or the predictors alone.
        formula: A formula of the table's columns, such as "y ~ a + log(b) + C(c)", or the response as data.
            Effects and instruments follow bars, as in "y ~ a | firm + year | x ~ z". Several
            responses, as in "y1 + y2 ~ a", share the passes.
        weights: Inverse variances: a column's name, or data.
        ridge: The penalty on the squared coefficients, or several to choose among by cross-validation.
        cov: The kind of standard errors.
        groups: For clustered errors, one or two columns of ids: their names, or data.
        missing: Whether a missing or infinite value in a column used is an error, or drops its row.
        refine: Spend more passes on the last digits. By default, where that is nearly free or few digits
            would be left.
        absorb: One effect, of which every level counts, as in Stata's areg: a column's name, or data.
        intercept: Whether to fit one. A formula can also leave it out with "- 1".
        folds: Into how many parts cross-validation deals the rows.
        tol: The residual to which several effects, or the iterative method's equations, are solved.
        max_iter: The most iterations for that.
        method: "exact" makes a factor, whose cost grows with the square of the columns. "iterative" takes any
            width, and gives no errors. "auto" iterates where a factor would be too large.
    """
    table, estimator = _prepare(data, formula, intercept, missing, absorb, weights, groups, cov, ridge)
    estimator = estimator._replace(folds=whole_number("folds", folds, 2), refine=refine)
    return _plan(table, estimator, check_tolerance(tol, max_iter), method)


@operation(grows=("max_iter",))
def glm(
    data: Data,
    formula: Data,
    family: Literal["logistic", "probit", "poisson", "gamma"] = "logistic",
    *,
    weights: str | Data = None,
    ridge: float = 0.0,
    cov: Cov = "classical",
    groups: Sequence[str] | Data = None,
    missing: Missing = "error",
    absorb: str | Data = None,
    intercept: bool = True,
    tol: float = TOL,
    max_iter: int = MAX_ITER,
    method: Method = "auto",
    **job: Unpack[TallOptionsBesideMissing],
) -> Plan[GeneralizedRegression]:
    """Fit a generalised linear model by maximum likelihood, with standard errors.

    Args:
        data: The table, or the predictors alone.
        formula: As for regress, such as "y ~ a + offset(log(t)) | firm", or the response as data.
        family: The distribution of the response. Poisson and gamma have the log link.
        weights: What each row's log-likelihood is multiplied by: a column's name, or data.
        ridge: The penalty on the squared coefficients, which is added to the deviance.
        cov: The kind of standard errors.
        groups: For clustered errors, one or two columns of ids: their names, or data.
        missing: Whether a missing or infinite value in a column used is an error, or drops its row.
        absorb: One effect, of which every level counts: a column's name, or data.
        intercept: Whether to fit one. A formula can also leave it out with "- 1".
        tol: The residual to which several effects, or the iterative method's equations, are solved.
        max_iter: The most iterations for that: with effects, in each step of Newton's method.
        method: "exact" makes a factor, whose cost grows with the square of the columns. "iterative" takes any
            width, and gives no errors. "auto" iterates where a factor would be too large.
    """
    table, estimator = _prepare(data, formula, intercept, missing, absorb, weights, groups, cov, ridge)
    return _plan(table, estimator._replace(family=family), check_tolerance(tol, max_iter), method)


def _prepare(
    data: Data,
    formula: Data,
    intercept: bool,
    missing: Missing,
    absorb: Any,
    weights: Any,
    groups: Any,
    cov: str,
    ridge: Any,
) -> tuple[Table, Estimator]:
    penalties = np.ravel(ridge).tolist()
    for penalty in penalties or [None]:
        check_not_negative("ridge", penalty)
    if (cov == "cluster") != (groups is not None):
        raise InputError('Clustered errors need both cov="cluster" and groups (--cov cluster --groups).')
    table, roles, parts = assign_parts(data, formula, intercept, missing, absorb, weights, groups)
    check_columns(table, roles)
    absorb, weights = (each if each is None or isinstance(each, str) else "" for each in (absorb, weights))
    return table, Estimator(roles, parts, absorb, weights, list(map(float, penalties)), cov=cov)


def _plan(table: Table, estimator: Estimator, tolerance: Tolerance, method: Method) -> Plan[Any]:
    is_wide = is_too_wide(table.width) and (any(estimator.ridge) or not summary_fits(table.outline()))
    iterates = method == "iterative" or (method == "auto" and is_wide)
    estimator = estimator._replace(tolerance=tolerance, iterates=iterates)
    estimator.check()
    roles, parts, absorb, _, ridge = estimator[:5]
    arguments = {
        "roles": roles,
        "parts": None if parts.is_plain else parts,
        "absorb": absorb,
        "ridge": ridge,
        "intercept": roles.intercept,
    }
    kind = (
        GeneralizedRegression if estimator.family else Regressions if RESPONSE in parts.kinds else Regression
    )
    return Plan(
        partial(_fit, estimator), [table], cost=estimator.estimate_cost, arguments=arguments, kind=kind
    )


def _fit(estimator: Estimator, run: Run, table: Table) -> Regression | Regressions:
    model, estimates = estimator.fit(run, table)
    if estimator.family:
        return GeneralizedRegression(**estimates.find_fields(model, 0), family=estimator.family)
    if (count := model.fit.responses) == 1:
        return Regression(**estimates.find_fields(model, 0))
    roles, design = model.observations
    names = (
        [*design.names(), roles.formula.response] if roles.formula else table.columns[: design.table_width]
    )
    return Regressions._of_fit(names[-count:], model, estimates)
