"""The notes in a job folder that say who is working on it, and how each attempt ended.

An attempt is one call or one submission. A submission may claim the folder several times, as workers die.
"""

import json
import math
import os
import socket
import time
import uuid
from bisect import bisect_left
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, Self

import psutil

from tallgrass.display.curves import brief
from tallgrass.store.folder import WORK, Folder
from tallgrass.store.migrations import OLD_WAITS, upgrade_activity

_MOST_POINTS = 200
_MOST_NAMES = 100


@dataclass(frozen=True)
class History:
    """Of the job with the id `job`.

    `steps` has how often each was taken, and its seconds. `curves` has points, under titles such as
    "residual by pass", and `goals` the values that some of those are to reach.
    """

    job: str = ""
    started: float | None = None
    steps: dict[str, list[float]] = field(default_factory=dict)
    curves: dict[str, list[list[float]]] = field(default_factory=dict)
    verdict: str = ""
    goals: dict[str, float] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.steps.values())

    def with_step(self, name: str, times: int, seconds: float) -> Self:
        name = name if name in self.steps or len(self.steps) < _MOST_NAMES else "other steps"
        before = self.steps.get(name, [0, 0.0])
        return replace(self, steps=self.steps | {name: [before[0] + times, before[1] + seconds]})

    def with_point(self, title: str, x: float | None, y: float) -> Self:
        """Without `x`, at the next whole number. Later points go, being those of work that is done again."""
        points = self.curves.get(title, [])
        if not math.isfinite(y) or (not points and len(self.curves) >= _MOST_NAMES):
            return self
        if x is None:
            x = points[-1][0] + 1 if points else 1
        points = [*points[: bisect_left(points, [x])], [x, y]]
        if len(points) > _MOST_POINTS:
            first, half = points[0][0], _MOST_POINTS // 2
            kept = {bisect_left(points, [first + (x - first) * at / half]) for at in range(half)}
            points = [points[at] for at in sorted(kept | {len(points) - 1})]
        return replace(self, curves=self.curves | {title: points})


OWNERS = f"{WORK}/owners"
SUBMISSIONS = f"{WORK}/submissions"
ENDINGS = f"{WORK}/endings"
BEAT_SECONDS = 1.0
LAPSE_SECONDS = 15.0

State = Literal["waiting", "running", "done", "failed", "cancelled", "interrupted"]
LIVE = ("waiting", "running")


class Command(NamedTuple):
    """The words after `tallgrass`, and the directory in which they were given."""

    words: list[str]
    directory: str


@dataclass(frozen=True)
class Activity:
    """`done` of the step's `total` tasks at `rate` a second, and the latest convergence figures.

    `share` and `seconds_left` are of the whole job, and None where they can't be told. `goal` says in words
    what it is to reach.
    """

    step: str = ""
    done: int = 0
    total: int = 0
    rate: float = 0.0
    task_bytes: float = 0.0
    figures: dict[str, float] = field(default_factory=dict)
    history: History = field(default_factory=History)
    goal: str = ""
    share: float | None = None
    seconds_left: float | None = None

    @property
    def place(self) -> tuple[object, ...]:
        """It changes as the job gets further."""
        return self.step, self.done, repr(self.figures)

    @property
    def throughput(self) -> str:
        if not self.rate:
            return ""
        return (
            f"{self.rate * self.task_bytes / 1e6:,.1f} MB/s"
            if self.task_bytes
            else f"{self.rate:,.1f} tasks/s"
        )

    @property
    def convergence(self) -> str:
        return ", ".join(f"{name} {brief(value)}" for name, value in self.figures.items())


@dataclass(frozen=True)
class Ending:
    state: State
    error: str | None = None


def find_cause(error: str) -> str:
    """The one sentence of a failure: its first line or, where only a traceback was stored, its last."""
    lines = error.strip().splitlines() or [""]
    return lines[-1 if lines[0].startswith("Traceback") else 0]


@dataclass(frozen=True)
class Claim:
    """The heartbeat of a folder's owner, or of a submission.

    `after` has the folders of the jobs that a submission is still waiting for. The record of one that
    `has_waited` stays when it has ended, since it may never have come to own the folder.
    """

    number: int
    attempt: str
    machine: str
    pid: int
    beat: float
    state: State = "running"
    error: str | None = None
    activity: Activity = field(default_factory=Activity)
    command: Command | None = None
    after: list[str] = field(default_factory=list)
    has_waited: bool = False

    @property
    def alive(self) -> bool:
        return time.time() - self.beat <= LAPSE_SECONDS and not self.has_ended

    @property
    def has_ended(self) -> bool:
        """For certain, and not only by the silence of its heartbeat."""
        if self.state != "running":
            return True
        if self.machine != this_machine():
            return False
        try:
            process = psutil.Process(self.pid)
            return bool(
                process.status() == psutil.STATUS_ZOMBIE or process.create_time() > self.beat + LAPSE_SECONDS
            )
        except psutil.NoSuchProcess:
            return True

    def from_this_process(self) -> "Claim":
        return replace(self, machine=this_machine(), pid=os.getpid(), beat=time.time())

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()


def new_attempt() -> str:
    """Attempts sort by the time that they began."""
    return f"{time.time_ns():x}{uuid.uuid4().hex[:16]}"


def time_of(attempt: str) -> float | None:
    return int(attempt[:-16], 16) / 1e9 if attempt[:-16] else None


@cache
def this_machine() -> str:
    """A name for the space in which this process's id means something."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else ''}".strip()


def latest_claim(folder: Folder) -> Claim | None:
    number = max((int(name) for name in folder.names(OWNERS) if name.isdecimal()), default=None)
    return None if number is None else _read_claim(folder, f"{OWNERS}/{number}", number)


def submissions(folder: Folder) -> list[Claim]:
    """Each is the heartbeat of a scheduler that holds the job, whether or not a worker has it yet."""
    return [_read_claim(folder, f"{SUBMISSIONS}/{name}", 0) for name in folder.names(SUBMISSIONS)]


def latest_wait(folder: Folder) -> Claim | None:
    """The last submission that had to wait for other jobs."""
    waited = [each for each in submissions(folder) if each.has_waited]
    waited = waited or [_read_claim(folder, f"{OLD_WAITS}/{name}", 0) for name in folder.names(OLD_WAITS)]
    return waited[-1] if waited else None


def post_submission(folder: Folder, record: Claim) -> None:
    folder.post(f"{SUBMISSIONS}/{record.attempt}", record.to_bytes())


def end_submission(folder: Folder, record: Claim) -> None:
    if record.has_waited:
        post_submission(folder, replace(record, state="interrupted", after=[]))
    else:
        folder.remove(f"{SUBMISSIONS}/{record.attempt}")


def is_latest(folder: Folder, attempt: str) -> bool:
    return (latest := _latest_call(folder)) is None or latest.attempt <= attempt


def supersede(folder: Folder, attempt: str) -> None:
    """Cancel the earlier submissions that are still waiting, which would later replace this attempt's job."""
    for each in submissions(folder):
        if each.after and each.attempt < attempt:
            end_attempt(folder, each.attempt, Ending("cancelled"))


def latest_command(folder: Folder) -> Command | None:
    return latest.command if (latest := _latest_call(folder)) else None


def _latest_call(folder: Folder) -> Claim | None:
    claims = [each for each in (latest_claim(folder), latest_wait(folder)) if each is not None]
    return max(claims, key=lambda each: each.attempt, default=None)


def read_ending(folder: Folder, attempt: str) -> Ending | None:
    data = folder.read(f"{ENDINGS}/{attempt}")
    try:
        return None if data is None else Ending(**json.loads(data))
    except (ValueError, TypeError):
        return Ending("interrupted")


def end_attempt(folder: Folder, attempt: str, ending: Ending) -> None:
    """The first ending stands."""
    folder.create(f"{ENDINGS}/{attempt}", json.dumps(asdict(ending)).encode())


def _read_claim(folder: Folder, key: str, number: int) -> Claim:
    try:
        stored = json.loads(folder.read(key) or b"")
        fields = upgrade_activity(stored["activity"], time_of(stored["attempt"]), stored["beat"])
        activity = Activity(**fields | {"history": History(**fields.get("history", {}))})
        command = Command(*stored["command"]) if stored.get("command") else None
        return Claim(**stored | {"number": number, "activity": activity, "command": command})
    except (ValueError, KeyError, TypeError, AttributeError):
        return Claim(number, attempt="", machine="", pid=0, beat=0.0, state="interrupted")
