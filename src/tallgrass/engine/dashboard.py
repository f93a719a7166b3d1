"""What a running job tells the dashboard's pages."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from tallgrass.cluster.pages import JobRow, post
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.progress import Callback, ending_after
from tallgrass.errors import ClusterLost
from tallgrass.store.attempts import Activity
from tallgrass.store.folder import Folder

_REPORT_SECONDS = 1.0


def describe_job(call: Call, attempt: str, folder: Folder | None) -> JobRow:
    return JobRow(attempt, folder.location if folder else None, call.name, call.description, call.priority)


@contextmanager
def show_on_dashboard(cluster: Any, row: JobRow, callback: Callback) -> Iterator[Callback]:
    """Gives a callback that also calls this one."""
    row, reported = replace(row, client=cluster.client.id), 0.0

    def report(activity: Activity) -> None:
        nonlocal row, reported
        callback(activity)
        row = replace(row, activity=activity)
        if time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            cluster.on_scheduler(post, row)

    error: BaseException | None = None
    try:
        yield report
    except BaseException as raised:
        error = raised
        raise
    finally:
        if not isinstance(error, ClusterLost):
            ending = ending_after(error)
            with suppress(ClusterLost):
                cluster.on_scheduler(post, replace(row, state=ending.state, error=ending.error))
