"""Zarr v3 arrays as Tallgrass writes them: every chunk present, uncompressed, with a CRC-32C."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

FORMAT_KEY = "tallgrass_format"
FORMAT_VERSION = 3
# The layout of an array has a version of its own.
_ARRAY_FORMAT = 1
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

    def stores_like(self, other: "ArraySpec") -> bool:
        """Whether a chunk of one can be a chunk of the other, as when an array has grown."""
        return (self.chunks, self.dtype) == (other.chunks, other.dtype)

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
            "attributes": {FORMAT_KEY: _ARRAY_FORMAT},
        }
        return json.dumps(document, indent=1).encode()

    @property
    def fill_value(self) -> object:
        # NaN, so that other readers show a chunk that is not written yet for what it is.
        return {"f": "NaN", "c": ["NaN", "NaN"], "b": False, "O": ""}.get(self.numpy_dtype.kind, 0)
