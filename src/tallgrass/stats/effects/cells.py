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
from tallgrass.stats.effects.levels import EffectLevels

# Up to so many codes, one process is quicker than any cluster.
MOST_HELD_CODES = 1 << 25
PART_CODES = 1 << 23
_HELD_PARTS, _LEAST_HELD_CODES = 4, 1 << 20

# The codes of some rows, a row for each effect, and their weights: none, a vector, or several such rows.
Piece = tuple[Any, Floats]
# Takes a part's `ends`, `cells` and `weights`, and an operand.
OfPart = Callable[[Any, Any, Floats, Floats], Any]


class Cells(NamedTuple):
    """Part i has the main levels from `cuts[i]` to `cuts[i + 1]`. All are `held`, or in `scratch`."""

    run: Run
    cuts: list[int]
    held: tuple[Any, Any, Floats] | None = None
    scratch: Checkpoints | None = None

    def over_parts(
        self, name: str, function: OfPart, operand: Floats, merge: Any = np.add, by_level: bool = False
    ) -> Any:
        """An operand that is `by_level` has a row for each main level, and each part gets its own."""
        if self.held is not None:
            ends, cells, weights = self.held

            def of_span(first: int, stop: int) -> Any:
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
            partial(_apply_to_part, self.scratch, function, None if by_level else operand),
            merge,
        )
        return found


@contextmanager
def sort_cells(
    run: Run,
    table: Table,
    coding: EffectLevels,
    pieces: list[Piece] | Callable[[Block], Iterator[Piece]],
    row_size: int = 0,
) -> Iterator[Cells | None]:
    """One effect needs none. Pieces that are at hand are used up, and others take a pass.

    A row takes the room of `row_size` codes, or else of its own.
    """
    counts, effects = coding.main_counts, row_size or len(coding.indexes)
    if len(coding.indexes) == 1:
        yield None
        return
    load, is_held = np.cumsum(counts) * effects, isinstance(pieces, list)
    most = max(load[-1] // _HELD_PARTS + 1, _LEAST_HELD_CODES) if is_held else PART_CODES
    cuts = np.unique([*np.searchsorted(load, np.arange(0, load[-1], most)), len(counts)]).tolist()
    if isinstance(pieces, list):
        held = _sort_by_level(counts, 0, len(counts), pieces)
        pieces.clear()
        yield Cells(run, cuts, held)
        return
    table = table.joined(-(-PART_CODES // (effects * table.longest_block)) if not table.graph() else 1)
    with run.scratch("cells") as scratch:
        run.shuffle(
            scratch,
            table,
            len(cuts) - 1,
            partial(_assign_parts, cuts, pieces),
            partial(_build_part, cuts, counts),
        )
        yield Cells(run, cuts, scratch=scratch)


def join_pieces(pieces: Sequence[Piece]) -> Piece:
    codes, weights = (np.concatenate(each, axis=-1) for each in zip(*pieces, strict=True))
    return codes, weights


def find_connected_sets(cells: Cells | None, coding: EffectLevels) -> Any:
    """Each level's, numbered from that with the most rows down.

    Each other effect has the sets of its own graph with the main one. Main levels share a set if they do in
    all those graphs.
    """
    if cells is None:
        return np.zeros(coding.ends[-1], np.int32)
    ends = np.array(coding.ends[1:]) - coding.ends[1]
    roots, firsts = cells.over_parts("connect", partial(_connect, ends[-1]), np.zeros(0), _merge_connections)

    def rank_by_rows(labels: Any, count: int) -> Any:
        return np.argsort(np.argsort(-np.bincount(labels, coding.main_counts, count), kind="stable"))

    main, sets = np.zeros(len(firsts), np.int64), []
    for own, span in zip(roots[firsts].T, pairwise(ends), strict=True):
        sets.append(rank_by_rows(own, len(roots))[roots[slice(*span)]])
        if sets[-1].any():
            main = np.unique(main * len(roots) + own, return_inverse=True)[1]
    return np.concatenate([rank_by_rows(main, 0)[main], *sets], dtype=np.int32, casting="unsafe")


def _connect(others: int, ends: Any, cells: Any, weights: Floats, _: Floats) -> tuple[Any, Any]:
    """For each other level, the lowest that this part joins it to; and each main level's first cell."""
    loops.join_levels(ends, cells, roots := np.arange(others, dtype=np.int32))
    return roots, cells[ends[:-1]]


def _merge_connections(a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
    pairs = np.column_stack([a[0], b[0]]).reshape(-1, 1)
    loops.join_levels(np.arange(0, len(pairs) + 1, 2), pairs, roots := a[0].copy())
    return roots, np.concatenate([a[1], b[1]])


def _sort_by_level(
    counts: Any, first: int, main_levels: int, pieces: Sequence[Piece]
) -> tuple[Any, Any, Floats]:
    ends = np.append(0, np.cumsum(counts, dtype=np.int64))
    free, cells = ends[:-1].copy(), np.empty((ends[-1], len(pieces[0][0]) - 1), np.int32)
    count = max(weights.size // max(1, codes.shape[1]) for codes, weights in pieces)
    filed = np.empty(ends[-1] * count)
    for codes, weights in pieces:
        loops.file_cells(
            codes, weights.reshape(count, codes.shape[1]), first, main_levels, free, cells, filed
        )
    return ends, cells, filed


def _apply_to_part(
    scratch: Checkpoints, function: OfPart, shared: Floats | None, item: tuple[int, Any]
) -> Any:
    ends, cells, weights = load_part(scratch, item[0])
    return function(ends, cells, weights, item[1] if shared is None else shared)


def _assign_parts(
    cuts: list[int], pieces: Callable[[Block], Iterator[Piece]], block: Block
) -> tuple[Any, Columns]:
    codes, weights = join_pieces(list(pieces(block)) or [(np.zeros((1, 0), np.int32), np.zeros(0))])
    parts = np.repeat(np.arange(len(cuts) - 1, dtype=np.int32), np.diff(cuts))[codes[0]]
    return parts, (codes.T, weights.T if len(weights) else None)


def _build_part(cuts: list[int], counts: Any, part: int, pieces: list[Columns]) -> tuple[Any, Any, Floats]:
    own = [
        (codes.T.copy(), np.zeros(0) if weights is None else weights.T.copy()) for codes, weights in pieces
    ]
    return _sort_by_level(counts[cuts[part] : cuts[part + 1]], cuts[part], cuts[-1], own)
