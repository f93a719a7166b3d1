"""A submitted job on its cluster: the driver, a task that executes it, and the supervisor on the scheduler.

The supervisor is an ordinary client. It waits for the job's inputs, submits the driver, submits it again
when its workers die, and writes the heartbeat which says that the job is wanted.
"""

import asyncio
import pickle
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import dask
import distributed
from distributed.security import Security

from tallgrass.cluster.pages import Board, JobRow
from tallgrass.engine.executors.cluster import QUIET, just_above
from tallgrass.engine.executors.workers import (
    MEMORY_KILLS,
    Requirements,
    StallCheck,
    count_deaths,
    keep_file_names,
)
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.dependencies import find_unended
from tallgrass.engine.jobs.execute import Submission, execute
from tallgrass.engine.progress import ending_after
from tallgrass.errors import ClusterLost, JobCancelled, JobError, StoreError, TallgrassError
from tallgrass.hashes import hash_json
from tallgrass.store.attempts import (
    BEAT_SECONDS,
    LIVE,
    Activity,
    Claim,
    Ending,
    History,
    end_attempt,
    end_submission,
    is_latest,
    post_submission,
    read_ending,
)
from tallgrass.store.folder import Folder, SupersededError
from tallgrass.store.job import open_folder, require_manifest
from tallgrass.store.lease import require_wanted
from tallgrass.store.manifest import manifest_or_backup

# The client of a row whose driver has not reported.
_NO_DRIVER = "supervisor"
_POLL_SECONDS = 0.1
# Storage that is away holds a thread for minutes, so these are not the scheduler's own.
_threads = ThreadPoolExecutor(64, "tallgrass-supervisor")


class Payload(NamedTuple):
    """`call` is pickled, and comes `after` some jobs. `annotations` are Dask's, as the submitter had them."""

    call: bytes
    folder: Folder
    submission: Submission
    requirements: Requirements
    after: list[str]
    annotations: dict[str, Any]


def drive(payload: Payload) -> None:
    """The driver's task."""
    worker = distributed.get_worker()
    try:
        # On a thread of its own, or Dask would rank all its tasks before those of any later job.
        with distributed.worker_client() as client, ThreadPoolExecutor(1) as thread:
            payload.requirements.check(worker.address)
            keep_file_names()
            thread.submit(_execute_payload, payload, client).result()
            # At once, since leaving waits for a free thread of the worker.
            record_ending(payload.folder, payload.submission.attempt, None)
    except Exception as error:
        # A worker that is being retired breaks its driver in all sorts of ways.
        if isinstance(error, ClusterLost) or worker.status.name.startswith("clos"):
            raise distributed.Reschedule from None
        record_ending(payload.folder, payload.submission.attempt, error)


def record_ending(folder: Folder, attempt: str, error: BaseException | None) -> None:
    # A driver that was taken for dead leaves the ending to the one that followed it.
    if not isinstance(error, SupersededError):
        with suppress(TallgrassError):
            end_attempt(folder, attempt, ending_after(error))


def _execute_payload(payload: Payload, client: distributed.Client) -> None:
    call: Call = pickle.loads(payload.call)
    folder, attempt = payload.folder, payload.submission.attempt
    while find_unended(payload.after):
        require_wanted(folder, attempt)
        time.sleep(BEAT_SECONDS)
    if payload.after and not is_latest(folder, attempt):
        raise JobCancelled("A later call has taken its place.")
    call.arguments["progress"] = False
    # The workers have been held against what they import, and the rest has come with the job.
    imported = payload.requirements.code[0] if payload.requirements.code else []
    call.needed_by_workers.findings.names = dict.fromkeys(imported)
    with dask.annotate(**payload.annotations):
        execute(call, client, payload.submission)


async def supervise(
    payload: Payload, record: Claim, row: JobRow, priority: float, dask_scheduler: Any
) -> None:
    """Runs on the scheduler. Once it returns, the job no longer depends on its submitter."""
    if dask_scheduler not in _supervisors:
        _supervisors[dask_scheduler] = _Supervisor()
        dask_scheduler.add_plugin(_supervisors[dask_scheduler], name="tallgrass-supervisor")
    await _supervisors[dask_scheduler].add(_SupervisedJob(dask_scheduler, payload, record, row, priority))


class _Supervisor(distributed.SchedulerPlugin):
    """Its client is connected only while it has jobs, so that it keeps no cluster from being idle."""

    def __init__(self) -> None:
        self._client: Any = None
        self._jobs: set[asyncio.Task[None]] = set()
        self._lock = asyncio.Lock()

    async def add(self, job: "_SupervisedJob") -> None:
        async with self._lock:
            if self._client is None:
                security = _SchedulersSecurity(job.scheduler.security)
                self._client = await distributed.Client(
                    job.scheduler.address, security=security, asynchronous=True, set_as_default=False
                )
            job.show()
            self._jobs.add(asyncio.create_task(self._run(job)))

    async def before_close(self) -> None:
        for each in self._jobs:
            each.cancel()
        await asyncio.gather(*self._jobs, return_exceptions=True)

    async def _run(self, job: "_SupervisedJob") -> None:
        try:
            await job.run(self._client)
        finally:
            async with self._lock:
                self._jobs.discard(asyncio.current_task())
                if not self._jobs:
                    client, self._client = self._client, None
                    await client.close()


_supervisors: WeakKeyDictionary[Any, _Supervisor] = WeakKeyDictionary()


class _SchedulersSecurity(Security):
    """The scheduler's own certificate, since it need not have a client's."""

    def __init__(self, security: Security) -> None:
        super().__init__(require_encryption=security.require_encryption)  # type: ignore[no-untyped-call]
        self._security: Any = security

    def get_connection_args(self, role: str) -> Any:
        return self._security.get_connection_args("scheduler")


class _SupervisedJob:
    def __init__(self, scheduler: Any, payload: Payload, record: Claim, row: JobRow, priority: float) -> None:
        self.scheduler, self._payload, self._record, self._priority = scheduler, payload, record, priority
        self._board, self._row = Board.of(scheduler), replace(row, client=_NO_DRIVER)

    async def run(self, client: distributed.Client) -> None:
        folder, attempt = self._payload.folder, self._row.attempt
        working, ending = asyncio.create_task(self._work(client)), None
        try:
            while ending is None and not working.done():
                self.show()
                ending = await _on_a_thread(_beat, folder, replace(self._record, after=self._row.after))
                await asyncio.wait([working], timeout=0 if ending else BEAT_SECONDS)
            if ending is None and (error := working.exception()):
                cause = str(error) if isinstance(error, JobError) else f"The job's driver failed: {error!r}"
                await _on_a_thread(end_attempt, folder, attempt, ending := Ending("failed", cause))
            ending = ending or await _on_a_thread(read_ending, folder, attempt)
        finally:
            working.cancel()
            # A driver that failed early has not reported, and jobs wait for one that is shown as live.
            shown = self._board.rows.get(attempt, self._row)
            if ending or shown.state in LIVE:
                ending = ending or Ending("interrupted")
                self._board.post(replace(shown, state=ending.state, error=ending.error))
        await _on_a_thread(end_submission, folder, self._record)

    def show(self) -> None:
        """Unless a driver reports for itself."""
        shown = self._board.rows.get(self._row.attempt, self._row)
        if not self._has_driver():
            activity = Activity("waiting for a worker", history=shown.activity.history)
            self._board.post(
                replace(self._row, state="waiting" if self._row.after else "running", activity=activity)
            )

    async def _work(self, client: distributed.Client) -> None:
        while self._row.after:
            await self._wait_for_inputs()
        deaths, reached = 0, set[object]()
        while True:
            before = len(reached)
            try:
                return await self._run_driver(client, reached)
            except distributed.KilledWorker as error:
                # A job that gets further may lose any number of workers.
                if len(reached) > before:
                    deaths = 0
                else:
                    deaths = count_deaths(deaths, error, await client.get_events(MEMORY_KILLS))

    async def _run_driver(self, client: distributed.Client, reached: set[object]) -> None:
        """Adds the points that it gets to."""
        # A tuple makes it a group of its own. Dask would queue a large group behind other jobs' tasks.
        key, stall_check = (f"driver-{uuid.uuid4().hex}", 0), StallCheck()
        with dask.config.set(QUIET):
            driver = client.submit(drive, self._payload, key=key, priority=just_above(self._priority))
        try:
            while not driver.done():
                with suppress(TimeoutError):
                    await driver.exception(timeout=BEAT_SECONDS)
                activity = self._board.rows.get(self._row.attempt, self._row).activity
                if activity.done or activity.figures:
                    reached.add(hash(activity.place))
                # One that has begun notices a stall by itself, and may be what fills its worker.
                if not self._has_driver():
                    stall_check.find_stalled(self.scheduler.identity(n_workers=-1)["workers"])
            if driver.status != "finished":
                await driver
        finally:
            driver.release()

    async def _wait_for_inputs(self) -> None:
        """For a while. Those on this scheduler are seen to end at once."""
        here = [each for each in self._row.after if self._board.is_live(each)]
        try:
            others = [each for each in self._row.after if each not in here]
            elsewhere = await asyncio.wrap_future(_threads.submit(_describe_unended, others))
        except (StoreError, ValueError):
            elsewhere = []  # What the scheduler can't read, the driver waits for.
        after = [*here, *(str(each.out) for each in elsewhere)]
        self._row = replace(self._row, after=after, elsewhere=elsewhere)
        deadline = time.monotonic() + BEAT_SECONDS
        while after and time.monotonic() < deadline and all(map(self._board.is_live, here[:1])):
            await asyncio.sleep(_POLL_SECONDS)

    def _has_driver(self) -> bool:
        shown = self._board.rows.get(self._row.attempt, self._row)
        return shown.client != _NO_DRIVER and shown.state != "interrupted"


def _describe_unended(jobs: list[str]) -> list[JobRow]:
    """From their folders. Each is known by a hash that is too short to be an attempt's name."""
    rows = []
    for out, status in find_unended(jobs).items():
        history = History("", status.started, status.steps, status.curves)
        activity = Activity(status.step, status.done, status.total, figures=status.figures, history=history)
        call = require_manifest(open_folder(out), manifest_or_backup).call
        row = JobRow(hash_json(out)[:16], out, status.operation, call, state=status.state, activity=activity)
        rows.append(replace(row, after=status.waiting_for))
    return rows


def _beat(folder: Folder, record: Claim) -> Ending | None:
    post_submission(folder, record.from_this_process())
    return read_ending(folder, record.attempt)


async def _on_a_thread(function: Callable[..., Any], *args: object) -> Any:
    """The job goes on where the scheduler can't reach its folder."""
    with suppress(TallgrassError):
        return await asyncio.wrap_future(_threads.submit(function, *args))
    return None
