"""A user's values as JSON plus arrays, with their types. Nothing is pickled or imported by name."""

import collections
import dataclasses
import datetime
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import sparse

from tallgrass.errors import InputError
from tallgrass.store.records import Json, fields_of, record_class, record_name

Put = Callable[[str, Any], Json]
Get = Callable[[Json], Any]

_PLAIN = (type(None), bool, str, float)
_SCALARS = {*_PLAIN, int}
_COLLECTIONS: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {
    each.__name__: each for each in (dict, collections.OrderedDict, collections.Counter)
}
_FACTORIES = {each.__name__: each for each in (int, float, list, set, dict, collections.Counter)}
# Each type, with its way to text and back.
_SPELLED: dict[str, tuple[type, Any, Any]] = {
    "complex": (complex, repr, complex),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, str, Fraction),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "datetime": (datetime.datetime, str, datetime.datetime.fromisoformat),
}
_SPARSE = {
    f"{layout}_{kind}": getattr(sparse, f"{layout}_{kind}")
    for layout in ("csr", "csc", "coo", "bsr", "dia", "dok", "lil")
    for kind in ("array", "matrix")
}


@dataclasses.dataclass(frozen=True)
class ValueCodec:
    """A dataclass or named tuple comes back as its class if that is among `classes`, else as a stand-in.

    With `loaded`, it may also be found in a module that is already imported.
    """

    classes: Mapping[str, type] = dataclasses.field(default_factory=dict)
    loaded: bool = False

    def as_stored(self, value: Any) -> Any:
        """A copy that is what storing and loading would give."""
        if type(value) in _SCALARS:
            return value
        if (members := _members(value)) is not None and _are_scalars(value) and _are_scalars(members):
            return type(value)(value)
        return self.decode(self.encode(value, lambda path, leaf: leaf), _copied)

    def settled(self, value: Any) -> Any:
        """As stored, but copied only if storing may change it, as it does the layout of a strided view."""
        with suppress(RecursionError):
            if _is_settled(value):
                return value
        return self.as_stored(value)

    def encode(self, value: Any, put: Put, path: str = "") -> Json:
        """`put(path, leaf)` stands in for each array and each run of bytes."""
        try:
            return _encode(value, put, path)
        except RecursionError:
            raise InputError("A value holds itself, or is nested too deeply to store. Flatten it.") from None

    def decode(self, tree: Json, get: Get) -> Any:
        if not isinstance(tree, list):
            return tree
        kind, *parts = tree
        if kind == "leaf":
            return get(parts[0])
        if kind == "long":
            return int(parts[0], 16)
        if kind in _SPELLED:
            return _SPELLED[kind][2](parts[0])
        return self._built(kind, [self.decode(part, get) for part in parts])

    def _built(self, kind: str, parts: list[Any]) -> Any:
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](parts)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(zip(parts[::2], parts[1::2], strict=True)))
        whole: list[Any] = [kind, *parts]
        match whole:
            case "defaultdict", factory, members:
                return collections.defaultdict(_FACTORIES[factory], members)
            case "scalar", array:
                return array[()]
            case "objects", dtype, shape, items:
                return np.fromiter(items, object, len(items)).reshape(shape).astype(dtype)
            case "masked", data, mask:
                return np.ma.MaskedArray(data, mask)
            case "matrix", data:
                return data.view(np.matrix)
            case "sparse", name, shape, *arrays:
                return _sparse(name, shape, arrays)
            case "record", name, members:
                return record_class(name)(**members)
            case "object", name, members:
                return self._object(name, members)
            case "named", name, members:
                stand_in = collections.namedtuple("Value", members, rename=True)  # type: ignore[misc]
                return tuple.__new__(self._class(name) or stand_in, members.values())
        from tallgrass.store.pandas_values import built

        return built(kind, parts)

    def _object(self, name: str, members: dict[str, Any]) -> Any:
        kind = self._class(name)
        if kind is None:
            return SimpleNamespace(**members)
        # Not through __init__, which would apply a __post_init__ for a second time.
        made: Any = object.__new__(kind)
        for field, member in members.items():
            object.__setattr__(made, field, member)
        return made

    def _class(self, name: str) -> Any:
        module, _, qualified = name.partition(":")
        found: Any = self.classes.get(qualified)
        if found is None and self.loaded:
            found = sys.modules.get(module)
            for part in qualified.split("."):
                found = getattr(found, part, None)
        return found if isinstance(found, type) and is_value_class(found) else None


def is_value_class(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def _members(value: Any) -> Iterable[Any] | None:
    """Of a plain list, tuple or mapping."""
    kind = type(value)
    return value.values() if kind in _MAPPINGS.values() else value if kind in (list, tuple) else None


def _are_scalars(values: Iterable[Any]) -> bool:
    return _SCALARS.issuperset(map(type, values))


def _is_settled(value: Any) -> bool:
    if type(value) is np.ndarray:
        return bool(value.flags.forc) and not value.dtype.hasobject
    if (members := _members(value)) is None:
        return type(value) in _SCALARS or isinstance(value, np.generic)
    return _are_scalars(members) or all(map(_is_settled, members))


def _encode(value: Any, put: Put, path: str) -> Json:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is int:
        return value if value.bit_length() < 64 else ["long", hex(value)]
    if kind is bytes or (kind is np.ndarray and not value.dtype.hasobject):
        return ["leaf", put(path, value)]
    if _COLLECTIONS.get(kind.__name__) is kind:
        return [kind.__name__, *(_encode(item, put, f"{path}/{at}") for at, item in enumerate(value))]
    if _MAPPINGS.get(kind.__name__) is kind:
        pairs = ((_encode(key, put, "?"), _encode(item, put, f"{path}/{key}")) for key, item in value.items())
        return [kind.__name__, *(each for pair in pairs for each in pair)]
    for name, (spelled, to_text, _) in _SPELLED.items():
        if kind is spelled:
            return [name, to_text(value)]
    if isinstance(value, np.memmap | np.recarray) or kind.__module__.startswith("jax"):
        return _encode(np.asarray(value), put, path)
    name, *parts = _parts(value, path)
    # A dataclass's arrays are named after its fields. Those inside other things have no names of their own.
    inner = path if name in ("object", "named", "defaultdict") else f"{path}/?"
    return [name, *(_encode(part, put, inner) for part in parts)]


def _parts(value: Any, path: str) -> tuple[Any, ...]:
    """The kind of a value, and the simpler values that it is made of."""
    kind = type(value)
    qualified = f"{kind.__module__}:{kind.__qualname__}"
    if isinstance(value, np.generic):
        return "scalar", np.asarray(value)
    if isinstance(value, np.ma.MaskedArray):
        return "masked", np.asarray(value.data), np.ma.getmaskarray(value)
    if isinstance(value, np.matrix):
        return "matrix", np.asarray(value)
    if kind is np.ndarray and value.dtype.kind in "OT":
        return "objects", value.dtype.char, value.shape, value.ravel().tolist()
    if kind.__name__ in _SPARSE and sparse.issparse(value):
        if value.format in ("csr", "csc"):
            return "sparse", kind.__name__, value.shape, value.data, value.indices, value.indptr
        entries = value.tocoo()
        return "sparse", kind.__name__, value.shape, entries.data, *entries.coords
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return "defaultdict", value.default_factory.__name__, dict(value)
    if name := record_name(kind):
        return "record", name, fields_of(value)
    if kind is SimpleNamespace:
        return "object", qualified, vars(value)
    if dataclasses.is_dataclass(kind):
        return "object", qualified, fields_of(value) | getattr(value, "__dict__", {})
    if is_value_class(kind):
        return "named", qualified, value._asdict()
    if kind.__module__.startswith("pandas"):
        from tallgrass.store.pandas_values import parts_of

        if (parts := parts_of(value)) is not None:
            return parts
    place = f' at "{where}"' if (where := path.replace("/?", "").strip("/")) else ""
    raise InputError(
        f"A {kind.__name__}{place} can't be a job's value. Return numbers, text, None, arrays, sparse "
        "matrices or pandas frames, or a tuple, list, dict or dataclass of those."
    )


def _sparse(name: str, shape: tuple[int, ...], arrays: list[Any]) -> Any:
    if name[:3] in ("csr", "csc"):
        matrix = _SPARSE[name](tuple(arrays), shape=shape)
        matrix.check_format()  # SciPy's loops trust the indices.
        return matrix
    return _SPARSE[name](sparse.coo_array((arrays[0], tuple(arrays[1:])), shape=shape))


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, bytes):
        return leaf
    return leaf.copy("F" if leaf.flags.f_contiguous and not leaf.flags.c_contiguous else "C")
