"""Writing a table, once, as a store that later passes read at full speed."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import numpy as np
from dask.task_spec import Task
from numpy.typing import NDArray

from tallgrass.data.block import Block
from tallgrass.data.block_tasks import MOST_BLOCK_BYTES
from tallgrass.data.names import Part
from tallgrass.data.read import Data, Missing, read
from tallgrass.data.source import EXACT_BELOW, find_epsilon, overlaps
from tallgrass.data.sources.ingested import SOURCE_ROW, TEXT_GROUP, VALUES
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Histogram, label
from tallgrass.display.tables import TextTable
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, IngestOptions, Plan
from tallgrass.engine.results.arrays import ChunkedArray
from tallgrass.engine.results.fields import hidden, result
from tallgrass.engine.results.labels import Counted
from tallgrass.engine.results.rows import sample_of
from tallgrass.engine.run import Run
from tallgrass.engine.steps.step import Items
from tallgrass.errors import InputError
from tallgrass.store.arrays import TEXT, ArraySpec
from tallgrass.store.job import Location
from tallgrass.store.records import record
from tallgrass.store.stored_array import StoredArray

# What a short string costs in memory.
_TEXT_BYTES = 64


@result("batch.Ingested")
class Ingested(Counted):
    """`numeric_columns` are those of `values`. Numbers whose spelling matters are kept as text too."""

    rows: int
    dropped: int
    columns: list[str]
    numeric_columns: list[str]
    text_columns: list[str]
    vector: bool = hidden()
    # Why each column that is only text is not numbers.
    faults: dict[str, str] = hidden()
    values: ChunkedArray = hidden()
    text: dict[str, ChunkedArray] = hidden()
    # The text that stands for a missing value, and the columns that label the rows.
    _absent: list[str] | None = hidden(None)
    _index_names: list[str] | None = hidden(None)
    # Of the columns of numbers: those that are whole, and the spelling of those that are text too.
    _whole: list[str] | None = hidden(None)
    _spellings: dict[str, str] | None = hidden(None)
    _levels: dict[str, list[str]] | None = hidden(None)
    # Of the columns that came in coarser floats than `values` has.
    _epsilons: dict[str, float] | None = hidden(None)

    def _value(self) -> Table:
        assert isinstance(self.values.chunks, StoredArray)
        return read(self.values.chunks.folder.location)

    def _charts(self) -> list[Chart]:
        rows = sample_of(self.values.lazy()[:, :6])
        return [
            Histogram(label(name), "", "sampled rows", each)
            for name, each in zip(self.numeric_columns, rows.T, strict=False)
        ]

    def _columns(self) -> dict[str, Any]:
        numbers = {name: self.values.lazy()[:, at] for at, name in enumerate(self.numeric_columns)}
        return {name: self.text[name].lazy() if name in self.text else numbers[name] for name in self.columns}

    def _tables(self) -> list[TextTable]:
        counts = [["rows", self.rows], *[["filtered rows", self.filtered]] * bool(self.filtered)]
        counts += [["dropped rows", self.dropped], ["columns", len(self.columns)]]
        kinds = [
            [name, "text" if name in self.faults else "numbers and text" if name in self.text else "numbers"]
            for name in self.columns
        ]
        return [TextTable(None, counts), TextTable(["column", "kept as"], kinds)]


@record("batch.IngestSurvey")
class IngestSurvey(NamedTuple):
    """The rows that each block keeps, and the largest magnitude in each column."""

    counts: tuple[int, ...]
    largest: NDArray[np.float64]


def _cost(table: Table) -> Cost:
    # A chunk of numbers and its commit marker for each block, and one for each column of text.
    files = table.blocks * (2 + sum(map(bool, table.faults())))
    return Cost((1, 2), 4 * table.longest_block * table.row_bytes, table.rows * table.row_bytes, files=files)


@operation
def ingest(
    source: Data,
    out: Location,
    columns: Sequence[str] | None = None,
    missing: Missing = "error",
    **job: Unpack[IngestOptions],
) -> Plan[Table]:
    """Parse data once, into a checksummed Zarr store that is read at full speed.

    Args:
        source: A path, a list or glob of paths, an array, a data frame or a table.
        out: The folder of the store. The same call on it resumes, or returns the table.
        columns: The columns to keep. By default, all. Text and dates are kept as text.
        missing: Whether a missing or infinite value in a column of numbers is an error, or drops its row.
    """
    if out is None:
        raise InputError("ingest writes a store, so it needs out (--out).")
    table = replace(read(source, columns, missing), text=True, spellings=True)
    if (first := table.parts[0].source).schema.shown and table.parts == (Part(first, first.schema.shown),):
        table = replace(table, parts=(Part(first),))  # With its row labels.
    if table.sparse:
        raise InputError(f"{table.label} would be stored dense. Pass it to the operation as it is.")
    name, count = Counter(table.columns).most_common(1)[0]
    if count > 1:
        raise InputError(f'{table.label} has several columns named "{name}". Rename them, or choose others.')
    # The table says which columns, and the folder may be moved.
    return Plan(_write_store, [table], cost=_cost, arguments={"columns": None, "out": None}, kind=Ingested)


def _write_store(run: Run, table: Table) -> Ingested:
    columns = dict(zip(table.columns, table.describe(), strict=True))
    faults = {name: column.fault for name, column in columns.items() if column.fault}
    names = [name for name in columns if name not in faults]
    if not names:
        raise InputError(f"{table.label} has no column of numbers. {next(iter(faults.values()))}")
    numbers = table[names] if faults else table
    spellings: dict[str, str] = {name: each.spelling for name, each in columns.items() if each.spelling}
    counts = [stop - start for start, stop in itertools.pairwise(numbers.bounds)]
    # Parsing has told which numbers in text are long.
    may_be_long = any(each.is_whole for each in columns.values()) and not all(
        each.origin.is_text for each in table.owners
    )
    if table.thins or not table.rows or may_be_long:
        survey = run.fold("survey", numbers, _survey, _merge)
        counts, large = list(survey.counts), itertools.compress(names, survey.largest >= EXACT_BELOW)
        spellings = {name: "long" for name in large if columns[name].is_whole} | spellings
    if not (rows := sum(counts)):
        raise InputError(
            f"Every row of {table.label} has a missing value. "
            "Choose fewer columns with columns=[...] (--columns)."
        )
    text_names = [name for name in columns if name in faults or name in spellings]
    text = replace(table, drop=False, guards=(), filters=())[text_names] if text_names else None
    chunks = _Chunks(numbers, counts, text and text.with_ids(range(text.width)))
    size = chunks.size
    specs = [ArraySpec(VALUES, (rows, len(names)), (size, len(names)), numbers.dtype.name, ("row", "column"))]
    specs += [
        ArraySpec(f"{TEXT_GROUP}/{at}", (rows,), (size,), TEXT, ("row",)) for at in range(len(text_names))
    ]
    if rows < table.rows:
        specs.append(ArraySpec(SOURCE_ROW, (rows,), (size,), "int64", ("row",)))
    values, *others = run.write_chunks(
        "write", specs, Items(specs[0].grid[0], chunks.item, None, table.graph), _to_arrays
    ).values()
    first = table.parts[0]
    has_labels = first.source.schema.shown and first.columns is None
    return Ingested(
        rows,
        table.rows - rows,
        list(columns),
        names,
        text_names,
        table.vector,
        faults,
        values,
        dict(zip(text_names, others, strict=False)),
        sorted({mark for source in table.sources for mark in source.origin.marks}),
        [name for name in first.source.labels.names if name in columns and has_labels],
        [name for name in names if columns[name].is_whole and name not in spellings],
        spellings,
        {name: levels for name, each in columns.items() if each.levels and (levels := each.levels())},
        {name: each.epsilon for name, each in columns.items() if each.epsilon > find_epsilon(numbers.dtype)},
    )


def _survey(block: Block) -> IngestSurvey:
    count, largest = 0, np.zeros(block.width)
    for batch in block.batches():
        count += len(batch)
        np.maximum(largest, np.abs(batch).max(axis=0), out=largest)
    return IngestSurvey((count,), largest)


def _merge(one: IngestSurvey, other: IngestSurvey) -> IngestSurvey:
    return IngestSurvey(one.counts + other.counts, np.maximum(one.largest, other.largest))


class _Span(NamedTuple):
    """Some of the kept rows of a block, whose `text` has all its rows."""

    numbers: Block
    text: Block | None
    kept: slice


class _Chunk(NamedTuple):
    spans: tuple[_Span, ...]
    is_numbered: bool

    def check(self) -> None:
        for span in self.spans:
            span.numbers.check()


class _Chunks:
    """The kept rows in chunks of one size. `counts` has those of each block."""

    def __init__(self, numbers: Table, counts: Sequence[int], text: Table | None) -> None:
        rows, row_bytes = sum(counts), 8 * numbers.width + _TEXT_BYTES * (text.width if text else 0)
        most = max(1, min(max(counts), MOST_BLOCK_BYTES // row_bytes))
        # Evened out, since the last chunk is stored at full size.
        self.size, self._text, self._is_numbered = -(-rows // -(-rows // most)), text, rows < numbers.rows
        self._numbers = numbers if self._is_numbered else numbers.replanned(self.size)
        self._edges = [0, *itertools.accumulate(counts)] if self._is_numbered else self._numbers.bounds

    def item(self, index: int) -> Task:
        numbers, text, spans = self._numbers, self._text, []
        for at, low, high in overlaps(
            self._edges, index * self.size, min((index + 1) * self.size, self._edges[-1])
        ):
            start, stop = numbers.bounds[at : at + 2]
            spans.append(
                Task(None, _Span, numbers.block(at), text and text.tasks.block(start, stop), slice(low, high))
            )
        return Task(None, _join_spans, self._is_numbered, *spans)


def _join_spans(is_numbered: bool, *spans: _Span) -> _Chunk:
    return _Chunk(spans, is_numbered)


def _to_arrays(chunk: _Chunk) -> list[NDArray[Any]]:
    first, *others = (_read_span(span, chunk.is_numbered) for span in chunk.spans)
    return list(map(np.concatenate, zip(first, *others, strict=True))) if others else first


def _read_span(span: _Span, is_numbered: bool) -> list[NDArray[Any]]:
    from tallgrass.data.arrow import to_text

    values, rows = span.numbers.read()[span.kept], span.numbers.kept_rows()[span.kept]
    columns = span.text.columns(as_written=True) if span.text else []
    text = [to_text(column.take(rows - span.numbers.start)).to_numpy() for column in columns]
    return [values, *text, *[rows.astype(np.int64)] * is_numbered]
