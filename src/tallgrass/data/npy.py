"""`.npy` files, read in pieces with plain reads: a memory map would count against the worker's limit."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from dask.task_spec import GraphNode, Task
from numpy.typing import NDArray

from tallgrass.data.files import fingerprint_path
from tallgrass.data.source import Columns, Panel, Source, cell_of_array, taken
from tallgrass.errors import InputError
from tallgrass.store.checksum import bytes_of
from tallgrass.store.records import Json

_FORTRAN_SLAB_BYTES = 1 << 25


@dataclass(frozen=True)
class _Layout:
    path: Path
    offset: int
    rows: int
    width: int
    dtype: np.dtype[Any]
    fortran: bool


class NpySource(Source):
    def __init__(self, path: Path) -> None:
        try:
            header = np.lib.format.open_memmap(path, mode="r")
        except ValueError as error:
            raise InputError(
                f"{path} is not a whole .npy file of numbers ({error}). Save it again with numpy.save."
            ) from None
        self.adopt(str(path), header.shape, header.dtype)
        self.locator = str(path)
        fortran = not header.flags.c_contiguous
        self._layout = _Layout(path, header.offset, self.rows, self.width, header.dtype, fortran)

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        return Task(None, _NpyRows, self._layout, start, stop, columns)

    def fingerprint(self) -> Json:
        return fingerprint_path(self._layout.path)


@dataclass(frozen=True)
class _NpyRows:
    layout: _Layout
    start: int
    stop: int
    columns: Columns

    def panels(self, rows: int) -> Iterator[Panel]:
        with self.layout.path.open("rb") as file:
            yield from self._by_column(file, rows) if self.layout.fortran else self._by_row(file, rows)

    def where(self, row: int, column: int) -> str:
        return cell_of_array(str(self.layout.path), self.start + row, column, self.columns)

    def _by_row(self, file: BinaryIO, rows: int) -> Iterator[Panel]:
        buffer = np.empty((min(rows, self.stop - self.start), self.layout.width), self.layout.dtype)
        for first in range(self.start, self.stop, rows):
            panel = buffer[: self.stop - first]
            self._fill(file, first * self.layout.width, panel)
            yield taken(panel, self.columns)

    def _by_column(self, file: BinaryIO, rows: int) -> Iterator[Panel]:
        columns = self.columns or range(self.layout.width)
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
