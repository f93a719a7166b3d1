"""Handing a call to a cluster. One task there, the driver, carries it out as the caller would have."""

import pickle
import time
import traceback
import warnings
from contextlib import suppress
from dataclasses import replace

import distributed

from tallgrass.blas import one_blas_thread
from tallgrass.engine.executors.board import Row
from tallgrass.engine.executors.executor import Threads
from tallgrass.engine.executors.on_cluster import Cluster
from tallgrass.engine.executors.preflight import Demands
from tallgrass.engine.executors.progress import state_after
from tallgrass.engine.executors.shipping import keep_file_names
from tallgrass.engine.jobs.admission import admit, folder_of, new_manifest
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.execution import Submitted, enough, execute, expect
from tallgrass.engine.jobs.forecast import require_room
from tallgrass.engine.jobs.keeper import adopt
from tallgrass.engine.steps.step import Steps
from tallgrass.errors import ClusterLost, InputError, ResumeWarning, StoreError, TallgrassError
from tallgrass.store.claims import LAPSE_SECONDS, SUBMISSIONS, Claim, Ending, end_attempt, new_attempt
from tallgrass.store.folder import Folder, SupersededError
from tallgrass.store.job import OwnedJob
from tallgrass.store.manifest import Manifest


def submit(call: Call, client: distributed.Client) -> None:
    """Return once the scheduler holds the job, or at once if it is finished."""
    cluster, folder, attempt = Cluster(client), folder_of(call), new_attempt()
    new = new_manifest(call, attempt)
    admitted = admit(call, folder, new)
    with one_blas_thread():
        if enough(call, folder, admitted, Steps(cluster if cluster.threads() else Threads())) is not None:
            return
    require_room(call, cluster)
    expect(call, cluster)
    payload = _pickled(call, folder, cluster)
    for message in filter(
        None, [admitted.note, admitted.doubt and f"{admitted.doubt}. A probe will decide."]
    ):
        warnings.warn(message, ResumeWarning, stacklevel=4)

    # An overwrite is begun here and only once, since the driver may start many times.
    _begin(call, folder, new)
    try:
        folder.post(f"{SUBMISSIONS}/{attempt}", Claim(0, attempt, "", 0, time.time()).to_bytes())
        cluster.expect_folder(folder)
        submitted, key = Submitted(attempt, admitted.is_new), f"driver-{attempt}"
        driver = client.submit(_drive, payload, folder, submitted, cluster.of_driver(), key=key, priority=10)
        cluster.ask(adopt, driver.key, folder, Row(attempt, folder.location, call.operation, ""))
    except BaseException as error:
        _record(folder, attempt, error)
        raise


class _Busy(Exception):
    pass


def _begin(call: Call, folder: Folder, new: Manifest) -> None:
    """Record the job, unless another attempt is at it: then the driver waits its turn."""
    deadline = time.monotonic() + LAPSE_SECONDS + 1

    def waiting(claim: Claim) -> None:
        if not new.overwriting:
            raise _Busy
        if time.monotonic() > deadline:
            raise StoreError(f"A job is running in {folder.location}. Cancel it, to overwrite it.")

    with suppress(_Busy):
        job = OwnedJob(folder, new, new.attempt, waiting)
        try:
            admitted = admit(call, folder, new)
            if admitted.doubt and new.overwriting:
                admitted = admit(call, folder, new, afresh=True)
            job.begin(admitted.manifest)
        finally:
            job.lease.release("interrupted")


def _pickled(call: Call, folder: Folder, cluster: Cluster) -> bytes:
    # Its identity is known by now, and the workers have been held against it.
    bare = replace(call.plan, code={}, identified=None)
    sent = call.with_job({"out": folder.location, "keep": call.job.get("keep", ())})
    vars(sent).update(plan=bare, imported=cluster.imported_by_workers())
    try:
        return cluster.pickled(sent)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"The job can't be sent to the cluster: {error}. Keep open files and locks out of its functions."
        ) from error


def _drive(payload: bytes, folder: Folder, submitted: Submitted, expectation: Demands) -> None:
    error: Exception | None = None
    worker = distributed.get_worker()
    try:
        expectation.require(worker.address)
        call = pickle.loads(payload)
        keep_file_names()
        with distributed.worker_client() as client:
            execute(call.with_job({**call.job, "client": client, "progress": False}), submitted)
    except Exception as raised:
        # A worker that is being retired breaks its driver in all sorts of ways.
        if isinstance(raised, ClusterLost) or worker.status.name.startswith("clos"):
            raise distributed.Reschedule from None
        error = raised
    _record(folder, submitted.attempt, error)


def _record(folder: Folder, attempt: str, error: BaseException | None) -> None:
    state = state_after(error)
    # A driver that was taken for dead leaves the ending to the one that followed it.
    if not isinstance(error, SupersededError):
        text = "".join(traceback.format_exception(error)) if error and state == "failed" else None
        with suppress(TallgrassError):
            end_attempt(folder, attempt, Ending(state, text))
