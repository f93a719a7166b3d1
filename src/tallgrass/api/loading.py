"""`load`."""

from typing import Any

import tallgrass
from tallgrass.engine.loading import result_so_far
from tallgrass.store.job import Location, open_folder, require_manifest
from tallgrass.store.results import Result


def load(out: Location) -> Any:
    """Open the result in a job folder. Of a sampling job that has not ended, the finished draws.

    Args:
        out: The job folder.
    """
    return stored_result(out)._delivered()


def stored_result(out: Location) -> Result:
    folder = open_folder(out)
    manifest = require_manifest(folder)
    # Loading the operation declares the classes that its result is made of.
    if manifest.request.operation in tallgrass.__all__:
        getattr(tallgrass, manifest.request.operation)
    return result_so_far(folder, manifest)
