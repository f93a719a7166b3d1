"""A job's steps in their order, and what each is given: a name, a place for checkpoints, a way to compute."""

import re
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from dask.task_spec import Task, TaskRef

from tallgrass.data.source import Graph
from tallgrass.data.table import Table
from tallgrass.engine.executors.executor import Executor, Need, StepGraph
from tallgrass.engine.executors.progress import Listener
from tallgrass.errors import ProbeFailed
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.claims import Activity
from tallgrass.store.history import History
from tallgrass.store.job import OwnedJob

# Work is stored once it has taken this long. With a few such pieces unstored, a kill costs about a second.
SAVE_AFTER_SECONDS = 0.3
# A large value waits longer: that time again for each so many bytes, so that storing takes about a tenth.
_BYTES_AN_INTERVAL = 1 << 22


def saving_interval(least: float, value: object) -> float:
    return least * max(1.0, bytes_in(value) / _BYTES_AN_INTERVAL)


def bytes_in(value: object) -> int:
    return sum(map(bytes_in, value[:16])) if isinstance(value, tuple) else getattr(value, "nbytes", 0)


@dataclass(frozen=True)
class Items:
    """What a step works through. `item(i)` is an argument for a task, which may refer to the `graph`.

    `plan` tells this step from one on other items. A fold `of_large_values` merges each as it comes, in a
    task of its own. That holds fewer at once, and changes no bit.
    """

    count: int
    item: Callable[[int], object]
    plan: object
    graph: Callable[[], Graph] = dict
    table: Table | None = None
    of_large_values: bool = False

    def several(self, start: int, stop: int) -> Task:
        """An argument that gives a list of them."""
        table = self.table
        blocks = None
        if table is not None and not table.pending and self.item == table.block and stop > start + 1:
            blocks = table.tasks_at_once(table.bounds[start : stop + 1])
        return blocks or Task(None, _listed, *map(self.item, range(start, stop)))


def _listed(*items: object) -> list[object]:
    return list(items)


def items_of(sequence: Sequence[Any]) -> Items:
    return Items(len(sequence), sequence.__getitem__, len(sequence))


def blocks_of(table: Table) -> Items:
    """Each is a `Block` that is not read yet, so that a task can take it a panel at a time."""
    return Items(table.blocks, table.block, table.bounds, table.graph, table)


def block_need(table: Table) -> Need:
    # Twice, for the copy that converting or decoding it makes.
    return Need(2 * table.held_bytes, f"A block of {table.label}", "give the data in smaller chunks")


@dataclass(frozen=True)
class Step:
    """`size` is the bytes that it reads. `job` is None where nothing is stored.

    A `witnessed` step stores a digest of one of its values. A `probing` one computes that value again, and
    uses its stored work only if the digest is the same.
    """

    name: str
    job: OwnedJob | None
    checkpoints: Checkpoints
    executor: Executor
    watch: Callable[[Activity], None]
    size: int = 0
    witnessed: bool = False
    probing: bool = False

    def compute(self, graph: StepGraph, wanted: Sequence[TaskRef], total: int) -> list[Any]:
        """Run the graph, whose counted tasks are what is left of `total`."""
        left = sum(isinstance(key, tuple) and key[0] == graph.group for key in graph.tasks)
        began = time.perf_counter()

        def watch(done: int) -> None:
            rate = done / (time.perf_counter() - began) if done else 0.0
            self.watch(Activity(self.name, total - left + done, total, rate, self.size / max(1, total)))

        if total:
            watch(0)
        if not wanted:
            return []
        values = self.executor.compute(graph, wanted, watch)
        watch(left)
        return values

    def each(self, items: Items, function: Callable[..., Any], *leading: object) -> list[Any]:
        """`function(*leading, item)` of each item, one task each, with nothing stored."""
        graph = StepGraph(self.name, items.graph())
        wanted = [graph.add(self.name, function, *leading, items.item(at)) for at in range(items.count)]
        return self.compute(graph, wanted, items.count)

    def require_same(self, found: object, stored: object) -> None:
        if found != stored:
            raise probe_failed(f'its step "{self.name}"')


def probe_failed(what: str) -> ProbeFailed:
    return ProbeFailed(
        f"Something that the job's code refers to has changed, and {what} no longer gives what is stored. "
        "Choose another folder, or replace the job with overwrite=True (--overwrite). If your code gives "
        'other values each time, name it from its first call on, as with version="1".'
    )


class Steps:
    """Steps are known by their names and order, so a job must take the same ones when it is called again."""

    def __init__(
        self,
        executor: Executor,
        job: OwnedJob | None = None,
        listener: Listener | None = None,
        witnessed: bool = False,
        probing: bool = False,
    ) -> None:
        self.executor, self.job, self._listener = executor, job, listener
        self._witnessed, self._probing = witnessed, probing
        self._scope = job.checkpoints if job else Checkpoints(None)
        self.history = 0
        self._activity = Activity(history=job.lease.activity.history if job else History(started=time.time()))
        self._announced = time.monotonic()
        # Within a loop: the number of its iteration, and the passes that had been made before that.
        self.iteration: tuple[int, int] | None = None
        self.passes = 0
        self.begun = 0
        # How many rows pass some filters, as folds have seen.
        self.passed: dict[object, int] = {}
        # What is of no use once the result is published.
        self.spent: list[Checkpoints] = []

    def begin(self, name: str, plan: object = None, table: Table | None = None) -> Step:
        """`table` is the one that the step reads."""
        if table is not None:
            self.executor.require_memory(block_need(table))
        # A step's checkpoints are filed under all that led to it, so a loop that goes further
        # leaves no stale step after it.
        self.remember((name, plan))
        self.begun, self.passes = self.begun + 1, self.passes + (table is not None)
        # The name goes into paths and task keys.
        word = re.sub(r"[^\w ]", "_", name, flags=re.ASCII)[:60].strip() or "step"

        shown = set[str]()

        def watch(activity: Activity) -> None:
            known, is_first = self._activity, activity.step not in shown
            shown.add(activity.step)
            if not activity.rate and (known.step, known.total) == (activity.step, activity.total):
                activity = replace(activity, rate=known.rate)  # That of the last iteration.
            history = known.history.with_step(activity.step, 1, 0.0) if is_first else known.history
            self._announce(replace(activity, figures=known.figures, history=history))

        checkpoints = self._scope.within(f"{word}-{self.history:08x}")
        size = table.rows * table.row_bytes if table else 0
        return Step(word, self.job, checkpoints, self.executor, watch, size, self._witnessed, self._probing)

    def remember(self, event: object) -> None:
        self.history = zlib.crc32(repr(event).encode(), self.history)

    @contextmanager
    def aside(self, scope: Checkpoints | None = None) -> Iterator[None]:
        """Around steps that the later ones don't depend on. With a `scope`, they are filed there afresh."""
        outer = self._scope, self.history
        if scope is not None:
            self._scope, self.history = replace(scope, codec=None), 0
        try:
            yield
        finally:
            self._scope, self.history = outer

    def report(self, figures: dict[str, float], at: tuple[str, int | None] | None = None) -> None:
        """`at` is an axis for their curves, and the place on it. By default, the loop's pass or iteration.

        Figures on an axis of their own replace all earlier ones.
        """
        known = self._activity.figures if at is None else {}
        if at is None and self.iteration is not None:
            number, passes = self.iteration[0], self.passes - self.iteration[1]
            at = ("pass", number * passes) if passes else ("iteration", number)
        (axis, place), history = at or ("report", None), self._activity.history
        for name, value in figures.items():
            history = history.with_point(f"{name} by {axis}", place, value)
        self._announce(replace(self._activity, figures=known | figures, history=history))

    def conclude(self, verdict: str) -> None:
        self._announce(replace(self._activity, history=replace(self._activity.history, verdict=verdict)))

    def _announce(self, activity: Activity) -> None:
        # A step's time includes what the job does with its value, until the next one begins.
        now, step = time.monotonic(), self._activity.step or activity.step or "work"
        activity = replace(activity, history=activity.history.with_step(step, 0, now - self._announced))
        self._activity, self._announced = activity, now
        if self.job is not None:
            if self.job.lease.stopped is not None:
                raise self.job.lease.stopped
            self.job.lease.activity = activity
        if self._listener is not None:
            self._listener(activity)
