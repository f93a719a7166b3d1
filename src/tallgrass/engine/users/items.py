"""The items of a user's map, and the function that turns each into stored bytes."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from numbers import Number
from types import FunctionType
from typing import Any

import numpy as np

from tallgrass.arguments import is_a
from tallgrass.credentials import HIDDEN, is_credential, names_in_list
from tallgrass.errors import InputError
from tallgrass.identity.accesses import record_item
from tallgrass.store.records import fields_of, packed
from tallgrass.store.values import ValueCodec, is_value_class
from tallgrass.streams import stream

MOST_ITEMS = 10_000_000
_MOST_SHOWN_BYTES, _MOST_SHOWN_MEMBERS = 1 << 12, 64


@dataclass(frozen=True)
class ItemFunction:
    """With a seed, the function also gets a generator that depends on the `key` and the item's position."""

    function: Callable[..., Any]
    seed: int | None
    key: tuple[str | int, ...]
    values: ValueCodec

    def __call__(self, position: int, item: Any) -> Any:
        if self.seed is None:
            return self.function(item)
        return self.function(item, stream(self.seed, *self.key, position))

    def pack(self, position: int, item: Any) -> bytes:
        with record_item():
            return packed(self(position, item), self.values)


def list_items(items: Iterable[Any]) -> Sequence[Any]:
    if is_a(items, "pandas", "DataFrame"):
        raise InputError('items is a data frame. For an item from each row, pass frame.to_dict("records").')
    if (isinstance(items, str | bytes | Set) and not hasattr(items, "mapping")) or not isinstance(
        items, Iterable
    ):
        raise InputError(
            f"items must be things in an order, such as a list or range(n), not a {type(items).__name__}."
        )
    given = items if isinstance(items, range | np.ndarray) else list(itertools.islice(items, MOST_ITEMS + 1))
    if len(given[: MOST_ITEMS + 1]) > MOST_ITEMS:
        raise InputError(f"There are more than {MOST_ITEMS:,} items, the limit. Let each stand for several.")
    return given  # type: ignore[return-value]


def label_of(item: Any, name: object = None) -> Any:
    """The item, without credentials. In place of anything large, or that is no value, it has its kind.

    `name` is what it is given under.
    """
    if isinstance(item, str | os.PathLike):
        item = os.fspath(item)[:_MOST_SHOWN_BYTES]
    if is_credential(item, name):
        return HIDDEN
    if item is None or isinstance(item, str) or type(item) in (bool, int, float):
        return item
    members = fields_of(item) if is_value_class(type(item)) else item
    if isinstance(members, Mapping) and len(members) <= _MOST_SHOWN_MEMBERS:
        return {label_of(str(key)): label_of(each, key) for key, each in members.items()}
    if type(item) in (list, tuple) and len(item) <= _MOST_SHOWN_MEMBERS:
        return type(item)(map(label_of, item, names_in_list(item)))
    is_small = isinstance(item, np.ndarray | np.generic) and item.nbytes <= _MOST_SHOWN_BYTES
    if is_small and item.dtype.kind in "OSTUV":
        fields = item.dtype.names or ()
        if is_credential(str(item.tolist())) or any(is_credential("", field) for field in fields):
            return HIDDEN
    if is_small or isinstance(item, Number | date):
        with suppress(InputError):
            return ValueCodec().as_stored(item)
    return item.__name__ if isinstance(item, FunctionType | type) else type(item).__name__
