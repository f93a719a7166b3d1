"""One step of a job: what it works through, where it stores its work, and its tasks in flight."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from dask.task_spec import Task
from dask.typing import Key

from tallgrass.data.source import Graph
from tallgrass.data.table import Table
from tallgrass.engine.executors.executor import Executor, Futures, MemoryRequired, TaskGroup
from tallgrass.engine.progress import Callback
from tallgrass.engine.steps.reductions import find_reductions
from tallgrass.identity.accesses import AccessLog
from tallgrass.store.attempts import Activity
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.job import OwnedJob

# Work is stored once it has taken this long. With a few such pieces unstored, a kill costs about a second.
SAVE_AFTER_SECONDS = 0.3
# A large value waits longer: that time again for each so many bytes, so that storing takes about a tenth.
_BYTES_AN_INTERVAL = 1 << 22


@dataclass(frozen=True)
class Items:
    """What a step works through. `item(i)` is an argument for a task, which may refer to the `graph`.

    `plan` tells this step from one on other items.
    """

    count: int
    item: Callable[[int], object]
    plan: object
    graph: Callable[[], Graph] = dict
    table: Table | None = None

    @staticmethod
    def of(given: "ItemsLike") -> "Items":
        """Those of a table are `Block`s that are not read yet, so that a task can take one in parts."""
        if isinstance(given, Table):
            return Items(given.blocks, given.block, given.bounds, given.graph, given)
        return given if isinstance(given, Items) else Items(len(given), given.__getitem__, len(given))

    def several(self, start: int, stop: int) -> Task:
        """An argument that gives a list of them."""
        return Task(None, _as_list, *map(self.item, range(start, stop)))


ItemsLike = Items | Table | Sequence[Any]


class Tasks:
    """A step's tasks in flight. The step counts what is `done`, of its `total`."""

    def __init__(self, step: "Step", futures: Futures, total: int, done: int) -> None:
        self._step, self._futures, self._total = step, futures, total
        self.done, self.in_flight = done, 0
        self._began = done, time.perf_counter()

    def has_room(self, uncounted: int = 0) -> bool:
        return self.in_flight - uncounted < self._futures.window()

    def submit(self, tag: Hashable, function: Callable[..., Any], *args: object) -> None:
        self._futures.submit(tag, function, *args)
        self.in_flight += 1

    def wait(self) -> list[tuple[Any, Any]]:
        """The tags and values of those that have ended, which after a while may be none."""
        self.report()
        ended = self._futures.wait()
        self.in_flight -= len(ended)
        return ended

    def report(self) -> None:
        before, began = self._began
        rate = (self.done - before) / (time.perf_counter() - began) if self.done > before else 0.0
        task_bytes = self._step.size / max(1, self._total)
        self._step.report(Activity(self._step.name, self.done, self._total, rate, task_bytes))


@dataclass(frozen=True)
class Step:
    """`size` is the bytes that it reads, and `job` is None where nothing is stored.

    `reductions` holds those of users' graphs that the job has computed.
    """

    name: str
    job: OwnedJob | None
    checkpoints: Checkpoints
    executor: Executor
    report: Callback
    size: int = 0
    log: AccessLog | None = None
    reductions: dict[Key, Any] = field(default_factory=dict)

    @contextmanager
    def open_tasks(
        self, shared: object, total: int, left: int, graph: Graph | None = None, reports_deaths: bool = False
    ) -> Iterator[Tasks]:
        """Each task gets `shared` first. `left` of the step's `total` units of work remain to be done."""
        self.report(Activity(self.name, total - left, total))
        graph = self._compute_reductions(graph) if graph and left else {}
        group = TaskGroup(self.name, shared, graph, left, self.log, reports_deaths)
        with self.executor.open(group) as futures:
            tasks = Tasks(self, futures, total, total - left)
            yield tasks
            tasks.report()

    def as_completed(
        self, function: Callable[[Any], Any], items: Items, positions: Sequence[int]
    ) -> Iterator[tuple[int, Any]]:
        """`function` of these items, one task each, with their positions. Nothing is stored."""
        if not items.count:
            return
        waiting = list(reversed(positions))
        with self.open_tasks(function, items.count, len(waiting), items.graph()) as tasks:
            while waiting or tasks.in_flight:
                while waiting and tasks.has_room():
                    tasks.submit(position := waiting.pop(), apply_checked, items.item(position))
                ended = tasks.wait()
                tasks.done += len(ended)
                yield from ended

    def each(self, function: Callable[[Any], Any], given: ItemsLike) -> list[Any]:
        items = Items.of(given)
        values = dict(self.as_completed(function, items, range(items.count)))
        return [values[position] for position in range(items.count)]

    def _compute_reductions(self, graph: Graph) -> Graph:
        """Gives the graph with their values in it. Else Dask would hold every chunk until they are known."""
        graph = dict(graph)
        for stage in find_reductions(graph):
            if missing := [key for key in stage if key not in self.reductions]:
                with self.executor.open(TaskGroup(self.name, graph=graph, log=self.log)) as futures:
                    for key in missing:
                        futures.persist(key)
                    while any(key not in self.reductions for key in missing):
                        self.report(Activity(self.name))
                        self.reductions.update(futures.wait())
            graph |= {key: self.reductions[key] for key in stage}
        return graph


def apply_checked(function: Callable[[Any], Any], item: Any) -> Any:
    """The function of an item. A block's value is let out only if its files are still as they were listed."""
    value = function(item)
    if hasattr(item, "check"):
        item.check()
    return value


def block_memory(table: Table) -> MemoryRequired:
    # Twice, for the copy that converting or decoding it makes.
    return MemoryRequired(
        2 * table.held_bytes, f"A block of {table.label}", "give the data in smaller chunks"
    )


def saving_interval(least: float, size: int) -> float:
    return least * max(1.0, size / _BYTES_AN_INTERVAL)


def _as_list(*items: object) -> list[object]:
    return list(items)
