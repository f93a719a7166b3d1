"""Handing a plan to a cluster. One task there, the driver, carries it out as a call would."""

import pickle
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cloudpickle
import distributed

from tallgrass.blas import one_blas_thread
from tallgrass.engine.executors.board import Row
from tallgrass.engine.executors.executor import Threads
from tallgrass.engine.executors.on_cluster import Cluster
from tallgrass.engine.executors.preflight import Expectation
from tallgrass.engine.executors.progress import state_after
from tallgrass.engine.jobs.admission import Admitted, admit, rehearse
from tallgrass.engine.jobs.execution import execute
from tallgrass.engine.jobs.keeper import adopt
from tallgrass.engine.plan import Plan
from tallgrass.engine.run import Run
from tallgrass.errors import ClusterLost, InputError, StoreError, TallgrassError
from tallgrass.store.claims import LAPSE_SECONDS, SUBMISSIONS, Claim, Ending, end_attempt, new_attempt
from tallgrass.store.folder import Folder, SupersededError
from tallgrass.store.job import OwnedJob


def submit(plan: Plan[Any], client: distributed.Client) -> None:
    """Return once the scheduler holds the job, or at once if it is finished."""
    cluster, admitted, attempt = Cluster(client), admit(plan), new_attempt()
    folder = admitted.folder
    with one_blas_thread():
        if admitted.earlier is not None and admitted.finished(
            plan, Run(cluster if cluster.threads() else Threads())
        ):
            return
        rehearse(plan, cluster)
    cluster.expect_input(plan.table)
    # Overwriting happens here and only once, since the driver may start many times.
    payload = _pickled(replace(plan, job={"out": folder.location, "keep": plan.job.get("keep", ())}))
    _open(admitted, attempt, plan.job.get("overwrite", False))
    try:
        folder.post(f"{SUBMISSIONS}/{attempt}", Claim(0, attempt, "", 0, time.time()).to_bytes())
        cluster.expect_folder(folder)
        key, is_new = f"driver-{attempt}", admitted.earlier is None
        driver = client.submit(_drive, payload, folder, attempt, is_new, Expectation(), key=key, priority=10)
        cluster.ask(adopt, driver.key, folder, Row(attempt, folder.location, plan.operation, ""))
    except BaseException as error:
        _record(folder, attempt, error)
        raise


class _Busy(Exception):
    pass


def _open(admitted: Admitted, attempt: str, overwrite: bool) -> None:
    """Record the job, unless another attempt is at it: then the driver waits its turn."""
    deadline = time.monotonic() + LAPSE_SECONDS + 1

    def waiting(claim: Claim) -> None:
        if not overwrite:
            raise _Busy
        if time.monotonic() > deadline:
            raise StoreError(f"A job is running in {admitted.folder.location}. Cancel it, to overwrite it.")

    with suppress(_Busy):
        OwnedJob(admitted.folder, admitted.new, overwrite, attempt, waiting).lease.release("interrupted")


def _pickled(plan: Plan[Any]) -> bytes:
    try:
        return bytes(cloudpickle.dumps(plan))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"The job can't be sent to the cluster: {error}. Keep open files and locks out of the model."
        ) from error


def _drive(payload: bytes, folder: Folder, attempt: str, is_new: bool, expectation: Expectation) -> None:
    error: Exception | None = None
    worker = distributed.get_worker()
    try:
        expectation.require(worker.address)
        plan = pickle.loads(payload)
        with distributed.worker_client() as client:
            plan = replace(plan, job={**plan.job, "client": client, "progress": False})
            execute(plan, attempt, OwnedJob.clear if is_new else lambda job: None)
    except Exception as raised:
        # A worker that is being retired breaks its driver in all sorts of ways.
        if isinstance(raised, ClusterLost) or worker.status.name.startswith("clos"):
            raise distributed.Reschedule from None
        error = raised
    _record(folder, attempt, error)


def _record(folder: Folder, attempt: str, error: BaseException | None) -> None:
    state = state_after(error)
    # A driver that was taken for dead leaves the ending to the one that followed it.
    if not isinstance(error, SupersededError):
        text = "".join(traceback.format_exception(error)) if error and state == "failed" else None
        with suppress(TallgrassError):
            end_attempt(folder, attempt, Ending(state, text))
