"""How a job is going: what it tells its lease and its callback, a bar to show that, and how it ends."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from tallgrass.credentials import format_error
from tallgrass.engine.executors.executor import is_in_task
from tallgrass.errors import ClusterLost, JobCancelled
from tallgrass.store.attempts import Activity, Ending, History
from tallgrass.store.folder import SupersededError
from tallgrass.store.lease import Lease

Callback = Callable[[Activity], None]


class Progress:
    """Each report raises if the job has been cancelled or taken over."""

    def __init__(self, lease: Lease | None, callback: Callback | None) -> None:
        self._lease, self._callback = lease, callback
        self._activity = Activity(history=lease.activity.history if lease else History(started=time.time()))
        self._reported = time.monotonic()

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
    return Ending("failed", format_error(error))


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
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[figures]}", markup=False),
    )
    transient = console.is_terminal or console.is_jupyter
    with progress.Progress(*columns, console=console, transient=transient, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=None, figures="")

        def show(activity: Activity) -> None:
            figures = "  ".join(filter(None, [activity.throughput, activity.convergence]))
            description = f"{title}: {activity.step}"
            # Rich stops the clock of a task that is complete, and a later step reopens this one.
            bar.tasks[0].finished_time = None
            bar.update(
                task, description=description, completed=activity.done, total=activity.total, figures=figures
            )

        yield show
