"""Dense arrays in Zarr and HDF5."""

import base64
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import GraphNode, Task

from tallgrass.data.source import Columns, Panel, Source, cell_of_array, taken
from tallgrass.data.sources.chunk_files import ChunkFileRows, ChunkFiles
from tallgrass.data.sources.containers import Member
from tallgrass.store.arrays import FORMAT_KEY
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json
from tallgrass.store.remote import buffered_bytes

# The libraries decode whole chunks, and Zarr several at once: a slab is what one call asks for.
_LEAST_SLAB_BYTES = 1 << 23
_MOST_SLAB_BYTES = 1 << 27


class _Packing(NamedTuple):
    """The CF conventions, by which NetCDF and xarray store missing values and scaled whole numbers."""

    missing: list[float]
    scale: float
    offset: float

    def unpack(self, stored: Panel) -> Panel:
        if self == _PLAIN:
            return stored
        values = stored.astype(stored.dtype if stored.dtype.kind == "f" else float) * self.scale + self.offset
        values[np.isin(stored, np.array(self.missing).astype(stored.dtype))] = np.nan
        return values


_PLAIN = _Packing([], 1.0, 0.0)


class ChunkedSource(Source):
    reads_late = True

    def __init__(self, variable: Member, listings: tuple[Listing, ...], array: Any) -> None:
        self.listings = listings
        self.adopt(str(variable), array.shape, array.dtype)
        self.locator, self._variable, self._packing = str(variable.path), variable, _packing(array)
        self._chunks = array.chunks or (1, *array.shape[1:])
        self._file_rows: int = (getattr(array, "shards", None) or self._chunks)[0]
        self._chunk_bytes: int = math.prod(self._chunks) * array.dtype.itemsize
        self._files = (
            None if variable.hdf5 or self._packing != _PLAIN else _chunk_files(variable, array, self.width)
        )

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        listing = self.watched(start, stop)[0]
        if self._files is not None:
            return Task(None, ChunkFileRows, self._files, listing, start, stop, columns)
        slab_rows = self._whole_chunks(_LEAST_SLAB_BYTES // self.row_bytes())
        stripe = self._chunks[1] if self._chunk_bytes > _LEAST_SLAB_BYTES and not self.vector else None
        return Task(
            None,
            _DecodedRows,
            self._variable,
            listing,
            self._packing,
            slab_rows,
            stripe,
            start,
            stop,
            columns,
        )

    def watched(self, start: int, stop: int) -> Sequence[Listing]:
        if self._variable.hdf5:
            return self.listings
        return [self.listings[0].rows(start // self._file_rows, -(-stop // self._file_rows))]

    def fingerprint(self) -> Json:
        return [self._variable.name, *super().fingerprint()]

    def format_1_fingerprint(self) -> Json:
        return self.fingerprint()[:2]

    def held_bytes(self, rows: int) -> int:
        slab = min(rows, self._whole_chunks(_LEAST_SLAB_BYTES // self.row_bytes())) * self.row_bytes()
        return buffered_bytes(self._files.root) if self._files else slab + self._chunk_bytes

    def cuts(self, block_rows: int) -> Sequence[int]:
        return range(0, self.rows, self._whole_chunks(block_rows))

    def _whole_chunks(self, rows: int) -> int:
        """About this many rows, in whole chunks unless a row of chunks is too large to hold."""
        most = max(1, _MOST_SLAB_BYTES // self.row_bytes())
        if self._chunks[0] > max(rows, most):
            return max(rows, most)
        return int(self._chunks[0] * max(1, rows // self._chunks[0]))


@dataclass(frozen=True)
class _DecodedRows:
    """Large chunks are read one `stripe` of the second axis at a time."""

    variable: Member
    listing: Listing
    packing: _Packing
    slab_rows: int
    stripe: int | None
    start: int
    stop: int
    columns: Columns

    def panels(self, rows: int) -> Iterator[Panel]:
        for edge in range(self.start - self.start % self.slab_rows, self.stop, self.slab_rows):
            span = slice(max(edge, self.start), min(edge + self.slab_rows, self.stop))
            slab = self.variable.use(partial(self._slab, span), self.listing)
            yield self.packing.unpack(taken(slab.reshape(len(slab), -1), self.columns))

    def where(self, row: int, column: int) -> str:
        return cell_of_array(str(self.variable), self.start + row, column, self.columns)

    def _slab(self, span: slice, array: Any) -> Panel:
        if self.stripe is None or self.stripe >= array.shape[1]:
            return np.asarray(array[span])
        slab = np.empty((span.stop - span.start, *array.shape[1:]), array.dtype)
        for first in range(0, array.shape[1], self.stripe):
            slab[:, first : first + self.stripe] = array[span, first : first + self.stripe]
        return slab


def _packing(array: Any) -> _Packing:
    marks = [array.attrs.get(key) for key in ("_FillValue", "missing_value")]
    if "_ARRAY_DIMENSIONS" in array.attrs:  # In Zarr v2, xarray keeps it as the fill value.
        marks.append(array.fill_value)
    # In Zarr v3, it writes a float's bytes as text.
    marks = [
        np.frombuffer(base64.b64decode(mark), "<f8") if isinstance(mark, str) else mark for mark in marks
    ]
    missing = [float(each) for mark in marks if mark is not None for each in np.ravel(mark) if each == each]
    scale, offset = (
        float(np.ravel(array.attrs.get(*each))[0]) for each in (("scale_factor", 1), ("add_offset", 0))
    )
    return _Packing(missing, scale, offset)


def _chunk_files(variable: Member, array: Any, width: int) -> ChunkFiles | None:
    """How to read a Zarr array's chunk files directly, where each is just its rows' bytes."""
    metadata = array.metadata
    if array.chunks[1:] != array.shape[1:]:
        return None
    if metadata.zarr_format == 2:
        if metadata.compressor or metadata.filters or metadata.order != "C":
            return None
        dtype, checksummed = array.dtype, False
    else:
        codecs = [codec.to_dict() for codec in metadata.codecs]
        if [codec["name"] for codec in codecs] not in (["bytes"], ["bytes", "crc32c"]):
            return None
        big = codecs[0].get("configuration", {}).get("endian") == "big"
        dtype, checksummed = array.dtype.newbyteorder(">" if big else "<"), len(codecs) == 2
    key = metadata.encode_chunk_key(("{}", *[0] * (array.ndim - 1)))
    fill = None if FORMAT_KEY in array.attrs else array.fill_value or 0
    return ChunkFiles(variable.path / variable.name, key, array.chunks[0], width, dtype, checksummed, fill)
