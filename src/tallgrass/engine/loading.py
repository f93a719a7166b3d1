"""Opening the result in a job folder."""

from tallgrass.data.table import Table
from tallgrass.engine.chunked import ChunkedArray
from tallgrass.engine.rows import RowOrigin, row_fields
from tallgrass.engine.segments import finished_segments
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
