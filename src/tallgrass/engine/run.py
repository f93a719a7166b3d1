"""The `Run` that an operation receives. A step whose output is stored is read, not computed."""

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np

from tallgrass.data.read import Data
from tallgrass.data.table import Table
from tallgrass.engine.executors.executor import Executor, Need
from tallgrass.engine.steps.fold import fold
from tallgrass.engine.steps.loop import loop
from tallgrass.engine.steps.map import MapStep, Work
from tallgrass.engine.steps.step import Items, Steps, blocks_of
from tallgrass.engine.streams import stream
from tallgrass.errors import InputError

Item = TypeVar("Item")
Value = TypeVar("Value")


class Run:
    """The steps of a job. Each is stored, so that calling the operation again carries on where it stood.

    Steps are known by their names and order. The functions that they are given may run twice, on any worker,
    so all that matters must be in what they return.
    """

    def __init__(self, steps: Steps, seed: int = 0) -> None:
        self._steps, self._seed = steps, seed

    def fold(
        self,
        name: str,
        table: Data,
        leaf: Callable[[Any], Value],
        merge: Callable[[Value, Value], Value] = operator.add,
        *,
        frames: bool = False,
    ) -> Value:
        """One pass: `leaf` of each block of rows, merged in row order in a fixed tree.

        A block is a 2-D array, CSR for sparse data, or with `frames` a pandas frame.
        """
        items: Items = table
        step = self._steps.begin(name, items.plan, items.table)
        if items.table is not None and not items.table.rows:
            raise InputError(f"{items.table.label} has no rows, so there is nothing to compute.")
        if items.table is None or not items.table.filters:
            value: Value = fold(step, items, leaf, merge)
            return value
        # The rows that pass are counted on the way, which spares them a pass of their own.
        value, passed = fold(step, items, partial(_with_count, leaf), partial(_merge_counted, merge))
        if not passed:
            raise no_row_passes(items.table)
        self._steps.passed[items.table.filters] = passed
        return value

    def map(
        self,
        name: str,
        function: Callable[..., Value],
        items: Iterable[Any],
        *,
        seed: int | None = None,
        retries: int = 0,
    ) -> list[Value]:
        """`function(item)` of each item, or with a seed `function(item, rng)`, in the items' order."""
        given = list(items)
        found = MapStep(self._steps.begin(name, len(given)), Work(partial(_of_item, function)), given).run()
        return [found.digests[position] for position in range(len(given))]

    def loop(
        self,
        name: str,
        start: Value,
        advance: Callable[[Value], Value],
        *,
        until: Callable[[Value], bool] | None = None,
        limit: int,
    ) -> Value:
        """Apply `advance`, which may take steps, until `until` holds or `limit` times: the last state."""
        return loop(self._steps, self._steps.begin(name), start, advance, until or never, limit)

    def rng(self, *key: int | str) -> np.random.Generator:
        """A generator that depends only on the key and on the operation's `seed`, if it has one."""
        return stream(self._seed, *key)

    def report(self, **figures: float) -> None:
        """Show how convergence stands, as in `run.report(residual=r)`."""
        self._report(figures, None)

    def _report(self, figures: dict[str, float], at: tuple[str, int] | None) -> None:
        self._steps.report({name: float(value) for name, value in figures.items()}, at)

    def _identity(self) -> None:
        """A function that captures the run captures no value."""


class InTask(Run):
    """For work that is written in steps, and is small enough for one task. They are taken on the spot."""

    def __init__(self) -> None:
        pass

    def fold(self, name: str, table: Items, leaf: Any, merge: Any = operator.add, **_: object) -> Any:
        return reduce(merge, (leaf(table.item(at)) for at in range(table.count)))

    def map(
        self, name: str, function: Callable[..., Value], items: Iterable[Any], **_: object
    ) -> list[Value]:
        return [function(item) for item in items]

    def loop(self, name: str, start: Any, advance: Any, *, until: Any = None, limit: int) -> Any:
        for _ in range(limit):
            if until and until(start):
                break
            start = advance(start)
        return start

    def _report(self, figures: dict[str, float], at: tuple[str, int] | None) -> None:
        pass


def unstored_run(executor: Executor) -> Run:
    return Run(Steps(executor))


def once(run: Run, name: str, work: Callable[[], Value]) -> Value:
    """Only the value is kept of the steps that the work takes, which may store much."""
    nothing: Any = None
    value: Value = run.loop(name, nothing, lambda _: work(), limit=1)
    return value


def report_at(run: Run, axis: str, place: int, **figures: float) -> None:
    """As `run.report`, on curves with an axis of their own."""
    run._report(figures, (axis, place))


def require_memory(run: Run, need: Need) -> None:
    """Refuse the job unless each task can have that much."""
    run._steps.executor.require_memory(need)


def rows_passing(run: Run, table: Table) -> int:
    """Those that the filters pass. Later steps don't depend on whether they had to be counted."""
    if table.filters and table.filters not in run._steps.passed:
        with run._steps.aside():
            run.fold("filter", blocks_of(table), _zero)
    return run._steps.passed[table.filters] if table.filters else table.rows


def no_row_passes(table: Table) -> InputError:
    return InputError(
        f"No row of {table.label} passes the filter. Check where, and the spelling of its values."
    )


def never(state: object) -> bool:
    return False


def _of_item(function: Callable[[Item], Value], position: int, item: Item) -> Value:
    return function(item)


def _with_count(leaf: Callable[[Any], Value], block: Any) -> tuple[Value, int]:
    return leaf(block), block.count


def _merge_counted(
    merge: Callable[[Value, Value], Value], a: tuple[Value, int], b: tuple[Value, int]
) -> tuple[Value, int]:
    return merge(a[0], b[0]), a[1] + b[1]


def _zero(block: object) -> int:
    return 0
