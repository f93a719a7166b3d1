"""The public functions of statistics."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

import numpy as np

from tallgrass.api.operation import operation
from tallgrass.data.read import Data, Missing, read
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.errors import InputError
from tallgrass.linalg.core.arguments import check_not_negative, whole_number
from tallgrass.stats.gaussian import fit_gaussian as fitting
from tallgrass.stats.gaussian import latent
from tallgrass.stats.gaussian import mixture as mixing
from tallgrass.stats.gaussian.distribution import Gaussian
from tallgrass.stats.regression import bayes
from tallgrass.stats.regression import regress as regression
from tallgrass.stats.regression.result import Regression
from tallgrass.stats.regression.roles import assign_roles

Covariance = Literal["full", "diagonal", "isotropic"]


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
    **job: Unpack[JobOptions],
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
    arguments = {
        "roles": roles,
        "named": tuple(each if isinstance(each, str) else None for each in (absorb, weights)),
        "ridge": list(map(float, penalties)),
        "folds": whole_number("folds", folds, 2),
        "cov": cov,
        "refine": refine,
    }
    return Plan(regression.regress, Regression, table, arguments, job)


@operation
def bayes_regress(
    data: Data,
    formula: Data,
    prior: Mapping[str, Any] | None = None,
    *,
    weights: str | Data = None,
    missing: Missing = "error",
    intercept: bool = True,
    **job: Unpack[JobOptions],
) -> Plan[bayes.BayesianRegression]:
    """Find the exact posterior of a linear regression.

    Args:
        data: The table, or the predictors alone.
        formula: A formula of the table's columns, or the response as data.
        prior: A dict of mean, cov, shape and scale, for coefficients ~ N(mean, variance x cov) and
            variance ~ inverse gamma(shape, scale). By default, the flat reference prior.
        weights: Inverse variances: a column's name, or data.
        missing: Whether a missing or infinite value in a column used is an error, or drops its row.
        intercept: Whether to fit one.
    """
    table, roles = assign_roles(data, formula, intercept, missing, weights=weights)
    return Plan(bayes.bayes_regress, bayes.BayesianRegression, table, {"roles": roles, "prior": prior}, job)


@operation
def fit_gaussian(
    data: Data,
    covariance: Covariance = "full",
    ddof: int = 0,
    prior: Mapping[str, Any] | None = None,
    **job: Unpack[JobOptions],
) -> Plan[Gaussian]:
    """Fit a Gaussian to the rows, in one pass.

    Args:
        data: One observation in each row.
        covariance: Its kind.
        ddof: 0 for maximum likelihood, 1 for the unbiased covariance.
        prior: A normal-inverse-Wishart prior, as a dict of mean, kappa, dof and scale, for the MAP fit.
    """
    arguments = {"covariance": covariance, "ddof": ddof, "prior": prior}
    return Plan(fitting.fit_gaussian, Gaussian, read(data), arguments, job)


@operation
def ppca(data: Data, k: int, *, seed: int = 0, **job: Unpack[JobOptions]) -> Plan[latent.LatentModel]:
    """Fit probabilistic PCA: k factors, and equal noise in every column.

    Args:
        data: One observation in each row.
        k: The number of factors.
        seed: The seed of the randomized method, which wide data takes.
    """
    return Plan(latent.ppca, latent.LatentModel, read(data), {"k": k, "seed": seed}, job)


@operation
def factor_analysis(data: Data, k: int, **job: Unpack[JobOptions]) -> Plan[latent.LatentModel]:
    """Fit k factors, and each column's own noise, in one pass.

    Args:
        data: One observation in each row.
        k: The number of factors.
    """
    return Plan(latent.factor_analysis, latent.LatentModel, read(data), {"k": k}, job)


@operation
def mixture(
    data: Data,
    k: int,
    covariance: Covariance = "full",
    *,
    tol: float = 1e-5,
    max_iter: int = 200,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> Plan[mixing.Mixture]:
    """Fit a mixture of k Gaussians by EM.

    Args:
        data: One observation in each row.
        k: The number of components.
        covariance: The kind of each component's.
        tol: Stop when an iteration adds less than this to the log-likelihood of a row.
        max_iter: The most iterations, each one pass. A larger number carries a stored job on.
        seed: The seed of the starts.
    """
    arguments = {"k": k, "covariance": covariance, "tol": tol, "max_iter": max_iter, "seed": seed}
    return Plan(mixing.mixture, mixing.Mixture, read(data), arguments, job)
