"""A machine's workers. Those that were cut off from their scheduler join it again once they can."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import distributed
from distributed.core import rpc

_PATIENCE_SECONDS = 3600
_PROBE_SECONDS = 5


class Nanny(distributed.Nanny):
    """Dask ends a worker that has lost its connection, and its nanny with it."""

    was_dismissed = False

    def close_gracefully(self, reason: str = "nanny-close-gracefully") -> None:
        self.was_dismissed = reason.startswith(("scheduler-", "worker-close", "worker-lifetime"))
        super().close_gracefully(reason)


async def keep_joined(make: Callable[[], Nanny], scheduler_id: str) -> None:
    """Until the scheduler sends the worker away, has ended, or has been out of reach for an hour."""
    while True:
        nanny: Any = make()
        try:
            async with nanny:
                await nanny.finished()
        except (OSError, TimeoutError, RuntimeError):
            if await _identity(nanny) is not None:
                raise  # The fault is not the network's.
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (
            not nanny.was_dismissed
            and (found := await _identity(nanny)) is None
            and time.monotonic() < deadline
        ):
            await asyncio.sleep(1)
        if nanny.was_dismissed or found != scheduler_id:
            return


async def _identity(nanny: Any) -> str | None:
    """Of the scheduler at the nanny's address. Empty if its machine says that there is none."""
    host, port = distributed.comm.addressing.get_address_host_port(nanny.scheduler_addr)
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            (await asyncio.open_connection(host, port))[1].close()
            async with rpc(nanny.scheduler_addr, connection_args=nanny.connection_args) as scheduler:
                return str((await scheduler.identity())["id"])
    except ConnectionRefusedError:
        return ""
    except (OSError, TimeoutError):
        return None
