"""Where a command's work runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dask.system import CPU_COUNT

from tallgrass.api.jobs import submit_call
from tallgrass.cli.options import Repeated
from tallgrass.cluster.memory import memory_limit
from tallgrass.engine.executors import open_client
from tallgrass.engine.executors.executor import ClientLike
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.dependencies import folders_of, wait_for
from tallgrass.engine.jobs.estimate import estimate
from tallgrass.engine.jobs.execute import execute
from tallgrass.engine.results.fields import Result
from tallgrass.errors import InputError
from tallgrass.output.new_file import new_file, require_apart, require_free
from tallgrass.store.job import open_folder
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
        performance_report: Save Dask's performance report, an HTML page, to this file. One that
            exists is replaced only with --overwrite.
    """

    cluster: str | None = None
    workers: int | None = None
    memory: str | None = None
    detach: bool = False
    performance_report: str | None = None
    dry_run: bool = False
    after: Repeated | None = None
    priority: int = 0

    def run(self, call: Call) -> Result | Status:
        call = replace(call, after=folders_of(self.after), priority=self.priority)
        if self.dry_run:
            for out in call.live_implied_jobs():
                raise InputError(
                    f"A dry run needs its input, and the job in {out} has not ended. Wait for it."
                )
            return estimate(call)
        if self.detach:
            return submit_call(
                call, lambda is_planned: self.client_for(call if is_planned else None)
            ).status()
        overwrite = call.arguments["overwrite"]
        if self.performance_report:
            require_free(self.performance_report, overwrite)
        # A path into a job that nobody is working on is read as it is, or refused.
        for out in dict.fromkeys([*call.referenced_jobs(), *call.live_implied_jobs()]):
            wait_for(open_folder(out), progress=call.arguments["progress"])
        _ = call.plan  # So that bad arguments start no cluster.
        with self.client_for(call) as client, self._recording(call, client, overwrite):
            return execute(call, client)

    @contextmanager
    def client_for(self, call: Call | None) -> Iterator[ClientLike]:
        """The `client` to run the call with. Without a call, the work is taken to be large."""
        if replace(self, after=None, priority=0) == Where() and call is not None and _is_small(call):
            yield None
        elif self.cluster is not None:
            with open_client(self.cluster, self.detach) as client:
                yield client
        else:
            with self._local_client(call) as (client, link):
                from tallgrass.cluster.launch import find_jobs_link

                print(f"Dashboard: {link}\nJobs: {find_jobs_link(link)}", file=sys.stderr, flush=True)
                yield client

    def __post_init__(self) -> None:
        if self.cluster is not None and (self.workers is not None or self.memory is not None):
            raise InputError("--workers and --memory size a local cluster. Leave them out with --cluster.")
        if self.workers is not None or self.memory is not None:
            memory_limit(self.workers, self.memory)
        if self.detach and self.performance_report:
            raise InputError("--performance-report records while the command waits. Leave out --detach.")

    @contextmanager
    def _local_client(self, call: Call | None) -> Iterator[tuple[Any, str]]:
        """And the address of its dashboard."""
        from tallgrass.cluster.launch import client_of, dashboard_link
        from tallgrass.cluster.local import local_cluster
        from tallgrass.cluster.setup import Setup

        if self.detach:
            state = Path.home() / ".tallgrass" / f"detached-{self.workers or 'all'}-{self.memory or 'all'}"
            setup = Setup(state=str(state), workers=self.workers, memory=self.memory)
            with client_of(setup, detached=True) as client:
                yield client, dashboard_link(setup)
            return
        is_unsized = self.workers is None and self.memory is None
        on_threads = is_unsized and call is not None and _suits_threads(call)
        with local_cluster(self.workers, self.memory, processes=not on_threads) as client:
            yield client, client.dashboard_link

    @contextmanager
    def _recording(self, call: Call, client: Any, overwrite: bool) -> Iterator[None]:
        """A job that does not end leaves no report, which would stand in the way of the same command."""
        if not self.performance_report:
            yield
            return
        from distributed import performance_report

        require_apart(
            self.performance_report, [path for table in call.plan.tables for path in table.locations]
        )
        with (
            new_file(self.performance_report, overwrite) as draft,
            client.as_current(),
            performance_report(str(draft)),
        ):
            yield


def _is_small(call: Call) -> bool:
    if call.name in ("sample_each", "calibrate", "loo"):
        return False  # These evaluate a model many times, however small their input.
    if call.table is None:
        chains, draws = call.plan.arguments.get("chains", 0), call.plan.arguments.get("draws", 0)
        # A run to a goal has no length yet, and its density may be costly.
        return chains is not None and draws is not None and chains * draws < _LEAST_DRAWS
    # Work that holds Python's lock gains more from processes.
    least = _LEAST_READ_BYTES if _suits_threads(call) else _LEAST_READ_BYTES // 8
    return sum(listing.size for listing in call.listings) < least


def _suits_threads(call: Call) -> bool:
    """Whether its time goes to decoders, BLAS or a GPU, which release Python's lock."""
    if call.name == "sample" and call.arguments["device"] != "cpu":
        return True  # Each process would also compile the model, and hold its data on the card.
    tables = call.plan.tables
    is_ours = tables and not call.plan.code.objects and not any(table.functions for table in tables)
    return (
        bool(is_ours)
        and CPU_COUNT <= _MOST_THREADS
        and not any(source.origin.holds_lock for table in tables for source in table.sources)
    )
