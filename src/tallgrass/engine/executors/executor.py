"""What a step asks of the threads or the cluster that run its tasks."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

from dask.task_spec import Task, TaskRef
from dask.typing import Key

from tallgrass.blas import one_blas_thread
from tallgrass.credentials import redact_error
from tallgrass.data.source import Graph
from tallgrass.data.table import Table
from tallgrass.identity.accesses import AccessLog
from tallgrass.identity.identify import Identity
from tallgrass.store.folder import Folder

# A `distributed.Client`, a scheduler's address or file, a set-up's file, or None.
ClientLike = Any
# The value of a task under which workers kept dying, where the step has asked to be told.
DIED = object()
POLL_SECONDS = 0.5

_thread = threading.local()


class MemoryRequired(NamedTuple):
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


class Large(NamedTuple):
    """A task returns this to keep a value on its worker. The driver can only pass `value` to another task."""

    value: Any


class TaskGroup(NamedTuple):
    """What the tasks of one step have in common.

    Each gets `shared` as its first argument. Their other arguments may refer to a user's `graph`.
    `size` is about how many they are.
    """

    name: str
    shared: object = None
    graph: Graph = {}  # noqa: RUF012
    size: int = sys.maxsize
    log: AccessLog | None = None
    reports_deaths: bool = False


class Futures(Protocol):
    """The tasks of one step, each known by a tag."""

    def window(self) -> int:
        """How many to have in flight. More would hold memory, and keep other jobs waiting."""

    def submit(self, tag: Hashable, function: Callable[..., Any], *args: object) -> None:
        """Start `function(shared, *args)`. An argument that is a Dask task is computed within it."""

    def persist(self, key: Key) -> None:
        """Compute a key of the graph, which is its tag. It gives a node to put in its place."""

    def wait(self) -> list[tuple[Any, Any]]:
        """Wait a while, and give the tag and the value of each task that has ended. Raises a task's error."""


class Executor(Protocol):
    def threads(self) -> int:
        """How many tasks run at once. It may shape the tasks, but never a value."""

    def task_memory(self) -> int:
        """The bytes that every thread has for its task."""

    def require_memory(self, required: MemoryRequired) -> None:
        """Raise `InputError` unless every thread has that much."""

    def require_input(self, tables: Sequence[Table], code: Callable[[], Identity]) -> None:
        """Raise `JobError` for a worker that has other versions, or does not see the tables."""

    def require_folder(self, folder: Folder, remedy: str | None = None) -> None:
        """Raise `JobError` for a worker that does not see the folder."""

    def open(self, group: TaskGroup) -> AbstractContextManager[Futures]:
        """Tasks that have not ended when it closes are dropped."""


def is_in_task() -> bool:
    return bool(getattr(_thread, "depth", 0))


@contextmanager
def task_context(log: AccessLog | None) -> Iterator[None]:
    """Around every task, a user's Dask tasks too."""
    _thread.depth = getattr(_thread, "depth", 0) + 1
    try:
        with one_blas_thread(), log.record() if log else nullcontext():
            yield
    except Exception as error:
        redact_error(error)
        raise
    finally:
        _thread.depth -= 1


def wrap_task(key: Key, node: Any, run: Callable[..., Any], is_root: bool = False) -> Task:
    """A task with the node's dependencies. It calls `run(keys, *values)` of those.

    Dask's scheduler queues a task that `is_root` until a worker has a free thread. Else it does that only
    for large groups of tasks, and sends the others to the workers that have their arguments.
    """
    keys = tuple(node.dependencies)
    return Task(key, run, keys, *map(TaskRef, keys), _data_producer=is_root)


def run_node(log: AccessLog | None, node: Any, keys: tuple[Key, ...], *values: object) -> Any:
    with task_context(log):
        return node(dict(zip(keys, values, strict=True)))


def wrap_graph(graph: Graph, runner: Callable[[Task], Callable[..., Any]]) -> dict[Key, Any]:
    """A user's graph, whose tasks run as ours do. Dask's own kinds of task, as of a shuffle, stay."""
    return {
        key: wrap_task(key, node, runner(node), node.data_producer) if type(node) is Task else node
        for key, node in graph.items()
    }
