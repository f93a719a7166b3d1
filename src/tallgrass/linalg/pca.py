"""Principal component analysis: the SVD of the centred columns."""

from functools import partial
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np

from tallgrass.data.read import Data, Missing
from tallgrass.data.row_map import RowMap
from tallgrass.data.source import Panel
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Curve
from tallgrass.engine.cost import costs
from tallgrass.engine.rows import per_row
from tallgrass.engine.run import Run
from tallgrass.linalg.core.arguments import given_names, matching, whole_number
from tallgrass.linalg.core.cells import used_cells
from tallgrass.linalg.core.pictures import of_rows, of_vector
from tallgrass.linalg.core.small import Floats
from tallgrass.linalg.core.spectrum import spectrum, spectrum_cost, unconverged
from tallgrass.linalg.core.standardized import Standardized
from tallgrass.store.results import Result, array, hidden, result


@result
class PCA(Result):
    """The orthonormal `components` along which (A - mean) / scale varies most.

    `explained_variance` has the divisor rows - 1. `singular_values` and `residual_norms` are those of
    the SVD of that matrix. `dropped` counts the rows left out for missing values. `scale` takes in any
    weights. Of a field, `mean` and each component have a row's shape, with NaN in cells that have no values.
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

    @per_row("component")
    def scores(self) -> RowMap:
        """Each row's coordinates along the components."""
        return self._scoring()

    def transform(self, A: Data, missing: Missing = "error") -> da.Array:
        """The scores of other rows, lazily."""
        return matching(A, self.columns, self.mean.size, missing).map_rows(*self._scoring())

    def inverse_transform(self, Z: Data) -> da.Array:
        """The rows that have these scores, in the units of the data, lazily."""
        loadings = self.components * np.where(np.isinf(self.scale), 0, self.scale)
        restore = partial(_restore, loadings.reshape(len(loadings), -1), self.mean.ravel())
        return matching(Z, None, len(self.components), "error").map_rows(restore, self.mean.shape, np.float64)

    def _scoring(self) -> RowMap:
        axes = self.components.reshape(len(self.components), -1)
        axes = axes if self.used is None else axes[:, self.used]
        return RowMap(partial(self.matrix.times, axes.T), (len(axes),), columns=self.used)

    def _charts(self) -> list[Chart]:
        return [
            Curve("Scree", "component", "share of the variance", self.explained_variance_ratio),
            *of_rows(self, "scores", "component"),
            of_vector("Component 1", self.components[0], self.columns),
        ]

    def _warning(self) -> str | None:
        return None if self.converged else unconverged(self.passes, self.singular_values, self.residual_norms)


@costs(lambda a, **given: spectrum_cost(a, **given).more(0, bool(a.cells)))
def pca(
    run: Run,
    a: Table,
    *,
    k: float | None,
    scale: bool,
    method: str,
    tol: float,
    column_weights: Floats | None,
    seed: int,
) -> PCA:
    if k is not None and not (isinstance(k, Real) and 0 < k < 1):
        whole_number("k, unless it is a share of the variance between 0 and 1,", k)
    used = used_cells(run, a)
    weights = column_weights if used is None or column_weights is None else column_weights[used]
    found = spectrum(run, a.only(used), "standardized" if scale else "centred", k, method, tol, seed, weights)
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
        columns=given_names(a),
        rows=found.rows,
        dropped=a.rows - found.rows,
        method=found.method,
        passes=passes,
        converged=found.converged,
        matrix=found.matrix,
        used=used,
    )


def _restore(loadings: Floats, mean: Floats, scores: Panel) -> Floats:
    return np.asarray(scores @ loadings + mean)
