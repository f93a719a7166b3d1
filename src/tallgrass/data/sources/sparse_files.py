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
from tallgrass.data.source import Batch, Columns, Origin, Source, cell_of_array, matrix_schema
from tallgrass.data.sources import sparse_parts
from tallgrass.data.sources.containers import Member, text_attribute
from tallgrass.data.sources.matrix_market import read_matrix_market
from tallgrass.data.sources.memory import HeldReader, MemorySource, sparse_row_bytes
from tallgrass.data.sources.sparse_parts import StagedMatrix, StoredMatrix, checked_csr, explain_faults
from tallgrass.errors import InputError
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json
from tallgrass.store.remote import AnyPath, RemotePath

_ARRAYS = {"csr": {"indices", "indptr"}, "csc": {"indices", "indptr"}, "coo": {"row", "col"}}


class CsrGroupSource(Source):
    """As AnnData stores a matrix by rows."""

    def __init__(self, variable: Member, listings: tuple[Listing, ...], group: Any) -> None:
        shape, data = tuple(map(int, group.attrs["shape"])), group["data"]
        self.label, self.rows, self.variable, self._entries = str(variable), shape[0], variable, data.shape[0]
        self.schema = matrix_schema(self.label, shape, data.dtype, sparse=True)
        holds_lock = variable.is_file and bool(data.compression)
        self.origin = Origin(str(variable.path), listings, holds_lock=holds_lock)

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        place = self.variable, self.origin.listings[0], self.schema.width, self._slab_rows
        return Task(None, _GroupReader, *place, start, stop, columns)

    def row_bytes(self) -> int:
        return sparse_row_bytes(self._entries, self.rows)

    def held_bytes(self, rows: int) -> int:
        return min(rows, self._slab_rows) * self.row_bytes()

    @property
    def _slab_rows(self) -> int:
        """A Zarr store's chunks, and a remote file's requests, are worth larger slabs."""
        is_cheap = self.variable.is_file and not isinstance(self.variable.path, RemotePath)
        return sparse_batch_rows(self.row_bytes(), self.schema.width) * (1 if is_cheap else 8)

    def files(self, start: int, stop: int) -> Sequence[Listing]:
        return self.origin.listings if self.variable.is_file else ()

    def fingerprint(self) -> Json:
        return [self.variable.name, *super().fingerprint()]


def open_sparse_group(variable: Member, listings: tuple[Listing, ...], group: Any) -> Source:
    if text_attribute(group, "encoding-type") == "csr_matrix":
        return CsrGroupSource(variable, listings, group)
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
    with explain_faults(path), path.open("rb") as file, np.load(file) as archive:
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
    return StagedMatrix(stored, str(path))


def _in_memory(path: AnyPath, listing: Listing, matrix: Any) -> Source:
    source = MemorySource(matrix, str(path))
    source.origin = Origin(str(path), (listing,), is_held=True)
    return source


@dataclass(frozen=True)
class _GroupReader:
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
            yield from HeldReader("", 0, self.columns, (slab,)).batches(rows)

    def locate(self, row: int, column: int) -> str:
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
