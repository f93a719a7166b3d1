"""The task that carries a submitted job out, on a worker, as its caller would have."""

import pickle
import time
from contextlib import suppress
from typing import NamedTuple

import distributed

from tallgrass.engine.executors.preflight import Demands
from tallgrass.engine.executors.progress import ending_after
from tallgrass.engine.executors.shipping import keep_file_names
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.execution import Submitted, execute
from tallgrass.engine.jobs.following import unended
from tallgrass.engine.jobs.order import Order
from tallgrass.errors import ClusterLost, JobCancelled, TallgrassError
from tallgrass.store.claims import BEAT_SECONDS, end_attempt, is_latest
from tallgrass.store.folder import Folder, SupersededError
from tallgrass.store.lease import require_wanted


class Errand(NamedTuple):
    """`payload` is a pickled `Call`, or an `Order` that comes `after` some jobs."""

    payload: bytes
    folder: Folder
    submitted: Submitted
    demands: Demands
    after: list[str]


def drive(errand: Errand) -> None:
    error: Exception | None = None
    worker = distributed.get_worker()
    try:
        with distributed.worker_client() as client:
            errand.demands.require(worker.address)
            keep_file_names()
            call = _call_of(errand)
            # The workers have been held against what they import, and the rest has come with the job.
            vars(call).update(imported=errand.demands.code[0] if errand.demands.code else [])
            execute(call.with_job({**call.job, "client": client, "progress": False}), errand.submitted)
    except Exception as raised:
        # A worker that is being retired breaks its driver in all sorts of ways.
        if isinstance(raised, ClusterLost) or worker.status.name.startswith("clos"):
            raise distributed.Reschedule from None
        error = raised
    record_ending(errand.folder, errand.submitted.attempt, error)


def record_ending(folder: Folder, attempt: str, error: BaseException | None) -> None:
    # A driver that was taken for dead leaves the ending to the one that followed it.
    if not isinstance(error, SupersededError):
        with suppress(TallgrassError):
            end_attempt(folder, attempt, ending_after(error))


def _call_of(errand: Errand) -> Call:
    given: Call | Order = pickle.loads(errand.payload)
    while unended(errand.after):
        require_wanted(errand.folder, errand.submitted.attempt)
        time.sleep(BEAT_SECONDS)
    if isinstance(given, Call):
        return given
    if not is_latest(errand.folder, errand.submitted.attempt):
        raise JobCancelled("A later call has taken its place.")
    return given.call()
