"""Where tasks run: from the `client` keyword to threads or a cluster."""

import asyncio
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tallgrass.engine.executors.executor import ClientLike, Executor, is_in_task
from tallgrass.engine.executors.threads import Threads


@contextmanager
def open_client(client: ClientLike, detached: bool = False) -> Iterator[Any]:
    """None means the current client, if there is one. Anything that names a cluster is connected to."""
    if not isinstance(client, str | os.PathLike):
        yield current_client() if client is None else client
        return
    from tallgrass.cluster.connection import connect
    from tallgrass.cluster.launch import client_of
    from tallgrass.cluster.setup import read_setup

    target = os.fspath(client)
    opening: Any
    if target.endswith(".toml"):
        opening = client_of(read_setup(Path(target).expanduser()), detached)
    else:
        opening = connect(target)
    # Dask logs pages of traceback for a scheduler that has gone, of which the job's own error tells.
    log = logging.getLogger("distributed.client")
    log.addFilter(_is_not_a_lost_connection)
    try:
        with opening as connected:
            yield connected
    finally:
        log.removeFilter(_is_not_a_lost_connection)


def _is_not_a_lost_connection(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], OSError | asyncio.CancelledError))


def current_client() -> Any:
    # No client can exist unless `distributed` is loaded, and loading it is slow.
    # A job inside a task stays there: waiting for other workers could leave none to do the work.
    if "distributed" in sys.modules and not is_in_task():
        with suppress(ValueError):
            return sys.modules["distributed"].get_client()
    return None


def make_executor(client: Any, priority: float = 0) -> Executor:
    if client is None:
        return Threads()
    from tallgrass.engine.executors.cluster import Cluster

    return Cluster(client, priority)
