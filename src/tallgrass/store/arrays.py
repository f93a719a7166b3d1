"""Zarr v3 arrays as Tallgrass writes them: every chunk present, uncompressed, with a CRC-32C."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallgrass.store.checksum import Bytes, DamagedError, bytes_of, sealed, unsealed
from tallgrass.store.folder import Folder

FORMAT_KEY = "tallgrass_format"
FORMAT_VERSION = 1
TEXT = "string"

Index = tuple[int, ...]


@dataclass(frozen=True)
class ArraySpec:
    """Where an array lives in a job folder, and its layout. `dtype` is a NumPy name or `TEXT`."""

    path: str
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: str
    dims: tuple[str, ...]

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
        return tuple(-(-size // chunk) for size, chunk in zip(self.shape, self.chunks, strict=True))

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(object if self.dtype == TEXT else self.dtype)

    def indices(self) -> Iterator[Index]:
        return itertools.product(*map(range, self.grid))

    def slices(self, index: Index) -> tuple[slice, ...]:
        """The part of the array that a chunk holds."""
        return tuple(
            slice(i * chunk, min((i + 1) * chunk, size))
            for i, chunk, size in zip(index, self.chunks, self.shape, strict=True)
        )

    def key(self, index: Index) -> str:
        return "/".join([self.path, "c", *map(str, index)])

    def metadata(self) -> bytes:
        """The array's `zarr.json`."""
        serializer = (
            {"name": "vlen-utf8", "configuration": {}}
            if self.dtype == TEXT
            else {"name": "bytes", "configuration": {"endian": "little"}}
        )
        document = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.chunks}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": self.fill_value,
            "codecs": [serializer, {"name": "crc32c"}],
            "dimension_names": self.dims,
            "attributes": {FORMAT_KEY: FORMAT_VERSION},
        }
        return json.dumps(document, indent=1).encode()

    @property
    def fill_value(self) -> object:
        # NaN, so that other readers show a chunk that is not written yet for what it is.
        return {"f": "NaN", "c": ["NaN", "NaN"], "b": False, "O": ""}.get(self.numpy_dtype.kind, 0)


@dataclass(frozen=True)
class StoredArray:
    """An array in a job folder, read and written a chunk at a time."""

    folder: Folder
    spec: ArraySpec

    def write_chunk(self, index: Index, values: NDArray[Any]) -> None:
        spec = self.spec
        expected = tuple(part.stop - part.start for part in spec.slices(index))
        if values.shape != expected:
            raise ValueError(f"chunk {spec.key(index)} has shape {values.shape}, not {expected}")
        chunk = values.astype(spec.numpy_dtype, copy=False)
        if chunk.shape != spec.chunks:
            # Zarr stores a chunk at the edge at full size.
            chunk = np.full(spec.chunks, "" if spec.dtype == TEXT else 0, spec.numpy_dtype)
            chunk[tuple(map(slice, expected))] = values
        payload: Bytes = bytes(_text_codec().encode(chunk)) if spec.dtype == TEXT else bytes_of(chunk)
        self.folder.write(spec.key(index), sealed([payload]))

    def read_chunk(self, index: Index) -> NDArray[Any]:
        """The chunk, cut to the array's edge and read-only. Raises `DamagedError`."""
        spec = self.spec
        key = spec.key(index)
        location = f"{self.folder.location}/{key}"
        payload = unsealed(self.folder.read(key), location)
        try:
            flat = _text_codec().decode(payload) if spec.dtype == TEXT else payload.view(spec.dtype)
            chunk: NDArray[Any] = flat.reshape(spec.chunks)
        except ValueError:
            raise DamagedError(location, "has the wrong size") from None
        inside = tuple(slice(part.stop - part.start) for part in spec.slices(index))
        return np.asarray(chunk[inside])

    def fault(self, index: Index) -> str | None:
        """What is wrong with the chunk, or None."""
        try:
            self.read_chunk(index)
        except DamagedError as error:
            return f"{error.location} {error.fault}"
        return None

    def read(self) -> NDArray[Any]:
        whole = np.empty(self.spec.shape, self.spec.numpy_dtype)
        for index in self.spec.indices():
            whole[self.spec.slices(index)] = self.read_chunk(index)
        return whole


def _text_codec() -> Any:
    from numcodecs import VLenUTF8  # Slow to import, and few jobs store text.

    return VLenUTF8()
