"""Where a step's graph runs: on Dask's threads, or on a `distributed` cluster."""

import sys
import threading
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import dask.threaded
import psutil
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key
from dask.utils import format_bytes

from tallgrass.blas import one_blas_thread
from tallgrass.credentials import redact_error
from tallgrass.data.source import Graph
from tallgrass.data.table import Table
from tallgrass.errors import InputError
from tallgrass.store.folder import Folder

# A `distributed.Client`, a scheduler's address or file, a set-up's file, or None.
ClientLike = Any


# What a pool gives for a task under which workers kept dying.
DIED = object()
POLL_SECONDS = 0.5

_thread = threading.local()


class Need(NamedTuple):
    """The bytes that each task takes for a purpose. `remedy` follows "or" in the error.

    `enough` is what to ask for, where the job as a whole takes more. A worker holds about `once` beside its
    tasks, of which no more than `tasks` run together.
    """

    size: int
    purpose: str
    remedy: str
    enough: int = 0
    once: int = 0
    tasks: int = sys.maxsize


class _OwnTask(Task):
    """The tasks that are nested in it, such as a chunk of a user's Dask array, run as ours do too."""

    __slots__ = ()

    def __call__(self, values: Any = ()) -> Any:
        with one_blas_thread():
            return super().__call__(values)  # type: ignore[no-untyped-call]


def _as_own_task(node: Any) -> Any:
    """Of a node in a user's graph, which may be written in Dask's older way, as a tuple."""
    if type(node) is Task:
        return _OwnTask(node.key, node.func, *node.args, _data_producer=node.data_producer, **node.kwargs)
    if type(node) is tuple and node and callable(node[0]):
        return (partial(in_task, None, node[0]), *node[1:])
    return node


class StepGraph:
    """One step's tasks. Keys are plain words, for the dashboard, and particular to this attempt."""

    def __init__(self, name: str, base: Graph | None = None) -> None:
        self.tasks: Graph = {key: _as_own_task(node) for key, node in (base or {}).items()}
        self.foreign = bool(base)
        self.name = name
        self._token = uuid.uuid4().hex
        # The group of the tasks that progress counts.
        self.group = f"{name}-{self._token}"
        self._added = 0
        self._guard = self.operand(None)
        self.followed: Collection[Key] = ()
        self.hear: Callable[[Key, Any], None] = lambda key, value: None

    def guard(self, check: Callable[[], None]) -> None:
        """Have every task call this first."""
        self.tasks[self._guard.key] = DataNode(self._guard.key, check)

    def follow(self, keys: Collection[Key], hear: Callable[[Key, Any], None]) -> None:
        """Hear the values of these wanted tasks as they come, though perhaps not the last of them."""
        self.followed, self.hear = keys, hear

    def operand(self, value: object) -> TaskRef:
        """A value that many tasks use, as a single node."""
        key = self._key("operand")
        self.tasks[key] = DataNode(key, value)
        return TaskRef(key)

    def add(self, word: str, function: Callable[..., Any], *args: object) -> TaskRef:
        key = self._key(word)
        self.tasks[key] = _OwnTask(key, in_task, self._guard, function, *args)
        return TaskRef(key)

    def _key(self, word: str) -> Key:
        self._added += 1
        return (f"{word}-{self._token}", self._added)


class Pool(Protocol):
    """Tasks that are started one by one, for a step that learns as it goes how to cut its work."""

    def start(
        self, tag: int, function: Callable[[Any, Any], Any], argument: object, deaths: int | None = None
    ) -> None:
        """Start `function(shared, argument)`. If so many workers die under it, its value is `DIED`."""

    def finished(self) -> list[tuple[int, Any]]:
        """Wait a while, and give the tag and the value of each task that has ended. Raises a task's error."""


class Executor(Protocol):
    def threads(self) -> int:
        """How many tasks run at once. It may shape the tasks, but never a value."""

    def expect_input(self, tables: Sequence[Table], imported: Callable[[], list[tuple[str, str]]]) -> None:
        """Raise `JobError` for a worker that has other versions, or does not see the tables.

        `imported` gives what the job's code needs of the user's modules.
        """

    def expect_folder(self, folder: Folder, remedy: str | None = None) -> None:
        """Raise `JobError` for a worker that does not see the folder."""

    def room(self) -> int:
        """The bytes that every thread has for its task."""

    def require_memory(self, need: Need) -> None:
        """Raise `InputError` unless every thread has that much."""

    def compute(self, graph: StepGraph, wanted: Sequence[TaskRef], watch: Callable[[int], None]) -> list[Any]:
        """The wanted values. `watch` hears how many of the step's group are done, and may raise to stop."""

    def pool(self, name: str, shared: object) -> AbstractContextManager[Pool]:
        """Its tasks all get `shared`."""


@dataclass(frozen=True)
class Threads:
    def threads(self) -> int:
        return int(CPU_COUNT)

    def expect_input(self, tables: Sequence[Table], imported: Callable[[], list[tuple[str, str]]]) -> None:
        """Threads see what their process sees."""

    def expect_folder(self, folder: Folder, remedy: str | None = None) -> None:
        """Threads see what their process sees."""

    def require_memory(self, need: Need) -> None:
        if need.size * min(need.tasks, self.threads()) > self.room() * self.threads():
            raise InputError(
                f"{need.purpose} takes {format_bytes(need.size)} in each task, but this machine has "
                f"{format_bytes(self.room())} for each thread. Use fewer workers (--workers) or a larger "
                f"machine, or {need.remedy}."
            )

    def room(self) -> int:
        return int(psutil.virtual_memory().total // self.threads())

    def compute(self, graph: StepGraph, wanted: Sequence[TaskRef], watch: Callable[[int], None]) -> list[Any]:
        done = 0

        def after_task(key: Key, value: object, *_: object) -> None:
            nonlocal done
            if key in graph.followed:
                graph.hear(key, value)
            done += isinstance(key, tuple) and key[0] == graph.group
            watch(done)

        keys = [reference.key for reference in wanted]
        return list(dask.threaded.get(graph.tasks, keys, callbacks=[(None, None, None, after_task, None)]))

    @contextmanager
    def pool(self, name: str, shared: object) -> Iterator[Pool]:
        threads = futures.ThreadPoolExecutor(dask.config.get("num_workers", None) or CPU_COUNT)
        try:
            yield _ThreadPool(threads, shared)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


class _ThreadPool:
    def __init__(self, threads: futures.Executor, shared: object) -> None:
        self._threads, self._shared = threads, shared
        self._running: dict[futures.Future[Any], int] = {}

    def start(
        self, tag: int, function: Callable[[Any, Any], Any], argument: object, deaths: int | None = None
    ) -> None:
        self._running[self._threads.submit(in_task, None, function, self._shared, argument)] = tag

    def finished(self) -> list[tuple[int, Any]]:
        ended = futures.wait(self._running, POLL_SECONDS, futures.FIRST_COMPLETED).done
        return [(self._running.pop(each), each.result()) for each in ended]


def is_in_task() -> bool:
    return bool(getattr(_thread, "depth", 0))


def in_task(guard: Callable[[], None] | None, function: Callable[..., Any], *args: object) -> Any:
    if guard is not None:
        guard()
    _thread.depth = getattr(_thread, "depth", 0) + 1
    try:
        with one_blas_thread():
            return function(*args)
    except Exception as error:
        redact_error(error)
        raise
    finally:
        _thread.depth -= 1
