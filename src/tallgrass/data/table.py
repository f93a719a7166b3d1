"""A table is some columns of sources, side by side, in blocks of rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from dask.base import get_scheduler
from dask.task_spec import Task
from numpy.typing import DTypeLike, NDArray

from tallgrass.data.block import Block, RowFunction, RowMap, count_rows
from tallgrass.data.block_tasks import BlockTasks, Skipped, find_bounds
from tallgrass.data.dask_array import da
from tallgrass.data.grid import Grid
from tallgrass.data.kept import KeptSource
from tallgrass.data.lazy import compute_at_once, compute_blocks, fold_here, make_lazy
from tallgrass.data.names import Names, Part, Use, join_parts
from tallgrass.data.prepared import expression, filled, mapped
from tallgrass.data.prepared.steps import DerivedSource, Fold, Step
from tallgrass.data.row_labels import read_row_labels, require_paired_rows
from tallgrass.data.source import (
    Batch,
    Column,
    ColumnRequest,
    Graph,
    Source,
    StagedSource,
    is_pending,
    is_single,
    quoted,
    refresh,
)
from tallgrass.errors import InputError
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json

# Up to this, computing from an array in memory takes less time than planning to.
AT_ONCE_ROWS = 16
# What the tasks of a table's array are called, once it has been through some steps.
PREPARED = "prepared"


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Rows of numbers, read lazily in blocks. `tallgrass.read` makes one.

    Its public face is what stands above `__array__`. The rest serves the engine.
    """

    parts: tuple[Part, ...]
    drop: bool = False
    # Columns left out of a selection still decide which rows are dropped, so selections stay in line.
    guards: tuple[Part, ...] = ()
    vector: bool = False
    block_rows: int | None = None
    _: KW_ONLY
    # Columns that are above 0 in the rows to use.
    filters: tuple[Part, ...] = ()
    # Whether the operation takes text columns too, which blocks give as codes.
    text: bool = False
    # Whether it can do with gaps in those, which then drop no row.
    text_gaps: bool = False
    # Whether it asks of every column of numbers if its spelling matters.
    spellings: bool = False
    # Whether levels keep their spelling.
    verbatim: bool = False
    # Rows at which a block starts, beside the usual ones.
    breaks: tuple[int, ...] = ()
    steps: tuple[Step, ...] = ()
    # Those of a regression's response, where that is a table of its own.
    response_steps: tuple[Step, ...] = ()

    @cached_property
    def columns(self) -> list[str]:
        """The names of the columns. Those of an array are x0, x1 and so on."""
        return [name for part in self.parts for name in part.names()]

    @property
    def array(self) -> da.Array:
        """The table as a Dask array of floats."""
        table, shape = self.current(), () if self.vector else (self.width,)
        return table.map_rows(_dense, shape, self.dtype, name=PREPARED if self.steps else "rows")

    @property
    def coords(self) -> dict[str, Any]:
        """The coordinates of the columns of a labelled array."""
        return {name: values for name, _, values in self.grid.coords} if self.grid else {}

    def row_labels(self) -> Any:
        """A pandas index with the label of each row that is kept or, if it has none, its position."""
        table = self.current()
        return read_row_labels(table.owners)[table.positions() if table.thins else slice(None)]

    def skipped_lines(self) -> Any:
        """A data frame with the file, the number and the kind of each line of text that is not a row."""
        import pandas as pd

        from tallgrass.data.text.source import TextSource

        texts = (each for each in self.current().sources if isinstance(each, TextSource))
        lines = [line for source in texts for line in source.find_skipped_lines()]
        return pd.DataFrame(lines, columns=["file", "line", "kind"])

    def __getitem__(self, names: str | Sequence[str]) -> Table:
        wanted = [names] if isinstance(names, str) else list(names)
        if not wanted:
            raise InputError(f"No columns of {self.label} were chosen. Name at least one.")
        places = (place for name in wanted for place in self.named.places(name))
        runs = itertools.groupby(places, lambda place: place[0])
        parts = tuple(Part(source, tuple(position for _, position in run)) for source, run in runs)
        guards = (*self.parts, *self.guards) if self.drop else ()
        vector = isinstance(names, str) and not self.named.elements(names)
        return replace(self, parts=parts, guards=guards, vector=vector)

    def where(self, condition: Any) -> Table:
        """The rows for which a condition is true, such as "month <= 6 and origin in ['JFK', 'LGA']".

        It may also be True or False for each row of the source. A row for which it is missing is left out.
        """
        if isinstance(condition, str):
            return replace(self, filters=(*self.filters, expression.compute_column(self, condition, None)))
        mask = expression.open_mask(condition)
        _require_equal_rows([*self.sources, mask])
        require_paired_rows(self.sources, [mask])
        return replace(self, filters=(*self.filters, Part(mask)))

    def assign(self, /, **expressions: str) -> Table:
        """With new or replaced columns, as in speed="distance / air_time". Each may use the earlier ones."""
        table = self
        for name, text in expressions.items():
            table = expression.assign_column(table, name, text)
        return table

    def map(self, function: Callable[[Any], Any], *, as_fitted: bool = False) -> Table:
        """Through a function from a block of rows to as many rows, dense or CSR, in which each stands alone.

        It is tried on a few rows at once. If it gives as many columns as it takes, they keep their names.
        With `as_fitted`, a fit takes it for its own function of that name, though their code differs.
        """
        return mapped.map_function(self, function, as_fitted)

    def normalize(self, total: float = 1e4, *, norm: Literal["l1", "l2"] = "l1") -> Table:
        """Each row scaled to this sum or, with norm="l2", to this length. A row of zeros stays as it is."""
        return mapped.normalize_rows(self, total, norm)

    def log1p(self) -> Table:
        """log(1 + x) of every value."""
        return mapped.add_step(self, Step("log1p", "", None))

    def fill(self, value: float | Literal["mean"]) -> Table:
        """With this number, or their column's "mean", in place of missing numbers."""
        return filled.fill_gaps(self, value)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.array.compute(), dtype=dtype)

    def __repr__(self) -> str:
        heads = (Part(part.source, tuple(part.positions[:20])) for part in self.parts)
        shown = [name for part in heads for name in part.names()]
        rows = "rows not counted yet"
        if not any(map(is_pending, self.sources)):
            rows = f"{'up to ' if self.thins else ''}{self.rows:,} rows"
        more = ", ..." if self.width > len(shown) else ""
        return f"Table of {self.label}: {rows}, {self.width:,} columns ({', '.join(map(repr, shown))}{more})"

    # Its columns.

    @classmethod
    def of(cls, source: Source) -> Table:
        return cls((Part(source, source.schema.shown),), vector=source.schema.vector)

    @property
    def label(self) -> str:
        return " and ".join(dict.fromkeys(part.source.label for part in self.parts))

    @property
    def width(self) -> int:
        return sum(len(part.positions) for part in self.parts)

    @property
    def sparse(self) -> bool:
        return any(part.source.schema.sparse for part in self.parts)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """float32 if that is what every column is stored as, else float64. Refuses what is not numbers."""
        are_single = []
        for part in self.parts:
            if part.source.schema.columns is None and not part.use:
                are_single.append(is_single(part.source.schema.dtype))
                continue
            columns = part.describe()
            are_single += [each.is_single for each in columns]
            faults = [
                (name, each.fault) for name, each in zip(part.names(), columns, strict=True) if each.fault
            ]
            if faults and not self.text:
                others = f" Nor are these columns numbers: {quoted([name for name, _ in faults[1:]])}."
                raise InputError(
                    f"{faults[0][1]}{others * (len(faults) > 1)} Correct the data, or choose the columns "
                    "to use, as in tallgrass.read(source, columns=[...]) (--columns)."
                )
        return np.dtype(np.float32 if all(are_single) else np.float64)

    @cached_property
    def named(self) -> Names:
        return Names(self.parts, self.label, self.owners)

    @property
    def given_names(self) -> list[str] | None:
        """The names of the columns, or None where they are known only by position."""
        return self.columns if all(part.source.schema.names for part in self.parts) else None

    @property
    def is_whole(self) -> bool:
        """Whether it is all of one source."""
        return len(self.parts) == 1 and self.parts[0].columns is None

    @property
    def grid(self) -> Grid | None:
        """That of the first source, where the table begins with all of it."""
        return self.parts[0].source.schema.grid if self.parts[0].columns is None else None

    @property
    def cells(self) -> tuple[int, ...] | None:
        """The shape of a row, where the table is all of an array of more than two dimensions."""
        return self.parts[0].source.schema.cells if self.is_whole else None

    def describe(self) -> list[Column]:
        """Of text that is not parsed yet, only the head is judged."""
        return [column for part in self.parts for column in part.describe()]

    def find_epsilons(self) -> NDArray[np.float64]:
        """For each column, that of the coarsest floats that its values were ever stored as; 0 for float64."""
        parts = [part.source.schema.find_epsilons()[np.array(part.positions, int)] for part in self.parts]
        return np.concatenate([np.zeros(0), *parts])

    def faults(self) -> list[str | None]:
        """For each column, why it is not numbers."""
        return [column.fault for column in self.describe()]

    def one_each(self, names: Sequence[str]) -> Table:
        """A column for each name, in that order."""
        for name in filter(self.named.elements, names):
            raise InputError(
                f'{self.label}, column "{name}": it holds lists, where one value a row is needed. '
                f"Name one of their elements, as in {name}[0]."
            )
        return self[names]

    def only(self, columns: Sequence[int] | None) -> Table:
        """Some columns, by position. The others have no say in which rows are dropped."""
        if columns is None:
            return self
        if len(self.parts) > 1:
            single = [each for part in self.parts for each in part.split()]
            return replace(self, parts=join_parts([single[at] for at in columns]))
        (part,) = self.parts
        positions = part.positions
        return replace(self, parts=(part._replace(columns=tuple(positions[int(at)] for at in columns)),))

    def with_ids(self, columns: Collection[int], use: Use = "ids") -> Table:
        """The columns at these positions name things, so that 007 is not 7."""
        single = [each for part in self.parts for each in part.split()] if columns else []
        # Only what was written as text has a spelling.
        marked = [
            at
            for at in columns
            if use == "text" or single[at].source.origin.is_text or single[at].describe()[0].spelling
        ]
        for at in marked:
            single[at] = single[at]._replace(use=use)
        return replace(self, parts=join_parts(single)) if marked else self

    def beside(self, other: Table) -> Table:
        """Both tables' columns. A row that either leaves out is left out of both."""
        _require_equal_rows([*self.sources, *other.sources])
        require_paired_rows(self.sources, other.sources)
        return Table(
            (*self.parts, *other.parts),
            self.drop or other.drop,
            (*self.guards, *other.guards),
            block_rows=self.block_rows or other.block_rows,
            filters=tuple(dict.fromkeys((*self.filters, *other.filters))),
            text=self.text or other.text,
            verbatim=self.verbatim or other.verbatim,
            steps=self.steps,
            response_steps=self.response_steps,
        )

    # Its sources.

    def every_part(self) -> Iterator[Part]:
        """With the guards, the filters, and the inputs of what is derived."""
        seen, waiting = set[Source](), [*self.parts, *self.guards, *self.filters][::-1]
        while waiting:
            yield (part := waiting.pop())
            if isinstance(part.source, DerivedSource) and part.source not in seen:
                seen.add(part.source)
                inputs = part.source.inputs
                waiting += [*inputs.parts, *inputs.guards, *inputs.filters][::-1]

    @cached_property
    def sources(self) -> list[Source]:
        """Those that are read, as opposed to derived."""
        every = (part.source for part in self.every_part())
        return list({each: None for each in every if not isinstance(each, DerivedSource)})

    @cached_property
    def owners(self) -> list[Source]:
        """Those of them that the columns come from."""
        return Table(self.parts).sources if self.guards or self.filters else self.sources

    @property
    def derived(self) -> list[DerivedSource]:
        return list({each: None for each, *_ in self.every_part() if isinstance(each, DerivedSource)})

    @property
    def functions(self) -> list[Any]:
        """The user's own, from `map`."""
        return [each.step.argument for each in self.derived if each.step.verb == "map"]

    @property
    def locations(self) -> list[str]:
        return [location for source in self.sources for location in source.origin.locations]

    @property
    def listings(self) -> list[Listing]:
        return [listing for source in self.sources for listing in source.origin.listings]

    def graph(self) -> Graph:
        """The tasks that blocks refer to: those of Dask input."""
        return {key: task for source in self.sources for key, task in source.origin.graph.items()}

    def layout(self, name: Callable[[Source], Json]) -> dict[str, Json]:
        """As JSON, given the `name` of each source that is read."""

        def list_part(part: Part) -> Json:
            source = part.source
            is_derived = isinstance(source, DerivedSource)
            named = source.describe() | source.inputs.layout(name) if is_derived else name(source)  # type: ignore[attr-defined]
            return [named, part.columns and list(part.columns), *([part.use] if part.use else [])]

        parts, guards, filters = (
            list(map(list_part, each)) for each in (self.parts, self.guards, self.filters)
        )
        return {"parts": parts, "guards": guards, "drop": self.drop} | (
            {"filters": filters} if filters else {}
        )

    def over(self, sources: Mapping[Source, Source], checked: bool = True) -> Table:
        """The same columns of other sources, such as those that text was parsed into."""
        table = self._move(dict(sources)) if sources else self
        _require_equal_rows(table.sources if checked else ())
        return table

    def current(self) -> Table:
        """Itself or, if its files have changed since they were opened, the same columns of the new ones."""
        return self.over({old: new for old in self.sources if (new := refresh(old)) is not old}, False)

    @cached_property
    def pending(self) -> bool:
        """Whether it has text to parse or means to learn. Asking such a table for its blocks does that."""
        return any(map(is_pending, self.sources)) or any(each.pending for each in self.derived)

    def prepare(self, parse: Callable[[StagedSource, ColumnRequest], Source], fold: Fold) -> Table:
        """With its text parsed, and its means learnt."""
        staged = (each for each in self.sources if isinstance(each, StagedSource) and each.pending)
        table = self.over({each: parse(each, self._request_of(each)) for each in staged})
        while source := next(
            (each for each in table.derived if each.pending and not each.inputs.pending), None
        ):
            learnt = source.learn(fold)
            steps, response_steps = (
                tuple(learnt.step if step is source.step else step for step in each)
                for each in (table.steps, table.response_steps)
            )
            table = replace(table.over({source: learnt}), steps=steps, response_steps=response_steps)
        return table

    def parsed(self) -> Table:
        """Prepared in this process."""
        return self.prepare(StagedSource.parse_here, fold_here) if self.pending else self

    def outline(self) -> Table:
        """For planning: text that is not parsed yet has about the rows that its head suggests."""
        staged = (each for each in self.sources if isinstance(each, StagedSource) and each.pending)
        table = self.over({each: each.outline() for each in staged}, False)
        while source := next((each for each in table.derived if each.pending), None):
            table = table.over({source: source.outline()}, False)
        return table

    # Its rows and blocks.

    @property
    def rows(self) -> int:
        """The rows of the sources, those that will be left out included."""
        return self.parts[0].source.rows

    @property
    def thins(self) -> bool:
        """Whether some rows may be left out."""
        return self.drop or bool(self.filters)

    @property
    def row_bytes(self) -> int:
        return max(1, sum(source.row_bytes() for source in self.owners))

    @property
    def held_bytes(self) -> int:
        """What a task holds at once to read a block."""
        return sum(source.held_bytes(self.longest_block) for source in self.sources)

    @cached_property
    def bounds(self) -> list[int]:
        """Where each block starts, and the last one stops."""
        return self._parsed.bounds if self.pending else find_bounds(self, self._skipped)

    @property
    def blocks(self) -> int:
        return len(self.bounds) - 1

    @property
    def longest_block(self) -> int:
        spans = itertools.pairwise(self.bounds)
        return max((stop - start for start, stop in spans if not self._skipped.has(start)), default=0)

    @cached_property
    def tasks(self) -> BlockTasks:
        """For any range of rows."""
        return self._parsed.tasks if self.pending else BlockTasks(self)

    def block(self, index: int) -> Task:
        """A task without a key that gives the `Block`, to nest in the task that uses it."""
        start, stop = self.bounds[index : index + 2]
        return self.tasks.block(start, stop, not self.skips(index))

    def skips(self, index: int) -> bool:
        """Whether the files say that no row of a block passes the filters."""
        return self._skipped.has(self.bounds[index])

    def replanned(self, block_rows: int) -> Table:
        """The same table in blocks of this many rows."""
        return replace(self, block_rows=block_rows)

    def joined(self, count: int) -> Table:
        """The same table with so many blocks taken as one."""
        if count <= 1:
            return self
        return replace(self, block_rows=max(1, self.rows), breaks=(*self.breaks, *self.bounds[:-1:count]))

    def counted(self, counts: Sequence[int]) -> Table:
        """The kept rows as a table that drops none, given how many each block keeps."""
        return Table((Part(KeptSource(self, counts)),), vector=self.vector)

    def positions(self) -> NDArray[np.intp]:
        """Where the rows that are kept lie in the sources."""
        table = self if self.text else replace(self, text=True, text_gaps=True)
        return np.concatenate(compute_blocks(table.parsed(), Block.kept_rows))

    def map_rows(
        self,
        function: RowFunction,
        tail_shape: tuple[int, ...],
        dtype: DTypeLike,
        columns: Any = None,
        if_small_at_once: bool = False,
        name: str = "rows",
    ) -> da.Array:
        """Lazily, `function(batch)` of every batch, with `tail_shape` values for each row.

        Where rows are left out, they are counted at once, since a Dask array needs its shape.
        """
        table = self.only(columns).parsed()
        if table.thins:
            table = table.counted(compute_blocks(table, count_rows, get_scheduler(cls=da.Array)))
        rows = RowMap(function, tail_shape, np.dtype(dtype)).__call__
        is_small = table.rows <= AT_ONCE_ROWS and all(each.origin.is_held for each in table.sources)
        found = None
        if if_small_at_once and is_small and not table.functions:
            found = compute_at_once(table.tasks.block(0, table.rows), rows)
        return make_lazy(table, rows, tail_shape, dtype, name=name) if found is None else found

    def _request_of(self, source: Source) -> ColumnRequest:
        parts = [part for part in self.every_part() if part.source is source and source.schema.names]
        columns = frozenset(at for part in parts for at in part.positions)
        ids = frozenset(at for part in parts if part.use or self.spellings for at in part.positions)
        computes = any(each.step.verb in ("assign", "where") for each in self.derived)
        return ColumnRequest(columns, ids, self.text or computes)

    def _move(self, known: dict[Source, Source]) -> Table:
        def move(part: Part) -> Part:
            if isinstance(source := part.source, DerivedSource) and source not in known:
                known[source] = source.over(source.inputs._move(known))
            return part._replace(source=known.get(source, source))

        parts, guards, filters = (tuple(map(move, each)) for each in (self.parts, self.guards, self.filters))
        return replace(self, parts=parts, guards=guards, filters=filters)

    def _identity(self) -> object:
        """Of a table that the user's code captures."""
        sources = [(each.fingerprint(), each.origin.options, each.origin.lazy) for each in self.sources]
        return repr(self.layout(self.sources.index)), tuple(sources), tuple(self.functions)

    @cached_property
    def _skipped(self) -> Skipped:
        return self._parsed._skipped if self.pending else Skipped.of(self)

    _parsed = cached_property(parsed)


def _require_equal_rows(sources: Sequence[Source]) -> None:
    """Text is checked once it is parsed."""
    for one, other in itertools.pairwise(source for source in sources if not is_pending(source)):
        if one.rows != other.rows:
            raise InputError(
                f"{one.label} has {one.rows:,} rows, but {other.label} has {other.rows:,}. "
                "Each row is one observation, so they must match."
            )


def _dense(batch: Batch) -> NDArray[Any]:
    return batch if isinstance(batch, np.ndarray) else np.asarray(batch.toarray())
