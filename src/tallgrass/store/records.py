"""Our own values as JSON, and as bytes: a line of JSON, then the arrays in `.npy` form."""

import dataclasses
import io
import json
import math
import re
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, Protocol, TypeVar

import numpy as np

from tallgrass.errors import StoreError
from tallgrass.hashes import bytes_of
from tallgrass.registry import OPERATIONS, OTHER_NAMES
from tallgrass.store.checksum import Bytes

Json = Any
T = TypeVar("T")

_classes: dict[str, type] = {}
_names: dict[type, str] = {}
# For each record that only older formats have: a function of its fields, which gives today's value.
OLDER_RECORDS: dict[str, Callable[..., Any]] = {}


class UnknownRecordError(StoreError):
    """A stored value of a class that this release lacks."""


def record(name: str) -> Callable[[type[T]], type[T]]:
    """Let a named tuple or dataclass be stored.

    The name and the fields' names are stored format. The class may be moved or renamed, and keeps this name.
    """

    def register(cls: type[T]) -> type[T]:
        known = _classes.setdefault(name, cls)
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise TypeError(f"two records are named {name}")
        _names[cls] = name
        return cls

    return register


def record_name(cls: type) -> str | None:
    return _names.get(cls)


def record_class(name: str) -> type:
    # Only our own modules are loaded, whatever a stored name says. Its first word tells which to try first.
    modules = [*(entry.module for entry in OPERATIONS.values()), *OTHER_NAMES.values()]
    for module in sorted(modules, key=lambda module: module.partition(".")[0] != name.partition(".")[0]):
        if name in _classes:
            break
        import_module(f"tallgrass.{module}")
    if name not in _classes:
        raise UnknownRecordError(f'This Tallgrass has no stored type "{name}". Upgrade it to open this job.')
    return _classes[name]


def encode(value: object, put: Callable[[str, Any], Json], path: str = "") -> Json:
    """Turn a tree into JSON. `put(path, leaf)` stands in for each array or other foreign leaf."""

    def members(items: Mapping[str, object]) -> Json:
        return {name: encode(item, put, f"{path}/{name}".lstrip("/")) for name, item in items.items()}

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if name := record_name(type(value)):
        return {"record": name, "fields": members(fields_of(value))}
    if type(value) is dict and all(isinstance(name, str) for name in value):
        return {"dict": members(value)}
    if type(value) is list or type(value) is tuple:
        items = list(members({str(index): item for index, item in enumerate(value)}).values())
        return items if isinstance(value, tuple) else {"list": items}
    return {"leaf": put(path, value)}


def decode(tree: Json, get: Callable[[Json], object]) -> Any:
    """The inverse of `encode`."""
    match tree:
        case list():
            return tuple(decode(item, get) for item in tree)
        case {"list": items}:
            return [decode(item, get) for item in items]
        case {"dict": members}:
            return {name: decode(item, get) for name, item in members.items()}
        case {"record": name, "fields": members}:
            return (OLDER_RECORDS.get(name) or record_class(name))(**decode({"dict": members}, get))
        case {"float": text}:
            return float(text)
        case {"leaf": reference}:
            return get(reference)
    return tree


def fields_of(value: Any) -> dict[str, object]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value._asdict())


_PLAIN_HEADER = re.compile(r"\{'descr': '([^']+)', 'fortran_order': (True|False), 'shape': \(([\d, ]*)\)")


class Codec(Protocol):
    """How values other than our own become JSON, as `Values` does for a user's."""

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

    header = json.dumps((codec.encode if codec else encode)(value, put)).encode()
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

    return (codec.decode if codec else decode)(json.loads(header), get)


def _array_header(stream: io.BytesIO) -> tuple[tuple[int, ...], bool, Any]:
    """NumPy parses it as Python, which fails now and then when threads of Python 3.11 do so at once."""
    start = stream.seek(8, io.SEEK_CUR)
    text = stream.read(int.from_bytes(stream.read(2), "little")).decode("latin-1")
    if plain := _PLAIN_HEADER.match(text):
        return tuple(map(int, re.findall(r"\d+", plain[3]))), plain[2] == "True", np.dtype(plain[1])
    stream.seek(start)
    return np.lib.format.read_array_header_1_0(stream)


def plain(value: Any) -> Json:
    """A value as standard JSON, which has no NaN."""
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, float):
        return value if np.isfinite(value) else None
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value
