"""The `Run` that an algorithm receives. A step whose output is stored is read, not computed."""

import operator
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from numpy.typing import NDArray

from tallgrass.data.block import Block
from tallgrass.data.kept import count_rows
from tallgrass.data.row_map import RowMap
from tallgrass.data.staging import Scratch
from tallgrass.data.table import Table
from tallgrass.engine.chunked import ChunkedArray
from tallgrass.engine.executors.executor import Executor, StepGraph
from tallgrass.engine.executors.progress import Listener
from tallgrass.engine.steps.fold import fold
from tallgrass.engine.steps.segments import Advance, segments
from tallgrass.engine.steps.step import Step
from tallgrass.engine.steps.units import units
from tallgrass.engine.steps.writing import write_chunks, write_rows, write_whole
from tallgrass.errors import InputError
from tallgrass.store.arrays import ArraySpec
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError
from tallgrass.store.claims import Activity
from tallgrass.store.job import OwnedJob

Item = TypeVar("Item")
Value = TypeVar("Value")

_LATEST = "latest"


class Run:
    """Steps are known by their names and order, so an algorithm must take the same ones when called again.

    Leaves, merges and units are pure: they may run twice, and must not change their arguments.
    """

    def __init__(self, executor: Executor, job: OwnedJob | None = None, listener: Listener | None = None):
        self._executor = executor
        self._job = job
        self._listener = listener
        self._scope = job.checkpoints if job else None
        self._history = 0
        self._activity = Activity()

    def fold(
        self, name: str, table: Table, leaf: Callable[[Block], Value], merge: Callable[[Value, Value], Value]
    ) -> Value:
        """One pass: `leaf` of each block, merged in row order."""
        step = self._step_over(name, table.bounds, table)
        if not table.rows:
            raise InputError(f"{table.label} has no rows, so there is nothing to compute.")
        value: Value = fold(step, table.blocks, table.block, leaf, merge, table.graph)
        return value

    def fold_items(
        self,
        name: str,
        items: Sequence[Item],
        leaf: Callable[[Item], Value],
        merge: Callable[[Value, Value], Value],
    ) -> Value:
        """A fold over any small, picklable items, at least one."""
        value: Value = fold(self.step(name, len(items)), len(items), items.__getitem__, leaf, merge)
        return value

    def units(self, name: str, function: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
        """`function` of each item, one task each."""
        return units(self.step(name, len(items)), function, items)

    def each(self, name: str, function: Callable[[Any], Value], items: Sequence[Any] | Table) -> list[Value]:
        """`function` of each item or block, for tasks that store their own work. Later steps ignore it."""
        graph = StepGraph(name, items.graph() if isinstance(items, Table) else None)
        items = list(map(items.block, range(items.blocks))) if isinstance(items, Table) else items
        history, step = self._history, self.step(name)
        self._history = history
        return step.compute(graph, [graph.add(name, function, item) for item in items], len(items))

    @contextmanager
    def shelf(self, name: str) -> Iterator[Checkpoints]:
        """A place where tasks leave objects for later ones. It outlasts a failure, but not the block."""
        checkpoints = self.step(name).checkpoints
        if checkpoints is not None:
            yield checkpoints
            checkpoints.folder.remove(checkpoints.prefix)
            return
        scratch = Scratch()
        try:
            self._executor.expect_folder(scratch.folder, "Converted input is kept there: give `out` (--out).")
            yield Checkpoints(scratch.folder, name)
        finally:
            scratch.remove()

    def segments(
        self, name: str, advance: Advance, starts: Sequence[Any], arrays: Sequence[ArraySpec]
    ) -> dict[str, ChunkedArray]:
        """Advance each start, a lane, segment by segment. Longer arrays carry the same step on."""
        written = segments(self.step(name), advance, starts, arrays)
        self._remember(arrays[0].shape)
        return written

    def write_rows(self, path: str, dims: tuple[str, ...], table: Table, rows: RowMap) -> ChunkedArray:
        """Store a function of each row as the array at `path`. Later steps don't depend on it."""
        history, table = self._history, table.only(rows.columns)
        if table.drop:
            table = table.counted(self.fold("count", table, _count_as_tuple, operator.add))
        written = write_rows(self._step_over("write", path, table), path, dims, table, rows)
        self._history = history
        return written

    def write_chunks(
        self,
        name: str,
        specs: Sequence[ArraySpec],
        items: Sequence[Item],
        function: Callable[[Item], Sequence[NDArray[Any]]],
    ) -> dict[str, ChunkedArray]:
        """Fill arrays that are chunked alike, along their first axis only: a chunk of each from each item."""
        step = self.step(name, [spec.shape for spec in specs])
        return {each.spec.path: each for each in write_chunks(step, specs, items.__getitem__, function)}

    def write_whole(
        self, arrays: Mapping[str, tuple[tuple[str, ...], NDArray[Any]]]
    ) -> dict[str, ChunkedArray]:
        """Store small arrays, given by path with their dimensions."""
        step = self.step("store", [(path, values.shape) for path, (_, values) in arrays.items()])
        return dict(zip(arrays, write_whole(step, arrays), strict=True))

    def iterate(
        self,
        name: str,
        start: Value,
        advance: Callable[[Value], Value],
        *,
        until: Callable[[Value], bool],
        limit: int,
    ) -> Value:
        """Apply `advance`, which takes steps, until `until` holds or `limit` times.

        Only the latest state is kept. A larger limit carries the same loop on.
        """
        checkpoints = self.step(name).checkpoints
        outer = self._scope, self._history
        count, state = 0, start
        if checkpoints is not None:
            with suppress(DamagedError):
                count, state = checkpoints.load(_LATEST)
        while count < limit and not until(state):
            self._scope, self._history = checkpoints and checkpoints.within(str(count)), 0
            state = advance(state)
            count += 1
            if checkpoints is not None:
                checkpoints.save(_LATEST, (count, state))
                checkpoints.remove(str(count - 1))
        self._scope, self._history = outer
        self._remember(count)
        return state

    def report(self, **figures: float) -> None:
        """Show how convergence stands, as in `run.report(residual=r)`."""
        latest = {name: float(value) for name, value in figures.items()}
        self._announce(replace(self._activity, figures=self._activity.figures | latest))

    def require_memory(self, size: int, purpose: str, remedy: str) -> None:
        """Refuse the job unless each task can have this many bytes. `remedy` follows "or" in the error."""
        self._executor.require_memory(size, purpose, remedy)

    def step(self, name: str, plan: object = None) -> Step:
        """Begin a step. For the engine: algorithms call the kinds above."""
        # A step's checkpoints are filed under all that led to it, so a loop that goes further
        # leaves no stale step after it.
        self._remember((name, plan))
        checkpoints: Checkpoints | None = self._scope and self._scope.within(f"{name}-{self._history:08x}")

        def watch(activity: Activity) -> None:
            known = self._activity
            if not activity.rate and (known.step, known.total) == (activity.step, activity.total):
                activity = replace(activity, rate=known.rate)  # That of the last iteration.
            self._announce(replace(activity, figures=known.figures))

        return Step(name, self._job, checkpoints, self._executor, watch)

    def _step_over(self, name: str, plan: object, table: Table) -> Step:
        # Twice, for the copy that converting or decoding it makes.
        self.require_memory(
            2 * table.held_bytes, f"A block of {table.label}", "give the data in smaller chunks"
        )
        return replace(self.step(name, plan), size=table.rows * table.row_bytes)

    def _remember(self, event: object) -> None:
        self._history = zlib.crc32(repr(event).encode(), self._history)

    def _announce(self, activity: Activity) -> None:
        self._activity = activity
        if self._job is not None:
            if self._job.lease.stopped is not None:
                raise self._job.lease.stopped
            self._job.lease.activity = activity
        if self._listener is not None:
            self._listener(activity)


def _count_as_tuple(block: Block) -> tuple[int, ...]:
    return (count_rows(block),)
