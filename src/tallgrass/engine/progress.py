"""How a job is going: what it tells its lease and its callback, a bar to show that, and how it ends."""

import math
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from tallgrass.credentials import redact_text
from tallgrass.display.curves import brief
from tallgrass.display.times import roughly
from tallgrass.engine.executors.executor import is_in_task
from tallgrass.errors import ClusterLost, JobCancelled, TallgrassError
from tallgrass.identity.packages import is_users_file
from tallgrass.store.attempts import Activity, Ending, History
from tallgrass.store.folder import SupersededError
from tallgrass.store.lease import Lease

Callback = Callable[[Activity], None]

_LEAST_SECONDS, _MOST_POINTS = 0.3, 40


class _Goal:
    """A figure that is to rise from 0 to a `target`, or else to fall to it by about a factor at each step."""

    def __init__(self, figure: str, target: float, rises: bool) -> None:
        self.figure, self.target, self._rises = figure, target, rises
        # Moments, with the least distance to the target by then.
        self._points = [(time.monotonic(), target)] if rises else []
        self._farthest, self.text = target if rises else 0.0, f"{figure} to reach {brief(target)}"

    def note(self, value: float) -> None:
        if not math.isfinite(value):
            return
        distance = self.target - value if self._rises else math.log(max(value, 1e-300) / self.target)
        self._farthest, now = max(self._farthest, distance), time.monotonic()
        self.text = f"{self.figure} {brief(value)}, to reach {brief(self.target)}"
        distance = min([distance, *(each for _, each in self._points[-1:])])
        # Stored work goes by at once, and says nothing of the pace.
        if self._points and now < self._points[-1][0] + _LEAST_SECONDS:
            now = self._points.pop()[0]
        self._points = [*self._points[-_MOST_POINTS:], (now, max(0.0, distance))]

    @property
    def share(self) -> float | None:
        return 1 - self._points[-1][1] / self._farthest if self._points and self._farthest > 0 else None

    def find_seconds_left(self) -> float | None:
        """At the pace of the later half of the points. None where that is no guide, or has been outlasted."""
        if len(self._points) < 2:
            return None
        (then, before), (latest, distance) = self._points[(len(self._points) - 1) // 2], self._points[-1]
        if not 0 < distance < before:
            return None
        left = distance * (latest - then) / (before - distance) - (time.monotonic() - latest)
        return left if left > 0 else None


class Progress:
    """Each report raises if the job has been cancelled or taken over."""

    def __init__(self, lease: Lease | None, callback: Callback | None) -> None:
        self._lease, self._callback = lease, callback
        self._activity = Activity(history=lease.activity.history if lease else History(started=time.time()))
        self._reported = time.monotonic()
        self._goal: _Goal | None = None
        # Tells the step that is nearly all that is left of the job.
        self.is_last: Callable[[Activity], bool] = lambda activity: False

    def set_goal(self, figure: str, target: float, rises: bool) -> None:
        self._goal = _Goal(figure, target, rises) if target > 0 else None

    def report_step(self, activity: Activity, is_first: bool) -> None:
        known = self._activity
        if not activity.rate and (known.step, known.total) == (activity.step, activity.total):
            activity = replace(activity, rate=known.rate)  # That of the last iteration.
        history = known.history.with_step(activity.step, 1, 0.0) if is_first else known.history
        self._report(replace(activity, figures=known.figures, history=history))

    def report_figures(self, figures: dict[str, float], axis: str, place: int | None, alone: bool) -> None:
        """They are points on curves along the axis. Figures that stand `alone` replace all earlier ones."""
        history = self._activity.history
        for name, value in figures.items():
            history = history.with_point(f"{name} by {axis}", place, value)
            if self._goal is not None and name == self._goal.figure:
                self._goal.note(value)
                history = replace(history, goals=history.goals | {f"{name} by {axis}": self._goal.target})
        shown = figures if alone else self._activity.figures | figures
        self._report(replace(self._activity, figures=shown, history=history))

    def report_verdict(self, verdict: str) -> None:
        self._report(replace(self._activity, history=replace(self._activity.history, verdict=verdict)))

    def report_earlier(self, activity: Activity, verdict: str) -> None:
        """How a job went that this call only returns."""
        if self._callback is not None:
            self._callback(replace(activity, history=replace(activity.history, verdict=verdict)))

    def _report(self, activity: Activity) -> None:
        if self._lease is None and self._callback is None:
            return
        # A step's time includes what the job does with its value, until the next one begins.
        now, step = time.monotonic(), self._activity.step or activity.step or "work"
        activity = replace(activity, history=activity.history.with_step(step, 0, now - self._reported))
        if (goal := self._goal) is not None:
            activity = replace(
                activity, goal=goal.text, share=goal.share, seconds_left=goal.find_seconds_left()
            )
        elif activity.total and self.is_last(activity):
            left = (activity.total - activity.done) / activity.rate if activity.rate else None
            activity = replace(activity, share=activity.done / activity.total, seconds_left=left)
        self._activity, self._reported = activity, now
        if self._lease is not None:
            if self._lease.stopped is not None:
                raise self._lease.stopped
            self._lease.activity = activity
        if self._callback is not None:
            self._callback(activity)


def ending_after(error: BaseException | None) -> Ending:
    """Of a job that ended with this error."""
    if isinstance(error, JobCancelled):
        return Ending("cancelled")
    if isinstance(error, ClusterLost | SupersededError) or not isinstance(error, Exception):
        return Ending("done" if error is None else "interrupted")
    return Ending("failed", _describe_failure(error))


def _describe_failure(error: Exception) -> str:
    """Its cause in one line, then the user's own frames, and then ours unless the cause says all."""
    is_ours, message = isinstance(error, TallgrassError), str(error).strip()
    sections = [message if is_ours else f"{type(error).__name__}: {message}".removesuffix(": ")]
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
    if own := [each for each in frames if is_users_file(each.filename)]:
        sections.append("In your code:\n" + "".join(traceback.format_list(own)).rstrip())
    if not is_ours or error.__cause__ is not None:
        sections.append("".join(traceback.format_exception(error)).rstrip())
    return redact_text("\n\n".join(sections), error)


@contextmanager
def progress_bar(title: str, wanted: bool | None) -> Iterator[Callback]:
    """None shows the bar on a terminal or in a notebook."""
    is_watched = (sys.stderr.isatty() or "ipykernel" in sys.modules) and not is_in_task()
    if not (is_watched if wanted is None else wanted):
        yield lambda activity: None
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[figures]}", markup=False),
    )
    transient = console.is_terminal or console.is_jupyter
    with progress.Progress(*columns, console=console, transient=transient, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=None, figures="")

        def show(activity: Activity) -> None:
            left = f"{roughly(activity.seconds_left)} left" if activity.seconds_left else ""
            figures = "  ".join(
                filter(None, [activity.throughput, activity.goal or activity.convergence, left])
            )
            description = f"{title}: {activity.step}"
            if activity.total:
                description += f" {activity.done}/{activity.total}"
            # Rich stops the clock of a task that is complete, and a later step reopens this one.
            bar.tasks[0].finished_time = None
            # Without a total, it only shows that the job is alive.
            bar.tasks[0].total = None if activity.share is None else 1
            bar.update(task, description=description, completed=activity.share or 0, figures=figures)

        yield show
