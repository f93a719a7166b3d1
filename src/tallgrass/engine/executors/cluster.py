"""Tasks on a `distributed` cluster, through its client alone."""

import asyncio
import itertools
import math
import pickle
import queue
import sys
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple, cast

import dask
import distributed
import psutil
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from dask.utils import format_bytes
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError

from tallgrass.cluster.memory import LIBRARIES, as_option, limit_for, room_in
from tallgrass.data.table import Table
from tallgrass.engine.executors.executor import (
    DIED,
    POLL_SECONDS,
    Futures,
    Large,
    MemoryRequired,
    TaskGroup,
    run_node,
    wrap_graph,
    wrap_task,
)
from tallgrass.engine.executors.workers import (
    MEMORY_KILLS,
    OTHER_CODE,
    RESUME,
    Requirements,
    StallCheck,
    count_deaths,
    digest_of_names,
    glimpse_files,
    pickle_by_value,
)
from tallgrass.errors import ClusterLost, InputError, JobError
from tallgrass.identity.identify import Identity
from tallgrass.store.folder import Folder

# Dask's advice on large graphs is of no use against an operand.
QUIET = {"distributed.admin.large-graph-warning-threshold": "1GB"}
# An operand up to this size is sooner copied into each task than fetched from another worker.
_SMALL_BYTES = 1 << 16
# A job's first steps of a few tasks pass the queue, so that a small job ends soon on a busy cluster.
_STEPS_AHEAD, _SMALL_STEP = 16, 4
# Tasks in flight for each thread. A worker takes two, and unless a third is queued, a job of lower priority
# gets the place of each that ends.
_WINDOW = 3
_CHECK_SECONDS, _COUNT_SECONDS, _STALL_CHECK_SECONDS = 10.0, 1.0, 2.5
_STARTING_SECONDS, _LOADED = 0.5, time.time()


class _WorkerMemory(NamedTuple):
    for_a_task: int = sys.maxsize
    address: str = ""
    limit: int = 0
    threads: int = 1


class Cluster:
    def __init__(self, client: distributed.Client, priority: float = 0) -> None:
        if not isinstance(client, distributed.Client):
            raise InputError(f"client must be a distributed.Client or a scheduler's address, not {client!r}.")
        self.client, self.requirements = client, Requirements()
        self._priority, self._steps_ahead = priority, _STEPS_AHEAD
        self._threads, self._counted, self._tightest = dict[str, int](), 0.0, _WorkerMemory()
        # The user's modules whose code travels with the tasks.
        self.shipped: set[str] = set()

    def threads(self) -> int:
        self._count_workers()
        return sum(self._threads.values())

    def task_memory(self) -> int:
        self._count_workers()
        return self._tightest.for_a_task

    def require_memory(self, required: MemoryRequired) -> None:
        available, worker = self.task_memory(), self._tightest
        tasks = min(required.tasks, worker.threads)
        if tasks * required.size + required.once // 2 > worker.threads * available:
            wanted = limit_for(LIBRARIES + required.once + tasks * max(required.size, required.enough))
            at_once, fewer = (f" for {tasks} tasks at once", " or fewer threads") if tasks > 1 else ("", "")
            raise InputError(
                f"{required.purpose} takes {format_bytes(required.size)} in each task, beside "
                f"{format_bytes(LIBRARIES + required.once // 2)} or more for the libraries and the job "
                f"itself, but the worker {worker.address} has {format_bytes(worker.limit)}{at_once}. Give "
                f"each worker at least {as_option(wanted)} (--memory){fewer}, or {required.remedy}."
            )

    def require_input(self, tables: Sequence[Table], code: Callable[[], Identity]) -> None:
        identity = code()
        names = list(identity.findings.names)
        by_value = Requirements(glimpse_files(tables), environment=identity.environment)
        try:
            self._require(replace(by_value, code=(names, digest_of_names(names)) if names else None))
            if not names or self.threads():
                return
        except JobError as error:
            if OTHER_CODE not in str(error):
                raise
        # Workers that are yet to come may lack the modules too.
        modules = {module for module, _ in names}
        with suppress(TypeError, pickle.PicklingError):
            pickle_by_value([getattr(sys.modules[each], name.split(".")[0]) for each, name in names], modules)
            self.shipped, self.requirements = modules, replace(by_value, token=uuid.uuid4().hex)
        self._require(self.requirements)

    def require_folder(self, folder: Folder, remedy: str | None = None) -> None:
        known = self.requirements
        self._require(replace(known, folder=folder, remedy=remedy or known.remedy, token=uuid.uuid4().hex))

    @contextmanager
    def open(self, group: TaskGroup) -> Iterator[Futures]:
        priority = self._priority
        if group.size <= _SMALL_STEP and self._steps_ahead:
            self._steps_ahead -= 1
            priority = just_above(priority)
        with self._explain_loss():
            futures = _ClusterFutures(self, group, priority)
            try:
                yield futures
            finally:
                futures.close()

    def on_scheduler(self, function: Callable[..., Any], *args: object) -> Any:
        with self._explain_loss():
            try:
                return self.client.run_on_scheduler(function, *args)
            except ModuleNotFoundError as error:
                raise JobError(
                    f"The scheduler lacks {error.name}. Install there what the workers have, and restart it."
                ) from None

    @contextmanager
    def _explain_loss(self) -> Iterator[None]:
        try:
            if self.client.status != "running":
                raise CommClosedError
            yield
        except (CancelledError, asyncio.CancelledError, CommClosedError, ClosedClientError):
            raise ClusterLost(f"The cluster was lost. {RESUME}") from None
        except (OSError, RuntimeError, AttributeError):
            if self.client.status == "running":
                raise
            raise ClusterLost(f"The cluster was lost. {RESUME}") from None

    def _count_workers(self) -> None:
        if self._threads and time.monotonic() < self._counted + _COUNT_SECONDS:
            return
        with self._explain_loss():
            threads, self._counted = self.client.nthreads(), time.monotonic()
            if threads != self._threads:
                workers = self.client.scheduler_info(n_workers=-1)["workers"]
                limited = [
                    _WorkerMemory(room_in(limit) // each["nthreads"], address, limit, each["nthreads"])
                    for address, each in workers.items()
                    if (limit := each["memory_limit"])
                ]
                self._threads, self._tightest = threads, min(limited, default=_WorkerMemory())

    def _require(self, requirements: Requirements) -> None:
        self.requirements = requirements
        answers: dict[str, Any] = {}

        def ask_all() -> None:
            with suppress(Exception):  # A lost cluster shows in the next step.
                answers.update(self.client.run(_check_on_a_thread, requirements, on_error="return"))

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


class _Submitted(NamedTuple):
    """Without a `node`, it is the key of the user's graph that is its tag."""

    tag: Any
    node: Task | None
    deaths: int = 0


class _ClusterFutures:
    """Tasks travel as bytes, so that the scheduler needs none of the user's modules."""

    def __init__(self, cluster: Cluster, group: TaskGroup, priority: float) -> None:
        self._cluster, self._client, self._group, self._priority = cluster, cluster.client, group, priority
        self._loop = cast(Any, cluster.client.loop).asyncio_loop
        token = uuid.uuid4().hex
        self._prefix, self._numbers = f"{group.name}-{token}", itertools.count()
        self._settings = pickle.dumps((cluster.requirements, group.log))
        self._unsent: list[_Submitted] = []
        self._uses_graph = False
        self._running: dict[Any, _Submitted] = {}
        self._following: set[Any] = set()
        self._ended: queue.SimpleQueue[tuple[Any, Any, BaseException | None]] = queue.SimpleQueue()
        self._stall_check, self._active = StallCheck(), time.monotonic()
        # The futures of large values, until the tasks that take them have ended.
        self._large: dict[Key, Any] = {}
        self._operand: list[Any] = []
        shared = pickle_by_value(group.shared, cluster.shipped)
        self._shared: Any = Task(f"operand-{token}", pickle.loads, shared)
        if len(shared) > _SMALL_BYTES and group.size > 1:
            self._operand = self._send_graph({self._shared.key: self._shared}, [self._shared.key])
            self._shared = self._shared.ref()

    def window(self) -> int:
        # A user's graph goes whole, since only Dask knows which of its chunks to hold for later tasks.
        return sys.maxsize if self._uses_graph else _WINDOW * max(1, self._cluster.threads())

    def submit(self, tag: Hashable, function: Callable[..., Any], *args: object) -> None:
        node = Task(None, function, self._shared, *args)
        self._uses_graph |= any(key in self._group.graph for key in node.dependencies)
        self._unsent.append(_Submitted(tag, node))

    def persist(self, key: Key) -> None:
        self._uses_graph = True
        self._unsent.append(_Submitted(key, None))

    def wait(self) -> list[tuple[Any, Any]]:
        self._send()
        outcomes = []
        with suppress(queue.Empty):
            outcomes.append(self._ended.get(timeout=POLL_SECONDS))
            while True:
                outcomes.append(self._ended.get_nowait())
        if self._client.status != "running":
            raise CommClosedError
        if outcomes:
            self._active = time.monotonic()
            self._stall_check.note_progress()
        elif time.monotonic() > self._active + _STALL_CHECK_SECONDS:
            self._leave_stalled_workers()
        ended = []
        for future, value, error in outcomes:
            if (task := self._running.pop(future, None)) is None:
                continue
            if isinstance(error, distributed.KilledWorker):
                ended += self._handle_death(future, task, error)
            elif error is not None:
                future.release()
                raise error
            else:
                ended.append((task.tag, self._deliver(future, task, value)))
        return ended

    def close(self) -> None:
        for following in list(self._following):
            following.cancel()
        for future in (*self._running, *self._large.values(), *self._operand):
            future.release()

    def _send(self) -> None:
        """All at once, since each message costs milliseconds."""
        if not self._unsent:
            return
        graph, tasks = dict[Key, Any](), dict[Key, _Submitted]()
        for task in self._unsent:
            # With leading zeros, since Dask breaks ties in its order by the text of the keys.
            key = task.tag if task.node is None else (self._prefix, f"{next(self._numbers):09}")
            tasks[key] = task
            if task.node is not None:
                is_root = task.node.dependencies <= {each.key for each in self._operand}
                graph[key] = wrap_task(key, task.node, self._runner(task.node, time.time()), is_root)
        wanted = {*tasks, *(key for task in graph.values() for key in task.dependencies)}
        if used := [key for key in wanted if key in self._group.graph]:
            graph |= wrap_graph(cull(self._group.graph, used)[0], self._runner)
        self._unsent, futures = [], self._send_graph(graph, list(tasks))
        if used:
            # What follows, such as a merge, must not wait for the whole graph.
            self._priority = just_above(self._priority)
        self._running |= zip(futures, tasks.values(), strict=True)
        waits = [(future, task.node is None) for future, task in zip(futures, tasks.values(), strict=True)]
        following = asyncio.run_coroutine_threadsafe(self._follow(waits), self._loop)
        self._following.add(following)
        following.add_done_callback(self._following.discard)

    def _runner(self, node: Task, sent: float = math.inf) -> Callable[..., Any]:
        # The tasks of a user's graph are pickled together where they can be, as they may share much.
        is_plain = self._uses_graph and not self._cluster.shipped
        return partial(
            _run, self._settings, sent, node if is_plain else pickle_by_value(node, self._cluster.shipped)
        )

    def _send_graph(self, graph: dict[Key, Any], keys: list[Key]) -> list[Any]:
        # As a plain dict, Dask would take longer to hash the graph than to run it.
        layered = HighLevelGraph.from_collections(f"{self._prefix}-{next(self._numbers)}", graph)
        # Dask keeps its last thousand messages for debugging, with up to a megabyte of arguments in each.
        cast(Any, self._client.scheduler_comm).recent_message_log.clear()
        with dask.config.set(QUIET):
            return list(self._client.get(layered, keys, sync=False, priority=self._priority, fifo_timeout=0))

    async def _follow(self, futures: list[tuple[Any, bool]]) -> None:
        """On the client's event loop, since a value that is lost with its worker is waited for."""

        async def follow(future: Any, stays: bool) -> None:
            try:
                await future.exception()
                stays = future.status == "finished" and (stays or future.type is Large)
                self._ended.put((future, Large(None) if stays else await future, None))
            except BaseException as error:
                self._ended.put((future, None, error))

        await asyncio.gather(*itertools.starmap(follow, futures))

    def _deliver(self, future: Any, task: _Submitted, value: Any) -> Any:
        if task.node is None:
            return future
        for key in task.node.dependencies & self._large.keys():
            self._large.pop(key).release()
        if isinstance(value, Large):
            self._large[future.key] = future
            return Large(Task(None, attrgetter("value"), TaskRef(future.key)))
        future.release()
        return value

    def _handle_death(self, future: Any, task: _Submitted, error: Any) -> list[tuple[Any, Any]]:
        """Dask gives a task up after a few deaths, which may have nothing to do with it."""
        try:
            if self._group.reports_deaths and error.task == future.key:
                return [(task.tag, DIED)]
            deaths = count_deaths(task.deaths, error, self._client.get_events(MEMORY_KILLS))
            if error.task != future.key or task.node is None:
                self._client.retry([future])
            self._unsent.append(task._replace(deaths=deaths))
            self._send()
            return []
        finally:
            future.release()

    def _leave_stalled_workers(self) -> None:
        """Once the other workers have done their share, the rest is sent again. No paused worker gets any."""
        self._active = time.monotonic()
        stalled = self._stall_check.find_stalled(self._client.scheduler_info(n_workers=-1)["workers"])
        if not stalled:
            return
        ours = {*self._group.graph, *(each.key for each in (*self._running, *self._large.values()))}
        holders = {worker for worker, keys in self._client.processing().items() if ours.intersection(keys)}
        if holders and holders <= set(stalled):
            running, self._running = self._running, {}
            self._unsent += running.values()
            for future in running:
                future.release()


def just_above(priority: float) -> float:
    return math.nextafter(priority, math.inf)


async def _check_on_a_thread(requirements: Requirements, dask_worker: Any) -> None:
    await asyncio.to_thread(requirements.check, dask_worker.address)


def _run(settings: bytes, sent: float, node: Task | bytes, keys: tuple[Key, ...], *values: object) -> Any:
    requirements, log = _unpickle_once(settings)
    # A worker that has joined since the job began has not been checked.
    requirements.check(distributed.get_worker().address)
    # A nanny gives up on a worker that dies while it starts, and this task may have killed the last one.
    if (
        time.time() < _LOADED + _STARTING_SECONDS
        and psutil.Process().create_time() > sent - _STARTING_SECONDS
    ):
        time.sleep(_STARTING_SECONDS)
    return run_node(log, pickle.loads(node) if isinstance(node, bytes) else node, keys, *values)


_unpickle_once = lru_cache(maxsize=64)(pickle.loads)
