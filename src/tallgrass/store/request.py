"""What a job was asked to do, and whether a later call asks for the same."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import xxhash
from numpy.typing import NDArray

from tallgrass.errors import InputError
from tallgrass.store.checksum import bytes_of
from tallgrass.store.records import Json

# A larger value of these carries the same job further.
GROWABLE = frozenset({"max_iter", "draws", "predictive", "log_likelihood"})
_HASH_SLAB_BYTES = 1 << 24


@runtime_checkable
class Described(Protocol):
    """An argument, such as a model, that says for itself what identifies it."""

    def _description(self) -> Json: ...


@dataclass(frozen=True)
class Request:
    """`input` describes the table, where the operation has one, with its `fingerprint`."""

    operation: str
    arguments: dict[str, Json]
    input: Json = None

    def conflict(self, earlier: "Request") -> str | None:
        """Why this can't carry on the earlier job, or None if it can."""
        if self.operation != earlier.operation:
            return f"holds a {earlier.operation} job, not {self.operation}"
        # An argument that the earlier release lacked had its default then.
        for name, before in earlier.arguments.items():
            now = self.arguments.get(name)
            if now != before and not (name in GROWABLE and now > before):
                return f"holds a job with {name}={json.dumps(before)}, not {json.dumps(now)}"
        if self.input is not None and self.input["fingerprint"] != earlier.input["fingerprint"]:
            return "holds a job on other input, or its input has changed since"
        return None

    def extends(self, earlier: "Request") -> bool:
        return any(self.arguments.get(name, 0) != earlier.arguments.get(name, 0) for name in GROWABLE)


def describe(value: object) -> Json:
    """An argument as JSON that is equal for equal arguments."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):
        return repr(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Described):
        return describe(value._description())
    if isinstance(value, Mapping):
        return {str(name): describe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, np.ndarray):
        return f"array {hash_array(value)}"
    raise InputError(
        f"A {type(value).__name__} can't be an argument here. Give numbers, text, lists or arrays."
    )


def hash_array(array: NDArray[Any]) -> str:
    digest = xxhash.xxh3_128(f"{array.dtype.str}{array.shape}".encode())
    rows = np.atleast_1d(array)
    step = max(1, _HASH_SLAB_BYTES // max(1, rows[:1].nbytes))
    for start in range(0, len(rows), step):
        digest.update(bytes_of(rows[start : start + step]).data)
    return digest.hexdigest()


def hash_json(value: Json) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
