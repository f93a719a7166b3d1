"""Eigenpairs of largest magnitude by block power iteration with Rayleigh-Ritz (Rutishauser, 1970)."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np

from tallgrass.arguments import check_not_negative, whole_number
from tallgrass.data.block import Block
from tallgrass.data.read import Data, read
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Curve
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, Plan, TallOptions
from tallgrass.engine.results import Counted, array, record, result
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.arguments import check_at_most
from tallgrass.linalg.core.small import NOISE, Floats, column_norms, fix_signs, nonzero, orthonormalize
from tallgrass.linalg.core.standardized import products_cost, unchanged_columns
from tallgrass.linalg.core.summarize import summarize, summary_cost

_LEAST_SPARE_VECTORS = 7
# Up to this width, the summary costs no more than ten passes, and then none are needed.
_MOST_SUMMARIZED_COLUMNS = 1000

Multiply = Callable[[Floats], Floats]


@result("linalg.Eigenpairs")
class Eigenpairs(Counted):
    """`values` in falling magnitude, unit `vectors` as columns, and each ‖A v - value v‖.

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
            Curve("Eigenvalues", "number", "", self.values),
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
    pairs: Eigenpairs | None
    is_over: bool


@operation(grows=("max_iter",))
def power_iteration(
    A: Data,
    k: int = 1,
    tol: float = 1e-8,
    max_iter: int = 1000,
    gram: bool = False,
    *,
    seed: int = 0,
    **job: Unpack[TallOptions],
) -> Plan[Eigenpairs]:
    """Find the eigenvalues of largest magnitude, and their vectors.

    Args:
        A: A square matrix, or with gram any matrix.
        k: How many to find.
        tol: The most that each residual norm may be, relative to its own eigenvalue.
        max_iter: The most iterations. A larger number carries a stored job on.
        gram: Find the eigenpairs of AᵀA.
        seed: The seed of the starting vectors.
    """
    table = read(A)
    check_at_most(whole_number("k", k), table.width, table)
    check_not_negative("tol", tol)
    whole_number("max_iter", max_iter)
    if not (gram or table.pending or table.filters):
        _require_square(table, table.rows)
    # Spare vectors speed it up, and let it tell apart eigenvalues of equal magnitude.
    count = min(table.width, k + max(k, _LEAST_SPARE_VECTORS))
    cost: Callable[[Table], Cost] = partial(products_cost, vectors=count, most_passes=max_iter)
    operator: Callable[[Run, Table], Multiply] = _by_gram_passes if gram else _by_passes
    if gram and table.width <= _MOST_SUMMARIZED_COLUMNS and not table.sparse:
        operator, cost = _by_summary, summary_cost

    def work(run: Run, a: Table) -> Eigenpairs:
        start = orthonormalize(run.rng("power").standard_normal((a.width, count)))
        return _iterated(run, a, operator(run, a), start, k, tol, max_iter)

    return Plan(work, [table], cost=cost)


def _iterated(
    run: Run, a: Table, multiply: Multiply, start: Floats, k: int, tol: float, limit: int
) -> Eigenpairs:
    def advance(state: PowerState) -> PowerState:
        with np.errstate(over="ignore", invalid="ignore"):
            image = multiply(state.basis)
        if not np.isfinite(image).all():
            raise InputError(f"The eigenvalues of {a.label} are too large for float64. Rescale it.")
        pairs, is_over = _rayleigh_ritz(
            state.basis, image, k, tol, state.pairs.history if state.pairs else np.zeros(0)
        )
        run.report(residual=pairs.history[-1])
        return PowerState(orthonormalize(image), pairs, is_over)

    first = PowerState(start, None, False)
    pairs = run.loop("power", first, advance, until=lambda state: state.is_over, limit=limit).pairs
    assert pairs is not None
    return pairs


def _by_summary(run: Run, a: Table) -> Multiply:
    r = summarize(run, a).uncentred()
    return lambda basis: r.T @ (r @ basis)


def _by_gram_passes(run: Run, a: Table) -> Multiply:
    return partial(unchanged_columns(a.width).gram_times, run, a)


def _by_passes(run: Run, a: Table) -> Multiply:
    def multiply(basis: Floats) -> Floats:
        image = run.fold("multiply", a, partial(_times, basis), _stack)
        _require_square(a, len(image))
        return image

    _require_square(a, run.count_rows(a))
    return multiply


def _require_square(a: Table, rows: int) -> None:
    if rows != a.width:
        raise InputError(
            f"{a.label} has {rows:,} rows and {a.width:,} columns, and only a square matrix has "
            "eigenvalues. For those of AᵀA, pass gram=True (--gram)."
        )


def _times(basis: Floats, block: Block) -> Floats:
    return np.vstack([basis[:0], *(batch @ basis for batch in block.batches())])


def _stack(upper: Floats, lower: Floats) -> Floats:
    return np.vstack([upper, lower])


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
    is_symmetric = np.abs(small - small.T).max() <= NOISE * np.abs(small).max()
    values, vectors = np.linalg.eigh(small) if is_symmetric else np.linalg.eig(small)
    preference = np.isreal(values) * (1 + (values.real > 0))
    order = np.argsort(-np.abs(values) * (1 + 1e-8 * preference), kind="stable")
    return values[order], vectors[:, order]
