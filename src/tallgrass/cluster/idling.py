"""Closing a cluster that was started for one job, once nobody uses it."""

import asyncio
import time
from typing import Any

_watches: set[asyncio.Task[None]] = set()


async def close_when_idle(seconds: float, dask_scheduler: Any) -> None:
    """Runs on the scheduler. Dask's own timeout would take a caller that computes by itself for gone."""
    _watches.add(asyncio.create_task(_watch(seconds, dask_scheduler)))


async def _watch(seconds: float, scheduler: Any) -> None:
    used = time.monotonic()
    while time.monotonic() < used + seconds:
        await asyncio.sleep(min(1.0, seconds / 4))
        if scheduler.tasks or any(not name.startswith("Client-worker") for name in scheduler.client_comms):
            used = time.monotonic()
    await scheduler.close(reason="idle")
