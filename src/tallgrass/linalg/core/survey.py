"""The first pass over wide data: each column's mean and spread, and a random sketch of the rows."""

from functools import partial, reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tallgrass.data.block import Block
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.moments import measure_moments
from tallgrass.linalg.core.products import left_times
from tallgrass.linalg.core.shift import Shift, choose_origin
from tallgrass.linalg.core.small import Floats
from tallgrass.linalg.core.summarize import require_rows
from tallgrass.streams import stream


@record("linalg.Survey")
class Survey(NamedTuple):
    """The mean is origin + offset, and `squares` are about it. For a random Ω, ΩᵀX and Ωᵀ1 follow."""

    rows: int
    origin: Floats
    offset: Floats
    squares: Floats
    sketch: Floats
    sketched_ones: Floats

    @property
    def mean(self) -> Floats:
        return self.origin + self.offset


def survey(run: Run, table: Table, sketch_rows: int, seed: int) -> Survey:
    found = run.fold("survey", table, partial(_survey_block, sketch_rows, seed), _merge)
    require_rows(table, 0 if found is None else found.rows)
    assert found is not None
    with np.errstate(all="ignore"):
        total = found.squares.sum() + found.rows * found.mean @ found.mean
    if not total < 1e300 or (total < 1e-280 and found.sketch.any()):
        raise InputError(
            f"The values of {table.label} are too large or too small to square in float64. "
            'Rescale them, or pass method="exact".'
        )
    return found


@np.errstate(all="ignore")
def _survey_block(sketch_rows: int, seed: int, block: Block) -> Survey | None:
    random = stream(seed, "sketch", block.start)
    batches = block.batches()
    first = next(batches, None)
    if first is None:
        return None
    shift = Shift(np.zeros(block.width) if sparse.issparse(first) else choose_origin(first))

    def survey_batch(batch: Batch) -> Survey:
        rows = batch if sparse.issparse(batch) else shift(batch)
        offset, squares = _sparse_moments(rows) if sparse.issparse(rows) else _dense_moments(rows)
        # Uniform numbers sketch as well as normal ones, and are several times quicker to draw.
        mixing = random.random((sketch_rows, rows.shape[0])) - 0.5
        sketch = left_times(mixing, rows)
        return Survey(rows.shape[0], shift.origin, offset, squares, sketch, mixing.sum(axis=1))

    whole = reduce(_combine, map(survey_batch, chain([first], batches)))
    return (
        whole._replace(sketch=whole.sketch + np.outer(whole.sketched_ones, whole.origin))
        if shift.moves
        else whole
    )


def _dense_moments(rows: Floats) -> tuple[Floats, Floats]:
    mean = np.ones(len(rows)) @ rows / len(rows)
    return mean, np.maximum(np.einsum("ij,ij->j", rows, rows) - len(rows) * mean**2, 0)


def _sparse_moments(rows: Batch) -> tuple[Floats, Floats]:
    found = measure_moments(rows)
    return found.mean, found.spread**2


def _merge(a: Survey | None, b: Survey | None) -> Survey | None:
    return _combine(a, b) if a and b else a or b


@np.errstate(all="ignore")
def _combine(a: Survey, b: Survey) -> Survey:
    rows = a.rows + b.rows
    gap = (b.origin - a.origin) + (b.offset - a.offset)
    offset = a.offset + gap * (b.rows / rows)
    squares = a.squares + b.squares + gap**2 * (a.rows * b.rows / rows)
    return Survey(rows, a.origin, offset, squares, a.sketch + b.sketch, a.sketched_ones + b.sketched_ones)
