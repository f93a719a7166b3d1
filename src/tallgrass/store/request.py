"""What a job was asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np

from tallgrass.errors import InputError
from tallgrass.store.hashes import hash_array
from tallgrass.store.records import Json


@runtime_checkable
class Described(Protocol):
    """An argument, such as a model, that says for itself what identifies it."""

    def _description(self) -> Json: ...


@dataclass(frozen=True)
class Request:
    """`input` describes the table, with its `fingerprint`, and `other_inputs` any further ones.

    `code` is the identity of the user's functions and lazy inputs. The user's `version` stands in for it.
    `digest_version` is the scheme of its digests, and of those among the arguments and in the result. It is 0
    where no code is recorded.
    """

    operation: str
    arguments: dict[str, Json]
    input: Json = None
    other_inputs: list[Json] = field(default_factory=list)
    code: dict[str, Json] = field(default_factory=dict)
    version: str | None = None
    digest_version: int = 0

    @property
    def inputs(self) -> list[Json]:
        return [] if self.input is None else [self.input, *self.other_inputs]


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
