"""Hashes of arrays and of JSON, by which inputs and arguments are recognised."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

_SLAB_BYTES = 1 << 24


def hash_array(array: NDArray[Any]) -> str:
    digest = xxhash.xxh3_128(f"{array.dtype.str}{array.shape}".encode())
    for slab in _slabs(array):
        digest.update(bytes_of(slab).data)
    return digest.hexdigest()


def hash_in_parallel(array: NDArray[Any]) -> str:
    """Another hash than `hash_array`, for data that may be large."""
    slabs = _slabs(array)
    if len(slabs) < 2:
        return hash_array(array)
    with ThreadPoolExecutor(8) as pool:
        return hash_json(list(pool.map(hash_array, slabs)))


def hash_json(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    """The array's bytes in C order, without a copy where it is laid out so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _slabs(array: NDArray[Any]) -> list[NDArray[Any]]:
    rows = np.atleast_1d(array)
    step = max(1, _SLAB_BYTES // max(1, rows[:1].nbytes))
    return [rows[start : start + step] for start in range(0, len(rows), step)]
