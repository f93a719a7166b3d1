"""Opening and verifying the result in a job folder."""

from tallgrass.engine.results.arrays import ChunkedArray
from tallgrass.engine.results.fields import Result
from tallgrass.engine.results.rows import open_result
from tallgrass.engine.steps.segments import committed_chunks, finished_segments
from tallgrass.engine.steps.step import Step
from tallgrass.engine.steps.verify import check_checkpoints, check_root, find_damage, read_checksums
from tallgrass.store.folder import Folder
from tallgrass.store.job import Location, open_folder, require_manifest
from tallgrass.store.manifest import Manifest, staged_manifests
from tallgrass.store.records import record_class
from tallgrass.store.status import read_status
from tallgrass.store.stored_array import StoredArray
from tallgrass.store.values import ValueCodec


def stored_result(out: Location, values: ValueCodec | None = None) -> Result:
    folder = open_folder(out)
    return result_so_far(folder, require_manifest(folder), values)


def result_so_far(folder: Folder, manifest: Manifest, values: ValueCodec | None = None) -> Result:
    """The published result, unless a run of chains is being carried on and has more draws by now."""
    if manifest.result is None:
        return _unfinished(folder, manifest, finished_segments(folder, manifest))
    for further in staged_manifests(folder, manifest):
        arrays = finished_segments(folder, further) if further.id == manifest.id else {}
        is_longer = any(each.spec.shape > manifest.arrays[path].shape for path, each in arrays.items())
        if is_longer and read_status(folder).state != "done":
            return _unfinished(folder, further, arrays)
    return open_result(folder, manifest, None, values)


def verify(step: Step, folder: Folder, manifest: Manifest) -> list[str]:
    """A sentence for each damaged object. In an unfinished job, a chunk that is yet to come is no damage."""
    if manifest.result is not None:
        return find_damage(step, folder, manifest)
    committed = committed_chunks(folder, manifest)
    found = read_checksums(step, [StoredArray.of(folder, manifest, path) for path in manifest.arrays])
    chunks = [
        fault
        for place, fault in found.items()
        if isinstance(fault, str) and (place in committed or not fault.endswith("is missing"))
    ]
    return [*check_root(folder), *chunks, *check_checkpoints(step, folder)]


def _unfinished(folder: Folder, manifest: Manifest, arrays: dict[str, ChunkedArray]) -> Result:
    kind: type[Result] = record_class(manifest.kind) if manifest.kind else Result
    return kind._unfinished(
        folder.location, manifest.request.arguments, {} if manifest.replaceable else arrays
    )
