"""Sparse matrices on disk: AnnData's layout, SciPy's `.npz`, and Matrix Market."""

import copy
import gzip
import zipfile
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from dask.task_spec import GraphNode, Task
from scipy import sparse

from tallgrass.data.source import Columns, Source
from tallgrass.data.sources.containers import Member, text_attribute
from tallgrass.data.sources.memory import ArraySource, HeldRows, SparseSource
from tallgrass.data.staging import Mapper, Shelf, StagedSource
from tallgrass.errors import InputError
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.listing import Listing, Watch, reaching
from tallgrass.store.records import Json
from tallgrass.store.remote import AnyPath

_PART_ENTRIES = 1 << 22
_PARTS = ("data", "indices", "indptr")


class _CsrSource(Source):
    sparse = True
    entries: int

    def row_bytes(self) -> int:
        return 8 + 12 * self.entries // max(1, self.rows)


class AnnDataSource(_CsrSource):
    def __init__(self, variable: Member, listings: tuple[Listing, ...], group: Any) -> None:
        self.listings = listings
        self.adopt(str(variable), tuple(map(int, group.attrs["shape"])), group["data"].dtype)
        self.locator, self._variable, self.entries = str(variable.path), variable, group["data"].shape[0]

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        return Task(None, _stored_rows, self._variable, self.listings[0], self.width, start, stop, columns)

    def watched(self, start: int, stop: int) -> Sequence[Listing]:
        return self.listings if self._variable.hdf5 else ()

    def fingerprint(self) -> Json:
        return [self._variable.name, *super().fingerprint()]

    def format_1_fingerprint(self) -> Json:
        return [self._variable.name, Listing.of(self._variable.path).fingerprint]


def open_sparse_group(variable: Member, listings: tuple[Listing, ...], group: Any) -> Source:
    if text_attribute(group, "encoding-type") == "csr_matrix":
        return AnnDataSource(variable, listings, group)
    matrix = sparse.csc_array(tuple(group[name][:] for name in _PARTS), shape=tuple(group.attrs["shape"]))
    return _in_memory(variable.path, listings, matrix)


class NpzSource(_CsrSource, StagedSource):
    """Compressed arrays can only be read from their start, so one task cuts them into parts."""

    def __init__(self, path: AnyPath, listings: tuple[Listing, ...], archive: Any) -> None:
        self.listings = listings
        with archive.zip.open("data.npy") as member:
            self.entries, dtype = _header(member)
        self.adopt(str(path), tuple(archive["shape"].tolist()), dtype)
        self.locator = str(path)

    def parse(self, columns: Sequence[int], keep_text: bool, shelf: Shelf, mapper: Mapper) -> Source:
        (edges,) = mapper("parse", partial(_cut_into_parts, self.listings[0]), [shelf.parts])
        return _Parts(self, shelf, edges)

    def outline(self) -> Source:
        outline = copy.copy(self)
        outline.pending = False
        return outline

    def format_1_fingerprint(self) -> Json:
        return self.listings[0].fingerprint


class _Parts(_CsrSource):
    def __init__(self, whole: NpzSource, shelf: Shelf, edges: list[int]) -> None:
        self.adopt(whole.label, (whole.rows, whole.width), whole.stored_dtype)
        self.locator, self.entries, self.listings = whole.locator, whole.entries, whole.listings
        self._shelf, self._edges = shelf, edges

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        firsts = tuple(self._edges[bisect_right(self._edges, start) - 1 : bisect_left(self._edges, stop)])
        return Task(
            None,
            _shelved_rows,
            self._shelf,
            self.label,
            self.width,
            firsts,
            start,
            stop,
            columns,
        )

    def cuts(self, block_rows: int) -> Sequence[int]:
        return self._edges[:-1]


def open_npz(path: AnyPath, variable: str | None, stage: bool) -> Source:
    listings = (Listing.of(path),)
    with _explained(path), path.open("rb") as file, np.load(file) as archive:
        if {"format", "shape", "data"} <= set(archive):
            if stage and archive["format"].astype(str) == "csr":
                return NpzSource(path, listings, archive)
            return _in_memory(path, listings, sparse.load_npz(file.seek(0) or file))
        if variable not in archive and (variable or len(archive) != 1):
            raise InputError(
                f"{path} holds the arrays {', '.join(archive)}. Name one with variable (--variable)."
            )
        return _in_memory(path, listings, archive[variable or archive.files[0]])


def read_matrix_market(path: AnyPath) -> tuple[Any, bool]:
    """The matrix, and whether the file calls it symmetric."""
    import scipy.io

    with (
        _explained(path),
        path.open("rb") as raw,
        gzip.open(raw) if path.suffix == ".gz" else nullcontext(raw) as file,
    ):
        banner = file.readline(200).lower()
        sizes = next(
            line for line in iter(partial(file.readline, 1 << 20), b"") if line.strip()[:1] not in b"%"
        ).split()
        # An entry takes two bytes or more, and gzip packs at most a thousand into one.
        entries = int(sizes[2]) if len(sizes) > 2 else int(sizes[0]) * int(sizes[1]) // 2
        if entries > raw.seek(0, 2) * (1000 if path.suffix == ".gz" else 1) or int(sizes[0]) > 1 << 29:
            raise ValueError("it declares far more than it holds")
        raw.seek(0)
        return scipy.io.mmread(
            gzip.open(raw) if path.suffix == ".gz" else raw, spmatrix=False
        ), b" symmetric" in banner


def open_matrix_market(path: AnyPath) -> Source:
    return _in_memory(path, (Listing.of(path),), read_matrix_market(path)[0])


def _in_memory(path: AnyPath, listings: tuple[Listing, ...], matrix: Any) -> Source:
    if getattr(matrix, "format", "") in ("csr", "csc"):
        matrix.check_format()
    source = SparseSource(matrix, str(path)) if sparse.issparse(matrix) else ArraySource(matrix)
    source.label = source.locator = str(path)
    source.listings = listings
    return source


def _csr(label: str, arrays: Sequence[Any], width: int) -> Any:
    """Checked, since SciPy's loops trust the indices."""
    with _explained(label):
        matrix = sparse.csr_array(tuple(arrays), shape=(len(arrays[2]) - 1, width))
        matrix.check_format()
    return matrix


def _stored_rows(
    variable: Member, listing: Listing, width: int, start: int, stop: int, columns: Columns
) -> HeldRows:
    def read(group: Any) -> Any:
        ends = group["indptr"][start : stop + 1]
        span = slice(int(ends[0]), int(ends[-1]))
        return group["data"][span], group["indices"][span], (ends - ends[0]).astype(np.int32)

    return HeldRows(str(variable), start, columns, (_csr(str(variable), variable.use(read, listing), width),))


def _shelved_rows(
    shelf: Shelf,
    label: str,
    width: int,
    firsts: Sequence[int],
    start: int,
    stop: int,
    columns: Columns,
) -> HeldRows:
    whole = [(first, _csr(label, shelf.parts.load(str(first)), width)) for first in firsts]
    slabs = (
        rows
        if start <= first and first + rows.shape[0] <= stop
        else rows[max(0, start - first) : stop - first]
        for first, rows in whole
    )
    return HeldRows(label, start, columns, tuple(slabs))


def _cut_into_parts(listing: Listing, parts: Checkpoints) -> list[int]:
    path, watch = listing.root, Watch([listing])
    with _explained(path), ExitStack() as stack:
        archive = stack.enter_context(np.load(stack.enter_context(path.open("rb"))))
        ends = archive["indptr"]
        members = [stack.enter_context(archive.zip.open(f"{name}.npy")) for name in _PARTS[:2]]
        types = [_header(member)[1] for member in members]
        edges = np.unique(
            [0, *np.searchsorted(ends, np.arange(0, ends[-1], _PART_ENTRIES)), len(ends) - 1]
        ).tolist()
        for low, high in pairwise(edges):
            count = int(ends[high] - ends[low])
            arrays = [
                np.frombuffer(member.read(count * kind.itemsize), kind)
                for member, kind in zip(members, types, strict=True)
            ]
            watch.check()
            parts.save(str(low), (*arrays, ends[low : high + 1] - ends[low]))
    return list(edges)


def _header(member: Any) -> tuple[int, np.dtype[Any]]:
    np.lib.format.read_magic(member)
    shape, _, dtype = np.lib.format.read_array_header_1_0(member)
    return shape[0], dtype


@contextmanager
def _explained(path: object) -> Iterator[None]:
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
        gzip.BadGzipFile,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(
            f"{path} can't be read as a matrix ({error}). Correct it, or save it again."
        ) from None
