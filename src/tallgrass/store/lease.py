"""One owner at a time: numbered claims on a job folder, the highest kept alive by a heartbeat.

The lease only saves work from being done twice. Safety comes from the fence, which stops an
owner that was taken for dead from writing.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tallgrass.errors import JobCancelled, TallgrassError
from tallgrass.store.attempts import (
    BEAT_SECONDS,
    OWNERS,
    Activity,
    Claim,
    Command,
    History,
    State,
    latest_claim,
    read_ending,
    this_machine,
)
from tallgrass.store.folder import Folder, SupersededError


class Lease:
    """The right to write a job folder, through `folder`. `stopped` says why the owner must stop."""

    def __init__(self, folder: Folder, claim: Claim) -> None:
        self.folder = folder.fenced()
        self.activity = claim.activity
        self.stopped: TallgrassError | None = None
        self._claim = claim
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, name="tallgrass-heartbeat", daemon=True)
        self._heart.start()

    @classmethod
    def acquire(
        cls, folder: Folder, attempt: str, waiting: Callable[[Claim], None], command: Command | None = None
    ) -> "Lease":
        """Claim the folder, calling `waiting` again and again while another attempt lives."""
        while True:
            require_wanted(folder, attempt)
            last = latest_claim(folder)
            # A submission is started again only once its scheduler has given up on the earlier worker.
            if last is not None and last.alive and last.attempt != attempt:
                waiting(last)
                time.sleep(BEAT_SECONDS / 4)
                continue
            number = 1 if last is None else last.number + 1
            activity = Activity("starting", history=last.activity.history if last else History())
            claim = Claim(
                number, attempt, this_machine(), os.getpid(), time.time(), activity=activity, command=command
            )
            if folder.create(f"{OWNERS}/{number}", claim.to_bytes()):
                return cls(folder, claim)

    def release(self, state: State, error: str | None = None) -> None:
        if self._released.is_set():
            return
        self._released.set()
        self._heart.join()
        self._claim = replace(self._claim, state=state, error=error)
        # If this can't be written, the heartbeat's lapse tells the next owner.
        with suppress(TallgrassError):
            self.folder.revoke()
            self._beat()

    def _beat(self) -> None:
        claim = replace(self._claim, beat=time.time(), activity=self.activity)
        self.folder.post(f"{OWNERS}/{claim.number}", claim.to_bytes())

    def _keep_beating(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            try:
                self.folder.require_fence()
                self._beat()
                require_wanted(self.folder, self._claim.attempt)
            except (SupersededError, JobCancelled) as error:
                self.stopped = error
            except TallgrassError:
                continue  # The job's own writes report a fault that lasts.


def require_wanted(folder: Folder, attempt: str) -> None:
    if read_ending(folder, attempt) is not None:
        raise JobCancelled(
            f"The job in {folder.location} was cancelled. "
            "Finished work is kept, and the same command resumes."
        )
