"""`.npy` files, read in pieces with plain reads: a memory map would count against the worker's limit."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from dask.task_spec import GraphNode, Task
from numpy.typing import NDArray

from tallgrass.data.source import Batch, Columns, Origin, Source, cell_of_array, matrix_schema, take_columns
from tallgrass.errors import InputError
from tallgrass.hashes import bytes_of
from tallgrass.store.listing import Listing, reaching
from tallgrass.store.remote import AnyPath, buffered_bytes, read_ahead

_FORTRAN_SLAB_BYTES = 1 << 25
_HEADER_BYTES = 1 << 12


@dataclass(frozen=True)
class _Layout:
    path: AnyPath
    offset: int
    rows: int
    width: int
    dtype: np.dtype[Any]
    fortran: bool
    cells: tuple[int, ...] | None


class NpySource(Source):
    def __init__(self, path: AnyPath) -> None:
        self.label, self.origin = str(path), Origin(str(path), (Listing.of(path),))
        try:
            with reaching(path), path.open("rb", buffering=_HEADER_BYTES) as file:
                npy = np.lib.format
                read_header = (
                    npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                )
                shape, fortran, dtype = read_header(file)
                offset, size = file.tell(), file.seek(0, os.SEEK_END)
            if dtype.hasobject or size < offset + math.prod(shape) * dtype.itemsize:
                raise ValueError("it holds Python objects" if dtype.hasobject else "it is cut short")
        except ValueError as error:
            raise InputError(
                f"{path} is not a whole .npy file of numbers ({error}). Save it again with numpy.save."
            ) from None
        self.schema = schema = matrix_schema(self.label, shape, dtype)
        self.rows, by_column = shape[0], fortran and schema.width > 1
        self._layout = _Layout(path, offset, self.rows, schema.width, dtype, by_column, schema.cells)

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        return Task(None, _NpyReader, self._layout, start, stop, columns)

    def held_bytes(self, rows: int) -> int:
        return _FORTRAN_SLAB_BYTES * self._layout.fortran + buffered_bytes(self._layout.path)


@dataclass(frozen=True)
class _NpyReader:
    layout: _Layout
    start: int
    stop: int
    columns: Columns

    def batches(self, rows: int) -> Iterator[Batch]:
        path = self.layout.path
        # Reading ahead is wasted where each read is of another column.
        with (
            reaching(path),
            path.open("rb", buffering=_HEADER_BYTES) if self.layout.fortran else path.open("rb") as file,
        ):
            yield from self._by_column(file, rows) if self.layout.fortran else self._by_row(file, rows)

    def locate(self, row: int, column: int) -> str:
        return cell_of_array(str(self.layout.path), self.start + row, column, self.columns)

    def _by_row(self, file: BinaryIO, rows: int) -> Iterator[Batch]:
        read_ahead(file, self.layout.offset + self.stop * self.layout.width * self.layout.dtype.itemsize)
        buffer = np.empty((min(rows, self.stop - self.start), self.layout.width), self.layout.dtype)
        for first in range(self.start, self.stop, rows):
            batch = buffer[: self.stop - first]
            self._fill(file, first * self.layout.width, batch)
            yield take_columns(batch, self.columns)

    def _by_column(self, file: BinaryIO, rows: int) -> Iterator[Batch]:
        columns: Any = self.columns or range(self.layout.width)
        if (cells := self.layout.cells) is not None:
            columns = np.ravel_multi_index(np.unravel_index(columns, cells), cells, order="F").tolist()
        slab_rows = rows * max(1, _FORTRAN_SLAB_BYTES // (8 * len(columns) * rows))
        buffer = np.empty((len(columns), min(slab_rows, self.stop - self.start)), self.layout.dtype)
        for first in range(self.start, self.stop, slab_rows):
            slab = buffer[:, : self.stop - first]
            for line, column in zip(slab, columns, strict=True):
                self._fill(file, column * self.layout.rows + first, line)
            yield slab.T

    def _fill(self, file: Any, element: int, target: NDArray[Any]) -> None:
        file.seek(self.layout.offset + element * self.layout.dtype.itemsize)
        if file.readinto(bytes_of(target)) != target.nbytes:
            raise InputError(
                f"{self.layout.path} ends early. Save it again, and leave it alone while in use."
            )
