"""Copies of a user's costly chunks, where one block takes several and a kill would lose them all."""

import itertools
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dask.sizeof import sizeof
from dask.task_spec import Task

from tallgrass.data.sources.lazy import foreign_chunk
from tallgrass.engine.steps.clock import Clock
from tallgrass.errors import InputError
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.listing import Watch
from tallgrass.store.values import Values

# A chunk is stored if it took several times as long as storing it will.
_LEAST_SECONDS, _BYTES_A_SECOND = 0.03, 3e7


def spares_of(block: int) -> str:
    return f"chunks-{block}"


def with_spares(block: Any, spares: Checkpoints, has_some: bool, clock: Clock) -> tuple[Any, bool]:
    """The task of a block, with its chunks stored or restored; and whether it has several."""
    chunks = _found(block, foreign_chunk)
    if len({chunk.args[0] for chunk in chunks}) < 2:
        return block, False
    spares, numbers = replace(spares, codec=Values()), itertools.count()
    stored, watches = set(spares.names() if has_some else ()), _found(block, Watch)

    def rewritten(node: Any) -> Any:
        if not isinstance(node, Task):
            return node
        if node.func is not foreign_chunk:
            return Task(None, node.func, *map(rewritten, node.args))
        name = str(next(numbers))
        if name in stored:
            return Task(None, spares.load, name)
        return Task(None, _kept_if_costly, spares, name, clock, node, *watches)

    return rewritten(block), True


def _found(node: Any, function: object) -> list[Task]:
    if not isinstance(node, Task) or (node.func is foreign_chunk and function is not foreign_chunk):
        return []
    return (
        [node] if node.func is function else [each for part in node.args for each in _found(part, function)]
    )


def _kept_if_costly(spares: Checkpoints, name: str, clock: Clock, chunk: Any, *checked: Watch) -> Any:
    """Making each watch, after the chunk, has held its files against their listings."""
    if clock.lap("chunk") > _LEAST_SECONDS + sizeof(chunk) / _BYTES_A_SECOND:
        for watch in checked:
            watch.check()
        with suppress(InputError):  # It is of a kind that can't be stored.
            spares.save(name, chunk)
        clock.lap("chunk")
    return chunk
