"""A table is a plan of row blocks over one or more sources, side by side."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
from dask.base import get_scheduler
from dask.task_spec import GraphNode, Task
from numpy.typing import DTypeLike, NDArray

from tallgrass.data.block import Block, BlockShape
from tallgrass.data.coded import CodedRows
from tallgrass.data.grid import Grid
from tallgrass.data.kept import KeptSource, count_rows
from tallgrass.data.lazy_rows import Snapshots, lazily, of_blocks
from tallgrass.data.marked import MarkedRows
from tallgrass.data.naming import Names, Part, row_labels, warn_of_other_order
from tallgrass.data.row_map import RowFunction, RowMap
from tallgrass.data.source import Graph, Panel, Source
from tallgrass.errors import InputError
from tallgrass.store.listing import Listing, Watch

MOST_BLOCK_BYTES = 1 << 26
_LEAST_BLOCK_BYTES = 1 << 22
_WANTED_BLOCKS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Rows of numbers, read lazily in blocks. `tallgrass.read` makes one.

    Its public face is `array`, `columns`, `coords`, `row_labels()`, `skipped_lines()`, `table["y"]` and
    `table[["a", "b"]]`. The rest serves the engine.
    """

    parts: tuple[Part, ...]
    drop: bool = False
    # Columns left out of a selection still decide which rows are dropped, so selections stay in line.
    guards: tuple[Part, ...] = ()
    vector: bool = False
    block_rows: int | None = None
    # Whether the operation takes text columns too. Blocks give them as codes.
    text: bool = False
    # Rows at which a block starts, beside the usual ones.
    breaks: tuple[int, ...] = ()

    @classmethod
    def of(cls, source: Source) -> "Table":
        return cls((Part(source, source.shown),), vector=source.vector)

    @cached_property
    def columns(self) -> list[str]:
        """The names of the columns. Those of an array are x0, x1 and so on."""
        return [name for part in self.parts for name in part.names()]

    @property
    def array(self) -> da.Array:
        """The table as a Dask array of floats."""
        return self.current().map_rows(_dense, () if self.vector else (self.width,), self.dtype)

    @property
    def coords(self) -> dict[str, Any]:
        """The coordinates of the columns of a labelled array."""
        return {name: values for name, _, values in self.grid.coords} if self.grid else {}

    def row_labels(self) -> Any:
        """A pandas index with the label of each row that is kept or, if it has none, its position."""
        table = self.current()
        labels = row_labels([part.source for part in table.parts])
        if not table.drop:
            return labels
        return labels[np.concatenate(of_blocks(table.parsed(), Block.kept_rows))]

    def skipped_lines(self) -> Any:
        """A data frame with the file, the number and the kind of each line of text that is not a row."""
        import pandas as pd

        lines = [line for source in self.current().sources for line in source.skipped_lines()]
        return pd.DataFrame(lines, columns=["file", "line", "kind"])

    def __getitem__(self, names: str | Sequence[str]) -> "Table":
        wanted = [names] if isinstance(names, str) else list(names)
        if not wanted:
            raise InputError(f"No columns of {self.label} were chosen. Name at least one.")
        runs = itertools.groupby(
            (place for name in wanted for place in self.named.places(name)), lambda at: at[0]
        )
        parts = tuple(Part(source, tuple(position for _, position in run)) for source, run in runs)
        guards = (*self.parts, *self.guards) if self.drop else ()
        vector = isinstance(names, str) and not self.named.elements(names)
        return replace(self, parts=parts, guards=guards, vector=vector)

    def one_each(self, names: Sequence[str]) -> "Table":
        """A column for each name, in that order."""
        for name in filter(self.named.elements, names):
            raise InputError(
                f'{self.label}, column "{name}": it holds lists, where one value a row is needed. '
                f"Name one of their elements, as in {name}[0]."
            )
        return self[names]

    @cached_property
    def named(self) -> Names:
        return Names(self.parts, self.label)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.array.compute(), dtype=dtype)

    def __repr__(self) -> str:
        shown = [
            name for part in self.parts for name in Part(part.source, tuple(part.positions[:20])).names()
        ]
        rows = (
            "rows not counted yet" if self.pending else f"{'up to ' if self.drop else ''}{self.rows:,} rows"
        )
        more = ", ..." if self.width > len(shown) else ""
        return f"Table of {self.label}: {rows}, {self.width:,} columns ({', '.join(map(repr, shown))}{more})"

    @property
    def label(self) -> str:
        return " and ".join(dict.fromkeys(part.source.label for part in self.parts))

    @property
    def rows(self) -> int:
        """The rows of the sources, those that will be dropped included."""
        return self.parts[0].source.rows

    @property
    def width(self) -> int:
        return sum(len(part.positions) for part in self.parts)

    @property
    def sparse(self) -> bool:
        return any(part.source.sparse for part in self.parts)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """float32 if that is what every column is stored as, else float64."""
        if self.text and any(self.faults()):
            return np.dtype(np.float64)
        stored = [part.source.dtype(part.columns) for part in self.parts]
        single = all(dtype.kind == "f" and dtype.itemsize <= 4 for dtype in stored)
        return np.dtype(np.float32 if single else np.float64)

    @property
    def row_bytes(self) -> int:
        return max(1, sum(source.row_bytes() for source in {part.source for part in self.parts}))

    @property
    def sources(self) -> list[Source]:
        return list(dict.fromkeys(part.source for part in (*self.parts, *self.guards)))

    @property
    def pending(self) -> bool:
        """Whether some source is text. Asking such a table for its rows or blocks parses it."""
        return any(source.pending for source in self.sources)

    @cached_property
    def bounds(self) -> list[int]:
        """Where each block starts, and the last one stops. It follows from the data alone."""
        if self.pending:
            return self._resolved.bounds
        if self.block_rows is not None:
            cuts: Sequence[int] = range(0, self.rows, self.block_rows)
        else:
            share = self.rows * self.row_bytes // _WANTED_BLOCKS
            size = min(max(share, _LEAST_BLOCK_BYTES), MOST_BLOCK_BYTES)
            widest = max(self.sources, key=lambda source: source.row_bytes())
            cuts = widest.cuts(max(1, size // self.row_bytes))
        return [*sorted({0, *cuts, *self.breaks}), self.rows]

    @property
    def blocks(self) -> int:
        return len(self.bounds) - 1

    @property
    def locations(self) -> list[str]:
        return [location for source in self.sources for location in source.locations]

    @property
    def listings(self) -> list[Listing]:
        return [listing for source in self.sources for listing in source.listings]

    @property
    def longest_block(self) -> int:
        return max(stop - start for start, stop in itertools.pairwise(self.bounds))

    @property
    def held_bytes(self) -> int:
        """What a task holds at once to read a block."""
        return sum(source.held_bytes(self.longest_block) for source in self.sources)

    def faults(self) -> list[str | None]:
        """For each column, why it is not numbers. Of text that is not parsed yet, only the head is judged."""
        return [part.source.fault(at) for part in self.parts for at in part.positions]

    @property
    def grid(self) -> Grid | None:
        """That of the first source, where the table begins with all of it."""
        return self.parts[0].source.grid if self.parts[0].columns is None else None

    @property
    def cells(self) -> tuple[int, ...] | None:
        """The shape of a row, where the table is all of an array of more than two dimensions."""
        return self.parts[0].source.cells if len(self.parts) == 1 and self.parts[0].columns is None else None

    def only(self, columns: Sequence[int] | None) -> "Table":
        """Some columns, by position. The others have no say in which rows are dropped."""
        if columns is None:
            return self
        if len(self.parts) > 1:
            single = [Part(part.source, (at,)) for part in self.parts for at in part.positions]
            return replace(self, parts=tuple(_joined([single[at] for at in columns])))
        source, positions = self.parts[0].source, self.parts[0].positions
        return replace(self, parts=(Part(source, tuple(positions[at] for at in map(int, columns))),))

    def head(self, rows: int) -> "Table":
        """The first rows of a table of one whole array."""
        source = copy.copy(self.parts[0].source)
        source.rows = rows
        return Table((Part(source),), block_rows=rows)

    def beside(self, other: "Table") -> "Table":
        """Both tables' columns. A row that either drops is dropped from both."""
        _require_equal_rows([*self.sources, *other.sources])
        warn_of_other_order(self.sources, other.sources)
        return Table(
            (*self.parts, *other.parts),
            self.drop or other.drop,
            (*self.guards, *other.guards),
            block_rows=self.block_rows or other.block_rows,
            text=self.text or other.text,
        )

    def over(self, sources: Mapping[Source, Source], checked: bool = True) -> "Table":
        """The same columns of other sources, such as those that text was parsed into."""

        def moved(parts: tuple[Part, ...]) -> tuple[Part, ...]:
            return tuple(Part(sources.get(source, source), columns) for source, columns in parts)

        table = replace(self, parts=moved(self.parts), guards=moved(self.guards))
        _require_equal_rows(table.sources if checked else ())
        return table

    def current(self) -> "Table":
        """Itself or, if its files have changed since they were opened, the same columns of the new ones."""
        opened = {source: source.current() for source in self.sources}
        return self if all(old is new for old, new in opened.items()) else self.over(opened)

    def outline(self) -> "Table":
        """For planning: text that is not parsed yet has about the rows that its head suggests."""
        return (
            self.over({source: source.outline() for source in self.sources}, checked=False)
            if self.pending
            else self
        )

    def replanned(self, block_rows: int) -> "Table":
        """The same table in blocks of this many rows."""
        return replace(self, block_rows=block_rows)

    def joined(self, count: int) -> "Table":
        """The same table with so many blocks taken as one."""
        return (
            self
            if count <= 1
            else replace(self, block_rows=max(1, self.rows), breaks=(*self.breaks, *self.bounds[:-1:count]))
        )

    def counted(self, counts: Sequence[int]) -> "Table":
        """The kept rows as a table that drops none, given how many each block keeps."""
        return Table((Part(KeptSource(self, counts)),), vector=self.vector)

    def block(self, index: int) -> Task:
        """A task without a key that gives the `Block`, to nest in the task that uses it."""
        if self.pending:
            return self._resolved.block(index)
        start, stop = self.bounds[index : index + 2]
        pieces = [self._piece(part, start, stop) for part in self._read_parts if stop > start]
        files = [
            listing for source in self.sources if stop > start for listing in source.watched(start, stop)
        ]
        if all(source.reads_late for source in self.sources):  # A task less, of which there may be millions.
            return Task(None, Block.watching, self._reading, start, stop, tuple(files), *pieces)
        return Task(None, Block, self._reading, start, stop, Task(None, Watch, tuple(files)), *pieces)

    def snapshots(self, index: int) -> Snapshots:
        return [part.source.snapshot(*self.bounds[index : index + 2]) for part in self._read_parts]

    def graph(self) -> Graph:
        """The tasks that blocks refer to: those of Dask input."""
        return {key: task for source in self.sources for key, task in source.graph().items()}

    def map_rows(
        self, function: RowFunction, tail_shape: tuple[int, ...], dtype: DTypeLike, columns: Any = None
    ) -> da.Array:
        """Lazily, `function(panel)` of every panel, with `tail_shape` values for each row.

        Where rows are dropped, they are counted at once, since a Dask array needs its shape.
        """
        if columns is not None:
            return self.only(columns).map_rows(function, tail_shape, dtype)
        if self.pending:
            return self.parsed().map_rows(function, tail_shape, dtype)
        if self.drop:
            counts = of_blocks(self, count_rows, get_scheduler(cls=da.Array))
            return self.counted(counts).map_rows(function, tail_shape, dtype)
        return lazily(self, RowMap(function, tail_shape, np.dtype(dtype)).__call__, tail_shape, dtype)

    def _piece(self, part: Part, start: int, stop: int) -> GraphNode:
        source = part.source
        is_text = tuple(bool(source.fault(at)) for at in part.positions) if self.text and source.names else ()
        numbers = source.numeric(part.columns) if any(is_text) else part.columns
        piece = None if numbers == () else source.piece(start, stop, numbers)
        if piece is not None and (marks := source.options.missing_numbers):
            piece = Task(None, MarkedRows, marks, piece)
        if piece is not None and not any(is_text):
            return piece
        text = source.piece(start, stop, tuple(itertools.compress(part.positions, is_text)))
        return Task(None, CodedRows, is_text, source.typed, source.absent, piece, text)

    def _identity(self) -> object:
        """Of a table that the user's code captures."""
        sources = [(each.fingerprint(), each.options, each.lazy) for each in self.sources]
        return tuple(part.columns for part in self.parts), self.drop, tuple(sources)

    def used(self, source: Source) -> Sequence[int]:
        """The columns of a source that have to be parsed."""
        parts = [part for part in (*self.parts, *self.guards) if part.source is source and source.names]
        return sorted({at for part in parts for at in part.positions})

    def parsed(self) -> "Table":
        """With any text parsed now, into a scratch folder."""
        return self.over({each: each.resolved(self.used(each)) for each in self.sources if each.pending})

    _resolved = cached_property(parsed)

    @cached_property
    def _reading(self) -> BlockShape:
        shown = len(self._shown_parts)
        unshown = len(self._read_parts[shown - 1].positions) - len(self._shown_parts[-1].positions)
        return BlockShape(self.width, self.dtype, self.sparse, self.drop, shown, unshown)

    @cached_property
    def _shown_parts(self) -> list[Part]:
        return _joined(self.parts)

    @cached_property
    def _read_parts(self) -> list[Part]:
        """The parts, then each guard's numeric columns that no earlier part reads."""
        parts = list(self._shown_parts)
        for source, columns in self.guards:
            read = {position for part in parts if part.source is source for position in part.positions}
            if unread := [at for at in Part(source, source.numeric(columns)).positions if at not in read]:
                parts.append(Part(source, tuple(unread)))
        return _joined(parts)


def _joined(parts: Sequence[Part]) -> list[Part]:
    """Neighbours of one source as one part, so that it is read once."""
    runs = [list(run) for _, run in itertools.groupby(parts, key=lambda part: part.source)]
    return [
        Part(run[0].source, tuple(at for part in run for at in part.positions)) if run[1:] else run[0]
        for run in runs
    ]


def _require_equal_rows(sources: Sequence[Source]) -> None:
    """Text is checked once it is parsed."""
    for one, other in itertools.pairwise(source for source in sources if not source.pending):
        if one.rows != other.rows:
            raise InputError(
                f"{one.label} has {one.rows:,} rows, but {other.label} has {other.rows:,}. "
                "Each row is one observation, so they must match."
            )


def _dense(panel: Panel) -> NDArray[Any]:
    return panel if isinstance(panel, np.ndarray) else np.asarray(panel.toarray())
