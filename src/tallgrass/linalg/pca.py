"""Principal component analysis: the SVD of the centred columns."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Literal, Unpack

import numpy as np

from tallgrass.arguments import is_a, whole_number
from tallgrass.data.block import RowMap
from tallgrass.data.dask_array import da
from tallgrass.data.matching import match_inputs, open_like_fit
from tallgrass.data.prepared.steps import Inputs
from tallgrass.data.read import Data, Missing, read
from tallgrass.data.row_labels import find_cells, find_genes
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Curve
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, Plan, TallOptionsBesideMissing
from tallgrass.engine.results import (
    Application,
    Labelled,
    array,
    hidden,
    if_any,
    in_batches,
    input_of,
    per_row,
    result,
)
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.charts import draw_rows, draw_vector
from tallgrass.linalg.core.fields import find_used_cells, naming_cells, read_column_weights
from tallgrass.linalg.core.imputation import GapModel, GapScorer, estimate_em_cost, solve_with_gaps
from tallgrass.linalg.core.moments import Moments, moments
from tallgrass.linalg.core.operators import Standardized
from tallgrass.linalg.core.rank import CUTOFF_EPSILONS
from tallgrass.linalg.core.small import Floats, column_norms
from tallgrass.linalg.core.spectrum import MAX_ITER, Method, Spectrum, choose_solver, explain_unconverged


@result("linalg.PCA")
class PCA(Labelled):
    """The orthonormal `components` along which (A - mean) / scale varies most.

    `explained_variance` has the divisor rows - 1. `singular_values` and `residual_norms` are those of
    the SVD of that matrix. `dropped` counts the rows left out for missing values. `scale` takes in any
    weights. Of a field, `mean` and each component have a row's shape, with NaN in cells that have no values.

    With missing="impute" the method is "em", the variances are those of probabilistic PCA, and the
    `residual_norms` tell how far its last step moved each component.
    """

    explained_variance: Floats = array("component")
    explained_variance_ratio: Floats = array("component")
    components: Floats = array("component", "column")
    singular_values: Floats = array("component", shown=False)
    residual_norms: Floats = array("component", shown=False)
    mean: Floats = array("column", shown=False)
    scale: Floats = array("column", shown=False)
    columns: list[str] | None
    rows: int
    dropped: int
    method: str
    passes: int
    converged: bool
    matrix: Standardized = hidden()
    used: Any = hidden()
    whiten: bool = if_any(default=False)
    _dtype: str = hidden(default="float64")
    _epsilons: Any = hidden(default=0.0)
    _gap_model: GapModel | None = hidden(default=None)

    @per_row("component")
    def scores(self) -> RowMap:
        """Each row's coordinates along the components."""
        return self._scoring(self._dtype)

    def transform(self, A: Data, missing: Missing = "error") -> da.Array:
        """The scores of other rows, lazily. A fit that imputed its own gaps takes rows with gaps."""
        return self._applied(A).lazily(missing)

    def inverse_transform(self, Z: Data) -> da.Array:
        """The rows that have these scores, in the units of the data as it was prepared, lazily."""
        loadings = self.components * np.where(np.isinf(self.scale), 0, self.scale)
        flat = loadings.reshape(len(loadings), -1) * self._deviations[:, None]
        restore = partial(_restore, flat, self.mean.ravel())
        return match_inputs(open_like_fit(Z), Inputs(None, len(flat))).map_rows(
            restore, self.mean.shape, np.float64
        )

    def to_anndata(self, adata: Any) -> Any:
        """Set obsm["X_pca"], varm["PCs"] and uns["pca"] as scanpy does, and return the AnnData.

        Cells and genes are matched by name. Those that were left out get NaN scores and zero loadings.
        """
        if not is_a(adata, "anndata", "AnnData"):
            raise InputError(f"to_anndata takes an AnnData, not {adata!r:.60}. For a file, use export.")
        table = input_of(self)
        loadings, cells = self._loadings_for(table, adata.var_names), find_cells(table, adata.obs_names)
        scores = np.full((len(adata.obs_names), len(self.components)), np.nan)
        for batch in in_batches({"cells": cells, "scores": self.scores}):
            scores[batch["cells"][batch["cells"] >= 0]] = batch["scores"][batch["cells"] >= 0]
        adata.obsm["X_pca"], adata.varm["PCs"], adata.uns["pca"] = scores, loadings, self._for_scanpy()
        return adata

    def _loadings_for(self, table: Table, genes: Any) -> Floats:
        places, loadings = find_genes(table, genes), np.zeros((len(genes), len(self.components)))
        loadings[places[places >= 0]] = self.components.T[places >= 0]
        return loadings

    def _for_scanpy(self) -> dict[str, Any]:
        return {
            "params": {"zero_center": True, "use_highly_variable": False},
            "variance": self.explained_variance,
            "variance_ratio": self.explained_variance_ratio,
        }

    @property
    def _deviations(self) -> Floats:
        """What the scores are divided by. A component that is only the input's rounding is not scaled."""
        spreads, axes = self.singular_values / np.sqrt(self.rows - 1), self._axes
        if not self.whiten:
            return np.ones(len(spreads))
        means = (self.matrix.origin + self.matrix.offset) / self.matrix.scale
        sizes = np.hypot(means, column_norms(spreads[:, None] * axes))
        epsilons = np.maximum(self._epsilons, np.finfo(self._dtype).eps)
        rounding = CUTOFF_EPSILONS * column_norms((axes * sizes * epsilons).T)
        return np.where(spreads > rounding, spreads, 1.0)

    @property
    def _axes(self) -> Floats:
        axes = self.components.reshape(len(self.components), -1)
        return axes if self.used is None else axes[:, self.used]

    def _applied(self, data: Data) -> Application:
        return Application("scores", self._matching(data, self.columns, self.mean.size), self._scoring(float))

    def _scoring(self, dtype: Any) -> RowMap:
        axes = self._axes / self._deviations[:, None] if self.whiten else self._axes
        score = GapScorer(self._gap_model, axes.T) if self._gap_model else partial(self.matrix.times, axes.T)
        return RowMap(score, (len(axes),), dtype, self.used)

    def _charts(self) -> list[Chart]:
        return [
            Curve("Scree", "component", "share of the variance", self.explained_variance_ratio, first=0),
            *draw_rows(self, "scores", "component"),
            *(
                draw_vector(f"Component {at}", each, self.columns, self._grid)
                for at, each in enumerate(self.components[: 2 if self.mean.ndim > 1 else 1])
            ),
        ]

    def _warning(self) -> str | None:
        return (
            None
            if self.converged
            else explain_unconverged(self.passes, self.singular_values, self.residual_norms)
        )


@operation(grows=("max_iter",))
def pca(
    A: Data,
    k: int | float | None = None,
    scale: bool = False,
    method: Method = "auto",
    tol: float = 1e-4,
    *,
    column_weights: str | Data = None,
    whiten: bool = False,
    drop_cells: bool = False,
    max_iter: int = MAX_ITER,
    seed: int = 0,
    missing: Literal["error", "drop", "impute"] = "error",
    **job: Unpack[TallOptionsBesideMissing],
) -> Plan[PCA]:
    """Find the principal components of the rows of A.

    Args:
        A: The data, one observation in each row.
        k: How many components to find, or between 0 and 1 the share of the variance. By default, all.
        scale: Divide each column by its standard deviation.
        method: "exact" takes one pass, at a cost that grows with the square of the columns.
            "randomized" iterates. "auto" takes the cheaper.
        tol: The most that each residual norm may be, relative to its own singular value.
        column_weights: How much each column's variance counts, such as its cell's area: an array or its file.
        whiten: Scale the scores to unit variance.
        drop_cells: Of a field, leave out the cells that are missing at some times, as well as at all.
        max_iter: The most iterations of a search or of imputing. A larger number carries a stored job on.
        seed: The seed of the randomized method.
        missing: Whether a missing value is an error, drops its row, or is imputed from the row's others.
    """
    if k is not None and not (isinstance(k, Real) and 0 < k < 1):
        whole_number("k, unless it is a share of the variance between 0 and 1,", k)
    table, imputes = read(A, missing="drop" if missing == "drop" else "error"), missing == "impute"
    if imputes and (k is None or k < 1 or table.drop):
        raise InputError('missing="impute" needs k as a count, and data that is read without missing="drop".')
    weights = None if column_weights is None else read_column_weights(column_weights, table)
    solver = choose_solver(table, k, method, tol, seed, max_iter)

    if drop_cells and table.cells is None and not table.grid:
        raise InputError(f"drop_cells is for a field, and {table.label} is none. Choose its columns instead.")

    def work(run: Run, a: Table) -> PCA:
        known = moments(run, a, with_gaps=True) if imputes else None
        used = find_used_cells(run, a, drop_cells) if known is None else _find_observed(known, drop_cells)
        # Only a pass has told that some columns have no values, and the rest may suit another method.
        method_for = solver if used is None else choose_solver(a.only(used), k, method, tol, seed, max_iter)
        own = weights if weights is None or used is None else weights[used]
        if known is None:
            with naming_cells(run, a):
                found = method_for.solve(run, a.only(used), "standardized" if scale else "centred", own)
            fit = _components(a, found, used)
        else:
            found, model = solve_with_gaps(run, a.only(used), known.select(used), method_for, scale, own)
            fit = replace(_components(a, found, used), _gap_model=model)
        return replace(fit, whiten=True, _epsilons=a.only(used).find_epsilons()) if whiten else fit

    def estimate_cost(a: Table) -> Cost:
        return (
            estimate_em_cost(a, int(k or 0), max_iter) if imputes else solver.cost(a).more(0, bool(a.cells))
        )

    # Whether rows are dropped is known from the table.
    arguments = {"column_weights": weights, "missing": "impute" if imputes else None}
    return Plan(work, [table], cost=estimate_cost, arguments=arguments)


def _find_observed(found: Moments, only_complete: bool) -> Any:
    """Where the columns lie that have a value in some row, or in every row; None for all."""
    is_used = found.counts >= (found.rows if only_complete else 1)
    return np.flatnonzero(is_used) if is_used.any() and not is_used.all() else None


def _components(a: Table, found: Spectrum, used: Any) -> PCA:
    s, v, residual_norms, passes = found.triplets

    def shaped(values: Floats) -> Floats:
        whole = np.full((*values.shape[:-1], a.width), np.nan)
        whole[..., slice(None) if used is None else used] = values
        return whole.reshape(*values.shape[:-1], *a.cells or [-1])

    return PCA(
        explained_variance=s**2 / (found.rows - 1),
        explained_variance_ratio=(s / (found.total or 1.0)) ** 2,
        components=shaped(v.T),
        singular_values=s,
        residual_norms=residual_norms,
        mean=shaped(found.matrix.origin + found.matrix.offset),
        scale=shaped(found.matrix.scale),
        columns=a.given_names,
        rows=found.rows,
        dropped=a.rows - found.rows,
        method=found.method,
        passes=passes,
        converged=found.converged,
        matrix=found.matrix,
        used=used,
        _dtype=a.dtype.name,
    )


def _restore(loadings: Floats, mean: Floats, scores: Batch) -> Floats:
    return np.asarray(scores @ loadings + mean)
