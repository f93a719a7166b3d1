"""Finding the chunks of stored arrays that are missing or damaged."""

import math
from collections.abc import Iterable
from dataclasses import replace

from tallgrass.engine.executor import StepGraph
from tallgrass.engine.step import Step
from tallgrass.store.arrays import Index, StoredArray

_TASK_BYTES = 1 << 26
_TASK_CHUNKS = 256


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


def _faults_of(array: StoredArray, indices: list[Index]) -> dict[tuple[str, Index], str]:
    return {(array.spec.path, index): fault for index in indices if (fault := array.fault(index))}
