"""Dense arrays in Zarr, HDF5 and NetCDF."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from dask.task_spec import GraphNode, Task

from tallgrass.data.options import Options
from tallgrass.data.source import Batch, Columns, Origin, Source, cell_of_array, matrix_schema, take_columns
from tallgrass.data.sources.axes import Axes, index_along, rows_first
from tallgrass.data.sources.chunk_files import ChunkFileReader, ChunkFiles
from tallgrass.data.sources.coding import Coding
from tallgrass.data.sources.containers import Member, has_dimensions
from tallgrass.errors import InputError
from tallgrass.store.arrays import FORMAT_KEY
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json
from tallgrass.store.remote import buffered_bytes

# The libraries decode whole chunks, and Zarr several at once: a slab is what one call asks for.
_LEAST_SLAB_BYTES = 1 << 23
_MOST_SLAB_BYTES = 1 << 27


class ChunkedSource(Source):
    def __init__(
        self,
        variable: Member,
        listings: tuple[Listing, ...],
        array: Any,
        options: Options,
        usual_dim: str | None,
    ) -> None:
        """Without a `dim` among the options, the rows lie along `usual_dim` if the array has it."""
        self.label, self.variable, self.axes, dim = str(variable), variable, None, options.dim
        if is_labelled := has_dimensions(variable, array):
            self.axes = variable.use_labelled(
                lambda each: Axes.of(
                    each, usual_dim if dim is None and usual_dim in each.dims else dim, self.label
                )
            )
        if dim is not None and self.axes is None:
            raise InputError(f"{variable} has no named dimensions. Leave out dim.")
        self._axis = axis = self.axes.axis if self.axes else 0
        shape = _rows_first(array.shape, axis)
        self.schema = matrix_schema(self.label, shape, array.dtype)
        self.rows, holds_lock = shape[0], variable.is_file and bool(getattr(array, "compression", None))
        self.origin = Origin(str(variable.path), listings, holds_lock=holds_lock)
        if self.axes:
            self.axes.label(self, partial(variable.use_labelled, partial(index_along, dim=self.axes.row_dim)))
        self.coding = Coding.of(array, is_labelled and variable.is_file, self.label, options.na is not None)
        self._chunks = _rows_first(array.chunks, axis) if array.chunks else (1, *shape[1:])
        self._file_rows: int = (array.shards if not variable.is_file and array.shards else self._chunks)[0]
        self._chunk_bytes: int = math.prod(self._chunks) * array.dtype.itemsize
        is_direct = not variable.is_file and axis == 0 and self.coding.is_plain
        self._files = _chunk_files(variable, array, self.schema.width) if is_direct else None

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        (listing, *_) = self.files(start, stop) or self.origin.listings
        if self._files is not None:
            return Task(None, ChunkFileReader, self._files, listing, start, stop, columns)
        return Task(None, _DecodingReader, self._slabs, listing, start, stop, columns)

    def files(self, start: int, stop: int) -> Sequence[Listing]:
        listings = self.origin.listings
        if self.variable.is_file or self._axis != 0:
            return listings if self.variable.is_file else ()
        return [listings[0].rows(start // self._file_rows, -(-stop // self._file_rows))]

    @cached_property
    def _slabs(self) -> "_Slabs":
        slab_rows = self._whole_chunks(_LEAST_SLAB_BYTES // self.row_bytes())
        is_striped = self._chunk_bytes > _LEAST_SLAB_BYTES and not self.schema.vector and self._axis == 0
        return _Slabs(
            self.variable, self.coding, self._axis, slab_rows, self._chunks[1] if is_striped else None
        )

    def fingerprint(self) -> Json:
        # So that an answer from another reading of the same files is not given for this one.
        reading = [self._axis] if self._axis != 0 or self.coding.has_range_or_sign else []
        return [self.variable.name, *super().fingerprint(), *reading]

    def held_bytes(self, rows: int) -> int:
        slab = min(rows, self._whole_chunks(_LEAST_SLAB_BYTES // self.row_bytes())) * self.row_bytes()
        return buffered_bytes(self._files.root) if self._files else slab + self._chunk_bytes

    def chunks(self, block_rows: int) -> Sequence[int]:
        return range(0, self.rows, self._whole_chunks(block_rows))

    def _whole_chunks(self, rows: int) -> int:
        """About this many rows, in whole chunks unless a row of chunks is too large to hold."""
        most = max(1, _MOST_SLAB_BYTES // self.row_bytes())
        if self._chunks[0] > max(rows, most):
            return max(rows, most)
        return int(self._chunks[0] * max(1, rows // self._chunks[0]))


@dataclass(frozen=True)
class _Slabs:
    """The rows lie along `axis`. Large chunks are read one `stripe` of the second axis at a time."""

    variable: Member
    coding: Coding
    axis: int | None
    rows: int
    stripe: int | None

    def of(self, span: slice, array: Any) -> Batch:
        if self.stripe is None or self.stripe >= array.shape[1]:
            index = ... if self.axis is None else (*[slice(None)] * self.axis, span)
            return rows_first(np.asarray(array[index]), self.axis)
        slab = np.empty((span.stop - span.start, *array.shape[1:]), array.dtype)
        for first in range(0, array.shape[1], self.stripe):
            slab[:, first : first + self.stripe] = array[span, first : first + self.stripe]
        return slab


@dataclass(frozen=True)
class _DecodingReader:
    slabs: _Slabs
    listing: Listing
    start: int
    stop: int
    columns: Columns

    def batches(self, rows: int) -> Iterator[Batch]:
        slabs = self.slabs
        for edge in range(self.start - self.start % slabs.rows, self.stop, slabs.rows):
            span = slice(max(edge, self.start), min(edge + slabs.rows, self.stop))
            slab = slabs.variable.use(partial(slabs.of, span), self.listing)
            yield slabs.coding.decode(take_columns(slab.reshape(len(slab), -1), self.columns))

    def locate(self, row: int, column: int) -> str:
        return cell_of_array(str(self.slabs.variable), self.start + row, column, self.columns)


def _rows_first(sizes: Sequence[int], axis: int | None) -> tuple[int, ...]:
    return (1, *sizes) if axis is None else (*sizes[axis : axis + 1], *sizes[:axis], *sizes[axis + 1 :])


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
