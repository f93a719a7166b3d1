"""Whether a call asks for the job that a manifest describes."""

import json
from typing import NamedTuple

from tallgrass.data.source import quoted
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.users.planning import is_digest
from tallgrass.engine.users.value import Value
from tallgrass.identity.digest import differences
from tallgrass.store.listing import Listing
from tallgrass.store.manifest import Manifest
from tallgrass.store.migrations import UNKNOWN, is_same_input, why_outdated
from tallgrass.store.records import Json
from tallgrass.store.remote import as_path

_VERSION_ADVICE = (
    "Where a change of code makes no difference, or is only apparent, give the job a name such as "
    'version="1" (--version) from its first call on'
)


class Match(NamedTuple):
    """`conflict` says why the call can't carry the job on, and `in_code` that only the code is why.

    `doubt` says what can't be told to be the same, and `outdated` why nothing that is stored may be used.
    """

    conflict: str | None = None
    in_code: bool = False
    doubt: str | None = None
    outdated: str | None = None


def match(call: Call, earlier: Manifest) -> Match:
    now, then = call.request, earlier.request
    if now.operation != then.operation:
        return Match(f"holds a {then.operation} job, not {now.operation}")
    has_other_digests, outdated = now.digest_version != then.digest_version, None
    # An argument that the stored job lacks had its default.
    for name, before in (call.optional | then.arguments).items():
        given = now.arguments.get(name)
        # An unfinished job may also be concluded at a smaller size.
        resized = _is_larger(given, before) or (earlier.result is None and _is_larger(before, given))
        if given == before or (name in call.grows and resized):
            continue
        if before == UNKNOWN or (has_other_digests and call.kind is Value and is_digest(before)):
            outdated = f"its {name} can't be compared"
        else:
            return Match(f"holds a job with {name}={json.dumps(before):.200}, not {json.dumps(given):.200}")
    if not _same_inputs(call, then.inputs):
        return Match("holds a job on other input, or its input has changed since")
    for root, fingerprint in earlier.also_read.items():
        if Listing.of(as_path(root)).fingerprint != fingerprint:
            return Match(f"holds a job that read {root}, which has changed since")
    if then.digest_version and now.version != then.version:
        return Match(
            f"holds a job with version={json.dumps(then.version)}, not {json.dumps(now.version)}", True
        )
    if has_other_digests and (call.plan.code or now.code or then.code):
        return Match(outdated="its record of your code can't be compared")
    edited, doubt = differences(now.code, then.code)
    if edited:
        others = other_versions(call, earlier)
        upgrade = f" It was stored under {others}, which may be why." if others else ""
        whose = f"whose {call.plan.code_name}" if call.plan.code else "on other input, or its input"
        return Match(
            f"holds a job {whose} has changed since, in {quoted(edited)}.{upgrade} {_VERSION_ADVICE}", True
        )
    sources = [source for table in call.plan.tables for source in table.sources]
    return Match(
        doubt=f"{quoted(doubt)} in your code may not be as before" if doubt else None,
        outdated=outdated or why_outdated(earlier, sources),
    )


def is_same_size(call: Call, earlier: Manifest) -> bool:
    now, then = call.request.arguments, earlier.request.arguments
    return all(now[name] == then.get(name, now[name]) for name in call.grows if name in now)


def other_versions(call: Call, earlier: Manifest) -> str:
    """Those that the job was stored under, where they differ from the present ones."""
    return ", ".join(
        f"{name} {then}" for name, then in earlier.versions.items() if call.versions.get(name, then) != then
    )


def _same_inputs(call: Call, described: list[Json]) -> bool:
    now = call.request.inputs
    return len(now) == len(described) and all(
        is_same_input(old, new, table.sources)
        for table, new, old in zip(call.plan.tables, now, described, strict=True)
    )


def _is_larger(one: Json, other: Json) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return one[: len(other)] == other
    return isinstance(one, int | float) and isinstance(other, int | float) and one > other
