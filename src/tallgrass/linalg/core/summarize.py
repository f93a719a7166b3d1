"""One pass from a table to its summary, each block by the fastest method that keeps its digits."""

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from tallgrass.data.block import Block
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost, MemoryRequired
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.gram import GramSum, precondition
from tallgrass.linalg.core.shift import choose_origin, find_central_point
from tallgrass.linalg.core.small import dense
from tallgrass.linalg.core.summary import Summary, empty_summary, householder_summary, merge_summaries

_MOST_ENTRIES = 1 << 27
_BATCH_ENTRIES = 1 << 16
_LEAST_BATCH_ROWS = 512


def householder_leaf(block: Block) -> Summary:
    batches = _dense_batches(block)
    for first in batches:
        return householder_summary(chain([first], batches), find_central_point(first))
    return empty_summary(block.width)


def fastest_leaf(block: Block) -> Summary:
    """The first batch chooses between the plain and the preconditioned Gram sum. Householder backs both."""
    if block.stop - block.start <= _batch_rows(block.width):
        return householder_leaf(block)
    if block.is_sparse:
        (gram := GramSum(np.zeros(block.width))).add_sparse(block.batches())
        if found := gram.summary():
            return found
    batches = (tuple(map(dense, parts)) for parts in block.unchecked(_batch_rows(block.width)))
    first = np.hstack(next(batches, (np.zeros((0, block.width)),)), dtype=np.float64)
    if not (len(first) and np.isfinite(first).all()):
        return householder_leaf(block)
    origin = choose_origin(first)
    gram = GramSum(origin)
    gram.add(first)
    if len(first) > 1.5 * block.width + 1 and gram.summary() is None:
        gram = GramSum(origin, precondition(householder_summary([first], origin).r))
        gram.add(first)
    for parts in batches:
        gram.add(*parts)
    # A value that is not finite spoils the sum, and the checked batches of the second reading name it.
    return gram.summary() or householder_leaf(block)


def summarize(run: Run, table: Table, leaf: Callable[[Block], Summary] = fastest_leaf) -> Summary:
    run.require_memory(find_summary_memory(table, table.width))
    return check_summary(
        table, run.fold("summarize", join_short_blocks(table, table.width), leaf, merge_summaries)
    )


def gather_rows(run: Run, table: Table) -> Summary:
    """Of a table with fewer rows than columns. Its centred rows are as small a factor as a triangular one."""
    run.require_memory(find_summary_memory(table, table.width))
    rows = np.concatenate(run.fold("gather", table, _read_rows), dtype=np.float64)
    require_rows(table, len(rows))
    with np.errstate(all="ignore"):
        origin = rows[0].copy()
        rows -= origin
        rows -= (offset := rows.mean(axis=0))
        return check_summary(table, Summary(len(rows), origin, offset, rows))


def _read_rows(block: Block) -> tuple[Batch, ...]:
    return (dense(block.read()),)


def estimate_summary_cost(table: Table) -> Cost:
    factor, blocks = 8 * min(table.rows, table.width) * table.width, join_short_blocks(table, table.width)
    batch = 8 * table.width * min(_batch_rows(table.width), blocks.longest_block)
    memory = 12 * factor + 5 * batch + 2 * (blocks.held_bytes - table.held_bytes)
    return Cost(
        (1, 1), memory, 2 * factor, 8 * table.width, blocks.blocks, (find_summary_memory(table, table.width),)
    )


def find_summary_memory(table: Table, width: int, is_square: bool = False) -> MemoryRequired:
    """Refuses a factor that is past the limit. A penalty makes it square, however few the rows."""
    size = 8 * (width if is_square else min(table.rows, width)) * width
    remedy = "use fewer columns, or reduce them first with project, or with svd or pca and a small k"
    if size > 8 * _MOST_ENTRIES:
        raise InputError(
            f"{table.label} has {width:,} columns, so its triangular factor would take "
            f"{size / 2**30:,.1f} GiB in every task; the limit is 1 GiB. {remedy.capitalize()}."
        )
    # A merge holds four factors, and makes a fifth.
    return MemoryRequired(5 * size, f"Merging the triangular factors of {width:,} columns", remedy)


def check_summary(table: Table, summary: Summary) -> Summary:
    require_rows(table, summary.rows)
    if not np.isfinite(summary.norms()).all():
        raise InputError(f"The columns of {table.label} are too long for float64. Rescale them.")
    return summary


def summary_fits(table: Table) -> bool:
    return min(table.rows, table.width) * table.width <= _MOST_ENTRIES


def is_too_wide(width: int) -> bool:
    """For a square factor."""
    return width**2 > _MOST_ENTRIES


def require_rows(table: Table, kept: int) -> None:
    if not kept:
        raise InputError(
            f"{table.label} has no rows left once those with missing values are dropped. "
            "Leave out the columns that are mostly missing."
        )


def join_short_blocks(table: Table, width: int) -> Table:
    """Factoring and merging cost as much as a few times `width` rows, so short blocks are joined. Those that
    are streamed take no more memory for it, and are joined further."""
    longest = max(1, table.longest_block)
    joined, further = -(-6 * width // longest), min(64 * width // longest, table.blocks // 4)
    if further > joined and not table.graph() and table.joined(further).held_bytes <= table.held_bytes:
        joined = further
    return table.joined(joined)


def _batch_rows(width: int) -> int:
    """Within the cache where that leaves enough rows to judge the columns by."""
    return max(_BATCH_ENTRIES // width, _LEAST_BATCH_ROWS, 2 * width)


def _dense_batches(block: Block) -> Iterator[Batch]:
    return map(dense, block.batches(_batch_rows(block.width)))
