"""Matrices that are known by their products, which is all that the iterative solvers ask of them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from tallgrass.data.block import Block, batch_rows
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.eigensolver import count_basis_vectors
from tallgrass.linalg.core.products import LeftProduct, SparseGram, left_times, times
from tallgrass.linalg.core.shift import Shift
from tallgrass.linalg.core.small import Floats, stack_rows

_CACHED_ENTRIES, _LEAST_CACHED_ROWS = 1 << 16, 128
# A sparse block's sums have an entry for each column, and are worth it for so many bytes of rows each.
_BYTES_A_COLUMN = 200

# Gives a block's batches of a matrix, unchecked, each with whatever else is known of its rows.
Reader = Callable[[Block], Iterator[tuple[Batch, Any]]]
# From those rows of a product and that knowledge: a matrix with as many rows, and totals to add up.
Respond = Callable[[Floats, Any], tuple[Floats, Any]]
# Sums that may be padded, the totals, and how many columns count. None where there are no rows.
_Products = tuple[Floats, Any, int] | None


class Operator(Protocol):
    """A table, a graph's adjacency matrix, or a matrix in this process."""

    def matmat(self, x: Floats) -> Floats:
        """A x."""

    def gram(self, x: Floats) -> Floats:
        """AᵀA x."""


class MatrixOperator(NamedTuple):
    """Of anything that has `@` and `.T`, as an array or a SciPy LinearOperator does."""

    matrix: Any

    def matmat(self, x: Floats) -> Floats:
        # A user's function may change what it is given.
        return np.array(self.matrix @ x.copy(), np.float64)

    def gram(self, x: Floats) -> Floats:
        return np.array(self.matrix.T @ self.matmat(x), np.float64)


@record("linalg.Standardized")
class Standardized(NamedTuple):
    """B = (X - origin - offset) / scale, which is never formed, so that sparse rows stay sparse.

    The origin is subtracted from the rows, which keeps their digits; the offset only from the products.
    """

    origin: Floats
    offset: Floats
    scale: Floats

    @classmethod
    def unchanged(cls, width: int) -> "Standardized":
        return cls(np.zeros(width), np.zeros(width), np.ones(width))

    def times(self, matrix: Floats, batch: Batch) -> Floats:
        """These rows of B @ matrix."""
        weights = matrix / self.scale[:, None]
        if not sparse.issparse(batch):
            return np.asarray(Shift(self.origin)(batch) @ weights - self.offset @ weights)
        # After a fit to dense rows, every column may have an origin, which would fill these.
        origin = self.origin * (2 * np.bincount(batch.indices, minlength=len(weights)) > batch.shape[0])
        return np.asarray(
            times(Shift(origin)(batch), weights) - (self.origin - origin + self.offset) @ weights
        )


@record("linalg.Factored")
class Factored(NamedTuple):
    """B x = Q R, as R and QᵀB."""

    r: Floats
    projected: Floats


class TableOperator:
    """The table, or what is `read` of it, with its `columns` standardised. Each product is one pass."""

    def __init__(
        self, run: Run, table: Table, columns: Standardized | None = None, read: Reader | None = None
    ) -> None:
        self._run, self._table = run, table if read else join_for_products(table)
        self._read = read or _read_for_cache
        self._columns = columns or Standardized.unchanged(table.width)

    def matmat(self, x: Floats) -> Floats:
        return self._run.fold("multiply", self._table, partial(_multiply_block, self._columns, x), stack_rows)

    def gram(self, x: Floats) -> Floats:
        if not self._table.sparse:
            return self.sum_products(x, _respond_with_image)[0]
        weights = x / self._columns.scale[:, None]
        leaf = partial(
            _sum_sparse_gram, self._columns.origin, SparseGram(weights, self._columns.offset @ weights)
        )
        return self._standardize(self._run.fold("products", self._table, leaf, np.add))

    def sum_products(self, x: Floats, respond: Respond, among: Any = None) -> tuple[Floats, Any]:
        """Bᵀ respond(B x), and the sum of its totals. x may have rows only for the columns `among`."""
        origin, offset, scale = self._columns
        chosen = slice(None) if among is None else among
        weights = np.ascontiguousarray(x / scale[chosen, None])
        leaf = partial(_sum_products, self._read, origin, among, weights, offset[chosen] @ weights, respond)
        found = self._run.fold("products", self._table, leaf, _add_products)
        if found is None:
            return np.zeros((len(scale), x.shape[1])), 0.0
        return self._standardize(found[0][:, : found[2]]), found[1]

    def factor(self, x: Floats) -> Factored:
        """Unlike `gram`, it squares no value."""
        return self._run.fold(
            "factor", self._table, partial(_factor_block, self._columns, x), _merge_factored
        )

    def _standardize(self, sums: Floats) -> Floats:
        """From the products with the rows as they are, and in a last row those with a column of ones."""
        _, offset, scale = self._columns
        product = sums[:-1] - np.outer(offset, sums[-1]) if offset.any() else sums[:-1]
        return product / scale[:, None]


def join_for_products(table: Table) -> Table:
    if not table.sparse or table.graph():
        return table
    joined = table.joined(_BYTES_A_COLUMN * table.width // max(1, table.longest_block * table.row_bytes))
    return joined if joined.held_bytes <= max(table.held_bytes, _BYTES_A_COLUMN * table.width) else table


def estimate_search_cost(a: Table, count: int, width: int, most_passes: int) -> Cost:
    """Of a search for so many vectors, by blocks of that width."""
    return Cost(
        (1, most_passes),
        8 * width * (8 * a.width + 4 * batch_rows(a.width)) + 4 * a.sparse * a.held_bytes,
        8 * count * a.width,
        held=8 * a.width * (count_basis_vectors(a.width, count, width) + 2 * count + 8 * width),
    )


def _multiply_block(columns: Standardized, x: Floats, block: Block) -> Floats:
    return np.vstack([x[:0], *(image for _, image in _find_images(columns, x, block))])


def _find_images(columns: Standardized, x: Floats, block: Block) -> Any:
    """Each batch less the origin, with its rows of B x."""
    weights, shift = np.ascontiguousarray(x / columns.scale[:, None]), Shift(columns.origin)
    centre = columns.offset @ weights
    for batch in block.batches():
        rows = shift(batch)
        yield rows, times(rows, weights) - centre


def _read_for_cache(block: Block) -> Iterator[tuple[Batch, Any]]:
    """Each batch is used twice, so it is small enough to stay in the cache meanwhile."""
    return block.split(0, max(_LEAST_CACHED_ROWS, _CACHED_ENTRIES // block.width))


def _respond_with_image(image: Floats, _: Any) -> tuple[Floats, float]:
    return image, 0.0


@np.errstate(all="ignore")
def _sum_products(
    read: Reader, origin: Floats, among: Any, weights: Floats, centre: Floats, respond: Respond, block: Block
) -> _Products:
    product, totals, shift = None, 0.0, Shift(origin)
    for batch, rest in read(block):
        rows = shift(batch).astype(np.float64, copy=False)
        responses, own = respond(times(rows if among is None else rows[:, among], weights) - centre, rest)
        product = product or LeftProduct(len(origin), responses.shape[1], sparse.issparse(rows))
        product.add(rows, responses)
        totals += own
    if product is None:
        return None
    block.require_finite(product.sums.sum())
    return product.sums, totals, product.count


def _add_products(a: _Products, b: _Products) -> _Products:
    return (a[0] + b[0], a[1] + b[1], a[2]) if a and b else a or b


def _sum_sparse_gram(origin: Floats, gram: SparseGram, block: Block) -> Floats:
    return gram.sum_over(map(Shift(origin), block.batches()))


def _factor_block(columns: Standardized, x: Floats, block: Block) -> Factored:
    count = x.shape[1]
    r, product, totals = np.zeros((count, count)), np.zeros(x.T.shape), np.zeros(count)
    for rows, image in _find_images(columns, x, block):
        q, r = np.linalg.qr(np.vstack([r, image]))
        old, new = q[:count].T, q[count:].T
        product = old @ product + left_times(new, rows)
        totals = old @ totals + new.sum(axis=1)
    return Factored(r, (product - np.outer(totals, columns.offset)) / columns.scale)


def _merge_factored(a: Factored, b: Factored) -> Factored:
    q, r = np.linalg.qr(np.vstack([a.r, b.r]))
    return Factored(r, q.T @ np.vstack([a.projected, b.projected]))
