"""A row block as a task sees it: batches of finite floats."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike, NDArray

from tallgrass.data.source import Batch, Reader
from tallgrass.data.values import Conversion, Mask, Values
from tallgrass.errors import InputError, MissingValue
from tallgrass.store.listing import ChangeCheck, Listing

_BATCH_BYTES = 1 << 19
_LEAST_BATCH_ROWS = 256
_MOST_BATCH_BYTES = 1 << 25
_SPARSE_BATCH_BYTES = 1 << 23
_FILTER_ROWS = 1 << 16

RowFunction = Callable[[Batch], NDArray[Any]]


@dataclass(frozen=True)
class BlockShape:
    """How a table's blocks are read. Each reader has its conversion.

    The first readers show so many `widths` of columns. Later ones, and `unshown` more columns of the last of
    those, only decide which rows are dropped. The last readers are so many `filters`. A gap in an
    `optional` column drops no row.
    """

    width: int
    dtype: np.dtype[Any]
    # The usual rows of a sparse batch, or 0 for a dense table.
    sparse: int
    drop: bool
    widths: tuple[int, ...]
    unshown: int
    filters: int
    optional: tuple[int, ...]
    conversions: tuple[Conversion, ...]


class Block:
    """Rows `start` to `stop` of a table's sources, less those filtered out or dropped.

    One in which no row can pass the filters has no readers.
    """

    def __init__(
        self, shape: BlockShape, start: int, stop: int, watch: ChangeCheck, *readers: Reader
    ) -> None:
        self.start = start
        self.stop = stop
        self.width = shape.width
        self.dtype = shape.dtype
        self.drops = shape.drop or bool(shape.filters)
        self.drops_gaps = shape.drop
        self.is_sparse = bool(shape.sparse)
        self._shape, self._watch, self.readers = shape, watch, readers
        values = list(map(Values, shape.conversions, readers))
        self._values = values[: len(values) - shape.filters]
        self._filters = values[len(self._values) :]
        # Which of the chosen rows have no missing value, once all have been looked at.
        self._complete: NDArray[np.bool_] | None = None

    @staticmethod
    def watch(
        shape: BlockShape, start: int, stop: int, files: Iterable[Listing], *readers: Reader
    ) -> "Block":
        return Block(shape, start, stop, ChangeCheck(files), *readers)

    def check(self) -> None:
        """Raise `StoreError` unless the files are still as listed. Nothing from the block is kept before."""
        self._watch.check()

    @cached_property
    def chosen(self) -> Mask:
        """Which rows pass the filters; None for all. Each filter sees the rows that the earlier ones pass."""
        chosen = None
        for values in self._filters:
            answers = [batch[:, 0] > 0 for batch in values.batches(_FILTER_ROWS, chosen)]
            chosen = scatter_rows(np.concatenate([np.zeros(0, bool), *answers]), chosen, False)
            if not chosen.any():
                break
        return None if chosen is None or chosen.all() else chosen

    @property
    def count(self) -> int:
        """The rows that pass the filters."""
        if not self._values:
            return 0
        return self.stop - self.start if self.chosen is None else int(np.count_nonzero(self.chosen))

    def within(self, chosen: Mask) -> "Block":
        """Only these rows of a block without filters."""
        block = copy.copy(self)
        block.chosen, block._complete = chosen, None
        return block

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        """Non-empty batches of at most `rows` rows, by default of a size that fits the cache.

        A batch is C-ordered, or CSR for a sparse table. Don't write to it, or keep it past the next.
        """
        first, gapped = 0, self.gapped(rows)
        for batch, bad in gapped:
            if bad is not None and not self._shape.drop:
                refusal = self._refuse(batch, int(bad.argmax()), first)
                # A flipped bit can look like this too: read on to the checksum.
                deque(gapped, maxlen=0)
                raise refusal
            first += batch.shape[0]
            if (whole := batch if bad is None else batch[~bad]).shape[0]:
                yield whole

    def gapped(self, rows: int | None = None, judged: bool = True) -> Iterator[tuple[Batch, Mask]]:
        """The same with missing values left in, each with the rows that have any, if those are `judged`."""
        rows = self._choose_rows(rows)
        buffer = None if self._shape.sparse else np.empty((min(rows, self.count), self.width), self.dtype)
        complete = [np.zeros(0, bool)]
        for parts in self._side_by_side(rows):
            shown, guards = self._split(parts)
            batch, bad = self._join(shown, buffer), None
            if judged and not all(map(_surely_finite, (batch, *guards))):
                needed = np.delete(batch, self._shape.optional, axis=1) if self._shape.optional else batch
                bad = np.logical_or.reduce([_bad_rows(part) for part in (needed, *guards)])
            if self._shape.drop:
                complete.append(np.ones(batch.shape[0], bool) if bad is None else ~bad)
            yield batch, bad if bad is not None and bad.any() else None
        if judged:
            self._complete = np.concatenate(complete)

    def with_gaps(self, rows: int | None = None) -> Iterator[Batch]:
        """Batches in which a value may be missing, unless such rows are dropped. None is infinite."""
        if self._shape.drop:
            yield from self.batches(rows)
            return
        first = 0
        for batch, _ in self.gapped(rows, judged=False):
            if np.isinf(batch.data if self.is_sparse else batch).any():
                row, column = (each[0] for each in (abs(batch) == np.inf).nonzero())
                cell = self.locate(self.positions()[first + row], int(column))
                raise InputError(f"{cell}: the value is infinite. Correct it, or mark it as missing.")
            first += batch.shape[0]
            yield batch

    def unchecked(self, rows: int) -> Iterator[tuple[Batch, ...]]:
        """The same rows for a caller whose arithmetic shows up NaN and infinity anyway, as each source's
        columns side by side. That saves a test and a copy."""
        if self._shape.drop or self._shape.sparse:
            return ((batch,) for batch in self.batches(rows))
        return self._side_by_side(rows)

    def split(self, trailing: int, rows: int | None = None) -> Iterator[tuple[Batch, NDArray[np.float64]]]:
        """Each batch as its leading columns, and so many trailing ones as finite, dense float64.

        Where they can be, the leading ones are given as stored, and unchecked. That saves a copy.
        """
        width = self.width - trailing
        if self._shape.drop or self._shape.widths[0] != width:
            for batch in self.batches(rows):
                yield batch[:, :width] if trailing else batch, _join_densely([batch[:, width:]])
            return
        for leading, *others in self._side_by_side(self._choose_rows(rows)):
            rest = _join_densely(others) if others else np.zeros((leading.shape[0], 0))
            self.require_finite(rest)
            yield leading, rest

    def require_finite(self, *values: Any) -> None:
        """Of what was computed from unchecked batches. If a cell is the cause, it is named."""
        if not all(np.isfinite(each).all() for each in values):
            deque(self.batches(), maxlen=0)

    def read(self) -> Batch:
        """The whole block."""
        for batch in list(self.batches(self.stop - self.start)):
            return batch
        empty = scipy.sparse.csr_array if self._shape.sparse else np.empty
        return empty((0, self.width), dtype=self.dtype)

    def columns(self, as_written: bool = False) -> list[Any]:
        """The whole block as chunked Arrow arrays, each of its own type. See `Values.columns`."""
        import pyarrow as pa

        if not self.count:
            return [pa.chunked_array([], pa.null())] * self.width
        shown, size = self._values[: len(self._shape.widths)], self.stop - self.start
        columns = [each for values in shown for each in values.columns(size, self.chosen, as_written)][
            : self.width
        ]
        return [each.filter(self._find_complete()) for each in columns] if self._shape.drop else columns

    def positions(self) -> NDArray[np.intp]:
        """Where the rows that pass the filters are in the sources."""
        return self.start + (np.arange(self.count) if self.chosen is None else np.flatnonzero(self.chosen))

    def kept_rows(self) -> NDArray[np.intp]:
        """The same, less those that are dropped."""
        return self.positions()[self._find_complete()] if self._shape.drop else self.positions()

    def locate(self, position: int, column: int) -> str:
        """Name a cell for a message, given its row's position in the sources."""
        part = 0
        while column >= self._shape.widths[part]:
            column, part = column - self._shape.widths[part], part + 1
        return self._values[part].reader.locate(int(position) - self.start, column)

    def locate_row(self, position: int) -> str:
        return self.locate(position, 0).rpartition(", column")[0]

    def spellings(self) -> dict[float, str]:
        """The text that each code stands for, of the batches so far."""
        return {code: text for values in self._values for code, text in values.spellings.items()}

    def _choose_rows(self, rows: int | None) -> int:
        size = self.stop - self.start
        if rows is None and self._shape.sparse:  # Equal ones, since each may be a request to a file.
            rows = -(-size // max(1, round(size / self._shape.sparse)))
        return min(rows or batch_rows(self.width), size)

    def _find_complete(self) -> NDArray[np.bool_]:
        if self._complete is None:
            deque(self.gapped(), maxlen=0)
        assert self._complete is not None
        return self._complete

    def _side_by_side(self, rows: int) -> Iterator[tuple[Batch, ...]]:
        values = self._values if self.count else ()
        streams = (recut(each.batches(rows, self.chosen), min(rows, self.count)) for each in values)
        return zip(*streams, strict=True)

    def _split(self, parts: tuple[Batch, ...]) -> tuple[tuple[Batch, ...], tuple[Batch, ...]]:
        count, unshown = len(self._shape.widths), self._shape.unshown
        if not unshown:
            return parts[:count], parts[count:]
        last = parts[count - 1]
        return (*parts[: count - 1], last[:, :-unshown]), (last[:, -unshown:], *parts[count:])

    def _join(self, parts: tuple[Batch, ...], buffer: NDArray[Any] | None) -> Batch:
        if buffer is None:
            matrices = [scipy.sparse.csr_array(part, dtype=self.dtype) for part in parts]
            return matrices[0] if len(parts) == 1 else scipy.sparse.hstack(matrices, format="csr")
        if len(parts) == 1 and parts[0].dtype == self.dtype and parts[0].flags.c_contiguous:
            return parts[0]
        return np.concatenate(parts, axis=1, out=buffer[: len(parts[0])], casting="unsafe")

    def _refuse(self, batch: Batch, row: int, first: int) -> InputError:
        line = batch[[row]].toarray()[0] if scipy.sparse.issparse(batch) else batch[row]
        column = int(np.isfinite(line).argmin())
        fault = "missing" if np.isnan(line[column]) else "infinite"
        cell = self.locate(self.positions()[first + row], column)
        return MissingValue(
            f'{cell}: the value is {fault}. To leave such rows out, pass missing="drop" (--missing drop).'
            + ' To fill gaps in numbers, use tallgrass.read(source).fill("mean").' * (fault == "missing")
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


class HeldBlock(Block):
    """Some finite rows that have been read."""

    def __init__(self, rows: Batch) -> None:
        self.start, (self.stop, self.width), self.dtype = 0, rows.shape, rows.dtype
        self._rows, self.is_sparse = rows, scipy.sparse.issparse(rows)

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        rows = rows or batch_rows(self.width)
        return (self._rows[first : first + rows] for first in range(0, self.stop, rows))

    def unchecked(self, rows: int) -> Iterator[tuple[Batch, ...]]:
        return ((batch,) for batch in self.batches(rows))


class RowMap(NamedTuple):
    """A pure function of batches, with the shape and type of what it gives for one row.

    A function that `takes_gaps`, as an attribute, is given rows with NaN in them too.
    """

    function: RowFunction
    tail_shape: tuple[int, ...] = ()
    dtype: DTypeLike = np.float64
    # The positions of the only columns that it takes.
    columns: Any = None

    @property
    def takes_gaps(self) -> bool:
        return getattr(self.function, "takes_gaps", False)

    def __call__(self, block: Block) -> NDArray[Any]:
        output = np.empty((block.stop - block.start, *self.tail_shape), self.dtype)
        row = 0
        for batch in block.with_gaps() if self.takes_gaps else block.batches():
            count = batch.shape[0]
            output[row : row + count] = np.reshape(self.function(batch), (count, *self.tail_shape))
            row += count
        return output


def count_rows(block: Block) -> int:
    return len(block.kept_rows())


def scatter_rows(values: Any, chosen: Mask, fill: object) -> Any:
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
                yield _stack([*held, part])
                held, count = [], 0
            else:
                # Its source may reuse the buffer. Columns that lie in one piece stay so.
                held.append(part.copy("K") if isinstance(part, np.ndarray) else part.copy())
    if held:
        yield _stack(held)


def _stack(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    if scipy.sparse.issparse(batches[0]):
        return scipy.sparse.vstack(batches, format="csr")
    return np.concatenate(batches)


def _join_densely(parts: Iterable[Batch]) -> NDArray[np.float64]:
    arrays = [each.toarray() if scipy.sparse.issparse(each) else each for each in parts]
    return np.hstack(arrays, dtype=np.float64, casting="unsafe")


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
