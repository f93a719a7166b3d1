"""What a call does with its folder: reuse, resume, start or replace a job, or be refused. It only reads."""

import json
import uuid
from dataclasses import replace
from typing import NamedTuple

from tallgrass.data.source import quoted
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.results.values import Value
from tallgrass.errors import StoreError
from tallgrass.hashes import hash_array
from tallgrass.identity.accesses import AccessLog, find_changed
from tallgrass.identity.digest import STATE_SUFFIX
from tallgrass.identity.packages import CORE_PACKAGES
from tallgrass.store import migrations
from tallgrass.store.arrays import FORMAT_VERSION
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError
from tallgrass.store.folder import Folder
from tallgrass.store.job import has_work, open_folder, published_job
from tallgrass.store.manifest import STAGED, Manifest, staged_manifests
from tallgrass.store.records import Json, record_name
from tallgrass.store.remote import relative_to
from tallgrass.streams import stream

_IF_HARMLESS = 'If that makes no difference, pass version="1" (--version) to use the stored work'
_IF_APPARENT = (
    "Where a change of code makes no difference, or is only apparent, give the job a name such as "
    'version="1" (--version) from its first call on'
)


class Resolution(NamedTuple):
    """`manifest` is that of the job to work on, which `is_new` or resumes stored work.

    `finished` is the published job, if it may be all that the call asks for. `warning` is for the user.
    """

    manifest: Manifest
    is_new: bool
    finished: Manifest | None = None
    warning: str | None = None


class _Comparison(NamedTuple):
    """`conflict` says why the call can't resume the job, and `in_code` that only the code is why.

    `outdated` says why nothing that is stored may be used.
    """

    conflict: str | None = None
    in_code: bool = False
    outdated: str | None = None


def open_job_folder(call: Call) -> Folder:
    with relative_to(call.directory):
        folder = open_folder(call.options["out"])
    for path in (path for table in call.plan.tables for path in table.locations):
        if f"{folder.location}/".startswith(f"{path}/") or path.startswith(f"{folder.location.rstrip('/')}/"):
            raise StoreError(
                f"The job folder {folder.location} overlaps the input {path}. Choose a separate folder."
            )
    return folder


def new_manifest(call: Call, attempt: str) -> Manifest:
    request, versions, code_files = call.stored
    # NumPy may change its random numbers.
    checkpoint_version = {"format": FORMAT_VERSION, "random": hash_array(stream(0).standard_normal(4))[:8]}
    return Manifest(
        request,
        record_name(call.kind) or "",
        versions,
        uuid.uuid4().hex[:16],
        checkpoint_version,
        code_files=code_files,
        inherited_warnings=call.inherited_warnings,
        call=call.description,
        overwriting=bool(call.options["overwrite"]),
        attempt=attempt,
    )


def resolve(call: Call, folder: Folder, new: Manifest, afresh: bool = False) -> Resolution:
    """An overwrite that is `afresh` resumes nothing."""
    published, overwrite = published_job(folder), new.overwriting
    # A rival may have resumed the job that this call recorded, before this call got the lease.
    if published is None or (published.id, published.attempt) == (new.id, new.attempt):
        return Resolution(new, True)
    staged = staged_manifests(folder, published)
    # Overwriting starts afresh, except on the unfinished work of an overwrite.
    for each in () if afresh else staged:
        is_open = each.id != published.id and (overwrite or not each.replaceable)
        if (
            is_open
            and each.checkpoint_version == new.checkpoint_version
            and not any(_compare(call, folder, each))
        ):
            return _resume(folder, each, new)
    found = _Comparison("is to be replaced")
    if not overwrite or (published.overwriting and published.result is None and not afresh):
        found = _compare(call, folder, published)
    is_finished = published.result is not None
    if found.conflict is None:
        if found.outdated or published.checkpoint_version != new.checkpoint_version:
            if published.replaceable and not is_finished:
                return Resolution(new, True)
            return _compute_again(folder, published, new, found.outdated)
        if not is_finished:
            return _resume(folder, published, new)
        extension = _stage(replace(published, result=None, leftovers=[]), published)
        extension = next((each for each in staged if each.id == published.id), extension)
        return _resume(folder, extension, new)._replace(finished=published)
    # Code that has computed nothing yet can't have left anything stale.
    is_correctable = (overwrite or found.in_code) and not has_work(folder, published)
    if not is_finished and (published.replaceable or is_correctable):
        return Resolution(new, True)
    if overwrite:
        return Resolution(_stage(new, published), True)
    raise refusal(folder, found.conflict)


def refusal(folder: Folder, conflict: str) -> StoreError:
    return StoreError(
        f"{folder.location} {conflict}. Choose another folder, or replace the job with "
        "overwrite=True (--overwrite)."
    )


def is_same_size(call: Call, earlier: Manifest) -> bool:
    now, then = call.stored.request.arguments, earlier.request.arguments
    then = call.parameters.optional | then
    return all(now[name] == then.get(name, now[name]) for name in call.parameters.grows if name in now)


def _stage(job: Manifest, published: Manifest) -> Manifest:
    return replace(job, staging=f"{STAGED}/{job.id}", base=published.id)


def _compute_again(folder: Folder, published: Manifest, new: Manifest, outdated: str | None) -> Resolution:
    """The job is the call's, but its checkpoints are of no use. Its result may still be all that is asked."""
    release = _other_versions(published, new.versions) or "another release"
    reason = outdated or "its checkpoints meant something else"
    warning = (
        f"The job in {folder.location} was stored under {release}, and {reason}. It is computed again, and "
        "the bits may differ. What is there stays until that has ended."
    )
    is_usable = published.result is not None and not outdated
    return Resolution(_stage(new, published), True, published if is_usable else None, warning)


def _resume(folder: Folder, earlier: Manifest, new: Manifest) -> Resolution:
    warning = None
    if (others := _other_versions(earlier, new.versions)) and has_work(folder, earlier):
        warning = (
            f"The work in {folder.location} was stored under {others}. It is carried on, and the bits may "
            "differ from those of a run under one set of versions."
        )
    manifest = replace(
        earlier,
        request=new.request,
        kind=new.kind,
        versions=new.versions,
        inherited_warnings=new.inherited_warnings,
        call=new.call,
        replaceable=False,
        attempt=new.attempt,
    )
    return Resolution(manifest, False, None, warning)


def _compare(call: Call, folder: Folder, earlier: Manifest) -> _Comparison:
    now, then = call.stored.request, earlier.request
    if now.operation != then.operation:
        return _Comparison(f"holds a {then.operation} job, not {now.operation}")
    arguments = _compare_arguments(call, earlier)
    if arguments.conflict:
        return arguments
    tables = call.plan.tables
    if len(now.inputs) != len(then.inputs) or not all(
        map(migrations.is_same_input, then.inputs, now.inputs, [table.sources for table in tables])
    ):
        return _Comparison("holds a job on other input, or its input has changed since")
    for found in (_compare_files(call, folder, earlier), _compare_code(call, earlier), arguments):
        if any(found):
            return found
    return _Comparison(outdated=migrations.why_outdated(earlier, tables, bool(call.stored.code_files)))


def _compare_arguments(call: Call, earlier: Manifest) -> _Comparison:
    now, then, optional = call.stored.request, earlier.request, call.parameters.optional
    # Our own operations gain arguments from release to release, but only such as leave them as they were.
    gained = now.arguments if call.kind is Value else ()
    outdated = None
    for name in dict.fromkeys([*then.arguments, *gained, *(optional.keys() & now.arguments.keys())]):
        given, before = now.arguments.get(name), then.arguments.get(name, optional.get(name))
        # An unfinished job may also be concluded at a smaller size.
        is_resized = _is_larger(given, before) or (earlier.result is None and _is_larger(before, given))
        # In our own operations None is no goal. In the user's it may mean no limit.
        is_set = before is None and call.kind is not Value
        has_grown = name in call.parameters.grows and (is_resized or is_set)
        if given == before or has_grown or name in call.plan.open_arguments:
            continue
        if not migrations.is_comparable(
            before, call.kind is Value and now.digest_version != then.digest_version
        ):
            outdated = f"its {name} can't be compared"
        else:
            return _Comparison(
                f"holds a job with {name}={json.dumps(before):.200}, not {json.dumps(given):.200}"
            )
    return _Comparison(outdated=outdated)


def _compare_files(call: Call, folder: Folder, earlier: Manifest) -> _Comparison:
    if not call.has_code:
        return _Comparison()
    try:
        accesses = AccessLog(Checkpoints(folder, earlier.accesses)).load()
    except DamagedError:
        return _Comparison(outdated="its record of the files that it read is damaged")
    with relative_to(call.directory):
        if changed := find_changed(accesses.without_outputs(earlier.also_read)):
            return _Comparison(f"holds a job that read {changed}, which has changed since", True)
        named, read = accesses.without_outputs(earlier.code_files), accesses.find_inputs()
        for files in (named, read) if call.stored.request.version is None else ():
            if changed := find_changed(files):
                return _Comparison(
                    f"holds a job whose code reads {changed}, which has changed since. {_IF_HARMLESS}", True
                )
    return _Comparison()


def _compare_code(call: Call, earlier: Manifest) -> _Comparison:
    """A `version` that the stored job lacks answers for all but an edit."""
    now, then = call.stored.request, earlier.request
    if then.version is not None:
        versions = f"version={json.dumps(then.version)}, not {json.dumps(now.version)}"
        return (
            _Comparison(f"holds a job with {versions}", True)
            if now.version != then.version
            else _Comparison()
        )
    if not (call.has_code or then.code):
        return _Comparison()
    digests = call.identity.digests
    differing = [name for name in {**digests, **then.code} if digests.get(name) != then.code.get(name)]
    if then.digest_version != now.digest_version:
        edited = migrations.find_edits(then, digests, call.identity.findings.libraries)
        if not edited and (differing or not then.digest_version):
            return _Comparison(outdated="its record of your code can't be compared")
    else:
        edited = [name for name in differing if not name.endswith(STATE_SUFFIX)]
    whose = (
        f"whose {call.plan.code.noun}"
        if call.plan.code.noun != "code" or not call.plan.tables or call.kind is Value
        else "on other input, or its input"
    )
    if edited:
        others = _other_versions(earlier, call.stored.versions)
        upgrade = f" It was stored under {others}, which may be why." if others else ""
        return _Comparison(
            f"holds a job {whose} has changed since, in {quoted(edited)}.{upgrade} {_IF_APPARENT}", True
        )
    if now.version is not None:
        return _Comparison()
    if differing:
        names = quoted([name.removesuffix(STATE_SUFFIX) for name in differing])
        return _Comparison(
            f"holds a job {whose} has changed since, or can't be compared, in {names}. {_IF_HARMLESS}", True
        )
    packages = {
        name: each for name, each in call.stored.versions.items() if name not in (*CORE_PACKAGES, "Python")
    }
    if others := _other_versions(earlier, packages):
        if then.digest_version != now.digest_version:
            return _Comparison(outdated="a package that your code calls may have changed")
        return _Comparison(
            f"holds a job whose code ran under {others}, which has changed since. {_IF_HARMLESS}", True
        )
    return _Comparison()


def _other_versions(earlier: Manifest, now: dict[str, str]) -> str:
    """Those that the job was stored under, where they differ."""
    return ", ".join(
        f"{name} {then}" for name, then in earlier.versions.items() if now.get(name, then) != then
    )


def _is_larger(one: Json, other: Json) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return one[: len(other)] == other
    return isinstance(one, int | float) and isinstance(other, int | float) and one > other
