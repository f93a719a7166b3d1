"""Digests of values, and what a walk through a user's code and data collects."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from io import IOBase
from queue import Queue
from types import FunctionType
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from tallgrass.credentials import is_credential
from tallgrass.hashes import hash_json
from tallgrass.identity.bytecode import ADDED_TO, FILLED, SET
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json
from tallgrass.store.remote import AnyPath

STATE_SUFFIX = " (state)"
# They say where a process runs, and differ from one machine or login to the next.
_PLACE_VARIABLES = re.compile(r"HOME|USER|LOGNAME|HOSTNAME|PATH|PWD|TMPDIR|(SLURM|CUDA|DASK)_\w+")
_CONTAINERS = (list, dict, set, deque, Queue, IOBase, bytearray, np.ndarray)
_ADDING = {ADDED_TO, FILLED, "append", "appendleft", "add", "extend", "update", "put", "write", "flush"}
_CHANGING = {SET, "pop", "popleft", "popitem", "clear", "remove", "discard", "insert", "setdefault"}

# The code only reads a constant. It reads and writes state. It only adds to a tally, which can't matter.
Role = Literal["constant", "state", "tally"]


class Digest(NamedTuple):
    """The hash of a value, and the stored data that it reads."""

    hash: bytes
    files: frozenset[Listing] = frozenset()


NOTHING = Digest(b"")


def combine(tag: str, parts: Iterable[Digest]) -> Digest:
    hashes, files = zip(Digest(tag.encode()), *parts, strict=True)
    read = list(filter(None, files))
    return Digest(
        xxhash.xxh3_128_digest(b"\0".join(hashes)), read[0] if len(read) == 1 else frozenset().union(*read)
    )


def digest_of_variable(name: str) -> str:
    return hash_json(os.environ.get(name))


class Uses(dict[Hashable, set[str]]):
    """What all of a job's code does with each variable."""

    def __missing__(self, variable: Hashable) -> set[str]:
        return self.setdefault(variable, set())

    def role(self, variable: Hashable, value: object) -> Role:
        uses = self.get(variable, set())
        # Other objects have methods of these names that change nothing, as in `frame.add(1)`.
        writes = uses & (_ADDING | _CHANGING if isinstance(value, _CONTAINERS) else {SET, ADDED_TO})
        if not writes or isinstance(value, FunctionType):
            return "constant"
        return "tally" if uses <= _ADDING and uses == writes else "state"


class Variables:
    """Digests by name. Variables of one name are taken together, in the order in which they are met."""

    def __init__(self) -> None:
        self._constants: dict[str, list[Digest]] = defaultdict(list)
        self._state: dict[str, list[Digest]] = defaultdict(list)

    def add(self, name: str, digest: Digest, is_state: bool) -> None:
        (self._state if is_state else self._constants)[name].append(digest)

    def hash_constants(self) -> bytes:
        return combine("", [combine(name, digests) for name, digests in self._constants.items()]).hash

    def by_name(self) -> dict[str, str]:
        state = {name + STATE_SUFFIX: digests for name, digests in self._state.items()}
        return {name: combine("", digests).hash.hex() for name, digests in (self._constants | state).items()}


@dataclass
class Findings:
    """What a walk meets, beside digests."""

    uses: Uses = field(default_factory=Uses)
    # The user's dataclasses and named tuples, by their qualified names.
    classes: dict[str, type] = field(default_factory=dict)
    # The installed modules that the code names.
    libraries: set[str] = field(default_factory=set)
    # What a worker would import from the user's modules, as (module, name).
    names: dict[tuple[str, str], None] = field(default_factory=dict)
    # Text in the code and its values, any of which may name a file or a variable of the environment.
    texts: dict[str | os.PathLike[str], None] = field(default_factory=dict)
    reads_environment: bool = False
    # A fingerprint of each file, store and stored array that a Dask graph or an open handle reads.
    inputs: list[Json] = field(default_factory=list)
    listings: dict[object, Listing] = field(default_factory=dict)
    # Each Zarr store that a graph holds outside the user's code, by id, with its arrays' listings by path.
    stores: dict[int, tuple[Any, dict[str, Listing]]] = field(default_factory=dict)
    # Every object, by id. Holding them keeps the ids from being used again.
    met: dict[int, object] = field(default_factory=dict)

    def environment(self) -> dict[str, str]:
        """A digest of each variable that is set, and that the code may read."""
        return {
            name: digest_of_variable(name)
            for name, value in sorted(os.environ.items() if self.reads_environment else ())
            if name in self.texts and not (_PLACE_VARIABLES.fullmatch(name) or is_credential(value, name))
        }

    def list_files(self, paths: Iterable[AnyPath | None]) -> frozenset[Listing]:
        """Of those that exist. Each is listed once."""
        found = []
        for path in filter(None, paths):
            if path not in self.listings and (listing := Listing.of(path)).states:
                self.listings[path] = listing
                self.inputs.append(listing.fingerprint)
            if path in self.listings:
                found.append(self.listings[path])
        return frozenset(found)
