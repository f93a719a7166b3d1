"""Uncompressed Zarr chunks, read straight into a reused buffer.

Zarr's general reader allocates and copies each chunk, which costs more than a Gram product on it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallgrass.data.source import Batch, Columns, cell_of_array, take_columns
from tallgrass.hashes import bytes_of
from tallgrass.store.checksum import TRAILER_BYTES, DamagedError, extend, trailer
from tallgrass.store.listing import Listing, reaching, unreachable
from tallgrass.store.remote import AnyPath, read_ahead

_SKIP_BYTES = 1 << 19


@dataclass(frozen=True)
class ChunkFiles:
    """An array whose chunks span all columns. `key` is a chunk's name with `{}` for its number.

    `fill` is the value of a chunk that was never written, or None where every chunk must be there.
    """

    root: AnyPath
    key: str
    chunk_rows: int
    width: int
    dtype: np.dtype[Any]
    checksummed: bool
    fill: Any


@dataclass(frozen=True)
class ChunkFileReader:
    """`listing` has these rows' chunks."""

    files: ChunkFiles
    listing: Listing
    start: int
    stop: int
    columns: Columns

    def batches(self, rows: int) -> Iterator[Batch]:
        size = self.files.chunk_rows
        buffer = np.empty((min(rows, self.stop - self.start), self.files.width), self.files.dtype)
        filled = 0
        for index in range(self.start // size, -(-self.stop // size)):
            row, end = max(self.start - index * size, 0), min(self.stop - index * size, size)
            with reaching(self.files.root), _opened(self.files, self.listing, index, row, end) as chunk:
                while row < end:
                    count = min(len(buffer) - filled, end - row)
                    chunk.fill(buffer[filled : filled + count])
                    row, filled = row + count, filled + count
                    if filled == len(buffer):
                        yield take_columns(buffer, self.columns)
                        filled = 0
        if filled:
            yield take_columns(buffer[:filled], self.columns)

    def locate(self, row: int, column: int) -> str:
        return cell_of_array(str(self.files.root), self.start + row, column, self.columns)


class _Chunk:
    """One chunk as a stream, with the checksum of what has gone by."""

    def __init__(self, files: ChunkFiles, file: Any) -> None:
        self._files = files
        self._file = file
        self.crc = 0

    def fill(self, target: NDArray[Any]) -> None:
        if self._file is None:
            target[...] = self._files.fill
            return
        raw = bytes_of(target)
        if self._file.readinto(raw) != len(raw):
            raise DamagedError(self._file.name, "is cut short")
        if self._files.checksummed:
            self.crc = extend(self.crc, raw)

    def skip_to(self, offset: int) -> None:
        if not self._files.checksummed:
            self._file.seek(offset)
        while (left := offset - self._file.tell()) > 0:
            self.fill(np.empty(min(left, _SKIP_BYTES), np.uint8))


@contextmanager
def _opened(files: ChunkFiles, listing: Listing, index: int, row: int, end: int) -> Iterator[_Chunk]:
    """The chunk, positioned at the row. Its checksum is verified on leaving."""
    path = files.root / files.key.format(index)
    try:
        file = path.open("rb")
    except FileNotFoundError:
        if files.key.format(index) in listing.states:
            raise unreachable(path, "it is gone") from None
        if files.fill is None:
            raise DamagedError(str(path), "is missing") from None
        yield _Chunk(files, None)
        return
    if files.key.format(index) not in listing.states:
        with file:
            listing.mark(files.key.format(index))
        file = path.open("rb")
    row_bytes = files.width * files.dtype.itemsize
    payload = files.chunk_rows * row_bytes
    with file:
        if file.seek(0, os.SEEK_END) != payload + TRAILER_BYTES * files.checksummed:
            raise DamagedError(str(path), "has the wrong size")
        file.seek(0)
        read_ahead(file, payload + TRAILER_BYTES if files.checksummed else end * row_bytes)
        chunk = _Chunk(files, file)
        chunk.skip_to(row * row_bytes)
        yield chunk
        if files.checksummed:
            chunk.skip_to(payload)
            if file.read() != trailer(chunk.crc):
                raise DamagedError(str(path), "fails its checksum")
