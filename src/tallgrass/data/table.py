"""A table is a plan of row blocks over one or more sources, side by side."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import dask.local
import numpy as np
from dask.base import get_scheduler
from dask.task_spec import Task
from numpy.typing import DTypeLike, NDArray

from tallgrass.data.block import Block
from tallgrass.data.cutting import Skipped, bounds_of
from tallgrass.data.dask_array import da
from tallgrass.data.kept import KeptSource, count_rows
from tallgrass.data.lazy_rows import Snapshots, at_once, lazily, of_blocks
from tallgrass.data.naming import Part, row_labels, warn_of_other_order
from tallgrass.data.prepared.mapped import MappedSource, Shape
from tallgrass.data.prepared.probing import PROBED_ROWS, made_up_rows, probe
from tallgrass.data.prepared.steps import Inputs, Step
from tallgrass.data.prepared.verbs import computed, mask_source, with_column
from tallgrass.data.row_map import RowFunction, RowMap
from tallgrass.data.selection import Selection
from tallgrass.data.source import Batch, Graph, Source
from tallgrass.errors import InputError
from tallgrass.identity.identify import digest_of_code
from tallgrass.store.listing import Listing

# Up to this, computing from an array in memory takes less time than planning to.
AT_ONCE_ROWS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Table(Selection):
    """Rows of numbers, read lazily in blocks. `tallgrass.read` makes one.

    Its public face is what stands above `one_each`, with `columns`. The rest serves the engine.
    """

    vector: bool = False
    block_rows: int | None = None
    # Rows at which a block starts, beside the usual ones.
    breaks: tuple[int, ...] = ()
    steps: tuple[Step, ...] = ()
    # Those of a regression's response, where that is a table of its own.
    response_steps: tuple[Step, ...] = ()

    @classmethod
    def of(cls, source: Source) -> Table:
        return cls((Part(source, source.shown),), vector=source.vector)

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
        return row_labels(table.owners)[table.positions() if table.thins else slice(None)]

    def skipped_lines(self) -> Any:
        """A data frame with the file, the number and the kind of each line of text that is not a row."""
        import pandas as pd

        lines = [line for source in self.current().sources for line in source.skipped_lines()]
        return pd.DataFrame(lines, columns=["file", "line", "kind"])

    def __getitem__(self, names: str | Sequence[str]) -> Table:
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

    def where(self, condition: Any) -> Table:
        """The rows for which a condition is true, such as "month <= 6 and origin in ['JFK', 'LGA']".

        It may also be True or False for each row of the source. A row for which it is missing is left out.
        """
        if isinstance(condition, str):
            return replace(self, filters=(*self.filters, computed(self, self.steps, condition, None)))
        mask = mask_source(condition)
        _require_equal_rows([*self.sources, mask])
        warn_of_other_order(self.sources, [mask])
        return replace(self, filters=(*self.filters, Part(mask)))

    def assign(self, /, **expressions: str) -> Table:
        """With new or replaced columns, as in speed="distance / air_time". Each may use the earlier ones."""
        table = self
        for name, expression in expressions.items():
            parts = with_column(table, name, computed(table, table.steps, expression, name))
            replaces = name in table.named or any(name in (each.names or ()) for each in table.owners)
            step = Step("assign", name, expression, replaces=replaces)
            table = replace(table, parts=parts, vector=False, steps=(*table.steps, step))
        return table

    def map(self, function: Callable[[Any], Any]) -> Table:
        """Through a function from a block of rows to as many rows, dense or CSR, in which each stands alone.

        It is tried on a few rows at once. If it gives as many columns as it takes, they keep their names.
        """
        if not callable(function):
            raise InputError(f"map takes a function of a block of rows, not {function!r:.60}.")
        made_up = made_up_rows(self.width, self.dtype, self.sparse)
        try:
            shape = probe(function, made_up if self.pending else self._first_rows(made_up))
        except Exception:
            if not self.pending:
                raise
            shape = probe(function, self.parsed()._first_rows(made_up))
        return self._through("map", getattr(function, "__name__", type(function).__name__), function, shape)

    def normalize(self, total: float = 1e4) -> Table:
        """Each row scaled to this sum. A row of zeros stays as it is."""
        if not (isinstance(total, Real) and 0 < total < np.inf):
            raise InputError(f"total must be a number above 0, not {total!r:.60}.")
        return self._through("normalize", "", float(total))

    def log1p(self) -> Table:
        """log(1 + x) of every value."""
        return self._through("log1p", "", None)

    def one_each(self, names: Sequence[str]) -> Table:
        """A column for each name, in that order."""
        for name in filter(self.named.elements, names):
            raise InputError(
                f'{self.label}, column "{name}": it holds lists, where one value a row is needed. '
                f"Name one of their elements, as in {name}[0]."
            )
        return self[names]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.array.compute(), dtype=dtype)

    def __repr__(self) -> str:
        shown = [
            name for part in self.parts for name in Part(part.source, tuple(part.positions[:20])).names()
        ]
        rows = (
            "rows not counted yet" if self.pending else f"{'up to ' if self.thins else ''}{self.rows:,} rows"
        )
        more = ", ..." if self.width > len(shown) else ""
        return f"Table of {self.label}: {rows}, {self.width:,} columns ({', '.join(map(repr, shown))}{more})"

    @property
    def given_names(self) -> list[str] | None:
        """The names of the columns, or None where they are known only by position."""
        return self.columns if all(part.source.names for part in self.parts) else None

    @property
    def takes_text(self) -> bool:
        """Whether the text of a file is needed, beside its numbers."""
        return self.text or not all(isinstance(each, MappedSource) for each in self.derived)

    @property
    def functions(self) -> list[Any]:
        """The user's own, from `map`."""
        return [
            each.argument for each in self.derived if isinstance(each, MappedSource) and each.verb == "map"
        ]

    @cached_property
    def bounds(self) -> list[int]:
        """Where each block starts, and the last one stops."""
        if self.pending:
            return self._resolved.bounds
        return bounds_of(self, self.row_bytes, self.block_rows, self.breaks, self._skipped)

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
        spans = itertools.pairwise(self.bounds)
        return max((stop - start for start, stop in spans if not self._skipped.has(start)), default=0)

    @property
    def held_bytes(self) -> int:
        """What a task holds at once to read a block."""
        return sum(source.held_bytes(self.longest_block) for source in self.sources)

    @property
    def cells(self) -> tuple[int, ...] | None:
        """The shape of a row, where the table is all of an array of more than two dimensions."""
        return self.parts[0].source.cells if self.is_whole else None

    def positions(self) -> NDArray[np.intp]:
        """Where the rows that are kept lie in the sources."""
        return np.concatenate(
            of_blocks(replace(self, text=self.text or not self.drop).parsed(), Block.kept_rows)
        )

    def beside(self, other: Table) -> Table:
        """Both tables' columns. A row that either leaves out is left out of both."""
        _require_equal_rows([*self.sources, *other.sources])
        warn_of_other_order(self.sources, other.sources)
        return Table(
            (*self.parts, *other.parts),
            self.drop or other.drop,
            (*self.guards, *other.guards),
            block_rows=self.block_rows or other.block_rows,
            steps=self.steps,
            response_steps=self.response_steps,
            filters=tuple(dict.fromkeys((*self.filters, *other.filters))),
            text=self.text or other.text,
        )

    def over(self, sources: Mapping[Source, Source], checked: bool = True) -> Table:
        """The same columns of other sources, such as those that text was parsed into."""
        table = self.moved(sources)
        _require_equal_rows(table.sources if checked else ())
        return table

    def current(self) -> Table:
        """Itself or, if its files have changed since they were opened, the same columns of the new ones."""
        opened = {source: source.current() for source in self.sources}
        return self if all(old is new for old, new in opened.items()) else self.over(opened)

    def outline(self) -> Table:
        """For planning: text that is not parsed yet has about the rows that its head suggests."""
        return (
            self.over({source: source.outline() for source in self.sources}, checked=False)
            if self.pending
            else self
        )

    def replanned(self, block_rows: int) -> Table:
        """The same table in blocks of this many rows."""
        return replace(self, block_rows=block_rows)

    def joined(self, count: int) -> Table:
        """The same table with so many blocks taken as one."""
        return (
            self
            if count <= 1
            else replace(self, block_rows=max(1, self.rows), breaks=(*self.breaks, *self.bounds[:-1:count]))
        )

    def counted(self, counts: Sequence[int]) -> Table:
        """The kept rows as a table that drops none, given how many each block keeps."""
        return Table((Part(KeptSource(self, counts)),), vector=self.vector)

    def block(self, index: int) -> Task:
        """A task without a key that gives the `Block`, to nest in the task that uses it."""
        if self.pending:
            return self._resolved.block(index)
        start, stop = self.bounds[index : index + 2]
        return self.task(start, stop, not self.skips(index))

    def skips(self, index: int) -> bool:
        """Whether the files say that no row of a block passes the filters."""
        return self._skipped.has(self.bounds[index])

    def snapshots(self, index: int) -> Snapshots:
        return [part.source.snapshot(*self.bounds[index : index + 2]) for part in self.read_parts]

    def graph(self) -> Graph:
        """The tasks that blocks refer to: those of Dask input."""
        return {key: task for source in self.sources for key, task in source.graph().items()}

    def map_rows(
        self,
        function: RowFunction,
        tail_shape: tuple[int, ...],
        dtype: DTypeLike,
        columns: Any = None,
        if_small_at_once: bool = False,
    ) -> da.Array:
        """Lazily, `function(batch)` of every batch, with `tail_shape` values for each row.

        Where rows are left out, they are counted at once, since a Dask array needs its shape.
        """
        table = self.only(columns)
        table = table.parsed() if table.pending else table
        if table.thins:
            table = table.counted(of_blocks(table, count_rows, get_scheduler(cls=da.Array)))
        rows = RowMap(function, tail_shape, np.dtype(dtype)).__call__
        is_small = table.rows <= AT_ONCE_ROWS and all(each.is_held for each in table.sources)
        found = (
            at_once(table.task(0, table.rows), rows)
            if if_small_at_once and is_small and not table.functions
            else None
        )
        return lazily(table, rows, tail_shape, dtype) if found is None else found

    def _through(self, verb: str, name: str, argument: Any, shape: Shape | None = None) -> Table:
        inputs = Selection(self.parts, self.drop, self.guards)
        source = MappedSource(verb, argument, inputs, shape)
        takes = Inputs(self.given_names if self.is_whole else self.columns, self.width, self.grid)
        vector = source.vector or (self.vector and source.width == 1)
        return replace(
            self,
            parts=(Part(source),),
            guards=(),
            vector=vector,
            steps=(
                *self.steps,
                Step(verb, name, argument, takes, digest=digest_of_code(argument) if verb == "map" else ""),
            ),
        )

    def _first_rows(self, otherwise: Batch) -> Batch:
        def first(block: Block) -> Batch:
            for batch, bad in block.gapped(PROBED_ROWS, judged=self.drop):
                if (rows := batch.copy() if bad is None else batch[~bad]).shape[0]:
                    return rows
            return otherwise

        index = next((at for at in range(self.blocks) if not self.skips(at)), 0)
        return dask.local.get_sync(self.graph() | {"rows": Task("rows", first, self.block(index))}, "rows")

    def _identity(self) -> object:
        """Of a table that the user's code captures."""
        sources = [(each.fingerprint(), each.options, each.lazy) for each in self.sources]
        return repr(self.layout(self.sources.index)), tuple(sources), tuple(self.functions)

    @cached_property
    def _skipped(self) -> Skipped:
        return Skipped.of(self)

    def parsed(self) -> Table:
        """With any text parsed now, into a scratch folder."""
        return self.over({each: each.resolved(self.used(each)) for each in self.sources if each.pending})

    _resolved = cached_property(parsed)


def _require_equal_rows(sources: Sequence[Source]) -> None:
    """Text is checked once it is parsed."""
    for one, other in itertools.pairwise(source for source in sources if not source.pending):
        if one.rows != other.rows:
            raise InputError(
                f"{one.label} has {one.rows:,} rows, but {other.label} has {other.rows:,}. "
                "Each row is one observation, so they must match."
            )


def _dense(batch: Batch) -> NDArray[Any]:
    return batch if isinstance(batch, np.ndarray) else np.asarray(batch.toarray())
