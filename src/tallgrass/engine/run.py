"""The `Run` through which an algorithm takes its steps. One that is stored is read, not computed."""

import operator
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
from dask.typing import Key
from numpy.typing import NDArray

from tallgrass.data.table import Table
from tallgrass.engine.executors import current_client, make_executor
from tallgrass.engine.executors.executor import Executor, MemoryRequired
from tallgrass.engine.executors.threads import Inline
from tallgrass.engine.progress import Callback, Progress
from tallgrass.engine.results.arrays import ChunkedArray
from tallgrass.engine.results.rows import open_result
from tallgrass.engine.steps import step as settings
from tallgrass.engine.steps.fold import fold, size_of
from tallgrass.engine.steps.in_task import reduce_resumably
from tallgrass.engine.steps.map import KILLED, Map, MapFunction, StoredValues
from tallgrass.engine.steps.scratch import Columns, load_part, shuffle
from tallgrass.engine.steps.segments import Advance, SegmentCallback, Segments
from tallgrass.engine.steps.step import Items, ItemsLike, Step, block_memory, saving_interval
from tallgrass.engine.steps.verify import find_damaged_rows
from tallgrass.engine.steps.write import write_chunks
from tallgrass.errors import InputError
from tallgrass.identity.accesses import AccessLog
from tallgrass.store.arrays import ArraySpec, Index
from tallgrass.store.attempts import Activity
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError
from tallgrass.store.job import OwnedJob
from tallgrass.store.saving import whole_spec, write_whole
from tallgrass.store.scratch import Scratch
from tallgrass.streams import stream

# Beside `Run`, the types of its methods' arguments, and what runs inside its tasks.
__all__ = [
    "KILLED",
    "Checkpoints",
    "Columns",
    "Items",
    "Map",
    "MapFunction",
    "Run",
    "StoredValues",
    "load_part",
    "reduce_resumably",
]

Value = TypeVar("Value")
_LATEST = "latest"


class Run:
    """The steps of a job. They are known by their names and order, so a call that resumes takes the same.

    The functions that they are given may run twice, on any worker, so all that matters must be in what they
    return.
    """

    def __init__(
        self,
        executor: Executor,
        job: OwnedJob | None = None,
        callback: Callback | None = None,
        seed: int = 0,
        log: AccessLog | None = None,
    ) -> None:
        self.executor, self.job, self._seed, self._log = executor, job, seed, log
        self.progress = Progress(job.lease if job else None, callback)
        # A step's checkpoints are filed in the scope under a hash of the steps that led to it, so a loop that
        # goes further leaves no stale step after it.
        self._scope, self._history = job.checkpoints if job else Checkpoints(None), 0
        self.steps_begun = self._passes = 0
        # Within a loop: the number of its iteration, and the passes that had been made before that.
        self._iteration: tuple[int, int] | None = None
        self._reductions: dict[Key, Any] = {}
        # How many rows pass some filters, as steps have seen.
        self.rows_passing: dict[object, int] = {}
        # What is of no use once the result is published.
        self.spent: list[Checkpoints] = []

    @classmethod
    def unstored(cls) -> Self:
        """For a result's method, on the current client or else on threads."""
        return cls(make_executor(current_client()))

    @classmethod
    def inline(cls) -> Self:
        """For steps that are small enough to be taken in the calling thread, such as within a task."""
        return cls(Inline())

    def fold(
        self,
        name: str,
        items: ItemsLike,
        leaf: Callable[[Any], Value],
        merge: Callable[[Value, Value], Value] = operator.add,
    ) -> Value:
        """`leaf` of each item, or of each block of a table, merged in their order in a fixed tree."""
        items = Items.of(items)
        step, table = self.begin_step(name, items.plan, items.table), items.table
        if table is not None and not table.rows:
            raise InputError(f"{table.label} has no rows, so there is nothing to compute.")
        value: Value
        if table is None or not table.filters:
            value = fold(step, items, leaf, merge)
            return value
        # The rows that pass are counted on the way, which spares them a pass of their own.
        value, passed = fold(step, items, partial(_with_count, leaf), partial(_merge_counted, merge))
        self.note_rows_passing(table, passed)
        return value

    def map(self, name: str, function: Callable[[Any], Value], items: Iterable[Any]) -> list[Value]:
        """`function(item)` of each item, in the items' order."""
        given, values = list(items), dict[int, Value]()
        Map(
            self.begin_step(name, len(given)), MapFunction(partial(_of_item, function)), given, values.update
        ).run()
        return [values[position] for position in range(len(given))]

    def each(self, name: str, function: Callable[[Any], Value], items: ItemsLike) -> list[Value]:
        """As `map`, for tasks that keep their own work in a scratch store. Later steps don't depend on it."""
        with self.independent():
            return self.begin_step(name).each(function, items)

    def loop(
        self,
        name: str | Step,
        start: Value,
        advance: Callable[[Value], Value],
        *,
        until: Callable[[Value], bool] | None = None,
        limit: int,
    ) -> Value:
        """Apply `advance`, which may take steps, until `until` holds or `limit` times: the last state.

        Only the latest state is kept, and a larger limit carries it on.
        """
        step = self.begin_step(name) if isinstance(name, str) else name
        checkpoints, key = step.checkpoints, _LATEST
        count, state = checkpoints.get(key) or (0, start)
        if count > limit:
            key = f"until-{limit}"
            count, state = checkpoints.get(key) or (0, start)
        with_steps, saved = list[int](), time.monotonic()
        is_over = count >= limit or (until is not None and until(state))
        while not is_over:
            begun = self.steps_begun
            with self._within_iteration(checkpoints, count):
                state = advance(state)
            if self.steps_begun > begun:
                with_steps.append(count)
            count += 1
            is_over = count >= limit or (until is not None and until(state))
            waited = time.monotonic() - saved
            if is_over or (
                waited > settings.SAVE_AFTER_SECONDS
                and waited > saving_interval(settings.SAVE_AFTER_SECONDS, size_of(state))
            ):
                checkpoints.save(key, (count, state))
                for each in with_steps:
                    checkpoints.remove(str(each))
                if self.steps_begun == begun:
                    step.report(Activity(step.name, count, limit))
                with_steps, saved = [], time.monotonic()
        self.depend_on(count)
        last: Value = state
        return last

    def once(self, name: str, work: Callable[[], Value]) -> Value:
        """Only the value is kept of the steps that the work takes, which may store much."""
        nothing: Any = None
        value: Value = self.loop(name, nothing, lambda _: work(), limit=1)
        return value

    def write_chunks(
        self,
        name: str,
        specs: Sequence[ArraySpec],
        items: ItemsLike,
        function: Callable[[Any], Sequence[NDArray[Any]]],
    ) -> dict[str, ChunkedArray]:
        """Fill arrays that are chunked alike, along their first axis only: a chunk of each from each item."""
        items = Items.of(items)
        return write_chunks(self.begin_step(name, items.plan, items.table), specs, items, function)

    def write_segments(
        self, name: str, advance: Advance, starts: Sequence[Any], callback: SegmentCallback | None = None
    ) -> Segments:
        """A step that advances each start segment by segment. Its `fill` takes the arrays, ever longer ones.

        The steps after each `fill` are known by its length alone.
        """
        step = self.begin_step(name)
        history = self._history

        def on_reached(shape: Index) -> None:
            self._history = history
            self.depend_on(shape)

        return Segments(step, advance, starts, callback, on_reached)

    def write_arrays(
        self, arrays: Mapping[str, tuple[tuple[str, ...], NDArray[Any]]]
    ) -> dict[str, ChunkedArray]:
        """Store arrays that the driver holds, given by path with their dimensions."""
        step = self.begin_step("store", [(path, values.shape) for path, (_, values) in arrays.items()])
        if self.job is None:
            return {path: ChunkedArray.held(path, values, dims) for path, (dims, values) in arrays.items()}
        held = {whole_spec(path, values, dims): values for path, (dims, values) in arrays.items()}
        written = write_whole(self.job, held, step.checkpoints.prefix)
        return {each.spec.path: ChunkedArray.stored(each) for each in written}

    @contextmanager
    def scratch(self, name: str, until_published: bool = False) -> Iterator[Checkpoints]:
        """A store where tasks leave objects for later ones. In a job folder it outlasts a failure."""
        checkpoints = self.begin_step(name).checkpoints
        if self.job is None:
            temporary = Scratch()
            try:
                self.executor.require_folder(
                    temporary.folder, "Converted input is kept there: give `out` (--out)."
                )
                yield Checkpoints(temporary.folder, name)
            finally:
                temporary.remove()
        elif until_published:
            self.spent.append(checkpoints)
            yield checkpoints
        else:
            yield checkpoints
            checkpoints.remove()

    def shuffle(
        self,
        scratch: Checkpoints,
        blocks: ItemsLike,
        parts: int,
        rows_of: Callable[[Any], tuple[Any, Columns]],
        build: Callable[[int, list[Columns]], Any],
    ) -> None:
        """Sort a table's rows into parts, which tasks then read with `load_part`.

        `rows_of(block)` gives the part of each row, and the rows. `build(part, pieces)` gives what is stored
        of a part, from its pieces in the order of the table. Parts that are there already are kept.
        """
        shuffle(self.each, scratch, Items.of(blocks), parts, rows_of, build)

    def previous_result(self) -> Any:
        """The result that this call adds to, if any, unless it is too damaged to open."""
        job = self.job
        if job is None or job.published.id != job.manifest.id or job.published.result is None:
            return None
        try:
            return open_result(job.folder, job.published)
        except DamagedError:
            return None

    def find_damaged_rows(self, arrays: Iterable[ChunkedArray]) -> list[slice]:
        """Those along the first axis of stored arrays whose chunks are not as they were written."""
        with self.independent():
            return find_damaged_rows(self.begin_step("verify"), arrays)

    def count_rows(self, table: Table) -> int:
        """Those that the filters pass. Later steps don't depend on whether they had to be counted."""
        if table.filters and table.filters not in self.rows_passing:
            with self.independent():
                self.fold("filter", table, _zero)
        return self.rows_passing[table.filters] if table.filters else table.rows

    def note_rows_passing(self, table: Table, count: int) -> None:
        if not count:
            raise InputError(
                f"No row of {table.label} passes the filter. Check where, and the spelling of its values."
            )
        self.rows_passing[table.filters] = count

    def require_memory(self, required: MemoryRequired) -> None:
        """Refuse the job unless each task can have that much."""
        self.executor.require_memory(required)

    def rng(self, *key: int | str) -> np.random.Generator:
        """A generator that depends only on the key and on the operation's `seed`, if it has one."""
        return stream(self._seed, *key)

    def set_goal(self, figure: str, target: float, rises: bool = False) -> None:
        """The job is nearly over once it reports that value of the figure."""
        self.progress.set_goal(figure, target, rises)

    def end_with(self, step: str) -> None:
        """The job is nearly over once that step is."""
        self.progress.is_last = lambda activity: activity.step == step

    def report(self, at: tuple[str, int] | None = None, /, **figures: float) -> None:
        """Show how convergence stands. `at` is an axis for its curves and the place on it.

        By default that is the loop's pass or iteration.
        """
        axis, place = at or ("report", None)
        if at is None and self._iteration is not None:
            number, passes = self._iteration[0], self._passes - self._iteration[1]
            axis, place = ("pass", number * passes) if passes else ("iteration", number)
        shown = {name: float(value) for name, value in figures.items()}
        self.progress.report_figures(shown, axis, place, alone=at is not None)

    def begin_step(self, name: str, plan: object = None, table: Table | None = None) -> Step:
        """`plan` tells it from a step of that name on other items, and `table` is the one that it reads."""
        size = 0
        if table is not None:
            self.require_memory(block_memory(table))
            size = table.rows * table.row_bytes
            self._passes += 1
        self.depend_on((name, plan))
        self.steps_begun += 1
        shown = set[str]()

        def report(activity: Activity) -> None:
            self.progress.report_step(activity, is_first=activity.step not in shown)
            shown.add(activity.step)

        # The name goes into paths and task keys.
        word = re.sub(r"[^\w ]", "_", name, flags=re.ASCII)[:60].strip() or "step"
        checkpoints = self._scope.within(f"{word}-{self._history:08x}")
        return Step(word, self.job, checkpoints, self.executor, report, size, self._log, self._reductions)

    def depend_on(self, event: object) -> None:
        """The steps from here on are other ones, if the event is."""
        self._history = zlib.crc32(repr(event).encode(), self._history)

    @contextmanager
    def independent(self) -> Iterator[None]:
        """Around steps that the later ones don't depend on."""
        outer = self._scope, self._history
        try:
            yield
        finally:
            self._scope, self._history = outer

    @contextmanager
    def _within_iteration(self, loop: Checkpoints, count: int) -> Iterator[None]:
        outer, self._iteration = self._iteration, (count + 1, self._passes)
        try:
            with self.independent():
                self._scope, self._history = replace(loop.within(str(count)), codec=None), 0
                yield
        finally:
            self._iteration = outer

    def _identity(self) -> None:
        """A function that captures the run captures no value."""


def _of_item(function: Callable[[Any], Value], position: int, item: Any) -> Value:
    return function(item)


def _with_count(leaf: Callable[[Any], Value], block: Any) -> tuple[Value, int]:
    return leaf(block), block.count


def _merge_counted(
    merge: Callable[[Value, Value], Value], a: tuple[Value, int], b: tuple[Value, int]
) -> tuple[Value, int]:
    return merge(a[0], b[0]), a[1] + b[1]


def _zero(block: object) -> int:
    return 0
