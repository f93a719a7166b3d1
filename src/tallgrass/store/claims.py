"""The notes in a job folder that say who is working on it, and how each attempt ended.

An attempt is one call or one submission. A submission may claim the folder several times, as workers die.
"""

import json
import socket
import time
import uuid
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from tallgrass.display.curves import brief
from tallgrass.store.folder import WORK, Folder
from tallgrass.store.history import History
from tallgrass.store.migrations import upgrade_activity

OWNERS = f"{WORK}/owners"
SUBMISSIONS = f"{WORK}/submissions"
WAITS = f"{WORK}/waits"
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
    """`done` of the step's `total` tasks at `rate` a second, and the latest convergence figures."""

    step: str = ""
    done: int = 0
    total: int = 0
    rate: float = 0.0
    task_bytes: float = 0.0
    figures: dict[str, float] = field(default_factory=dict)
    history: History = field(default_factory=History)

    @property
    def seconds_left(self) -> float | None:
        """In this step. How many more follow depends on convergence."""
        return (self.total - self.done) / self.rate if self.rate else None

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


@dataclass(frozen=True)
class Claim:
    """`after` has the folders of the jobs that a submission is still waiting for."""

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

    @property
    def alive(self) -> bool:
        if self.state != "running" or time.time() - self.beat > LAPSE_SECONDS:
            return False
        if self.machine != this_machine():
            return True
        # On the same machine there is no need to wait for the heartbeat to lapse.
        try:
            return bool(psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return False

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
    """The last submission that had to wait for other jobs. It may never have come to claim the folder."""
    attempt = max(folder.names(WAITS), default=None)
    return None if attempt is None else _read_claim(folder, f"{WAITS}/{attempt}", 0)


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
