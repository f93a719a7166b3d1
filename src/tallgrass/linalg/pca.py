"""Principal component analysis: the SVD of the centred columns."""

from functools import partial
from numbers import Real
from typing import Any, Unpack

import dask.array as da
import numpy as np

from tallgrass.arguments import whole_number
from tallgrass.data.read import Data, Missing, read
from tallgrass.data.row_map import RowMap
from tallgrass.data.source import Panel
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Curve
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.engine.rows import Labelled, per_row
from tallgrass.engine.run import Run
from tallgrass.linalg.core.arguments import given_names, matching
from tallgrass.linalg.core.cells import used_cells, weights_of
from tallgrass.linalg.core.pictures import of_rows, of_vector
from tallgrass.linalg.core.small import Floats
from tallgrass.linalg.core.spectrum import Method, Spectrum, choose_solver, unconverged
from tallgrass.linalg.core.standardized import Standardized
from tallgrass.store.results import array, hidden, result


@result
class PCA(Labelled):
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
        return matching(A, self.columns, self.mean.size, missing, self._grid).map_rows(*self._scoring())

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


@operation
def pca(
    A: Data,
    k: int | float | None = None,
    scale: bool = False,
    method: Method = "auto",
    tol: float = 1e-4,
    *,
    column_weights: str | Data = None,
    seed: int = 0,
    **job: Unpack[JobOptions],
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
        seed: The seed of the randomized method.
    """
    if k is not None and not (isinstance(k, Real) and 0 < k < 1):
        whole_number("k, unless it is a share of the variance between 0 and 1,", k)
    table = read(A)
    weights = None if column_weights is None else weights_of(column_weights, table)
    solver = choose_solver(table, k, method, tol, seed)

    def work(run: Run, a: Table) -> PCA:
        columns: Any = "standardized" if scale else "centred"
        if (used := used_cells(run, a)) is None:
            return _components(a, solver.solve(run, a, columns, weights), None)
        # Only a pass has told that a field has cells with no values, and the rest may suit another method.
        narrower = choose_solver(a.only(used), k, method, tol, seed)
        found = narrower.solve(run, a.only(used), columns, None if weights is None else weights[used])
        return _components(a, found, used)

    return Plan(
        work,
        [table],
        cost=lambda a: solver.cost(a).more(0, bool(a.cells)),
        arguments={"column_weights": weights},
    )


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
