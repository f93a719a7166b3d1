"""`load`, `export`, `report` and `jobs`: what reads job folders."""

import math
import warnings
from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from tallgrass.engine.jobs.loading import stored_result
from tallgrass.engine.results.fields import Result
from tallgrass.errors import ConvergenceWarning, InputError, StorageFault, StoreError
from tallgrass.store.job import Location, open_folder, require_manifest
from tallgrass.store.listing import Listing
from tallgrass.store.manifest import manifest_or_backup
from tallgrass.store.remote import RemotePath, as_path, each_at_once
from tallgrass.store.status import folders_under, read_status


def load(out: Location) -> Any:
    """Open the result in a job folder. Of a sampling job that has not ended, the finished draws.

    Args:
        out: The job folder.
    """
    return stored_result(out)._value()


def export(
    out: Location | Result,
    path: Location,
    *,
    fields: Sequence[str] | None = None,
    id: Sequence[str] | None = None,
    overwrite: bool = False,
) -> None:
    """Write scores, fitted values, ranks or draws to a file.

    It may be Parquet, CSV, Zarr, .npy or NetCDF (.nc). For a PCA of an .h5ad file, it may be a copy of that.

    Args:
        out: The job folder; in Python, also a result.
        path: The file to write. Its ending gives the format.
        fields: What to write. By default, the fields with a value for each row, node or draw.
        id: Columns of the input to put beside them.
        overwrite: Replace the file if it exists.
    """
    from tallgrass.output.export import export
    from tallgrass.output.row_keys import list_ids

    result = _result(out)
    export(result, path, fields, list_ids(id), overwrite)
    if warning := result._full_warning():
        warnings.warn(
            f"{path} holds a result that did not converge. {warning}", ConvergenceWarning, stacklevel=2
        )


def report(out: Location | Result, *, output: Location = "report.html", overwrite: bool = False) -> None:
    """Write a result's verdict, call, pictures and tables as one HTML page, or why its job failed.

    Args:
        out: The job folder; in Python, also a result.
        output: The file to write.
        overwrite: Replace the file if it exists.
    """
    from tallgrass.output.report import report

    if isinstance(out, Result):
        return report(out, out._call, None, type(out).__name__, output, overwrite)
    folder = open_folder(out)
    manifest, status = require_manifest(folder), read_status(folder)
    try:
        result = stored_result(out)
    except StoreError:
        if manifest.result is not None:
            raise
        result = None
    # Older formats have only these.
    known = {"operation": manifest.request.operation, "input": (manifest.request.input or {}).get("label")}
    call = manifest.call or {name: each for name, each in known.items() if each}
    return report(result, call, status, PurePath(str(out)).name, output, overwrite)


def _result(out: Location | Result) -> Result:
    return out if isinstance(out, Result) else stored_result(out)


if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("out", "operation", "state", "started", "seconds", "bytes")


def jobs(folder: Location = ".") -> "pd.DataFrame":
    """A frame of the jobs under a folder, with out, operation, state, started, seconds and bytes.

    Args:
        folder: A path or an S3 URL. Its subfolders are searched too.
    """
    import pandas as pd

    frame = pd.DataFrame(listed(folder), columns=list(COLUMNS))
    frame["started"] = pd.to_datetime(frame["started"].astype(float), unit="s", utc=True)
    return frame.astype({"seconds": float, "bytes": "int64"})


def listed(folder: Location) -> list[dict[str, Any]]:
    root = as_path(folder)
    if not root.is_dir():
        raise InputError(f"{root} is no folder. Give the one that holds the jobs' folders.")
    rows = each_at_once(isinstance(root, RemotePath), _row, list(folders_under(root)))
    return sorted(filter(None, rows), key=lambda row: (row["started"] or math.inf, row["out"]))


def _row(out: str) -> dict[str, Any] | None:
    folder = open_folder(out)
    try:
        if manifest_or_backup(folder) is None:
            return None
        status = read_status(folder)
        facts = status.operation, status.state, status.started, status.seconds
    except StorageFault:
        raise
    except StoreError:
        facts = "", "unreadable", None, 0.0  # type: ignore[assignment]
    return dict(zip(COLUMNS, (out, *facts, Listing.of(as_path(out)).size), strict=True))
