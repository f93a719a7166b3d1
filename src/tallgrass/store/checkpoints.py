"""The values of steps, each one sealed object: a line of JSON, then the arrays in `.npy` form."""

import io
import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tallgrass.store.checksum import Bytes, bytes_of, sealed, unsealed
from tallgrass.store.folder import Folder
from tallgrass.store.records import decode, encode


@dataclass(frozen=True)
class Checkpoints:
    """Named values under one prefix of a job folder."""

    folder: Folder
    prefix: str

    def within(self, name: str) -> "Checkpoints":
        return Checkpoints(self.folder, f"{self.prefix}/{name}")

    def names(self) -> list[str]:
        return self.folder.names(self.prefix)

    def save(self, name: str, value: object) -> None:
        parts: list[Bytes] = []

        def put(path: str, leaf: object) -> int:
            if not isinstance(leaf, np.ndarray) or leaf.dtype.hasobject:
                raise TypeError(f"{type(leaf).__name__} at {path!r} can't be stored: mark it with @record")
            offset, head, facts = (
                sum(map(len, parts)),
                io.BytesIO(),
                np.lib.format.header_data_from_array_1_0(leaf),
            )
            np.lib.format.write_array_header_1_0(head, facts)
            parts.extend(
                [
                    head.getvalue(),
                    bytes_of(leaf.T if facts["fortran_order"] else leaf),
                    bytes(-leaf.nbytes % 16),
                ]
            )
            return offset

        # Padded, so that arrays can be used where they lie.
        header = json.dumps(encode(value, put)).encode()
        self.folder.write(
            f"{self.prefix}/{name}", sealed([header + b" " * (~len(header) % 16) + b"\n", *parts])
        )

    def load(self, name: str, copy: bool = True) -> Any:
        """The value, whose arrays are read-only unless copied. Raises `DamagedError`."""
        key = f"{self.prefix}/{name}"
        data = self.folder.read(key)
        unsealed(data, f"{self.folder.location}/{key}")
        assert data is not None
        stream = io.BytesIO(data)
        header = stream.readline()

        def get(offset: int) -> object:
            stream.seek(len(header) + offset)
            np.lib.format.read_magic(stream)
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
            values = np.frombuffer(data, dtype, math.prod(shape), stream.tell())
            return (values.copy() if copy else values).reshape(shape, order="F" if fortran else "C")

        return decode(json.loads(header), get)

    def remove(self, name: str) -> None:
        self.folder.remove(f"{self.prefix}/{name}")
