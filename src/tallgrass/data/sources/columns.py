"""Sources of named, typed columns: runs of rows, called segments, that are each read as Arrow arrays."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dask.task_spec import GraphNode, Task

from tallgrass.data.source import Batch, Columns, NamedSource
from tallgrass.errors import InputError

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


class Pick(NamedTuple):
    """Some elements of a stored column, which is one of lists if it has a `length`."""

    column: int
    name: str
    length: int | None
    elements: Sequence[int]


class ColumnSource(NamedSource):
    """Subclasses call `declare` and define `segment`."""

    def declare(
        self,
        types: Sequence[Any],
        faults: Mapping[int, str],
        sizes: Sequence[int],
        lengths: Mapping[int, int] = {},
    ) -> None:
        """Give each stored column's Arrow type, why some are not numbers, and the rows in each segment.

        A stored column of lists, of the given length, becomes that many columns.
        """
        self.stored_names, self._lengths = self.names, lengths
        self._cells = [(at, element) for at in range(len(types)) for element in range(lengths.get(at, 1))]
        self.names = tuple(
            f"{self.names[at]}[{element}]" if at in lengths else self.names[at] for at, element in self._cells
        )
        self._types = [types[at].value_type if at in lengths else types[at] for at, _ in self._cells]
        firsts = {at: place for place, (at, element) in enumerate(self._cells) if not element}
        self.lists = {
            self.stored_names[at]: range(firsts[at], firsts[at] + count) for at, count in lengths.items()
        }
        self.faults = {firsts[at]: fault for at, fault in faults.items() if at not in lengths}
        self.edges = [0, *itertools.accumulate(sizes)]
        self.rows, self.width = self.edges[-1], len(self._cells)

    def picks(self, columns: Columns) -> list[Pick]:
        cells = self._cells if columns is None else [self._cells[at] for at in columns]
        picks = []
        for at, run in itertools.groupby(cells, key=lambda cell: cell[0]):
            elements = [element for _, element in run]
            whole = len(elements) > 1 and elements == list(range(self._lengths.get(at, 1)))
            picks.append(
                Pick(
                    at,
                    self.stored_names[at],
                    self._lengths.get(at),
                    range(len(elements)) if whole else elements,
                )
            )
        return picks

    def segment(self, index: int, whole: bool) -> object:
        """A `Segment`, or a task without a key that gives one. `whole` says that one piece has it all."""
        raise NotImplementedError

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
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
        return Task(None, ColumnRows, self.picks(columns), *spans)

    def number_type(self, columns: Columns) -> np.dtype[Any]:
        single = all(is_single(self._types[at]) for at in columns or range(self.width))
        return np.dtype(np.float32 if single else np.float64)

    def exact(self, column: int) -> bool:
        return bool(pa.types.is_integer(self._types[column]) or pa.types.is_decimal(self._types[column]))

    def is_date(self, column: int) -> bool:
        return bool(pa.types.is_timestamp(self._types[column]) or pa.types.is_date(self._types[column]))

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
    def __init__(self, picks: Sequence[Pick], *spans: Span) -> None:
        self._picks, self._spans = picks, spans

    def batches(self, rows: int) -> Iterator[Batch]:
        if self._spans and hasattr(self._spans[0].segment, "matrix"):  # Parsed text is one already.
            spans: Any = self._spans
            columns = [pick.column for pick in self._picks for _ in pick.elements]
            yield from (segment.matrix(columns)[start:stop] for segment, start, stop in spans)
            return
        first, width = 0, sum(len(pick.elements) for pick in self._picks)
        for arrays in self._batches(text=False):
            single = all(is_single(getattr(array.type, "value_type", array.type)) for array in arrays)
            order: Any = "C" if any(pick.length for pick in self._picks) else "F"
            slab, start = np.empty((len(arrays[0]), width), np.float32 if single else np.float64, order), 0
            for pick, array in zip(self._picks, arrays, strict=True):
                values = _floats(array)[:, None] if pick.length is None else self._matrix(pick, array, first)
                slab[:, start : (start := start + len(pick.elements))] = values
            first += len(slab)
            yield slab

    def arrays(self, text: bool) -> list[Any]:
        """Each column as a chunked Arrow array, of its own type. With `text`, as a text file has it."""
        batches = [
            [each.combine_chunks() if hasattr(each, "chunks") else each for each in arrays]
            for arrays in self._batches(text)
        ]
        columns = zip(self._picks, zip(*batches, strict=True), strict=True)
        return [column for pick, chunks in columns for column in [_chunked(chunks)] * len(pick.elements)]

    def columns_as_stored(self) -> list[Any]:
        return self.arrays(text=False)

    def texts(self) -> list[Any]:
        return [pa.chunked_array(map(as_text, column.chunks)) for column in self.arrays(text=True)]

    def where(self, row: int, column: int) -> str:
        names = [
            f"{name}[{each}]" if length else name
            for _, name, length, elements in self._picks
            for each in elements
        ]
        return f'{self._row(row)}, column "{names[column]}"'

    def _row(self, row: int) -> str:
        for segment, start, stop in self._spans:
            if row < stop - start:
                return segment.where(start + row)
            row -= stop - start
        raise IndexError(row)

    def _matrix(self, pick: Pick, lists: Any, first: int) -> Any:
        """A missing list is a row of NaN."""
        lengths = (
            pc.list_value_length(lists).fill_null(pick.length).to_numpy() if is_list(lists.type) else None
        )
        if lengths is None:
            return np.nan
        for row in np.flatnonzero(lengths != pick.length):
            raise InputError(
                f'{self._row(first + int(row))}, column "{pick.name}": the list has '
                f"{lengths[row]} values, but "
                f"the first has {pick.length}. Only lists of one length make a matrix."
            )
        values = _floats(pc.list_flatten(lists)).reshape(-1, pick.length)
        if lists.null_count:
            values, present = np.full((len(lists), values.shape[1]), np.nan), values
            values[lists.is_valid().to_numpy(zero_copy_only=False)] = present
        return values if isinstance(pick.elements, range) else values[:, pick.elements]

    def _batches(self, text: bool) -> Iterator[list[Any]]:
        """A remote segment sends its requests when it is asked, so each is asked one turn early."""
        columns = [pick.column for pick in self._picks]
        streams = (segment.batches(start, stop, columns, text) for segment, start, stop in self._spans)
        for stream, _ in itertools.pairwise(itertools.chain(streams, [iter(())])):
            yield from stream


def _chunked(chunks: Sequence[Any]) -> Any:
    """Parts may differ in type."""
    return pa.chunked_array(
        chunks if len({chunk.type for chunk in chunks}) == 1 else list(map(as_text, chunks))
    )


def is_list(kind: Any) -> bool:
    """Of numbers."""
    listed = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return bool(listed and is_number(kind.value_type))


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


def as_text(array: Any) -> Any:
    """Nulls become empty."""
    try:
        return pc.cast(array, pa.large_string()).fill_null("")
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        return pa.array(
            ["" if value is None else str(value) for value in array.to_pylist()], pa.large_string()
        )
