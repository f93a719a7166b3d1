"""Tasks on threads of this process, or in the calling thread."""

import itertools
import queue
import sys
import threading
import uuid
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import copy_context
from functools import cache, partial
from typing import Any

import dask.threaded
import psutil
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key
from dask.utils import format_bytes

from tallgrass.data.table import Table
from tallgrass.engine.executors.executor import (
    POLL_SECONDS,
    Futures,
    MemoryRequired,
    TaskGroup,
    run_node,
    wrap_graph,
    wrap_task,
)
from tallgrass.errors import InputError
from tallgrass.identity.identify import Identity
from tallgrass.store.folder import Folder


class Threads:
    def threads(self) -> int:
        return int(CPU_COUNT)

    def task_memory(self) -> int:
        return int(_machine_memory() // self.threads())

    def require_memory(self, required: MemoryRequired) -> None:
        if required.size * min(required.tasks, self.threads()) > self.task_memory() * self.threads():
            raise InputError(
                f"{required.purpose} takes {format_bytes(required.size)} in each task, but this machine has "
                f"{format_bytes(self.task_memory())} for each thread. Use fewer workers (--workers) or a "
                f"larger machine, or {required.remedy}."
            )

    def require_input(self, tables: Sequence[Table], code: Callable[[], Identity]) -> None:
        """Threads see what their process sees."""

    def require_folder(self, folder: Folder, remedy: str | None = None) -> None:
        """Threads see what their process sees."""

    def open(self, group: TaskGroup) -> AbstractContextManager[Futures]:
        return _ThreadFutures(group, dask.config.get("num_workers", None) or CPU_COUNT)


class Inline(Threads):
    """For work that is written in steps, and is small enough for the task that it is in."""

    def threads(self) -> int:
        return 1

    def open(self, group: TaskGroup) -> AbstractContextManager[Futures]:
        return nullcontext(_InlineFutures(group))


class _InlineFutures:
    def __init__(self, group: TaskGroup) -> None:
        self._group, self._ended = group, list[tuple[Any, Any]]()

    def window(self) -> int:
        return 1

    def submit(self, tag: Hashable, function: Callable[..., Any], *args: object) -> None:
        self._ended.append((tag, Task(None, function, self._group.shared, *args)()))

    def persist(self, key: Key) -> None:
        self._ended.append((key, DataNode(key, dask.get(self._group.graph, key))))

    def wait(self) -> list[tuple[Any, Any]]:
        ended, self._ended = self._ended, []
        return ended


class _ThreadFutures:
    """Tasks that refer to a user's graph go to Dask's threaded scheduler together, on the same pool."""

    def __init__(self, group: TaskGroup, threads: int) -> None:
        self._group, self._threads = group, threads
        self._pool = ThreadPoolExecutor(threads, "tallgrass")
        self._ended: queue.SimpleQueue[tuple[Any, Any, BaseException | None]] = queue.SimpleQueue()
        self._in_graph: dict[Key, Task] = {}
        self._prefix, self._numbers = f"{group.name}-{uuid.uuid4().hex}", itertools.count()
        self._is_closed = self._uses_graph = False

    def __enter__(self) -> Futures:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._pool.shutdown(wait=False)

    def window(self) -> int:
        return sys.maxsize if self._uses_graph else self._threads

    def submit(self, tag: Hashable, function: Callable[..., Any], *args: object) -> None:
        node = Task(None, function, self._group.shared, *args)
        # A list, so that the task can let go of its arguments before the driver hears of its value.
        run = partial(self._run, tag, [node])
        if node.dependencies:
            self._uses_graph = True
            # With leading zeros, since Dask breaks ties in its order by the text of the keys.
            key = self._prefix, f"{next(self._numbers):09}"
            self._in_graph[key] = wrap_task(key, node, run)
        else:
            self._pool.submit(copy_context().run, run, ())

    def persist(self, key: Key) -> None:
        self.submit(key, lambda shared, value: DataNode(key, value), TaskRef(key))

    def wait(self) -> list[tuple[Any, Any]]:
        if self._in_graph:
            tasks, self._in_graph = self._in_graph, {}
            threading.Thread(target=copy_context().run, args=(self._compute, tasks), daemon=True).start()
        ended = []
        with suppress(queue.Empty):
            ended.append(self._ended.get(timeout=POLL_SECONDS))
            while True:
                ended.append(self._ended.get_nowait())
        for _, _, error in ended:
            if error is not None:
                raise error
        return [(tag, value) for tag, value, _ in ended]

    def _run(self, tag: Hashable, node: list[Task], keys: tuple[Key, ...], *values: object) -> None:
        try:
            if not self._is_closed:
                self._ended.put((tag, run_node(self._group.log, node.pop(), keys, *values), None))
        except BaseException as error:
            self._ended.put((tag, None, error))

    def _compute(self, tasks: dict[Key, Task]) -> None:
        def stop_if_closed(*_: object) -> None:
            if self._is_closed:
                raise CancelledError

        graph = wrap_graph(self._group.graph, lambda node: partial(run_node, self._group.log, node))
        try:
            callbacks = [(None, None, stop_if_closed, None, None)]
            dask.threaded.get(graph | tasks, list(tasks), pool=self._pool, callbacks=callbacks)
        except BaseException as error:
            self._ended.put((None, None, error))


@cache
def _machine_memory() -> int:
    return int(psutil.virtual_memory().total)
