"""An even random sample of a table's rows, in one pass."""

from functools import partial

import numpy as np

from tallgrass.data.block import Block
from tallgrass.data.table import Table
from tallgrass.engine.run import Run
from tallgrass.linalg.core.small import Floats, dense
from tallgrass.linalg.core.summarize import require_rows
from tallgrass.streams import stream


def sample_rows(run: Run, table: Table, count: int, seed: int) -> Floats:
    """Each row draws a ticket, and the lowest tickets win."""
    drawn = run.fold("sample", table, partial(_drawn, count, seed), partial(_lowest, count))
    require_rows(table, len(drawn))
    return np.asarray(drawn[:, 1:])


def _drawn(count: int, seed: int, block: Block) -> Floats:
    tickets = stream(seed, "rows", block.start).random(block.stop - block.start)
    # Where rows are dropped, all tickets are kept at first, since it is not known how many will be used.
    bar = np.partition(tickets, count)[count] if count < len(tickets) and not block.drops else 1.0
    parts, first = [np.zeros((0, block.width + 1))], 0
    for batch in block.batches():
        own = tickets[first : (first := first + batch.shape[0])]
        parts.append(np.column_stack([own[own < bar], dense(batch[own < bar])]))
    return _lowest(count, *parts)


def _lowest(count: int, *parts: Floats) -> Floats:
    rows = np.vstack(parts)
    return rows[np.argsort(rows[:, 0], kind="stable")[:count]]
