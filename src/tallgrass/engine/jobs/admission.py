"""Everything that can refuse a call before its job folder is touched."""

from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from tallgrass.data.description import describe_table
from tallgrass.data.table import Table
from tallgrass.engine.executors.executor import Executor
from tallgrass.engine.jobs.loading import finished_result
from tallgrass.engine.jobs.parsing import RowsUnknown, unparsed
from tallgrass.engine.plan import Plan
from tallgrass.engine.rows import RowField, row_fields
from tallgrass.engine.run import Run
from tallgrass.engine.steps.audit import damage
from tallgrass.engine.versions import versions
from tallgrass.errors import InputError, StoreError
from tallgrass.store.folder import Folder
from tallgrass.store.job import earlier_job, open_folder
from tallgrass.store.manifest import Manifest
from tallgrass.store.request import Request, describe
from tallgrass.store.results import Result


class Admitted(NamedTuple):
    """`new` is the job's manifest, and `earlier` that of the job that it carries on."""

    folder: Folder
    new: Manifest
    earlier: Manifest | None
    kept: dict[str, RowField]

    def finished(self, plan: Plan[Any], run: Run) -> Result | None:
        """The stored result, if it is whole and all that the call asks for."""
        earlier = self.earlier
        if earlier is None or earlier.result is None or damage(run.step("verify"), self.folder, earlier):
            return None
        result = finished_result(self.folder, earlier, plan.table)
        if plan.recheck is not None:
            plan.recheck(result)
        enough = not self.new.request.extends(earlier.request) and self.kept.keys() <= earlier.arrays.keys()
        return result if enough else None


def admit(plan: Plan[Any]) -> Admitted:
    kept, out = kept_fields(plan), plan.job.get("out")
    assert out is not None
    folder = open_folder(out)
    _refuse_overlap(folder, plan.table)
    description = None if plan.table is None else describe_table(plan.table)
    request = Request(plan.operation, describe(plan.arguments), description)
    earlier = earlier_job(folder, request, plan.job.get("overwrite", False))
    return Admitted(folder, Manifest(request, plan.kind.__name__, versions()), earlier, kept)


def kept_fields(plan: Plan[Any]) -> dict[str, RowField]:
    keep = plan.job.get("keep") or ()
    names = {keep} if isinstance(keep, str) else set(keep)
    fields = row_fields(plan.kind)
    if unknown := names - fields.keys():
        choices = f"It has: {', '.join(fields)}." if fields else "It has none."
        raise InputError(f'{plan.operation} has no per-row field "{min(unknown)}" to keep. {choices}')
    if names and plan.job.get("out") is None:
        raise InputError("keep stores fields in the job folder, so it needs out (--out).")
    return {name: field for name, field in fields.items() if name in names or field.always_kept}


def rehearse(plan: Plan[Any], executor: Executor) -> None:
    """Run the algorithm up to its first step, so that a bad argument is refused before any write."""
    with suppress(_FirstStep, RowsUnknown):
        plan.call(_Rehearsal(executor), unparsed(plan.table))


def _refuse_overlap(folder: Folder, table: Table | None) -> None:
    out = folder.location
    for path in table.locations if table else ():
        if f"{out}/".startswith(f"{path}/") or path.startswith(f"{out.rstrip('/')}/"):
            raise StoreError(f"The job folder {out} overlaps the input {path}. Choose a separate folder.")


class _FirstStep(Exception):
    pass


class _Rehearsal(Run):
    def step(self, name: str, plan: object = None) -> NoReturn:
        raise _FirstStep
