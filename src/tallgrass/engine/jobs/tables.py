"""What a job does with its tables around the work itself: parsing their text, and keeping per-row fields."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallgrass.data.block import Block
from tallgrass.data.cutting import MOST_BLOCK_BYTES
from tallgrass.data.kept import count_rows
from tallgrass.data.row_map import RowMap
from tallgrass.data.source import Source
from tallgrass.data.staging import Guess, PartStore, StagedSource
from tallgrass.data.table import Table
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.results.fields import Result
from tallgrass.engine.results.labels import Counted, with_labels
from tallgrass.engine.run import Run
from tallgrass.engine.steps.reductions import count_extra_passes
from tallgrass.engine.steps.step import Items
from tallgrass.errors import InputError, StoreError, warn_of_input
from tallgrass.store.arrays import ArraySpec
from tallgrass.store.checkpoints import Checkpoints

# Counting a part's lines, or reading its facts, takes about as long as scheduling a task.
_LIGHT_ITEMS = 16

_Stores = dict[StagedSource, PartStore]


@contextmanager
def work_on_tables(call: Call, run: Run) -> Iterator[tuple[list[Table], Result]]:
    """Gives the tables over their parsed parts, which are removed afterwards, and the result.

    For one pass, text is first taken to be what its head suggests, and is parsed within that pass.
    """
    tables = call.plan.tables
    with ExitStack() as stack:
        stores = [
            _stores_of(stack.enter_context(run.scratch("parts")), each) if each.pending else {}
            for each in tables
        ]
        found = _work_by_guess(call, run, stores[0]) if _parses_within_pass(call) else None
        if found is None:
            parsed = [_parse(run, table, each) for table, each in zip(tables, stores, strict=True)]
            found = parsed, _work(call, run, parsed)
        yield found


def keep_rows(run: Run, path: str, dims: tuple[str, ...], table: Table, rows: RowMap) -> None:
    """Store a function of each row as the array at `path`. Later steps don't depend on it."""
    with run.independent():
        table = table.only(rows.columns)
        if table.thins:
            table = table.counted(run.fold("count", table, _count_as_tuple, operator.add))
        dtype = np.dtype(rows.dtype)
        fitting = MOST_BLOCK_BYTES // max(1, dtype.itemsize * math.prod(rows.tail_shape))
        even = table.replanned(max(1, min(table.longest_block, fitting)))
        shape = (table.rows, *rows.tail_shape)
        chunks = tuple(max(1, size) for size in (even.bounds[1], *rows.tail_shape))
        spec = ArraySpec(path, shape, chunks, dtype.name, ("row", *dims)[: len(shape)])
        run.write_chunks("write", [spec], replace(Items.of(even), plan=path), partial(_one_array, rows))


def _work(call: Call, run: Run, tables: list[Table]) -> Result:
    run.steps_begun = 0
    result = call.plan.work(run, *tables)
    if not tables:
        return result
    filtered = tables[0].rows - run.count_rows(tables[0]) if isinstance(result, Counted) else 0
    return with_labels(result, tables[0], filtered, count_extra_passes(tables[0].graph()))


def _parses_within_pass(call: Call) -> bool:
    """Whether it has one table of text, and most likely reads that once."""
    table, keeps_rows = call.table, call.kept and call.options["out"] is not None
    if table is None or len(call.plan.tables) > 1 or not table.pending or call.plan.options or keeps_rows:
        return False
    if table.filters or any(step.verb == "assign" for step in table.steps):
        return False  # An expression reads its columns by itself.
    with suppress(InputError):  # The outline's rows are a guess.
        return call.plan.cost(table.outline()).passes[0] == 1
    return False


def _stores_of(scratch: Checkpoints, table: Table) -> _Stores:
    return {
        source: PartStore(scratch.within(str(number)), source.options)
        for number, source in enumerate(table.sources)
        if source.pending and isinstance(source, StagedSource)
    }


def _parse(run: Run, table: Table, stores: _Stores) -> Table:
    sources: dict[Source, Source] = {}
    for source, store in stores.items():
        sources[source] = source.parse(table.used(source), table.takes_text, store, partial(_each, run))
        warn_of_input(*sources[source].doubts)
    return table.over(sources) if sources else table


def _work_by_guess(call: Call, run: Run, stores: _Stores) -> tuple[list[Table], Result] | None:
    """None after any fault in the input, which may be the guess's own. Later steps ignore these."""
    table, guesses = call.plan.tables[0], dict[Source, Guess]()
    with run.independent():
        run.depend_on("guess")
        try:
            for source, store in stores.items():
                if (guess := source.guess(table.used(source), store, partial(_each, run))) is None:
                    return None
                guesses[source] = guess
            if not guesses:
                return None
            guessed = [table.over({source: guess.source for source, guess in guesses.items()})]
            result = _work(call, run, guessed)
            for guess in guesses.values():
                guess.confirm()
        except InputError as error:
            if isinstance(error, StoreError):
                raise
            return None
    warn_of_input(*(each for guess in guesses.values() for each in guess.source.doubts))
    return guessed, result


def _each(run: Run, name: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    if name == "scan":
        return run.map(name, function, items)
    # A part is its own checkpoint: one that passes its checksum is not parsed again.
    size = 1 if name == "parse" else _LIGHT_ITEMS
    batches = [items[at : at + size] for at in range(0, len(items), size)]
    return [value for batch in run.each(name, partial(_of_each, function), batches) for value in batch]


def _of_each(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return list(map(function, items))


def _count_as_tuple(block: Block) -> tuple[int, ...]:
    return (count_rows(block),)


def _one_array(rows: RowMap, block: Block) -> list[NDArray[Any]]:
    return [rows(block)]
