"""How a job stands, told from its folder alone."""

from dataclasses import asdict, dataclass, field, replace

from tallgrass.display.curves import sparkline
from tallgrass.display.tables import TextTable, render
from tallgrass.display.times import clock, moment
from tallgrass.store.claims import (
    ENDINGS,
    Activity,
    Claim,
    Ending,
    State,
    end_attempt,
    latest_claim,
    latest_wait,
    read_ending,
    submissions,
)
from tallgrass.store.folder import Folder
from tallgrass.store.history import History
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
    """`done` of the `total` tasks of the job's latest `step`. `error` is a failed job's traceback.

    `waiting_for` has the folders of the jobs that it needs and that have not ended. `started` is in seconds
    since 1970, and `seconds` is the time that it has worked. `steps` and `curves` are those of `History`.
    """

    state: State
    operation: str
    step: str
    done: int
    total: int
    throughput: str
    seconds_left: float | None
    figures: dict[str, float]
    error: str | None
    waiting_for: list[str] = field(default_factory=list)
    started: float | None = None
    seconds: float = 0.0
    verdict: str = ""
    steps: dict[str, list[float]] = field(default_factory=dict)
    curves: dict[str, list[list[float]]] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Json]:
        return dict(plain(asdict(self)))

    def __repr__(self) -> str:
        rows: list[list[object]] = [["waiting for", each] for each in self.waiting_for]
        if self.state not in ("waiting", "done") and self.step:
            rows.append(["step", self.step])
            rows += [["tasks", f"{self.done:,} of {self.total:,}"]] if self.total else []
            rows += [["throughput", self.throughput]] if self.throughput else []
            rows += [["left in this step", clock(self.seconds_left)]] if self.seconds_left else []
        rows += [["started", moment(self.started)]] if self.started else []
        rows += [["time", clock(self.seconds)]] if self.seconds else []
        rows += [[name, value] for name, value in self.figures.items()]
        steps = [[name, int(times), clock(seconds)] for name, (times, seconds) in self.steps.items()]
        curves = [[title, sparkline(points)] for title, points in self.curves.items() if points[1:]]
        tables = [TextTable(None, rows), TextTable(["step", "times", "time"], steps), TextTable(None, curves)]
        text = render(f"{self.operation}: {self.state}", tables, _ADVICE.get(self.state) or self.verdict)
        return "\n\n".join(part.rstrip() for part in (text, self.error) if part)


def read_status(folder: Folder) -> Status:
    # In the order in which they end, so that a job that finishes meanwhile is not taken for dead.
    submitted = _live_submissions(folder)
    claim = latest_claim(folder)
    manifest = require_manifest(folder, manifest_or_spare)
    # A call that was refused has told its caller so. A submission can only tell its folder.
    staged = [
        each
        for each in staged_manifests(folder, manifest)
        if not each.vacant or read_ending(folder, each.attempt)
    ]
    activity, ending, after = claim.activity if claim else Activity(), Ending("running"), []
    if claim is None or not claim.alive:
        if submitted:
            after = [] if not all(each.after for each in submitted) else submitted[-1].after
            step = "waiting for other jobs" if after else "waiting for a worker"
            activity = Activity(step, history=History() if after else replace(activity.history, verdict=""))
            ending = Ending("waiting" if after else "running")
        else:
            ending, has_waited = _last_ending(folder, claim)
            # Beside staged work, or a call that waited for new input, the published result counts only if
            # the latest call was content with it.
            if manifest.result is not None and (not (staged or has_waited) or ending.state == "done"):
                ending = Ending("done")
            elif ending.state == "done":
                ending = Ending("interrupted")
    running, history = ending.state == "running", activity.history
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
        after,
        history.started,
        history.seconds,
        history.verdict if ending.state == "done" else "",
        history.steps,
        history.curves,
    )


def cancel(folder: Folder) -> None:
    """Ask every live attempt to stop."""
    require_manifest(folder, manifest_or_spare)
    for claim in (*_live_submissions(folder), latest_claim(folder)):
        if claim is not None and claim.alive:
            end_attempt(folder, claim.attempt, Ending("cancelled"))


def _live_submissions(folder: Folder) -> list[Claim]:
    return [each for each in submissions(folder) if each.alive and read_ending(folder, each.attempt) is None]


def _last_ending(folder: Folder, claim: Claim | None) -> tuple[Ending, bool]:
    """Of the latest attempt, and whether that had to wait for other jobs."""
    claimed, waited = (each.attempt if each else "" for each in (claim, latest_wait(folder)))
    attempt = max([claimed, waited, *folder.names(ENDINGS)])
    ending = read_ending(folder, attempt) if attempt else None
    if ending is None and claim is not None and attempt == claimed:
        ending = Ending(claim.state, claim.error)
    ending = ending if ending and ending.state != "running" else Ending("interrupted")
    return ending, bool(waited) and attempt == waited
