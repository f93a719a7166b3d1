"""From a fit and its covariance, in whitened coordinates, to the figures that every regression reports."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special
from scipy.linalg import solve_triangular

from tallgrass.engine.results import record
from tallgrass.linalg.core.rank import find_independent_columns
from tallgrass.linalg.core.small import Floats, column_norms, nonzero
from tallgrass.linalg.core.summary import Summary
from tallgrass.stats.regression.families import FAMILIES
from tallgrass.stats.regression.linear_fit import LinearFit
from tallgrass.stats.regression.model import FittedModel

# A robust variance under this share of the others, or of the classical one, is the rounding of 0.
NO_VARIANCE = 1e-12


@record("stats.Estimates")
class Estimates(NamedTuple):
    """What a fit has found beside its model.

    Attributes:
        common: The fields of the result that all the responses share.
        figures: Others, each with an entry for each response.
        units: Each response's variances are in squares of its own.
        variances: Those of the noise.
        robust: Each response's sandwich, unless the errors are classical.
        means: The regressors', if they span a constant in place of an intercept.
    """

    common: dict[str, Any]
    figures: dict[str, Floats]
    units: Floats
    variances: Floats
    robust: Floats | None
    means: Floats | None

    @np.errstate(all="ignore")
    def find_fields(self, model: FittedModel, response: int) -> dict[str, Any]:
        """Those of one response's result."""
        common, fit, unit = self.common, model.fit.select(response), float(self.units[response])
        figures = {name: float(each[response]) for name, each in self.figures.items()}
        if not fit.is_factored:
            tests = dict.fromkeys(("stderr", "tvalues", "pvalues"), np.full(len(common["names"]), np.nan))
            others = {"fvalue": np.nan, "f_pvalue": np.nan, "aliased": [], "notes": []}
            own = model.select(response, model.covariance, unit)
            return common | figures | tests | others | {"coef": fit.coefficients, "model": own}
        if self.robust is None:
            covariance, notes = self.variances[response] * find_shrinkage(fit, common["ridge"])[0], None
        else:
            covariance, notes = repair_covariance(self.robust[response], self.variances[response], fit)
        df = find_test_df(model.family, common["ridge"], common["clusters"], common["df_resid"])
        fvalue, constraints = _test_slopes(fit, covariance, unit, self.means)
        return {
            **common,
            **figures,
            **_test_terms(common["names"], fit, covariance, unit, df, notes),
            "fvalue": np.nan if common["ridge"] else fvalue,
            "f_pvalue": f_pvalue(fvalue, constraints, df),
            "model": model.select(response, covariance, unit),
        }


def find_shrinkage(fit: LinearFit, penalty: float) -> tuple[Floats, float, float]:
    """The classical covariance, which is the identity unless a penalty shrinks it; the parameters that the
    fit uses; and the degrees of freedom that it takes from the residuals."""
    first = len(fit.level)
    shrinkage: Floats = np.eye(fit.rank)
    if penalty:
        shrinkage[first:, first:] -= penalty * fit.whitening.T @ fit.whitening
    return shrinkage, float(np.trace(shrinkage)), float(2 * np.trace(shrinkage) - np.sum(shrinkage**2))


def find_test_df(family: str | None, ridge: float, clusters: list[int], df_resid: float) -> float:
    """Of Student's t. Tests are normal where the dispersion is known, and a penalty's bias allows none."""
    if ridge:
        return np.nan
    if family and not FAMILIES[family].has_dispersion:
        return np.inf
    return min(clusters) - 1 if clusters else df_resid


def repair_covariance(covariance: Floats, classical: float, fit: LinearFit) -> tuple[Floats, list[str]]:
    """A robust one, with a note of what was done to it. `classical` is the variance of the noise.

    One of two ways may have negative eigenvalues, which become 0 (Cameron, Gelbach and Miller, 2011). They
    are those of the coefficients as they are reported, as in fixest.
    """
    if not (covariance.size and np.isfinite(covariance).all()):
        return covariance, []
    variances = np.linalg.eigvalsh(covariance)
    if np.abs(variances).max() < NO_VARIANCE * classical:
        return 0 * covariance, []
    if not (count := np.count_nonzero(variances < -NO_VARIANCE * np.abs(variances).max())):
        return covariance, []
    first = len(fit.level)
    loadings = fit.find_loadings()[[*range(first), *(first + at for at in fit.kept)]]
    loadings /= np.abs(loadings).max()
    values, vectors = np.linalg.eigh(loadings @ covariance @ loadings.T)
    lacking = np.linalg.solve(loadings, vectors[:, :count] * np.sqrt(np.maximum(-values[:count], 0)))
    note = "The covariance had negative eigenvalues, which were set to 0. There are few clusters for it."
    return (covariance + lacking @ lacking.T) * (count < len(values)), [note]


def _test_terms(
    names: list[str], fit: LinearFit, covariance: Floats, unit: float, tested: float, notes: list[str] | None
) -> dict[str, Any]:
    """`tested` is the degrees of freedom of Student's t, or NaN for no tests. Robust errors have `notes`."""
    is_kept = np.isin(np.arange(-len(fit.level), len(fit.slopes)), [-1, *fit.kept])
    coef = np.where(is_kept, fit.coefficients, np.nan)
    sizes = nonzero(column_norms((loadings := fit.find_loadings()).T))
    units = loadings / sizes[:, None]
    variances = ((units @ covariance) * units).sum(axis=1) + 0 * coef
    if notes is not None and (is_zero := variances <= NO_VARIANCE * np.abs(np.trace(covariance))).any():
        variances[is_zero], shown = np.nan, ", ".join(np.array(names)[is_zero][:20])
        notes = [
            *notes,
            f"No error can be estimated for {shown}: the robust variance is 0, as when a term marks one of "
            "two clusters, or a single row.",
        ]
    stderr = unit * sizes * np.sqrt(variances)
    return {
        "names": names,
        "coef": coef,
        "stderr": stderr,
        "tvalues": coef / (np.nan if np.isnan(tested) else stderr),
        "pvalues": 2 * special.stdtr(tested, -np.abs(coef / stderr)),
        "aliased": [name for name, value in zip(names, coef, strict=True) if np.isnan(value)],
        "notes": notes or [],
    }


def measure_gaussian_fit(
    unexplained: Floats, total: Floats, rows: int, log_weights: float, df: float, is_centred: bool
) -> dict[str, Floats]:
    """From the norms of the residuals, and of the responses: about their means, if `is_centred`."""
    share = unexplained / total
    return {
        "r2": np.where(total > 0, 1 - share**2, np.nan),
        "adjusted_r2": 1 - share**2 * (rows - is_centred) / df,
        "residual_sd": unexplained / np.sqrt(df if df > 0 else np.nan),
        "log_likelihood": log_weights / 2 - rows * ((np.log(2 * np.pi / rows) + 1) / 2 + np.log(unexplained)),
    }


def find_criteria(log_likelihood: Floats, parameters: float, rows: int) -> dict[str, Floats]:
    return {"aic": 2 * parameters - 2 * log_likelihood, "bic": np.log(rows) * parameters - 2 * log_likelihood}


def spans_constant(summary: Summary, norms: Floats, columns: list[int]) -> bool:
    """Whether some combination of these columns is a constant other than 0, as a column of ones is."""
    centred, whole = (
        find_independent_columns(r[:, columns], norms[columns]) for r in (summary.r, summary.uncentred())
    )
    return len(centred) < len(whole)


def _test_slopes(fit: LinearFit, covariance: Floats, unit: float, means: Floats | None) -> tuple[float, int]:
    """F against a constant alone. Given the predictors' `means`, they span it in place of an intercept."""
    first = len(fit.level)
    effect = solve_triangular(fit.whitening[fit.kept], fit.slopes[fit.kept] / unit, check_finite=False)
    spread = covariance[first:, first:]
    if means is not None:
        others = np.linalg.qr((means @ fit.whitening)[:, None], mode="complete").Q[:, 1:]
        effect, spread = effect @ others, others.T @ spread @ others
    if np.trace(spread) <= NO_VARIANCE * np.trace(covariance):
        return np.nan, len(effect)
    return f_statistic(effect, spread)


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
