"""The fast way to a summary: Gram matrix and Cholesky, with a check that no digits were lost.

Cholesky of YᵀY has a relative error near ε‖R⁻¹‖², with R scaled to unit columns. So each column that
nearly depends on others is first replaced by its residual on them, Y = X T, with T estimated from the
first rows. Then R is that of chol(YᵀY) T⁻¹: Cholesky QR, preconditioned.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack, qr

from tallgrass.data.source import Batch
from tallgrass.linalg.core.products import add_upper_gram
from tallgrass.linalg.core.shift import Shift
from tallgrass.linalg.core.small import Floats, column_norms, nonzero
from tallgrass.linalg.core.summary import Summary, stack_factors

# The most that ‖R⁻¹‖ (Frobenius) may be: even the smallest singular value then keeps about 12 digits.
_INVERSE_LIMIT = 128.0
# The most by which rounding in X T, carried back through T⁻¹, may exceed rounding in X.
_GROWTH_LIMIT = 16.0
# Sums of squares outside this range have lost bits, or soon would.
_TINY, _HUGE = 1e-280, 1e300
# OpenBLAS multiplies without copying its operands where that takes under a million steps.
_NARROW, _SMALL_PRODUCT = 24, 900_000


class Preconditioner(NamedTuple):
    """T and its inverse. T differs from the identity only in the columns `weak`."""

    t: Floats
    inverse: Floats
    weak: NDArray[np.intp]

    def growth(self, norms: Floats) -> float:
        """The typical size of (rounding of X T) T⁻¹ over ε X, in the worst column, for X of these norms."""
        scaling = norms[:, None] / norms
        return float(np.sqrt((((self.t * scaling) ** 2).sum(axis=0) @ (self.inverse * scaling) ** 2).max()))


@np.errstate(all="ignore")
def precondition(r: Floats) -> Preconditioner:
    """The T for rows like those whose square factor is R. Pivoting keeps T itself well conditioned."""
    width = len(r)
    scales = nonzero(column_norms(r))
    pivoted, order = qr(r / scales, mode="r", pivoting=True, check_finite=False)
    pivots = np.diag(pivoted)
    unit = np.where(pivots[:, None] != 0, pivoted / pivots[:, None], np.eye(width))
    t = lapack.dtrtri(unit)[0]
    # Column j of R⁻¹ is t[:, j] / pivots[j]. Those left as they are share half of the limit.
    is_weak = 2 * np.sqrt(width) * column_norms(t) > _INVERSE_LIMIT * np.abs(pivots)
    is_weak &= pivoted.any(axis=0)
    t = np.where(is_weak, t, np.eye(width))
    restore = np.ix_(*2 * [np.argsort(order)])
    units = scales / scales[:, None]
    return Preconditioner(t[restore] * units, lapack.dtrtri(t)[0][restore] * units, np.sort(order[is_weak]))


class GramSum:
    """The running sums of Y and YᵀY, for Y = (X - origin) T."""

    def __init__(self, origin: Floats, preconditioner: Preconditioner | None = None) -> None:
        width = len(origin)
        self._shift = Shift(origin)
        self._preconditioner = preconditioner
        self._rows = 0
        self._sums = np.zeros(width)
        self._gram = np.zeros((width, width))
        self._product: Floats = np.empty((0, width))
        self._underflowed = False

    @np.errstate(all="ignore")
    def add(self, *parts: Batch) -> None:
        """Rows, given as groups of columns side by side."""
        if self._preconditioner is None and self._is_bordered(parts):
            self._add_bordered(
                *(np.ascontiguousarray(part, np.float64) for part in (parts[0], parts[1][:, 0]))
            )
            return
        rows = self._shift(*parts)
        if self._preconditioner is None:
            sums, gram = self._moments(rows)
        elif 3 * len(self._preconditioner.weak) > rows.shape[1]:
            if self._product.shape != rows.shape:
                self._product = np.empty(rows.shape)
            sums, gram = self._moments(np.matmul(rows, self._preconditioner.t, out=self._product))
        else:
            # Usually only the target is weak, and patching its row and column costs next to nothing.
            t, _, weak = self._preconditioner
            residuals = rows @ t[:, weak]
            sums, gram = self._moments(rows)
            gram[weak] = residuals.T @ rows
            gram[:, weak] = gram[weak].T
            sums[weak], gram[np.ix_(weak, weak)] = self._moments(residuals)
        self._rows += len(rows)
        self._sums += sums
        self._gram += gram

    @np.errstate(all="ignore")
    def add_sparse(self, batches: Iterable[Batch]) -> None:
        """All the rows, to a sum with no origin and no preconditioner."""
        for rows in batches:
            add_upper_gram(self._gram, rows)
            self._rows += rows.shape[0]
            self._sums += np.bincount(rows.indices, rows.data, rows.shape[1])
            self._underflowed |= bool((np.abs(rows.data[rows.data != 0]) < _TINY**0.5).any())
        self._gram = np.triu(self._gram) + np.triu(self._gram, 1).T

    @np.errstate(all="ignore")
    def summary(self) -> Summary | None:
        """The summary of the rows so far, or None if it might have lost digits."""
        r = self._factor()
        if r is None:
            return None
        offset = self._sums / self._rows
        if self._preconditioner:
            inverse = self._preconditioner.inverse
            offset, r = offset @ inverse, stack_factors(r[:0], r @ inverse)
            norms = np.hypot(column_norms(r), np.sqrt(self._rows) * offset)
            if not self._preconditioner.growth(nonzero(norms)) <= _GROWTH_LIMIT:
                return None
        return Summary(self._rows, self._shift.origin, offset, r)

    def _is_bordered(self, parts: tuple[Batch, ...]) -> bool:
        return len(parts) == 2 and parts[1].shape[1] == 1 and not self._shift.moves

    def _add_bordered(self, rows: Floats, last: Floats) -> None:
        """A matrix beside one target, as in least squares. Joining them would cost a fifth more."""
        sums, gram = self._moments(rows)
        border, square = last @ rows, last @ last
        self._underflowed |= bool(square < _TINY and last.any())
        self._rows += len(rows)
        self._sums[:-1] += sums
        self._sums[-1] += last.sum()
        self._gram[:-1, :-1] += gram
        self._gram[-1, :-1] += border
        self._gram[:-1, -1] += border
        self._gram[-1, -1] += square

    def _moments(self, rows: Floats) -> tuple[Floats, Floats]:
        gram = _narrow_gram(rows) if 1 < rows.shape[1] <= _NARROW else rows.T @ rows
        if gram.diagonal().min(initial=1) < _TINY and rows[:, gram.diagonal() < _TINY].any():
            self._underflowed = True
        return np.ones(len(rows)) @ rows, gram

    def _factor(self) -> Floats | None:
        squares = np.diag(self._gram)
        if self._underflowed or self._rows <= len(squares) or not squares.max() < _HUGE:
            return None
        # Scaling by the norms before centring makes the check cover the cancellation in centring too.
        scales = nonzero(np.sqrt(squares))
        means = self._sums / scales / np.sqrt(self._rows)
        centred = self._gram / scales / scales[:, None] - np.outer(means, means)
        constant = squares == 0
        centred[constant, constant] = 1
        r, failed = lapack.dpotrf(centred)
        if failed or not np.linalg.norm(lapack.dtrtri(r)[0]) <= _INVERSE_LIMIT:
            return None
        return np.asarray(r * np.where(constant, 0, scales))


def _narrow_gram(rows: Floats) -> Floats:
    """By small general products. Less its last row, since NumPy would see the symmetry and call syrk."""
    width = rows.shape[1]
    gram, step = np.zeros((width, width)), _SMALL_PRODUCT // width**2
    for first in range(0, len(rows), step):
        some = rows[first : first + step]
        gram[:-1] += some[:, :-1].T @ some
    gram[-1, :-1], gram[-1, -1] = gram[:-1, -1], rows[:, -1] @ rows[:, -1]
    return gram
