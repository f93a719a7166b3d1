"""Steps on a `distributed` cluster."""

import asyncio
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import dask
import distributed
from dask.delayed import Delayed
from dask.optimization import cull
from dask.task_spec import GraphNode, TaskRef
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError

from tallgrass.data.table import Table
from tallgrass.engine.executors.cluster_pool import QUIET, RESUME, ClusterPool, kept_dying
from tallgrass.engine.executors.executor import (
    POLL_SECONDS,
    Need,
    Pool,
    StepGraph,
    refuse_beyond,
)
from tallgrass.engine.executors.preflight import OTHER_CODE, Demands, glimpses
from tallgrass.engine.executors.shipping import by_value, digest_of_names, sealed_task
from tallgrass.errors import ClusterLost, InputError, JobError
from tallgrass.store.folder import Folder

_CHECK_SECONDS = 10
_UNFINISHED = ("waiting", "queued", "processing", "no-worker")


class _Census(NamedTuple):
    threads: int
    least_memory: int
    tightest: str


class Cluster:
    def __init__(self, client: distributed.Client) -> None:
        if not isinstance(client, distributed.Client):
            raise InputError(f"client must be a distributed.Client or a scheduler's address, not {client!r}.")
        self.client = client
        self._expectation = Demands()
        self._census: _Census | None = None
        # The user's modules whose code travels with the tasks.
        self._shipped: set[str] = set()

    def threads(self) -> int:
        self._census = _Census(*self.ask(_take_census))
        return self._census.threads

    def expect_input(self, tables: Sequence[Table], imported: Callable[[], list[tuple[str, str]]]) -> None:
        files, names = glimpses(tables), imported()
        modules = {module for module, _ in names}
        try:
            self._expect(Demands(files, code=(names, digest_of_names(names)) if names else None))
            if not names or self.threads():
                return
        except JobError as error:
            if OTHER_CODE not in str(error):
                raise
        # Workers that are yet to come may lack the modules too.
        with suppress(TypeError, pickle.PicklingError):
            by_value(
                [getattr(sys.modules[module], name.partition(".")[0]) for module, name in names], modules
            )
            self._shipped, self._expectation = modules, Demands(files)
        self._expect(self._expectation)

    def pickled(self, value: object) -> bytes:
        return by_value(value, self._shipped)

    def of_driver(self) -> Demands:
        return Demands(code=self._expectation.code)

    def imported_by_workers(self) -> list[tuple[str, str]]:
        return self._expectation.code[0] if self._expectation.code else []

    def expect_folder(self, folder: Folder, remedy: str | None = None) -> None:
        known = self._expectation
        self._expect(replace(known, folder=folder, remedy=remedy or known.remedy, token=f"{known.token}+"))

    def require_memory(self, need: Need) -> None:
        if self._census is None or not self._census.threads:
            self.threads()
        assert self._census is not None
        refuse_beyond(self._census.least_memory, f"the worker {self._census.tightest}", need)

    def compute(self, graph: StepGraph, wanted: Sequence[TaskRef], watch: Callable[[int], None]) -> list[Any]:
        # For workers that join later.
        graph.guard(partial(_require_here, self._expectation))
        keys = [reference.key for reference in wanted]
        tasks, _ = cull(graph.tasks, keys)
        for key, node in tasks.items() if self._shipped else ():
            tasks[key] = sealed_task(key, node, self.pickled(node)) if isinstance(node, GraphNode) else node
        with self._explained():
            with dask.config.set(QUIET):
                futures = self.client.compute([Delayed(key, tasks) for key in keys], optimize_graph=False)
            try:
                while not self._settled(futures):
                    watch(self.ask(_count_done, graph.group))
                failed = [future for future in futures if future.status == "error"]
                return list(self.client.gather(failed[:1] or futures))
            except distributed.KilledWorker as error:
                raise kept_dying(graph.name) from error
            finally:
                for future in futures:
                    future.release()

    @contextmanager
    def pool(self, name: str, shared: object) -> Iterator[Pool]:
        with self._explained():
            guarded = partial(_require_here, self._expectation), shared
            pool = ClusterPool(self.client, self.pickled, name, guarded)
            try:
                yield pool
            finally:
                pool.close()

    def ask(self, function: Callable[..., Any], *args: object) -> Any:
        """Call the function on the scheduler."""
        with self._explained():
            if self.client.status != "running":
                raise CommClosedError
            try:
                return self.client.run_on_scheduler(function, *args)
            except ModuleNotFoundError as error:
                raise JobError(
                    f"The scheduler lacks {error.name}. Install there what the workers have, and restart it."
                ) from None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (CancelledError, asyncio.CancelledError, CommClosedError, ClosedClientError) as error:
            raise ClusterLost(f"The cluster was lost. {RESUME}") from error
        except (OSError, RuntimeError, AttributeError) as error:
            if self.client.status == "running":
                raise
            raise ClusterLost(f"The cluster was lost. {RESUME}") from error

    def _expect(self, expectation: Demands) -> None:
        self._expectation = expectation
        answers: dict[str, Any] = {}

        def ask_all() -> None:
            with suppress(Exception):  # A lost cluster shows in the next step.
                answers.update(self.client.run(_require_aside, expectation, on_error="return"))

        # A frozen worker never answers. It is checked by its first task, if it ever takes one.
        asking = threading.Thread(target=ask_all, daemon=True)
        asking.start()
        asking.join(_CHECK_SECONDS)
        for worker, answer in sorted(answers.items()):
            if isinstance(answer, ImportError | AttributeError):
                raise JobError(
                    f"The worker {worker} can't load this Tallgrass ({answer}). "
                    "Install the same version there, and restart it."
                )
            if isinstance(answer, JobError):
                raise JobError(str(answer))

    def _settled(self, futures: list[Any]) -> bool:
        """Wait a while. True once all are done, or one has failed."""
        with suppress(TimeoutError), self.client.as_current():
            distributed.wait(futures, timeout=POLL_SECONDS)
            return True
        return any(future.status in ("error", "cancelled") for future in futures)


async def _require_aside(expectation: Demands, dask_worker: Any) -> None:
    await asyncio.to_thread(expectation.require, dask_worker.address)


def _require_here(expectation: Demands) -> None:
    expectation.require(distributed.get_worker().address)


def _take_census(dask_scheduler: Any) -> tuple[int, int, str]:
    workers = dask_scheduler.workers.values()
    limits = [(each.memory_limit // each.nthreads, each.address) for each in workers if each.memory_limit]
    least, tightest = min(limits, default=(sys.maxsize, ""))
    return sum(each.nthreads for each in workers), least, tightest


def _count_done(group: str, dask_scheduler: Any) -> int:
    tasks = dask_scheduler.task_groups.get(group)
    return 0 if tasks is None else len(tasks) - sum(tasks.states[state] for state in _UNFINISHED)
