"""Some columns of sources, side by side, and the task that reads a range of their rows."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from dask.task_spec import GraphNode, Task

from tallgrass.data.block import Block, BlockShape, sparse_batch_rows
from tallgrass.data.coded import CodedRows
from tallgrass.data.grid import Grid
from tallgrass.data.marked import MarkedRows
from tallgrass.data.naming import Names, Part
from tallgrass.data.source import Columns, Excerpt, Source
from tallgrass.store.listing import ChangeCheck
from tallgrass.store.records import Json


class Derived(Source):
    """A source whose rows are computed from those of its `inputs`."""

    inputs: "Selection"

    @property
    def rows(self) -> int:  # type: ignore[override]
        return self.inputs.rows

    def over(self, inputs: "Selection") -> "Derived":
        """The same, of other sources."""
        raise NotImplementedError

    def described(self) -> Json:
        """What it does to its inputs."""
        raise NotImplementedError

    def live_runs(self) -> tuple[Sequence[int], Any] | None:
        """Of a filter: some edges, and whether a row between each two may pass."""
        return None


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    parts: tuple[Part, ...]
    drop: bool = False
    # Columns left out of a selection still decide which rows are dropped, so selections stay in line.
    guards: tuple[Part, ...] = ()
    _: KW_ONLY
    # Columns that are above 0 in the rows to use.
    filters: tuple[Part, ...] = ()
    # Whether the operation takes text columns too. Blocks give them as codes.
    text: bool = False

    @cached_property
    def columns(self) -> list[str]:
        """The names of the columns. Those of an array are x0, x1 and so on."""
        return [name for part in self.parts for name in part.names()]

    @cached_property
    def named(self) -> Names:
        return Names(self.parts, self.label, self.owners)

    @property
    def label(self) -> str:
        return " and ".join(dict.fromkeys(part.source.label for part in self.parts))

    @property
    def rows(self) -> int:
        """The rows of the sources, those that will be left out included."""
        return self.parts[0].source.rows

    @property
    def width(self) -> int:
        return sum(len(part.positions) for part in self.parts)

    @property
    def sparse(self) -> bool:
        return any(part.source.sparse for part in self.parts)

    @property
    def thins(self) -> bool:
        """Whether some rows may be left out."""
        return self.drop or bool(self.filters)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """float32 if that is what every column is stored as, else float64."""
        if self.text and any(self.faults()):
            return np.dtype(np.float64)
        stored = [part.source.dtype(part.columns) for part in self.parts]
        single = all(dtype.kind == "f" and dtype.itemsize <= 4 for dtype in stored)
        return np.dtype(np.float32 if single else np.float64)

    @cached_property
    def sources(self) -> list[Source]:
        """Those that are read, as opposed to derived."""
        return _stored(self.every_part())

    @cached_property
    def owners(self) -> list[Source]:
        """Those of them that the columns come from."""
        return _stored(Selection(self.parts).every_part())

    @property
    def row_bytes(self) -> int:
        return max(1, sum(source.row_bytes() for source in self.owners))

    @property
    def derived(self) -> list[Derived]:
        return list({each: None for each, _ in self.every_part() if isinstance(each, Derived)})

    @property
    def pending(self) -> bool:
        """Whether some source is text. Asking such a table for its rows or blocks parses it."""
        return any(source.pending for source in self.sources)

    @property
    def grid(self) -> Grid | None:
        """That of the first source, where the table begins with all of it."""
        return self.parts[0].source.grid if self.parts[0].columns is None else None

    @property
    def is_whole(self) -> bool:
        """Whether it is all of one source."""
        return len(self.parts) == 1 and self.parts[0].columns is None

    def faults(self) -> list[str | None]:
        """For each column, why it is not numbers. Of text that is not parsed yet, only the head is judged."""
        return [part.source.fault(at) for part in self.parts for at in part.positions]

    def every_part(self) -> Iterator[Part]:
        """With the guards, the filters, and the inputs of what is derived."""
        seen, waiting = set[Source](), [*self.parts, *self.guards, *self.filters][::-1]
        while waiting:
            yield (part := waiting.pop())
            if isinstance(part.source, Derived) and part.source not in seen:
                seen.add(part.source)
                waiting += [*part.source.inputs.parts, *part.source.inputs.guards][::-1]

    def used(self, source: Source) -> Sequence[int]:
        """The columns of a source that have to be parsed."""
        parts = [part for part in self.every_part() if part.source is source and source.names]
        return sorted({at for part in parts for at in part.positions})

    def only(self, columns: Sequence[int] | None) -> Self:
        """Some columns, by position. The others have no say in which rows are dropped."""
        if columns is None:
            return self
        if len(self.parts) > 1:
            single = [Part(part.source, (at,)) for part in self.parts for at in part.positions]
            return replace(self, parts=joined([single[at] for at in columns]))
        source, positions = self.parts[0].source, self.parts[0].positions
        return replace(self, parts=(Part(source, tuple(positions[at] for at in map(int, columns))),))

    def moved(self, sources: Mapping[Source, Source]) -> Self:
        """The same columns of other sources."""
        return self._moved(dict(sources))

    def layout(self, name: Callable[[Source], Json]) -> dict[str, Json]:
        """As JSON, given the `name` of each source that is read."""

        def listed(parts: tuple[Part, ...]) -> Json:
            return [
                [
                    each.described() | each.inputs.layout(name) if isinstance(each, Derived) else name(each),
                    columns and list(columns),
                ]
                for each, columns in parts
            ]

        filters = {"filters": listed(self.filters)} if self.filters else {}
        return {"parts": listed(self.parts), "guards": listed(self.guards), "drop": self.drop, **filters}

    def task(self, start: int, stop: int, is_read: bool = True) -> Task:
        """A task without a key that gives the `Block`, to nest in the task that uses it."""
        is_read = is_read and stop > start
        pieces = [self._piece(part, start, stop) for part in (*self.read_parts, *self.filters) if is_read]
        files = tuple(
            listing for source in self.sources if is_read for listing in source.watched(start, stop)
        )
        if all(source.reads_late for source in self.sources):  # A task less, of which there may be millions.
            return Task(None, Block.watching, self._reading, start, stop, files, *pieces)
        return Task(None, Block, self._reading, start, stop, Task(None, ChangeCheck, files), *pieces)

    def tasks_at_once(self, bounds: Sequence[int]) -> Task | None:
        """One that gives the `Block` between each two bounds, if the sources allow it."""
        if self.filters or self.text or any(source.options.missing_numbers for source, _ in self.read_parts):
            return None
        excerpts = [(source.excerpt(bounds[0], bounds[-1]), columns) for source, columns in self.read_parts]
        if not all(excerpt for excerpt, _ in excerpts) or bounds[0] == bounds[-1]:
            return None
        return Task(None, _blocks, self._reading, bounds, excerpts)

    def inner_task(self, start: int, stop: int) -> Task:
        """The same within another block, which watches the files."""
        pieces = (self._piece(part, start, stop) for part in self.read_parts)
        return Task(None, Block.watching, self._reading, start, stop, (), *pieces)

    @cached_property
    def read_parts(self) -> tuple[Part, ...]:
        """The parts, then each guard's numeric columns that no earlier part reads."""
        parts = list(joined(self.parts))
        for source, columns in self.guards:
            read = {position for part in parts if part.source is source for position in part.positions}
            if unread := [at for at in Part(source, source.numeric(columns)).positions if at not in read]:
                parts.append(Part(source, tuple(unread)))
        return joined(parts)

    @cached_property
    def _reading(self) -> BlockShape:
        widths = tuple(len(part.positions) for part in joined(self.parts))
        unshown = len(self.read_parts[len(widths) - 1].positions) - widths[-1]
        sparse = self.sparse and sparse_batch_rows(self.row_bytes, self.width)
        return BlockShape(self.width, self.dtype, sparse, self.drop, widths, unshown, len(self.filters))

    def _piece(self, part: Part, start: int, stop: int) -> GraphNode:
        source = part.source
        is_text = tuple(bool(source.fault(at)) for at in part.positions) if self.text and source.names else ()
        if not any(is_text):
            return numbers_of(part, start, stop)
        numbers = source.numeric(part.columns)
        piece = None if numbers == () else numbers_of(Part(source, numbers), start, stop)
        text = source.piece(start, stop, tuple(itertools.compress(part.positions, is_text)))
        return Task(None, CodedRows, is_text, source.typed, source.absent, piece, text)

    def _moved(self, known: dict[Source, Source]) -> Self:
        def other(source: Source) -> Source:
            if isinstance(source, Derived) and source not in known:
                known[source] = source.over(source.inputs._moved(known))
            return known.get(source, source)

        parts, guards, filters = (
            tuple(Part(other(source), columns) for source, columns in each)
            for each in (self.parts, self.guards, self.filters)
        )
        return replace(self, parts=parts, guards=guards, filters=filters)


def numbers_of(part: Part, start: int, stop: int) -> GraphNode:
    piece, marks = part.source.piece(start, stop, part.columns), part.source.options.missing_numbers
    return Task(None, MarkedRows, marks, piece) if marks else piece


def joined(parts: Sequence[Part]) -> tuple[Part, ...]:
    """Neighbours of one source as one part, so that it is read once."""
    runs = [list(run) for _, run in itertools.groupby(parts, key=lambda part: part.source)]
    return tuple(
        Part(run[0].source, tuple(at for part in run for at in part.positions)) if run[1:] else run[0]
        for run in runs
    )


def _blocks(
    reading: BlockShape, bounds: Sequence[int], excerpts: list[tuple[Excerpt, Columns]]
) -> list[Block]:
    def block(start: int, stop: int) -> Block:
        files = [listing for excerpt, _ in excerpts for listing in excerpt.watched(start, stop)]
        pieces = (excerpt.piece(start, stop, columns)({}) for excerpt, columns in excerpts)
        return Block.watching(reading, start, stop, files, *pieces)

    return list(itertools.starmap(block, itertools.pairwise(bounds)))


def _stored(parts: Iterator[Part]) -> list[Source]:
    return list({source: None for source, _ in parts if not isinstance(source, Derived)})
