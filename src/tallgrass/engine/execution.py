"""Carrying a plan out: open the job and the cluster, call the algorithm, store the result."""

import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from tallgrass.blas import one_blas_thread
from tallgrass.data.description import describe_table, unchanged
from tallgrass.data.table import Table
from tallgrass.engine.audit import damage
from tallgrass.engine.executor import Executor, Threads, open_executor
from tallgrass.engine.loading import finished_result
from tallgrass.engine.parsing import RowsUnknown, parsed, unparsed
from tallgrass.engine.plan import Plan
from tallgrass.engine.progress import Listener, progress_bar
from tallgrass.engine.rows import RowField, RowOrigin, row_fields
from tallgrass.engine.run import Run
from tallgrass.engine.versions import versions
from tallgrass.errors import InputError, StoreError
from tallgrass.store.folder import Folder
from tallgrass.store.job import OwnedJob, earlier_job, open_folder
from tallgrass.store.lease import Activity
from tallgrass.store.manifest import Manifest
from tallgrass.store.request import Request, describe
from tallgrass.store.results import Result
from tallgrass.store.saving import save_result


def execute(plan: Plan[Any]) -> Result:
    kept = _kept_fields(plan)
    out = plan.job.get("out")
    description = None if plan.table is None else describe_table(plan.table)
    with (
        one_blas_thread(),
        open_executor(plan.job.get("client")) as executor,
        progress_bar(plan.operation, plan.job.get("progress")) as listener,
    ):
        if out is None:
            if plan.table is not None and plan.table.pending:
                _rehearse(plan)
            run = Run(executor, None, listener)
            with parsed(run, plan.table) as table:
                result = plan.call(run, table)
            RowOrigin({}, description, plan.table).attach(result)
            return result
        folder = open_folder(out)
        _refuse_overlap(folder, plan.table)
        request = Request(plan.operation, describe(plan.arguments), description)
        earlier = earlier_job(folder, request, plan.job.get("overwrite", False))
        if earlier is not None and _is_whole(Run(executor, None, listener), folder, earlier):
            result = finished_result(folder, earlier, plan.table)
            if plan.recheck is not None:
                plan.recheck(result)
            if not request.extends(earlier.request) and kept.keys() <= earlier.arrays.keys():
                return result
        _rehearse(plan)
        return _run_job(plan, folder, request, kept, earlier, executor, listener)


def _run_job(
    plan: Plan[Any],
    folder: Folder,
    request: Request,
    kept: dict[str, RowField],
    earlier: Manifest | None,
    executor: Executor,
    listener: Listener,
) -> Result:
    new = Manifest(request, plan.kind.__name__, versions())
    waiting = Activity("waiting for the process that is working on this folder")
    job = OwnedJob(folder, new, plan.job.get("overwrite", False), lambda claim: listener(waiting))
    try:
        run = Run(executor, job, listener)
        with parsed(run, plan.table) as table:
            result = plan.call(run, table)
            # What was kept before is kept again, so that a repair or an extension loses nothing.
            for name, field in row_fields(plan.kind).items():
                if table is not None and (name in kept or name in job.manifest.arrays):
                    run.write_rows(name, field.dims, table, field.row_map(result))
        _require_same_files(plan.table, request)
        save_result(job, result)
    except Exception as error:
        # Bad data has to be corrected, and the corrected call is another job.
        if isinstance(error, InputError) and earlier is None and plan.table is not None:
            job.discard()
        else:
            job.lease.release("failed", "".join(traceback.format_exception(error)))
        raise
    except BaseException:
        job.lease.release("interrupted")
        raise
    job.lease.release("done")
    return finished_result(folder, job.manifest, plan.table)


def _kept_fields(plan: Plan[Any]) -> dict[str, RowField]:
    keep = plan.job.get("keep") or ()
    names = {keep} if isinstance(keep, str) else set(keep)
    fields = row_fields(plan.kind)
    if unknown := names - fields.keys():
        choices = f"It has: {', '.join(fields)}." if fields else "It has none."
        raise InputError(f'{plan.operation} has no per-row field "{min(unknown)}" to keep. {choices}')
    if names and plan.job.get("out") is None:
        raise InputError("keep stores fields in the job folder, so it needs out (--out).")
    return {name: field for name, field in fields.items() if name in names or field.always_kept}


def _refuse_overlap(folder: Folder, table: Table | None) -> None:
    out = Path(folder.location)
    for source in table.sources if table else ():
        for path in [source.locator] if isinstance(source.locator, str) else source.locator or ():
            if out.is_relative_to(path) or Path(path).is_relative_to(out):
                raise StoreError(f"The job folder {out} overlaps the input {path}. Choose a separate folder.")


def _is_whole(run: Run, folder: Folder, manifest: Manifest) -> bool:
    return manifest.result is not None and not damage(run.step("verify"), folder, manifest)


def _require_same_files(table: Table | None, request: Request) -> None:
    if table is not None and None not in request.input["sources"] and not unchanged(table, request.input):
        raise StoreError(
            f"{table.label} changed while the job was reading it. "
            "Once it is at rest, run the job again with overwrite=True (--overwrite)."
        )


class _FirstStep(Exception):
    pass


class _Rehearsal(Run):
    def step(self, name: str, plan: object = None) -> NoReturn:
        raise _FirstStep


def _rehearse(plan: Plan[Any]) -> None:
    """Run the algorithm up to its first step, so that a bad argument is refused before any write."""
    with suppress(_FirstStep, RowsUnknown):
        plan.call(_Rehearsal(Threads()), unparsed(plan.table))
