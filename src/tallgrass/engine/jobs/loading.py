"""Opening and verifying the result in a job folder."""

from tallgrass.data.table import Table
from tallgrass.engine.chunked import ChunkedArray
from tallgrass.engine.rows import RowOrigin, row_fields
from tallgrass.engine.steps.audit import damage, damaged_checkpoints, faults
from tallgrass.engine.steps.segments import finished_segments, promised_chunks
from tallgrass.engine.steps.step import Step
from tallgrass.store.arrays import StoredArray
from tallgrass.store.folder import Folder
from tallgrass.store.manifest import Manifest
from tallgrass.store.records import record_class
from tallgrass.store.results import Result
from tallgrass.store.saving import load_result


def finished_result(folder: Folder, manifest: Manifest, table: Table | None = None) -> Result:
    """`table` is the job's input, where the caller has it open."""
    result = load_result(folder, manifest, ChunkedArray.stored)
    kept = {
        name: ChunkedArray.stored(StoredArray(folder, manifest.arrays[name]))
        for name in row_fields(type(result)).keys() & manifest.arrays.keys()
    }
    RowOrigin(kept, manifest.request.input, table).attach(result)
    return result


def result_so_far(folder: Folder, manifest: Manifest) -> Result:
    if manifest.result is not None:
        return finished_result(folder, manifest)
    kind: type[Result] = record_class(manifest.kind)
    arrays = {} if manifest.clearing else finished_segments(folder, manifest)
    return kind._unfinished(folder.location, manifest.request.arguments, arrays)


def verify(step: Step, folder: Folder, manifest: Manifest) -> list[str]:
    """A sentence for each damaged object. In an unfinished job, a chunk that is yet to come is no damage."""
    if manifest.result is not None:
        return damage(step, folder, manifest)
    promised = promised_chunks(folder, manifest)
    found = faults(step, [StoredArray(folder, spec) for spec in manifest.arrays.values()])
    chunks = [
        fault for place, fault in found.items() if place in promised or not fault.endswith("is missing")
    ]
    return [*chunks, *damaged_checkpoints(step, folder)]
