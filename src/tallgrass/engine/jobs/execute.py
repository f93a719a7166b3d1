"""From a call to its result, in the caller's process or in the driver of a submitted job."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tallgrass.blas import one_blas_thread
from tallgrass.data.description import describe_table, unchanged
from tallgrass.data.table import Table
from tallgrass.engine.executors import make_executor, open_client
from tallgrass.engine.executors.executor import ClientLike, Executor
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.estimate import require_resources
from tallgrass.engine.jobs.resolve import Resolution, is_same_size, new_manifest, open_job_folder, resolve
from tallgrass.engine.jobs.tables import keep_rows, work_on_tables
from tallgrass.engine.progress import Callback, ending_after, progress_bar
from tallgrass.engine.results.fields import Result
from tallgrass.engine.results.rows import RowOrigin, open_result, row_fields
from tallgrass.engine.results.values import Value
from tallgrass.engine.run import Run
from tallgrass.engine.steps.verify import find_damage
from tallgrass.errors import (
    Changed,
    InputError,
    OtherItems,
    ResumeWarning,
    StoreError,
    TallgrassError,
)
from tallgrass.identity.accesses import AccessLog, find_changed, fingerprint
from tallgrass.store.attempts import LIVE, Activity, latest_claim, latest_wait, new_attempt
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.folder import Folder, SupersededError
from tallgrass.store.job import OwnedJob
from tallgrass.store.lease import Lease
from tallgrass.store.listing import blamed_on
from tallgrass.store.manifest import Manifest, staged_manifests
from tallgrass.store.remote import relative_to
from tallgrass.store.saving import save_result
from tallgrass.store.status import read_status


class Submission(NamedTuple):
    """The attempt of a submitted job, and whether that began the job."""

    attempt: str
    is_new: bool


def execute(call: Call, client: ClientLike, submission: Submission | None = None) -> Result:
    attempt = submission.attempt if submission else new_attempt()
    if call.options["out"] is None:
        with _connect(call, client, attempt, None) as (executor, callback):
            check_workers(call, executor)
            return _compute_unstored(call, Run(executor, None, callback, _seed_of(call)))

    folder, new = open_job_folder(call), new_manifest(call, attempt)
    expected = resolve(call, folder, new)
    with _connect(call, client, attempt, folder) as (executor, callback):
        if expected.finished is not None:
            executor.require_folder(folder)
        if (result := cached_result(call, folder, expected, Run(executor, None, callback))) is not None:
            return result
        check_workers(call, executor, is_submitted=submission is not None)
        with _lease(call, folder, new, callback) as job:
            # Asked again, since the folder may have changed hands during the wait.
            resolution = resolve(call, folder, new)
            if resolution.finished != expected.finished:
                result = cached_result(call, folder, resolution, Run(executor, None, callback))
            if result is not None:
                return result
            try:
                _compute_stored(call, job, resolution, executor, callback, submission)
            except OtherItems:
                if resolution.is_new or not new.overwriting:
                    raise
                # The overwrite that was interrupted had begun another job.
                _compute_stored(
                    call, job, resolve(call, folder, new, afresh=True), executor, callback, submission
                )
            return open_result(folder, job.manifest, call.table, call.values)


def check_workers(call: Call, executor: Executor, is_submitted: bool = False) -> None:
    """Refuse workers that could not do the job, or would do another."""
    require_resources(call, executor, is_submitted)
    executor.require_input(call.plan.tables, lambda: call.needed_by_workers)


def cached_result(call: Call, folder: Folder, resolution: Resolution, run: Run) -> Result | None:
    """The published result, if it is whole and all that the call asks for."""
    earlier = resolution.finished
    if earlier is None or not earlier.is_settled or find_damage(run.begin_step("verify"), folder, earlier):
        return None
    result = open_result(folder, earlier, call.table, call.values)
    is_complete = call.plan.is_complete(result) and is_same_size(call, earlier)
    if not is_complete or call.kept.keys() - earlier.arrays.keys():
        return None
    was_left = staged_manifests(folder, earlier) or latest_wait(folder)
    if was_left and read_status(folder).state not in (*LIVE, "done"):
        # So that the folder's status is this call's, and no longer that of the work left unfinished.
        Lease.acquire(folder, new_attempt(), lambda claim: None, call.command).release("done")
    result._inherit(earlier.inherited_warnings or call.inherited_warnings, earlier.call or call.description)
    run.progress.report_earlier(
        claim.activity if (claim := latest_claim(folder)) else Activity(), result._verdict()
    )
    return result


@contextmanager
def _connect(
    call: Call, given: ClientLike, attempt: str, folder: Folder | None
) -> Iterator[tuple[Executor, Callback]]:
    """Gives where the tasks run, and what shows the job's progress."""
    with (
        one_blas_thread(),
        open_client(given) as client,
        progress_bar(call.name, call.options["progress"]) as bar,
    ):
        executor = make_executor(client, call.priority)
        if client is None:
            yield executor, bar
            return
        from tallgrass.engine.dashboard import describe_job, show_on_dashboard

        with show_on_dashboard(executor, describe_job(call, attempt, folder), bar) as callback:
            yield executor, callback


@contextmanager
def _lease(call: Call, folder: Folder, new: Manifest, callback: Callback) -> Iterator[OwnedJob]:
    waiting = Activity("waiting for the process that is working on this folder")
    job = OwnedJob(folder, new, new.attempt, lambda claim: callback(waiting), call.command)
    try:
        yield job
    except BaseException as error:
        stopped = job.lease.stopped
        ending = ending_after(stopped or error)
        job.lease.release(ending.state, ending.error)
        if isinstance(stopped, SupersededError) and stopped is not error:
            raise stopped from error
        raise
    job.lease.release("done")


def _compute_unstored(call: Call, run: Run) -> Result:
    description = None if call.table is None or not row_fields(call.kind) else describe_table(call.table)
    with _work(call, run) as (_, result):
        RowOrigin({}, description, call.table, call.values).attach(result)
    run.progress.report_verdict(result._verdict())
    return result


def _compute_stored(
    call: Call,
    job: OwnedJob,
    resolution: Resolution,
    executor: Executor,
    callback: Callback,
    submission: Submission | None,
) -> None:
    if resolution.warning:
        warnings.warn(resolution.warning, ResumeWarning, stacklevel=4)
    job.begin(resolution.manifest)
    executor.require_folder(job.folder)
    log = _access_log(call, job)
    run = Run(executor, job, callback, _seed_of(call), log)
    try:
        with log.record() if log else nullcontext(), _work(call, run) as (tables, result):
            # What was kept before is kept again, so that a repair or an extension loses nothing.
            before = job.manifest.arrays | ({} if job.manifest.overwriting else job.published.arrays)
            for name, field in row_fields(call.kind).items():
                if tables and (name in call.kept or name in before):
                    keep_rows(run, name, field.dims, tables[0], field.row_map(result))
            for listing in call.listings:
                listing.require_current()
            _require_same_content(call, job)
        files = _require_same_files(call, job, log) if log else {}
        finished = replace(save_result(job, result), **files)
        run.progress.report_verdict(result._verdict())
    except BaseException as error:
        if job.lease.stopped is None:
            with suppress(TallgrassError):
                is_new = resolution.is_new or (submission is not None and submission.is_new)
                _free_folder(
                    call, job, error, is_new, is_submitted=submission is not None, steps=run.steps_begun
                )
        raise
    job.finish(finished)
    for checkpoints in [*run.spent, *([log.notes] if log else ())]:
        checkpoints.remove()


@contextmanager
def _work(call: Call, run: Run) -> Iterator[tuple[list[Table], Result]]:
    """Gives the result, while any text is still there in its parsed form."""
    if not run.executor.threads():
        logging.getLogger("tallgrass").warning("The cluster has no workers yet. Waiting for one.")
        # With a task, since a cluster that scales by itself starts workers only for work.
        run.each("waiting for a worker", int, [0])
    run.end_with(call.name)
    if _is_one_pass(call):
        run.progress.is_last = lambda activity: activity.task_bytes > 0
    with relative_to(call.directory), blamed_on(call.listings), work_on_tables(call, run) as (tables, result):
        result._inherit(call.inherited_warnings, call.description)
        yield tables, result


def _is_one_pass(call: Call) -> bool:
    """What a user's operation will do is not known."""
    if call.table is None or call.table.pending or call.kept or call.kind is Value:
        return False
    return call.plan.cost(call.table).passes == (1, 1)


def _seed_of(call: Call) -> int:
    return call.plan.arguments.get("seed") or 0


def _access_log(call: Call, job: OwnedJob) -> AccessLog | None:
    if not call.has_code:
        return None
    checked = frozenset([job.folder.location, *(str(listing.root) for listing in call.listings)])
    notes = Checkpoints(job.folder, job.manifest.accesses)
    return AccessLog(notes, checked, tracks_reads=call.stored.request.version is None)


def _require_same_content(call: Call, job: OwnedJob) -> None:
    """No block was held against this as it was read, so the work stands or falls whole."""
    for table, description in zip(call.plan.tables, call.stored.request.inputs, strict=True):
        if not unchanged(table, description):
            job.forget_work()
            raise Changed(f"{table.label} changed while the job was reading it. Leave it alone meanwhile.")


def _require_same_files(call: Call, job: OwnedJob, log: AccessLog) -> dict[str, Any]:
    """Of those that the user's code depends on. Gives the manifest's fields for them."""
    accesses = log.load()
    with relative_to(call.directory):
        inputs = accesses.without_outputs(job.manifest.also_read)
        named, read = accesses.without_outputs(job.manifest.code_files), accesses.find_inputs()
        if not log.tracks_reads:
            named, read = {}, {}
        for files in (inputs, named, read):
            if changed := find_changed(files):
                # So that the work is not taken for sound once the file is put back.
                log.note_read({changed: fingerprint(changed)})
                raise Changed(
                    f"{changed} changed while the job was reading it. Leave it alone meanwhile. If your code "
                    "itself writes it, remove it before the call."
                    + ("" if files is inputs else ' Or pass version="1" (--version), which keeps the work.')
                )
    return {"also_read": inputs, "code_files": named | read}


def _free_folder(
    call: Call, job: OwnedJob, error: BaseException, is_new: bool, is_submitted: bool, steps: int
) -> None:
    """After a failure on bad or changed input, leave the folder free for the corrected call."""
    if not isinstance(error, Changed) and any(None in each["sources"] for each in call.stored.request.inputs):
        _require_same_content(call, job)
    is_bad_data = isinstance(error, InputError) and not isinstance(error, StoreError)
    if not (isinstance(error, Changed) or (is_bad_data and call.plan.tables)):
        return
    extends = job.manifest.is_staged and job.manifest.id == job.published.id
    if not (extends or is_new):
        return
    # Finished steps are never removed.
    if not is_submitted and (extends or (is_bad_data and steps <= 1)):
        job.discard()
    else:
        job.record(replace(job.manifest, replaceable=True))
