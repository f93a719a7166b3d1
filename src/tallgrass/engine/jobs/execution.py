"""Carrying a plan out: open the job and the cluster, call the algorithm, store the result."""

import logging
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from tallgrass.blas import one_blas_thread
from tallgrass.data.description import describe_table, unchanged
from tallgrass.data.table import Table
from tallgrass.engine.executors.clients import on_dashboard, open_executor
from tallgrass.engine.executors.executor import Executor, StepGraph
from tallgrass.engine.executors.progress import Listener, progress_bar, state_after
from tallgrass.engine.jobs.admission import Admitted, admit, kept_fields, rehearse
from tallgrass.engine.jobs.loading import finished_result
from tallgrass.engine.jobs.parsing import parsed
from tallgrass.engine.plan import Plan
from tallgrass.engine.rows import RowOrigin, row_fields
from tallgrass.engine.run import Run
from tallgrass.errors import ConvergenceWarning, InputError, StoreError
from tallgrass.store.claims import Activity, new_attempt
from tallgrass.store.folder import SupersededError
from tallgrass.store.job import OwnedJob
from tallgrass.store.request import Request
from tallgrass.store.results import Result
from tallgrass.store.saving import save_result

# What becomes of a new job that fails on bad data. That has to be corrected, which makes it another job.
TakeBack = Callable[[OwnedJob], None]


def deliver(plan: Plan[Any]) -> Any:
    """What the caller of a public function gets, with a warning if the result is in doubt."""
    result = execute(plan)
    if doubt := result._warning():
        warnings.warn(doubt, ConvergenceWarning, stacklevel=3)
    return result._delivered()


def execute(plan: Plan[Any], attempt: str | None = None, take_back: TakeBack | None = None) -> Result:
    """A submission names its `attempt`, and how to `take_back` the job if it made the folder."""
    kept_fields(plan)
    admitted = None if plan.job.get("out") is None else admit(plan)
    name = admitted.folder.location if admitted else "(not stored)"
    attempt = attempt or new_attempt()
    with (
        one_blas_thread(),
        open_executor(plan.job.get("client")) as executor,
        progress_bar(plan.operation, plan.job.get("progress")) as bar,
        on_dashboard(executor, attempt, name, plan.operation) as board,
    ):

        def listener(activity: Activity) -> None:
            bar(activity)
            board(activity)

        if admitted is None:
            return _run_unstored(plan, executor, listener)
        if admitted.earlier is not None and admitted.earlier.result is not None:
            executor.expect_folder(admitted.folder)
        if result := admitted.finished(plan, Run(executor, None, listener)):
            return result
        rehearse(plan, executor)
        executor.expect_input(plan.table)
        waiting = Activity("waiting for the process that is working on this folder")
        overwrite = plan.job.get("overwrite", False)
        job = OwnedJob(admitted.folder, admitted.new, overwrite, attempt, lambda claim: listener(waiting))
        if take_back is None and admitted.earlier is None:
            take_back = OwnedJob.discard
        _run_job(plan, admitted, job, executor, listener, take_back)
        return finished_result(admitted.folder, job.manifest, plan.table)


def _run_unstored(plan: Plan[Any], executor: Executor, listener: Listener) -> Result:
    description = None if plan.table is None else describe_table(plan.table)
    if plan.table is not None and plan.table.pending:
        rehearse(plan, executor)
    executor.expect_input(plan.table)
    run = Run(executor, None, listener)
    _wait_for_workers(run, executor)
    with parsed(run, plan.table) as table:
        result = plan.call(run, table)
    RowOrigin({}, description, plan.table).attach(result)
    return result


def _run_job(
    plan: Plan[Any],
    admitted: Admitted,
    job: OwnedJob,
    executor: Executor,
    listener: Listener,
    take_back: TakeBack | None,
) -> None:
    try:
        executor.expect_folder(job.folder)
        _wait_for_workers(Run(executor, job, listener), executor)
        run = Run(executor, job, listener)
        with parsed(run, plan.table) as table:
            result = plan.call(run, table)
            # What was kept before is kept again, so that a repair or an extension loses nothing.
            for name, field in row_fields(plan.kind).items():
                if table is not None and (name in admitted.kept or name in job.manifest.arrays):
                    run.write_rows(name, field.dims, table, field.row_map(result))
        _require_same_files(plan.table, admitted.new.request)
        save_result(job, result)
    except BaseException as error:
        stopped = job.lease.stopped
        state = state_after(stopped or error)
        try:
            if isinstance(error, InputError) and plan.table is not None and take_back and not stopped:
                take_back(job)
        finally:
            job.lease.release(
                state, "".join(traceback.format_exception(error)) if state == "failed" else None
            )
        if isinstance(stopped, SupersededError) and stopped is not error:
            raise stopped from error
        raise
    job.lease.release("done")


def _wait_for_workers(run: Run, executor: Executor) -> None:
    if not executor.threads():
        logging.getLogger("tallgrass").warning("The cluster has no workers yet. Waiting for one.")
        # With a task, since a cluster that scales by itself starts workers only for work.
        graph = StepGraph("waiting")
        run.step("waiting for a worker").compute(graph, [graph.add("waiting", int)], 1)


def _require_same_files(table: Table | None, request: Request) -> None:
    if table is not None and None not in request.input["sources"] and not unchanged(table, request.input):
        raise StoreError(
            f"{table.label} changed while the job was reading it. "
            "Once it is at rest, run the job again with overwrite=True (--overwrite)."
        )
