"""The QR factorisation and the pseudoinverse."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from tallgrass.data.block import RowMap
from tallgrass.data.dask_array import da
from tallgrass.data.read import Data, read
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Curve, Heat
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, Plan, TallOptions
from tallgrass.engine.results import Counted, Result, array, hidden, per_row, result
from tallgrass.engine.run import Run
from tallgrass.linalg.core.charts import draw_rows
from tallgrass.linalg.core.orthonormal import Basis, basis_field, basis_rows, find_orthonormal_basis
from tallgrass.linalg.core.rank import find_cutoff_factors, find_rank, scaled_svd, solve_least_norm
from tallgrass.linalg.core.small import EPS, Floats
from tallgrass.linalg.core.summarize import estimate_summary_cost, summarize


@result("linalg.QR")
class QR(Counted):
    """A = q r, with min(rows, columns) orthonormal columns in `q` and no negative diagonal entry in `r`."""

    r: Floats = array("component", "column")
    rank: int
    basis: Basis = hidden()

    def _charts(self) -> list[Chart]:
        return [
            Curve("Diagonal of R", "column", "", np.diag(self.r), log=True, first=0),
            Heat("R", "column", "row", self.r),
        ]

    @basis_field("component")
    def q(self) -> RowMap:
        """The orthonormal factor."""
        return basis_rows(self.basis)


@result("linalg.Pseudoinverse")
class Pseudoinverse(Result):
    rank: int
    basis: Basis = hidden()

    @per_row("column")
    def transposed(self) -> RowMap:
        """The transpose of the pseudoinverse, which has a row for each row of A."""
        return RowMap(self.basis.rows, (len(self.basis.first),))

    def _charts(self) -> list[Chart]:
        return draw_rows(self, "transposed", "column")

    def _value(self) -> da.Array:
        transpose: da.Array = self.transposed.T
        return transpose


@operation
def qr(A: Data, **job: Unpack[TallOptions]) -> Plan[QR]:
    """Factor A into an orthonormal Q and an upper triangular R.

    Args:
        A: The matrix.
    """
    return Plan(_factor, [read(A)], cost=_estimate_cost)


@operation
def pinv(A: Data, **job: Unpack[TallOptions]) -> Plan[da.Array]:
    """Find the Moore-Penrose pseudoinverse, as a lazy array of columns by rows.

    Args:
        A: The matrix.
    """
    return Plan(_invert, [read(A)], cost=_estimate_cost, kind=Pseudoinverse)


def _estimate_cost(a: Table) -> Cost:
    return estimate_summary_cost(a).more(0, 1)


def _factor(run: Run, a: Table) -> QR:
    """With the summary's R = U S Vᵀ D, the columns of A D⁻¹ V S⁻¹ are orthonormal; Q is a rotation of them.

    Unlike A R⁻¹, that product is backward stable, and exists at any rank.
    """
    summary = summarize(run, a)
    _, s, vt, scales = scaled_svd(summary.uncentred())
    loss = EPS * (s[0] / s[-1]) ** 2 if len(s) else 0.0
    basis, weights = find_orthonormal_basis(run, a, (vt / scales).T / s, min(summary.rows, a.width), loss)
    rotation, r = np.linalg.qr(weights @ (s[:, None] * vt * scales))
    signs = np.where(np.diag(r) < 0, -1.0, 1.0)
    rank = find_rank(summary.uncentred(), find_cutoff_factors(a))
    return QR(r=np.triu(signs[:, None] * r), rank=rank, basis=basis.times(rotation * signs))


def _invert(run: Run, a: Table) -> Pseudoinverse:
    """A⁺ = R⁺Qᵀ, in which the columns of Q that lie outside A's range have no part."""
    factors = _factor(run, a)
    inverse, rank = solve_least_norm(factors.r, np.eye(len(factors.r)), find_cutoff_factors(a))
    return Pseudoinverse(rank=rank, basis=factors.basis.times(inverse.T))
