"""Jobs that need other jobs: references to their results, and waiting for them by their folders alone."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from tallgrass.data.formats import by_suffix
from tallgrass.data.table import Table
from tallgrass.engine.jobs.loading import stored_result
from tallgrass.engine.progress import progress_bar
from tallgrass.engine.results.rows import origin_of, row_fields
from tallgrass.errors import InputError, JobCancelled, JobError, JobTimeout
from tallgrass.store.attempts import BEAT_SECONDS, LIVE, Activity
from tallgrass.store.folder import Folder
from tallgrass.store.job import open_folder, require_manifest
from tallgrass.store.manifest import Manifest, manifest_or_backup
from tallgrass.store.remote import as_path
from tallgrass.store.status import Status, job_around, read_status

POLL_SECONDS = 0.25
_NEEDS = "It needs the job in"
# Heartbeats come back a little later than the storage that they could not reach.
_GRACE_SECONDS = 5 * BEAT_SECONDS


class JobReference:
    """As an argument: the result of the job in a folder or, with a name, one of its fields."""

    def __init__(self, out: str, name: Any = None) -> None:
        self._out, self._name = out, name

    def __repr__(self) -> str:
        return f"Job({self._out!r})" + (f"[{self._name!r}]" if self._name is not None else "")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "it stands for a result to come. Pass it to an operation as it is, or wait with result()."
        )

    def _load(self, as_table: bool) -> Any:
        result = stored_result(self._out)
        if as_table and str(self._name) in origin_of(result).kept:
            return f"{self._out}/{self._name}"  # By its path it is read directly, as a command would.
        value = result._value()
        if self._name is None:
            return value
        with suppress(LookupError, TypeError):
            return value[self._name]
        if hasattr(value, str(self._name)):
            return getattr(value, self._name)
        names = [
            *(value if isinstance(value, Mapping) else getattr(value, "__dict__", ())),
            *row_fields(type(result)),
        ]
        known = ", ".join(str(each) for each in names if not str(each).startswith("_")) or "none"
        raise InputError(f'The result in {self._out} has no field "{self._name}". It has: {known}.')


def referenced_jobs(arguments: Mapping[str, Any]) -> list[str]:
    return [
        each._out for value in arguments.values() for each in members(value) if isinstance(each, JobReference)
    ]


def replace_references(value: Any, function: Callable[[JobReference], Any]) -> Any:
    """They may stand in a list, a tuple or a dict."""
    if not any(isinstance(each, JobReference) for each in members(value)):
        return value
    if isinstance(value, JobReference):
        return function(value)
    if isinstance(value, dict):
        return {key: replace_references(each, function) for key, each in value.items()}
    return type(value)(replace_references(each, function) for each in value)


def jobs_around(values: Iterable[Any]) -> list[str]:
    """The folders of the jobs that these paths and tables lie in."""
    given = [each for value in values for each in members(value)]
    paths = [
        *filter(_is_path, given),
        *(path for each in given if isinstance(each, Table) for path in each.locations),
    ]
    return list(dict.fromkeys(found[0] for found in map(_job_of, dict.fromkeys(paths)) if found))


def folders_of(after: Any) -> list[str]:
    """Of one or several jobs, each a `Job` or its folder."""
    jobs = [after] if isinstance(after, JobReference) or _is_path(after) else after or ()
    if not hasattr(jobs, "__iter__"):
        raise InputError(f"after takes jobs or their folders, not {after!r:.60}.")
    folders = [open_folder(each._out if isinstance(each, JobReference) else each) for each in jobs]
    for folder in folders:
        require_manifest(folder, manifest_or_backup)
    return [folder.location for folder in folders]


def open_unkept_field(data: Any) -> Any:
    """A path such as runs/pca/scores names a field, also where that was not kept. Other data stays."""
    if _is_path(data) and Path(data).name.isidentifier() and (found := _job_of(data)):
        out, manifest, name = found
        if name.isidentifier() and name not in manifest.arrays and not as_path(data).exists():
            return JobReference(out, name)._load(as_table=True)
    return data


def members(value: Any) -> Iterator[Any]:
    return iter(value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value])


def _job_of(location: Any) -> tuple[str, Manifest, str] | None:
    """A data file is in no job, and asking of each would cost requests."""
    with suppress(RuntimeError):  # A formula that begins with ~ is no home directory.
        if by_suffix(path := as_path(location)) in (None, "Zarr"):
            return job_around(path)
    return None


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value))


class StatusReader:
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
    def is_live(self) -> bool:
        is_spared = self._lapsed and time.monotonic() < self._lapsed + _GRACE_SECONDS
        return self.status.state in LIVE or (self.status.state == "interrupted" and bool(is_spared))


def wait_for(folder: Folder, timeout: float | None = None, progress: bool | None = None) -> None:
    """Raises `JobError` unless the job ends with a result."""
    began, job = time.monotonic(), StatusReader(folder)
    with progress_bar(job.status.operation, progress) as callback:
        while job.is_live:
            status = job.status
            if timeout is not None and time.monotonic() - began >= timeout:
                doing = "waiting" if status.state == "waiting" else "running"
                raise JobTimeout(f"The job in {folder.location} is still {doing} after {timeout} s.")
            callback(
                Activity(
                    status.step,
                    status.done,
                    status.total,
                    figures=status.figures,
                    goal=status.goal,
                    seconds_left=status.seconds_left,
                )
            )
            time.sleep(POLL_SECONDS)
            job.read()
    if job.status.state != "done":
        kind = JobCancelled if job.status.state == "cancelled" else JobError
        cause = f" {job.status.cause}" if job.status.cause else ""
        raise kind(f"The job in {folder.location} has no result.{cause}\n{job.status}")


def find_unended(jobs: Iterable[str]) -> dict[str, Status]:
    """Those that may yet give a result, if someone resumes them. Raises `JobError` for one that gave none."""
    found = {out: read_status(open_folder(out)) for out in jobs}
    for out, status in found.items():
        if status.state in ("failed", "cancelled"):
            raise JobError(f"{_explain_lack(out, status)}\nSubmit that again, and then those that need it.")
    return {out: status for out, status in found.items() if status.state != "done"}


def _explain_lack(out: str, status: Status) -> str:
    """However many jobs lie between, it names the one that went wrong."""
    if status.cause and status.cause.startswith(_NEEDS):
        return status.cause
    return f"{_NEEDS} {out}, which " + (f"failed: {status.cause}" if status.cause else "was cancelled.")
