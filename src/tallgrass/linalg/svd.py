"""The singular value decomposition, whole or truncated."""

from __future__ import annotations

from functools import partial
from typing import Unpack

import numpy as np

from tallgrass.arguments import whole_number
from tallgrass.data.block import RowMap
from tallgrass.data.dask_array import da
from tallgrass.data.read import Data, Missing, read
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Curve
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Plan, TallOptions
from tallgrass.engine.results import Application, Labelled, array, hidden, if_any, result
from tallgrass.engine.run import Run
from tallgrass.linalg.core.charts import draw_rows
from tallgrass.linalg.core.operators import Standardized
from tallgrass.linalg.core.orthonormal import Basis, basis_field, basis_rows, find_orthonormal_basis
from tallgrass.linalg.core.remainder import measure_remainder
from tallgrass.linalg.core.small import EPS, Floats
from tallgrass.linalg.core.spectrum import MAX_ITER, Method, Solver, choose_solver, explain_unconverged


@result("linalg.SVD")
class SVD(Labelled):
    """A ≈ u diag(s) vt, the best approximation of rank k (Eckart and Young, 1936).

    `residual_norms` are ‖Aᵀu - s v‖: each value lies within its residual of a true singular value.
    The two errors are norms of A minus the approximation. The randomized method estimates
    `spectral_error` from below, as a rule to within 15%.
    """

    s: Floats = array("component")
    vt: Floats = array("component", "column", shown=False)
    residual_norms: Floats = array("component")
    frobenius_error: float
    spectral_error: float
    method: str
    passes: int
    converged: bool
    basis: Basis = hidden()
    columns: list[str] | None = hidden(None)
    dropped: int = if_any(default=0)
    _dtype: str = hidden(default="float64")

    @basis_field("component")
    def u(self) -> RowMap:
        """The left singular vectors, as columns."""
        return basis_rows(self.basis, self._dtype)

    def approximation(self) -> da.Array:
        """u diag(s) vt, lazily."""
        product: da.Array = self.u @ (self.s[:, None] * self.vt)
        return product

    def transform(self, A: Data, missing: Missing = "error") -> da.Array:
        """Other rows along the right singular vectors, lazily. For the rows of A, that is u diag(s)."""
        return self._applied(A).lazily(missing)

    def _applied(self, data: Data) -> Application:
        width = self.vt.shape[1]
        scoring = RowMap(partial(Standardized.unchanged(width).times, self.vt.T), (len(self.s),))
        return Application("scores", self._matching(data, self.columns, width), scoring)

    def _charts(self) -> list[Chart]:
        return [
            Curve("Singular values", "number", "", self.s, log=True, first=0),
            *draw_rows(self, "u", "vector"),
        ]

    def _warning(self) -> str | None:
        return None if self.converged else explain_unconverged(self.passes, self.s, self.residual_norms)


@operation(grows=("max_iter",))
def svd(
    A: Data,
    k: int | None = None,
    method: Method = "auto",
    tol: float = 1e-4,
    *,
    max_iter: int = MAX_ITER,
    seed: int = 0,
    **job: Unpack[TallOptions],
) -> Plan[SVD]:
    """Find the largest singular values of A, and their vectors.

    Args:
        A: The matrix.
        k: How many to find. By default, all.
        method: "exact" takes one pass, at a cost that grows with the square of the columns.
            "randomized" iterates. "auto" takes the cheaper.
        tol: The most that each residual norm may be, relative to its own singular value.
        max_iter: The most iterations of the randomized method. A larger number carries a stored job on.
        seed: The seed of the randomized method.
    """
    table = read(A)
    solver = choose_solver(table, None if k is None else whole_number("k", k), method, tol, seed, max_iter)
    return Plan(partial(_decompose, solver), [table], cost=lambda a: solver.cost(a).more(0, 1))


def _decompose(solver: Solver, run: Run, a: Table) -> SVD:
    """U = A V S⁻¹, made orthonormal by one more pass where the values are too far apart for that."""
    found = measure_remainder(run, a, solver.solve(run, a, "raw"))
    s, v, residual_norms, passes = found.triplets
    rank = int(np.count_nonzero(s))
    spread = s[0] / s[rank - 1] if rank else 1.0
    loss = EPS * (4 * spread if found.method == "exact" else spread**2)
    basis, _ = find_orthonormal_basis(run, a, v[:, :rank] / s[:rank], len(s), loss)
    return SVD(
        s=s,
        vt=np.ascontiguousarray(v.T),
        residual_norms=residual_norms,
        frobenius_error=found.frobenius_error,
        spectral_error=found.spectral_error,
        method=found.method,
        passes=passes + (basis.second is not None),
        converged=found.converged,
        basis=basis,
        columns=a.given_names,
        dropped=a.rows - found.rows,
        _dtype=a.dtype.name,
    )
