"""Tall orthonormal factors, Q and U, as a small recipe that turns each row of A into its row of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack, solve_triangular

from tallgrass.data.block import Block, RowMap
from tallgrass.data.dask_array import da
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.results import RowField, origin_of, record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.small import Floats

# The loss of orthogonality up to which no second pass is made.
_ACCEPTED_LOSS = 1e-12
# A multiple of the heights that BLAS kernels work in.
_TILE_ROWS = 96


@record("linalg.Basis")
class Basis(NamedTuple):
    """The matrix (A @ first) @ second, plus `head` on its top rows. `second` may be absent.

    The two products stay apart, because `second` corrects the rounding errors of the first.
    `head` holds the directions that A lacks, which no function of its rows can give.
    """

    first: Floats
    second: Floats | None
    head: Floats

    def rows(self, batch: Batch) -> Any:
        """The rows that go with these rows of A, but for the head."""
        if self.second is None:
            return batch @ self.first
        return _repeatable_product(batch, self.first) @ self.second

    def times(self, matrix: Floats) -> Basis:
        if self.second is None:
            return Basis(self.first @ matrix, None, self.head @ matrix)
        return Basis(self.first, self.second @ matrix, self.head @ matrix)


def find_orthonormal_basis(
    run: Run, a: Table, first: Floats, count: int, loss: float
) -> tuple[Basis, Floats]:
    """W with `count` orthonormal columns, and an upper triangular C with A @ first = W C.

    A @ first is orthonormal but for an error of about `loss`. Where that matters, a second pass measures
    its Gram matrix: Cholesky QR, which is exact to rounding on columns that are nearly orthonormal.
    """
    given = first.shape[1]
    if given == count and loss <= _ACCEPTED_LOSS:
        return Basis(first, None, np.zeros((0, count))), np.eye(count)
    gram, top = run.fold("orthogonalize", a, partial(_measure, first, count), partial(_merge, count))
    factor = _leading_cholesky(gram)
    rank = len(factor)
    second, weights = np.zeros((given, count)), np.zeros((count, given))
    second[:rank, :rank] = solve_triangular(factor, np.eye(rank))
    weights[:rank, :rank] = factor
    head = np.zeros((count if rank < count else 0, count))
    if rank < count:
        # A vector that is zero below the top rows need only be orthogonal to the top rows of the others.
        head[:, rank:] = np.linalg.qr(top @ second[:, :rank], mode="complete").Q[:, rank:]
    return Basis(first, second, head), weights


def _repeatable_product(batch: Batch, matrix: Floats) -> Any:
    """Each row's rounding is the same however the rows are cut into batches, since BLAS sees equal tiles."""
    if sparse.issparse(batch):
        return batch @ matrix
    height, width = batch.shape
    tiles = np.zeros((-(-height // _TILE_ROWS), _TILE_ROWS, width))
    tiles.reshape(-1, width)[:height] = batch
    product = tiles @ np.ascontiguousarray(matrix)
    return product.reshape(len(tiles) * _TILE_ROWS, matrix.shape[1])[:height]


def _measure(first: Floats, count: int, block: Block) -> tuple[Floats, Floats]:
    given = first.shape[1]
    measured: tuple[Floats, Floats] = np.zeros((given, given)), np.zeros((0, given))
    for batch in block.batches():
        rows = _repeatable_product(batch, first)
        measured = _merge(count, measured, (rows.T @ rows, rows))
    return measured


def _merge(count: int, a: tuple[Floats, Floats], b: tuple[Floats, Floats]) -> tuple[Floats, Floats]:
    top = a[1] if len(a[1]) == count else np.vstack([a[1], b[1][: count - len(a[1])]])
    return a[0] + b[0], top


def _leading_cholesky(gram: Floats) -> Floats:
    """The factor of the columns before the first that proves to be mere rounding error."""
    if not len(gram):
        return gram
    factor, failed_at = lapack.dpotrf(gram)
    pivots = np.diag(factor)[: failed_at - 1 if failed_at else None]
    rank = int(np.cumprod(pivots > 0.1).sum())
    return np.asarray(factor[:rank, :rank])


class _BasisRows(RowMap):
    """Adds the head when the field is stored."""

    head: Floats

    def __call__(self, block: Block) -> Floats:
        return _with_head(super().__call__(block), block.start, self.head)


class _BasisField(RowField):
    """Adds the head when the field is computed lazily."""

    def __get__(self, result: Any, owner: type) -> Any:
        rows = super().__get__(result, owner)
        if result is None or not len(result.basis.head) or self.name in origin_of(result).kept:
            return rows
        starts = da.from_array(np.cumsum([0, *rows.chunks[0][:-1]])[:, None], chunks=1)
        add = partial(_with_head, head=result.basis.head)
        return da.map_blocks(add, rows, starts, chunks=rows.chunks, meta=rows._meta)


def basis_field(dim: str) -> Callable[[Callable[[Any], RowMap]], RowField]:
    """`per_row`, for a method that returns `basis_rows(self.basis)`."""
    return lambda row_map: _BasisField(row_map, (dim,), always_kept=False)


def basis_rows(basis: Basis, dtype: str = "float64") -> RowMap:
    rows = _BasisRows(basis.rows, (basis.head.shape[1],), dtype)
    rows.head = basis.head
    return rows


def _with_head(rows: Floats, start: Any, head: Floats) -> Floats:
    part = head[np.asarray(start).item() :][: len(rows)]
    return np.vstack([rows[: len(part)] + part, rows[len(part) :]], dtype=rows.dtype) if len(part) else rows
