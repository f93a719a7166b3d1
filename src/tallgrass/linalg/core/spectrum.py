"""What `svd` and `pca` share: the leading singular values and vectors, by the cheaper of two methods."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from scipy import linalg

from tallgrass.arguments import check_not_negative, whole_number
from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost, MemoryRequired
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.choice import choose_width, count_vectors, estimate_exact, estimate_passes
from tallgrass.linalg.core.moments import Moments, sum_gram
from tallgrass.linalg.core.operators import (
    Standardized,
    TableOperator,
    estimate_search_cost,
    join_for_products,
)
from tallgrass.linalg.core.shift import split_means
from tallgrass.linalg.core.small import (
    EPS,
    NOISE,
    Floats,
    column_norms,
    fix_signs,
    norm,
    orthonormalize,
    pad_rows,
)
from tallgrass.linalg.core.summarize import estimate_summary_cost, gather_rows, summarize, summary_fits
from tallgrass.linalg.core.summary import Summary
from tallgrass.linalg.core.survey import Survey, survey
from tallgrass.linalg.core.triplets import Triplets, find_triplets

Method = Literal["auto", "exact", "randomized"]
Columns = Literal["raw", "centred", "standardized"]

MAX_ITER = 1000
_FIRST_GUESS = 20
# Pure noise takes so many times the usual passes.
_MOST_PATIENCE = 4.5
# A search that gives way must not be refused for the memory of the exact method.
_MOST_SWITCHED_ENTRIES = 3200**2

_Prepare = Callable[[Summary | Survey | Moments, Floats], Standardized]


class Spectrum(NamedTuple):
    """k triplets of `matrix`. `total` is its Frobenius norm, and the errors are norms of the rest.

    `next_residual` is that of the triplet after the last.
    """

    method: str
    matrix: Standardized
    rows: int
    triplets: Triplets
    converged: bool
    total: float
    frobenius_error: float
    spectral_error: float
    next_residual: float = np.inf


class Solver(NamedTuple):
    """`k` is a count, None for all, or below 1 the share of the sum of squares to reach.

    The search gives way to the exact method if it expects to need more passes than its `patience`.
    """

    is_exact: bool
    k: float | None
    tol: float
    seed: int
    max_iter: int
    patience: float = np.inf

    def cost(self, a: Table) -> Cost:
        count = min(a.rows, a.width) if self.k is None else int(self.k) or _FIRST_GUESS
        if self.is_exact:
            return estimate_summary_cost(a)._replace(row=8 * count).more(0, _tries_gram(a, self.k))
        vectors = count_vectors(count, a.width)
        cost = estimate_search_cost(a, vectors, choose_width(a, vectors), 1 + self.max_iter)
        cost = cost._replace(row=8 * count, needs=(_find_need(cost.memory, vectors, a),)).more(1, 0)
        return (
            cost._replace(memory=max(cost.memory, estimate_summary_cost(a).memory))
            if self.patience < np.inf
            else cost
        )

    def solve(self, run: Run, a: Table, columns: Columns, weights: Floats | None = None) -> Spectrum:
        """`weights` multiply the squares in each column."""
        k, tol, patience, prepare = (
            self.k,
            self.tol,
            self.patience,
            partial(_standardize, a, columns, weights),
        )
        if k is not None and k >= 1:
            check_at_most(int(k), min(a.rows, a.width), a)
        if self.is_exact:
            return _solve_directly(run, a, columns, prepare, k, 0)
        if k is None or k >= 1:
            found = _solve_by_krylov(run, a, columns, prepare, self)
            gave_way = patience < np.inf and not found.converged
            return _solve_directly(run, a, columns, prepare, k, found.triplets.passes) if gave_way else found
        count = _FIRST_GUESS
        while True:
            guess = self._replace(k=count if count < min(a.rows, a.width) else None)
            found = _solve_by_krylov(run, a, columns, prepare, guess)
            needed = _count_for_share(k, found.triplets.values, found.total)
            if needed <= count or count >= min(found.rows, a.width):
                return _cut(found, min(needed, found.rows, a.width), tol)
            count *= 2


def choose_solver(a: Table, k: float | None, method: Method, tol: float, seed: int, max_iter: int) -> Solver:
    whole_number("max_iter", max_iter)
    check_not_negative("tol", tol)
    if k is not None and k >= 1:
        check_at_most(int(k), a.width if a.pending else min(a.rows, a.width), a)
    if method != "auto":
        return Solver(method == "exact", k, tol, seed, max_iter)
    outline = a.outline()
    if k is None or not summary_fits(outline):
        return Solver(k is None, k, tol, seed, max_iter)
    if k < 1:
        return Solver(True, k, tol, seed, max_iter)
    count = count_vectors(int(k), a.width)
    width, by_gram = choose_width(outline, count), _is_few(k, outline.rows, a.width)
    price = estimate_exact(outline, count, width, by_gram and (a.sparse or outline.rows < a.width))
    # Under the usual passes, a search could gain less than it would lose by giving way.
    usual = 1 + estimate_passes(count, width)
    can_switch = (
        min(outline.rows, a.width) * a.width <= _MOST_SWITCHED_ENTRIES and price < _MOST_PATIENCE * usual
    )
    return Solver(price < usual, k, tol, seed, max_iter, price if can_switch else np.inf)


def check_at_most(k: int, most: int, table: Table) -> None:
    if most and k > most:
        raise InputError(f"k is {k:,}, but {table.label} has only {most:,} to find. Pass a smaller k.")


def explain_unconverged(passes: int, values: Floats, residual_norms: Floats) -> str:
    worst = np.max(residual_norms / np.maximum(values, NOISE * values[0]))
    return (
        f"After {passes} passes, the largest residual is still {worst:.1e} of its singular value. "
        "The values near the k-th lie close together. Pass a larger tol, or a larger max_iter to carry on."
    )


def _solve_directly(
    run: Run, a: Table, columns: Columns, prepare: _Prepare, k: float | None, earlier: int
) -> Spectrum:
    """After so many `earlier` passes."""
    tries_gram = _tries_gram(a, k)
    found = _solve_by_gram(run, a, columns, prepare, int(k or 0)) if tries_gram else None
    passes = earlier + 1 + (tries_gram and found is None)
    found = found or _solve_by_factor(run, a, columns, prepare, k)
    return found._replace(triplets=found.triplets._replace(passes=passes))


def _solve_by_factor(run: Run, a: Table, columns: Columns, prepare: _Prepare, k: float | None) -> Spectrum:
    summary = gather_rows(run, a) if a.rows < a.width else summarize(run, a)
    most = min(summary.rows, a.width)
    matrix = prepare(summary, column_norms(summary.r))
    if columns == "raw":
        r = summary.r + summary.mean if a.rows < a.width else summary.uncentred()
    else:
        r = (summary.r if len(summary.r) >= most else pad_rows(summary.r, most)) / matrix.scale
    total = norm(r)
    u, values, vt = _find_leading_few(r, total, k) or np.linalg.svd(r, full_matrices=False)
    triplets = Triplets(values, vt.T, column_norms(r.T @ u - vt.T * values), 1)
    beyond = (
        total * np.sqrt(max(0.0, 1 - np.sum((values / total) ** 2))) if len(values) < min(r.shape) else 0.0
    )
    count = most if k is None else int(k) if k >= 1 else min(most, _count_for_share(k, values, total))
    check_at_most(count, most, a)
    return _cut(Spectrum("exact", matrix, summary.rows, triplets, True, total, beyond, 0.0), count, np.inf)


def _is_few(k: float | None, rows: int, width: int) -> bool:
    return k is not None and 1 <= k < min(rows, width) / 8 and min(rows, width) >= 256


def _tries_gram(a: Table, k: float | None) -> bool:
    return a.sparse and a.rows >= a.width and _is_few(k, a.rows, a.width)


@np.errstate(all="ignore")
def _solve_by_gram(run: Run, a: Table, columns: Columns, prepare: _Prepare, k: int) -> Spectrum | None:
    """None where squaring and centring would leave the k-th value fewer than ten digits."""
    moments, gram = sum_gram(run, a)
    matrix = prepare(moments, moments.spread)
    size = float(np.diag(gram) @ matrix.scale**-2)
    if not 1e-200 < size < 1e200 or (np.diag(gram)[moments.nonzero > 0] < 1e-280).any() or moments.rows <= k:
        return None
    gram -= np.outer(moments.rows * (centre := matrix.origin + matrix.offset), centre)
    gram /= matrix.scale
    gram /= matrix.scale[:, None]
    squares, v = linalg.eigh(gram, subset_by_index=(a.width - k - 1, a.width - 1), check_finite=False)
    if squares[0] < 1e-6 * size:
        return None
    values, v = np.sqrt(squares[::-1]), np.ascontiguousarray(v[:, ::-1])
    residual_norms = (column_norms(gram @ v - v * values**2) + 4 * EPS * size) / values
    total, beyond = np.sqrt(np.trace(gram)), np.sqrt(max(0.0, np.trace(gram) - squares.sum()))
    found = Spectrum(
        "exact", matrix, moments.rows, Triplets(values, v, residual_norms, 1), True, total, beyond, 0.0
    )
    return _cut(found, k, np.inf)


def _find_leading_few(r: Floats, total: float, k: float | None) -> tuple[Floats, Floats, Floats] | None:
    """From the smaller Gram matrix, several times sooner than by a whole SVD.

    None where squaring would cost them digits.
    """
    if k is None or not _is_few(k, *r.shape) or not 1e-100 < total < 1e100:
        return None
    tall, size = r if len(r) >= r.shape[1] else r.T, min(r.shape)
    squares, short = linalg.eigh(tall.T @ tall, subset_by_index=(size - int(k) - 1, size - 1))
    if squares[0] < 1e-4 * squares[-1]:
        return None
    values, short = np.sqrt(squares[::-1]), np.ascontiguousarray(short[:, ::-1])
    long = tall @ short / values
    return (long, values, short.T) if tall is r else (short, values, long.T)


def _find_need(size: int, vectors: int, a: Table) -> MemoryRequired:
    return MemoryRequired(
        size, f"A search for {vectors:,} vectors of {a.width:,} entries", "pass a smaller k"
    )


def _solve_by_krylov(run: Run, a: Table, columns: Columns, prepare: _Prepare, solver: Solver) -> Spectrum:
    _, k, tol, seed, max_iter, patience = solver
    vectors = count_vectors(max(1, min(a.rows, a.width)) if k is None else int(k), a.width)
    width = choose_width(a, vectors)
    cost = estimate_search_cost(a, vectors, width, max_iter)
    run.require_memory(_find_need(cost.memory, vectors, a))
    Run.inline().require_memory(_find_need(cost.held, vectors, a))  # The basis stays in this process.
    found = survey(run, join_for_products(a), width, seed)
    count = min(found.rows, a.width) if k is None else int(k)
    check_at_most(count, found.rows, a)
    matrix = prepare(found, np.sqrt(found.squares))
    raw = columns == "raw"
    sketch = found.sketch if raw else found.sketch - np.outer(found.sketched_ones, found.mean)
    squares = found.squares + found.rows * found.mean**2 if raw else found.squares
    total = norm(np.sqrt(squares) / matrix.scale)

    if total:
        operator = TableOperator(run, a, matrix._replace(scale=matrix.scale * total))
        start = orthonormalize((sketch / matrix.scale).T)
        best = find_triplets(run, operator, start, count, vectors, tol, max_iter, patience)
    else:
        best = Triplets(np.zeros(vectors), np.eye(a.width, vectors), np.zeros(vectors), 0)
    triplets = Triplets(best.values * total, best.vectors, best.residual_norms * total, best.passes + 1)
    unseen = 1 - float(best.values @ best.values)
    beyond = total * np.sqrt(unseen) if unseen > NOISE else 0.0
    return _cut(Spectrum("randomized", matrix, found.rows, triplets, False, total, beyond, 0.0), count, tol)


def _standardize(
    a: Table, columns: Columns, weights: Floats | None, moments: Summary | Survey | Moments, spreads: Floats
) -> Standardized:
    """`spreads` are the norms of the centred columns."""
    plain = Standardized.unchanged(a.width)
    if columns == "raw":
        return plain
    if moments.rows < 2:
        raise InputError(f"{a.label} has one row, and a variance needs at least two.")
    deviations = spreads / np.sqrt(moments.rows - 1)
    # A column that is constant but for rounding is left unscaled, or its noise would become a component.
    varies = deviations > 4 * EPS * np.abs(moments.mean)
    scale = np.where(varies, deviations, 1.0) if columns == "standardized" else plain.scale
    if weights is not None:
        with np.errstate(divide="ignore"):
            scale = scale / np.sqrt(weights)
    if a.sparse:
        return Standardized(*split_means(moments.origin, moments.offset, deviations), scale)
    if (np.abs(moments.mean) <= 2 * deviations).all():
        return Standardized(plain.origin, moments.mean, scale)
    return Standardized(moments.origin, moments.offset, scale)


def _count_for_share(share: float, values: Floats, total: float) -> int:
    """One more than there are values, if they fall short."""
    return 1 + int(np.count_nonzero(np.cumsum((values / total) ** 2) < share - NOISE)) if total else 1


def _cut(found: Spectrum, k: int, tol: float) -> Spectrum:
    """Keep k triplets, and count the rest as error."""
    values, vectors, residual_norms, passes = found.triplets
    values = np.where(values > NOISE * values[0], values, 0.0)
    return found._replace(
        triplets=Triplets(values[:k], fix_signs(vectors[:, :k]), residual_norms[:k], passes),
        converged=found.converged or found.triplets.find_excess(k, tol) <= 1,
        frobenius_error=norm(np.append(values[k:], found.frobenius_error)),
        spectral_error=float(values[k]) if k < len(values) else found.spectral_error,
        next_residual=float(residual_norms[k]) if k < len(values) else np.inf,
    )
