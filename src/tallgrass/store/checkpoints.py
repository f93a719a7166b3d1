"""The values of steps, each one sealed object: a line of JSON, then the arrays in `.npy` form."""

import io
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from tallgrass.store.checksum import sealed, unsealed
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
        arrays = io.BytesIO()

        def put(path: str, leaf: object) -> int:
            if not isinstance(leaf, np.ndarray):
                raise TypeError(f"{type(leaf).__name__} at {path!r} can't be stored: mark it with @record")
            offset = arrays.tell()
            np.lib.format.write_array(arrays, leaf, allow_pickle=False)
            return offset

        header = json.dumps(encode(value, put)).encode() + b"\n"
        self.folder.write(f"{self.prefix}/{name}", sealed([header, arrays.getvalue()]))

    def load(self, name: str) -> Any:
        """The value. Raises `DamagedError` where it is missing or fails its checksum."""
        key = f"{self.prefix}/{name}"
        stream = io.BytesIO(unsealed(self.folder.read(key), f"{self.folder.location}/{key}").data)
        header = stream.readline()

        def get(offset: int) -> object:
            stream.seek(len(header) + offset)
            return np.lib.format.read_array(stream, allow_pickle=False)

        return decode(json.loads(header), get)

    def remove(self, name: str) -> None:
        self.folder.remove(f"{self.prefix}/{name}")
