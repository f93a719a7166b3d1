"""Carrying a call out: open the job and the cluster, do the work, publish the result."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from tallgrass.blas import one_blas_thread
from tallgrass.data.description import describe_table, unchanged
from tallgrass.data.table import Table
from tallgrass.engine.arrays import write_rows
from tallgrass.engine.dashboard.board import Row
from tallgrass.engine.dashboard.reporting import on_dashboard, shown
from tallgrass.engine.executors.clients import open_executor
from tallgrass.engine.executors.executor import Executor
from tallgrass.engine.executors.progress import Listener, ending_after, progress_bar
from tallgrass.engine.jobs.admission import Admitted, admit, folder_of, new_manifest
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.forecast import require_room
from tallgrass.engine.jobs.loading import finished_result
from tallgrass.engine.jobs.matching import is_same_size
from tallgrass.engine.labelled import Counted, with_labels
from tallgrass.engine.rows import RowOrigin, row_fields
from tallgrass.engine.run import Run, rows_passing
from tallgrass.engine.shelves import worked_on
from tallgrass.engine.steps.audit import damage
from tallgrass.engine.steps.step import Steps, items_of, probe_failed
from tallgrass.errors import (
    Changed,
    InputError,
    ProbeFailed,
    ResumeWarning,
    StoreError,
    TallgrassError,
    warn_of_input,
)
from tallgrass.identity.digest import can_drift
from tallgrass.store.claims import LIVE, Activity, latest_claim, latest_wait, new_attempt
from tallgrass.store.folder import Folder, SupersededError
from tallgrass.store.job import OwnedJob
from tallgrass.store.lease import Lease
from tallgrass.store.listing import blamed_on
from tallgrass.store.manifest import Manifest, staged_manifests
from tallgrass.store.results import Result
from tallgrass.store.saving import save_result
from tallgrass.store.status import read_status


@dataclass(frozen=True)
class Submitted:
    """What the driver of a submission knows: its attempt, and whether that began the job."""

    attempt: str
    is_new: bool


def execute(call: Call, submitted: Submitted | None = None) -> Result:
    attempt = submitted.attempt if submitted else new_attempt()
    folder = None if call.job.get("out") is None else folder_of(call)
    if folder is not None:
        new = new_manifest(call, attempt)
        admitted = admit(call, folder, new)
    with (
        one_blas_thread(),
        open_executor(call.job.get("client"), call.priority, attempt) as executor,
        progress_bar(call.operation, call.job.get("progress")) as bar,
        on_dashboard(executor, row_of(call, attempt, folder)) as board,
    ):

        def listener(activity: Activity) -> None:
            bar(activity)
            board(activity)

        if folder is None:
            return _run_unstored(call, executor, listener)
        if admitted.finished is not None:
            executor.expect_folder(folder)
        result = enough(call, folder, admitted, Steps(executor, None, listener))
        if result is not None:
            board(_as_it_ended(folder, result))
            return result
        expect(call, executor, submitted is not None)
        return _StoredRun(call, folder, executor, listener, submitted).result(new, admitted)


def row_of(call: Call, attempt: str, folder: Folder | None) -> Row:
    arguments = shown({**call.plan.code, **call.arguments}, call.plan.tables)
    return Row(attempt, folder.location if folder else None, call.operation, arguments)


def _as_it_ended(folder: Folder, result: Result) -> Activity:
    activity = claim.activity if (claim := latest_claim(folder)) else Activity()
    return replace(activity, history=replace(activity.history, verdict=result._verdict()))


def expect(call: Call, executor: Executor, is_submitted: bool = False) -> None:
    """Refuse workers that could not do the job, or would do another."""
    require_room(call, executor, is_submitted)
    executor.expect_input(call.plan.tables, lambda: call.imported)


def enough(call: Call, folder: Folder, admitted: Admitted, steps: Steps) -> Result | None:
    """The published result, if it is whole and all that the call asks for."""
    earlier, plan = admitted.finished, call.plan
    if earlier is None or not earlier.is_settled or damage(steps.begin("verify"), folder, earlier):
        return None
    result = finished_result(folder, earlier, call.table, plan.values)
    # Another library's model may have been translated otherwise for an outdated job, with no edit.
    is_comparable = not (admitted.is_outdated and plan.identified)
    if plan.probe is not None and call.request.version is None and is_comparable:
        plan.probe(result)
    if admitted.is_outdated:
        return None
    is_all = (
        plan.is_complete(result) and is_same_size(call, earlier) and call.kept.keys() <= earlier.arrays.keys()
    )
    if not is_all or _needs_probes(call, admitted):
        return None
    was_left = staged_manifests(folder, earlier) or latest_wait(folder)
    if was_left and read_status(folder).state not in (*LIVE, "done"):
        # So that the folder's status is this call's, and no longer that of the work left unfinished.
        Lease.acquire(folder, new_attempt(), lambda claim: None, call.command).release("done")
    warn_of_doubt(folder, admitted)
    warn_of_input(*earlier.input_warnings)
    return result


def warn_of_doubt(folder: Folder, admitted: Admitted) -> None:
    if admitted.doubt:
        warnings.warn(
            f"{folder.location}: {admitted.doubt}, and the stored work is used since nothing that was tried "
            "shows a change. If you did change what it computes, pass overwrite=True (--overwrite). If not, "
            'a job that has version="1" from its first call on is spared this check.',
            ResumeWarning,
            stacklevel=2,
        )


def _needs_probes(call: Call, admitted: Admitted) -> bool:
    """An operation with a probe of its own needs none in its steps."""
    return bool(admitted.doubt) and call.plan.probe is None


def _run_unstored(call: Call, executor: Executor, listener: Listener) -> Result:
    description = None if call.table is None or not row_fields(call.kind) else describe_table(call.table)
    expect(call, executor)
    with _working(call, steps := Steps(executor, None, listener)) as (_, _, result):
        steps.conclude(result._verdict())
        RowOrigin({}, description, call.table, call.plan.values).attach(result)
        return result


@contextmanager
def _working(call: Call, steps: Steps) -> Iterator[tuple[Run, list[Table], Result]]:
    """Gives the result, while any text is still there in its parsed form."""
    if not steps.executor.threads():
        logging.getLogger("tallgrass").warning("The cluster has no workers yet. Waiting for one.")
        # With a task, since a cluster that scales by itself starts workers only for work.
        with steps.aside():
            steps.begin("waiting for a worker").each(items_of([0]), int)
    run = Run(steps, call.arguments.get("seed") or 0)

    def work(tables: list[Table]) -> Result:
        steps.begun = 0
        result = call.plan.work(run, *tables)
        is_filtered = tables and tables[0].filters and isinstance(result, Counted)
        return with_labels(
            result,
            next(iter(tables), None),
            tables[0].rows - rows_passing(run, tables[0]) if is_filtered else 0,
        )

    with (
        blamed_on(call.listings),
        worked_on(run, call.plan.tables, work, call.parses_within_pass) as (tables, result),
    ):
        yield run, tables, result


@dataclass(frozen=True)
class _StoredRun:
    call: Call
    folder: Folder
    executor: Executor
    listener: Listener
    submitted: Submitted | None

    def result(self, new: Manifest, expected: Admitted) -> Result:
        call, folder = self.call, self.folder
        waiting = Activity("waiting for the process that is working on this folder")
        job = OwnedJob(folder, new, new.attempt, lambda claim: self.listener(waiting), call.command)
        try:
            # Asked again, since the folder may have changed hands during the wait.
            admitted, result = admit(call, folder, new), None
            if admitted.finished != expected.finished:
                result = enough(call, folder, admitted, Steps(self.executor, None, self.listener))
            if result is None:
                self._publish(job, admitted, new)
                result = finished_result(folder, job.manifest, call.table, call.plan.values)
        except BaseException as error:
            stopped = job.lease.stopped
            ending = ending_after(stopped or error)
            job.lease.release(ending.state, ending.error)
            if isinstance(stopped, SupersededError) and stopped is not error:
                raise stopped from error
            raise
        job.lease.release("done")
        return result

    def _publish(self, job: OwnedJob, admitted: Admitted, new: Manifest) -> None:
        call = self.call
        if admitted.note:
            warnings.warn(admitted.note, ResumeWarning, stacklevel=2)
        job.begin(admitted.manifest)
        self.executor.expect_folder(job.folder)
        witnessed = can_drift(call.request.code) and call.plan.probe is None
        steps = Steps(self.executor, job, self.listener, witnessed, _needs_probes(call, admitted))
        try:
            concluded = self._concluded(job, steps)
            self._require_same_result(job, admitted, concluded)
        except BaseException as error:
            if job.lease.stopped is None:
                if isinstance(error, ProbeFailed) and new.overwriting and not admitted.is_new:
                    # It was another job that the interrupted overwrite had begun.
                    self._publish(job, admit(call, self.folder, new, afresh=True), new)
                    return
                with suppress(TallgrassError):
                    self._take_back(job, admitted, steps, error)
            raise
        job.finish(replace(concluded, request=call.request))
        for checkpoints in steps.spent:
            checkpoints.remove()
        if not self.submitted:
            warn_of_doubt(self.folder, admitted)

    def _concluded(self, job: OwnedJob, steps: Steps) -> Manifest:
        call = self.call
        with _working(call, steps) as (run, tables, result):
            # What was kept before is kept again, so that a repair or an extension loses nothing.
            before = job.manifest.arrays | ({} if job.manifest.overwriting else job.published.arrays)
            for name, field in row_fields(call.kind).items():
                if tables and (name in call.kept or name in before):
                    write_rows(run, name, field.dims, tables[0], field.row_map(result))
            for listing in call.listings:
                listing.require_current()
            self._require_same_memory(job)
        doubts = [doubt for table in tables for source in table.sources for doubt in source.doubts]
        concluded = replace(save_result(job, result), input_warnings=doubts)
        steps.conclude(result._verdict())
        return concluded

    def _require_same_memory(self, job: OwnedJob) -> None:
        """Data in memory has no listing to hold each block against, so its work stands or falls whole."""
        for table, description in zip(self.call.plan.tables, self.call.request.inputs, strict=True):
            if None in description["sources"] and not unchanged(table, description):
                job.forget_work()
                raise Changed(
                    f"{table.label} changed while the job was reading it. Leave it alone meanwhile."
                )

    def _require_same_result(self, job: OwnedJob, admitted: Admitted, concluded: Manifest) -> None:
        """A finished job that was only gone through again, for its probes, must end as it did."""
        earlier = admitted.finished
        if earlier is None or admitted.is_new or not _needs_probes(self.call, admitted):
            return
        differs = (
            concluded.result != earlier.result or earlier.checksums.items() - concluded.checksums.items()
        )
        if (
            differs
            and is_same_size(self.call, earlier)
            and self.call.plan.is_complete(finished_result(self.folder, earlier))
        ):
            raise probe_failed("its result")

    def _take_back(self, job: OwnedJob, admitted: Admitted, steps: Steps, error: BaseException) -> None:
        """After a failure, leave the folder free for the corrected call. Finished steps are never removed."""
        if not isinstance(error, Changed):
            self._require_same_memory(job)
        is_bad_data = isinstance(error, InputError) and not isinstance(error, StoreError)
        if not (isinstance(error, Changed) or (is_bad_data and self.call.plan.tables)):
            return
        extends = job.manifest.is_staged and job.manifest.id == job.published.id
        if not (extends or admitted.is_new or (self.submitted and self.submitted.is_new)):
            return
        if not self.submitted and (extends or (is_bad_data and steps.begun <= 1)):
            job.discard()
        else:
            job.record(replace(job.manifest, vacant=True))
