"""Sparse matrices on disk: AnnData's layout, SciPy's `.npz`, and Matrix Market."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import GraphNode, Task
from scipy import sparse

from tallgrass.data.block import sparse_batch_rows
from tallgrass.data.source import Batch, Columns, Source, cell_of_array
from tallgrass.data.sources import sparse_parts
from tallgrass.data.sources.containers import Member, text_attribute
from tallgrass.data.sources.matrix_market import read_matrix_market
from tallgrass.data.sources.memory import ArraySource, HeldRows, SparseSource
from tallgrass.data.sources.sparse_parts import CsrSource, StagedMatrix, StoredMatrix, checked_csr, explained
from tallgrass.errors import InputError
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json
from tallgrass.store.remote import AnyPath, RemotePath

_ARRAYS = {"csr": {"indices", "indptr"}, "csc": {"indices", "indptr"}, "coo": {"row", "col"}}


class AnnDataSource(CsrSource):
    reads_late = True

    def __init__(self, variable: Member, listings: tuple[Listing, ...], group: Any) -> None:
        self.listings, self.holds_lock = listings, variable.is_file and bool(group["data"].compression)
        self.adopt(str(variable), tuple(map(int, group.attrs["shape"])), group["data"].dtype)
        self.locator, self._variable, self.entries = str(variable.path), variable, group["data"].shape[0]

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        return Task(
            None,
            _StoredRows,
            self._variable,
            self.listings[0],
            self.width,
            self._slab_rows,
            start,
            stop,
            columns,
        )

    def held_bytes(self, rows: int) -> int:
        return min(rows, self._slab_rows) * self.row_bytes()

    @property
    def _slab_rows(self) -> int:
        """A Zarr store's chunks, and a remote file's requests, are worth larger slabs."""
        is_cheap = self._variable.is_file and not isinstance(self._variable.path, RemotePath)
        return sparse_batch_rows(self.row_bytes(), self.width) * (1 if is_cheap else 8)

    def watched(self, start: int, stop: int) -> Sequence[Listing]:
        return self.listings if self._variable.is_file else ()

    def fingerprint(self) -> Json:
        return [self._variable.name, *super().fingerprint()]


def open_sparse_group(variable: Member, listings: tuple[Listing, ...], group: Any) -> Source:
    if text_attribute(group, "encoding-type") == "csr_matrix":
        return AnnDataSource(variable, listings, group)
    shape, data, read = (
        tuple(map(int, group.attrs["shape"])),
        group["data"],
        partial(_runs_of_group, variable, listings[0]),
    )
    return _by_size(
        variable.path, StoredMatrix(str(variable), listings[0], "csc", shape, data.dtype, data.shape[0], read)
    )


def open_npz(path: AnyPath, variable: str | None, alone: bool) -> Source:
    listing = Listing.of(path)
    with explained(path), path.open("rb") as file, np.load(file) as archive:
        if not {"format", "shape", "data"} <= set(archive):
            if variable not in archive and (variable or len(archive) != 1):
                raise InputError(
                    f"{path} holds the arrays {', '.join(archive)}. Name one with variable (--variable)."
                )
            return _in_memory(path, listing, archive[variable or archive.files[0]])
        layout, shape = str(archive["format"].astype(str)), tuple(archive["shape"].tolist())
        if len(shape) != 2 or not _ARRAYS.get(layout, {""}) <= set(archive):
            return _in_memory(path, listing, sparse.load_npz(file.seek(0) or file))
        with archive.zip.open("data.npy") as member:
            entries, dtype = _header(member)
    stored = StoredMatrix(str(path), listing, layout, shape, dtype, entries, partial(_runs_of_npz, path))
    return _by_size(path, stored, alone and layout == "csr")


def open_matrix_market(path: AnyPath) -> Source:
    return _in_memory(path, Listing.of(path), read_matrix_market(path)[0])


def _by_size(path: AnyPath, stored: StoredMatrix, always_staged: bool = False) -> Source:
    """A matrix of one part is held in memory."""
    if stored.entries <= sparse_parts.PART_ENTRIES and not always_staged:
        return _in_memory(path, stored.listing, stored.whole())
    source = StagedMatrix(stored)
    source.locator = str(path)
    return source


def _in_memory(path: AnyPath, listing: Listing, matrix: Any) -> Source:
    source = SparseSource(matrix, str(path)) if sparse.issparse(matrix) else ArraySource(matrix, str(path))
    source.locator, source.listings = str(path), (listing,)
    return source


@dataclass(frozen=True)
class _StoredRows:
    variable: Member
    listing: Listing
    width: int
    slab_rows: int
    start: int
    stop: int
    columns: Columns

    def batches(self, rows: int) -> Iterator[Batch]:
        step = rows * max(1, self.slab_rows // rows)
        for start in range(self.start, self.stop, step):
            arrays = self.variable.use(partial(_read_rows, start, min(start + step, self.stop)), self.listing)
            slab = checked_csr(str(self.variable), arrays, self.width)
            yield from HeldRows("", 0, self.columns, (slab,)).batches(rows)

    def where(self, row: int, column: int) -> str:
        return cell_of_array(str(self.variable), self.start + row, column, self.columns)


def _read_rows(start: int, stop: int, group: Any) -> Any:
    ends = group["indptr"][start : stop + 1]
    span = slice(int(ends[0]), int(ends[-1]))
    return group["data"][span], group["indices"][span], (ends - ends[0]).astype(np.int32)


def _runs_of_group(variable: Member, listing: Listing, name: str, sizes: Sequence[int]) -> Iterator[Any]:
    for low, high in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
        yield variable.use(lambda group, span=slice(low, high): group[name][span], listing)  # type: ignore[misc]


def _runs_of_npz(path: AnyPath, name: str, sizes: Sequence[int]) -> Iterator[Any]:
    with path.open("rb") as file, np.load(file) as archive, archive.zip.open(f"{name}.npy") as member:
        kind = _header(member)[1]
        for size in sizes:
            yield np.frombuffer(member.read(size * kind.itemsize), kind, size).copy()


def _header(member: Any) -> tuple[int, np.dtype[Any]]:
    np.lib.format.read_magic(member)
    shape, _, dtype = np.lib.format.read_array_header_1_0(member)
    return shape[0], dtype
