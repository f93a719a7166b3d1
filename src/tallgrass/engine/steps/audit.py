"""Finding the chunks of stored arrays that are missing, damaged, or not the ones that were written."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from tallgrass.engine.steps.step import Step, items_of
from tallgrass.store.arrays import Index
from tallgrass.store.checksum import DamagedError, unsealed
from tallgrass.store.folder import Folder
from tallgrass.store.manifest import ROOT, STEPS, DamagedManifest, Manifest, read_manifest
from tallgrass.store.publishing import metadata_objects
from tallgrass.store.stored_array import FOREIGN, StoredArray

_TASK_BYTES = 1 << 26
_TASK_CHUNKS = 256

# By array path and index: a chunk's checksum, or a sentence on what is wrong with it.
Checksums = dict[tuple[str, Index], int | str]


def damage(step: Step, folder: Folder, manifest: Manifest) -> list[str]:
    """A sentence for each object of a finished job that is not as it was written."""
    metadata = metadata_objects(manifest.arrays.values() if manifest.is_settled else ())
    found = damaged_root(folder) + [
        f"{folder.location}/{key} is {'missing' if there is None else 'altered'}"
        for key, written in metadata.items()
        if (there := folder.read(key)) != written
    ]
    arrays = {path: StoredArray.of(folder, manifest, path) for path in manifest.arrays}
    for (path, index), checksum in checksums(step, arrays.values()).items():
        if isinstance(checksum, str):
            found.append(checksum)
        elif checksum != arrays[path].sums.get(index, checksum):
            found.append(f"{arrays[path].location(index)} {FOREIGN}")
    return found


def damaged_root(folder: Folder) -> list[str]:
    try:
        read_manifest(folder)
    except DamagedManifest:
        return [f"{folder.location}/{ROOT} is damaged"]
    return []


def checksums(step: Step, arrays: Iterable[StoredArray]) -> Checksums:
    """Of every chunk. All that are present are read, in parallel."""
    found: Checksums = {}
    batches = []
    for array in arrays:
        spec, present = array.spec, []
        listed = {
            key.removeprefix(home) for home in array.homes for key in array.folder.keys(home + spec.path)
        }
        for index in spec.indices():
            if spec.key(index) in listed:
                present.append(index)
            else:
                found[spec.path, index] = f"{array.location(index)} is missing"
        chunk_bytes = math.prod(spec.chunks) * spec.numpy_dtype.itemsize
        size = min(max(1, _TASK_BYTES // chunk_bytes), _TASK_CHUNKS)
        batches += [(array.part(()), present[first : first + size]) for first in range(0, len(present), size)]
    for some in replace(step, name="verify").each(items_of(batches), _checksums_of):
        found.update(some)
    return found


def damaged_checkpoints(step: Step, folder: Folder) -> list[str]:
    keys = folder.keys(STEPS)
    batches = [keys[first : first + _TASK_CHUNKS] for first in range(0, len(keys), _TASK_CHUNKS)]
    return [
        fault for some in step.each(items_of(batches), partial(_checkpoint_faults, folder)) for fault in some
    ]


def _checkpoint_faults(folder: Folder, keys: list[str]) -> list[str]:
    found = []
    for key in keys:
        try:
            # One that is gone has been replaced by a later one.
            if (data := folder.read(key)) is not None:
                unsealed(data, f"{folder.location}/{key}")
        except DamagedError as error:
            found.append(f"{error.location} {error.fault}")
    return found


def _checksums_of(batch: tuple[StoredArray, list[Index]]) -> Checksums:
    array, indices = batch
    return {(array.spec.path, index): array.checksum(index) for index in indices}
