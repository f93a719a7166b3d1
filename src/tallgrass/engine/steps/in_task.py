"""Checkpoints inside a task that runs long. When they are taken depends on timing, but no value does."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from dask.sizeof import sizeof
from dask.task_spec import Task

from tallgrass.data.sources.lazy import foreign_chunk
from tallgrass.errors import InputError
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError
from tallgrass.store.listing import ChangeCheck
from tallgrass.store.values import ValueCodec

State = TypeVar("State")
Part = TypeVar("Part")

SUFFIX = "-in-task"
SAVE_AFTER_SECONDS = 1.0
# Those that take longer than this to store are rarer in step.
_QUICK_SECONDS = 0.05
# A user's chunk is stored if it took several times as long as storing it will.
_LEAST_CHUNK_SECONDS, _BYTES_A_SECOND = 0.03, 3e7

_place: ContextVar[tuple[Checkpoints, str]] = ContextVar("in-task checkpoint")
_laps = threading.local()


@contextmanager
def in_task_checkpoints(checkpoints: Checkpoints, unit: str) -> Iterator[None]:
    """Around a unit of work, in a step with these checkpoints."""
    token = _place.set((checkpoints, unit))
    try:
        yield
    finally:
        _place.reset(token)


def reduce_resumably(
    state: State,
    advance: Callable[[State, Part], State],
    parts: Iterable[Part],
    check: Callable[[], None] = lambda: None,
) -> State:
    """`advance(state, part)` for each part in turn, from where the unit had got to. Once in a unit, at most.

    `check` may raise, to keep a state from being stored.
    """
    of_step, unit = _place.get((Checkpoints(None), ""))
    checkpoints = replace(of_step, prefix=of_step.prefix + SUFFIX)
    first, state = checkpoints.get(unit) or (0, state)
    due, is_saved = time.monotonic() + SAVE_AFTER_SECONDS, bool(first)
    try:
        for number, part in itertools.islice(enumerate(parts), first, None):
            if number > first and (began := time.monotonic()) > due:
                check()
                checkpoints.save(unit, (number, state))
                now, is_saved = time.monotonic(), True
                due = now + SAVE_AFTER_SECONDS * max(1, (now - began) / _QUICK_SECONDS)
            state = advance(state, part)
    except DamagedError:
        # A chunk's checksum comes at its end, so the state may rest on the damage.
        checkpoints.remove(unit)
        raise
    if is_saved:
        checkpoints.remove(unit)
    return state


@dataclass(frozen=True)
class ChunkClock:
    """The time that a thread has spent on a step, in a user's tasks as well as in ours."""

    began: float = field(default_factory=time.time)

    def lap(self, name: str) -> float:
        """The seconds since this thread's last lap of this name, or else since the step began."""
        now, last = time.time(), getattr(_laps, name, 0.0)
        setattr(_laps, name, now)
        return now - max(last, self.began)


def chunks_name(block: int) -> str:
    return f"chunks-{block}"


def checkpoint_chunks(
    block: Task, checkpoints: Checkpoints, has_some: bool, clock: ChunkClock
) -> tuple[Task, bool]:
    """Where a block takes several of a user's chunks, a kill would lose them all.

    Gives its task with the costly ones stored or restored, and whether it has several.
    """
    chunks = _find_calls(block, foreign_chunk)
    if len({chunk.args[0] for chunk in chunks}) < 2:
        return block, False
    checkpoints, numbers = replace(checkpoints, codec=ValueCodec()), itertools.count()
    stored, checks = set(checkpoints.names() if has_some else ()), _find_calls(block, ChangeCheck)

    def rewrite(node: Any) -> Any:
        if not isinstance(node, Task):
            return node
        if node.func is not foreign_chunk:
            return Task(None, node.func, *map(rewrite, node.args))
        name = str(next(numbers))
        if name in stored:
            return Task(None, checkpoints.load, name)
        return Task(None, _save_if_costly, checkpoints, name, clock, node, *checks)

    return rewrite(block), True


def _find_calls(node: Any, function: object) -> list[Task]:
    if not isinstance(node, Task):
        return []
    if node.func is function:
        return [node]
    return (
        []
        if node.func is foreign_chunk
        else [each for part in node.args for each in _find_calls(part, function)]
    )


def _save_if_costly(
    checkpoints: Checkpoints, name: str, clock: ChunkClock, chunk: Any, *checks: ChangeCheck
) -> Any:
    """Making each check, after the chunk, has held its files against their listings."""
    if clock.lap("chunk") > _LEAST_CHUNK_SECONDS + sizeof(chunk) / _BYTES_A_SECOND:
        for each in checks:
            each.check()
        with suppress(InputError):  # It is of a kind that can't be stored.
            checkpoints.save(name, chunk)
        clock.lap("chunk")
    return chunk
