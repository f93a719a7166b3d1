"""`jobs`: the jobs under a folder, as a table."""

import math
from typing import TYPE_CHECKING, Any

from tallgrass.errors import InputError, StorageFault, StoreError
from tallgrass.store.finding import folders_under
from tallgrass.store.job import Location, open_folder
from tallgrass.store.listing import Listing
from tallgrass.store.manifest import manifest_or_spare
from tallgrass.store.remote import RemotePath, as_path, each_at_once
from tallgrass.store.status import read_status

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
        if manifest_or_spare(folder) is None:
            return None
        status = read_status(folder)
        facts = status.operation, status.state, status.started, status.seconds
    except StorageFault:
        raise
    except StoreError:
        facts = "", "unreadable", None, 0.0  # type: ignore[assignment]
    return dict(zip(COLUMNS, (out, *facts, Listing.of(as_path(out)).size), strict=True))
