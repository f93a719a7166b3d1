"""How a job stands, told from its folder alone."""

from dataclasses import asdict, dataclass

from tallgrass.display.tables import TextTable, render
from tallgrass.store.claims import (
    ENDINGS,
    Activity,
    Claim,
    Ending,
    State,
    end_attempt,
    latest_claim,
    read_ending,
    submissions,
)
from tallgrass.store.folder import Folder
from tallgrass.store.job import require_manifest
from tallgrass.store.manifest import manifest_or_spare, staged_manifests
from tallgrass.store.records import Json
from tallgrass.store.results import plain

_ADVICE = {
    "interrupted": "Nobody is working on it. The same command resumes it.",
    "cancelled": "Finished work is kept, and the same command resumes it.",
}


@dataclass(frozen=True, repr=False)
class Status:
    """`done` of the `total` tasks of the job's latest `step`. `error` is a failed job's traceback."""

    state: State
    operation: str
    step: str
    done: int
    total: int
    throughput: str
    seconds_left: float | None
    figures: dict[str, float]
    error: str | None

    def to_dict(self) -> dict[str, Json]:
        return dict(plain(asdict(self)))

    def __repr__(self) -> str:
        rows: list[list[object]] = []
        if self.state != "done" and self.step:
            rows.append(["step", self.step])
            rows += [["tasks", f"{self.done:,} of {self.total:,}"]] if self.total else []
            rows += [["throughput", self.throughput]] if self.throughput else []
            rows += [["left in this step", f"{self.seconds_left:,.0f} s"]] if self.seconds_left else []
            rows += [[name, value] for name, value in self.figures.items()]
        table = render(f"{self.operation}: {self.state}", [TextTable(None, rows)], _ADVICE.get(self.state))
        return "\n\n".join(part.rstrip() for part in (table, self.error) if part)


def read_status(folder: Folder) -> Status:
    # In the order in which they end, so that a job that finishes meanwhile is not taken for dead.
    waiting = _live_submissions(folder)
    claim = latest_claim(folder)
    manifest = require_manifest(folder, manifest_or_spare)
    # A call that was refused has told its caller so. A submission can only tell its folder.
    staged = [
        each
        for each in staged_manifests(folder, manifest)
        if not each.vacant or read_ending(folder, each.attempt)
    ]
    activity, ending = claim.activity if claim else Activity(), Ending("running")
    if claim is None or not claim.alive:
        if waiting:
            activity = Activity("waiting for a worker")
        else:
            ending = _last_ending(folder, claim)
            # Beside staged work, the published result counts only if the latest call was content with it.
            if manifest.result is not None and (not staged or ending.state == "done"):
                ending = Ending("done")
            elif ending.state == "done":
                ending = Ending("interrupted")
    running = ending.state == "running"
    return Status(
        ending.state,
        (staged[0] if staged and ending.state != "done" else manifest).request.operation,
        activity.step,
        activity.done,
        activity.total,
        activity.throughput if running else "",
        activity.seconds_left if running else None,
        activity.figures,
        ending.error,
    )


def cancel(folder: Folder) -> None:
    """Ask every live attempt to stop."""
    require_manifest(folder, manifest_or_spare)
    for claim in (*_live_submissions(folder), latest_claim(folder)):
        if claim is not None and claim.alive:
            end_attempt(folder, claim.attempt, Ending("cancelled"))


def _live_submissions(folder: Folder) -> list[Claim]:
    return [each for each in submissions(folder) if each.alive and read_ending(folder, each.attempt) is None]


def _last_ending(folder: Folder, claim: Claim | None) -> Ending:
    attempt = max([claim.attempt if claim else "", *folder.names(ENDINGS)])
    ending = read_ending(folder, attempt) if attempt else None
    if ending is None and claim is not None:
        ending = Ending(claim.state, claim.error)
    return ending if ending and ending.state != "running" else Ending("interrupted")
