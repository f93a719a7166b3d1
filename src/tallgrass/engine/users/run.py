"""The `Run` of a user's operation, whose values have any of many types, and whose steps are not trusted to be
the same from one call to the next."""

import operator
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from tallgrass.arguments import whole_number
from tallgrass.data.description import describe_table
from tallgrass.data.read import Data, read
from tallgrass.data.table import Table
from tallgrass.engine.run import Run, Value, never
from tallgrass.engine.steps.fold import fold
from tallgrass.engine.steps.loop import loop
from tallgrass.engine.steps.map import MapStep, Work
from tallgrass.engine.steps.step import Step, blocks_of
from tallgrass.engine.users.blocks import Folding
from tallgrass.engine.users.items import OfItem, listed, require_function
from tallgrass.errors import InputError, ResumeWarning
from tallgrass.identity.findings import Findings
from tallgrass.identity.identify import digest_of_data, keys_of_items, survey
from tallgrass.store.listing import Listing
from tallgrass.store.packing import unpack
from tallgrass.store.values import Values


class UsersRun(Run):
    """`known` is all that the job's identity covers. A step is filed under whatever else it is given, such as
    an argument that has grown, unless the user's `version` vouches for that."""

    def __init__(
        self, run: Run, known: Findings, tables: Iterable[Table], versioned: bool, grows: bool
    ) -> None:
        super().__init__(run._steps, run._seed)
        self._known, self._versioned, self._grows = known, versioned, grows
        self._tables = list(tables)
        known.met |= {id(table): table for table in self._tables}

    def fold(
        self,
        name: str,
        table: Data,
        leaf: Callable[[Any], Value],
        merge: Callable[[Value, Value], Value] = operator.add,
        *,
        frames: bool = False,
    ) -> Value:
        _check(name, leaf=leaf, merge=merge)
        rows, identity = self._opened(table)
        items = blocks_of(rows)
        if frames:
            from tallgrass.data.as_frames import frame_block

            items = replace(items, item=partial(frame_block, rows))
        step, values = self._step(name, (items.plan, identity, frames), (leaf, merge), rows)
        folding = Folding(leaf, merge, values)
        total = fold(step, items, folding.leaf, folding.merge) if rows.rows else ()
        if not total:
            cause = "that fail the filter or have" if rows.filters else "with"
            left = f" left once those {cause} missing values are dropped" * bool(rows.rows)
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
        _check(name, function=function)
        given, seed = listed(items), None if seed is None else whole_number("seed", seed, 0)
        step, values = self._step(name, seed, function)
        step = replace(step, checkpoints=replace(step.checkpoints, codec=None))
        work = Work(OfItem(function, seed, name, values), whole_number("retries", retries, 0))
        keys = keys_of_items(given, with_code=False) if step.job else None
        found = MapStep(step, work, given, keys).run()
        found.raise_first(len(given))
        return [unpack(found.digests.pop(position), values) for position in range(len(given))]

    def loop(
        self,
        name: str,
        start: Value,
        advance: Callable[[Value], Value],
        *,
        until: Callable[[Value], bool] | None = None,
        limit: int,
    ) -> Value:
        _check(name, advance=advance, until=until or never)
        step, values = self._step(name, None, (start, advance, until))

        def advanced(state: Value) -> Value:
            # The start is used again by a probe, and `advance` may change it.
            later: Value = values.as_stored(advance(values.as_stored(state) if state is first else state))
            return later

        first: Value = values.as_stored(start)
        return loop(self._steps, step, first, advanced, until or never, whole_number("limit", limit, 0))

    def _step(
        self, name: str, plan: object, given: object, table: Table | None = None
    ) -> tuple[Step, Values]:
        step = self._steps.begin(name, plan, table)
        values = Values(self._known.classes | survey(given, self._known).classes, loaded=True)
        checkpoints = step.checkpoints
        if step.job is not None and (self._grows or not self._versioned):
            digest = digest_of_data(given, self._known)[:16]
            if not self._grows and set(checkpoints.names()) - {digest, f"{digest}-stopovers"}:
                warnings.warn(
                    f'The step "{name}" is given other values than when it was stored, so it is computed '
                    "again. Take random numbers from run.rng, and keep clocks out of its functions.",
                    ResumeWarning,
                    stacklevel=3,
                )
            checkpoints = checkpoints.within(digest)
        return replace(step, checkpoints=replace(checkpoints, codec=values)), values

    def _opened(self, data: Data) -> tuple[Table, object]:
        """The table, and what tells it from the job's own tables and from other data."""
        sources = [source for table in self._tables for source in table.sources]
        if isinstance(data, Table) and all(source in sources for source in data.sources):
            return data, (data.layout(sources.index), digest_of_data(data.functions, self._known))
        table, job = read(data), self._steps.job
        if job is None:
            return table.parsed(), None
        roots = {str(each.root): each if each.whole else None for each in table.listings}
        prints = {
            str(each.root): (roots[str(each.root)] or Listing.of(each.root)).fingerprint
            for each in {each.root: each for each in table.listings}.values()
        }
        if prints.items() - job.manifest.also_read.items():
            job.record(replace(job.manifest, also_read=job.manifest.also_read | prints))
        lazy = digest_of_data([*(source.lazy for source in table.sources), *table.functions], self._known)
        return table.parsed(), (describe_table(table)["fingerprint"], lazy)


def _check(name: object, **functions: object) -> None:
    if not isinstance(name, str):
        raise InputError(f'A step begins with its name, as in run.fold("sums", ...), not {name!r:.60}.')
    for role, function in functions.items():
        require_function(role, function)
