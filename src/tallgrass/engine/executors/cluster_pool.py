"""Tasks that are started one by one on a `distributed` cluster."""

import pickle
import queue
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import distributed
import psutil
from dask.task_spec import Task
from distributed.comm import CommClosedError

from tallgrass.engine.executors.executor import DIED, POLL_SECONDS, in_task
from tallgrass.engine.executors.shipping import SMALL_BYTES
from tallgrass.engine.executors.standing import RESUME, StepWatch
from tallgrass.engine.executors.turns import SMALL_STEP, deaths_under
from tallgrass.errors import JobError

_SETTLING_SECONDS, _LOADED = 0.5, time.time()


class _Started(NamedTuple):
    tag: int
    future: Any
    deaths: int | None


class Host(Protocol):
    client: distributed.Client
    job: str

    def threads(self) -> int: ...

    def pickled(self, value: object) -> bytes: ...

    def ask(self, function: Callable[..., Any], *args: object) -> Any: ...

    def send(self, tasks: Any, keys: Any, group: str, is_small: bool) -> list[Any]: ...


class ClusterPool:
    """Values travel as bytes, so that neither Dask nor the scheduler looks inside them.

    `shared` is a check that each task makes first, and the value that all tasks use.
    """

    def __init__(self, cluster: Host, name: str, shared: tuple[Callable[[], None], object]) -> None:
        self._cluster, self._client, self._name = cluster, cluster.client, name
        token, self._started, self._asked = uuid.uuid4().hex, 0, time.monotonic()
        self._group, self._done = f"{name}-{token}", 0
        self._watch = StepWatch(cluster.ask, cluster.job, self._group)
        self._running: dict[Any, _Started] = {}
        self._ended: queue.SimpleQueue[tuple[Any, Any, BaseException | None]] = queue.SimpleQueue()
        self._operand, self._operand_key = cluster.pickled(shared), (f"operand-{token}", 0)
        # The first tasks have their own copies, so that they need not wait for a worker to hold it.
        self._copies = max(1, cluster.threads()) if len(self._operand) <= SMALL_BYTES else 0
        self._shared: list[Any] = []
        self._unsent: dict[Any, tuple[Task, int, int | None]] = {}

    def start(
        self, tag: int, function: Callable[[Any, Any], Any], argument: object, deaths: int | None = None
    ) -> None:
        self._started += 1
        key, shared = (self._group, self._started), Task(self._operand_key, pickle.loads, self._operand)
        if self._started > self._copies and not self._shared:
            self._shared = self._cluster.send({shared.key: shared}, [shared.key], self._group, False)
        pickled = self._cluster.pickled((function, argument))
        self._unsent[key] = (
            Task(key, _run, shared.ref() if self._shared else shared, time.time(), pickled),
            tag,
            deaths,
        )

    def finished(self) -> list[tuple[int, Any]]:
        outcomes, ended = [], []
        self._send()
        with suppress(queue.Empty):
            outcomes.append(self._ended.get(timeout=POLL_SECONDS))
            while True:
                outcomes.append(self._ended.get_nowait())
        for key, value, error in (each for each in outcomes if each[0] in self._running):
            tag, future, deaths = self._running.pop(key)
            future.release()
            if isinstance(error, distributed.KilledWorker) and deaths is None:
                raise kept_dying(self._name) from error
            if error is not None and not isinstance(error, distributed.KilledWorker):
                raise error
            ended.append((tag, value if error is None else DIED))
        self._done += len(ended)
        return ended + self._given_up()

    def close(self) -> None:
        for future in (*(each.future for each in self._running.values()), *self._shared):
            future.release()

    def _send(self) -> None:
        """All at once, since each message costs milliseconds."""
        unsent, self._unsent = self._unsent, {}
        if not unsent:
            return
        tasks = {key: task for key, (task, _, _) in unsent.items()}
        for future in self._cluster.send(tasks, list(tasks), self._group, self._started <= SMALL_STEP):
            self._running[future.key] = _Started(unsent[future.key][1], future, unsent[future.key][2])
            # On a thread of its own, since a value that is lost with its worker is waited for.
            future.add_done_callback(
                lambda each: threading.Thread(target=self._fetch, args=[each], daemon=True).start()
            )

    def _fetch(self, future: Any) -> None:
        try:
            self._ended.put((future.key, future.result(), None))
        except BaseException as error:
            self._ended.put((future.key, None, error))

    def _given_up(self) -> list[tuple[int, Any]]:
        if self._client.status != "running":
            raise CommClosedError
        if time.monotonic() < self._asked + POLL_SECONDS:
            return []
        limits = {key: each.deaths for key, each in self._running.items() if each.deaths is not None}
        # An item whose deaths are counted fails by itself, and the others go on.
        self._watch.check(self._done, counts_kills=not limits)
        counts, self._asked = self._cluster.ask(_deaths, list(limits)) if limits else [], time.monotonic()
        dying = [
            self._running.pop(key) for key, count in zip(limits, counts, strict=True) if count >= limits[key]
        ]
        if dying:
            self._client.cancel([each.future for each in dying])
        return [(each.tag, DIED) for each in dying]


def kept_dying(step: str) -> JobError:
    return JobError(f'Workers kept dying in the step "{step}", most often for lack of memory. {RESUME}')


def _run(shared: tuple[Callable[[], None], object], submitted: float, pickled: bytes) -> Any:
    guard, operand = shared
    guard()
    # A nanny gives up on a worker that dies while it starts, and this task may have killed the last one.
    if psutil.Process().create_time() > submitted - _SETTLING_SECONDS:
        time.sleep(max(0.0, _LOADED + _SETTLING_SECONDS - time.time()))
    function, argument = pickle.loads(pickled)
    return in_task(None, function, operand, argument)


def _deaths(keys: list[Any], dask_scheduler: Any) -> list[int]:
    tasks = dask_scheduler.tasks
    return [deaths_under(tasks[key], dask_scheduler) if key in tasks else 0 for key in keys]
