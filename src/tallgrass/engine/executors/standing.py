"""What a job asks the scheduler: its workers, and how a step stands."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tallgrass.cluster.memory import room_in
from tallgrass.engine.executors import shortage, turns
from tallgrass.errors import JobError

RESUME = "With `out`, finished work is kept, and the same command resumes."
# Workers that are killed for their memory under a step that gets no further.
MOST_KILLS = 3
_UNFINISHED = ("waiting", "queued", "processing", "no-worker")


class Census(NamedTuple):
    """The worker `tightest` has the least `room` for a task: so many threads are `sharing` its `limit`."""

    threads: int
    room: int = sys.maxsize
    tightest: str = ""
    limit: int = 0
    sharing: int = 1


class StepWatch:
    def __init__(self, ask: Callable[..., Any], job: str, group: str) -> None:
        self._ask, self._job, self._group = ask, job, group
        self._furthest, self._forgiven = -1, 0

    def check(self, done: int | None = None, counts_kills: bool = True) -> int:
        """How many tasks are done. Raises `JobError` if the workers' memory keeps the step from going on."""
        counted, found = self._ask(_standing, self._job, self._group)
        done = counted if done is None else done
        if done > self._furthest or not counts_kills:
            self._furthest, self._forgiven = done, found.kills
        if found.is_stalled or found.kills - self._forgiven >= MOST_KILLS:
            raise JobError(f'In the step "{self._group.rpartition("-")[0]}": {found} {RESUME}')
        return int(done)


def take_census(dask_scheduler: Any) -> Census:
    """Every job begins with this, so it also sets the scheduler up."""
    for plugin in (turns.Turns, shortage.MemoryWatch):
        if plugin.name not in dask_scheduler.plugins:
            dask_scheduler.add_plugin(plugin(dask_scheduler), name=plugin.name)
    workers = dask_scheduler.workers.values()
    limited = [
        (room_in(each.memory_limit) // each.nthreads, each.address, each.memory_limit, each.nthreads)
        for each in workers
        if each.memory_limit
    ]
    return Census(sum(each.nthreads for each in workers), *min(limited, default=()))


def shortage_under(job: str, scheduler: Any) -> shortage.Shortage:
    watch: shortage.MemoryWatch = scheduler.plugins[shortage.NAME]
    return watch.shortage(job)


def _standing(job: str, group: str, dask_scheduler: Any) -> tuple[int, shortage.Shortage]:
    tasks = dask_scheduler.task_groups.get(group)
    done = 0 if tasks is None else len(tasks) - sum(tasks.states[state] for state in _UNFINISHED)
    return done, shortage_under(job, dask_scheduler)
