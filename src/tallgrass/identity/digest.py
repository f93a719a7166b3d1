"""Digests of values, and the variables of a job's code, each with what a change of it means."""

import itertools
import uuid
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from io import IOBase
from queue import Queue
from types import FunctionType
from typing import Literal, NamedTuple

import numpy as np
import xxhash

from tallgrass.identity.bytecode import ADDED_TO, FILLED, SET
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json

_PROCESS = uuid.uuid4().hex
_STATE = "state"
_CONTAINERS = (list, dict, set, deque, Queue, IOBase, bytearray, np.ndarray)
_ADDING = {ADDED_TO, FILLED, "append", "appendleft", "add", "extend", "update", "put", "write", "flush"}
_CHANGING = {SET, "pop", "popleft", "popitem", "clear", "remove", "discard", "insert", "setdefault"}

# The code only reads a constant. It reads and writes state. It only adds to a tally, which can't matter.
Role = Literal["constant", "state", "tally"]


class Digest(NamedTuple):
    """`full` covers all of a value, and `solid` its arrays and functions alone.

    `homes` stand for the objects in it that can be changed in place, and `files` those that it reads.
    """

    full: bytes
    solid: bytes = b""
    homes: tuple[int, ...] = ()
    files: frozenset[Listing] = frozenset()


_serials: dict[int, int] = {}
_counter = itertools.count(-1, -1)


def home_of(thing: object) -> int:
    """Unlike its id, this is not that of an object that has gone, unless it is a plain list or dict."""
    if id(thing) not in _serials:
        try:
            weakref.finalize(thing, _serials.pop, id(thing), None)
        except TypeError:
            return id(thing)
        _serials[id(thing)] = next(_counter)
    return _serials[id(thing)]


def joined(tag: str, parts: Iterable[Digest], home: object = None) -> Digest:
    """`home` is the whole, if it can be changed in place."""
    fulls, solids, homes, files = zip(Digest(tag.encode()), *parts, strict=True)
    firm, read = b"".join(solids), list(filter(None, files))
    return Digest(
        xxhash.xxh3_128_digest(b"\0".join(fulls)),
        firm and xxhash.xxh3_128_digest(firm),
        tuple(itertools.chain(*homes)) if home is None else (home_of(home),),
        read[0] if len(read) == 1 else frozenset().union(*read),
    )


NOTHING = Digest(b"")


def solid(digest: Digest) -> Digest:
    return digest._replace(solid=digest.full)


class Uses(defaultdict[Hashable, set[str]]):
    """What all of a job's code does with each variable."""

    def __init__(self) -> None:
        super().__init__(set)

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

    def constants(self) -> Digest:
        return joined("", [joined(name, digests) for name, digests in self._constants.items()])

    def as_json(self) -> Json:
        """For each name, the solid and the full digest, and where it can change without an edit."""
        entries = {}
        for name, digests in self._constants.items():
            full, firm, homes, _ = joined("", digests)
            home = xxhash.xxh3_64_hexdigest(f"{_PROCESS}{homes}".encode()) if homes else None
            entries[name] = [firm.hex(), full.hex(), home]
        for name, digests in self._state.items():
            entries[f"{name} ({_STATE})"] = ["", joined("", digests).full.hex(), _STATE]
        return entries


class Differences(NamedTuple):
    """The names that were `edited`, and those in `doubt`: state, or changed in place since the last call."""

    edited: list[str]
    doubt: list[str]


def differences(now: Json, earlier: Json) -> Differences:
    found = Differences([], [])
    for name in dict.fromkeys([*now, *earlier]):
        absent = ["", None, _STATE if name.endswith(f" ({_STATE})") else None]
        (firm, full, home), (old_firm, old_full, old_home) = now.get(name, absent), earlier.get(name, absent)
        if full != old_full:
            is_soft = firm == old_firm and home is not None and home == old_home
            (found.doubt if is_soft else found.edited).append(name.removesuffix(f" ({_STATE})"))
    return found


def can_drift(variables: Json) -> bool:
    """Whether a later call could find anything in doubt."""
    return any(home is not None for _, _, home in variables.values())
