"""Which job in a folder a call works on, or why it is refused. Nothing here writes."""

import uuid
from dataclasses import replace
from typing import NamedTuple

from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.matching import Match, match, other_versions
from tallgrass.errors import StoreError
from tallgrass.store.folder import Folder
from tallgrass.store.job import has_work, open_folder, published_job
from tallgrass.store.manifest import STAGED, Manifest, staged_manifests
from tallgrass.store.records import record_name


class Admitted(NamedTuple):
    """`manifest` is that of the job to work on, which `is_new` or carries stored work on.

    `finished` is the published job if the call matches it. `doubt` is what a probe has to settle, and `note`
    what the user should know in any case. A finished job that `is_outdated` is never returned.
    """

    manifest: Manifest
    is_new: bool
    finished: Manifest | None = None
    doubt: str | None = None
    note: str | None = None
    is_outdated: bool = False


def folder_of(call: Call) -> Folder:
    out = call.job.get("out")
    assert out is not None
    folder = open_folder(out)
    for path in (path for table in call.plan.tables for path in table.locations):
        if f"{folder.location}/".startswith(f"{path}/") or path.startswith(f"{folder.location.rstrip('/')}/"):
            raise StoreError(
                f"The job folder {folder.location} overlaps the input {path}. Choose a separate folder."
            )
    return folder


def new_manifest(call: Call, attempt: str) -> Manifest:
    kind, overwrite = record_name(call.kind), bool(call.job.get("overwrite"))
    assert kind is not None
    identifier = uuid.uuid4().hex[:16]
    return Manifest(
        call.request, kind, call.versions, identifier, call.meaning, overwriting=overwrite, attempt=attempt
    )


def admit(call: Call, folder: Folder, new: Manifest, afresh: bool = False) -> Admitted:
    """An overwrite that is `afresh` carries nothing on."""
    published, overwrite = published_job(folder), new.overwriting
    # A rival may have carried on the job that this call recorded, before this call got the lease.
    if published is None or (published.id, published.attempt) == (new.id, new.attempt):
        return Admitted(new, True)
    staged = staged_manifests(folder, published)
    # Overwriting starts afresh, except on the unfinished work of an overwrite.
    for each in () if afresh else staged:
        is_open = each.id != published.id and (overwrite or not each.vacant)
        if is_open and each.meaning == new.meaning:
            found = match(call, each)
            if not (found.conflict or found.outdated):
                return _carried_on(call, folder, each, new, found)
    found, is_empty = Match("is to be replaced"), not has_work(folder, published)
    if not overwrite or (published.overwriting and published.result is None and not afresh):
        found = match(call, published)
    if found.conflict is None:
        finished = published if published.result is not None else None
        if found.outdated or published.meaning != new.meaning:
            is_free = published.vacant and finished is None
            return Admitted(new, True) if is_free else _compute_again(call, folder, published, new, found)
        if finished is None:
            return _carried_on(call, folder, published, new, found)
        further = _staged_over(published, replace(published, result=None, leftovers=[]))
        further = next((each for each in staged if each.id == published.id), further)
        return _carried_on(call, folder, further, new, found)._replace(finished=finished)
    # Code that has computed nothing yet can't have left anything stale.
    if published.result is None and (published.vacant or (is_empty and (overwrite or found.in_code))):
        return Admitted(new, True)
    if overwrite:
        return Admitted(_staged_over(published, new), True)
    raise occupied(folder, found.conflict)


def occupied(folder: Folder, conflict: str) -> StoreError:
    return StoreError(
        f"{folder.location} {conflict}. Choose another folder, or replace the job with "
        "overwrite=True (--overwrite)."
    )


def _staged_over(published: Manifest, job: Manifest) -> Manifest:
    return replace(job, home=f"{STAGED}/{job.id}", base=published.id)


def _compute_again(call: Call, folder: Folder, published: Manifest, new: Manifest, found: Match) -> Admitted:
    """The job is the call's, but its checkpoints are of no use. Its result may still be all that is asked."""
    reason = found.outdated or found.doubt or "its checkpoints meant something else"
    release = other_versions(call, published) or "another release"
    note = (
        f"The job in {folder.location} was stored under {release}, and {reason}. It is computed again, and "
        "the bits may differ. What is there stays until that has ended."
    )
    finished = published if published.result is not None else None
    is_outdated = bool(found.outdated or found.doubt)
    return Admitted(_staged_over(published, new), True, finished, note=note, is_outdated=is_outdated)


def _carried_on(call: Call, folder: Folder, earlier: Manifest, new: Manifest, found: Match) -> Admitted:
    note = None
    if (others := other_versions(call, earlier)) and has_work(folder, earlier):
        note = (
            f"The work in {folder.location} was stored under {others}. It is carried on, and the bits may "
            "differ from those of a run under one set of versions."
        )
    manifest = replace(
        earlier,
        # A doubt stays on record until the result has passed its probes.
        request=replace(new.request, code=earlier.request.code) if found.doubt else new.request,
        kind=new.kind,
        versions=new.versions,
        meaning=new.meaning,
        vacant=False,
        attempt=new.attempt,
    )
    return Admitted(manifest, False, None, found.doubt, note)
