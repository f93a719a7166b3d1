"""A job folder, as its readers and its one owner see it."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from tallgrass.errors import InputError, StoreError
from tallgrass.store.arrays import ArraySpec, Index
from tallgrass.store.attempts import Claim, Command, History, supersede, time_of
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.folder import WORK, Folder
from tallgrass.store.lease import Lease
from tallgrass.store.local import LocalFolder
from tallgrass.store.manifest import (
    MARKERS,
    ROOT,
    STAGED,
    STEPS,
    DamagedManifest,
    Manifest,
    checksums_as_text,
    manifest_or_backup,
    read_manifest,
    staged_key,
)
from tallgrass.store.publishing import (
    inherits,
    publish,
    remove_arrays,
    require_free,
    settle,
    write_metadata,
    write_root,
)
from tallgrass.store.records import Json
from tallgrass.store.remote import RemotePath, as_path
from tallgrass.store.s3 import RemoteFolder
from tallgrass.store.stored_array import StoredArray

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


def require_manifest(folder: Folder, read: Callable[[Folder], Manifest | None] = read_manifest) -> Manifest:
    manifest = read(folder)
    if manifest is None:
        raise StoreError(f"{folder.location} holds no Tallgrass job. Give the folder that was its `out`.")
    return manifest


def published_job(folder: Folder) -> Manifest | None:
    """None for a folder that is free. Refuses one that holds something else."""
    # Listed first: a rival creates the manifest before anything else, so what is seen here is explained.
    occupied = bool(folder.names())
    manifest = manifest_or_backup(folder)
    if manifest is None and occupied:
        raise StoreError(
            f"{folder.location} holds files that are not a Tallgrass job, so it is left alone. "
            "Choose a new or empty folder."
        )
    return manifest


class OwnedJob:
    """A job folder while this process holds its lease. `manifest` is that of the job being worked on."""

    def __init__(
        self,
        folder: Folder,
        new: Manifest,
        attempt: str,
        waiting: Callable[[Claim], None],
        command: Command | None = None,
    ):
        """`new` is recorded if the folder is free."""
        if published_job(folder) is None:
            folder.create(ROOT, new.to_bytes())
        self.lease = Lease.acquire(folder, attempt, waiting, command)
        self.folder = self.lease.folder
        self._sums: dict[str, Mapping[Index, int]] = {}
        try:
            try:
                found = require_manifest(folder)
            except DamagedManifest:
                write_root(self.folder, found := require_manifest(folder, manifest_or_backup))
            self.published = self.manifest = found if found.is_settled else settle(self.folder, found)
        except BaseException:
            self.lease.release("interrupted")
            raise

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder, self.manifest.steps)

    def begin(self, manifest: Manifest) -> None:
        """Work on this job from now on: in its staging folder if it has one, and else at the root."""
        supersede(self.folder, manifest.attempt)
        self._sums, history = {}, self.lease.activity.history
        if history.job != manifest.id:
            history = History(manifest.id, time_of(manifest.attempt))
        self.lease.activity = replace(self.lease.activity, history=replace(history, verdict=""))
        if manifest.staging or manifest.id == self.published.id:
            self.record(manifest)
        else:
            self.published = self.manifest = publish(self.folder, manifest, self.published)

    def record(self, manifest: Manifest) -> None:
        if manifest.staging:
            self.folder.write(staged_key(manifest.id), [manifest.to_bytes()])
        elif manifest != self.published:
            write_root(self.folder, manifest)
            self.published = manifest
        self.manifest = manifest

    def declare(self, specs: Iterable[ArraySpec], writer: str) -> list[StoredArray]:
        """Make room for arrays that the named step fills. What another step left in them is removed."""
        arrays, known = {spec.path: spec for spec in specs}, self.manifest
        require_free(self.folder, arrays, self.published.arrays)
        declared = replace(
            known, arrays=known.arrays | arrays, writers=known.writers | dict.fromkeys(arrays, writer)
        )
        stale = [path for path in arrays if path in known.arrays and not inherits(declared, known, path)]
        if known.staging:
            for path in stale:
                self.folder.remove(f"{known.staging}/{path}")
        else:
            remove_arrays(self.folder, stale, spared=declared.arrays)
        outdated = {path for path, spec in arrays.items() if path in stale or known.arrays.get(path) != spec}
        sums = {path: text for path, text in known.checksums.items() if path not in outdated}
        if (declared := replace(declared, checksums=sums)) != known:
            self.record(declared)
        if not known.staging:
            write_metadata(self.folder, arrays.values())
        return list(map(self.array, arrays))

    def array(self, path: str) -> StoredArray:
        array = StoredArray.of(self.folder, self.manifest, path)
        return (
            array
            if inherits(self.manifest, self.published, path)
            else replace(array, prefixes=array.prefixes[:1])
        )

    def mark_whole(self, path: str, sums: Mapping[Index, int]) -> StoredArray:
        """Note that an array is whole, with these checksums. Only such arrays are published."""
        self._sums[path] = sums
        return replace(self.array(path), sums=sums)

    def concluded(self, result: Json) -> Manifest:
        known = self.manifest
        return replace(
            known,
            arrays={path: known.arrays[path] for path in self._sums},
            writers={path: known.writers[path] for path in self._sums},
            checksums={
                path: checksums_as_text(known.arrays[path], sums) for path, sums in self._sums.items()
            },
            result=result,
        )

    def finish(self, concluded: Manifest) -> None:
        self.published = self.manifest = publish(self.folder, concluded, self.published)

    def forget_work(self) -> None:
        """Remove the checkpoints, and the commit markers of unfinished arrays."""
        self.folder.remove(self.manifest.steps)
        self.folder.remove(markers_of(self.manifest.steps))
        self.folder.remove(self.manifest.accesses)

    def discard(self) -> None:
        """Take back the job that was being worked on. A published job that it was staged over stays."""
        manifest = self.manifest
        if manifest.staging and manifest.id == self.published.id:
            # Its checkpoints are the published job's too, and its chunks may serve a later call.
            self.folder.remove(staged_key(manifest.id))
            return
        self.record(replace(manifest, replaceable=True))
        self.forget_work()
        if manifest.staging:
            self.folder.remove(manifest.staging)
            return
        remove_arrays(self.folder, list(manifest.arrays))
        if self.folder.names(STAGED):
            return
        self.lease.release("failed")
        unfenced = open_folder(self.folder.location)
        unfenced.remove(WORK)
        unfenced.remove(ROOT)
        if isinstance(unfenced, LocalFolder):
            with suppress(OSError):
                unfenced.root.rmdir()


def has_work(folder: Folder, manifest: Manifest) -> bool:
    return bool(manifest.result or manifest.arrays or folder.keys(manifest.steps))


def markers_of(step: str) -> str:
    """Where a step notes the checksums of the chunks that it has written."""
    return MARKERS + step.removeprefix(STEPS)
