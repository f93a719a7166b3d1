"""A value as bytes: a line of JSON, then its arrays in `.npy` form."""

import io
import json
import math
import re
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tallgrass.store import records
from tallgrass.store.checksum import Bytes, bytes_of
from tallgrass.store.records import Json

_PLAIN_HEADER = re.compile(r"\{'descr': '([^']+)', 'fortran_order': (True|False), 'shape': \(([\d, ]*)\)")


class Codec(Protocol):
    """How values become JSON: the `records` module for our own, and `Values` for a user's."""

    def encode(self, value: Any, put: Callable[[str, Any], Json], /) -> Json: ...

    def decode(self, tree: Json, get: Callable[[Json], Any], /) -> Any: ...


def pack(value: object, codec: Codec | None = None) -> list[Bytes]:
    parts: list[Bytes] = []
    size = 0

    def put(path: str, leaf: object) -> Json:
        nonlocal size
        offset = size
        if isinstance(leaf, bytes):
            added: list[Bytes] = [leaf, bytes(-len(leaf) % 16)]
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            head, facts = io.BytesIO(), np.lib.format.header_data_from_array_1_0(leaf)
            np.lib.format.write_array_header_1_0(head, facts)
            data = bytes_of(leaf.T if facts["fortran_order"] else leaf)
            added = [head.getvalue(), data, bytes(-leaf.nbytes % 16)]
        else:
            raise TypeError(f"{type(leaf).__name__} at {path!r} can't be stored: mark it with @record")
        parts.extend(added)
        size += sum(map(len, added))
        return [offset, len(leaf)] if isinstance(leaf, bytes) else offset

    header = json.dumps((codec or records).encode(value, put)).encode()
    # Padded, so that arrays can be used where they lie.
    return [header + b" " * (~len(header) % 16 if parts else 0) + b"\n", *parts]


def packed(value: object, codec: Codec | None = None) -> bytes:
    return b"".join(part if isinstance(part, bytes) else part.data for part in pack(value, codec))


def unpack(data: bytes, codec: Codec | None = None, copy: bool = True) -> Any:
    """The value, whose arrays are read-only unless copied."""
    stream = io.BytesIO(data)
    header = stream.readline()

    def get(place: Json) -> object:
        stream.seek(len(header) + (place[0] if isinstance(place, list) else place))
        if isinstance(place, list):
            return stream.read(place[1])
        shape, fortran, dtype = _array_header(stream)
        values = np.frombuffer(data, dtype, math.prod(shape), stream.tell())
        return (values.copy() if copy else values).reshape(shape, order="F" if fortran else "C")

    return (codec or records).decode(json.loads(header), get)


def _array_header(stream: io.BytesIO) -> tuple[tuple[int, ...], bool, Any]:
    """NumPy parses it as Python, which fails now and then when threads of Python 3.11 do so at once."""
    start = stream.seek(8, io.SEEK_CUR)
    text = stream.read(int.from_bytes(stream.read(2), "little")).decode("latin-1")
    if plain := _PLAIN_HEADER.match(text):
        return tuple(map(int, re.findall(r"\d+", plain[3]))), plain[2] == "True", np.dtype(plain[1])
    stream.seek(start)
    return np.lib.format.read_array_header_1_0(stream)
