"""Zarr arrays on disk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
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

# Zarr's reader decodes whole chunks, and several at once: a slab is what one call asks it for.
_LEAST_SLAB_BYTES = 1 << 23
_MOST_SLAB_BYTES = 1 << 27


class ZarrSource(Source):
    def __init__(self, path: Path, array: Any) -> None:
        self.adopt(str(path), array.shape, array.dtype)
        self.locator = str(path)
        self._path = path
        self._chunk_rows = array.chunks[0]
        self._files = _chunk_files(path, array, self.width)

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        if self._files is not None:
            return Task(None, ChunkFileRows, self._files, start, stop, columns)
        slab_rows = self._whole_chunks(_LEAST_SLAB_BYTES // self.row_bytes())
        return Task(None, _DecodedRows, self._path, slab_rows, start, stop, columns)

    def fingerprint(self) -> Json:
        return fingerprint_path(self._path)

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
    path: Path
    slab_rows: int
    start: int
    stop: int
    columns: Columns

    def panels(self, rows: int) -> Iterator[Panel]:
        array = zarr.open_array(self.path, mode="r")
        for edge in range(self.start - self.start % self.slab_rows, self.stop, self.slab_rows):
            low, high = max(edge, self.start), min(edge + self.slab_rows, self.stop)
            try:
                slab = np.asarray(array[low:high])
            except (ValueError, RuntimeError) as error:
                raise InputError(
                    f"{self.path}, rows {low} to {high - 1}: a chunk can't be decoded ({error}). "
                    "Restore the array from a copy, or write it again."
                ) from error
            yield taken(slab.reshape(high - low, -1), self.columns)

    def where(self, row: int, column: int) -> str:
        return cell_of_array(str(self.path), self.start + row, column, self.columns)


def _chunk_files(path: Path, array: Any, width: int) -> ChunkFiles | None:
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
