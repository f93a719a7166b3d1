"""A cluster on this machine, which ends with the process that started it."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, Nanny, SpecCluster
from distributed.system import MEMORY_LIMIT

from tallgrass.cluster.certificates import new_certificates, security
from tallgrass.cluster.memory import memory_limit
from tallgrass.cluster.private import PrivateScheduler, PrivateWorker, new_secret

# For every cluster that Tallgrass starts.
SETTINGS = {
    # A worker that has been silent for this long is taken for dead, and its tasks go to others.
    "distributed.scheduler.worker-ttl": "120s",
    # Else a worker that happens to be restarting 15 seconds after an earlier death is given up.
    "distributed.deploy.lost-worker-timeout": "1h",
    # Dask's default makes malloc map each large temporary anew, which slows hot loops.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 1 << 26,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 1 << 25,
    # The sampling profiler takes the GIL a hundred times a second.
    "distributed.worker.profile.interval": "100ms",
    # Python 3.11 can deadlock or crash where garbage is collected while another thread's stack is read.
    "distributed.worker.profile.enabled": sys.version_info >= (3, 12),
}


@contextmanager
def local_cluster(
    workers: int | None = None, memory: str | None = None, *, processes: bool = True
) -> Iterator[Client]:
    """A cluster on this machine that only you can reach, for a `with` block. It gives the current client.

    Args:
        workers: How many tasks run at once. By default, one for each core.
        memory: The limit of each worker, such as "2GB". By default they share the machine's.
        processes: Give each task a process. Otherwise one worker runs them in threads of this process.
    """
    limit, pems = memory_limit(workers, memory), new_certificates()
    listening = {"host": "127.0.0.1", "protocol": "tls"}
    scheduler = {
        **listening,
        "security": security(pems, "scheduler"),
        "dashboard_address": "127.0.0.1:8787",
        "secret": new_secret(),
    }
    count, threads = (workers or CPU_COUNT, 1) if processes else (1, workers or CPU_COUNT)
    options = {
        **listening,
        "security": security(pems, "worker"),
        "nthreads": threads,
        "memory_limit": MEMORY_LIMIT // count if limit == "auto" else limit,
        "silence_logs": logging.CRITICAL,
    }
    if processes:
        worker = {"cls": Nanny, "options": options | {"worker_class": PrivateWorker}}
    else:
        worker = {"cls": PrivateWorker, "options": options}
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(SETTINGS))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Port 8787 is already in use")
            cluster = _Cluster(  # type: ignore[no-untyped-call]
                scheduler={"cls": PrivateScheduler, "options": scheduler},
                workers=dict.fromkeys(range(count), worker),
                worker=worker,
                security=security(pems, "client"),
                silence_logs=logging.CRITICAL,
            )
        stack.enter_context(cluster)
        yield stack.enter_context(Client(cluster))


class _Cluster(SpecCluster):
    @property
    def dashboard_link(self) -> str:
        scheduler: Any = self.scheduler
        secret = self.scheduler_spec["options"]["secret"]
        return f"http://127.0.0.1:{scheduler.http_server.port}/{secret}/status"
