"""Linear latent models, x = mean + loadings z + noise, fitted by maximum likelihood."""

from __future__ import annotations

from functools import partial
from typing import Any, Unpack

import numpy as np

from tallgrass.arguments import whole_number
from tallgrass.data.block import RowMap
from tallgrass.data.dask_array import da
from tallgrass.data.read import Data, Missing, read
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Plan, TallOptions
from tallgrass.engine.results import Application, Labelled, array, per_row, result
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.charts import draw_rows, draw_vector
from tallgrass.linalg.core.operators import Standardized
from tallgrass.linalg.core.small import Floats, column_norms, fix_signs, pad_rows
from tallgrass.linalg.core.spectrum import MAX_ITER, Solver, choose_solver
from tallgrass.linalg.core.summarize import estimate_summary_cost, summarize

# A column's noise is held to this share of its variance, where the likelihood would take it to zero.
_LEAST_UNIQUENESS = 1e-8
_SETTLED = 1e-4


@result("stats.LatentModel")
class LatentModel(Labelled):
    """`noise_variance` is one number for probabilistic PCA, and one for each column in factor analysis."""

    mean: Floats = array("column", shown=False)
    loadings: Floats = array("column", "factor")
    noise_variance: Any = array("column")
    log_likelihood: float
    columns: list[str] | None
    rows: int
    dropped: int
    converged: bool

    @per_row("factor")
    def scores(self) -> RowMap:
        """The posterior mean of each row's factors."""
        return self._scoring()

    def transform(self, X: Data, missing: Missing = "error") -> da.Array:
        """The scores of other rows, lazily."""
        return self._applied(X).lazily(missing)

    def _applied(self, data: Data) -> Application:
        return Application("scores", self._matching(data, self.columns, len(self.mean)), self._scoring())

    def _scoring(self) -> RowMap:
        size, k = self.loadings.shape
        weighted = self.loadings / np.reshape(self.noise_variance, (-1, 1))
        weights = np.linalg.solve(np.eye(k) + self.loadings.T @ weighted, weighted.T).T
        return RowMap(partial(Standardized(self.mean, np.zeros(size), np.ones(size)).times, weights), (k,))

    def _charts(self) -> list[Chart]:
        factors = [
            draw_vector(f"Loadings of factor {at}", each, self.columns)
            for at, each in enumerate(self.loadings.T[:2])
        ]
        return [*factors, *draw_rows(self, "scores", "factor")]

    def _warning(self) -> str | None:
        return (
            None
            if self.converged
            else "The likelihood was still rising when the search ended. Try a smaller k."
        )


@operation
def ppca(data: Data, k: int, *, seed: int = 0, **job: Unpack[TallOptions]) -> Plan[LatentModel]:
    """Fit probabilistic PCA: k factors, and equal noise in every column.

    Args:
        data: One observation in each row.
        k: The number of factors.
        seed: The seed of the randomized method, which wide data takes.
    """
    table = _check_size(data, k)
    solver = choose_solver(table, k, "auto", 1e-8, seed, MAX_ITER)
    return Plan(partial(_fit_ppca, solver, k), [table], cost=solver.cost)


def _fit_ppca(solver: Solver, k: int, run: Run, table: Table) -> LatentModel:
    """The closed form of Tipping and Bishop (1999)."""
    found = solver.solve(run, table, "centred")
    variances = found.triplets.values**2 / found.rows
    noise = found.frobenius_error**2 / found.rows / (table.width - k)
    if not noise > 0:
        raise InputError(
            f"The rows of {table.label} lie in {k} dimensions or fewer, with no noise. Pass a smaller k."
        )
    log_determinant = np.log(variances).sum() + (table.width - k) * np.log(noise)
    return LatentModel(
        mean=found.matrix.origin + found.matrix.offset,
        loadings=found.triplets.vectors * np.sqrt(np.maximum(variances - noise, 0)),
        noise_variance=float(noise),
        log_likelihood=float(-found.rows / 2 * (table.width * (np.log(2 * np.pi) + 1) + log_determinant)),
        columns=table.given_names,
        rows=found.rows,
        dropped=table.rows - found.rows,
        converged=found.converged,
    )


@operation
def factor_analysis(data: Data, k: int, **job: Unpack[TallOptions]) -> Plan[LatentModel]:
    """Fit k factors, and each column's own noise, in one pass.

    Args:
        data: One observation in each row.
        k: The number of factors.
    """
    return Plan(
        partial(_fit_factors, k),
        [_check_size(data, k)],
        cost=lambda table: estimate_summary_cost(table)._replace(row=8 * k),
    )


def _fit_factors(k: int, run: Run, table: Table) -> LatentModel:
    """The loadings are profiled out, and L-BFGS finds the noise from several starts (Jöreskog 1967)."""
    summary = summarize(run, table)
    lengths = column_norms(summary.r)
    for at in np.flatnonzero(lengths <= 1e-15 * summary.norms()):
        raise InputError(f'{table.label}, column "{table.columns[at]}" is constant. Leave it out.')
    root, deviations = pad_rows(summary.r, k) / lengths, lengths / np.sqrt(summary.rows)
    # Customary starts: what the other columns leave unexplained, an even share, and equal noise in all.
    unexplained = 1 / np.diag(np.linalg.inv(root.T @ root + 1e-6 * np.eye(table.width)))
    starts = [unexplained * (1 - k / (2 * table.width)), np.full(table.width, 0.5), 1 / deviations**2]
    starts.append(deviations.min() ** 2 / deviations**2)
    searches = run.map("factors", partial(_search, root, k), starts)
    misfit, log_noise, converged = min(searches, key=lambda search: search[0])
    loadings = _profile(root, k, log_noise)[2] * (np.exp(log_noise / 2) * deviations)[:, None]
    constant = table.width * np.log(2 * np.pi) + 2 * np.log(deviations).sum()
    return LatentModel(
        mean=summary.mean,
        loadings=fix_signs(loadings),
        noise_variance=np.exp(log_noise) * deviations**2,
        log_likelihood=float(-summary.rows / 2 * (constant + misfit)),
        columns=table.given_names,
        rows=summary.rows,
        dropped=table.rows - summary.rows,
        converged=converged,
    )


def _check_size(data: Data, k: int) -> Table:
    table = read(data)
    if whole_number("k", k) >= table.width:
        raise InputError(f"k is {k:,}, but must be less than the {table.width:,} columns of {table.label}.")
    return table


def _search(root: Floats, k: int, start: Floats) -> tuple[float, Floats, bool]:
    from scipy.optimize import minimize

    floor = np.log(_LEAST_UNIQUENESS)
    log_noise = np.log(start).clip(floor, 0)
    # A few steps of the fixed-point iteration first, since a long early step can land on a plateau.
    for _ in range(20):
        log_noise = (log_noise + np.log1p(np.maximum(-_profile(root, k, log_noise)[1], -0.9))).clip(floor, 0)
    options = {"ftol": 1e-15, "gtol": 1e-9, "maxiter": 2000}
    found = minimize(
        lambda x: _profile(root, k, x)[:2],
        log_noise,
        jac=True,
        bounds=[(floor, 0)] * len(start),
        options=options,
    )
    return (
        float(found.fun),
        found.x,
        bool(np.abs((found.x - found.jac).clip(floor, 0) - found.x).max() < _SETTLED),
    )


def _profile(root: Floats, k: int, log_noise: Floats) -> tuple[float, Floats, Floats]:
    """log det Σ + tr(Σ⁻¹ S) at the best loadings, its gradient, and those loadings in units of the noise."""
    _, s, vt = np.linalg.svd(root * np.exp(-log_noise / 2), full_matrices=False)
    values, used = s**2, (np.arange(len(s)) < k) & (s > 1)
    misfit = log_noise.sum() + (np.log(values[used]) + 1).sum() + values[~used].sum()
    gradient = 1 - np.where(used, 1, values) @ vt**2
    return float(misfit), gradient, vt[:k].T * np.sqrt(np.maximum(values[:k] - 1, 0))
