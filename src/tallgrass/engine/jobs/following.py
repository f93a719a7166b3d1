"""Waiting for jobs, by their folders alone."""

import time
from collections.abc import Iterable

from tallgrass.engine.executors.progress import progress_bar
from tallgrass.errors import JobCancelled, JobError, JobTimeout
from tallgrass.store.claims import BEAT_SECONDS, LIVE, Activity
from tallgrass.store.folder import Folder
from tallgrass.store.job import open_folder
from tallgrass.store.status import Status, read_status

POLL_SECONDS = 0.25
# Heartbeats come back a little later than the storage that they could not reach.
_GRACE_SECONDS = 5 * BEAT_SECONDS


class Follower:
    """Reads a job's status again and again, and does not take a pause in its heartbeats for its end."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._lapsed, self._was_live = folder, 0.0, False
        self.read()

    def read(self) -> None:
        self.status = read_status(self._folder)
        if self.status.state in LIVE:
            self._was_live, self._lapsed = True, 0.0
        elif self._was_live:
            self._lapsed = self._lapsed or time.monotonic()

    @property
    def goes_on(self) -> bool:
        is_spared = self._lapsed and time.monotonic() < self._lapsed + _GRACE_SECONDS
        return self.status.state in LIVE or (self.status.state == "interrupted" and bool(is_spared))


def wait_for(folder: Folder, timeout: float | None = None, progress: bool | None = None) -> None:
    """Raises `JobError` unless the job ends with a result."""
    began, job = time.monotonic(), Follower(folder)
    with progress_bar(job.status.operation, progress) as listener:
        while job.goes_on:
            status = job.status
            if timeout is not None and time.monotonic() - began >= timeout:
                doing = "waiting" if status.state == "waiting" else "running"
                raise JobTimeout(f"The job in {folder.location} is still {doing} after {timeout} s.")
            listener(Activity(status.step, status.done, status.total, figures=status.figures))
            time.sleep(POLL_SECONDS)
            job.read()
    if job.status.state != "done":
        kind = JobCancelled if job.status.state == "cancelled" else JobError
        raise kind(f"The job in {folder.location} has no result.\n{job.status}")


def unended(jobs: Iterable[str]) -> list[str]:
    """Those that may yet give a result, if someone resumes them. Raises `JobError` for one that gave none."""
    found = {out: read_status(open_folder(out)) for out in jobs}
    for out, status in found.items():
        if status.state in ("failed", "cancelled"):
            raise JobError(_without_input(out, status))
    return [out for out, status in found.items() if status.state != "done"]


def _without_input(out: str, status: Status) -> str:
    fate = "was cancelled" if status.state == "cancelled" else "failed"
    cause = f"\nIts error: {status.error.strip().splitlines()[-1]}" if status.error else ""
    return f"It needs the job in {out}, which {fate}. Submit that again, and then this one.{cause}"
