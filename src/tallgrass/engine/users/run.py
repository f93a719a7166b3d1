"""The `Run` of a user's operation, whose values have any of many types.

Its steps are not trusted to be the same from one call to the next, so each is filed under what it is given.
"""

import operator
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tallgrass.arguments import require_function, whole_number
from tallgrass.data.description import describe_table
from tallgrass.data.read import Data, read
from tallgrass.data.table import Table
from tallgrass.engine import run as engine
from tallgrass.engine.steps import in_task
from tallgrass.engine.steps.fold import fold
from tallgrass.engine.steps.map import Map, MapFunction
from tallgrass.engine.steps.step import Items, Step
from tallgrass.engine.users.blocks import BlockFold
from tallgrass.engine.users.items import ItemFunction, list_items
from tallgrass.errors import InputError, ResumeWarning
from tallgrass.identity.accesses import fingerprint, fingerprint_named, paths_in
from tallgrass.identity.digest import Findings
from tallgrass.identity.identify import digest_of_data, keys_of_items, survey
from tallgrass.store.records import unpack
from tallgrass.store.values import ValueCodec

Value = TypeVar("Value")


class Run:
    """The steps of a job. Each is stored, so that calling the operation again carries on where it stood.

    Steps are known by their names and order. The functions that they are given may run twice, on any worker,
    so all that matters must be in what they return.
    """

    def __init__(self, steps: engine.Run, known: Findings, tables: Iterable[Table], grows: bool) -> None:
        # What the job's identity covers, which a step's need not.
        self._steps, self._known, self._grows = steps, known, grows
        self._tables = list(tables)
        known.met |= {id(table): table for table in self._tables}
        # Where the work stands, for random numbers: the loops that it is in, and the steps taken there.
        self._place, self._taken = tuple[str | int, ...](), Counter[str]()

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
        _check(name, leaf=leaf, merge=merge)
        rows, identity = self._open(table, frames)
        items = Items.of(rows)
        if frames:
            from tallgrass.data.frames import frame_blocks

            items = replace(items, item=frame_blocks(replace(rows, text_gaps=True)))
        step, values = self._begin_step(name, (items.plan, identity, frames), (leaf, merge), rows)
        blocks = BlockFold.of(rows, leaf, merge, values)
        total = fold(step, items, blocks.leaf, blocks.merge) if rows.rows else ()
        if not total:
            cause = "that fail the filter or have" if rows.filters else "with"
            left = f" left once those {cause} missing values are dropped" if rows.rows else ""
            raise InputError(f"{rows.label} has no rows{left}, so there is nothing to compute.")
        value: Value = values.as_stored(total[0])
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
        _check(name, function=function)
        given, seed = list_items(items), None if seed is None else whole_number("seed", seed, 0)
        step, values = self._begin_step(name, seed, function)
        step = replace(step, checkpoints=replace(step.checkpoints, codec=None))
        self._depend_on_files(given)
        of_item = ItemFunction(function, seed, self._next_place(name), values)
        keys, packed = keys_of_items(given, with_code=False) if step.job else None, dict[int, bytes]()
        mapping = Map(
            step, MapFunction(of_item.pack, whole_number("retries", retries, 0)), given, packed.update, keys
        )
        mapping.run()
        mapping.raise_first_failure()
        return [unpack(packed.pop(position), values) for position in range(len(given))]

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
        _check(name, advance=advance, until=until or bool)
        step, values = self._begin_step(name, None, (start, advance, until))
        place = self._next_place(name)

        def iterate(counted: tuple[int, Value]) -> tuple[int, Value]:
            count, state = counted
            outer = self._place, self._taken
            self._place, self._taken = (*place, count), Counter()
            try:
                return count + 1, values.as_stored(advance(state))
            finally:
                self._place, self._taken = outer

        last: tuple[int, Value] = self._steps.loop(
            step,
            (0, values.as_stored(start)),
            iterate,
            until=lambda counted: until is not None and until(counted[1]),
            limit=whole_number("limit", limit, 0),
        )
        return last[1]

    def rng(self, *key: int | str) -> np.random.Generator:
        """A generator that depends only on the key and on the operation's `seed`, if it has one."""
        return self._steps.rng(*key)

    def report(self, **figures: float) -> None:
        """Show how convergence stands, as in `run.report(residual=r)`."""
        self._steps.report(**figures)

    def _next_place(self, name: str) -> tuple[str | int, ...]:
        """A key that no other step of the job has."""
        earlier = self._taken[name]
        self._taken[name] += 1
        return (*self._place, name, earlier) if earlier else (*self._place, name)

    def _begin_step(
        self, name: str, plan: object, given: object, table: Table | None = None
    ) -> tuple[Step, ValueCodec]:
        step = self._steps.begin_step(name, plan, table)
        values = ValueCodec(self._known.classes | survey(given, self._known).classes, loaded=True)
        checkpoints = step.checkpoints
        if step.job is not None:
            digest = digest_of_data(given, self._known)[:16]
            if not self._grows and set(checkpoints.names()) - {digest, digest + in_task.SUFFIX}:
                warnings.warn(
                    f'The step "{name}" is given other values than when it was stored, so it is computed '
                    "again. Take random numbers from run.rng, and keep clocks out of its functions.",
                    ResumeWarning,
                    stacklevel=3,
                )
            checkpoints = checkpoints.within(digest)
        return replace(step, checkpoints=replace(checkpoints, codec=values)), values

    def _open(self, data: Data, frames: bool) -> tuple[Table, object]:
        """The table, and what tells it from the job's own tables and from other data."""
        sources = [source for table in self._tables for source in table.sources]
        if isinstance(data, Table) and all(source in sources for source in data.sources):
            return data, (data.layout(sources.index), digest_of_data(data.functions, self._known))
        table = replace(read(data), spellings=frames)
        if self._steps.job is None:
            return table.parsed(), None
        self._record_inputs({root: fingerprint(root) for root in {str(each.root) for each in table.listings}})
        lazy = digest_of_data(
            [*(source.origin.lazy for source in table.sources), *table.functions], self._known
        )
        return table.parsed(), (describe_table(table)["fingerprint"], lazy)

    def _depend_on_files(self, values: Iterable[Any]) -> None:
        if self._steps.job is not None and not isinstance(values, range):
            self._record_inputs(fingerprint_named(path for each in values for path in paths_in(each)))

    def _record_inputs(self, files: Mapping[str, str]) -> None:
        """Each stays as it was first seen."""
        job = self._steps.job
        if job is not None and files.keys() - job.manifest.also_read.keys():
            job.record(replace(job.manifest, also_read={**files, **job.manifest.also_read}))

    def _identity(self) -> None:
        """A function that captures the run captures no value."""


def _check(name: object, **functions: object) -> None:
    if not isinstance(name, str):
        raise InputError(f'A step begins with its name, as in run.fold("sums", ...), not {name!r:.60}.')
    for role, function in functions.items():
        require_function(role, function)
