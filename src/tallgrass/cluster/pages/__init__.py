"""Our pages of the Dask dashboard: a list of jobs, and a page for each."""

import base64
import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import jinja2
from distributed import SchedulerPlugin
from tornado import web

from tallgrass.display.curves import brief, scaled
from tallgrass.display.times import clock, moment, roughly
from tallgrass.store.attempts import LIVE, Activity, State, find_cause, time_of

PAGE = "tallgrass"
_MOST_ENDED = 1000
# A job that has finished no task for so long, beside one of a higher priority, is waiting for that.
_STILL_SECONDS = 3.0


@dataclass(frozen=True)
class JobRow:
    """One attempt at a job, which lives as long as the `client` with that id.

    It comes `after` the jobs in some folders. Those that this scheduler does not run are `elsewhere`.
    """

    attempt: str
    out: str | None
    operation: str
    arguments: dict[str, str]
    priority: float = 0
    client: str = ""
    state: State = "running"
    activity: Activity = field(default_factory=Activity)
    after: list[str] = field(default_factory=list)
    elsewhere: list["JobRow"] = field(default_factory=list)
    error: str | None = None


def install_pages(dask_scheduler: Any) -> None:
    Board.of(dask_scheduler)


def post(row: JobRow, dask_scheduler: Any) -> None:
    Board.of(dask_scheduler).post(row)


class Board(SchedulerPlugin):
    """The jobs that a scheduler knows of, by their attempts. On a user's own, the first job installs it."""

    def __init__(self) -> None:
        self.rows: dict[str, JobRow] = {}
        self._moved: dict[str, float] = {}

    @staticmethod
    def of(scheduler: Any) -> "Board":
        if scheduler not in _boards:
            _boards[scheduler] = Board()
            scheduler.add_plugin(_boards[scheduler], name="tallgrass-jobs")
            _add_handlers(scheduler)
        return _boards[scheduler]

    def post(self, row: JobRow) -> None:
        before, self.rows[row.attempt] = self.rows.get(row.attempt), row
        if before is None or before.activity.place != row.activity.place:
            self._moved[row.attempt] = time.monotonic()
        if before is None and len(self.rows) > _MOST_ENDED:
            for ended in [each for each in self.latest_first() if each.state not in LIVE][_MOST_ENDED:]:
                del self.rows[ended.attempt], self._moved[ended.attempt]

    def latest_first(self) -> list[JobRow]:
        return [self.rows[attempt] for attempt in sorted(self.rows, reverse=True)]

    def is_live(self, out: str) -> bool:
        return any(row.out == out and row.state in LIVE for row in self.rows.values())

    def find_ahead(self, row: JobRow) -> list[JobRow]:
        """The jobs of a higher priority that keep the workers from a running one."""
        if row.state != "running" or time.monotonic() < self._moved.get(row.attempt, 0) + _STILL_SECONDS:
            return []
        return [
            each for each in self.rows.values() if each.state == "running" and each.priority > row.priority
        ]

    def remove_client(self, scheduler: Any, client: str) -> None:
        for attempt, row in self.rows.items():
            if row.client == client and row.state in LIVE:
                self.rows[attempt] = replace(row, state="interrupted")


_boards: WeakKeyDictionary[Any, Board] = WeakKeyDictionary()


def _add_handlers(scheduler: Any) -> None:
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
def _load_templates() -> jinja2.Environment:
    script = Path(__file__).with_name("update.js").read_text("utf-8")
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    functions = brief, clock, moment, roughly, scaled, time_of, find_cause, zip
    templates.globals.update({each.__name__: each for each in functions}, LIVE=LIVE, script=script)
    templates.globals["script_hash"] = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return templates


class _Page(web.RequestHandler):
    def initialize(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def get(self) -> None:
        board, latest = Board.of(self._scheduler), dict[str, JobRow]()
        others = [each for row in board.rows.values() if row.state == "waiting" for each in row.elsewhere]
        for row in sorted([*others, *board.latest_first()], key=lambda row: row.state not in LIVE):
            latest.setdefault(row.out or row.attempt, row)
        shared = {
            # Relative, since a gateway serves the dashboard under a path of its own.
            "root": "../" if self.request.path.endswith("/") else "",
            "latest": latest,
            "find_ahead": board.find_ahead,
            "workers": self._scheduler.identity(0)["n_workers"],
        }
        rows = board.rows | {each.attempt: each for each in others}
        if (attempt := self.get_query_argument("job", None)) is None:
            self.write(_load_templates().get_template("jobs.html").render(**shared))
        elif attempt in rows:
            self.write(_load_templates().get_template("job.html").render(row=rows[attempt], **shared))
        else:
            raise web.HTTPError(404, reason="This scheduler knows no such job")
