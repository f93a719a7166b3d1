"""Steps on a `distributed` cluster."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

import distributed
from dask.delayed import Delayed
from dask.optimization import cull
from dask.task_spec import TaskRef
from distributed.comm import CommClosedError

from tallgrass.engine.executor import StepGraph
from tallgrass.errors import InputError, JobError

CONNECT_SECONDS = 5
_POLL_SECONDS = 0.5
_UNFINISHED = ("waiting", "queued", "processing", "no-worker")
_RESUME = "With `out`, finished work is kept, and the same command resumes."


def current_client() -> distributed.Client | None:
    try:
        return distributed.get_client()
    except ValueError:
        return None


def connect(address: str) -> distributed.Client:
    try:
        return distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except ValueError as error:
        raise InputError(f'"{address}" is not a scheduler address such as tcp://127.0.0.1:8786.') from error
    except OSError as error:
        raise JobError(
            f"No scheduler answers at {address}. Check the address, and that the scheduler is running."
        ) from error


class Cluster:
    def __init__(self, client: distributed.Client) -> None:
        if not isinstance(client, distributed.Client):
            raise InputError(f"client must be a distributed.Client or a scheduler's address, not {client!r}.")
        self.client = client

    def threads(self) -> int:
        # With none yet, any number may be on their way.
        return sum(self.client.nthreads().values()) or sys.maxsize

    def compute(self, graph: StepGraph, wanted: Sequence[TaskRef], watch: Callable[[int], None]) -> list[Any]:
        keys = [reference.key for reference in wanted]
        tasks, _ = cull(graph.tasks, keys)
        futures = self.client.compute([Delayed(key, tasks) for key in keys], optimize_graph=False)
        try:
            while not self._settled(futures):
                watch(self.client.run_on_scheduler(_count_done, graph.group))
            failed = [future for future in futures if future.status == "error"]
            return list(self.client.gather(failed[:1] or futures))
        except distributed.KilledWorker as error:
            raise JobError(
                f'Workers kept dying in the step "{graph.name}", most often for lack of memory. {_RESUME}'
            ) from error
        except (CancelledError, CommClosedError) as error:
            raise JobError(f'The cluster was lost in the step "{graph.name}". {_RESUME}') from error
        finally:
            for future in futures:
                future.release()

    def _settled(self, futures: list[Any]) -> bool:
        """Wait a while. True once all are done, or one has failed."""
        with suppress(TimeoutError), self.client.as_current():
            distributed.wait(futures, timeout=_POLL_SECONDS)
            return True
        return any(future.status in ("error", "cancelled") for future in futures)


def _count_done(group: str, dask_scheduler: Any) -> int:
    tasks = dask_scheduler.task_groups.get(group)
    return 0 if tasks is None else len(tasks) - sum(tasks.states[state] for state in _UNFINISHED)
