"""A row block as a task sees it: panels of finite floats."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from tallgrass.data.coded import CodedRows
from tallgrass.data.source import Panel, Piece
from tallgrass.errors import InputError, MissingValue
from tallgrass.store.listing import ChangeCheck, Listing

_PANEL_BYTES = 1 << 19
_LEAST_PANEL_ROWS = 256
_MOST_PANEL_BYTES = 1 << 25
_SPARSE_PANEL_BYTES = 1 << 23
_FILTER_ROWS = 1 << 16

Mask = NDArray[np.bool_] | None


@dataclass(frozen=True)
class BlockShape:
    """How a table's blocks are read.

    The first pieces show so many `widths` of columns. Later ones, and `unshown` more columns of the last of
    those, only decide which rows are dropped. The last pieces are so many `filters`.
    """

    width: int
    dtype: np.dtype[Any]
    # The usual rows of a sparse panel, or 0 for a dense table.
    sparse: int
    drop: bool
    widths: tuple[int, ...]
    unshown: int
    filters: int = 0


class Block:
    """Rows `start` to `stop` of a table's sources, less those filtered out or dropped."""

    def __init__(
        self, reading: BlockShape, start: int, stop: int, watch: ChangeCheck, *pieces: Piece
    ) -> None:
        self.start = start
        self.stop = stop
        self.width = reading.width
        self.dtype = reading.dtype
        self.drops = reading.drop or bool(reading.filters)
        self.is_sparse = bool(reading.sparse)
        self._reading = reading
        self.pieces = pieces[: len(pieces) - reading.filters]
        self._filters = pieces[len(self.pieces) :]
        self._watch = watch

    @staticmethod
    def watching(
        reading: BlockShape, start: int, stop: int, files: Iterable[Listing], *pieces: Piece
    ) -> "Block":
        return Block(reading, start, stop, ChangeCheck(files), *pieces)

    def check(self) -> None:
        """Raise `StoreError` unless the files are still as listed. Nothing from the block is kept before."""
        self._watch.check()

    @cached_property
    def chosen(self) -> Mask:
        """Which rows pass the filters; None for all. Each filter sees the rows that the earlier ones pass."""
        chosen = None
        for piece in self._filters:
            answers = [panel[:, 0] > 0 for panel in rows_of(piece, _FILTER_ROWS, chosen)]
            chosen = scattered(np.concatenate([np.zeros(0, bool), *answers]), chosen, False)
            if not chosen.any():
                break
        return None if chosen is None or chosen.all() else chosen

    @property
    def count(self) -> int:
        """The rows that pass the filters. A block in which none can has no pieces."""
        if not self.pieces:
            return 0
        return self.stop - self.start if self.chosen is None else int(np.count_nonzero(self.chosen))

    def within(self, chosen: Mask) -> "Block":
        """Only these rows of a block without filters."""
        block = copy.copy(self)
        block.chosen = chosen
        return block

    def panels(self, rows: int | None = None) -> Iterator[Panel]:
        """Non-empty panels of at most `rows` rows, by default of a size that fits the cache.

        A panel is C-ordered, or CSR for a sparse table. Don't write to it, or keep it past the next.
        """
        first, gapped = 0, self.gapped(rows)
        for panel, bad in gapped:
            if bad is not None and not self._reading.drop:
                refusal = self._refusal(panel, int(bad.argmax()), first)
                # A flipped bit can look like this too: read on to the checksum.
                deque(gapped, maxlen=0)
                raise refusal
            first += panel.shape[0]
            if (whole := panel if bad is None else panel[~bad]).shape[0]:
                yield whole

    def gapped(self, rows: int | None = None, judged: bool = True) -> Iterator[tuple[Panel, Mask]]:
        """The same with missing values left in, each with the rows that have any, if those are `judged`."""
        size = self.stop - self.start
        rows = min(rows or self._reading.sparse or panel_rows(self.width), size)
        buffer = None if self._reading.sparse else np.empty((min(rows, self.count), self.width), self.dtype)
        for parts in self._side_by_side(rows):
            shown, guards = self._split(parts)
            panel, bad = self._joined(shown, buffer), None
            if judged and not all(map(_surely_finite, (panel, *guards))):
                bad = np.logical_or.reduce([_bad_rows(part) for part in (panel, *guards)])
            yield panel, bad if bad is not None and bad.any() else None

    def unchecked(self, rows: int) -> Iterator[tuple[Panel, ...]]:
        """The same rows for a caller whose arithmetic shows up NaN and infinity anyway, as each source's
        columns side by side. That saves a test and a copy."""
        if self._reading.drop or self._reading.sparse:
            return ((panel,) for panel in self.panels(rows))
        return self._side_by_side(rows)

    def read(self) -> Panel:
        """The whole block."""
        for panel in list(self.panels(self.stop - self.start)):
            return panel
        empty = scipy.sparse.csr_array if self._reading.sparse else np.empty
        return empty((0, self.width), dtype=self.dtype)

    def positions(self) -> NDArray[np.intp]:
        """Where the rows that pass the filters are in the sources."""
        return self.start + (np.arange(self.count) if self.chosen is None else np.flatnonzero(self.chosen))

    def row_name(self, row: int) -> str:
        """Its file and line, for a message."""
        return self.pieces[0].where(row, 0).rpartition(", column")[0]

    def kept_rows(self) -> NDArray[np.intp]:
        """The same, less those that are dropped."""
        if not self._reading.drop:
            return self.positions()
        kept = (np.ones(panel.shape[0], bool) if bad is None else ~bad for panel, bad in self.gapped())
        return self.positions()[np.concatenate([np.zeros(0, bool), *kept])]

    def spellings(self) -> dict[float, str]:
        """The text that each code in the block stands for."""
        coded = [piece.spellings() for piece in self.pieces if isinstance(piece, CodedRows)]
        return {code: text for each in coded for code, text in each.items()}

    def _side_by_side(self, rows: int) -> Iterator[tuple[Panel, ...]]:
        pieces = self.pieces if self.count else ()
        streams = (recut(rows_of(piece, rows, self.chosen), min(rows, self.count)) for piece in pieces)
        return zip(*streams, strict=True)

    def _split(self, parts: tuple[Panel, ...]) -> tuple[tuple[Panel, ...], tuple[Panel, ...]]:
        count, unshown = len(self._reading.widths), self._reading.unshown
        if not unshown:
            return parts[:count], parts[count:]
        last = parts[count - 1]
        return (*parts[: count - 1], last[:, :-unshown]), (last[:, -unshown:], *parts[count:])

    def _joined(self, parts: tuple[Panel, ...], buffer: NDArray[Any] | None) -> Panel:
        if buffer is None:
            matrices = [scipy.sparse.csr_array(part, dtype=self.dtype) for part in parts]
            return matrices[0] if len(parts) == 1 else scipy.sparse.hstack(matrices, format="csr")
        if len(parts) == 1 and parts[0].dtype == self.dtype and parts[0].flags.c_contiguous:
            return parts[0]
        return np.concatenate(parts, axis=1, out=buffer[: len(parts[0])], casting="unsafe")

    def _refusal(self, panel: Panel, row: int, first: int) -> InputError:
        line = panel[[row]].toarray()[0] if scipy.sparse.issparse(panel) else panel[row]
        column = int(np.isfinite(line).argmin())
        fault, piece = "missing" if np.isnan(line[column]) else "infinite", 0
        while column >= self._reading.widths[piece]:
            column, piece = column - self._reading.widths[piece], piece + 1
        cell = self.pieces[piece].where(int(self.positions()[first + row]) - self.start, column)
        return MissingValue(
            f'{cell}: the value is {fault}. To leave such rows out, pass missing="drop" (--missing drop).'
        )


class MappedBlock(Block):
    """A block with a function applied to each panel, which gives finite rows of another width, or fewer."""

    def __init__(self, block: Block, function: Callable[[Panel], Panel], width: int) -> None:
        self.start, self.stop, self.width, self.dtype = block.start, block.stop, width, np.dtype(np.float64)
        self._block, self._function, self.is_sparse = block, function, False

    def check(self) -> None:
        self._block.check()

    def panels(self, rows: int | None = None) -> Iterator[Panel]:
        rows = rows or max(_LEAST_PANEL_ROWS, _PANEL_BYTES // (8 * self.width))
        return (panel for panel in map(self._function, self._block.panels(rows)) if len(panel))

    def unchecked(self, rows: int) -> Iterator[tuple[Panel, ...]]:
        return ((panel,) for panel in self.panels(rows))


class ComputedRows:
    """A piece that is computed from others, and so only for the rows that are wanted."""

    def panels_of(self, rows: int, chosen: Mask) -> Iterator[Panel]:
        raise NotImplementedError

    def panels(self, rows: int) -> Iterator[Panel]:
        return self.panels_of(rows, None)


def rows_of(piece: Piece, rows: int, chosen: Mask) -> Iterator[Panel]:
    if isinstance(piece, ComputedRows):
        yield from piece.panels_of(rows, chosen)
    elif chosen is None:
        yield from piece.panels(rows)
    else:
        first = 0
        for panel in piece.panels(rows):
            wanted = chosen[first : (first := first + panel.shape[0])]
            if wanted.any():
                yield panel if wanted.all() else panel[wanted]


def scattered(values: Any, chosen: Mask, fill: object) -> Any:
    """The values in the chosen rows, and the fill in the others."""
    if chosen is None:
        return values
    whole = np.full((len(chosen), *values.shape[1:]), fill, values.dtype)
    whole[chosen] = values
    return whole


def panel_rows(width: int) -> int:
    return max(1, min(max(_LEAST_PANEL_ROWS, _PANEL_BYTES // (8 * width)), _MOST_PANEL_BYTES // (8 * width)))


def sparse_panel_rows(row_bytes: int, width: int) -> int:
    """Enough that what is done once for each column costs little beside the entries."""
    return max(1, max(_SPARSE_PANEL_BYTES, 200 * width) // row_bytes)


def recut(panels: Iterable[Panel], rows: int) -> Iterator[Panel]:
    """The same rows, in panels of exactly this many but for the last."""
    held: list[Panel] = []
    count = 0
    for panel in panels:
        size, used = panel.shape[0], 0
        while used < size:
            take = min(rows - count, size - used)
            part = panel if take == size else panel[used : used + take]
            used, count = used + take, count + take
            if count == rows:
                yield stacked([*held, part])
                held, count = [], 0
            else:
                # Its source may reuse the buffer. Columns that lie in one piece stay so.
                held.append(part.copy("K") if isinstance(part, np.ndarray) else part.copy())
    if held:
        yield stacked(held)


def stacked(panels: list[Panel]) -> Panel:
    if len(panels) == 1:
        return panels[0]
    if scipy.sparse.issparse(panels[0]):
        return scipy.sparse.vstack(panels, format="csr")
    return np.concatenate(panels)


def _surely_finite(panel: Panel) -> bool:
    """A test at the speed of one dot product. Overflow can fail it too."""
    values = panel.data if scipy.sparse.issparse(panel) else panel
    return values.dtype.kind != "f" or bool(np.isfinite(np.vdot(values, values)))


def _bad_rows(panel: Panel) -> NDArray[np.bool_]:
    if not scipy.sparse.issparse(panel):
        return np.asarray(~np.isfinite(panel).all(axis=1))
    bad = np.zeros(panel.shape[0], bool)
    bad[np.searchsorted(panel.indptr, np.flatnonzero(~np.isfinite(panel.data)), side="right") - 1] = True
    return bad
