"""Telling how a job goes: a bar on standard error or in a notebook, and the state that it ends in."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tallgrass.credentials import format_error
from tallgrass.engine.executors.executor import is_in_task
from tallgrass.errors import ClusterLost, JobCancelled
from tallgrass.store.claims import Activity, Ending
from tallgrass.store.folder import SupersededError

Listener = Callable[[Activity], None]


def ending_after(error: BaseException | None) -> Ending:
    """Of a job that ended with this error."""
    if isinstance(error, JobCancelled):
        return Ending("cancelled")
    if isinstance(error, ClusterLost | SupersededError) or not isinstance(error, Exception):
        return Ending("done" if error is None else "interrupted")
    return Ending("failed", format_error(error))


@contextmanager
def progress_bar(title: str, wanted: bool | None) -> Iterator[Listener]:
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
