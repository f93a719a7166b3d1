"""Following a value into all that it is made of: through the user's own code, but not the libraries'."""

import os
import uuid
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import numpy as np
import xxhash

from tallgrass.arguments import is_a
from tallgrass.errors import TallgrassError
from tallgrass.hashes import hash_in_parallel
from tallgrass.identity import contents
from tallgrass.identity.digest import NOTHING, Digest, Findings, Variables, combine
from tallgrass.store.listing import Listing

_ATOMS = {type(None), bool, float, complex, range, type(...)}
# A library's object with more parts than this is a live thing, such as a server, and no value.
_MOST_PARTS = 50_000


class _TooLarge(Exception):
    pass


class ValueWalker:
    """Gives digests of data, and records variables. A subclass says what to do with code.

    A first walk, which has no `survey`, hashes no array: it is there to learn how variables are used.
    What a `known` walk has met is passed over.
    """

    def __init__(self, survey: Findings | None = None, known: Findings | None = None) -> None:
        self.findings, self.variables = Findings(), Variables()
        self._survey, self._known = survey, known.met if known else {}
        self.findings.listings |= survey.listings if survey else {}
        self._seen: dict[Hashable, Digest] = {}
        self._alike: Counter[bytes] = Counter()
        self._name, self._parts = "", 0
        # The name of the state that is being walked, and whether it is only a library's private part.
        self._state: tuple[str, bool] | None = None
        # In a Dask graph but outside the user's code, a path names an input, on the latest file system.
        self._in_graph, self._filesystem = False, None
        self.stores_met = 0

    def variable(self, name: str, value: object, key: Hashable = None) -> Digest:
        """Record a value under a name. The `key` is that of its uses."""
        role = self._survey.uses.role(key, value) if self._survey else "constant"
        if role == "tally":
            return NOTHING
        with self._inside(_name=name, _state=self._state or ((name, False) if role == "state" else None)):
            try:
                digest = self.walk(value)
            except (TallgrassError, _TooLarge):
                raise
            except Exception:  # Other people's objects may resent being looked into in any way.
                digest = self._opaque()
            self._record(digest)
        return Digest(b"", files=digest.files)

    def walk(self, value: Any) -> Digest:
        kind = type(value)
        if kind in _ATOMS or (kind is int and value.bit_length() < 64):
            return Digest(repr(value).encode())
        if kind is int:
            return Digest(hex(value).encode())
        if kind is slice:
            return Digest(repr(value).encode())
        if kind is str or kind is bytes:
            digest = Digest(xxhash.xxh3_128_digest(ascii(value).encode() if kind is str else value))
            if kind is str and self._in_graph and contents.names_data(value):
                return digest._replace(
                    files=self.findings.list_files([contents.path_on(self._filesystem, value)])
                )
            if kind is str:
                self._see_text(value)
            return digest
        if id(value) in self._known and kind is not tuple:
            return NOTHING
        key = (id(value), self._state is None, self._in_graph)
        if key in self._seen:
            return self._seen[key]
        self.findings.met[id(value)], self._seen[key], stores = value, Digest(b"itself"), self.stores_met
        digest = self._seen[key] = self._first_sight(value)
        if self.stores_met > stores:  # Every task that holds a store has to be known for one.
            del self._seen[key]
        return digest

    def _code(self, value: Any) -> Digest | None:
        """Of a function, a class, an instance of the user's or a Dask collection. None for other values."""
        raise NotImplementedError

    def _see_text(self, text: str | os.PathLike[str]) -> None:
        """Text in a user's code may name a file, a variable of the environment or a global."""

    def _first_sight(self, value: Any) -> Digest:
        if isinstance(value, os.PathLike):
            self._see_text(value)
        self.findings.reads_environment |= value is os.environ or value is os.getenv
        if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
            if value.dtype.hasobject:
                return self.walk((value.shape, tuple(value.ravel().tolist())))
            return Digest(hash_in_parallel(np.asarray(value)).encode() if self._survey else b"array")
        if type(value) in (tuple, list, dict):
            return self._container(value) or NOTHING
        if hasattr(type(value), "_identity"):
            return self.walk(value._identity())
        return (
            self._code(value) or self._container(value) or self._input(value) or self._library_object(value)
        )

    def _container(self, value: Any) -> Digest | None:
        if isinstance(value, list | tuple | deque):
            return combine(type(value).__name__, map(self.walk, tuple(value)))
        if isinstance(value, dict | MappingProxyType):
            return combine("dict", [self.walk(each) for pair in list(value.items()) for each in pair])
        if isinstance(value, set | frozenset):
            return combine("set", sorted(map(self.walk, list(value)), key=lambda each: each.hash))
        return None

    def _library_object(self, value: Any) -> Digest:
        tag = type(value).__qualname__
        if contents.is_inert(value):
            if is_a(value, "fsspec", "AbstractFileSystem"):
                self._filesystem = value
            return NOTHING
        self.findings.libraries.add(type(value).__module__)
        if (content := contents.content_of(value)) is not None:
            return combine(tag, [self.walk(content)])
        is_outermost, self._parts = not self._parts, self._parts + 1
        try:
            if self._parts > _MOST_PARTS:
                raise _TooLarge
            if (parts := contents.pickled_parts(value)) is None:
                return self._opaque()
            return combine(tag, [self.walk(parts[0]), self._private(parts[1])])
        except _TooLarge:
            if is_outermost:
                return self._opaque()
            raise
        finally:
            self._parts *= not is_outermost

    def _input(self, value: Any) -> Digest | None:
        """Of an object that stands for stored data, whose fingerprint is kept apart."""
        if hasattr(type(value), "_as_input"):
            self.findings.inputs.append(value._as_input())
            if isinstance(value, Listing):
                self.findings.listings[id(value)] = value
            return Digest(ascii(value._as_input()).encode())
        if is_a(value, "zarr", "Array", "Group"):
            return self._zarr(value)
        if (found := contents.files_of(value)) is None:
            return None
        name = value.name if type(value).__module__.startswith("h5py") else ""
        return self._of_files(name, self.findings.list_files(found))

    def _zarr(self, node: Any) -> Digest:
        name, store = f"{node.path} {getattr(node, 'shape', None)}", node.store
        if (root := contents.zarr_root(store)) is None:
            held = getattr(store, "_store_dict", None)
            content = store if held is None else [(key, held[key].to_bytes()) for key in sorted(held)]
            return combine(name, [self.walk(content)])
        digest = self._of_files(name, self.findings.list_files([root / node.path]))
        if not self._in_graph:
            return digest
        self.stores_met += 1
        for listing in digest.files:
            self.findings.stores.setdefault(id(store), (store, {}))[1][node.path] = listing
        return digest._replace(files=frozenset())

    def _of_files(self, name: str, listings: frozenset[Listing]) -> Digest:
        return combine(f"{name} {sorted(each.fingerprint for each in listings)}", [])._replace(files=listings)

    def _private(self, inner: Any) -> Digest:
        """What a library keeps to itself may be a cache as well as a setting, so it counts as state."""
        if not inner:
            return NOTHING
        with self._inside(_state=self._state or (self._name, True)):
            return self.variable(self._name, inner)

    def _opaque(self) -> Digest:
        """What can't be compared is never the same."""
        with self._inside(_state=self._state or (self._name, True)):
            self._record(Digest(uuid.uuid4().bytes))
        return NOTHING

    def _record(self, digest: Digest) -> None:
        self.variables.add(self._state[0] if self._state else self._name, digest, self._state is not None)

    def _in_order(self, digest: Digest) -> Digest:
        """Of a thing whose values are recorded as variables: which it is, among those that are alike."""
        self._alike[digest.hash] += self._state is None
        return combine(str(self._alike[digest.hash]), [digest])

    @contextmanager
    def _inside(self, **settings: object) -> Iterator[None]:
        before = {name: vars(self)[name] for name in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(before)
