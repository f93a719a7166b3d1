"""Our pages of the Dask dashboard: a list of jobs, a page for each, and what jobs tell them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import jinja2
from distributed import SchedulerPlugin
from tornado import web

from tallgrass.data.table import Table
from tallgrass.display.curves import brief, scaled
from tallgrass.display.times import clock, moment
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.progress import Callback, ending_after
from tallgrass.engine.users.items import label_of
from tallgrass.errors import ClusterLost
from tallgrass.store.attempts import LIVE, Activity, State, time_of
from tallgrass.store.folder import Folder

PAGE = "tallgrass"
_MOST_ENDED = 1000
_REPORT_SECONDS = 1.0
_MOST_LETTERS = 500


@dataclass(frozen=True)
class JobRow:
    """One attempt at a job, which lives as long as the `client` with that id."""

    attempt: str
    out: str | None
    operation: str
    arguments: dict[str, str]
    client: str = ""
    state: State = "running"
    activity: Activity = field(default_factory=Activity)
    after: list[str] = field(default_factory=list)
    error: str | None = None


def describe_job(call: Call, attempt: str, folder: Folder | None) -> JobRow:
    arguments = describe_arguments({**call.plan.code.objects, **call.plan.arguments}, call.plan.tables)
    return JobRow(attempt, folder.location if folder else None, call.name, arguments)


def describe_arguments(arguments: Mapping[str, Any], tables: Sequence[Table] = ()) -> dict[str, str]:
    """Short, and without credentials."""
    inputs = {f"input {at + 1}" if at else "input": table.label for at, table in enumerate(tables)}
    given = {name: each for name, each in arguments.items() if each is not None}
    return inputs | {name: str(label_of(each, name))[:_MOST_LETTERS] for name, each in given.items()}


@contextmanager
def show_on_dashboard(cluster: Any, row: JobRow, callback: Callback) -> Iterator[Callback]:
    """Gives a callback that also calls this one."""
    row, reported = replace(row, client=cluster.client.id), 0.0

    def report(activity: Activity) -> None:
        nonlocal row, reported
        callback(activity)
        row = replace(row, activity=activity)
        if time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            cluster.on_scheduler(_post, row)

    error: BaseException | None = None
    try:
        yield report
    except BaseException as raised:
        error = raised
        raise
    finally:
        if not isinstance(error, ClusterLost):
            ending = ending_after(error)
            with suppress(ClusterLost):
                cluster.on_scheduler(_post, replace(row, state=ending.state, error=ending.error))


def _post(row: JobRow, dask_scheduler: Any) -> None:
    Board.of(dask_scheduler).post(row)


class Board(SchedulerPlugin):
    """The jobs that a scheduler knows of, by their attempts. The first job to report installs it."""

    def __init__(self) -> None:
        self.rows: dict[str, JobRow] = {}

    @staticmethod
    def of(scheduler: Any) -> "Board":
        if scheduler not in _boards:
            _boards[scheduler] = Board()
            scheduler.add_plugin(_boards[scheduler], name="tallgrass-jobs")
            _install_pages(scheduler)
        return _boards[scheduler]

    def post(self, row: JobRow) -> None:
        is_new, self.rows[row.attempt] = row.attempt not in self.rows, row
        if is_new and len(self.rows) > _MOST_ENDED:
            for ended in [each for each in self.latest_first() if each.state not in LIVE][_MOST_ENDED:]:
                del self.rows[ended.attempt]

    def latest_first(self) -> list[JobRow]:
        return [self.rows[attempt] for attempt in sorted(self.rows, reverse=True)]

    def is_live(self, out: str) -> bool:
        return any(row.out == out and row.state in LIVE for row in self.rows.values())

    def remove_client(self, scheduler: Any, client: str) -> None:
        for attempt, row in self.rows.items():
            if row.client == client and row.state in LIVE:
                self.rows[attempt] = replace(row, state="interrupted")


_boards: WeakKeyDictionary[Any, Board] = WeakKeyDictionary()


def _install_pages(scheduler: Any) -> None:
    """Dask has no public way to add a page to a running dashboard. Where this one fails, jobs run without."""
    with suppress(ImportError, AttributeError, KeyError, TypeError):
        scheduler.http_application.add_handlers(".*", [(f".*/{PAGE}/?", _Page, {"scheduler": scheduler})])
        from distributed.dashboard.scheduler import template_variables

        # A dictionary in older releases of Dask, and in newer ones a function that remembers it.
        menu: Any = template_variables
        pages = (menu(scheduler) if callable(menu) else menu)["pages"]
        if PAGE not in pages:
            pages.append(PAGE)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    templates.globals.update(
        brief=brief, clock=clock, moment=moment, scaled=scaled, time_of=time_of, zip=zip, LIVE=LIVE
    )
    return templates


class _Page(web.RequestHandler):
    def initialize(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def get(self) -> None:
        board, latest = Board.of(self._scheduler), dict[str, JobRow]()
        for row in sorted(board.latest_first(), key=lambda row: row.state not in LIVE):
            latest.setdefault(row.out or row.attempt, row)
        # Relative, since a gateway serves the dashboard under a path of its own.
        root = "../" if self.request.path.endswith("/") else ""
        shared = {"root": root, "latest": latest, "workers": self._scheduler.identity(0)["n_workers"]}
        if (attempt := self.get_query_argument("job", None)) is None:
            self.write(_templates().get_template("jobs.html").render(**shared))
        elif attempt in board.rows:
            self.write(_templates().get_template("job.html").render(row=board.rows[attempt], **shared))
        else:
            raise web.HTTPError(404, reason="This scheduler knows no such job")
