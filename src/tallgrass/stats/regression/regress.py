"""The operations `regress` and `glm`: their arguments, and the method that each call takes."""

from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any, Literal, TypeVar, Unpack

import numpy as np

from tallgrass.arguments import check_not_negative, whole_number
from tallgrass.data.read import Data, Missing
from tallgrass.data.table import Table
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Plan, TallOptionsBesideMissing
from tallgrass.errors import InputError
from tallgrass.linalg.core.summarize import summary_cost
from tallgrass.stats.formula.parts import RESPONSE, Parts
from tallgrass.stats.regression.estimating import Estimator
from tallgrass.stats.regression.fitting import Settings, fit_fields
from tallgrass.stats.regression.observations import check_columns
from tallgrass.stats.regression.result import GeneralizedRegression, Regression
from tallgrass.stats.regression.ridge import RidgeFits, ridge_fits
from tallgrass.stats.regression.roles import Roles, assign_parts

R = TypeVar("R", bound=Regression)


_TOL, _MAX_ITER = 1e-10, 10_000

Cov = Literal["classical", "hc0", "hc1", "hc2", "hc3", "cluster"]


@operation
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
    tol: float = _TOL,
    max_iter: int = _MAX_ITER,
    **job: Unpack[TallOptionsBesideMissing],
) -> Plan[Regression]:
    """Fit a linear regression, with standard errors.

    Args:
        data: The table, or the predictors alone.
        formula: A formula of the table's columns, such as "y ~ a + log(b) + C(c)", or the response as data.
            Effects and instruments follow bars, as in "y ~ a | firm + year | x ~ z".
        weights: Inverse variances: a column's name, or data.
        ridge: The penalty on the squared coefficients, or several to choose among by cross-validation.
            With it, there may be several responses.
        cov: The kind of standard errors.
        groups: For clustered errors, one or two columns of ids: their names, or data.
        missing: Whether a missing or infinite value in a column used is an error, or drops its row.
        refine: Spend more passes on the last digits. By default, where that is nearly free or few digits
            would be left.
        absorb: One effect, of which every level counts, as in Stata's areg: a column's name, or data.
        intercept: Whether to fit one. A formula can also leave it out with "- 1".
        folds: Into how many parts cross-validation deals the rows.
        tol: The residual to which several effects are solved, beside each column's norm.
        max_iter: The most iterations for that.
    """
    penalties, folds = _penalties(ridge), whole_number("folds", folds, 2)
    table, roles, parts = _assigned(data, formula, intercept, missing, absorb, weights, groups, cov)
    if refine and (any(penalties) or absorb is not None or not parts.is_plain):
        raise InputError(
            "refine is for plain and weighted least squares. Leave out refine, or ridge and absorb."
        )
    if (
        RESPONSE in parts.kinds
        and parts._replace(kinds=[each for each in parts.kinds if each != RESPONSE]).is_plain
    ):
        if not any(penalties) or cov != "classical" or absorb is not None:
            raise InputError(
                f"There are {parts.kinds.count(RESPONSE) + 1:,} responses, but a regression has one, as in "
                '"y ~ a + b", unless it has ridge and neither cov nor absorb. For several targets, use lstsq.'
            )
        work, chosen = (
            partial(ridge_fits, roles, parts, penalties, folds),
            {"roles": roles, "parts": parts, "ridge": penalties},
        )
        return Plan(work, [table], cost=summary_cost, arguments=chosen, kind=RidgeFits)
    if not parts.is_plain:
        return _plan(Regression, table, roles, parts, absorb, None, penalties, cov, tol, max_iter)
    named = absorb if isinstance(absorb, str) else None, weights if isinstance(weights, str) else None
    settings = Settings(roles, named, penalties, folds, cov, refine)
    return Plan(
        lambda run, table: Regression(**fit_fields(run, table, settings)),
        [table],
        cost=settings.cost,
        arguments=settings._asdict() | {"intercept": roles.intercept, "tol": None, "max_iter": None},
    )


@operation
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
    tol: float = _TOL,
    max_iter: int = _MAX_ITER,
    **job: Unpack[TallOptionsBesideMissing],
) -> Plan[GeneralizedRegression]:
    """Fit a generalised linear model by maximum likelihood, with standard errors.

    Args:
        data: The table, or the predictors alone.
        formula: As for regress, such as "y ~ a + offset(log(t)) | firm", or the response as data.
        family: The law of the response. Poisson and gamma have the log link.
        weights: What each row's log-likelihood is multiplied by: a column's name, or data.
        ridge: The penalty on the squared coefficients, which is added to the deviance.
        cov: The kind of standard errors.
        groups: For clustered errors, one or two columns of ids: their names, or data.
        missing: Whether a missing or infinite value in a column used is an error, or drops its row.
        absorb: One effect, of which every level counts: a column's name, or data.
        intercept: Whether to fit one. A formula can also leave it out with "- 1".
        tol: The residual to which several effects are solved, beside each column's norm.
        max_iter: The most iterations for that, in each round of Newton's method.
    """
    assigned = _assigned(data, formula, intercept, missing, absorb, weights, groups, cov)
    return _plan(GeneralizedRegression, *assigned, absorb, family, _penalties(ridge), cov, tol, max_iter)


def _penalties(ridge: Any) -> list[float]:
    penalties = np.ravel(ridge).tolist()
    for penalty in penalties or [None]:
        check_not_negative("ridge", penalty)
    return list(map(float, penalties))


def _assigned(
    data: Data,
    formula: Data,
    intercept: bool,
    missing: Missing,
    absorb: Any,
    weights: Any,
    groups: Any,
    cov: str,
) -> tuple[Table, Roles, Parts]:
    if (cov == "cluster") != (groups is not None):
        raise InputError('Clustered errors need both cov="cluster" and groups (--cov cluster --groups).')
    table, roles, parts = assign_parts(data, formula, intercept, missing, absorb, weights, groups)
    check_columns(table, roles)
    return table, roles, parts


def _plan(
    kind: type[R],
    table: Table,
    roles: Roles,
    parts: Parts,
    absorb: Any,
    family: str | None,
    penalties: list[float],
    cov: str,
    tol: float,
    max_iter: int,
) -> Plan[R]:
    if penalties[1:]:
        raise InputError("Cross-validation is for plain least squares. Give ridge one penalty.")
    if not (isinstance(tol, Real) and 1e-14 <= tol <= 1e-4):
        raise InputError(f"tol must lie between 1e-14 and 1e-4, not {tol!r}.")
    named = None if absorb is None else absorb if isinstance(absorb, str) else ""
    estimator = Estimator(
        roles, parts, named, family, penalties[0], cov, float(tol), whole_number("max_iter", max_iter)
    )
    estimator.check()
    return Plan(
        lambda run, table: kind(**estimator.fields(run, table)),
        [table],
        cost=estimator.cost,
        arguments=estimator._asdict() | {"intercept": roles.intercept},
    )
