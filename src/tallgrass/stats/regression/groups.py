"""Sums over groups of rows, known by ids of any size. No array is sized by an id."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from tallgrass.data.source import EXACT_BELOW
from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats
from tallgrass.streams import mix_bits

Keys = NDArray[np.uint64]


@record("stats.GroupSums")
class GroupSums(NamedTuple):
    """A row of `sums` for each of the rising `keys`."""

    keys: Keys
    sums: Floats

    def places(self, keys: Keys) -> Any:
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, places, -1)


def hash_ids(ids: Floats) -> Keys:
    """A key for each row of ids, spread evenly over all 64-bit numbers by the SplitMix64 finaliser."""
    keys = np.zeros(len(ids), np.uint64)
    for column in ids.T:
        keys = mix_bits(keys + (column + 0.0).view(np.uint64))
    return keys


def find_numeric_ids(table: Table, places: Iterable[int]) -> dict[int, str]:
    """Those of these columns that hold numbers, each with its name."""
    faults, names = table.faults(), table.columns
    return {at: names[at] for at in places if not faults[at]}


def require_exact(batch: Floats, ids: Mapping[int, str]) -> None:
    for at, name in ids.items():
        if np.abs(batch[:, at]).max(initial=0) >= EXACT_BELOW:
            raise InputError(
                f'Column "{name}" has an id of 2^53 or more, so floats can\'t tell its ids apart. '
                "Give them as text."
            )


def sum_by(keys: Keys, values: Floats) -> GroupSums:
    distinct, places = np.unique(keys, return_inverse=True)
    members = sparse.csc_array(
        (np.ones(len(keys)), places, np.arange(len(keys) + 1)), (len(distinct), len(keys))
    )
    return GroupSums(distinct, members @ values)


def add_sums(*parts: GroupSums) -> GroupSums:
    return sum_by(*(np.concatenate(field) for field in zip(*parts, strict=True)))
