"""On the scheduler: jobs of one priority take turns, and their tasks outlive the deaths of workers.

Dask serves graphs in the order in which they came. Here each task gets a place on a clock that advances as
tasks start, and a new step begins at the present. So its tasks interleave with those that are waiting.
"""

from collections import Counter
from typing import Any, Literal, NamedTuple

from distributed import SchedulerPlugin

NAME = "tallgrass"
# Under one task. Dask's own limit is 3, unless whoever runs the cluster has raised it.
MOST_DEATHS = 30
# A job's first steps of a few tasks pass the queue, so that a small job ends soon on a busy cluster.
STEPS_AHEAD, SMALL_STEP = 16, 4
# In place of Dask's count of graphs: other work on the cluster, which is often interactive, goes first.
_GENERATION = 1 << 40
_REMEMBERED_STEPS = 10_000


class Ticket(NamedTuple):
    """The annotation of our tasks. `job` is an attempt, and `group` that of the tasks that do a step's work.

    Those that go `ahead` pass the queue, the newest first. A `driver` keeps the place that Dask gives it.
    """

    job: str
    group: str
    kind: Literal["in turn", "ahead", "driver"]


class Turns(SchedulerPlugin):
    name = NAME

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._is_rootish = scheduler, scheduler.is_rootish
        # By priority, the present; by group, the last place given out.
        self._clock, self._last = Counter[float](), dict[str, int]()
        self._arrivals = 0
        scheduler.is_rootish = self._is_queued

    def update_graph(self, scheduler: Any, *, annotations: Any, **_: Any) -> None:
        tasks = [
            each for key in annotations.get(NAME, ()) if (each := scheduler.tasks[key]).state == "released"
        ]
        for task in tasks:
            forgive(task, scheduler)
        if not tasks or (ticket := ticket_of(tasks[0])) is None or ticket.kind == "driver":
            return
        # Our keys are numbered in the best order. For a user's graph, Dask knows it.
        token = ticket.group.rpartition("-")[2]
        is_ours = all(each.group.name.endswith(token) for each in tasks)
        tasks.sort(key=lambda each: each.key[1] if is_ours else each.priority)
        level, self._arrivals = tasks[0].priority[0], self._arrivals + 1
        place = max(self._clock[level], self._last.pop(ticket.group, 0))
        for rank, task in enumerate(tasks):
            is_ahead = ticket.kind == "ahead"
            task.priority = (level, _GENERATION - is_ahead, -self._arrivals if is_ahead else place, rank)
            place += task.group.name == ticket.group
        self._last[ticket.group] = place
        if len(self._last) > _REMEMBERED_STEPS:
            del self._last[next(iter(self._last))]

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if finish == "processing" and (priority := self._scheduler.tasks[key].priority)[1] == _GENERATION:
            self._clock[priority[0]] = max(self._clock[priority[0]], priority[2])

    def _is_queued(self, task: Any) -> bool:
        """Dask queues only wide steps. A narrow one would go to the worker that has its operand, and past
        the queue, which it could starve."""
        if (ticket := ticket_of(task)) is None:
            return bool(self._is_rootish(task))
        if (
            ticket.kind == "driver"
            or _is_operand(task)
            or (ticket.kind == "ahead" and self._scheduler.queued)
        ):
            return False
        if task.group.name == ticket.group and (
            self._scheduler.queued or all(map(_is_operand, task.dependencies))
        ):
            return True
        return bool(self._is_rootish(task))


def _is_operand(task: Any) -> bool:
    return bool(task.group.name.startswith("operand-"))


def ticket_of(task: Any) -> Ticket | None:
    return Ticket(*task.annotations[NAME]) if task.annotations and NAME in task.annotations else None


def deaths_under(task: Any, scheduler: Any) -> int:
    return int(task.suspicious - _first_count(scheduler))


def forgive(task: Any, scheduler: Any) -> None:
    task.suspicious = _first_count(scheduler)


def _first_count(scheduler: Any) -> int:
    """Of deaths: so far below 0 that Dask's limit comes at ours."""
    return int(min(0, scheduler.allowed_failures + 1 - MOST_DEATHS))
