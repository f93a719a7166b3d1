"""The values of steps, each one object with a checksum."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Self

from tallgrass.store.checksum import Bytes, DamagedError, sealed, unsealed
from tallgrass.store.folder import Folder
from tallgrass.store.records import Codec, pack, unpack

_before_saving: ContextVar[Callable[[], None]] = ContextVar("before saving", default=lambda: None)


@contextmanager
def before_saving(callback: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, this thread calls it before it stores any work."""
    token = _before_saving.set(callback)
    try:
        yield
    finally:
        _before_saving.reset(token)


def prepare_to_save() -> None:
    _before_saving.get()()


@dataclass(frozen=True)
class Checkpoints:
    """Named values under one prefix of a folder. Without a folder, it is a store that keeps nothing."""

    folder: Folder | None
    prefix: str = ""
    codec: Codec | None = None

    def within(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}/{name}")

    def names(self) -> list[str]:
        return self.folder.names(self.prefix) if self.folder else []

    def save(self, name: str, value: object, synced: bool = True) -> None:
        if self.folder:
            self.write(name, pack(value, self.codec), synced)

    def load(self, name: str, copy: bool = True) -> Any:
        """The value, whose arrays are read-only unless copied. Raises `DamagedError`."""
        return unpack(self.read(name), self.codec, copy)

    def write(self, name: str, parts: Sequence[Bytes], synced: bool = True) -> None:
        if self.folder:
            prepare_to_save()
            self.folder.write(f"{self.prefix}/{name}", sealed(parts), synced)

    def read(self, name: str) -> bytes:
        """The bytes that were written, and then their checksum. Raises `DamagedError`."""
        data = self.folder.read(f"{self.prefix}/{name}") if self.folder else None
        unsealed(data, self._location(name))
        assert data is not None
        return data

    def get(self, name: str) -> Any:
        """The value, or None if it is absent or damaged."""
        try:
            return self.load(name)
        except DamagedError:
            return None

    def remove(self, name: str = "") -> None:
        """One value, or all."""
        if self.folder:
            self.folder.remove(f"{self.prefix}/{name}".rstrip("/"))

    def forget(self, error: DamagedError) -> None:
        """Remove the damaged checkpoint, so that it is computed again. Raises the error if it is not one."""
        if not error.location.startswith(self._location("")):
            raise error
        self.remove(error.location.removeprefix(self._location("")))

    def _location(self, name: str) -> str:
        return f"{self.folder and self.folder.location}/{self.prefix}/{name}"
