"""The Gram matrix of sparse rows, in one pass. Its sum needs no factoring, but squares the condition."""

from typing import NamedTuple

import numpy as np

from tallgrass.data.block import Block
from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.moments import Moments, merge_moments, moments_of
from tallgrass.linalg.core.products import add_upper_gram
from tallgrass.linalg.core.small import Floats
from tallgrass.linalg.core.summarize import require_rows, summary_need

# Each task makes a p x p matrix, so it takes at least so many rows for each column.
_ROWS_A_COLUMN = 16


@record("linalg.Scatter")
class Scatter(NamedTuple):
    """`upper` is the upper triangle of XᵀX, row by row."""

    moments: Moments | None
    upper: Floats


def scatter(run: Run, table: Table) -> tuple[Moments, Floats]:
    run.require_memory(summary_need(table, table.width))
    joined = table.joined(min(_ROWS_A_COLUMN * table.width // max(1, table.longest_block), table.blocks // 8))
    found = run.fold("scatter", joined if joined.held_bytes <= table.held_bytes else table, _of_block, _merge)
    require_rows(table, found.moments.rows if found.moments else 0)
    assert found.moments is not None
    gram, is_upper = np.zeros((table.width, table.width)), ~np.tri(table.width, k=-1, dtype=bool)
    gram[is_upper] = gram.T[is_upper] = found.upper
    return found.moments, gram


@np.errstate(all="ignore")
def _of_block(block: Block) -> Scatter:
    gram, moments = np.zeros((block.width, block.width)), None
    for rows in block.batches():
        add_upper_gram(gram, rows)
        moments = merge_moments(moments, moments_of(rows))
    return Scatter(moments, gram[~np.tri(block.width, k=-1, dtype=bool)])


@np.errstate(all="ignore")
def _merge(a: Scatter, b: Scatter) -> Scatter:
    return Scatter(merge_moments(a.moments, b.moments), a.upper + b.upper)
