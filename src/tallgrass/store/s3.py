"""A folder behind a URL. Any can be read; one on S3 can be written."""

import threading
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from tallgrass.errors import InputError, StorageFault
from tallgrass.store.checksum import Bytes
from tallgrass.store.folder import FENCES, superseded
from tallgrass.store.remote import RemotePath

_MARK = "open"
_MOST_SPENT, _MOST_SPENT_BYTES, _MOST_FENCES = 100, 1 << 28, 64


class _SpentDrafts:
    """Those that this process has copied into place, by their fences."""

    def __init__(self) -> None:
        self._lock, self._sizes = threading.Lock(), dict["RemoteFolder", dict[str, int]]()

    def due(self, folder: "RemoteFolder", draft: str, size: int) -> list[str]:
        """Note one more, and give those that it is time to delete."""
        with self._lock:
            (sizes := self._sizes.pop(folder, {}))[draft] = size
            if len(sizes) >= _MOST_SPENT or sum(sizes.values()) >= _MOST_SPENT_BYTES:
                return list(sizes)
            self._sizes = dict([*self._sizes.items(), (folder, sizes)][-_MOST_FENCES:])
        return []


_SPENT = _SpentDrafts()
_checked: set[str] = set()


@dataclass(frozen=True)
class RemoteFolder:
    """A write is drafted in the fence, then copied into place if the fence's mark is still there.

    Revoking removes the mark and then the drafts, so a straggler that saw the mark has nothing to copy.
    Until then, drafts are deleted many at a time.
    """

    root: RemotePath
    fence: str | None = None

    @property
    def location(self) -> str:
        return str(self.root)

    def read(self, key: str) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return bytes((self.root / key).call(lambda fs, path: fs.cat_file(path)))
        return None

    def write(self, key: str, parts: Sequence[Bytes], synced: bool = True) -> None:
        draft = f"{self.fence}/{uuid.uuid4().hex}"
        self.post(draft, data := b"".join(part if isinstance(part, bytes) else part.data for part in parts))
        try:
            self.copy(draft, key)
        except BaseException as error:
            self._delete([draft])
            if isinstance(error, FileNotFoundError):
                raise superseded(self.location) from None
            raise
        self._delete(_SPENT.due(self, draft, len(data)))

    def post(self, key: str, data: bytes) -> None:
        self._put(key, data, "overwrite")

    def mark(self, key: str) -> None:
        self.post(key, b"")

    def copy(self, source: str, key: str) -> None:
        self.require_fence()
        self.root.call(lambda fs, root: _copy(fs, f"{root}/{source}", f"{root}/{key}"))

    def create(self, key: str, data: bytes) -> bool:
        try:
            self._put(key, data, "create")
        except FileExistsError:
            # It may be our own, from a try whose answer was lost.
            return self.read(key) == data
        self._require_conditional_writes(key, data)
        return True

    def names(self, key: str = "") -> list[str]:
        with suppress(FileNotFoundError):
            path, found = (self.root / key).call(lambda fs, path: (path, fs.ls(path, detail=False)))
            return sorted({name.removeprefix(path).strip("/") for name in found} - {""})
        return []

    def keys(self, key: str) -> list[str]:
        with suppress(FileNotFoundError):
            path, found = (self.root / key).call(lambda fs, path: (path, fs.find(path)))
            return [key + name.removeprefix(path) for name in found]
        return []

    def remove(self, key: str) -> None:
        self.remove_each(self.keys(key))

    def remove_each(self, keys: Sequence[str]) -> None:
        if self.fence is not None and keys:
            self.require_fence()
        self._delete(keys)

    def fenced(self) -> Self:
        for name in self.names(FENCES):
            replace(self, fence=f"{FENCES}/{name}").revoke()
        fence = f"{FENCES}/{uuid.uuid4().hex}"
        self.post(f"{fence}/{_MARK}", b"open")
        return replace(self, fence=fence)

    def require_fence(self) -> None:
        if self.fence is None or not (self.root / f"{self.fence}/{_MARK}").is_file():
            raise superseded(self.location)

    def revoke(self) -> None:
        if self.fence is not None:
            self._delete([f"{self.fence}/{_MARK}"])
            self._delete(self.keys(self.fence))

    def _require_conditional_writes(self, key: str, data: bytes) -> None:
        """By creating again what was just created. A server that lets it pass would give a job two owners."""
        if self.location in _checked:
            return
        try:
            self._put(key, data, "create")
        except FileExistsError:
            _checked.add(self.location)
            return
        self._delete([key])
        raise StorageFault(
            f"The server of {self.location} ignores conditional writes (If-None-Match), without which two "
            "processes could own one job. Upgrade it, or put the job on a shared file system."
        )

    def _put(self, key: str, data: bytes, mode: str) -> None:
        if not self.location.startswith("s3://"):
            raise InputError(f"{self.location} can't hold a job. Give the path of a folder, or an s3:// URL.")
        try:
            (self.root / key).call(lambda fs, path: _pipe(fs, path, data, mode))
        except FileNotFoundError:
            raise InputError(f"The bucket of {self.location} does not exist. Create it first.") from None

    def _delete(self, keys: Sequence[str]) -> None:
        with suppress(FileNotFoundError):
            if len(keys) == 1:
                (self.root / keys[0]).call(lambda fs, path: fs.rm_file(path))
            elif keys:
                self.root.call(lambda fs, root: _delete_many(fs, root, keys))


def _pipe(filesystem: Any, path: str, data: bytes, mode: str) -> None:
    try:
        filesystem.pipe_file(path, data, mode=mode)
    except OSError as error:
        # s3fs knows this answer only as Amazon words it.
        if "PreconditionFailed" in str(error.__cause__):
            raise FileExistsError(path) from None
        raise


def _copy(filesystem: Any, source: str, target: str) -> None:
    bucket, key, _ = filesystem.split_path(target)
    origin = {"Bucket": bucket, "Key": filesystem.split_path(source)[1]}
    filesystem.call_s3("copy_object", Bucket=bucket, Key=key, CopySource=origin)


def _delete_many(filesystem: Any, root: str, keys: Sequence[str]) -> None:
    """Not through `rm`, which would read a key with brackets in it as a glob."""
    bucket = filesystem.split_path(root)[0]
    objects = [{"Key": filesystem.split_path(f"{root}/{key}")[1]} for key in keys]
    for first in range(0, len(objects), 1000):
        batch = {"Objects": objects[first : first + 1000], "Quiet": True}
        # The answer is 200 whatever became of the keys.
        for failed in filesystem.call_s3("delete_objects", Bucket=bucket, Delete=batch).get("Errors", ()):
            raise StorageFault(
                f"s3://{bucket}/{failed.get('Key')} can't be deleted ({failed.get('Code')}). "
                "Finished work is kept: put that right, then run the same command again."
            )
