"""Parsing a table's text files as the first steps of a job, so that every later pass reads the parts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tallgrass.data.source import Source
from tallgrass.data.staging import Shelf, StagedSource
from tallgrass.data.table import Table
from tallgrass.engine.run import Run


class RowsUnknown(Exception):
    """The rows of text were asked for in a rehearsal."""


@contextmanager
def parsed(run: Run, table: Table | None) -> Iterator[Table | None]:
    """The table over its parsed parts, which are removed afterwards.

    In a job folder they outlast a failure, so that the same call finds them again.
    """
    if table is None or not table.pending:
        yield table
        return
    with run.shelf("parts") as parts:
        sources: dict[Source, Source] = {}
        for number, source in enumerate(table.sources):
            if isinstance(source, StagedSource):
                used = [part for part in (*table.parts, *table.guards) if part.source is source]
                columns = sorted({at for part in used for at in part.positions}) if source.names else ()
                shelf = Shelf(parts.folder, f"{parts.prefix}/{number}")
                sources[source] = source.parse(columns, table.text, shelf, partial(_each, run))
        yield table.over(sources)


def unparsed(table: Table | None) -> Table | None:
    """The table for a rehearsal: it raises `RowsUnknown` where it would parse."""
    if table is None or not table.pending:
        return table
    if not table.text:
        for source, columns in table.parts:
            source.dtype(columns)
    return table.over({source: _Head(source) for source in table.sources if source.pending})


class _Head(Source):
    pending = True

    def __init__(self, source: Source) -> None:
        self.label, self.names, self.width = source.label, source.names, source.width
        self.sparse = source.sparse
        self.stored_dtype = np.dtype(np.float64)

    @property
    def rows(self) -> NoReturn:  # type: ignore[override]
        raise RowsUnknown

    def resolved(self) -> NoReturn:
        raise RowsUnknown


def _each(run: Run, name: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    if name == "scan":
        return run.units(name, function, items)
    # A part is its own checkpoint: one that passes its checksum is not parsed again.
    return run.each(name, function, items)
