"""From the `client` keyword to an executor."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tallgrass.engine.executors.executor import ClientLike, Executor, Threads, is_in_task


@contextmanager
def open_client(client: ClientLike, detached: bool = False) -> Iterator[Any]:
    """None means the current client, if there is one. Anything that names a cluster is connected to."""
    if isinstance(client, str | os.PathLike):
        from tallgrass.cluster.connection import connect
        from tallgrass.cluster.launch import client_of
        from tallgrass.cluster.setup import read_setup

        target = os.fspath(client)
        is_setup = target.endswith(".toml")
        with (
            client_of(read_setup(Path(target).expanduser()), detached)
            if is_setup
            else connect(target) as connected
        ):
            yield connected
        return
    # No client can exist unless `distributed` is loaded, and loading it is slow.
    # A job inside a task stays there: waiting for other workers could leave none to do the work.
    if client is None and "distributed" in sys.modules and not is_in_task():
        with suppress(ValueError):
            client = sys.modules["distributed"].get_client()
    yield client


@contextmanager
def open_executor(client: ClientLike, priority: int = 0, job: str = "") -> Iterator[Executor]:
    with open_client(client) as connected:
        if connected is None:
            yield Threads()
        else:
            from tallgrass.engine.executors.on_cluster import Cluster

            yield Cluster(connected, priority, job)
