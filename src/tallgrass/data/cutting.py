"""Where a table is cut into blocks. It follows from the data alone."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallgrass.data.selection import Derived, Selection

MOST_BLOCK_BYTES = 1 << 26
_LEAST_BLOCK_BYTES = 1 << 22
_WANTED_BLOCKS = 16


class Skipped(NamedTuple):
    """The runs of rows in which, by what their files say, none can pass the filters."""

    starts: list[int]
    stops: list[int]

    @classmethod
    def of(cls, table: Selection) -> "Skipped":
        known = [
            runs for each, _ in table.filters if isinstance(each, Derived) and (runs := each.live_runs())
        ]
        spans = sorted(
            (edges[at], edges[at + 1]) for edges, live in known for at in np.flatnonzero(~live).tolist()
        )
        starts, stops = list[int](), list[int]()
        for start, stop in spans:
            if stops and start <= stops[-1]:
                stops[-1] = max(stops[-1], stop)
            elif start < stop:
                starts.append(start)
                stops.append(stop)
        return cls(starts, stops)

    def has(self, row: int) -> bool:
        run = bisect_right(self.starts, row) - 1
        return run >= 0 and row < self.stops[run]


def bounds_of(
    table: Selection, row_bytes: int, block_rows: int | None, breaks: Sequence[int], skipped: Skipped
) -> list[int]:
    """Where each block starts, and the last one stops. A run that is skipped is one block."""
    if block_rows is not None:
        cuts: Sequence[int] = range(0, table.rows, block_rows)
    else:
        share = (table.rows - sum(skipped.stops) + sum(skipped.starts)) * row_bytes // _WANTED_BLOCKS
        size = min(max(share, _LEAST_BLOCK_BYTES), MOST_BLOCK_BYTES)
        widest = max(table.sources, key=lambda source: source.row_bytes())
        cuts = widest.cuts(max(1, size // row_bytes))
    if skipped.starts:
        cuts = [
            *(cut for cut in cuts if not skipped.has(cut)),
            *skipped.starts,
            *{*skipped.stops} - {table.rows},
        ]
    return [*sorted({0, *cuts, *breaks}), table.rows]
