"""Passes over B = (X - mean) / scale that never form B, so that sparse rows stay sparse."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tallgrass.data.block import Block, batch_rows
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.products import add_sparse_product, in_lanes, left_times, times
from tallgrass.linalg.core.shift import Shift
from tallgrass.linalg.core.small import Floats

_CACHED_ENTRIES, _LEAST_CACHED_ROWS = 1 << 16, 128


@record("linalg.Standardized")
class Standardized(NamedTuple):
    """B = (X - origin - offset) / scale.

    The origin is subtracted from the rows, which keeps their digits; the offset only from the products.
    """

    origin: Floats
    offset: Floats
    scale: Floats

    def times(self, matrix: Floats, batch: Batch) -> Floats:
        """These rows of B @ matrix."""
        weights = matrix / self.scale[:, None]
        if sparse.issparse(batch):
            return np.asarray(times(batch, weights) - (self.origin + self.offset) @ weights)
        return np.asarray(Shift(self.origin)(batch) @ weights - self.offset @ weights)

    def gram_times(self, run: Run, a: Table, basis: Floats) -> Floats:
        """BᵀB @ basis, in one pass. Blocks give Xᵀ of the image, with its column sums as a last row."""
        count, weights = basis.shape[1], np.ascontiguousarray(basis / self.scale[:, None])
        leaf, centre = _sparse_gram_times if a.sparse else self._dense_gram_times, self.offset @ weights
        operand = in_lanes(a.width, count, weights) if a.sparse else weights
        sums: Floats = run.fold("products", a, partial(leaf, operand, centre), np.add)
        return (sums[:-1, :count] - np.outer(self.offset, sums[-1, :count])) / self.scale[:, None]

    @np.errstate(all="ignore")
    def _dense_gram_times(self, weights: Floats, centre: Floats, block: Block) -> Floats:
        """Each batch is used twice, so it is small enough to stay in the cache meanwhile."""
        product, totals, shift = np.zeros(weights.T.shape), np.zeros(len(centre)), Shift(self.origin)
        for parts in block.unchecked(max(_LEAST_CACHED_ROWS, _CACHED_ENTRIES // block.width)):
            rows = shift(*parts)
            image = rows @ weights - centre
            product += image.T @ rows
            totals += image.sum(axis=0)
        if not np.isfinite(product).all():
            deque(block.batches(), maxlen=0)  # It names any value that is not finite.
        return np.vstack([product.T, totals])

    def factor(self, basis: Floats, block: Block) -> "Factored":
        """This block's part of B @ basis = Q R, as R and QᵀB. Unlike BᵀB, it squares no value."""
        count = basis.shape[1]
        r, product, totals = np.zeros((count, count)), np.zeros(basis.T.shape), np.zeros(count)
        for rows, image in self._images(basis, block):
            q, r = np.linalg.qr(np.vstack([r, image]))
            old, new = q[:count].T, q[count:].T
            product = old @ product + left_times(new, rows)
            totals = old @ totals + new.sum(axis=1)
        return Factored(r, (product - np.outer(totals, self.offset)) / self.scale)

    def _images(self, basis: Floats, block: Block) -> Iterator[tuple[Batch, Floats]]:
        weights = np.ascontiguousarray(basis / self.scale[:, None])
        centre = self.offset @ weights
        shift = Shift(self.origin)
        for batch in block.batches():
            rows = batch if sparse.issparse(batch) else shift(batch)
            yield rows, times(rows, weights) - centre


def _sparse_gram_times(weights: Floats, centre: Floats, block: Block) -> Floats:
    # They may have lost their place in memory on the way to a worker.
    source = (
        in_lanes(len(weights), len(centre), weights[:, : len(centre)])
        if weights.ctypes.data % 64 or not weights.flags.writeable
        else weights
    )
    sums = in_lanes(block.width + 1, len(centre))
    for rows in block.batches():
        image = add_sparse_product(in_lanes(rows.shape[0], len(centre), -centre), rows, source)
        add_sparse_product(sums[:-1], rows, image, transposed=True)
        sums[-1] += image.sum(axis=0)
    return sums


def products_cost(a: Table, vectors: int, most_passes: int) -> Cost:
    """Of passes that multiply by so many vectors. A sparse block's product is made whole."""
    rows = a.longest_block if a.sparse else batch_rows(a.width)
    return Cost(
        (1, most_passes),
        8 * vectors * (12 * a.width + 4 * rows) + 4 * a.sparse * a.held_bytes,
        8 * vectors * a.width,
        held=min(1 << 28, (200 * vectors + 1300) * a.width),
    )


def unchanged_columns(width: int) -> Standardized:
    return Standardized(np.zeros(width), np.zeros(width), np.ones(width))


@record("linalg.Factored")
class Factored(NamedTuple):
    r: Floats
    projected: Floats


def merge_factored(a: Factored, b: Factored) -> Factored:
    q, r = np.linalg.qr(np.vstack([a.r, b.r]))
    return Factored(r, q.T @ np.vstack([a.projected, b.projected]))
