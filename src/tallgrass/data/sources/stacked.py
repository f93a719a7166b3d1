"""Arrays or ingested stores, one below the other."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from dask.task_spec import GraphNode, Task

from tallgrass.data.files import FileSet
from tallgrass.data.source import Batch, Columns, NamedSource, Piece, Source, matched_columns
from tallgrass.data.sources.columns import overlaps
from tallgrass.data.staging import Mapper, PartStore, StagedSource
from tallgrass.errors import InputError
from tallgrass.hashes import hash_json
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json


class StackedSource(StagedSource):
    def __init__(self, files: FileSet, sources: Sequence[Source]) -> None:
        first = sources[0]
        self.label, self.locator = files.label, files.locator
        self.names, self.width, self.shown, self.dims = first.names, first.width, first.shown, first.dims
        self.likelier_dim, self.holds_lock = first.likelier_dim, first.holds_lock
        self.vector = all(source.vector for source in sources)
        self._sources, self.typed, self.options = sources, first.typed, first.options
        self.grid = first.grid if all(source.grid for source in sources) else None
        self.index_names = first.index_names if len({source.index_names for source in sources}) == 1 else ()
        self.annotations = {
            name: partial(_stacked_series, [source.annotations[name] for source in sources])
            for name in first.annotations
            if all(name in source.annotations for source in sources)
        }
        self.sparse, self.pending = (
            any(each.sparse for each in sources),
            any(each.pending for each in sources),
        )
        if self.sparse != all(source.sparse for source in sources):
            raise InputError(f"Some of {self.label} are sparse and some dense, so they can't be stacked.")
        self._orders = [_order(first, each) for each in sources]
        self._edges = [0, *itertools.accumulate(source.rows for source in sources)]
        self.rows = self._edges[-1]
        self.listings = tuple(listing for source in sources for listing in source.listings)

    @property
    def absent(self) -> tuple[str, ...]:
        return self._sources[0].absent

    def index(self) -> Any:
        first, *others = (source.index() for source in self._sources)
        return first.append(others)

    def parse(self, columns: Sequence[int], keep_text: bool, shelf: PartStore, mapper: Mapper) -> Source:
        return self._over(
            [
                source.parse((), False, shelf._replace(parts=shelf.parts.within(str(at))), mapper)
                if isinstance(source, StagedSource)
                else source
                for at, source in enumerate(self._sources)
            ]
        )

    def outline(self) -> Source:
        return self._over([source.outline() for source in self._sources]) if self.pending else self

    def _over(self, sources: Sequence[Source]) -> Source:
        other = copy.copy(self)
        other._sources, other.pending = sources, False
        return other

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        spans = list(overlaps(self._edges, start, stop))
        pieces = [self._sources[at].piece(low, high, self._theirs(at, columns)) for at, low, high in spans]
        return Task(None, _StackedRows, tuple(high - low for _, low, high in spans), *pieces)

    def fingerprint(self) -> Json:
        # Arrays whose columns are matched by their labels.
        is_moved = any(self._orders) and not isinstance(self._sources[0], NamedSource)
        orders = [hash_json(self._orders)] if is_moved else []
        return [*(source.fingerprint() for source in self._sources), *orders]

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
        return all(source.names for source in self._sources) and any(
            source.exact(order[column] if order else column)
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
        return columns if order is None else order if columns is None else tuple(order[at] for at in columns)


def _stacked_series(readers: Sequence[Callable[[], Any]]) -> Any:
    import pandas as pd

    return pd.concat([read() for read in readers], ignore_index=True)


def _order(first: Source, other: Source) -> Columns:
    """Where each column of the first is in the other. None if in its own place, or if nothing tells."""
    if first.names and other.names:
        is_same = first.names == other.names
        return None if is_same else tuple(matched_columns(first.names, first.label, other.names, other.label))
    if first.grid and other.grid and (len(first.grid.shape) > 1) == (len(other.grid.shape) > 1):
        return first.grid.places_in(other.grid, f"{first.label} and {other.label}")
    if first.width != other.width:
        raise InputError(
            f"{first.label} has {first.width:,} columns, but {other.label} has {other.width:,}. "
            "Files are stacked by rows, so their columns must match."
        )
    return None


class _StackedRows:
    def __init__(self, sizes: tuple[int, ...], *pieces: Piece) -> None:
        self._sizes, self._pieces = sizes, pieces

    def batches(self, rows: int) -> Iterator[Batch]:
        for piece in self._pieces:
            yield from piece.batches(rows)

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
