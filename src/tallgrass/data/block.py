"""A row block as a task sees it: batches of finite floats."""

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
from tallgrass.data.source import Batch, Piece
from tallgrass.errors import InputError, MissingValue
from tallgrass.store.listing import ChangeCheck, Listing

_BATCH_BYTES = 1 << 19
_LEAST_BATCH_ROWS = 256
_MOST_BATCH_BYTES = 1 << 25
_SPARSE_BATCH_BYTES = 1 << 23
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
    # The usual rows of a sparse batch, or 0 for a dense table.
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
            answers = [batch[:, 0] > 0 for batch in rows_of(piece, _FILTER_ROWS, chosen)]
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

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        """Non-empty batches of at most `rows` rows, by default of a size that fits the cache.

        A batch is C-ordered, or CSR for a sparse table. Don't write to it, or keep it past the next.
        """
        first, gapped = 0, self.gapped(rows)
        for batch, bad in gapped:
            if bad is not None and not self._reading.drop:
                refusal = self._refusal(batch, int(bad.argmax()), first)
                # A flipped bit can look like this too: read on to the checksum.
                deque(gapped, maxlen=0)
                raise refusal
            first += batch.shape[0]
            if (whole := batch if bad is None else batch[~bad]).shape[0]:
                yield whole

    def gapped(self, rows: int | None = None, judged: bool = True) -> Iterator[tuple[Batch, Mask]]:
        """The same with missing values left in, each with the rows that have any, if those are `judged`."""
        size = self.stop - self.start
        rows = min(rows or self._reading.sparse or batch_rows(self.width), size)
        buffer = None if self._reading.sparse else np.empty((min(rows, self.count), self.width), self.dtype)
        for parts in self._side_by_side(rows):
            shown, guards = self._split(parts)
            batch, bad = self._joined(shown, buffer), None
            if judged and not all(map(_surely_finite, (batch, *guards))):
                bad = np.logical_or.reduce([_bad_rows(part) for part in (batch, *guards)])
            yield batch, bad if bad is not None and bad.any() else None

    def unchecked(self, rows: int) -> Iterator[tuple[Batch, ...]]:
        """The same rows for a caller whose arithmetic shows up NaN and infinity anyway, as each source's
        columns side by side. That saves a test and a copy."""
        if self._reading.drop or self._reading.sparse:
            return ((batch,) for batch in self.batches(rows))
        return self._side_by_side(rows)

    def read(self) -> Batch:
        """The whole block."""
        for batch in list(self.batches(self.stop - self.start)):
            return batch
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
        kept = (np.ones(batch.shape[0], bool) if bad is None else ~bad for batch, bad in self.gapped())
        return self.positions()[np.concatenate([np.zeros(0, bool), *kept])]

    def spellings(self) -> dict[float, str]:
        """The text that each code in the block stands for."""
        coded = [piece.spellings() for piece in self.pieces if isinstance(piece, CodedRows)]
        return {code: text for each in coded for code, text in each.items()}

    def _side_by_side(self, rows: int) -> Iterator[tuple[Batch, ...]]:
        pieces = self.pieces if self.count else ()
        streams = (recut(rows_of(piece, rows, self.chosen), min(rows, self.count)) for piece in pieces)
        return zip(*streams, strict=True)

    def _split(self, parts: tuple[Batch, ...]) -> tuple[tuple[Batch, ...], tuple[Batch, ...]]:
        count, unshown = len(self._reading.widths), self._reading.unshown
        if not unshown:
            return parts[:count], parts[count:]
        last = parts[count - 1]
        return (*parts[: count - 1], last[:, :-unshown]), (last[:, -unshown:], *parts[count:])

    def _joined(self, parts: tuple[Batch, ...], buffer: NDArray[Any] | None) -> Batch:
        if buffer is None:
            matrices = [scipy.sparse.csr_array(part, dtype=self.dtype) for part in parts]
            return matrices[0] if len(parts) == 1 else scipy.sparse.hstack(matrices, format="csr")
        if len(parts) == 1 and parts[0].dtype == self.dtype and parts[0].flags.c_contiguous:
            return parts[0]
        return np.concatenate(parts, axis=1, out=buffer[: len(parts[0])], casting="unsafe")

    def _refusal(self, batch: Batch, row: int, first: int) -> InputError:
        line = batch[[row]].toarray()[0] if scipy.sparse.issparse(batch) else batch[row]
        column = int(np.isfinite(line).argmin())
        fault, piece = "missing" if np.isnan(line[column]) else "infinite", 0
        while column >= self._reading.widths[piece]:
            column, piece = column - self._reading.widths[piece], piece + 1
        cell = self.pieces[piece].where(int(self.positions()[first + row]) - self.start, column)
        return MissingValue(
            f'{cell}: the value is {fault}. To leave such rows out, pass missing="drop" (--missing drop).'
        )


class MappedBlock(Block):
    """A block with a function applied to each batch, which gives finite rows of another width, or fewer."""

    def __init__(self, block: Block, function: Callable[[Batch], Batch], width: int) -> None:
        self.start, self.stop, self.width, self.dtype = block.start, block.stop, width, np.dtype(np.float64)
        self._block, self._function, self.is_sparse = block, function, False

    def check(self) -> None:
        self._block.check()

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        rows = rows or max(_LEAST_BATCH_ROWS, _BATCH_BYTES // (8 * self.width))
        return (batch for batch in map(self._function, self._block.batches(rows)) if len(batch))

    def unchecked(self, rows: int) -> Iterator[tuple[Batch, ...]]:
        return ((batch,) for batch in self.batches(rows))


class ComputedRows:
    """A piece that is computed from others, and so only for the rows that are wanted."""

    def batches_of(self, rows: int, chosen: Mask) -> Iterator[Batch]:
        raise NotImplementedError

    def batches(self, rows: int) -> Iterator[Batch]:
        return self.batches_of(rows, None)


def rows_of(piece: Piece, rows: int, chosen: Mask) -> Iterator[Batch]:
    if isinstance(piece, ComputedRows):
        yield from piece.batches_of(rows, chosen)
    elif chosen is None:
        yield from piece.batches(rows)
    else:
        first = 0
        for batch in piece.batches(rows):
            wanted = chosen[first : (first := first + batch.shape[0])]
            if wanted.any():
                yield batch if wanted.all() else batch[wanted]


def scattered(values: Any, chosen: Mask, fill: object) -> Any:
    """The values in the chosen rows, and the fill in the others."""
    if chosen is None:
        return values
    whole = np.full((len(chosen), *values.shape[1:]), fill, values.dtype)
    whole[chosen] = values
    return whole


def batch_rows(width: int) -> int:
    return max(1, min(max(_LEAST_BATCH_ROWS, _BATCH_BYTES // (8 * width)), _MOST_BATCH_BYTES // (8 * width)))


def sparse_batch_rows(row_bytes: int, width: int) -> int:
    """Enough that what is done once for each column costs little beside the entries."""
    return max(1, max(_SPARSE_BATCH_BYTES, 200 * width) // row_bytes)


def recut(batches: Iterable[Batch], rows: int) -> Iterator[Batch]:
    """The same rows, in batches of exactly this many but for the last."""
    held: list[Batch] = []
    count = 0
    for batch in batches:
        size, used = batch.shape[0], 0
        while used < size:
            take = min(rows - count, size - used)
            part = batch if take == size else batch[used : used + take]
            used, count = used + take, count + take
            if count == rows:
                yield stacked([*held, part])
                held, count = [], 0
            else:
                # Its source may reuse the buffer. Columns that lie in one piece stay so.
                held.append(part.copy("K") if isinstance(part, np.ndarray) else part.copy())
    if held:
        yield stacked(held)


def stacked(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    if scipy.sparse.issparse(batches[0]):
        return scipy.sparse.vstack(batches, format="csr")
    return np.concatenate(batches)


def _surely_finite(batch: Batch) -> bool:
    """A test at the speed of one dot product. Overflow can fail it too."""
    values = batch.data if scipy.sparse.issparse(batch) else batch
    return values.dtype.kind != "f" or bool(np.isfinite(np.vdot(values, values)))


def _bad_rows(batch: Batch) -> NDArray[np.bool_]:
    if not scipy.sparse.issparse(batch):
        return np.asarray(~np.isfinite(batch).all(axis=1))
    bad = np.zeros(batch.shape[0], bool)
    bad[np.searchsorted(batch.indptr, np.flatnonzero(~np.isfinite(batch.data)), side="right") - 1] = True
    return bad
