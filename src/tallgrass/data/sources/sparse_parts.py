"""Sparse matrices whose rows can't be read where they lie, and are cut or sorted into parts first.

The parts are not synced, since every call makes them anew.
"""

import copy
import zipfile
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import GraphNode, Task
from scipy import sparse

from tallgrass.data.source import (
    ColumnRequest,
    Columns,
    Mapper,
    Origin,
    PartStore,
    Source,
    StagedSource,
    matrix_schema,
)
from tallgrass.data.sources.memory import HeldReader, sparse_row_bytes
from tallgrass.errors import InputError
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.listing import ChangeCheck, Listing, reaching
from tallgrass.store.records import Json

PART_ENTRIES = 1 << 22
_MOST_SPANS = 1 << 16


class StoredMatrix(NamedTuple):
    """`layout` is csr, csc or coo. `read(name, sizes)` gives one of SciPy's arrays in runs of those sizes."""

    label: str
    listing: Listing
    layout: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    entries: int
    read: Callable[[str, Sequence[int]], Iterator[Any]]

    def whole(self) -> Any:
        names = ("data", "row", "col") if self.layout == "coo" else ("data", "indices")
        with explain_faults(self.label):
            data, *places = (array for name in names for array in self.read(name, [self.entries]))
            if self.layout == "coo":
                return sparse.coo_array((data, tuple(places)), shape=self.shape)
            matrix = getattr(sparse, f"{self.layout}_array")((data, *places, self.ends()), shape=self.shape)
            matrix.check_format()
        return matrix

    def ends(self) -> Any:
        (ends,) = self.read("indptr", [self.shape[self.layout == "csc"] + 1])
        if ends[0] or ends[-1] > self.entries or (np.diff(ends) < 0).any():
            raise ValueError("its indptr is out of order")
        return ends


class StagedMatrix(StagedSource):
    def __init__(self, stored: StoredMatrix, locator: str) -> None:
        self.label, self.rows, self.stored = stored.label, stored.shape[0], stored
        self.schema = matrix_schema(stored.label, stored.shape, stored.dtype, sparse=True)
        self.origin = Origin(locator, (stored.listing,))
        self._parts: tuple[PartStore, list[int]] | None = None

    def parse(self, request: ColumnRequest, store: PartStore, mapper: Mapper) -> Source:
        if self.stored.layout == "csr":
            (edges,) = mapper("parse", partial(_cut, self.stored), [store.parts])
        else:
            ((edges, runs),) = mapper("parse", partial(_sort, self.stored), [store.parts])
            mapper("parse", partial(_gather, self.stored, store.parts, runs), list(pairwise(edges)))
            store.parts.remove("sorted")
        parsed = self.outline()
        parsed._parts = store, edges
        return parsed

    def row_bytes(self) -> int:
        return sparse_row_bytes(self.stored.entries, self.rows)

    def outline(self) -> "StagedMatrix":
        outline = copy.copy(self)
        outline.pending = False
        return outline

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        assert self._parts is not None
        store, edges = self._parts
        firsts = tuple(edges[bisect_right(edges, start) - 1 : bisect_left(edges, stop)])
        return Task(None, _load_rows, store, self.label, self.schema.width, firsts, start, stop, columns)

    def chunks(self, block_rows: int) -> Sequence[int]:
        return super().chunks(block_rows) if self._parts is None else self._parts[1][:-1]

    def files(self, start: int, stop: int) -> Sequence[Listing]:
        return self.origin.listings if "" in self.stored.listing.states else ()

    def fingerprint(self) -> Json:
        return [self.label, *super().fingerprint()]


def checked_csr(label: str, arrays: Sequence[Any], width: int) -> Any:
    """SciPy's loops trust the indices."""
    with explain_faults(label):
        matrix = sparse.csr_array(tuple(arrays), shape=(len(arrays[2]) - 1, width))
        matrix.check_format()
    return matrix


@contextmanager
def explain_faults(path: object) -> Iterator[None]:
    try:
        with reaching(path):
            yield
    except InputError:
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        EOFError,
        StopIteration,
        OverflowError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(
            f"{path} can't be read as a matrix ({error}). Correct it, or save it again."
        ) from None


def _load_rows(
    store: PartStore, label: str, width: int, firsts: Sequence[int], start: int, stop: int, columns: Columns
) -> HeldReader:
    whole = [(first, checked_csr(label, store.parts.load(str(first)), width)) for first in firsts]
    slabs = (
        rows
        if start <= first and first + rows.shape[0] <= stop
        else rows[max(0, start - first) : stop - first]
        for first, rows in whole
    )
    return HeldReader(label, start, columns, tuple(slabs))


def _cut(stored: StoredMatrix, parts: Checkpoints) -> list[int]:
    """Compressed arrays can only be read from their start."""
    watch = ChangeCheck([stored.listing])
    with explain_faults(stored.label):
        ends = stored.ends()
        edges = np.unique([0, *np.searchsorted(ends, np.arange(0, ends[-1], PART_ENTRIES)), len(ends) - 1])
        sizes = np.diff(ends[edges]).tolist()
        for (low, high), *arrays in zip(
            pairwise(edges), stored.read("data", sizes), stored.read("indices", sizes), strict=True
        ):
            watch.check()
            parts.save(str(low), (*arrays, ends[low : high + 1] - ends[low]), synced=False)
    return list(edges.tolist())


def _sort(stored: StoredMatrix, parts: Checkpoints) -> tuple[list[int], int]:
    """One pass finds parts of rows with about equal entries, and a second deals each run out among them."""
    watch, height = ChangeCheck([stored.listing]), stored.shape[0]
    span, name = -(-height // _MOST_SPANS), "row" if stored.layout == "coo" else "indices"
    with explain_faults(stored.label):
        ends = stored.ends() if stored.layout == "csc" else None
        runs = list(
            pairwise(
                [*range(0, total := stored.entries if ends is None else int(ends[-1]), PART_ENTRIES), total]
            )
        )
        sizes, load = [high - low for low, high in runs], np.full(-(-height // span), span)
        for rows in stored.read(name, sizes):
            if rows.max() >= height:
                raise ValueError("an entry lies below its last row")
            load += np.bincount(rows // span, minlength=len(load))
        firsts = np.unique(np.searchsorted(np.cumsum(load), np.arange(0, load.sum(), PART_ENTRIES)))
        home_of_span = np.repeat(np.arange(len(firsts), dtype=np.uint16), np.diff([*firsts, len(load)]))
        columns = (
            stored.read("col", sizes)
            if ends is None
            else (
                np.repeat(np.arange(len(ends) - 1, dtype=np.int32), np.diff(ends.clip(*run))) for run in runs
            )
        )
        for run, arrays in enumerate(
            zip(stored.read("data", sizes), stored.read(name, sizes), columns, strict=True)
        ):
            watch.check()
            homes = home_of_span[arrays[1] // span]
            dealt = np.split(
                np.argsort(homes, kind="stable"), np.cumsum(np.bincount(homes, minlength=len(firsts)))[:-1]
            )
            for first, index in zip(span * firsts, dealt, strict=True):
                parts.save(f"sorted/{first}/{run}", tuple(each[index] for each in arrays), synced=False)
    return [*(span * firsts).tolist(), height], len(runs)


def _gather(stored: StoredMatrix, parts: Checkpoints, runs: int, rows: tuple[int, int]) -> None:
    low, high = rows
    pieces = [parts.load(f"sorted/{low}/{run}", copy=False) for run in range(runs)]
    data, row, column = map(np.concatenate, zip(*pieces, strict=True))
    with explain_faults(stored.label):
        matrix = sparse.csr_array((data, (row - low, column)), shape=(high - low, stored.shape[1]))
    parts.save(str(low), (matrix.data, matrix.indices, matrix.indptr), synced=False)
