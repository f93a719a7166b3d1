"""A folder of objects that are written whole or not at all."""

from collections.abc import Sequence
from typing import Protocol, Self

from tallgrass.errors import StorageFault
from tallgrass.store.checksum import Bytes

WORK = "_work"
FENCES = f"{WORK}/fences"


class SupersededError(StorageFault):
    """A write came from an attempt that has ended or been taken over."""


def superseded(location: str) -> SupersededError:
    return SupersededError(
        f"{location}: this attempt can no longer write here. Another has taken the job over, "
        "the folder was removed, or this machine does not share it."
    )


class Folder(Protocol):
    """Objects under one root, by keys such as `coef/c/0`. Small and picklable, so tasks carry it."""

    @property
    def location(self) -> str:
        """The absolute path or the URL of the root."""

    def read(self, key: str) -> bytes | None:
        """The object, or None where there is none."""

    def write(self, key: str, parts: Sequence[Bytes], synced: bool = True) -> None:
        """Replace the object atomically and, if `synced`, durably. Only a fenced folder writes."""

    def post(self, key: str, data: bytes) -> None:
        """Replace a note that only this writer writes, such as its heartbeat. It needs no fence."""

    def mark(self, key: str) -> None:
        """Write an empty object, whose name says all. A power cut may lose it."""

    def copy(self, source: str, key: str) -> None:
        """As `write`, of an object in this folder."""

    def create(self, key: str, data: bytes) -> bool:
        """Write the object only if it is absent, and say whether it was."""

    def names(self, key: str = "") -> list[str]:
        """The names directly under the key."""

    def keys(self, key: str) -> list[str]:
        """The keys of all objects at or under the key."""

    def remove(self, key: str) -> None:
        """Delete the object, or all under the key."""

    def remove_each(self, keys: Sequence[str]) -> None:
        """Delete these objects, and the directories that they leave empty."""

    def fenced(self) -> Self:
        """A handle that can write, which revokes every earlier one."""

    def require_fence(self) -> None:
        """Raise `SupersededError` unless this handle may write."""

    def revoke(self) -> None:
        """End this handle's right to write, on every machine that holds a copy of it."""
