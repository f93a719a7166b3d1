"""The rows' codes and weights, sorted by their main level: in this process, or in stored parts."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from dask.system import CPU_COUNT

from tallgrass.data.block import Block
from tallgrass.data.table import Table
from tallgrass.engine.run import Checkpoints, Columns, Run, load_part
from tallgrass.linalg.core.small import Floats
from tallgrass.stats.effects import loops

# Up to so many codes, one process is quicker than any cluster.
MOST_HELD_CODES = 1 << 25
PART_CODES = 1 << 23
_HELD_PARTS, _LEAST_HELD_CODES = 4, 1 << 20

# The codes of some rows, a row for each effect, and their weights or none.
Piece = tuple[Any, Floats]
# Takes a part's `ends`, `cells` and `weights`, and an operand.
OfPart = Callable[[Any, Any, Floats, Floats], Floats]


class Cells(NamedTuple):
    """Part i has the main levels from `cuts[i]` to `cuts[i + 1]`. All are `held`, or in `scratch`."""

    run: Run
    cuts: list[int]
    held: tuple[Any, Any, Floats] | None = None
    scratch: Checkpoints | None = None

    def over_parts(
        self, name: str, function: OfPart, operand: Floats, merge: Any = np.add, by_level: bool = False
    ) -> Floats:
        """An operand that is `by_level` has a row for each main level, and each part gets its own."""
        if self.held is not None:
            ends, cells, weights = self.held

            def of_span(first: int, stop: int) -> Floats:
                return function(
                    ends[first : stop + 1], cells, weights, operand[first:stop] if by_level else operand
                )

            with ThreadPoolExecutor(CPU_COUNT) as pool:
                return reduce(
                    merge, (pool.map if self.cuts[2:] else map)(of_span, self.cuts[:-1], self.cuts[1:])
                )
        assert self.scratch is not None
        items = [
            (part, operand[slice(*span)] if by_level else None)
            for part, span in enumerate(pairwise(self.cuts))
        ]
        found: Floats = self.run.fold(
            name,
            items,
            partial(_of_part, self.scratch, function, None if by_level else operand),
            merge,
        )
        return found


@contextmanager
def cells_of(
    run: Run,
    table: Table,
    counts: Any,
    effects: int,
    pieces: list[Piece] | Callable[[Block], Iterator[Piece]],
) -> Iterator[Cells]:
    """`counts` are the rows of each main level. Pieces that are at hand are used up, and others take a
    pass."""
    load, is_held = np.cumsum(counts) * effects, isinstance(pieces, list)
    most = max(load[-1] // _HELD_PARTS + 1, _LEAST_HELD_CODES) if is_held else PART_CODES
    cuts = np.unique([*np.searchsorted(load, np.arange(0, load[-1], most)), len(counts)]).tolist()
    if isinstance(pieces, list):
        held = _sorted(counts, 0, len(counts), pieces)
        pieces.clear()
        yield Cells(run, cuts, held)
        return
    table = table.joined(-(-PART_CODES // (effects * table.longest_block)) if not table.graph() else 1)
    with run.scratch("cells") as scratch:
        run.shuffle(
            scratch,
            table,
            len(cuts) - 1,
            partial(_rows_of, cuts, pieces),
            partial(_part, cuts, counts),
        )
        yield Cells(run, cuts, scratch=scratch)


def stack_parts(first: Floats, second: Floats) -> Floats:
    return np.concatenate([first, second])


def _sorted(counts: Any, first: int, main_levels: int, pieces: Sequence[Piece]) -> tuple[Any, Any, Floats]:
    ends = np.append(0, np.cumsum(counts, dtype=np.int64))
    free, cells = ends[:-1].copy(), np.empty((ends[-1], len(pieces[0][0]) - 1), np.int32)
    filed = np.empty(ends[-1] * any(len(weights) for _, weights in pieces))
    for codes, weights in pieces:
        loops.file_cells(codes, weights, first, main_levels, free, cells, filed)
    return ends, cells, filed


def _of_part(scratch: Checkpoints, function: OfPart, shared: Floats | None, item: tuple[int, Any]) -> Floats:
    ends, cells, weights = load_part(scratch, item[0])
    return function(ends, cells, weights, item[1] if shared is None else shared)


def _rows_of(
    cuts: list[int], pieces: Callable[[Block], Iterator[Piece]], block: Block
) -> tuple[Any, Columns]:
    own = list(pieces(block)) or [(np.zeros((1, 0), np.int32), np.zeros(0))]
    codes, weights = (np.concatenate(each, axis=-1) for each in zip(*own, strict=True))
    homes = np.repeat(np.arange(len(cuts) - 1, dtype=np.int32), np.diff(cuts))[codes[0]]
    return homes, (codes.T, weights if len(weights) else None)


def _part(cuts: list[int], counts: Any, part: int, pieces: list[Columns]) -> tuple[Any, Any, Floats]:
    own = [(codes.T.copy(), np.zeros(0) if weights is None else weights.copy()) for codes, weights in pieces]
    return _sorted(counts[cuts[part] : cuts[part + 1]], cuts[part], cuts[-1], own)
