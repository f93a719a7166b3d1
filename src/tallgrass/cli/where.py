"""Where a command's work runs."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dask.system import CPU_COUNT

from tallgrass.api.jobs import submit_order
from tallgrass.cli.options import Repeated
from tallgrass.cluster.memory import memory_limit
from tallgrass.engine.executors.clients import open_client
from tallgrass.engine.executors.executor import ClientLike
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.execution import execute
from tallgrass.engine.jobs.forecast import forecast
from tallgrass.engine.jobs.order import Order, folders_of
from tallgrass.errors import InputError
from tallgrass.store.results import Result
from tallgrass.store.status import Status

# Below these, the work takes little longer than starting a cluster and its dashboard.
_LEAST_READ_BYTES = 1 << 31
_LEAST_DRAWS = 100_000
# More threads than this would queue for Python's lock, between their products.
_MOST_THREADS = 8


@dataclass(frozen=True)
class Where:
    """The cluster options.

    Args:
        cluster: A scheduler's address, a scheduler file or a set-up such as cluster/slurm.toml. Without it a
            local cluster starts, unless the work is small.
        workers: The local cluster's number of workers. By default, a process or a thread for each core.
        memory: The memory limit of each local worker, such as 2GB.
        detach: Hand the job to the cluster and return at once. It needs --out.
        after: The folder of a job that must have ended first. It may be given several times.
        priority: On a cluster, the tasks of a job with a higher one go first.
        dry_run: Print the passes, bytes, files and memory that the job would take, and do nothing.
        performance_report: Save Dask's performance report, an HTML page, to this file.
    """

    cluster: str | None = None
    workers: int | None = None
    memory: str | None = None
    detach: bool = False
    performance_report: str | None = None
    dry_run: bool = False
    after: Repeated | None = None
    priority: int = 0

    def carry_out(self, order: Order) -> Result | Status:
        order = replace(order, after=folders_of(self.after), priority=self.priority)
        if self.dry_run:
            for out in order.implied_live():
                raise InputError(
                    f"A dry run needs its input, and the job in {out} has not ended. Wait for it."
                )
            return forecast(order.call())
        if self.detach:
            return submit_order(order, self.client_for).status()
        order.wait()
        with self.client_for(call := order.call()) as client:
            return execute(call.with_job({**call.job, "client": client}))

    @contextmanager
    def client_for(self, call: Call | None) -> Iterator[ClientLike]:
        """The `client` to run the call with. Without a call, the work is taken to be large."""
        if replace(self, after=None, priority=0) == Where() and call is not None and _is_small(call):
            yield None
            return
        from distributed import performance_report

        with self._client(call) as client, ExitStack() as stack:
            if client.dashboard_link and self.cluster is None:
                print(f"Dashboard: {client.dashboard_link}", file=sys.stderr, flush=True)
            if self.performance_report:
                stack.enter_context(client.as_current())
                stack.enter_context(performance_report(self.performance_report))
            yield client

    def __post_init__(self) -> None:
        if self.cluster is not None and (self.workers is not None or self.memory is not None):
            raise InputError("--workers and --memory size a local cluster. Leave them out with --cluster.")
        if self.workers is not None or self.memory is not None:
            memory_limit(self.workers, self.memory)
        if self.detach and self.performance_report:
            raise InputError("--performance-report records while the command waits. Leave out --detach.")
        if self.performance_report and not Path(self.performance_report).absolute().parent.is_dir():
            raise InputError(f"The folder of {self.performance_report} does not exist. Create it first.")

    def _client(self, call: Call | None) -> Any:
        from tallgrass.cluster.launch import client_of
        from tallgrass.cluster.local import local_cluster
        from tallgrass.cluster.setup import Setup

        if self.cluster is not None:
            return open_client(self.cluster, self.detach)
        if not self.detach:
            is_unsized = self.workers is None and self.memory is None
            return local_cluster(
                self.workers, self.memory, is_unsized and call is not None and _suits_threads(call)
            )
        state = Path.home() / ".tallgrass" / f"detached-{self.workers or 'all'}-{self.memory or 'all'}"
        return client_of(Setup(state=str(state), workers=self.workers, memory=self.memory), detached=True)


def _is_small(call: Call) -> bool:
    if call.operation in ("sample_each", "calibrate"):
        return False  # Each fit costs far more than its rows.
    if call.table is None:
        return bool(call.arguments.get("chains", 0) * call.arguments.get("draws", 0) < _LEAST_DRAWS)
    # Work that holds Python's lock gains more from processes.
    least = _LEAST_READ_BYTES if _suits_threads(call) else _LEAST_READ_BYTES // 8
    return sum(listing.size for listing in call.listings) < least


def _suits_threads(call: Call) -> bool:
    """Whether its time goes to decoders and to BLAS, which release Python's lock."""
    tables = call.plan.tables
    is_ours = tables and not call.plan.code and not any(table.functions for table in tables)
    return (
        bool(is_ours)
        and CPU_COUNT <= _MOST_THREADS
        and not any(source.holds_lock for table in tables for source in table.sources)
    )
