"""On the scheduler: workers that are short of memory, which Dask would wait for or restart without end."""

import time
from typing import Any, NamedTuple

from dask.utils import format_bytes
from distributed import SchedulerPlugin

from tallgrass.cluster.memory import as_option, limit_for
from tallgrass.engine.executors.turns import ticket_of

NAME = "tallgrass-memory"
# A worker that has paused and runs nothing has had this long to spill and to collect its garbage.
_STALLED_SECONDS = 5.0
_BUSY_PERCENT = 50
_REMEMBERED_JOBS = 1000


class Shortage(NamedTuple):
    """A worker held `used` bytes. `kills` are those under a job. If it `is_stalled`, none can work."""

    limit: int = 0
    used: int = 0
    kills: int = 0
    is_stalled: bool = False

    def __str__(self) -> str:
        fault = "have all paused" if self.is_stalled else "keep being restarted"
        return (
            f"The workers {fault} for lack of memory: one held {format_bytes(self.used)} with a limit of "
            f"{format_bytes(self.limit)}. Give each at least {as_option(limit_for(self.used * 1.25))} "
            "(--memory), and more if the job had far to go."
        )


class MemoryWatch(SchedulerPlugin):
    name = NAME

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._killed: dict[str, Shortage] = {}
        self._paused_since: dict[str, float] = {}
        self._looked, self._stall = 0.0, Shortage()

    def log_event(self, topic: str, msg: Any) -> None:
        """A nanny tells of a worker that it is about to kill."""
        if topic != "worker-restart-memory" or (worker := self._scheduler.workers.get(msg["worker"])) is None:
            return
        # What it was running at its last heartbeat is likelier to blame than what it had yet to begin.
        tasks = _at_work(worker) or (worker.processing - worker.long_running) or worker.processing
        for job in {ticket.job for ticket in map(ticket_of, tasks) if ticket}:
            kills = self._killed.pop(job, Shortage()).kills + 1
            self._killed[job] = Shortage(worker.memory_limit, msg["rss"], kills)
        if len(self._killed) > _REMEMBERED_JOBS:
            del self._killed[next(iter(self._killed))]

    def shortage(self, job: str) -> Shortage:
        if time.monotonic() > self._looked + 0.5:
            self._look()
        return self._stall if self._stall.is_stalled else self._killed.get(job, Shortage())

    def _look(self) -> None:
        """The tasks of a stalled worker go to the others, if there are any."""
        workers, now = self._scheduler.workers, time.monotonic()
        # What was seen long ago says nothing of the time since.
        earlier = self._paused_since if now < self._looked + _STALLED_SECONDS else {}
        paused = [each for each in workers.values() if each.status.name == "paused" and _is_idle(each)]
        self._paused_since = {each.address: earlier.get(each.address, now) for each in paused}
        stalled = [each for each in paused if now > self._paused_since[each.address] + _STALLED_SECONDS]
        self._looked, self._stall = now, Shortage()
        if stalled and len(stalled) == len(workers):
            fullest = max(stalled, key=lambda each: each.memory.process)
            self._stall = Shortage(fullest.memory_limit, fullest.memory.process, is_stalled=True)
        elif stuck := [
            task for each in stalled for task in each.processing - each.long_running if ticket_of(task)
        ]:
            self._scheduler.transitions({task.key: "released" for task in stuck}, f"stalled-{now}")


def _at_work(worker: Any) -> set[Any]:
    return set(worker.executing) - set(worker.long_running)


def _is_idle(worker: Any) -> bool:
    """A driver that computes is no task at work, but it may free its memory when it has done."""
    return not _at_work(worker) and worker.metrics.get("cpu", 0) < _BUSY_PERCENT
