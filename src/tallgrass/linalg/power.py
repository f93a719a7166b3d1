"""Extreme eigenpairs of a matrix or an operator.

One that is not symmetric takes block power iteration with Rayleigh-Ritz (Rutishauser, 1970), since a Krylov
space may settle on a value that stands apart before it has seen one of larger magnitude.
"""

from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np

from tallgrass.arguments import check_not_negative, is_a, whole_number
from tallgrass.data.read import Data, read
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Curve
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Code, Plan, TallOptions
from tallgrass.engine.results import Counted, array, record, result
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.eigensolver import Eigenproblem, Multiply, Which, find_eigenpairs
from tallgrass.linalg.core.operators import MatrixOperator, Operator, TableOperator, estimate_search_cost
from tallgrass.linalg.core.small import NOISE, Floats, column_norms, fix_signs, nonzero, orthonormalize
from tallgrass.linalg.core.spectrum import check_at_most
from tallgrass.linalg.core.summarize import estimate_summary_cost, summarize

_LEAST_SPARE_VECTORS = 7
# Up to this width, the summary costs no more than ten passes, and then none are needed.
_MOST_SUMMARIZED_COLUMNS = 1000


@result("linalg.Eigenpairs")
class Eigenpairs(Counted):
    """`values` from the most extreme on, unit `vectors` as columns, and each ‖A v - value v‖.

    `history` has each iteration's largest relative residual. `cause` says why they have not converged.
    """

    values: Floats = array("component")
    vectors: Floats = array("column", "component", shown=False)
    residual_norms: Floats = array("component")
    history: Floats = array("iteration", shown=False)
    iterations: int
    converged: bool
    cause: str | None

    def _charts(self) -> list[Chart]:
        return [
            Curve("Eigenvalues", "number", "", self.values, first=0),
            Curve("Convergence", "iteration", "largest relative residual", self.history, log=True),
        ]

    def _columns(self) -> dict[str, Any]:
        return {"vectors": self.vectors}

    def _warning(self) -> str | None:
        return self.cause

    def _tables(self) -> Any:
        scalars, *others = super()._tables()
        return [scalars._replace(rows=[row for row in scalars.rows if row[0] != "cause"]), *others]


@record("linalg.PowerState")
class PowerState(NamedTuple):
    basis: Floats
    pairs: Eigenpairs
    is_over: bool


@operation(grows=("max_iter",))
def power_iteration(
    A: Data,
    k: int = 1,
    tol: float = 1e-8,
    max_iter: int = 1000,
    gram: bool = False,
    *,
    which: Which = "magnitude",
    seed: int = 0,
    **job: Unpack[TallOptions],
) -> Plan[Eigenpairs]:
    """Find the extreme eigenvalues of a matrix, and their vectors.

    Args:
        A: A square matrix or SciPy LinearOperator, or with gram any.
        k: How many to find.
        tol: The most that each residual norm may be, relative to its own eigenvalue.
        max_iter: The most iterations, each of which is a pass. A larger number carries a stored job on.
        gram: Find the eigenpairs of AᵀA.
        which: Those of largest magnitude or, of a symmetric matrix, the largest or the smallest.
        seed: The seed of the starting vectors.
    """
    whole_number("k", k)
    check_not_negative("tol", tol)
    search = _Search(k, tol, whole_number("max_iter", max_iter), which, gram)
    if is_a(A, "scipy.sparse.linalg", "LinearOperator"):
        return _plan_operator(A, search)
    table = read(A)
    check_at_most(k, table.width, table)
    if not (gram or table.pending or table.filters):
        _require_square(table.label, table.rows, table.width)
    is_summarized = gram and table.width <= _MOST_SUMMARIZED_COLUMNS and not table.sparse

    def work(run: Run, a: Table) -> Eigenpairs:
        if not gram:
            _require_square(a.label, run.count_rows(a), a.width)
        operator = MatrixOperator(summarize(run, a).uncentred()) if is_summarized else TableOperator(run, a)
        return search.solve(run, operator, a.width, a.label)

    vectors = search.count_vectors(table.width)
    cost = partial(estimate_search_cost, count=vectors, width=vectors, most_passes=max_iter)
    return Plan(work, [table], cost=estimate_summary_cost if is_summarized else cost)


class _Search(NamedTuple):
    k: int
    tol: float
    max_iter: int
    which: Which
    gram: bool

    def count_vectors(self, size: int) -> int:
        """Spare ones speed it up, and let it tell apart eigenvalues of equal magnitude."""
        return min(size, self.k + max(self.k, _LEAST_SPARE_VECTORS))

    def solve(self, run: Run, operator: Operator, size: int, label: str) -> Eigenpairs:
        """The first pass shows whether the matrix is symmetric."""
        multiply = partial(_multiply_in_range, operator.gram if self.gram else operator.matmat, label)
        start = orthonormalize(run.rng("power").standard_normal((size, self.count_vectors(size))))
        image = run.once("start", lambda: multiply(start))
        small = start.T @ image
        if np.abs(small - small.T).max() <= NOISE * column_norms(image).max():
            return self._solve_symmetric(run, multiply, start, image)
        if self.which != "magnitude":
            raise InputError(
                f"{label} is not symmetric, so its eigenvalues may be complex and have no {self.which}. "
                "Leave out which or, if only rounding is at fault, pass (A + A.T) / 2."
            )
        return self._solve_general(run, multiply, start, image)

    def _solve_symmetric(self, run: Run, multiply: Multiply, start: Floats, image: Floats) -> Eigenpairs:
        problem = Eigenproblem(multiply, self.k, start.shape[1], self.tol, self.which)
        pairs = find_eigenpairs(run, problem, start, self.max_iter, image)
        cause = None
        if problem.find_excess(pairs) > 1:
            cause = (
                f"After {pairs.passes:,} iterations it has not settled; the largest residual is "
                f"{pairs.history[-1]:.1e} of its eigenvalue. Others lie close to these. Raise max_iter, or k."
            )
        values, residual_norms = pairs.values[: self.k], pairs.residual_norms[: self.k]
        vectors = np.ascontiguousarray(pairs.find_vectors(self.k))
        return Eigenpairs(
            values, fix_signs(vectors), residual_norms, pairs.history, pairs.passes, cause is None, cause
        )

    def _solve_general(self, run: Run, multiply: Multiply, start: Floats, image: Floats) -> Eigenpairs:
        def extract(basis: Floats, image: Floats, history: Floats) -> PowerState:
            pairs, is_over = _rayleigh_ritz(basis, image, self.k, self.tol, history)
            run.report(residual=pairs.history[-1])
            return PowerState(orthonormalize(image), pairs, is_over)

        run.set_goal("residual", self.tol)
        return run.loop(
            "power",
            extract(start, image, np.zeros(0)),
            lambda state: extract(state.basis, multiply(state.basis), state.pairs.history),
            until=lambda state: state.is_over,
            limit=self.max_iter - 1,
        ).pairs


def _plan_operator(operator: Any, search: _Search) -> Plan[Eigenpairs]:
    """It is applied in the process that drives the job."""
    label, (rows, size) = "the operator", operator.shape
    if np.dtype(operator.dtype).kind == "c":
        raise InputError("The operator is complex, and only real ones are supported.")
    if not search.gram:
        _require_square(label, rows, size)
    if search.gram:
        try:
            operator.rmatvec(np.zeros(rows))
        except NotImplementedError:
            raise InputError("gram=True needs the operator's transpose. Give it an rmatvec.") from None
    if search.k > size:
        raise InputError(f"k is {search.k:,}, but the operator has only {size:,} columns.")

    return Plan(
        lambda run: search.solve(run, MatrixOperator(operator), size, label),
        arguments={"A": None},
        code=Code({"A": operator}, "operator"),
    )


def _multiply_in_range(multiply: Multiply, label: str, basis: Floats) -> Floats:
    with np.errstate(over="ignore", invalid="ignore"):
        image = multiply(basis)
    _require_square(label, len(image), len(basis))
    if not np.isfinite(image).all():
        raise InputError(f"The products of {label} are not numbers, or too large for float64. Rescale it.")
    return image


def _require_square(label: str, rows: int, columns: int) -> None:
    if rows != columns:
        raise InputError(
            f"{label} has {rows:,} rows and {columns:,} columns, and only a square matrix has "
            "eigenvalues. For those of AᵀA, pass gram=True (--gram)."
        )


def _rayleigh_ritz(
    basis: Floats, image: Floats, k: int, tol: float, history: Floats
) -> tuple[Eigenpairs, bool]:
    """The best real pairs in the span of the basis, and whether more iterations are pointless."""
    estimates, mixes = _ordered_eigenpairs(basis.T @ image)
    # The two parts of a complex vector span its plane, in which all is real if the value is real to rounding.
    real = np.where(estimates[:k].imag < 0, mixes[:, :k].imag, mixes[:, :k].real)
    real = real / column_norms(real)
    vectors, products = basis @ real, image @ real
    values = np.einsum("ij,ij->j", vectors, products)
    residual_norms = column_norms(products - vectors * values)

    floor = NOISE * column_norms(image).max(initial=abs(estimates[0]))
    met = residual_norms <= np.maximum(tol * np.abs(values), floor)
    complex_residuals = np.abs(image @ mixes[:, :k] - basis @ mixes[:, :k] * estimates[:k])
    settled = column_norms(complex_residuals) <= np.maximum(tol * np.abs(estimates[:k]), floor)
    rotating = settled & ~met & (estimates[:k].imag != 0)

    worst, iterations, cause = np.max(residual_norms / nonzero(np.abs(values))), len(history) + 1, None
    if rotating.any():
        value = estimates[rotating.argmax()]
        cause = (
            f"Eigenvalue {rotating.argmax() + 1} is one of the complex pair {value.real:.6g} ± "
            f"{abs(value.imag):.6g}i, which has no real eigenvector. For singular values, use svd."
        )
    elif not met.all():
        cause = (
            f"After {iterations:,} iterations, the largest residual is still {worst:.1e} of its eigenvalue. "
            "Convergence is slow where many eigenvalues have nearly the same magnitude, and impossible "
            "where they have the same. Raise max_iter, or k."
        )
    pairs = Eigenpairs(
        values,
        fix_signs(vectors),
        residual_norms,
        np.append(history, worst),
        iterations,
        cause is None,
        cause,
    )
    return pairs, bool((met | rotating).all())


def _ordered_eigenpairs(small: Floats) -> tuple[Any, Any]:
    """In falling magnitude. Among equals, real values come first, and of those the positive."""
    values, vectors = np.linalg.eig(small)
    preference = np.isreal(values) * (1 + (values.real > 0))
    order = np.argsort(-np.abs(values) * (1 + 1e-8 * preference), kind="stable")
    return values[order], vectors[:, order]
