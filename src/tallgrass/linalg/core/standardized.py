"""Passes over B = (X - mean) / scale that never form B, so that sparse rows stay sparse."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tallgrass.data.block import Block, panel_rows
from tallgrass.data.source import Panel
from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost
from tallgrass.linalg.core.shift import Shift
from tallgrass.linalg.core.small import Floats, left_times, times
from tallgrass.store.records import record


@record
class Standardized(NamedTuple):
    """B = (X - origin - offset) / scale.

    The origin is subtracted from the rows, which keeps their digits; the offset only from the products.
    """

    origin: Floats
    offset: Floats
    scale: Floats

    def times(self, matrix: Floats, panel: Panel) -> Floats:
        """These rows of B @ matrix."""
        weights = matrix / self.scale[:, None]
        if sparse.issparse(panel):
            return np.asarray(panel @ weights - (self.origin + self.offset) @ weights)
        return np.asarray(Shift(self.origin)(panel) @ weights - self.offset @ weights)

    def gram_times(self, basis: Floats, block: Block) -> Floats:
        """This block's part of BᵀB @ basis."""
        product, totals = np.zeros(basis.T.shape), np.zeros(basis.shape[1])
        for rows, image in self._images(basis, block):
            product += left_times(image.T, rows)
            totals += image.sum(axis=0)
        return ((product - np.outer(totals, self.offset)) / self.scale).T

    def factor(self, basis: Floats, block: Block) -> "Factored":
        """This block's part of B @ basis = Q R, as R and QᵀB. Unlike BᵀB, it squares no value."""
        count = basis.shape[1]
        r, product, totals = np.zeros((count, count)), np.zeros(basis.T.shape), np.zeros(count)
        for rows, image in self._images(basis, block):
            q, r = np.linalg.qr(np.vstack([r, image]))
            old, new = q[:count].T, q[count:].T
            product = old @ product + new @ rows
            totals = old @ totals + new.sum(axis=1)
        return Factored(r, (product - np.outer(totals, self.offset)) / self.scale)

    def _images(self, basis: Floats, block: Block) -> Iterator[tuple[Panel, Floats]]:
        weights = np.ascontiguousarray(basis / self.scale[:, None])
        centre = self.offset @ weights
        shift = Shift(self.origin)
        for panel in block.panels():
            rows = panel.astype(np.float64, copy=False) if sparse.issparse(panel) else shift(panel)
            yield rows, times(rows, weights) - centre


def products_cost(a: Table, vectors: int, most_passes: int) -> Cost:
    """Of passes that multiply by so many vectors. A sparse block's product is made whole."""
    rows = a.longest_block if a.sparse else panel_rows(a.width)
    return Cost(
        (1, most_passes),
        8 * vectors * (12 * a.width + 4 * rows) + 4 * a.sparse * a.held_bytes,
        8 * vectors * a.width,
    )


def unchanged_columns(width: int) -> Standardized:
    return Standardized(np.zeros(width), np.zeros(width), np.ones(width))


@record
class Factored(NamedTuple):
    r: Floats
    projected: Floats


def merge_factored(a: Factored, b: Factored) -> Factored:
    q, r = np.linalg.qr(np.vstack([a.r, b.r]))
    return Factored(r, q.T @ np.vstack([a.projected, b.projected]))
