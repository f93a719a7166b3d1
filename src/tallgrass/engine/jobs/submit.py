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
from tallgrass.cluster.pages import JobRow
from tallgrass.engine.dashboard import describe_job
from tallgrass.engine.executors.cluster import Cluster
from tallgrass.engine.executors.threads import Threads
from tallgrass.engine.executors.workers import Requirements, pickle_by_value
from tallgrass.engine.jobs.call import OPTION_DEFAULTS, Call
from tallgrass.engine.jobs.dependencies import replace_references
from tallgrass.engine.jobs.description import describe_arguments
from tallgrass.engine.jobs.execute import Submission, cached_result, check_workers
from tallgrass.engine.jobs.resolve import new_manifest, open_job_folder, refusal, resolve
from tallgrass.engine.jobs.supervisor import Payload, record_ending, supervise
from tallgrass.engine.run import Run
from tallgrass.errors import InputError, ResumeWarning, StoreError
from tallgrass.identity.identify import Identity, survey
from tallgrass.identity.packages import core_versions
from tallgrass.store.attempts import (
    LAPSE_SECONDS,
    SUBMISSIONS,
    Claim,
    new_attempt,
    supersede,
)
from tallgrass.store.folder import Folder
from tallgrass.store.job import OwnedJob, open_folder, published_job
from tallgrass.store.manifest import ROOT, Manifest, Request
from tallgrass.store.status import read_status


def submit(call: Call, client: distributed.Client) -> None:
    """Return once the scheduler holds the job, or at once if it is finished."""
    cluster, folder, attempt = Cluster(client, call.priority), open_job_folder(call), new_attempt()
    new = new_manifest(call, attempt)
    resolution = resolve(call, folder, new)
    with one_blas_thread():
        if (
            cached_result(call, folder, resolution, Run(cluster if cluster.threads() else Threads()))
            is not None
        ):
            return
    check_workers(call, cluster, is_submitted=True)
    pickled = _pickle(call.for_driver(), cluster)
    if resolution.warning:
        warnings.warn(resolution.warning, ResumeWarning, stacklevel=4)
    # An overwrite is begun here and only once, since the driver may start many times.
    _begin(call, folder, new)
    _hand_over(call, pickled, folder, resolution.is_new, describe_job(call, attempt, folder), cluster)


def submit_after(call: Call, after: list[str], client: distributed.Client) -> None:
    """Return once the scheduler holds the call, which is planned there when those jobs have ended."""
    cluster, folder, attempt = (
        Cluster(client, call.priority),
        open_folder(call.arguments["out"]),
        new_attempt(),
    )
    _require_no_cycle(folder.location, after)
    for out in after:
        if folder.location.startswith(f"{out}/"):
            raise StoreError(
                f"The job folder {folder.location} lies in that of {out}. Choose a separate folder."
            )
    if (published := published_job(folder)) is not None:
        _require_no_other_job(call, folder, published)
    call = replace(call, arguments=call.arguments | {"out": folder.location, "client": None})
    found = survey((call.function, call.arguments, call.opening))
    environment = found.environment() if call.arguments["version"] is None else {}
    cluster.require_input([], lambda: Identity({}, environment, found))
    pickled = _pickle(call, cluster)
    own = {
        name: replace_references(each, repr)
        for name, each in call.arguments.items()
        if name not in OPTION_DEFAULTS
    }
    described = {"operation": call.name} | describe_arguments(
        call.function, own, call.command and call.command.words
    )
    if published is None:
        # It holds the folder's place, and any job may replace it.
        request, identifier = Request(call.name, {"waiting for": after}), uuid.uuid4().hex[:16]
        placeholder = Manifest(
            request, "", core_versions(), identifier, replaceable=True, attempt=attempt, call=described
        )
        folder.create(ROOT, placeholder.to_bytes())
    row = JobRow(attempt, folder.location, call.name, described, call.priority, after=after)
    _hand_over(call, pickled, folder, False, row, cluster)


def _hand_over(
    call: Call, pickled: bytes, folder: Folder, is_new: bool, row: JobRow, cluster: Cluster
) -> None:
    attempt, known = row.attempt, cluster.requirements
    record = Claim(
        0, attempt, "", 0, time.time(), command=call.command, after=row.after, has_waited=bool(row.after)
    )
    payload = Payload(
        pickled,
        folder,
        Submission(attempt, is_new),
        Requirements(code=known.code, environment=known.environment),
        [*call.referenced_jobs(), *call.implied_jobs] if row.after else [],
        dask.get_annotations(),
    )
    try:
        folder.create(f"{SUBMISSIONS}/{attempt}", record.to_bytes())
        cluster.require_folder(folder)
        cluster.on_scheduler(supervise, payload, record, row, call.priority)
        supersede(folder, attempt)
    except BaseException as error:
        record_ending(folder, attempt, error)
        raise


def _require_no_other_job(call: Call, folder: Folder, published: Manifest) -> None:
    """As far as can be told without a plan: by the operation, and the arguments that are numbers."""
    if published.result is None or call.arguments["overwrite"]:
        return
    then = published.request
    if then.operation != call.name:
        raise refusal(folder, f"holds a {then.operation} job, not {call.name}")
    for name, before in then.arguments.items():
        given = call.arguments.get(name)
        if (
            {type(given), type(before)} <= {int, float}
            and given != before
            and name not in call.parameters.grows
        ):
            raise refusal(folder, f"holds a job with {name}={before}, not {given}")


def _require_no_cycle(out: str, after: list[str]) -> None:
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

    def on_wait(claim: Claim) -> None:
        if not new.overwriting:
            raise _Busy
        if time.monotonic() > deadline:
            raise StoreError(f"A job is running in {folder.location}. Cancel it, to overwrite it.")

    with suppress(_Busy):
        job = OwnedJob(folder, new, new.attempt, on_wait, call.command)
        try:
            job.begin(resolve(call, folder, new).manifest)
        finally:
            job.lease.release("interrupted")


def _pickle(call: Call, cluster: Cluster) -> bytes:
    try:
        return pickle_by_value(call, cluster.shipped)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"The job can't be sent to the cluster: {error}. Keep open files and locks out of its functions."
        ) from error
