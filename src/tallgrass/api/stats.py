"""The public functions of statistics."""

import os
from typing import Unpack

from tallgrass.api.operation import operation
from tallgrass.data.read import Data, Missing, read
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.errors import InputError
from tallgrass.linalg.arguments import given_names
from tallgrass.stats import regress as regression


@operation
def regress(
    data: Data,
    formula: Data,
    *,
    intercept: bool = True,
    missing: Missing = "error",
    **job: Unpack[JobOptions],
) -> Plan[regression.Regression]:
    """Fit a linear regression with standard errors, in one pass.

    Args:
        data: The table, or the predictors alone.
        formula: A formula of the table's columns, such as "y ~ a + b", or the response as data.
        intercept: Whether to fit one. A formula can also leave it out with "- 1".
        missing: Whether a missing or infinite value in a column used is an error, or drops its row.
    """
    if _is_formula(formula):
        # Loading the parser takes longer than a small fit, and arrays don't need it.
        from tallgrass.stats.formula import parse_formula

        model = parse_formula(formula)
        table = read(data, [*model.predictors, model.response], missing)
        arguments = {"predictors": model.predictors, "intercept": bool(intercept) and model.intercept}
    else:
        predictors, response = read(data, missing=missing), read(formula, missing=missing)
        if response.width != 1:
            raise InputError(
                f"The response, {response.label}, has {response.width:,} columns, but regress fits one. "
                "For several targets, use lstsq."
            )
        table = predictors.beside(response)
        arguments = {"predictors": given_names(predictors), "intercept": bool(intercept)}
    return Plan(regression.regress, regression.Regression, table, arguments, job)


def _is_formula(given: Data) -> bool:
    """Text is a formula, unless it looks like a path and either has no ~ or starts at the home folder."""
    if not isinstance(given, str):
        return False
    if "~" in given:
        return not (given.startswith("~/") or os.path.lexists(given))
    return not (os.path.lexists(given) or set(given) & set("/\\.*"))
