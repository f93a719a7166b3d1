"""A row block as a task sees it: panels of finite floats."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from tallgrass.data.coded import CodedRows
from tallgrass.data.source import Panel, Piece
from tallgrass.errors import InputError
from tallgrass.store.listing import Listing, Watch

_PANEL_BYTES = 1 << 19
_LEAST_PANEL_ROWS = 256
_MOST_PANEL_BYTES = 1 << 25


@dataclass(frozen=True)
class BlockShape:
    """How a table's blocks are read.

    Pieces after the first `shown`, and the last `unshown` columns of that one, only decide which rows
    are dropped.
    """

    width: int
    dtype: np.dtype[Any]
    sparse: bool
    drop: bool
    shown: int
    unshown: int


class Block:
    """Rows `start` to `stop` of a table's sources, less those dropped."""

    def __init__(self, reading: BlockShape, start: int, stop: int, watch: Watch, *pieces: Piece) -> None:
        self.start = start
        self.stop = stop
        self.width = reading.width
        self.dtype = reading.dtype
        self.drops = reading.drop
        self.is_sparse = reading.sparse
        self._reading = reading
        self.pieces = pieces
        self._watch = watch

    @staticmethod
    def watching(
        reading: BlockShape, start: int, stop: int, files: Iterable[Listing], *pieces: Piece
    ) -> "Block":
        return Block(reading, start, stop, Watch(files), *pieces)

    def check(self) -> None:
        """Raise `StoreError` unless the files are still as listed. Nothing from the block is kept before."""
        self._watch.check()

    def panels(self, rows: int | None = None) -> Iterator[Panel]:
        """Non-empty panels of at most `rows` rows, by default of a size that fits the cache.

        A panel is C-ordered, or CSR for a sparse table. Don't write to it, or keep it past the next.
        """
        usual = self.stop - self.start if self._reading.sparse else panel_rows(self.width)
        rows = min(rows or usual, self.stop - self.start)
        if not rows:
            return
        streams = [recut(piece.panels(rows), rows) for piece in self.pieces]
        buffer = None if self._reading.sparse else np.empty((rows, self.width), self.dtype)
        for number, parts in enumerate(zip(*streams, strict=True)):
            shown, guards = self._split(parts)
            panel = self._joined(shown, buffer)
            if not all(map(_surely_finite, (panel, *guards))):
                bad = np.logical_or.reduce([_bad_rows(part) for part in (panel, *guards)])
                if bad.any() and not self._reading.drop:
                    row = int(bad.argmax())
                    refusal = self._refusal(shown, row, number * rows + row)
                    # A flipped bit can look like this too: read on to the checksum.
                    for stream in streams:
                        deque(stream, maxlen=0)
                    raise refusal
                panel = panel[~bad]
            if panel.shape[0]:
                yield panel

    def unchecked(self, rows: int) -> Iterator[tuple[Panel, ...]]:
        """The same rows for a caller whose arithmetic shows up NaN and infinity anyway, as each source's
        columns side by side. That saves a test and a copy."""
        if self._reading.drop or self._reading.sparse:
            return ((panel,) for panel in self.panels(rows))
        return zip(*(recut(piece.panels(rows), rows) for piece in self.pieces), strict=True)

    def read(self) -> Panel:
        """The whole block."""
        for panel in list(self.panels(self.stop - self.start)):
            return panel
        empty = scipy.sparse.csr_array if self._reading.sparse else np.empty
        return empty((0, self.width), dtype=self.dtype)

    def kept_rows(self) -> NDArray[np.intp]:
        """The positions in the sources of the rows that have no missing value."""
        rows = panel_rows(self.width)
        slabs = zip(*(recut(piece.panels(rows), rows) for piece in self.pieces), strict=True)
        bad = [np.logical_or.reduce(list(map(_bad_rows, parts))) for parts in slabs]
        return self.start + np.flatnonzero(~np.concatenate([np.zeros(0, bool), *bad]))

    def spellings(self) -> dict[float, str]:
        """The text that each code in the block stands for."""
        coded = [piece.spellings() for piece in self.pieces if isinstance(piece, CodedRows)]
        return {code: text for each in coded for code, text in each.items()}

    def _split(self, parts: tuple[Panel, ...]) -> tuple[tuple[Panel, ...], tuple[Panel, ...]]:
        count, unshown = self._reading.shown, self._reading.unshown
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

    def _refusal(self, parts: tuple[Panel, ...], row: int, row_in_block: int) -> InputError:
        for piece, part in zip(self.pieces, parts, strict=False):
            line = part[[row]].toarray()[0] if scipy.sparse.issparse(part) else part[row]
            for column in np.flatnonzero(~np.isfinite(line.astype(self.dtype))):
                fault = "missing" if np.isnan(line[column]) else "infinite"
                return InputError(
                    f"{piece.where(row_in_block, int(column))}: the value is {fault}. "
                    'To leave such rows out, pass missing="drop" (--missing drop).'
                )
        raise AssertionError("a bad row has a bad cell")


class MappedBlock(Block):
    """A block with a function applied to each panel, which gives finite rows of another width, or fewer."""

    def __init__(self, block: Block, function: Callable[[Panel], Panel], width: int) -> None:
        self.start, self.stop, self.width, self.dtype = block.start, block.stop, width, np.dtype(np.float64)
        self._block, self._function = block, function

    def check(self) -> None:
        self._block.check()

    def panels(self, rows: int | None = None) -> Iterator[Panel]:
        rows = rows or max(_LEAST_PANEL_ROWS, _PANEL_BYTES // (8 * self.width))
        return (panel for panel in map(self._function, self._block.panels(rows)) if len(panel))

    def unchecked(self, rows: int) -> Iterator[tuple[Panel, ...]]:
        return ((panel,) for panel in self.panels(rows))


def panel_rows(width: int) -> int:
    return max(1, min(max(_LEAST_PANEL_ROWS, _PANEL_BYTES // (8 * width)), _MOST_PANEL_BYTES // (8 * width)))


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
                held.append(part.copy())  # Its source may reuse the buffer.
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
