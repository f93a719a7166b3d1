"""Putting a job's arrays at the root of its folder, and taking others away. Every part can be repeated."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from tallgrass.errors import StoreError
from tallgrass.store.arrays import ArraySpec
from tallgrass.store.folder import WORK, Folder
from tallgrass.store.manifest import ACCESSES, BACKUP, MARKERS, ROOT, STAGED, STEPS, Manifest, group_metadata
from tallgrass.store.migrations import OLD_MARKERS
from tallgrass.store.remote import each_at_once

_OWN_NAME = re.compile(r"zarr\.json|c(/\d+)*")


def write_root(folder: Folder, manifest: Manifest) -> None:
    data = manifest.to_bytes()
    folder.write(ROOT, [data])
    folder.write(BACKUP, [data], synced=False)


def publish(folder: Folder, manifest: Manifest, earlier: Manifest) -> Manifest:
    """One write replaces the earlier job. Until the arrays follow, readers find them in staging."""
    stale = [path for path in earlier.arrays if not inherits(manifest, earlier, path)]
    manifest = replace(manifest, leftovers=stale, base=earlier.id)
    write_root(folder, manifest)
    return settle(folder, manifest)


def settle(folder: Folder, manifest: Manifest) -> Manifest:
    """Finish publishing."""
    staging = manifest.staging
    remove_arrays(folder, manifest.leftovers, spared=() if staging else manifest.arrays)
    if staging:
        keys = [key for path in manifest.arrays for key in folder.keys(f"{staging}/{path}/c")]
        each_at_once(is_remote(folder), lambda key: folder.copy(key, key.removeprefix(f"{staging}/")), keys)
        write_metadata(folder, manifest.arrays.values())
    if manifest.base not in (None, manifest.id):
        for place in (STEPS, MARKERS, ACCESSES, STAGED, *OLD_MARKERS):
            for name in set(folder.names(place)) - {manifest.id}:
                folder.remove(f"{place}/{name}")
    if not manifest.is_settled:
        manifest = replace(manifest, staging="", leftovers=[], base=None)
        write_root(folder, manifest)
    if staging:
        folder.remove(staging)
    return manifest


def inherits(manifest: Manifest, earlier: Manifest, path: str) -> bool:
    """Whether the earlier chunks of the array are good for the later one."""
    return (
        path in manifest.arrays
        and path in earlier.arrays
        and manifest.origin(path) == earlier.origin(path)
        and manifest.arrays[path].stores_like(earlier.arrays[path])
    )


def remove_arrays(folder: Folder, paths: Sequence[str], spared: Iterable[str] = ()) -> None:
    """Only their metadata and chunks, and the groups that no `spared` array is in. Users' files stay."""
    if paths:
        keys = [key for path in paths for key in _own_keys(folder, _checked(path))]
        groups = {*_groups(paths)} - {*_groups(spared)}
        folder.remove_each([*keys, *(f"{group}/{ROOT}" for group in groups)])


def require_free(folder: Folder, paths: Iterable[str], ours: Iterable[str]) -> None:
    """Refuse arrays that would replace a file that is not one of `ours`."""
    known, present = {*ours, *_groups(ours)}, set(folder.names())
    wanted = list(map(_checked, paths))
    for path in sorted({*wanted, *_groups(wanted)} - known):
        if path.partition("/")[0] in present and (_own_keys(folder, path) or folder.keys(path) == [path]):
            raise StoreError(f"{folder.location}/{path} is in the way of a result. Move it.")


def write_metadata(folder: Folder, specs: Iterable[ArraySpec]) -> None:
    def write(key: str) -> None:
        if folder.read(key) != objects[key]:
            folder.write(key, [objects[key]])

    objects = metadata_objects(specs)
    each_at_once(is_remote(folder), write, objects)


def is_remote(folder: Folder) -> bool:
    return "://" in folder.location


def metadata_objects(specs: Iterable[ArraySpec]) -> dict[str, bytes]:
    """The `zarr.json` of each array and of each group above one, by key."""
    objects: dict[str, bytes] = {}
    for spec in specs:
        objects |= {f"{group}/{ROOT}": group_metadata({}) for group in _groups([spec.path])}
        objects[f"{spec.path}/{ROOT}"] = spec.metadata()
    return objects


def _groups(paths: Iterable[str]) -> list[str]:
    return [str(group) for path in paths for group in reversed(PurePosixPath(path).parents[:-1])]


def _own_keys(folder: Folder, path: str) -> list[str]:
    return [key for key in folder.keys(path) if _OWN_NAME.fullmatch(key, len(path) + 1)]


def _checked(path: str) -> str:
    if path.partition("/")[0] in {"", ".", WORK, ROOT} or ".." in path.split("/"):
        raise StoreError(f'"{path}" can\'t name an array in a job folder.')
    return path
