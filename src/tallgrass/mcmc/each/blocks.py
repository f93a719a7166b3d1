"""The step that fits: blocks of data sets, each an item of a map."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tallgrass.engine.run import KILLED, Map, MapFunction, Run, StoredValues
from tallgrass.errors import JobError
from tallgrass.mcmc.constraints import Array

MOST_FITS, _MOST_ROWS, _WANTED_BLOCKS = 32, 1 << 13, 16


class Done(NamedTuple):
    """`value` is the digest of a data set's value, or None if it killed its workers. The value itself is
    number `member` of a stored block."""

    position: int
    value: Any
    stored: StoredValues
    member: int = 0


class Fitting(NamedTuple):
    """`function` takes a list of items, and gives a value for each. `item(position)` makes one."""

    function: Callable[[list[Any]], list[Any]]
    item: Callable[[int], Any]
    digest: Callable[[Any], Any]
    is_flagged: Callable[[Any], bool]

    def each(
        self, run: Run, plan: object, blocks: list[Array], digests: Array, before: tuple[int, int] = (0, 0)
    ) -> Iterator[Done]:
        """`before` counts the fits that are done and flagged already. A block that kills its workers is tried
        again, a data set at a time."""
        keys = [xxhash.xxh64_intdigest(block.tobytes() + digests[block].tobytes()) for block in blocks]
        function = MapFunction(partial(_of_block, self.function), 0, partial(_digests, self.digest))
        counts, found = list(before), dict[int, list[Any]]()

        def receive(summaries: dict[int, list[Any]]) -> None:
            found.update(summaries)
            for values in summaries.values():
                counts[0] += len(values)
                counts[1] += sum(map(self.is_flagged, values))
            run.report(("fits done", counts[0]), fits=counts[0], flagged=counts[1])

        run.end_with("fit")
        step = run.begin_step("fit", plan)
        mapping = Map(step, function, _Blocks(blocks, self.item), receive, np.array(keys, np.uint64))
        mapping.run()
        for failure in mapping.failures.values():
            if failure.traceback != KILLED:
                raise failure.error if isinstance(failure.error, Exception) else JobError(failure.traceback)
        for at, values in found.items():
            stored = mapping.locate(np.array([at]))
            for member, (position, value) in enumerate(zip(blocks[at].tolist(), values, strict=True)):
                yield Done(position, value, stored, member)
        lost, nowhere = [blocks[at] for at in sorted(mapping.failures)], StoredValues(step.checkpoints, {})
        yield from (Done(int(block[0]), None, nowhere) for block in lost if len(block) == 1)
        if alone := [each for block in lost if len(block) > 1 for each in block[:, None]]:
            with run.independent():
                yield from self.each(run, "alone", alone, digests, (counts[0], counts[1]))


def blocks_of(positions: Array, sizes: Array, are_batched: bool) -> list[Array]:
    """Small enough to share out, and to lose."""
    most = max(1, min(MOST_FITS, len(positions) // _WANTED_BLOCKS)) if are_batched else 1
    starts, rows = [0], 0
    for at, size in enumerate(sizes[positions].tolist()):
        if at - starts[-1] == most or (rows and rows + size > _MOST_ROWS):
            starts.append(at)
            rows = 0
        rows += size
    return np.split(positions, starts[1:]) if len(positions) else []


class _Blocks(Sequence[Any]):
    def __init__(self, blocks: list[Array], item: Callable[[int], Any]) -> None:
        self._blocks, self._item = blocks, item

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, at: Any) -> Any:
        return list(map(self._item, self._blocks[at].tolist()))


def _of_block(function: Callable[[list[Any]], list[Any]], at: int, block: list[Any]) -> list[Any]:
    return function(block)


def _digests(digest: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    return list(map(digest, values))
