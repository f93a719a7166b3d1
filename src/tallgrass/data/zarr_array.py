"""Zarr arrays on disk or behind a URL."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import zarr
from dask.task_spec import GraphNode, Task

from tallgrass.data.chunk_files import ChunkFileRows, ChunkFiles
from tallgrass.data.files import fingerprint_path
from tallgrass.data.source import Columns, Panel, Source, cell_of_array, taken
from tallgrass.errors import InputError
from tallgrass.store.arrays import FORMAT_KEY
from tallgrass.store.records import Json
from tallgrass.store.remote import AnyPath, RemotePath

# Zarr's reader decodes whole chunks, and several at once: a slab is what one call asks it for.
_LEAST_SLAB_BYTES = 1 << 23
_MOST_SLAB_BYTES = 1 << 27


def open_zarr(path: AnyPath) -> Any:
    """The array or group."""
    return _retried(path, lambda: zarr.open(str(path) if isinstance(path, RemotePath) else path, mode="r"))


def _retried(path: AnyPath, action: Callable[[], Any]) -> Any:
    return path.call(lambda *_: action()) if isinstance(path, RemotePath) else action()


class ZarrSource(Source):
    def __init__(self, path: AnyPath, array: Any) -> None:
        self.adopt(str(path), array.shape, array.dtype)
        self.locator = str(path)
        self._path = path
        self._chunk_rows = array.chunks[0]
        self._chunk_bytes: int = math.prod(array.chunks) * array.dtype.itemsize
        self._files = _chunk_files(path, array, self.width)

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        if self._files is not None:
            return Task(None, ChunkFileRows, self._files, start, stop, columns)
        slab_rows = self._whole_chunks(_LEAST_SLAB_BYTES // self.row_bytes())
        return Task(None, _DecodedRows, self._path, slab_rows, start, stop, columns)

    def fingerprint(self) -> Json:
        return fingerprint_path(self._path)

    def held_bytes(self, rows: int) -> int:
        slab = min(rows, self._whole_chunks(_LEAST_SLAB_BYTES // self.row_bytes())) * self.row_bytes()
        return 0 if self._files else slab + self._chunk_bytes

    def cuts(self, block_rows: int) -> Sequence[int]:
        return range(0, self.rows, self._whole_chunks(block_rows))

    def _whole_chunks(self, rows: int) -> int:
        """About this many rows, in whole chunks unless a row of chunks is too large to hold."""
        most = max(1, _MOST_SLAB_BYTES // self.row_bytes())
        if self._chunk_rows > max(rows, most):
            return max(rows, most)
        return int(self._chunk_rows * max(1, rows // self._chunk_rows))


@dataclass(frozen=True)
class _DecodedRows:
    path: AnyPath
    slab_rows: int
    start: int
    stop: int
    columns: Columns

    def panels(self, rows: int) -> Iterator[Panel]:
        array = open_zarr(self.path)
        for edge in range(self.start - self.start % self.slab_rows, self.stop, self.slab_rows):
            low, high = max(edge, self.start), min(edge + self.slab_rows, self.stop)
            try:
                slab = np.asarray(_retried(self.path, partial(array.__getitem__, slice(low, high))))
            except InputError:
                raise
            except (ValueError, RuntimeError) as error:
                raise InputError(
                    f"{self.path}, rows {low} to {high - 1}: a chunk can't be decoded ({error}). "
                    "Restore the array from a copy, or write it again."
                ) from error
            yield taken(slab.reshape(high - low, -1), self.columns)

    def where(self, row: int, column: int) -> str:
        return cell_of_array(str(self.path), self.start + row, column, self.columns)


def _chunk_files(path: AnyPath, array: Any, width: int) -> ChunkFiles | None:
    """How to read the chunk files directly, where each is just its rows' bytes."""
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
    key = metadata.encode_chunk_key(("{}", 0)[: array.ndim])
    fill = None if FORMAT_KEY in array.attrs else array.fill_value or 0
    return ChunkFiles(path, key, array.chunks[0], width, dtype, checksummed, fill)
