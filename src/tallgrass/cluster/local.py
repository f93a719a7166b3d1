"""A cluster on this machine, reachable on loopback only."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import dask
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

from tallgrass.cluster.memory import memory_limit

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
}


@contextmanager
def local_cluster(
    workers: int | None = None, memory: str | None = None, in_process: bool = False
) -> Iterator[Client]:
    """By default a single-threaded worker for each core, sharing the machine's memory.

    `in_process`, it is one worker with a thread for each core, which loads no library again.
    """
    limit = memory_limit(workers, memory)
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(SETTINGS))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Port 8787 is already in use")
            cluster = LocalCluster(
                n_workers=1 if in_process else workers or CPU_COUNT,
                threads_per_worker=CPU_COUNT if in_process else 1,
                processes=not in_process,
                protocol="tcp://",
                memory_limit=limit,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:8787",
                worker_dashboard_address="127.0.0.1:0",
                silence_logs=logging.CRITICAL,
            )
        stack.enter_context(cluster)
        yield stack.enter_context(Client(cluster))
