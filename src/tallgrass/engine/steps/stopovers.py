"""Checkpoints inside a task that runs long. When they are taken depends on timing, but no value does."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TypeVar

from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError

State = TypeVar("State")
Leg = TypeVar("Leg")

STOPOVER_SECONDS = 1.0
# Those that take longer than this to store are rarer in step.
_QUICK_SECONDS = 0.05

_place: ContextVar[tuple[Checkpoints, str]] = ContextVar("stopover")


def stopovers_of(checkpoints: Checkpoints) -> Checkpoints:
    return replace(checkpoints, prefix=f"{checkpoints.prefix}-stopovers")


@contextmanager
def stopovers(checkpoints: Checkpoints, unit: str) -> Iterator[None]:
    """Around a unit of a step with these checkpoints."""
    token = _place.set((checkpoints, unit))
    try:
        yield
    finally:
        _place.reset(token)


def in_legs(
    state: State,
    advance: Callable[[State, Leg], State],
    legs: Iterable[Leg],
    check: Callable[[], None] = lambda: None,
) -> State:
    """`advance(state, leg)` for each leg in turn, from where the unit had got to. Once in a unit, at most.

    `check` may raise, to keep a state from being stored.
    """
    checkpoints, unit = _place.get((Checkpoints(None), ""))
    beside = stopovers_of(checkpoints)
    first, state = beside.get(unit) or (0, state)
    due, saved = time.monotonic() + STOPOVER_SECONDS, bool(first)
    try:
        for number, leg in itertools.islice(enumerate(legs), first, None):
            if number > first and (began := time.monotonic()) > due:
                check()
                beside.save(unit, (number, state))
                now, saved = time.monotonic(), True
                due = now + STOPOVER_SECONDS * max(1, (now - began) / _QUICK_SECONDS)
            state = advance(state, leg)
    except DamagedError:
        # A chunk's checksum comes at its end, so the state may rest on the damage.
        beside.remove(unit)
        raise
    if saved:
        beside.remove(unit)
    return state
