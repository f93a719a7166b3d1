"""Finding the chunks of stored arrays that are missing or damaged."""

import math
from collections.abc import Iterable
from dataclasses import replace

from tallgrass.engine.executors.executor import StepGraph
from tallgrass.engine.steps.step import Step
from tallgrass.store.arrays import Index, StoredArray
from tallgrass.store.checksum import DamagedError, unsealed
from tallgrass.store.folder import Folder
from tallgrass.store.job import STEPS, metadata_objects
from tallgrass.store.manifest import Manifest

_TASK_BYTES = 1 << 26
_TASK_CHUNKS = 256


def damage(step: Step, folder: Folder, manifest: Manifest) -> list[str]:
    """A sentence for each object of a finished job that is not as it was written."""
    specs = manifest.arrays.values()
    altered = [
        f"{folder.location}/{key} is {'missing' if found is None else 'altered'}"
        for key, written in metadata_objects(specs).items()
        if (found := folder.read(key)) != written
    ]
    return [*altered, *faults(step, [StoredArray(folder, spec) for spec in specs]).values()]


def faults(step: Step, arrays: Iterable[StoredArray]) -> dict[tuple[str, Index], str]:
    """What is wrong with each bad chunk, by array path and index. All present are read, in parallel."""
    found: dict[tuple[str, Index], str] = {}
    graph = StepGraph("verify")
    wanted = []
    for array in arrays:
        spec = array.spec
        listed = set(array.folder.keys(spec.path))
        present = []
        for index in spec.indices():
            if spec.key(index) in listed:
                present.append(index)
            else:
                found[spec.path, index] = f"{array.folder.location}/{spec.key(index)} is missing"
        chunk_bytes = math.prod(spec.chunks) * spec.numpy_dtype.itemsize
        batch = min(max(1, _TASK_BYTES // chunk_bytes), _TASK_CHUNKS)
        for first in range(0, len(present), batch):
            wanted.append(graph.add("verify", _faults_of, array, present[first : first + batch]))
    for some in replace(step, name="verify").compute(graph, wanted, len(wanted)):
        found.update(some)
    return found


def damaged_checkpoints(step: Step, folder: Folder) -> list[str]:
    keys, graph = folder.keys(STEPS), StepGraph("verify")
    wanted = [
        graph.add("verify", _checkpoint_faults, folder, keys[first : first + _TASK_CHUNKS])
        for first in range(0, len(keys), _TASK_CHUNKS)
    ]
    return [fault for some in step.compute(graph, wanted, len(wanted)) for fault in some]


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


def _faults_of(array: StoredArray, indices: list[Index]) -> dict[tuple[str, Index], str]:
    return {(array.spec.path, index): fault for index in indices if (fault := array.fault(index))}
