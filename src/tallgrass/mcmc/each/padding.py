"""Data sets filled up to a few lengths, so that compiled code serves many sizes."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tallgrass.arguments import is_a
from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import MASK, Dataset
from tallgrass.mcmc.constraints import Array

_SHORTEST = 16
# From here on, rows cost more than one more compilation does.
_FINER = 1024


def as_dataset(given: Any) -> dict[str, Any]:
    """Numbers become arrays of 64 bits. Anything else is left to the model."""
    if not (isinstance(given, Mapping) or is_a(given, "pandas", "DataFrame")):
        raise InputError(f"A data set must be a dict of arrays, not a {type(given).__name__}.")
    return {name: _numbers(each) for name, each in given.items()}


def find_float32(given: Any) -> list[str]:
    return [name for name, each in given.items() if getattr(each, "dtype", None) == np.float32]


def is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "bif"


def row_counts(data: Dataset) -> list[int]:
    """What its number of rows may be, the likeliest first."""
    counts = Counter(len(each) for each in data.values() if is_numbers(each) and each.ndim)
    return sorted(counts, key=lambda rows: (-counts[rows], -rows))


def padded_length(rows: int) -> int:
    length = max(_SHORTEST, 1 << (rows - 1).bit_length())
    return length * 3 // 4 if length > _FINER and rows <= length * 3 // 4 else length


def padded(
    data: Dataset, rows: int, length: int, mask: str | None, filling: Callable[..., Array] | None = None
) -> dict[str, Any]:
    """By default with its own rows again, whose density is finite wherever theirs is. A `filling` is such as
    `np.min`. `mask` is the name under which to say which rows are real."""

    def longer(each: Array) -> Array:
        more = (
            each[np.arange(length - rows) % rows]
            if filling is None
            else filling(each, axis=0, keepdims=True).repeat(length - rows, 0)
        )
        return np.concatenate([each, more])

    found = {
        name: longer(each) if length > rows and is_numbers(each) and each.shape[:1] == (rows,) else each
        for name, each in data.items()
    }
    if mask == MASK and MASK in data:
        found[MASK] = found[MASK].copy()
        found[MASK][rows:] = 0
    elif mask is not None:
        found[mask] = np.arange(length) < rows
    return found


def first_rows(data: Dataset, rows: int, count: int) -> dict[str, Any]:
    return {
        name: each[:count] if is_numbers(each) and each.shape[:1] == (rows,) else each
        for name, each in data.items()
    }


def first_gap(data: Dataset) -> str | None:
    """Such as: "y" is nan in row 3."""
    for name, each in data.items():
        if is_numbers(each) and not np.isfinite(each).all():
            place = tuple(np.argwhere(~np.isfinite(each))[0])
            return f'"{name}" is {each[place]}' + (f" in row {place[0]:,}" if place else "")
    return None


def _numbers(value: Any) -> Any:
    if value is None or isinstance(value, str | Mapping):
        return value
    if isinstance(value, np.ma.MaskedArray):
        value = np.where(value.mask, np.nan, value.data) if value.mask.any() else value.data
    try:
        array = np.asarray(value)
        array = array.astype(float) if array.dtype.kind == "O" else array
    except (TypeError, ValueError):  # It is ragged, or no numbers.
        return value
    kind = {"b": bool, "i": np.int64, "u": np.int64, "f": np.float64}.get(array.dtype.kind)
    return value if kind is None else array.astype(kind, copy=False)
