"""Writing a table, once, as a store that later passes read at full speed."""

import itertools
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import numpy as np
from dask.task_spec import Task
from numpy.typing import NDArray

from tallgrass.data.block import Block
from tallgrass.data.cutting import MOST_BLOCK_BYTES
from tallgrass.data.naming import Part
from tallgrass.data.numbering import numbered
from tallgrass.data.read import Data, Missing, read
from tallgrass.data.source import EXACT_BELOW, TextPiece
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
    """`numeric_columns` are those of `values`. Whole numbers that float64 rounds are kept as text too."""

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
    table = replace(read(source, columns, missing), text=True)
    if (first := table.parts[0].source).shown and table.parts == (Part(first, first.shown),):
        table = replace(table, parts=(Part(first),))  # With its row labels.
    if table.sparse:
        raise InputError(f"{table.label} would be stored dense. Pass it to the operation as it is.")
    name, count = Counter(table.columns).most_common(1)[0]
    if count > 1:
        raise InputError(f'{table.label} has several columns named "{name}". Rename them, or choose others.')
    # The table says which columns, and the folder may be moved.
    return Plan(_ingested, [table], cost=_cost, arguments={"columns": None, "out": None}, kind=Ingested)


def _ingested(run: Run, table: Table) -> Ingested:
    places = [(part.source, at) for part in table.parts for at in part.positions]
    cells = dict(zip(table.columns, places, strict=True))
    faults = {name: fault for name, (source, at) in cells.items() if (fault := source.fault(at))}
    names = [name for name in cells if name not in faults]
    if not names:
        raise InputError(f"{table.label} has no column of numbers. {next(iter(faults.values()))}")
    numbers = table[names] if faults else table
    long = []
    counts = [stop - start for start, stop in itertools.pairwise(numbers.bounds)]
    if table.thins or not table.rows or any(source.exact(at) for source, at in map(cells.__getitem__, names)):
        survey = run.fold("survey", numbers, _survey, _merged)
        counts, large = list(survey.counts), itertools.compress(names, survey.largest >= EXACT_BELOW)
        long = [name for name in large if cells[name][0].exact(cells[name][1])]
    if not (rows := sum(counts)):
        raise InputError(
            f"Every row of {table.label} has a missing value. "
            "Choose fewer columns with columns=[...] (--columns)."
        )
    text_names = [name for name in cells if name in faults or name in long]
    chunks = _Chunks(numbers, counts, table[text_names].parts if text_names else ())
    size = chunks.size
    specs = [ArraySpec(VALUES, (rows, len(names)), (size, len(names)), numbers.dtype.name, ("row", "column"))]
    specs += [
        ArraySpec(f"{TEXT_GROUP}/{at}", (rows,), (size,), TEXT, ("row",)) for at in range(len(text_names))
    ]
    if rows < table.rows:
        specs.append(ArraySpec(SOURCE_ROW, (rows,), (size,), "int64", ("row",)))
    values, *others = run.write_chunks(
        "write", specs, Items(specs[0].grid[0], chunks.item, None, table.graph), _arrays
    ).values()
    text = dict(zip(text_names, others, strict=False))
    first, positions = table.parts[0]
    labels = [name for name in first.index_names if name in cells and first.shown and positions is None]
    absent = sorted({mark for source in table.sources for mark in source.absent})
    return Ingested(
        rows,
        table.rows - rows,
        list(cells),
        names,
        text_names,
        table.vector,
        faults,
        values,
        text,
        absent,
        labels,
    )


def _survey(block: Block) -> IngestSurvey:
    count, largest = 0, np.zeros(block.width)
    for batch in block.batches():
        count += len(batch)
        np.maximum(largest, np.abs(batch).max(axis=0), out=largest)
    return IngestSurvey((count,), largest)


def _merged(one: IngestSurvey, other: IngestSurvey) -> IngestSurvey:
    return IngestSurvey(one.counts + other.counts, np.maximum(one.largest, other.largest))


class _SourceRows(NamedTuple):
    """The block's last column numbers its rows, if any are dropped. The text starts at row `first`."""

    block: Block
    numbered: bool
    first: int
    text: tuple[TextPiece, ...]

    def check(self) -> None:
        self.block.check()


class _Chunks:
    """The kept rows in chunks of one size, each with the text of the source rows that it comes from."""

    def __init__(self, numbers: Table, counts: Sequence[int], text: Sequence[Part]) -> None:
        self._bounds, self._edges, self._text = numbers.bounds, [0, *itertools.accumulate(counts)], text
        rows = self._edges[-1]
        row_bytes = 8 * numbers.width + _TEXT_BYTES * sum(len(part.positions) for part in text)
        most = max(1, min(max(counts), MOST_BLOCK_BYTES // row_bytes))
        # Evened out, since the last chunk is stored at full size.
        self.size = -(-rows // -(-rows // most))
        self._numbered = rows < numbers.rows
        if self._numbered:
            numbers = numbered(numbers).counted(counts)
        self._table = replace(numbers, drop=False, guards=(), filters=()).replanned(self.size)

    def item(self, index: int) -> Task:
        start, stop = self._table.bounds[index : index + 2]
        if self._numbered:
            start = self._bounds[bisect_right(self._edges, start) - 1]
            stop = self._bounds[bisect_left(self._edges, stop)]
        text = [source.piece(start, stop, columns) for source, columns in self._text]
        return Task(None, _chunk, self._table.block(index), self._numbered, start, *text)


def _chunk(block: Block, numbered: bool, first: int, *text: TextPiece) -> _SourceRows:
    return _SourceRows(block, numbered, first, text)


def _arrays(chunk: _SourceRows) -> list[NDArray[Any]]:
    values = chunk.block.read()
    text = [column.to_numpy() for piece in chunk.text for column in piece.texts()]
    if not chunk.numbered:
        return [values, *text]
    rows = values[:, -1].astype(np.int64)
    return [values[:, :-1], *(column[rows - chunk.first] for column in text), rows]
