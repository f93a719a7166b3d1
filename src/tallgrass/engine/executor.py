"""Where a step's graph runs: on Dask's threads, or on a `distributed` cluster."""

import os
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import dask.threaded
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key

from tallgrass.blas import one_blas_thread
from tallgrass.data.source import Graph

# A `distributed.Client`, a scheduler's address, or None.
ClientLike = Any


class StepGraph:
    """One step's tasks. Keys are plain words, for the dashboard, and particular to this attempt."""

    def __init__(self, name: str, base: Graph | None = None) -> None:
        self.tasks: Graph = base or {}
        self.name = name
        self._token = uuid.uuid4().hex
        # The group of the tasks that progress counts.
        self.group = f"{name}-{self._token}"
        self._added = 0

    def operand(self, value: object) -> TaskRef:
        """A value that many tasks use, as a single node."""
        key = self._key("operand")
        self.tasks[key] = DataNode(key, value)
        return TaskRef(key)

    def add(self, word: str, function: Callable[..., Any], *args: object) -> TaskRef:
        key = self._key(word)
        self.tasks[key] = Task(key, _call, function, *args)
        return TaskRef(key)

    def _key(self, word: str) -> Key:
        self._added += 1
        return (f"{word}-{self._token}", self._added)


class Executor(Protocol):
    def threads(self) -> int:
        """How many tasks run at once. It may shape the tasks, but never a value."""

    def compute(self, graph: StepGraph, wanted: Sequence[TaskRef], watch: Callable[[int], None]) -> list[Any]:
        """The wanted values. `watch` hears how many of the step's group are done, and may raise to stop."""


@dataclass(frozen=True)
class Threads:
    def threads(self) -> int:
        return int(CPU_COUNT)

    def compute(self, graph: StepGraph, wanted: Sequence[TaskRef], watch: Callable[[int], None]) -> list[Any]:
        done = 0

        def after_task(key: Key, *_: object) -> None:
            nonlocal done
            done += isinstance(key, tuple) and key[0] == graph.group
            watch(done)

        keys = [reference.key for reference in wanted]
        return list(dask.threaded.get(graph.tasks, keys, callbacks=[(None, None, None, after_task, None)]))


@contextmanager
def open_executor(client: ClientLike) -> Iterator[Executor]:
    """None means the current client, or else threads. An address is connected to for the while."""
    # No client can exist unless `distributed` is loaded, and loading it is slow.
    if client is None and "distributed" not in sys.modules:
        yield Threads()
        return
    from tallgrass.engine.cluster import Cluster, connect, current_client

    if isinstance(client, str | os.PathLike):
        with connect(os.fspath(client)) as connected:
            yield Cluster(connected)
    else:
        client = client or current_client()
        yield Threads() if client is None else Cluster(client)


def _call(function: Callable[..., Any], *args: object) -> Any:
    with one_blas_thread():
        return function(*args)
