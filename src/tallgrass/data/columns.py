"""Sources of named, typed columns: runs of rows, called segments, that are each read as Arrow arrays."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dask.task_spec import GraphNode, Task

from tallgrass.data.source import Columns, NamedSource, Panel

# A segment is one block, unless it is larger than this.
_MOST_SEGMENT_BYTES = 1 << 28


class Segment(Protocol):
    def batches(self, start: int, stop: int, columns: Sequence[int], text: bool) -> Iterator[list[Any]]:
        """The rows in order, as an Arrow array for each column. `text` asks for them as written."""

    def where(self, row: int) -> str:
        """Name a row as its user would look for it."""


class Span(NamedTuple):
    segment: Segment
    start: int
    stop: int


class ColumnSource(NamedSource):
    """Subclasses call `declare` and define `segment`."""

    def declare(self, types: Sequence[Any], faults: Mapping[int, str], sizes: Sequence[int]) -> None:
        """Give each column's Arrow type, why some are not numbers, and the rows in each segment."""
        self.width, self.faults, self._types = len(types), faults, types
        self.edges = [0, *itertools.accumulate(sizes)]
        self.rows = self.edges[-1]

    def segment(self, index: int, whole: bool) -> object:
        """A `Segment`, or a task without a key that gives one. `whole` says that one piece has it all."""
        raise NotImplementedError

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        positions = columns or range(self.width)
        spans = [
            Task(
                None,
                Span,
                self.segment(index, high - low == self.edges[index + 1] - self.edges[index]),
                low,
                high,
            )
            for index, low, high in overlaps(self.edges, start, stop)
        ]
        return Task(None, ColumnRows, positions, tuple(self.names[at] for at in positions), *spans)

    def number_type(self, columns: Columns) -> np.dtype[Any]:
        single = all(is_single(self._types[at]) for at in columns or range(self.width))
        return np.dtype(np.float32 if single else np.float64)

    def exact(self, column: int) -> bool:
        return bool(pa.types.is_integer(self._types[column]) or pa.types.is_decimal(self._types[column]))

    def cuts(self, block_rows: int) -> Sequence[int]:
        """Whole segments, since reading part of one costs as much as reading it up to there."""
        most = max(block_rows, _MOST_SEGMENT_BYTES // self.row_bytes())
        cuts = [0]
        for low, high in itertools.pairwise(self.edges):
            if high - cuts[-1] > block_rows and cuts[-1] < low < high:
                cuts.append(low)
            cuts.extend(range(low + most, high, most))
        return cuts


class ColumnRows:
    def __init__(self, columns: Sequence[int], names: Sequence[str], *spans: Span) -> None:
        self._columns, self._names, self._spans = columns, names, spans

    def panels(self, rows: int) -> Iterator[Panel]:
        for arrays in self._batches(text=False):
            single = all(is_single(array.type) for array in arrays)
            slab = np.empty((len(arrays), len(arrays[0])), np.float32 if single else np.float64)
            for line, array in zip(slab, arrays, strict=True):
                line[:] = _floats(array)
            yield slab.T

    def texts(self) -> list[Any]:
        batches = [list(map(_text, arrays)) for arrays in self._batches(text=True)]
        return [pa.chunked_array(column) for column in zip(*batches, strict=True)]

    def where(self, row: int, column: int) -> str:
        for segment, start, stop in self._spans:
            if row < stop - start:
                return f'{segment.where(start + row)}, column "{self._names[column]}"'
            row -= stop - start
        raise IndexError(row)

    def _batches(self, text: bool) -> Iterator[list[Any]]:
        for segment, start, stop in self._spans:
            yield from segment.batches(start, stop, self._columns, text)


def overlaps(edges: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each run between two edges that holds some of the rows, with their range within it."""
    for index in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
        low, high = edges[index : index + 2]
        if low < high:
            yield index, max(start, low) - low, min(stop, high) - low


def is_number(kind: Any) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(kind) for test in tests)


def is_single(kind: Any) -> bool:
    return bool(pa.types.is_float32(kind) or pa.types.is_float16(kind))


def _floats(array: Any) -> Any:
    """Nulls become NaN."""
    if pa.types.is_decimal(array.type):
        array = pc.cast(array, pa.string())  # Arrow's direct cast is not correctly rounded.
    if not pa.types.is_floating(array.type):
        array = pc.cast(array, pa.float64(), safe=False)
    return array.to_numpy(zero_copy_only=False)


def _text(array: Any) -> Any:
    """Nulls become empty."""
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    try:
        return pc.cast(array, pa.large_string()).fill_null("")
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        return pa.array(
            ["" if value is None else str(value) for value in array.to_pylist()], pa.large_string()
        )
