"""Arrays or ingested stores, one below the other."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import GraphNode, Task

from tallgrass.data.files import FileSet
from tallgrass.data.source import (
    Column,
    ColumnRequest,
    Columns,
    Mapper,
    PartStore,
    Reader,
    RowLabels,
    Source,
    StagedSource,
    is_pending,
    match_columns,
    overlaps,
)
from tallgrass.errors import InputError
from tallgrass.hashes import hash_json
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json


class StackedSource(StagedSource):
    def __init__(self, files: FileSet, sources: Sequence[Source]) -> None:
        first, schemas = sources[0], [source.schema for source in sources]
        self.label, self.sources, self.pending = files.label, sources, any(map(is_pending, sources))
        if len({schema.sparse for schema in schemas}) > 1:
            raise InputError(f"Some of {self.label} are sparse and some dense, so they can't be stacked.")
        self._orders = [_find_order(first, each) for each in sources]
        self._edges = [0, *itertools.accumulate(source.rows for source in sources)]
        self.rows = self._edges[-1]
        listings = tuple(listing for source in sources for listing in source.origin.listings)
        self.origin = first.origin._replace(locator=files.locator, listings=listings, is_held=False)
        is_table = any(schema.columns is not None for schema in schemas)
        self.schema = replace(
            first.schema,
            dtype=first.schema.dtype if len({schema.dtype for schema in schemas}) == 1 else np.dtype(float),
            epsilons=max(each.find_epsilons().max(initial=0) for each in schemas),
            vector=all(schema.vector for schema in schemas),
            grid=first.schema.grid if all(schema.grid for schema in schemas) else None,
            columns=list(map(self._describe, range(first.schema.width))) if is_table else None,
        )
        labels = [source.labels for source in sources]
        self.labels = RowLabels(
            labels[0].names if len({each.names for each in labels}) == 1 else (),
            partial(_stack_indexes, [each.read for each in labels]),
            {
                name: partial(_stack_series, [each.annotations[name] for each in labels])
                for name in labels[0].annotations
                if all(name in each.annotations for each in labels)
            },
        )

    def parse(self, request: ColumnRequest, store: PartStore, mapper: Mapper) -> Source:
        return self._over(
            [
                source.parse(ColumnRequest(), store._replace(parts=store.parts.within(str(at))), mapper)
                if isinstance(source, StagedSource)
                else source
                for at, source in enumerate(self.sources)
            ]
        )

    def outline(self) -> Source:
        return self._over(
            [each.outline() if isinstance(each, StagedSource) else each for each in self.sources]
        )

    def as_ids(self) -> Source:
        return self._over([source.as_ids() for source in self.sources])

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        spans = list(overlaps(self._edges, start, stop))
        readers = [self.sources[at].read(low, high, self._theirs(at, columns)) for at, low, high in spans]
        return Task(None, _StackedReader, tuple(high - low for _, low, high in spans), *readers)

    def fingerprint(self) -> Json:
        # Arrays whose columns are matched by their labels.
        is_moved = any(self._orders) and self.sources[0].schema.columns is None
        orders = [hash_json(self._orders)] if is_moved else []
        return [*(source.fingerprint() for source in self.sources), *orders]

    def files(self, start: int, stop: int) -> Sequence[Listing]:
        spans = overlaps(self._edges, start, stop)
        return [listing for at, low, high in spans for listing in self.sources[at].files(low, high)]

    def row_bytes(self) -> int:
        return max(source.row_bytes() for source in self.sources)

    def held_bytes(self, rows: int) -> int:
        return max(source.held_bytes(rows) for source in self.sources)

    def chunks(self, block_rows: int) -> Sequence[int]:
        """Each source's own, with small files taken together."""
        cuts = [0]
        for first, source in zip(self._edges, self.sources, strict=False):
            if source.rows and cuts[-1] < first and first + source.rows - cuts[-1] > block_rows:
                cuts.append(first)
            cuts.extend(first + cut for cut in source.chunks(block_rows)[1:])
        return cuts

    def _describe(self, column: int) -> Column:
        """What any of them says against its being plain numbers holds for all."""
        found = [
            source.schema.column(order[column] if order else column)
            for source, order in zip(self.sources, self._orders, strict=True)
        ]
        return max(found, key=lambda each: (bool(each.fault), bool(each.spelling)))._replace(
            is_single=all(each.is_single for each in found),
            epsilon=max(each.epsilon for each in found),
            is_whole=any(each.is_whole for each in found),
        )

    def _over(self, sources: Sequence[Source]) -> Source:
        other = copy.copy(self)
        other.sources, other.pending = sources, False
        return other

    def _theirs(self, index: int, columns: Columns) -> Columns:
        order = self._orders[index]
        return columns if order is None else order if columns is None else tuple(order[at] for at in columns)


def _stack_indexes(readers: Sequence[Callable[[], Any]]) -> Any:
    first, *others = (read() for read in readers)
    return first.append(others)


def _stack_series(readers: Sequence[Callable[[], Any]]) -> Any:
    import pandas as pd

    return pd.concat([read() for read in readers], ignore_index=True)


def _find_order(first: Source, other: Source) -> Columns:
    """Where each column of the first is in the other. None if in its own place, or if nothing tells."""
    mine, theirs = first.schema, other.schema
    if mine.names and theirs.names:
        is_same = mine.names == theirs.names
        return None if is_same else tuple(match_columns(mine.names, first.label, theirs.names, other.label))
    if mine.grid and theirs.grid and bool(mine.cells) == bool(theirs.cells):
        return mine.grid.places_in(theirs.grid, f"{first.label} and {other.label}")
    if mine.width != theirs.width:
        raise InputError(
            f"{first.label} has {mine.width:,} columns, but {other.label} has {theirs.width:,}. "
            "Files are stacked by rows, so their columns must match."
        )
    return None


class _StackedReader:
    def __init__(self, sizes: tuple[int, ...], *readers: Reader) -> None:
        self._sizes, self._readers = sizes, readers

    def batches(self, rows: int) -> Iterator[Any]:
        for reader in self._readers:
            yield from reader.batches(rows)

    def locate(self, row: int, column: int) -> str:
        for size, reader in zip(self._sizes, self._readers, strict=True):
            if row < size:
                return reader.locate(row, column)
            row -= size
        raise IndexError(row)
