"""Finding job folders, and how each job stands, told from its folder alone."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from tallgrass.display.curves import sparkline
from tallgrass.display.tables import TextTable, render
from tallgrass.display.times import clock, moment, roughly
from tallgrass.errors import StoreError
from tallgrass.store.attempts import (
    ENDINGS,
    Activity,
    Claim,
    Ending,
    History,
    State,
    end_attempt,
    find_cause,
    latest_claim,
    latest_wait,
    read_ending,
    submissions,
)
from tallgrass.store.folder import Folder
from tallgrass.store.job import open_folder, require_manifest
from tallgrass.store.listing import ZARR_MARKS
from tallgrass.store.manifest import ROOT, Manifest, manifest_or_backup, staged_manifests
from tallgrass.store.records import Json, plain
from tallgrass.store.remote import AnyPath, RemotePath, as_path

# An owner that has been silent for this long is not waited for.
_SILENT_SECONDS = 600
_ADVICE = {
    "interrupted": "Nobody is working on it. The same command resumes it.",
    "cancelled": "Finished work is kept, and the same command resumes it.",
}


@dataclass(frozen=True, repr=False)
class Status:
    """`done` of the `total` tasks of the job's latest `step`. `seconds_left` are the whole job's, if known.

    A failed job has its `cause` in one sentence, with which its `error` begins.
    `waiting_for` has the folders of the jobs that it needs and that have not ended. `started` is in seconds
    since 1970, and `seconds` is the time that it has worked. `steps` and `curves` are those of `History`.
    """

    state: State
    operation: str
    step: str
    done: int
    total: int
    throughput: str
    seconds_left: float | None
    figures: dict[str, float]
    error: str | None
    waiting_for: list[str] = field(default_factory=list)
    started: float | None = None
    seconds: float = 0.0
    verdict: str = ""
    steps: dict[str, list[float]] = field(default_factory=dict)
    curves: dict[str, list[list[float]]] = field(default_factory=dict)
    goal: str = ""

    @property
    def cause(self) -> str | None:
        return self.error and find_cause(self.error)

    def to_dict(self) -> dict[str, Json]:
        return dict(plain(asdict(self) | {"cause": self.cause}))

    def explain(self) -> str:
        """Its state, as a sentence."""
        if self.state == "failed":
            return f"The job failed: {self.cause}"
        return f"The job is {self.state}. {_ADVICE.get(self.state, '')}".strip()

    def __repr__(self) -> str:
        rows: list[list[object]] = [["waiting for", each] for each in self.waiting_for]
        if self.state not in ("waiting", "done", "failed") and self.step:
            rows.append(["step", self.step])
            rows += [["tasks", f"{self.done:,} of {self.total:,}"]] if self.total else []
            rows += [["throughput", self.throughput]] if self.throughput else []
            rows += [["goal", self.goal]] if self.goal else []
            rows += [["left", roughly(self.seconds_left)]] if self.seconds_left else []
        rows += [["started", moment(self.started)]] if self.started else []
        rows += [["time", clock(self.seconds)]] if self.seconds else []
        rows += [[name, value] for name, value in self.figures.items()]
        steps = [[name, int(times), clock(seconds)] for name, (times, seconds) in self.steps.items()]
        curves = [[title, sparkline(points)] for title, points in self.curves.items() if points[1:]]
        tables = [TextTable(None, rows), TextTable(["step", "times", "time"], steps), TextTable(None, curves)]
        text = render(f"{self.operation}: {self.state}", tables, _ADVICE.get(self.state) or self.verdict)
        return "\n\n".join(part.rstrip() for part in (text, self.error) if part)


def read_status(folder: Folder) -> Status:
    # In the order in which they end, so that a job that finishes meanwhile is not taken for dead.
    submitted = _live_submissions(folder)
    claim = latest_claim(folder)
    manifest = require_manifest(folder, manifest_or_backup)
    # A call that was refused has told its caller so. A submission can only tell its folder.
    staged = [
        each
        for each in staged_manifests(folder, manifest)
        if not each.replaceable or read_ending(folder, each.attempt)
    ]
    activity, ending, after = claim.activity if claim else Activity(), Ending("running"), []
    if claim is None or not claim.alive:
        if submitted:
            after = [] if not all(each.after for each in submitted) else submitted[-1].after
            step = "waiting for other jobs" if after else "waiting for a worker"
            activity = Activity(step, history=History() if after else replace(activity.history, verdict=""))
            ending = Ending("waiting" if after else "running")
        else:
            ending, has_waited = _last_ending(folder, claim)
            # Beside staged work, or a call that waited for new input, the published result counts only if
            # the latest call was content with it.
            if manifest.result is not None and (not (staged or has_waited) or ending.state == "done"):
                ending = Ending("done")
            elif ending.state == "done":
                ending = Ending("interrupted")
    running, history = ending.state == "running", activity.history
    return Status(
        ending.state,
        (staged[0] if staged and ending.state != "done" else manifest).request.operation,
        activity.step,
        activity.done,
        activity.total,
        activity.throughput if running else "",
        activity.seconds_left if running else None,
        activity.figures,
        ending.error,
        after,
        history.started,
        history.seconds,
        history.verdict if ending.state == "done" else "",
        history.steps,
        history.curves,
        activity.goal,
    )


def cancel(folder: Folder) -> bool:
    """Ask every attempt that may be at work to stop. Gives whether there was any.

    A silent heartbeat is no proof of an end: its process may be frozen, or its clock behind.
    """
    require_manifest(folder, manifest_or_backup)
    claims = [*_live_submissions(folder), latest_claim(folder)]
    working = [
        each for each in claims if each and not each.has_ended and time.time() - each.beat < _SILENT_SECONDS
    ]
    for claim in working:
        end_attempt(folder, claim.attempt, Ending("cancelled"))
    return bool(working)


def _live_submissions(folder: Folder) -> list[Claim]:
    return [each for each in submissions(folder) if each.alive and read_ending(folder, each.attempt) is None]


def _last_ending(folder: Folder, claim: Claim | None) -> tuple[Ending, bool]:
    """Of the latest attempt, and whether that had to wait for other jobs."""
    claimed, waited = (each.attempt if each else "" for each in (claim, latest_wait(folder)))
    attempt = max([claimed, waited, *folder.names(ENDINGS)])
    ending = read_ending(folder, attempt) if attempt else None
    if ending is None and claim is not None and attempt == claimed:
        ending = Ending(claim.state, claim.error)
    ending = ending if ending and ending.state != "running" else Ending("interrupted")
    return ending, bool(waited) and attempt == waited


# An array lies in its job's folder, or in a group there.
_DEEPEST = 2


def folders_under(root: AnyPath) -> Iterator[str]:
    """Each Zarr store's, which may be a job's. What lies within a store is not looked at."""
    if (root / ROOT).is_file():
        yield open_folder(root).location
    elif not any((root / mark).is_file() for mark in ZARR_MARKS):
        for inner in sorted(_folders_in(root), key=str):
            yield from folders_under(inner)


def job_around(path: AnyPath) -> tuple[str, Manifest, str] | None:
    """The job's folder, its manifest, and the path from there."""
    location = str(path if isinstance(path, RemotePath) else path.resolve())
    if "://" in location and not location.startswith("s3://"):
        return None
    parts = location.split("/")
    for depth in range(min(_DEEPEST + 1, len(parts) - 1 - isinstance(path, RemotePath))):
        # A folder above may well be closed to this user.
        with suppress(StoreError, OSError):
            folder = open_folder(as_path("/".join(parts[: len(parts) - depth])))
            if manifest := manifest_or_backup(folder):
                return folder.location, manifest, "/".join(parts[len(parts) - depth :])
    return None


def _folders_in(root: AnyPath) -> list[AnyPath]:
    if isinstance(root, RemotePath):
        return [*root.folders()]
    with suppress(PermissionError, FileNotFoundError), os.scandir(root) as entries:
        return [Path(each.path) for each in entries if each.is_dir(follow_symlinks=False)]
    return []
