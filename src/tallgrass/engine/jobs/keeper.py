"""The part of a submission on the scheduler. It holds the driver, and says so in the job folder.

A driver that needs other jobs asks for a resource that no worker has, until they have ended.
"""

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tallgrass.engine.dashboard import board
from tallgrass.engine.dashboard.pages import post
from tallgrass.engine.executors.standing import MOST_KILLS, shortage_under
from tallgrass.engine.executors.turns import forgive
from tallgrass.engine.jobs.following import unended
from tallgrass.errors import JobError, StoreError, TallgrassError
from tallgrass.store.claims import (
    BEAT_SECONDS,
    LIVE,
    SUBMISSIONS,
    Activity,
    Claim,
    Ending,
    end_attempt,
    read_ending,
    this_machine,
)
from tallgrass.store.folder import Folder

KEEPER = "tallgrass-keeper"
HELD_BACK = {"tallgrass-inputs": 1}
_ARRIVAL_SECONDS = 600
_GLANCE_SECONDS = 0.1

_keepers: set[asyncio.Task[None]] = set()
# Storage that is away holds a thread for minutes, so these are not the scheduler's own.
_threads = ThreadPoolExecutor(64, "tallgrass-keeper")


async def adopt(key: str, folder: Folder, row: board.Row, dask_scheduler: Any) -> None:
    """Runs on the scheduler. Once it returns, the task no longer depends on its submitter."""
    async with asyncio.timeout(_ARRIVAL_SECONDS):
        while key not in dask_scheduler.tasks:
            await asyncio.sleep(0.01)
    dask_scheduler.client_desires_keys([key], KEEPER)
    keeper = _Keeper(dask_scheduler, key, folder, replace(row, client=KEEPER))
    _keepers.add(keeping := asyncio.create_task(keeper.keep()))
    keeping.add_done_callback(_keepers.discard)


class _Keeper:
    def __init__(self, scheduler: Any, key: str, folder: Folder, row: board.Row) -> None:
        self._scheduler, self._task, self._folder, self._row = scheduler, scheduler.tasks[key], folder, row
        self._reached: deque[object] = deque(maxlen=100)
        self._kills_forgiven = 0
        self._show()

    async def keep(self) -> None:
        scheduler, task, folder, attempt = self._scheduler, self._task, self._folder, self._row.attempt
        ending = None
        try:
            while ending is None and task.state != "memory":
                if ending := await self._fault():
                    await _aside(end_attempt, folder, attempt, ending)
                else:
                    self._show()
                    ending = await _aside(_beat, folder, attempt, self._row.after)
                    await (asyncio.sleep(0) if ending else self._rest())
            ending = ending or await _aside(read_ending, folder, attempt)
        finally:
            # A driver that failed early has not reported, and jobs wait for one that is shown as live.
            shown = board.row_of(attempt, scheduler) or self._row
            if ending or shown.state in LIVE:
                ending = ending or Ending("interrupted")
                post(replace(shown, state=ending.state, error=ending.error), scheduler)
            scheduler.client_releases_keys([task.key], KEEPER)
            await _aside(folder.remove, f"{SUBMISSIONS}/{attempt}")

    async def _fault(self) -> Ending | None:
        task = self._task
        if self._row.after:
            try:
                await self._look_at_inputs()
            except JobError as error:
                return Ending("failed", str(error))
            return None
        if task.state == "erred":
            return Ending("failed", f"The job's driver failed: {task.exception_text}\n{task.traceback_text}")
        shortage, shown = (
            shortage_under(self._row.attempt, self._scheduler),
            board.row_of(self._row.attempt, self._scheduler),
        )
        # A job that gets further may lose any number of workers.
        if shown and shown.client != KEEPER and (progress := _progress(shown.activity)) not in self._reached:
            self._reached.append(progress)
            self._kills_forgiven = shortage.kills
            forgive(task, self._scheduler)
        # A driver that has begun notices a stall by itself, and may be what fills the worker for now.
        has_begun = task.processing_on is not None and task in task.processing_on.long_running
        is_short = (
            shortage.is_stalled and not has_begun
        ) or shortage.kills - self._kills_forgiven >= MOST_KILLS
        return Ending("failed", str(shortage)) if is_short else None

    async def _look_at_inputs(self) -> None:
        here = self._live_inputs()
        try:
            others = [each for each in self._row.after if each not in here]
            after = [*here, *await asyncio.wrap_future(_threads.submit(unended, others))]
        except (StoreError, ValueError):
            after = here  # What the scheduler can't read, the driver waits for.
        self._row = replace(self._row, after=after)
        if not after:
            self._task.resource_restrictions = None
            if self._task.state == "no-worker":
                self._scheduler.transitions({self._task.key: "processing"}, f"inputs-{time.time()}")

    def _live_inputs(self) -> list[str]:
        return [each for each in self._row.after if board.is_live(each, self._scheduler)]

    def _show(self) -> None:
        """Unless a driver reports for itself."""
        shown = board.row_of(self._row.attempt, self._scheduler)
        if shown is None or shown.client == KEEPER or shown.state == "interrupted":
            history = (shown or self._row).activity.history
            activity = Activity("waiting for a worker", history=history)
            post(
                replace(self._row, state="waiting" if self._row.after else "running", activity=activity),
                self._scheduler,
            )

    async def _rest(self) -> None:
        """Until the next beat, or until an input ends."""
        live = self._live_inputs()
        for _ in range(round(BEAT_SECONDS / _GLANCE_SECONDS) if live else 1):
            await asyncio.sleep(_GLANCE_SECONDS if live else BEAT_SECONDS)
            if live and not board.is_live(live[0], self._scheduler):
                return


def _progress(activity: Activity) -> object:
    return activity.step, activity.done, repr(activity.figures)


def _beat(folder: Folder, attempt: str, after: list[str]) -> Ending | None:
    claim = Claim(0, attempt, this_machine(), os.getpid(), time.time(), after=after)
    folder.post(f"{SUBMISSIONS}/{attempt}", claim.to_bytes())
    return read_ending(folder, attempt)


async def _aside(function: Callable[..., Any], *args: object) -> Any:
    """Off the scheduler's loop. The job goes on where the scheduler can't reach the folder."""
    with suppress(TallgrassError):
        return await asyncio.wrap_future(_threads.submit(function, *args))
    return None
