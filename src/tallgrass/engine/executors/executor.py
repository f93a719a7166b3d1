"""Where a step's graph runs: on Dask's threads, or on a `distributed` cluster."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import dask.threaded
import psutil
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key
from dask.utils import format_bytes

from tallgrass.blas import one_blas_thread
from tallgrass.data.source import Graph
from tallgrass.data.table import Table
from tallgrass.errors import InputError
from tallgrass.store.folder import Folder

# A `distributed.Client`, a scheduler's address or file, a set-up's file, or None.
ClientLike = Any


class StepGraph:
    """One step's tasks. Keys are plain words, for the dashboard, and particular to this attempt."""

    def __init__(self, name: str, base: Graph | None = None) -> None:
        self.tasks: Graph = base or {}
        self.foreign = bool(base)
        self.name = name
        self._token = uuid.uuid4().hex
        # The group of the tasks that progress counts.
        self.group = f"{name}-{self._token}"
        self._added = 0
        self._guard = self.operand(None)

    def guard(self, check: Callable[[], None]) -> None:
        """Have every task call this first."""
        self.tasks[self._guard.key] = DataNode(self._guard.key, check)

    def operand(self, value: object) -> TaskRef:
        """A value that many tasks use, as a single node."""
        key = self._key("operand")
        self.tasks[key] = DataNode(key, value)
        return TaskRef(key)

    def add(self, word: str, function: Callable[..., Any], *args: object) -> TaskRef:
        key = self._key(word)
        self.tasks[key] = Task(key, _call, self._guard, function, *args)
        return TaskRef(key)

    def _key(self, word: str) -> Key:
        self._added += 1
        return (f"{word}-{self._token}", self._added)


class Executor(Protocol):
    def threads(self) -> int:
        """How many tasks run at once. It may shape the tasks, but never a value."""

    def expect_input(self, table: Table | None) -> None:
        """Raise `JobError` for a worker that has other versions, or does not see the table."""

    def expect_folder(self, folder: Folder, remedy: str | None = None) -> None:
        """Raise `JobError` for a worker that does not see the folder."""

    def require_memory(self, size: int, purpose: str, remedy: str) -> None:
        """Raise `InputError` unless every thread has this many bytes for the purpose."""

    def compute(self, graph: StepGraph, wanted: Sequence[TaskRef], watch: Callable[[int], None]) -> list[Any]:
        """The wanted values. `watch` hears how many of the step's group are done, and may raise to stop."""


@dataclass(frozen=True)
class Threads:
    def threads(self) -> int:
        return int(CPU_COUNT)

    def expect_input(self, table: Table | None) -> None:
        """Threads see what their process sees."""

    def expect_folder(self, folder: Folder, remedy: str | None = None) -> None:
        """Threads see what their process sees."""

    def require_memory(self, size: int, purpose: str, remedy: str) -> None:
        refuse_beyond(psutil.virtual_memory().total // self.threads(), "this machine", size, purpose, remedy)

    def compute(self, graph: StepGraph, wanted: Sequence[TaskRef], watch: Callable[[int], None]) -> list[Any]:
        done = 0

        def after_task(key: Key, *_: object) -> None:
            nonlocal done
            done += isinstance(key, tuple) and key[0] == graph.group
            watch(done)

        keys = [reference.key for reference in wanted]
        return list(dask.threaded.get(graph.tasks, keys, callbacks=[(None, None, None, after_task, None)]))


def refuse_beyond(limit: int, owner: str, size: int, purpose: str, remedy: str) -> None:
    if size > limit:
        raise InputError(
            f"{purpose} takes {format_bytes(size)} in each task, but {owner} has {format_bytes(limit)} for "
            f"each thread. Give the workers more memory (--memory) or fewer threads, or {remedy}."
        )


def _call(guard: Callable[[], None] | None, function: Callable[..., Any], *args: object) -> Any:
    if guard is not None:
        guard()
    with one_blas_thread():
        return function(*args)
