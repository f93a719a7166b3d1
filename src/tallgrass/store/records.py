"""Values as JSON plus arrays. Nothing is pickled: only classes marked with `record` are rebuilt."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from tallgrass.errors import StoreError
from tallgrass.registry import OPERATIONS, OTHER_NAMES

Json = Any
T = TypeVar("T")

_classes: dict[str, type] = {}
_names: dict[type, str] = {}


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
            return record_class(name)(**decode({"dict": members}, get))
        case {"float": text}:
            return float(text)
        case {"leaf": reference}:
            return get(reference)
    return tree


def fields_of(value: Any) -> dict[str, object]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value._asdict())
