"""Arrays or ingested stores, one below the other."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from dask.task_spec import GraphNode, Task

from tallgrass.data.files import FileSet
from tallgrass.data.source import Columns, Panel, Piece, Source, matched_columns
from tallgrass.data.sources.columns import overlaps
from tallgrass.errors import InputError
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json


class StackedSource(Source):
    def __init__(self, files: FileSet, sources: Sequence[Source]) -> None:
        first = sources[0]
        for source in sources:
            if source.width != first.width and None in (source.names, first.names):
                raise InputError(
                    f"{first.label} has {first.width:,} columns, but {source.label} has {source.width:,}. "
                    "Files are stacked by rows, so their columns must match."
                )
        self.label, self.locator = files.label, files.locator
        self.names, self.width = first.names, first.width
        self.vector = all(source.vector for source in sources)
        self._sources, self.typed, self.options = sources, first.typed, first.options
        self.cells = first.cells if all(source.cells == first.cells for source in sources) else None
        self.sparse = any(source.sparse for source in sources)
        if self.sparse != all(source.sparse for source in sources):
            raise InputError(f"Some of {self.label} are sparse and some dense, so they can't be stacked.")
        self._orders = [
            matched_columns(first.names, first.label, each.names, each.label)
            if first.names and each.names
            else None
            for each in sources
        ]
        self._edges = [0, *itertools.accumulate(source.rows for source in sources)]
        self.rows = self._edges[-1]
        self.listings = tuple(listing for source in sources for listing in source.listings)

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        spans = list(overlaps(self._edges, start, stop))
        pieces = [self._sources[at].piece(low, high, self._theirs(at, columns)) for at, low, high in spans]
        return Task(None, _StackedRows, tuple(high - low for _, low, high in spans), *pieces)

    def fingerprint(self) -> Json:
        return [source.fingerprint() for source in self._sources]

    def format_1_fingerprint(self) -> Json:
        return [source.format_1_fingerprint() for source in self._sources]

    def watched(self, start: int, stop: int) -> Sequence[Listing]:
        spans = overlaps(self._edges, start, stop)
        return [listing for at, low, high in spans for listing in self._sources[at].watched(low, high)]

    def dtype(self, columns: Columns) -> np.dtype[Any]:
        types = {source.dtype(self._theirs(at, columns)) for at, source in enumerate(self._sources)}
        return types.pop() if len(types) == 1 else np.dtype(np.float64)

    def fault(self, column: int) -> str | None:
        faults = (
            source.fault(order[column] if order else column)
            for source, order in zip(self._sources, self._orders, strict=True)
        )
        return next(filter(None, faults), None)

    def exact(self, column: int) -> bool:
        return all(self._orders) and any(
            order and source.exact(order[column])
            for source, order in zip(self._sources, self._orders, strict=True)
        )

    def row_bytes(self) -> int:
        return max(source.row_bytes() for source in self._sources)

    def held_bytes(self, rows: int) -> int:
        return max(source.held_bytes(rows) for source in self._sources)

    def cuts(self, block_rows: int) -> Sequence[int]:
        """Each source's own cuts, with small files taken together."""
        cuts = [0]
        for first, source in zip(self._edges, self._sources, strict=False):
            if source.rows and cuts[-1] < first and first + source.rows - cuts[-1] > block_rows:
                cuts.append(first)
            cuts.extend(first + cut for cut in source.cuts(block_rows)[1:])
        return cuts

    def _theirs(self, index: int, columns: Columns) -> Columns:
        order = self._orders[index]
        return columns if order is None else tuple(order[at] for at in columns or range(self.width))


class _StackedRows:
    def __init__(self, sizes: tuple[int, ...], *pieces: Piece) -> None:
        self._sizes, self._pieces = sizes, pieces

    def panels(self, rows: int) -> Iterator[Panel]:
        for piece in self._pieces:
            yield from piece.panels(rows)

    def texts(self) -> list[Any]:
        pieces: Sequence[Any] = self._pieces
        columns = zip(*(piece.texts() for piece in pieces), strict=True)
        return [pa.chunked_array([chunk for each in column for chunk in each.chunks]) for column in columns]

    def where(self, row: int, column: int) -> str:
        for size, piece in zip(self._sizes, self._pieces, strict=True):
            if row < size:
                return piece.where(row, column)
            row -= size
        raise IndexError(row)
