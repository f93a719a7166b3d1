"""Steps on a `distributed` cluster."""

import asyncio
import pickle
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import distributed
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import DataNode, GraphNode, Task, TaskRef
from dask.typing import Key
from dask.utils import format_bytes
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError

from tallgrass.cluster.memory import LIBRARIES, as_option, limit_for
from tallgrass.data.source import Graph
from tallgrass.data.table import Table
from tallgrass.engine.executors.cluster_pool import ClusterPool, kept_dying
from tallgrass.engine.executors.executor import (
    POLL_SECONDS,
    Need,
    Pool,
    StepGraph,
)
from tallgrass.engine.executors.preflight import OTHER_CODE, Demands, glimpses
from tallgrass.engine.executors.shipping import SMALL_BYTES, by_value, digest_of_names, sealed_task
from tallgrass.engine.executors.standing import RESUME, Census, StepWatch, take_census
from tallgrass.engine.executors.turns import NAME, SMALL_STEP, STEPS_AHEAD, Ticket
from tallgrass.errors import ClusterLost, InputError, JobError
from tallgrass.store.folder import Folder

_CHECK_SECONDS = 10
_CENSUS_SECONDS = 1.0
# Dask's advice on large graphs is of no use against an operand.
QUIET = {"distributed.admin.large-graph-warning-threshold": "1GB"}


class Cluster:
    def __init__(self, client: distributed.Client, priority: int = 0, job: str = "") -> None:
        """`job` is the attempt whose tasks it runs."""
        if not isinstance(client, distributed.Client):
            raise InputError(f"client must be a distributed.Client or a scheduler's address, not {client!r}.")
        self.client, self._priority, self._steps_ahead = client, priority, STEPS_AHEAD
        self.job, self._expectation = job or uuid.uuid4().hex, Demands()
        self._census, self._counted = Census(0), 0.0
        # The user's modules whose code travels with the tasks.
        self._shipped: set[str] = set()

    def threads(self) -> int:
        return self._workers().threads

    def room(self) -> int:
        return self._workers().room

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

    def expect_folder(self, folder: Folder, remedy: str | None = None) -> None:
        known = self._expectation
        self._expect(replace(known, folder=folder, remedy=remedy or known.remedy, token=f"{known.token}+"))

    def require_memory(self, need: Need) -> None:
        census = self._workers()
        tasks = min(need.tasks, census.sharing)
        if tasks * need.size + need.once // 2 > census.sharing * census.room:
            wanted = as_option(limit_for(LIBRARIES + need.once + tasks * max(need.size, need.enough)))
            beside = format_bytes(LIBRARIES + need.once // 2)
            raise InputError(
                f"{need.purpose} takes {format_bytes(need.size)} in each task, beside {beside} or more for "
                f"the libraries and the job itself, but the worker {census.tightest} has "
                f"{format_bytes(census.limit)}{f' for {tasks} tasks at once' * (tasks > 1)}. Give each "
                f"worker at least {wanted} (--memory){' or fewer threads' * (tasks > 1)}, or {need.remedy}."
            )

    def compute(self, graph: StepGraph, wanted: Sequence[TaskRef], watch: Callable[[int], None]) -> list[Any]:
        # For workers that join later.
        graph.guard(partial(_require_here, self._expectation))
        keys = [reference.key for reference in wanted]
        tasks = cull(graph.tasks, keys)[0] if graph.foreign else dict(graph.tasks)
        count = sum(isinstance(key, tuple) and key[0] == graph.group for key in tasks)
        if count <= max(1, self.threads()) and not graph.foreign:
            tasks = self._with_operands_inside(tasks)
        for key, node in tasks.items() if self._shipped else ():
            tasks[key] = sealed_task(key, node, self.pickled(node)) if isinstance(node, GraphNode) else node
        with self._explained():
            futures, standing = (
                self.send(tasks, keys, graph.group, count <= SMALL_STEP),
                StepWatch(self.ask, self.job, graph.group),
            )
            try:
                unheard = [each for each in futures if each.key in graph.followed]
                while not self._settled(futures):
                    unheard = self._tell(graph, unheard)
                    watch(standing.check())
                failed = [future for future in futures if future.status == "error"]
                return list(self.client.gather(failed[:1] or futures))
            except distributed.KilledWorker as error:
                raise kept_dying(graph.name) from error
            finally:
                for future in futures:
                    future.release()

    def send(self, tasks: Graph, keys: Sequence[Key], group: str, is_small: bool) -> list[Any]:
        """A future for each key."""
        self._workers()
        is_ahead = is_small and self._steps_ahead > 0
        self._steps_ahead -= is_ahead
        ticket = Ticket(self.job, group, "ahead" if is_ahead else "in turn")
        with dask.config.set(QUIET), dask.annotate(**{NAME: tuple(ticket)}):
            # As a plain dict, Dask would take longer to hash the graph than to run it.
            layered = HighLevelGraph.from_collections(group, tasks)
            return list(self.client.get(layered, list(keys), sync=False, priority=self._priority))

    @contextmanager
    def pool(self, name: str, shared: object) -> Iterator[Pool]:
        with self._explained():
            guarded = partial(_require_here, self._expectation), shared
            pool = ClusterPool(self, name, guarded)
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

    def _with_operands_inside(self, tasks: Graph) -> Graph:
        """Of a step with a task at most for each thread. As a task, an operand costs a turn on a worker."""
        operands = {key: node for key, node in tasks.items() if isinstance(node, DataNode)}
        inside: Any = operands if len(tasks) == len(operands) + 1 else {}
        for key in operands.keys() - inside.keys():
            with suppress(OverflowError):
                inside[key] = Task(
                    key, pickle.loads, by_value(operands[key].value, self._shipped, SMALL_BYTES)
                )
        return {key: node.substitute(inside) for key, node in tasks.items() if key not in inside}

    def _workers(self) -> Census:
        if not self._census.threads or time.monotonic() > self._counted + _CENSUS_SECONDS:
            self._census, self._counted = self.ask(take_census), time.monotonic()
        return self._census

    def _tell(self, graph: StepGraph, futures: list[Any]) -> list[Any]:
        """Let the graph hear those that are done, and give the others."""
        ready = [each for each in futures if each.status == "finished"]
        for future, value in zip(ready, self.client.gather(ready), strict=True):
            graph.hear(future.key, value)
        heard = {each.key for each in ready}
        return [each for each in futures if each.key not in heard]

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
