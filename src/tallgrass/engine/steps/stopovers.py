"""Checkpoints inside a task that runs long. When they are taken depends on timing, but no value does."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError

State = TypeVar("State")

STOPOVER_SECONDS = 10.0

_place: ContextVar[tuple[Checkpoints, str] | None] = ContextVar("stopover", default=None)


@contextmanager
def stopovers(checkpoints: Checkpoints | None, unit: str) -> Iterator[None]:
    """Around a unit of a step with these checkpoints."""
    beside = checkpoints and Checkpoints(checkpoints.folder, f"{checkpoints.prefix}-stopovers")
    token = _place.set((beside, unit) if beside else None)
    try:
        yield
    finally:
        _place.reset(token)


def in_legs(state: State, advance: Callable[[State, int], State], legs: int) -> State:
    """`advance(state, leg)` for each leg in turn, from where the unit had got to. Once in a unit, at most."""
    place, first, saved = _place.get(), 0, False
    if place is not None:
        with suppress(DamagedError):
            (first, state), saved = place[0].load(place[1]), True
    due = time.monotonic() + STOPOVER_SECONDS
    for leg in range(first, legs):
        state = advance(state, leg)
        if place is not None and leg + 1 < legs and time.monotonic() > due:
            place[0].save(place[1], (leg + 1, state))
            due, saved = time.monotonic() + STOPOVER_SECONDS, True
    if place is not None and saved:
        place[0].remove(place[1])
    return state
