"""One owner at a time: numbered claims on a job folder, the highest kept alive by a heartbeat.

The lease only saves work from being done twice. Safety comes from the fence, which stops an
owner that was taken for dead from writing.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

import psutil

from tallgrass.errors import StoreError, TallgrassError
from tallgrass.store.folder import WORK, Folder, SupersededError

OWNERS = f"{WORK}/owners"
BEAT_SECONDS = 1.0
LAPSE_SECONDS = 15.0

State = Literal["running", "done", "failed", "cancelled", "interrupted"]


@dataclass(frozen=True)
class Activity:
    """What the owner is doing: `done` of the step's `total` tasks, and the latest convergence figures."""

    step: str = ""
    done: int = 0
    total: int = 0
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Claim:
    number: int
    machine: str
    pid: int
    beat: float
    state: State = "running"
    error: str | None = None
    activity: Activity = field(default_factory=Activity)

    @property
    def alive(self) -> bool:
        if self.state != "running" or time.time() - self.beat > LAPSE_SECONDS:
            return False
        if self.machine != _machine():
            return True
        # On the same machine there is no need to wait for the heartbeat to lapse.
        try:
            return bool(psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return False

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()


def latest_claim(folder: Folder) -> Claim | None:
    number = max((int(name) for name in folder.names(OWNERS) if name.isdecimal()), default=None)
    if number is None:
        return None
    try:
        stored = json.loads(folder.read(f"{OWNERS}/{number}") or b"")
        return Claim(**{**stored, "number": number, "activity": Activity(**stored["activity"])})
    except (ValueError, KeyError, TypeError):
        return Claim(number, machine="", pid=0, beat=0.0, state="interrupted")


class Lease:
    """The right to write a job folder, through `folder`. `stopped` says why the owner must stop."""

    def __init__(self, folder: Folder, claim: Claim) -> None:
        self.folder = folder.fenced()
        self.activity = Activity()
        self.stopped: TallgrassError | None = None
        self._claim = claim
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, name="tallgrass-heartbeat", daemon=True)
        self._heart.start()

    @classmethod
    def acquire(cls, folder: Folder, waiting: Callable[[Claim], None]) -> "Lease":
        """Claim the folder, calling `waiting` again and again while another owner lives."""
        while True:
            last = latest_claim(folder)
            if last is not None and last.alive:
                waiting(last)
                time.sleep(BEAT_SECONDS / 4)
                continue
            claim = Claim(1 if last is None else last.number + 1, _machine(), os.getpid(), time.time())
            if folder.create(f"{OWNERS}/{claim.number}", claim.to_bytes()):
                return cls(folder, claim)

    def release(self, state: State, error: str | None = None) -> None:
        self._released.set()
        self._heart.join()
        self._claim = replace(self._claim, state=state, error=error)
        # If this can't be written, the heartbeat's lapse tells the next owner.
        with suppress(StoreError):
            self._beat()
        self.folder.revoke()

    def _beat(self) -> None:
        claim = replace(self._claim, beat=time.time(), activity=self.activity)
        self.folder.write(f"{OWNERS}/{claim.number}", [claim.to_bytes()])

    def _keep_beating(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            try:
                self._beat()
            except SupersededError as error:
                self.stopped = error
            except StoreError:
                continue  # The job's own writes report a fault that lasts.


def _machine() -> str:
    """A name for the space in which this process's id means something."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else ''}".strip()
