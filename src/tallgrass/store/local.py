"""A folder on a local or shared file system."""

import errno
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

from tallgrass.errors import StorageFault
from tallgrass.store.checksum import Bytes
from tallgrass.store.folder import FENCES, superseded

T = TypeVar("T")

_DRAFT_PREFIX = ".tallgrass-draft-"
_NO_LINKS = (errno.EXDEV, errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)


@dataclass(frozen=True)
class LocalFolder:
    """Writes are drafted in the fence's own directory and renamed into place.

    Revoking removes that directory, so a straggler's rename has nothing to move.
    """

    root: Path
    fence: Path | None = None

    @property
    def location(self) -> str:
        return str(self.root)

    def read(self, key: str) -> bytes | None:
        with self._explained(key):
            try:
                return _retry_stale((self.root / key).read_bytes)
            except (FileNotFoundError, NotADirectoryError):
                return None

    def write(self, key: str, parts: Sequence[Bytes], synced: bool = True) -> None:
        target = self.root / key
        with self._explained(key), _draft(self._live_fence(), parts, synced) as draft:
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(target)
            if synced:
                _sync_directory(target.parent)

    def post(self, key: str, data: bytes) -> None:
        target = self.root / key
        with self._explained(key):
            # Without parents, so that a heartbeat never brings back a folder that was removed.
            target.parent.mkdir(exist_ok=True)
            with _draft(target.parent, [data]) as draft:
                draft.replace(target)

    def mark(self, key: str) -> None:
        self.write(key, [], synced=False)

    def copy(self, source: str, key: str) -> None:
        target, draft = self.root / key, self._live_fence() / uuid.uuid4().hex
        with self._explained(key):
            try:
                draft.hardlink_to(self.root / source)
            except OSError as error:
                if error.errno not in _NO_LINKS:
                    raise
                # Some file systems, such as AFS and BeeGFS, link only within a folder.
                self.write(key, [(self.root / source).read_bytes()])
                return
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(target)
            _sync_directory(target.parent)

    def create(self, key: str, data: bytes) -> bool:
        target = self.root / key
        with self._explained(key):
            target.parent.mkdir(parents=True, exist_ok=True)
            with _draft(target.parent, [data]) as draft:
                try:
                    target.hardlink_to(draft)
                except FileExistsError:
                    return False
                except OSError as error:
                    if error.errno not in _NO_LINKS:
                        raise
                    raise StorageFault(
                        f"The file system of {self.root} has no hard links, which give a job one owner at a "
                        "time. Choose a folder on another."
                    ) from None
        return True

    def names(self, key: str = "") -> list[str]:
        with self._explained(key):
            try:
                found = _retry_stale(lambda: [path.name for path in (self.root / key).iterdir()])
            except FileNotFoundError:
                return []
        return sorted(name for name in found if not name.startswith(_DRAFT_PREFIX))

    def keys(self, key: str) -> list[str]:
        if (self.root / key).is_file():
            return [key]
        return [
            f"{Path(directory).relative_to(self.root).as_posix()}/{name}"
            for directory, _, names in os.walk(self.root / key)
            for name in names
        ]

    def remove(self, key: str) -> None:
        if self.fence is not None:
            self._live_fence()
        target = self.root / key
        with self._explained(key), suppress(FileNotFoundError, NotADirectoryError):
            if target.is_dir() and not target.is_symlink():
                shutil.rmtree(target)
            else:
                target.unlink()

    def remove_each(self, keys: Sequence[str]) -> None:
        for key in keys:
            self.remove(key)
        for directory in sorted({each for key in keys for each in Path(key).parents[:-1]}, reverse=True):
            with suppress(OSError):
                (self.root / directory).rmdir()

    def fenced(self) -> Self:
        for name in self.names(FENCES):
            replace(self, fence=self.root / FENCES / name).revoke()
        fence = self.root / FENCES / uuid.uuid4().hex
        with self._explained(FENCES):
            fence.mkdir(parents=True)
        return replace(self, fence=fence)

    def require_fence(self) -> None:
        self._live_fence()

    def revoke(self) -> None:
        if self.fence is not None:
            # Renamed first, since a straggler could add a draft while the directory is being emptied.
            revoked = self.fence.with_suffix(".revoked")
            with self._explained(FENCES), suppress(FileNotFoundError):
                self.fence.rename(revoked)
            shutil.rmtree(revoked, ignore_errors=True)

    def _live_fence(self) -> Path:
        if self.fence is None or not self.fence.is_dir():
            raise superseded(self.location)
        return self.fence

    @contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self.fence is not None:
                self._live_fence()
            raise StorageFault(
                f"{self.root / key}: {error.strerror}. "
                "Finished work is kept: put that right, then run the same command again."
            ) from error


def _retry_stale(read: Callable[[], T]) -> T:
    """On NFS, a file that another machine has just replaced may be stale."""
    for pause in (0.01, 0.1, 1.0):
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            time.sleep(pause)
    return read()


@contextmanager
def _draft(directory: Path, parts: Sequence[Bytes], synced: bool = True) -> Iterator[Path]:
    path = directory / f"{_DRAFT_PREFIX}{uuid.uuid4().hex}"
    try:
        with path.open("wb") as file:
            file.writelines(part if isinstance(part, bytes) else part.data for part in parts)
            if synced:
                file.flush()
                os.fsync(file.fileno())
        yield path
    finally:
        path.unlink(missing_ok=True)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
