"""Linear regression."""

from collections.abc import Sequence
from typing import Literal, Unpack

import numpy as np

from tallgrass.arguments import check_not_negative, whole_number
from tallgrass.data.read import Data, Missing
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Plan, TallOptionsBesideMissing
from tallgrass.errors import InputError
from tallgrass.stats.regression.fitting import Settings, fit_fields
from tallgrass.stats.regression.observations import check_columns
from tallgrass.stats.regression.result import Regression
from tallgrass.stats.regression.roles import assign_roles


@operation
def regress(
    data: Data,
    formula: Data,
    weights: str | Data = None,
    ridge: float | Sequence[float] = 0.0,
    cov: Literal["classical", "hc0", "hc1", "hc2", "hc3", "cluster"] = "classical",
    groups: Sequence[str] | Data = None,
    missing: Missing = "error",
    refine: bool | None = None,
    absorb: str | Data = None,
    *,
    intercept: bool = True,
    folds: int = 10,
    **job: Unpack[TallOptionsBesideMissing],
) -> Plan[Regression]:
    """Fit a linear regression, with standard errors.

    Args:
        data: The table, or the predictors alone.
        formula: A formula of the table's columns, such as "y ~ a + log(b) + C(c)", or the response as data.
        weights: Inverse variances: a column's name, or data.
        ridge: The penalty on the squared coefficients, or several to choose among by cross-validation.
        cov: The kind of standard errors.
        groups: For clustered errors, one or two columns of ids: their names, or data.
        missing: Whether a missing or infinite value in a column used is an error, or drops its row.
        refine: Spend more passes on the last digits. By default, where that is nearly free or few digits
            would be left.
        absorb: A category to take out by its levels' means: a column's name, or data.
        intercept: Whether to fit one. A formula can also leave it out with "- 1".
        folds: The runs of consecutive rows that cross-validation holds out in turn.
    """
    penalties = np.ravel(ridge).tolist()
    for penalty in penalties or [None]:
        check_not_negative("ridge", penalty)
    if (cov == "cluster") != (groups is not None):
        raise InputError('Clustered errors need both cov="cluster" and groups (--cov cluster --groups).')
    if refine and (any(penalties) or absorb is not None):
        raise InputError(
            "refine is for plain and weighted least squares. Leave out refine, or ridge and absorb."
        )
    table, roles = assign_roles(data, formula, intercept, missing, absorb, weights, groups)
    check_columns(table, roles)
    named = absorb if isinstance(absorb, str) else None, weights if isinstance(weights, str) else None
    settings = Settings(
        roles, named, list(map(float, penalties)), whole_number("folds", folds, 2), cov, refine
    )
    return Plan(
        lambda run, table: Regression(**fit_fields(run, table, settings)),
        [table],
        cost=settings.cost,
        arguments=settings._asdict() | {"intercept": roles.intercept},
    )
