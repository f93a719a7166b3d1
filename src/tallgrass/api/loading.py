"""`load`, `export` and `report`."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from tallgrass.engine.jobs.loading import stored_result
from tallgrass.store.job import Location
from tallgrass.store.results import Result


def load(out: Location) -> Any:
    """Open the result in a job folder. Of a sampling job that has not ended, the finished draws.

    Args:
        out: The job folder.
    """
    return stored_result(out)._delivered()


def export(
    out: Location | Result,
    path: Location,
    *,
    fields: Sequence[str] | None = None,
    id: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write scores, fitted values, ranks or draws to a file.

    It may be Parquet, CSV, Zarr, .npy or NetCDF (.nc). For a PCA of an .h5ad file, it may be a copy of that.

    Args:
        out: The job folder; in Python, also a result.
        path: The file to write. Its ending gives the format.
        fields: What to write. By default, the fields with a value for each row, node or draw.
        id: A column of the input to put beside them.
        overwrite: Replace the file if it exists.
    """
    from tallgrass.output.export import export

    export(_result(out), path, fields, id, overwrite)


def report(out: Location | Result, *, output: Location = "report.html", overwrite: bool = False) -> None:
    """Write a result's verdict, pictures and tables as one HTML page.

    Args:
        out: The job folder; in Python, also a result.
        output: The file to write.
        overwrite: Replace the file if it exists.
    """
    from tallgrass.output.report import report

    result = _result(out)
    report(result, type(out).__name__ if out is result else PurePath(str(out)).name, output, overwrite)


def _result(out: Location | Result) -> Result:
    return out if isinstance(out, Result) else stored_result(out)
