"""Commands on job folders."""

import time
from datetime import UTC, datetime
from json import dumps
from typing import Any

from dask.utils import format_bytes

from tallgrass.api.jobs import Job
from tallgrass.api.loading import listed
from tallgrass.cli import exits
from tallgrass.cli.output import exit_status, print_result, renewed
from tallgrass.display.tables import TextTable, cell_text, render
from tallgrass.display.times import clock, moment
from tallgrass.engine.jobs.dependencies import StatusReader
from tallgrass.engine.jobs.loading import stored_result
from tallgrass.store.attempts import LIVE
from tallgrass.store.job import open_folder

_WATCH_SECONDS = 1.0


def show(out: str, *, json: bool = False) -> int:
    """Print the result in a job folder.

    Args:
        out: The job folder.
        json: Print the result as JSON.
    """
    print_result(stored_result(out), json=json)
    return exits.DONE


def status(out: str, *, json: bool = False, watch: bool = False) -> int:
    """Tell a job's state, how far it has come, and the time that each step has taken.

    Args:
        out: The job folder.
        json: Print the status as JSON.
        watch: Keep showing it until the job has ended.
    """
    if not watch:
        print_result(Job(out).status(), json=json)
        return exits.DONE
    job = StatusReader(open_folder(out))
    with renewed(not json) as show:
        while True:
            show(dumps(job.status.to_dict()) if json else repr(job.status))
            if not job.is_live:
                return exits.DONE
            time.sleep(_WATCH_SECONDS)
            job.read()


def jobs(folder: str = ".", *, json: bool = False, watch: bool = False) -> int:
    """List the jobs under a folder, the earliest first.

    Args:
        folder: A path or an S3 URL. Its subfolders are searched too.
        json: Print the list as JSON.
        watch: Keep showing it until no job is waiting or running.
    """
    with renewed(watch and not json) as show:
        while True:
            rows = listed(folder)
            show(dumps(list(map(_for_json, rows))) if json else _as_table(folder, rows))
            if not (watch and any(row["state"] in LIVE for row in rows)):
                return exits.DONE
            time.sleep(2 * _WATCH_SECONDS)


def _for_json(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"started": row["started"] and datetime.fromtimestamp(row["started"], UTC).isoformat()}


def _as_table(folder: str, rows: list[dict[str, Any]]) -> str:
    root = open_folder(folder).location
    cells = [
        [
            row["out"].removeprefix(f"{root}/"),
            row["operation"],
            row["state"],
            moment(row["started"]) if row["started"] else "",
            clock(row["seconds"]) if row["seconds"] else "",
            format_bytes(row["bytes"]),
        ]
        for row in rows
    ]
    header = ["out", "operation", "state", "started", "time", "size"]
    title = f"{len(rows):,} job{'s' * (len(rows) != 1)} in {cell_text(root)}"
    return render(title, [TextTable(header, cells, whole=True)], None).rstrip()


def wait(out: str, *, timeout: float | None = None, json: bool = False) -> int:
    """Wait for a job, then print its result and exit as its own command would have.

    Args:
        out: The job folder.
        timeout: Give up after this many seconds. The job goes on.
        json: Print the result as JSON.
    """
    result = Job(out)._wait(timeout, None)
    print_result(result, json=json)
    return exit_status(result)


def cancel(out: str, *, json: bool = False) -> int:
    """Stop a job. Finished work is kept, and the same command resumes it.

    Args:
        out: The job folder.
        json: Print the status as JSON.
    """
    Job(out).cancel()
    return status(out, json=json)


def verify(out: str, *, cluster: str | None = None, json: bool = False) -> int:
    """Check every stored chunk against its checksum, and name those that are damaged.

    Args:
        out: The job folder, or a store that ingest wrote.
        cluster: Read on this cluster, not in this process.
        json: Print the findings as JSON.
    """
    damage = Job(out).verify(client=cluster)
    if json:
        print(dumps({"whole": not damage, "damage": damage}))
    else:
        print(
            *damage, "To repair it, run the job's command again." if damage else f"{out} is whole.", sep="\n"
        )
    return exits.FAILED if damage else exits.DONE
