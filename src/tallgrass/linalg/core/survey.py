"""The first pass over wide data: each column's mean and spread, and a random sketch of the rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tallgrass.data.block import Block
from tallgrass.data.source import Batch, canonical
from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.operators import Reader
from tallgrass.linalg.core.products import left_times
from tallgrass.linalg.core.shift import Shift, choose_origin, find_central_point
from tallgrass.linalg.core.small import EPS, Floats
from tallgrass.linalg.core.summarize import require_rows
from tallgrass.streams import stream

# From a batch and what was read with it: its rows' weights, and totals to add up.
Weigh = Callable[[Batch, Any], tuple[Floats, Any]]


@record("linalg.Survey")
class Survey(NamedTuple):
    """The mean is origin + offset, and `squares` are about it. For a random Ω, ΩᵀX and Ωᵀ1 follow.

    With weights, `rows` is their sum.
    """

    rows: Any
    origin: Floats
    offset: Floats
    squares: Floats
    sketch: Floats
    sketched_ones: Floats
    totals: Any = 0.0

    @property
    def mean(self) -> Floats:
        return self.origin + self.offset

    def find_squares(self, is_centred: bool) -> Floats:
        """About the mean, where a column that is constant but for rounding has 0, or else about 0."""
        level: Floats = self.rows * self.mean**2
        return self.squares * (self.squares > (4 * EPS) ** 2 * level) if is_centred else self.squares + level


def survey(
    run: Run,
    table: Table,
    sketch_rows: int = 0,
    seed: int = 0,
    read: Reader | None = None,
    weigh: Weigh | None = None,
) -> Survey:
    found = run.fold("survey", table, partial(_survey_block, sketch_rows, seed, read, weigh), _merge)
    require_rows(table, 0 if found is None else found.rows)
    assert found is not None
    with np.errstate(all="ignore"):
        total = found.squares.sum() + found.rows * found.mean @ found.mean
    if not total < 1e300 or (total < 1e-280 and (found.sketch.any() or found.mean.any())):
        raise InputError(
            f"The values of {table.label} are too large or too small to square in float64. "
            'Rescale them, or pass method="exact".'
        )
    return found


@np.errstate(all="ignore")
def _survey_block(
    sketch_rows: int, seed: int, read: Reader | None, weigh: Weigh | None, block: Block
) -> Survey | None:
    random, shift, whole = stream(seed, "sketch", block.start), None, None
    for batch, rest in read(block) if read else block.split(0):
        is_sparse, (count, width) = sparse.issparse(batch), batch.shape
        shift = shift or Shift(np.zeros(width) if is_sparse else choose_origin(batch))
        rows = shift(batch)
        weights, totals = weigh(batch, rest) if weigh else (None, 0.0)
        columns = (
            measure_sparse(rows, weights) if is_sparse else (shift.origin, *_measure_dense(rows, weights))
        )
        # Uniform numbers sketch as well as normal ones, and are several times quicker to draw.
        mixing = random.random((sketch_rows, count)) - 0.5
        sketch = left_times(mixing, rows) if sketch_rows else np.zeros((0, width))
        weight = count if weights is None else float(weights.sum())
        whole = _merge(whole, Survey(weight, *columns, sketch, mixing.sum(axis=1), totals))
    if whole is None:
        return None
    block.require_finite(whole.offset, whole.squares)
    if shift and shift.moves:
        return whole._replace(sketch=whole.sketch + np.outer(whole.sketched_ones, shift.origin))
    return whole


def _measure_dense(rows: Floats, weights: Floats | None) -> tuple[Floats, Floats]:
    """The means, and the squares about them."""
    squares = np.einsum("ij,ij->j", rows, rows if weights is None else rows * weights[:, None])
    weights = np.ones(len(rows)) if weights is None else weights
    mean = weights @ rows / weights.sum()
    return mean, np.maximum(squares - weights.sum() * mean**2, 0)


def measure_sparse(rows: Batch, weights: Floats | None) -> tuple[Floats, Floats, Floats]:
    """An origin, the means less that, and the squares about them."""
    rows, weights = canonical(rows), np.ones(rows.shape[0]) if weights is None else weights
    squared = sparse.csr_array((np.square(rows.data, dtype=float), rows.indices, rows.indptr), rows.shape)
    mean, about_zero = weights @ rows / weights.sum(), weights @ squared
    origin, squares = np.zeros(len(mean)), about_zero - weights.sum() * mean**2
    # Only a column with hardly any zeros can lie so far from 0 that this loses its digits.
    if len(far := np.flatnonzero(squares < 1e-3 * about_zero)):
        origin[far] = find_central_point(values := rows[:, far].toarray())
        mean[far], squares[far] = _measure_dense(values - origin[far], weights)
    return origin, mean, squares


def _merge(a: Survey | None, b: Survey | None) -> Survey | None:
    return _combine(a, b) if a and b else a or b


@np.errstate(all="ignore")
def _combine(a: Survey, b: Survey) -> Survey:
    rows = a.rows + b.rows
    gap = (b.origin - a.origin) + (b.offset - a.offset)
    offset = a.offset + gap * (b.rows / rows)
    squares = a.squares + b.squares + gap**2 * (a.rows * (b.rows / rows))
    sums = a.sketch + b.sketch, a.sketched_ones + b.sketched_ones, a.totals + b.totals
    return Survey(rows, a.origin, offset, squares, *sums)
