"""Finding job folders: those under a path, and the one that a path lies in."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tallgrass.errors import StoreError
from tallgrass.store.job import open_folder
from tallgrass.store.listing import ZARR_MARKS
from tallgrass.store.manifest import ROOT, Manifest, manifest_or_spare
from tallgrass.store.remote import AnyPath, RemotePath, as_path

# An array lies in its job's folder, or in a group there.
_DEEPEST = 2


def folders_under(root: AnyPath) -> Iterator[str]:
    """Each Zarr store's, which may be a job's. What lies within a store is not looked at."""
    if (root / ROOT).is_file():
        yield open_folder(root).location
    elif not any((root / mark).is_file() for mark in ZARR_MARKS):
        for inner in sorted(_folders_in(root), key=str):
            yield from folders_under(inner)


def job_around(path: AnyPath) -> tuple[str, Manifest, str] | None:
    """The job's folder, its manifest, and the path from there."""
    location = str(path if isinstance(path, RemotePath) else path.resolve())
    if "://" in location and not location.startswith("s3://"):
        return None
    parts = location.split("/")
    for depth in range(min(_DEEPEST + 1, len(parts) - 1 - isinstance(path, RemotePath))):
        # A folder above may well be closed to this user.
        with suppress(StoreError, OSError):
            folder = open_folder(as_path("/".join(parts[: len(parts) - depth])))
            if manifest := manifest_or_spare(folder):
                return folder.location, manifest, "/".join(parts[len(parts) - depth :])
    return None


def _folders_in(root: AnyPath) -> list[AnyPath]:
    if isinstance(root, RemotePath):
        return [*root.folders()]
    with suppress(PermissionError, FileNotFoundError), os.scandir(root) as entries:
        return [Path(each.path) for each in entries if each.is_dir(follow_symlinks=False)]
    return []
