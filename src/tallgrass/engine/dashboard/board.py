"""The jobs that a scheduler knows of. They are kept in its memory."""

import time
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from tallgrass.store.claims import LIVE, Activity, State

_MOST_ENDED = 1000


@dataclass(frozen=True)
class Row:
    """One attempt at a job, which lives as long as the `client` with that id."""

    attempt: str
    out: str | None
    operation: str
    arguments: dict[str, str]
    client: str = ""
    state: State = "running"
    activity: Activity = field(default_factory=Activity)
    after: list[str] = field(default_factory=list)
    error: str | None = None
    posted: float = 0.0


_boards: WeakKeyDictionary[Any, dict[str, Row]] = WeakKeyDictionary()


def record(row: Row, scheduler: Any) -> None:
    board = _boards.setdefault(scheduler, {})
    is_new = row.attempt not in board
    board[row.attempt] = replace(row, posted=time.time())
    if is_new and len(board) > _MOST_ENDED:
        for ended in [each for each in rows(scheduler) if each.state not in LIVE][_MOST_ENDED:]:
            del board[ended.attempt]


def row_of(attempt: str, scheduler: Any) -> Row | None:
    row = _boards.get(scheduler, {}).get(attempt)
    is_orphan = row is not None and row.state in LIVE and row.client not in scheduler.clients
    return replace(row, state="interrupted") if row and is_orphan else row


def rows(scheduler: Any) -> list[Row]:
    """The latest first."""
    attempts = sorted(_boards.get(scheduler, ()), reverse=True)
    return [row for attempt in attempts if (row := row_of(attempt, scheduler))]


def is_live(out: str, scheduler: Any) -> bool:
    return any(
        row.out == out and row.state in LIVE and row.client in scheduler.clients
        for row in _boards.get(scheduler, {}).values()
    )
