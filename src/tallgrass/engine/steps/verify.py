"""Finding the chunks of stored arrays that are missing, damaged, or not the ones that were written."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from tallgrass.engine.results.arrays import ChunkedArray
from tallgrass.engine.steps.step import Step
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


def find_damage(step: Step, folder: Folder, manifest: Manifest) -> list[str]:
    """A sentence for each object of a finished job that is not as it was written."""
    metadata = metadata_objects(manifest.arrays.values() if manifest.is_settled else ())
    found = check_root(folder) + [
        f"{folder.location}/{key} is {'missing' if there is None else 'altered'}"
        for key, written in metadata.items()
        if (there := folder.read(key)) != written
    ]
    arrays = {path: StoredArray.of(folder, manifest, path) for path in manifest.arrays}
    for (path, index), checksum in read_checksums(step, arrays.values()).items():
        if isinstance(checksum, str):
            found.append(checksum)
        elif checksum != arrays[path].sums.get(index, checksum):
            found.append(f"{arrays[path].location(index)} {FOREIGN}")
    return found


def find_damaged_rows(step: Step, arrays: Iterable[ChunkedArray]) -> list[slice]:
    stored = {each.spec.path: each.chunks for each in arrays if isinstance(each.chunks, StoredArray)}
    return [
        stored[path].spec.slices(index)[0]
        for (path, index), checksum in read_checksums(step, stored.values()).items()
        if checksum != stored[path].sums[index]
    ]


def check_root(folder: Folder) -> list[str]:
    try:
        read_manifest(folder)
    except DamagedManifest:
        return [f"{folder.location}/{ROOT} is damaged"]
    return []


def read_checksums(step: Step, arrays: Iterable[StoredArray]) -> Checksums:
    """Of every chunk. All that are present are read, in parallel."""
    found: Checksums = {}
    batches = []
    for array in arrays:
        spec, present = array.spec, []
        listed = {
            key.removeprefix(prefix)
            for prefix in array.prefixes
            for key in array.folder.keys(prefix + spec.path)
        }
        for index in spec.indices():
            if spec.key(index) in listed:
                present.append(index)
            else:
                found[spec.path, index] = f"{array.location(index)} is missing"
        chunk_bytes = math.prod(spec.chunks) * spec.numpy_dtype.itemsize
        size = min(max(1, _TASK_BYTES // chunk_bytes), _TASK_CHUNKS)
        batches += [(array.part(()), present[first : first + size]) for first in range(0, len(present), size)]
    for some in replace(step, name="verify").each(_checksums_of, batches):
        found.update(some)
    return found


def check_checkpoints(step: Step, folder: Folder) -> list[str]:
    keys = folder.keys(STEPS)
    batches = [keys[first : first + _TASK_CHUNKS] for first in range(0, len(keys), _TASK_CHUNKS)]
    return [fault for some in step.each(partial(_checkpoint_faults, folder), batches) for fault in some]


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
