"""Sources of named, typed columns: runs of rows, called segments, that are each read as Arrow arrays."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dask.task_spec import GraphNode, Task

from tallgrass.data.arrow import is_list, to_floats
from tallgrass.data.source import Column, Columns, Schema, Source, overlaps
from tallgrass.errors import InputError

# A segment is one block, unless it is larger than this.
_MOST_SEGMENT_BYTES = 1 << 28


class Segment(Protocol):
    def batches(self, start: int, stop: int, columns: Sequence[int]) -> Iterator[list[Any]]:
        """The rows in order, as an Arrow array for each stored column."""

    def locate(self, row: int) -> str:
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


class ColumnSource(Source):
    """Subclasses call `declare` and define `segment`."""

    def declare(
        self,
        names: Sequence[str],
        columns: Sequence[Column],
        sizes: Sequence[int],
        lengths: Mapping[int, int] = {},
    ) -> None:
        """Give the stored columns, and the rows in each segment.

        A stored column of lists, of the given length, becomes that many columns.
        """
        self.stored_names, self._lengths = tuple(names), lengths
        self._cells = [(at, element) for at in range(len(names)) for element in range(lengths.get(at, 1))]
        firsts = {at: place for place, (at, element) in enumerate(self._cells) if not element}
        self.schema = Schema(
            len(self._cells),
            names=tuple(f"{names[at]}[{each}]" if at in lengths else names[at] for at, each in self._cells),
            columns=[columns[at] for at, _ in self._cells],
            lists={names[at]: range(firsts[at], firsts[at] + count) for at, count in lengths.items()},
        )
        self.edges = [0, *itertools.accumulate(sizes)]
        self.rows = self.edges[-1]

    def pick(self, columns: Columns) -> list[Pick]:
        cells = self._cells if columns is None else [self._cells[at] for at in columns]
        picks = []
        for at, run in itertools.groupby(cells, key=lambda cell: cell[0]):
            elements: Sequence[int] = [element for _, element in run]
            if elements == list(range(self._lengths.get(at, 1))):
                elements = range(len(elements))
            picks.append(Pick(at, self.stored_names[at], self._lengths.get(at), elements))
        return picks

    def segment(self, index: int, whole: bool) -> object:
        """A `Segment`, or a task without a key that gives one. `whole` says that one reader has it all."""
        raise NotImplementedError

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        spans = []
        for index, low, high in overlaps(self.edges, start, stop):
            segment = self.segment(index, high - low == self.edges[index + 1] - self.edges[index])
            spans.append(Task(None, Span, segment, low, high))
        return Task(None, ColumnReader, self.pick(columns), *spans)

    def chunks(self, block_rows: int) -> Sequence[int]:
        """Whole segments, since reading part of one costs as much as reading it up to there."""
        most = max(block_rows, _MOST_SEGMENT_BYTES // self.row_bytes())
        cuts = [0]
        for low, high in itertools.pairwise(self.edges):
            if high - cuts[-1] > block_rows and cuts[-1] < low < high:
                cuts.append(low)
            cuts.extend(range(low + most, high, most))
        return cuts


class ColumnReader:
    def __init__(self, picks: Sequence[Pick], *spans: Span) -> None:
        self._picks, self._spans = picks, spans

    def batches(self, rows: int) -> Iterator[list[Any]]:
        columns, first = [pick.column for pick in self._picks], 0
        streams = (segment.batches(start, stop, columns) for segment, start, stop in self._spans)
        # A remote segment sends its requests when it is asked, so each is asked one turn early.
        asked = itertools.pairwise(itertools.chain(streams, [iter(())]))
        ends = itertools.accumulate(stop - start for _, start, stop in self._spans)
        for (stream, _), end in zip(asked, ends, strict=True):
            for arrays in stream:
                batch = []
                for pick, array in zip(self._picks, arrays, strict=True):
                    is_plain = pick.length is None
                    batch += (
                        [array] * len(pick.elements) if is_plain else [self._to_matrix(pick, array, first)]
                    )
                first += len(arrays[0])
                yield batch
            if first < end:
                raise InputError(
                    f"{self._locate_row(first)}: the file lacks rows that it says it has. "
                    "Restore it, or write it again."
                )

    def locate(self, row: int, column: int) -> str:
        names = [
            f"{name}[{each}]" if length else name
            for _, name, length, elements in self._picks
            for each in elements
        ]
        return f'{self._locate_row(row)}, column "{names[column]}"'

    def _locate_row(self, row: int) -> str:
        for segment, start, stop in self._spans:
            if row < stop - start:
                return segment.locate(start + row)
            row -= stop - start
        raise IndexError(row)

    def _to_matrix(self, pick: Pick, lists: Any, first: int) -> Any:
        """A missing list is a row of NaN."""
        if not is_list(lists.type):
            return np.full((len(lists), len(pick.elements)), np.nan)
        lengths = pc.list_value_length(lists).fill_null(pick.length).to_numpy()
        for row in np.flatnonzero(lengths != pick.length):
            raise InputError(
                f'{self._locate_row(first + int(row))}, column "{pick.name}": the list has {lengths[row]} '
                f"values, but the first has {pick.length}. Only lists of one length make a matrix."
            )
        flat = pc.list_flatten(lists)
        is_whole = pa.types.is_integer(flat.type) and not flat.null_count
        values = (flat.to_numpy() if is_whole else to_floats(flat)).reshape(-1, pick.length)
        if lists.null_count:
            present, values = values, np.full((len(lists), values.shape[1]), np.nan)
            values[lists.is_valid().to_numpy(zero_copy_only=False)] = present
        return values if isinstance(pick.elements, range) else values[:, pick.elements]
