"""Opening and verifying the result in a job folder."""

from typing import Any

from tallgrass.data.table import Table
from tallgrass.engine.chunked import ChunkedArray
from tallgrass.engine.rows import RowOrigin, row_fields
from tallgrass.engine.steps.audit import checksums, damage, damaged_checkpoints, damaged_root
from tallgrass.engine.steps.segments import finished_segments, promised_chunks
from tallgrass.engine.steps.step import Step
from tallgrass.store.checksum import DamagedError
from tallgrass.store.folder import Folder
from tallgrass.store.job import Location, open_folder, require_manifest
from tallgrass.store.manifest import Manifest, staged_manifests
from tallgrass.store.records import record_class
from tallgrass.store.results import Result
from tallgrass.store.saving import load_result
from tallgrass.store.status import read_status
from tallgrass.store.stored_array import StoredArray
from tallgrass.store.values import Values


def finished_result(
    folder: Folder, manifest: Manifest, table: Table | None = None, values: Values | None = None
) -> Result:
    """`table` is the job's input, and `values` knows the user's classes, where the caller has them."""
    result: Result = load_result(folder, manifest, ChunkedArray.stored)
    kept = {
        name: ChunkedArray.stored(StoredArray.of(folder, manifest, name))
        for name in row_fields(type(result)).keys() & manifest.arrays.keys()
    }
    RowOrigin(kept, manifest.request.input, table, values or Values()).attach(result)
    return result


def result_being_extended(step: Step) -> Any:
    """The result that this call adds to, if any, unless it is too damaged to open."""
    job = step.job
    if job is None or job.published.id != job.manifest.id or job.published.result is None:
        return None
    try:
        return finished_result(job.folder, job.published)
    except DamagedError:
        return None


def stored_result(out: Location, values: Values | None = None) -> Result:
    folder = open_folder(out)
    return result_so_far(folder, require_manifest(folder), values)


def result_so_far(folder: Folder, manifest: Manifest, values: Values | None = None) -> Result:
    """The published result, unless a run of chains is being carried on and has more draws by now."""
    if manifest.result is None:
        return _unfinished(folder, manifest, finished_segments(folder, manifest))
    for further in staged_manifests(folder, manifest):
        arrays = finished_segments(folder, further) if further.id == manifest.id else {}
        is_longer = any(each.spec.shape > manifest.arrays[path].shape for path, each in arrays.items())
        if is_longer and read_status(folder).state != "done":
            return _unfinished(folder, further, arrays)
    return finished_result(folder, manifest, None, values)


def verify(step: Step, folder: Folder, manifest: Manifest) -> list[str]:
    """A sentence for each damaged object. In an unfinished job, a chunk that is yet to come is no damage."""
    if manifest.result is not None:
        return damage(step, folder, manifest)
    promised = promised_chunks(folder, manifest)
    found = checksums(step, [StoredArray.of(folder, manifest, path) for path in manifest.arrays])
    chunks = [
        fault
        for place, fault in found.items()
        if isinstance(fault, str) and (place in promised or not fault.endswith("is missing"))
    ]
    return [*damaged_root(folder), *chunks, *damaged_checkpoints(step, folder)]


def _unfinished(folder: Folder, manifest: Manifest, arrays: dict[str, ChunkedArray]) -> Result:
    kind: type[Result] = record_class(manifest.kind) if manifest.kind else Result
    return kind._unfinished(folder.location, manifest.request.arguments, {} if manifest.vacant else arrays)
