"""A job folder, as its readers and its one owner see it."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

from tallgrass.errors import InputError, StoreError
from tallgrass.store.arrays import ArraySpec, StoredArray
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.claims import Claim
from tallgrass.store.folder import WORK, Folder
from tallgrass.store.lease import Lease
from tallgrass.store.local import LocalFolder
from tallgrass.store.manifest import ROOT, Manifest, group_metadata, read_manifest
from tallgrass.store.records import Json
from tallgrass.store.remote import RemotePath, as_path
from tallgrass.store.request import Request
from tallgrass.store.s3 import RemoteFolder

STEPS = f"{WORK}/steps"

Location = str | os.PathLike[str]


def open_folder(location: Location | RemotePath) -> Folder:
    if not isinstance(location, str | os.PathLike | RemotePath) or not str(location):
        raise InputError(f"{location!r} can't hold a job. Give the path of a folder, or an s3:// URL.")
    root = as_path(location)
    if isinstance(root, RemotePath):
        return RemoteFolder(root)
    root = root.resolve()
    if root.exists() and not root.is_dir():
        raise StoreError(f"{root} is a file, and a job needs a folder. Choose another path.")
    return LocalFolder(root)


def require_manifest(folder: Folder) -> Manifest:
    manifest = read_manifest(folder)
    if manifest is None:
        raise StoreError(f"{folder.location} holds no Tallgrass job. Give the folder that was its `out`.")
    return manifest


def earlier_job(folder: Folder, request: Request, overwrite: bool) -> Manifest | None:
    """The job that the request carries on, if any. Refuses a folder that it may not write to."""
    # Listed first: a rival creates the manifest before anything else, so what is seen here is explained.
    occupied = bool(folder.names())
    manifest = read_manifest(folder)
    if manifest is None and occupied:
        raise StoreError(
            f"{folder.location} holds files that are not a Tallgrass job, so it is left alone. "
            "Choose a new or empty folder."
        )
    if manifest is None or manifest.clearing or overwrite:
        return None
    if conflict := request.conflict(manifest.request):
        raise StoreError(
            f"{folder.location} {conflict}. Choose another folder, or replace the job with "
            "overwrite=True (--overwrite)."
        )
    return manifest


class OwnedJob:
    """A job folder while this process holds its lease."""

    def __init__(
        self, folder: Folder, new: Manifest, overwrite: bool, attempt: str, waiting: Callable[[Claim], None]
    ):
        earlier_job(folder, new.request, overwrite)
        folder.create(ROOT, new.to_bytes())
        self.lease = Lease.acquire(folder, attempt, waiting)
        self.folder = self.lease.folder
        self.checkpoints = Checkpoints(self.folder, STEPS)
        try:
            # Asked again, since the folder may have changed hands during the wait.
            earlier = earlier_job(folder, new.request, overwrite)
            self.manifest = require_manifest(folder)
            if earlier is None:
                self.clear()
                self._publish(new)
            elif new.request.extends(earlier.request):
                self._publish(replace(earlier, request=new.request, result=None))
        except BaseException:
            self.lease.release("interrupted")
            raise

    def declare(self, specs: Iterable[ArraySpec], writer: str) -> list[StoredArray]:
        """Make room for arrays that the named step fills. What another step left in them is removed."""
        arrays = {spec.path: spec for spec in specs}
        known = self.manifest
        tops = {_top(path) for path in known.arrays}
        if taken := ({_top(path) for path in arrays} - tops) & set(self.folder.names()):
            raise StoreError(f"{self.folder.location}/{min(taken)} is in the way of a result. Move it.")
        for path in arrays:
            if known.writers.get(path, writer) != writer:
                self.folder.remove(path)
        writers = known.writers | dict.fromkeys(arrays, writer)
        declared = replace(known, arrays=known.arrays | arrays, writers=writers)
        if declared != known:
            self._publish(replace(declared, result=None))
        for key, metadata in metadata_objects(arrays.values()).items():
            if self.folder.read(key) != metadata:
                self.folder.write(key, [metadata])
        return [StoredArray(self.folder, spec) for spec in arrays.values()]

    def finish(self, result: Json) -> None:
        self._publish(replace(self.manifest, result=result))

    def discard(self) -> None:
        """Take back all that the job wrote, so that the folder is free for a corrected call."""
        self.clear()
        self.lease.release("failed")
        unfenced = open_folder(self.folder.location)
        unfenced.remove(WORK)
        unfenced.remove(ROOT)
        if isinstance(unfenced, LocalFolder):
            with suppress(OSError):
                unfenced.root.rmdir()

    def clear(self) -> None:
        """Remove the job's work and results. Any job may then have the folder."""
        # Marked first, so that a kill in here can't leave half a job that looks whole.
        self._publish(replace(self.manifest, result=None, clearing=True))
        for top in {STEPS, *map(_top, self.manifest.arrays)}:
            self.folder.remove(top)

    def _publish(self, manifest: Manifest) -> None:
        self.folder.write(ROOT, [manifest.to_bytes()])
        self.manifest = manifest


def metadata_objects(specs: Iterable[ArraySpec]) -> dict[str, bytes]:
    """The `zarr.json` of each array and of each group above one, by key."""
    objects = {}
    for spec in specs:
        for group in reversed(PurePosixPath(spec.path).parents[:-1]):
            objects[f"{group}/{ROOT}"] = group_metadata({})
        objects[f"{spec.path}/{ROOT}"] = spec.metadata()
    return objects


def _top(path: str) -> str:
    top = path.partition("/")[0]
    if top in {"", ".", "..", WORK, ROOT} or ".." in path.split("/"):
        raise StoreError(f'"{path}" can\'t name an array in a job folder.')
    return top
