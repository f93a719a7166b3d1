"""From a fit and its covariance, in whitened coordinates, to the figures that every regression reports."""

from typing import Any

import numpy as np
from scipy import special

from tallgrass.linalg.core.small import Floats, column_norms, nonzero
from tallgrass.stats.regression.linear_fit import LinearFit

# How the absorbed levels are counted.
AREG, FIXEST = "areg: every level counts", "fixest"


def shrinkage_of(fit: LinearFit, penalty: float) -> tuple[Floats, float, float]:
    """The classical covariance, which is the identity unless a penalty shrinks it; the parameters that the
    fit uses; and the degrees of freedom that it takes from the residuals."""
    first = len(fit.level)
    shrinkage: Floats = np.eye(first + len(fit.kept))
    if penalty:
        shrinkage[first:, first:] -= penalty * fit.whitening.T @ fit.whitening
    return shrinkage, float(np.trace(shrinkage)), float(np.trace(2 * shrinkage - shrinkage @ shrinkage))


def coefficients(fit: LinearFit) -> Floats:
    return np.append(fit.predicted(np.zeros((len(fit.level), len(fit.slopes)))), fit.slopes)


def term_fields(
    names: list[str], coef: Floats, fit: LinearFit, covariance: Floats, unit: float, tested: float
) -> dict[str, Any]:
    """`tested` is the degrees of freedom of Student's t."""
    coef = np.where(np.isin(np.arange(-len(fit.level), len(fit.slopes)), [-1, *fit.kept]), coef, np.nan)
    sizes = nonzero(column_norms((loadings := fit.loadings()).T))
    units = loadings / sizes[:, None]
    stderr = unit * sizes * np.sqrt(((units @ covariance) * units).sum(axis=1)) + 0 * coef
    return {
        "names": names,
        "coef": coef,
        "stderr": stderr,
        "tvalues": coef / stderr,
        "pvalues": 2 * special.stdtr(tested, -np.abs(coef / stderr)),
        "aliased": [name for name, value in zip(names, coef, strict=True) if np.isnan(value)],
    }


def gaussian_fields(
    unexplained: float, total: float, rows: int, log_weights: float, freedom: float, centred: bool
) -> dict[str, float]:
    """From the norms of the residuals, and of the response: about its mean, if `centred`."""
    share = np.float64(unexplained) / total
    return {
        "r2": float(1 - share**2) if total else np.nan,
        "adjusted_r2": float(1 - share**2 * (rows - centred) / freedom),
        "residual_sd": float(unexplained / np.sqrt(freedom)) if freedom > 0 else np.nan,
        "log_likelihood": float(
            log_weights / 2 - rows * ((np.log(2 * np.pi / rows) + 1) / 2 + np.log(unexplained))
        ),
    }


def criteria(log_likelihood: float, used: float, rows: int) -> dict[str, float]:
    return {
        "aic": float(2 * used - 2 * log_likelihood),
        "bic": float(np.log(rows) * used - 2 * log_likelihood),
    }


def f_statistic(effect: Floats, covariance: Floats) -> tuple[float, int]:
    """For all of the effects being 0, and how many of them the covariance can test."""
    if not (len(effect) and np.isfinite(covariance).all() and np.isfinite(effect).all()):
        return np.nan, len(effect)
    variances, axes = np.linalg.eigh(covariance)
    tested = variances > 1e-10 * variances[-1]
    return float(np.sum((effect @ axes[:, tested]) ** 2 / variances[tested]) / tested.sum()), int(
        tested.sum()
    )


def f_pvalue(statistic: float, constraints: int, tested: float) -> float:
    if tested == np.inf:
        return float(special.chdtrc(constraints, statistic * constraints))
    return float(special.fdtrc(constraints, tested, statistic))
