"""Handing a job to a cluster."""

import pickle
import time
import uuid
import warnings
from contextlib import suppress
from dataclasses import replace

import dask
import distributed

from tallgrass.blas import one_blas_thread
from tallgrass.engine.dashboard.board import Row
from tallgrass.engine.dashboard.reporting import shown
from tallgrass.engine.executors.executor import Threads
from tallgrass.engine.executors.on_cluster import QUIET, Cluster
from tallgrass.engine.executors.turns import NAME, Ticket
from tallgrass.engine.jobs.admission import admit, folder_of, new_manifest, occupied
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.driver import Errand, drive, record_ending
from tallgrass.engine.jobs.execution import Submitted, enough, expect, row_of
from tallgrass.engine.jobs.keeper import HELD_BACK, adopt
from tallgrass.engine.jobs.order import Order
from tallgrass.engine.steps.step import Steps
from tallgrass.engine.versions import versions
from tallgrass.errors import InputError, ResumeWarning, StoreError
from tallgrass.identity.identify import survey
from tallgrass.store.claims import LAPSE_SECONDS, SUBMISSIONS, WAITS, Claim, new_attempt, supersede
from tallgrass.store.folder import Folder
from tallgrass.store.job import OwnedJob, open_folder, published_job
from tallgrass.store.manifest import ROOT, Manifest
from tallgrass.store.request import Request
from tallgrass.store.status import read_status


def submit(call: Call, client: distributed.Client) -> None:
    """Return once the scheduler holds the job, or at once if it is finished."""
    cluster, folder, attempt = Cluster(client, call.priority), folder_of(call), new_attempt()
    new = new_manifest(call, attempt)
    admitted = admit(call, folder, new)
    with one_blas_thread():
        if enough(call, folder, admitted, Steps(cluster if cluster.threads() else Threads())) is not None:
            return
    expect(call, cluster, is_submitted=True)
    # Its identity is known by now.
    sent = call.with_job({"out": folder.location, "keep": call.job.get("keep", ())})
    vars(sent).update(plan=replace(call.plan, code={}, identified=None))
    payload = _pickled(sent, cluster)
    for message in filter(
        None, [admitted.note, admitted.doubt and f"{admitted.doubt}. A probe will decide."]
    ):
        warnings.warn(message, ResumeWarning, stacklevel=4)

    # An overwrite is begun here and only once, since the driver may start many times.
    _begin(call, folder, new)
    errand = Errand(payload, folder, Submitted(attempt, admitted.is_new), cluster.of_driver(), [])
    _hand_over(errand, row_of(call, attempt, folder), cluster, call.priority)


def submit_after(order: Order, after: list[str], client: distributed.Client) -> None:
    """Return once the scheduler holds the order, which is planned there when those jobs have ended."""
    cluster, folder, attempt = (
        Cluster(client, order.priority),
        open_folder(order.arguments["out"]),
        new_attempt(),
    )
    _require_no_circle(folder.location, after)
    for out in (each for each in after if folder.location.startswith(f"{each}/")):
        raise StoreError(f"The job folder {folder.location} lies in that of {out}. Choose a separate folder.")
    if (published := published_job(folder)) is not None:
        _require_no_other_job(order, folder, published)
    order = replace(order, arguments=order.arguments | {"out": folder.location, "client": None})
    cluster.threads()
    cluster.expect_input(
        [], lambda: list(dict.fromkeys(survey((order.function, order.arguments, order.opening)).names))
    )
    payload, name = _pickled(order, cluster), order.operation.name
    # It holds the folder's place, and any job may replace it.
    request, identifier = Request(name, {"waiting for": after}), uuid.uuid4().hex[:16]
    placeholder = Manifest(request, "", versions(), identifier, vacant=True, attempt=attempt)
    if published is None:
        folder.create(ROOT, placeholder.to_bytes())
    folder.create(
        f"{WAITS}/{attempt}",
        Claim(0, attempt, "", 0, time.time(), command=order.command, after=after).to_bytes(),
    )
    errand = Errand(
        payload, folder, Submitted(attempt, False), cluster.of_driver(), order.needs() + order.implied()
    )
    _hand_over(
        errand,
        Row(attempt, folder.location, name, shown(order.shown()), after=after),
        cluster,
        order.priority,
    )


def _hand_over(errand: Errand, row: Row, cluster: Cluster, priority: int) -> None:
    folder, attempt = errand.folder, row.attempt
    try:
        folder.post(
            f"{SUBMISSIONS}/{attempt}", Claim(0, attempt, "", 0, time.time(), after=row.after).to_bytes()
        )
        cluster.expect_folder(folder)
        key, resources = f"driver-{attempt}", HELD_BACK if row.after else None
        with dask.config.set(QUIET), dask.annotate(**{NAME: tuple(Ticket(attempt, key, "driver"))}):
            driver = cluster.client.submit(drive, errand, key=key, priority=priority, resources=resources)
        cluster.ask(adopt, driver.key, folder, row)
        supersede(folder, attempt)
    except BaseException as error:
        record_ending(folder, attempt, error)
        raise


def _require_no_other_job(order: Order, folder: Folder, published: Manifest) -> None:
    """As far as can be told without a plan: by the operation, and the arguments that are numbers."""
    if published.result is None or order.arguments["overwrite"]:
        return
    then, operation = published.request, order.operation
    if then.operation != operation.name:
        raise occupied(folder, f"holds a {then.operation} job, not {operation.name}")
    for name, before in then.arguments.items():
        given = order.arguments.get(name)
        if {type(given), type(before)} <= {int, float} and given != before and name not in operation.grows:
            raise occupied(folder, f"holds a job with {name}={before}, not {given}")


def _require_no_circle(out: str, after: list[str]) -> None:
    seen, waiting = set[str](), list(after)
    while waiting:
        if (each := waiting.pop()) == out:
            raise InputError(
                f"The job in {out} would wait for itself. Check after (--after), and its inputs."
            )
        if each not in seen:
            seen.add(each)
            waiting += read_status(open_folder(each)).waiting_for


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
        job = OwnedJob(folder, new, new.attempt, waiting, call.command)
        try:
            admitted = admit(call, folder, new)
            if admitted.doubt and new.overwriting:
                admitted = admit(call, folder, new, afresh=True)
            job.begin(admitted.manifest)
        finally:
            job.lease.release("interrupted")


def _pickled(job: Call | Order, cluster: Cluster) -> bytes:
    try:
        return cluster.pickled(job)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"The job can't be sent to the cluster: {error}. Keep open files and locks out of its functions."
        ) from error
