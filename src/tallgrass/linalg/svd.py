"""The singular value decomposition, whole or truncated."""

import dask.array as da
import numpy as np

from tallgrass.data.row_map import RowMap
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Curve
from tallgrass.engine.cost import costs
from tallgrass.engine.run import Run
from tallgrass.linalg.core.arguments import whole_number
from tallgrass.linalg.core.orthonormal import Basis, basis_field, basis_rows, orthonormal_basis
from tallgrass.linalg.core.pictures import of_rows
from tallgrass.linalg.core.small import EPS, Floats
from tallgrass.linalg.core.spectrum import spectrum, spectrum_cost, unconverged
from tallgrass.store.results import Result, array, hidden, result


@result
class SVD(Result):
    """A ≈ u diag(s) vt, the best approximation of rank k (Eckart and Young, 1936).

    `residual_norms` are ‖Aᵀu - s v‖: each value lies within its residual of a true singular value.
    The two errors are norms of A minus the approximation. The randomized method estimates
    `spectral_error` from below.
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

    @basis_field("component")
    def u(self) -> RowMap:
        """The left singular vectors, as columns."""
        return basis_rows(self.basis)

    def approximation(self) -> da.Array:
        """u diag(s) vt, lazily."""
        product: da.Array = self.u @ (self.s[:, None] * self.vt)
        return product

    def _charts(self) -> list[Chart]:
        return [Curve("Singular values", "number", "", self.s, log=True), *of_rows(self, "u", "vector")]

    def _warning(self) -> str | None:
        return None if self.converged else unconverged(self.passes, self.s, self.residual_norms)


@costs(lambda a, **given: spectrum_cost(a, **given).more(0, 1))
def svd(run: Run, a: Table, *, k: int | None, method: str, tol: float, seed: int) -> SVD:
    """U = A V S⁻¹, made orthonormal by one more pass where the values are too far apart for that."""
    found = spectrum(run, a, "raw", None if k is None else whole_number("k", k), method, tol, seed)
    s, v, residual_norms, passes = found.triplets
    rank = int(np.count_nonzero(s))
    spread = s[0] / s[rank - 1] if rank else 1.0
    loss = EPS * (4 * spread if found.method == "exact" else spread**2)
    basis, _ = orthonormal_basis(run, a, v[:, :rank] / s[:rank], len(s), loss)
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
    )
