"""The part of a submission on the scheduler: it holds the driver, and says so in the job folder."""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tallgrass.engine.executors.board import Row, post, posted
from tallgrass.errors import TallgrassError
from tallgrass.store.claims import (
    BEAT_SECONDS,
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
_MOST_DEATHS = 100
_ARRIVAL_SECONDS = 600

_keepers: set[asyncio.Task[None]] = set()


async def adopt(key: str, folder: Folder, row: Row, dask_scheduler: Any) -> None:
    """Runs on the scheduler. Once it returns, the task no longer depends on its submitter."""
    async with asyncio.timeout(_ARRIVAL_SECONDS):
        while key not in dask_scheduler.tasks:
            await asyncio.sleep(0.01)
    dask_scheduler.client_desires_keys([key], KEEPER)
    waiting = replace(row, client=KEEPER, activity=Activity("waiting for a worker"))
    keeper = asyncio.create_task(_keep(key, folder, waiting, dask_scheduler))
    _keepers.add(keeper)
    keeper.add_done_callback(_keepers.discard)


async def _keep(key: str, folder: Folder, waiting: Row, scheduler: Any) -> None:
    task, attempt = scheduler.tasks[key], waiting.attempt
    deaths, ending = 0, None
    try:
        while ending is None:
            shown = posted(attempt, scheduler)
            if shown is None or shown.client not in scheduler.clients or shown.state == "interrupted":
                post(waiting, scheduler)
            # Dask gives a task up after three deaths, which a job of many hours may well see.
            if task.suspicious and deaths < _MOST_DEATHS:
                deaths, task.suspicious = deaths + task.suspicious, 0
            if task.state == "memory":
                return
            if task.state == "erred":
                ending = Ending(
                    "failed", f"The job's driver failed: {task.exception_text}\n{task.traceback_text}"
                )
                await _aside(end_attempt, folder, attempt, ending)
            else:
                ending = await _aside(_beat, folder, attempt)
                await asyncio.sleep(0 if ending else BEAT_SECONDS)
        post(replace(posted(attempt, scheduler) or waiting, state=ending.state), scheduler)
    finally:
        scheduler.client_releases_keys([key], KEEPER)
        await _aside(folder.remove, f"{SUBMISSIONS}/{attempt}")


def _beat(folder: Folder, attempt: str) -> Ending | None:
    claim = Claim(0, attempt, this_machine(), os.getpid(), time.time())
    folder.post(f"{SUBMISSIONS}/{attempt}", claim.to_bytes())
    return read_ending(folder, attempt)


async def _aside(function: Any, *args: object) -> Any:
    """Off the scheduler's loop. The job goes on where the scheduler can't reach the folder."""
    with suppress(TallgrassError):
        return await asyncio.to_thread(function, *args)
    return None
