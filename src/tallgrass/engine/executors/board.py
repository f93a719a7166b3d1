"""The Tallgrass page of the Dask dashboard. The first job to report installs it on the scheduler."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from importlib.resources import files
from typing import Any
from weakref import WeakKeyDictionary

import jinja2
from tornado import web

from tallgrass.engine.executors.on_cluster import Cluster
from tallgrass.engine.executors.progress import Listener, state_after
from tallgrass.errors import ClusterLost
from tallgrass.store.claims import Activity, State

PAGE = "tallgrass"
_REPORT_SECONDS = 1.0
_MOST_ENDED = 100


@dataclass(frozen=True)
class Row:
    """`client` is the id of the client whose life the job's depends on."""

    attempt: str
    name: str
    operation: str
    client: str
    state: State = "running"
    activity: Activity = field(default_factory=Activity)


_boards: WeakKeyDictionary[Any, dict[str, Row]] = WeakKeyDictionary()


@contextmanager
def reporting(cluster: Cluster, row: Row) -> Iterator[Listener]:
    reported = 0.0

    def report(activity: Activity) -> None:
        nonlocal row, reported
        row = replace(row, activity=activity)
        if time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            cluster.ask(post, row)

    ended: BaseException | None = None
    try:
        yield report
    except BaseException as error:
        ended = error
        raise
    finally:
        if not isinstance(ended, ClusterLost):
            with suppress(ClusterLost):
                cluster.ask(post, replace(row, state=state_after(ended)))


def post(row: Row, dask_scheduler: Any) -> None:
    """Runs on the scheduler."""
    if dask_scheduler not in _boards:
        _install(dask_scheduler)
    rows = _boards[dask_scheduler]
    rows[row.attempt] = row
    for attempt in sorted(attempt for attempt in rows if _state(rows[attempt], dask_scheduler) != "running")[
        :-_MOST_ENDED
    ]:
        del rows[attempt]


def posted(attempt: str, scheduler: Any) -> Row | None:
    return _boards.get(scheduler, {}).get(attempt)


def _state(row: Row, scheduler: Any) -> State:
    return "interrupted" if row.state == "running" and row.client not in scheduler.clients else row.state


def _install(scheduler: Any) -> None:
    _boards[scheduler] = {}
    scheduler.http_application.add_handlers(".*", [(f".*/{PAGE}/?", _Page, {"scheduler": scheduler})])
    with suppress(ImportError):  # Without Bokeh there is no menu to join.
        from distributed.dashboard.scheduler import template_variables

        # A dictionary in older releases of Dask, and in newer ones a function that remembers it.
        menu: Any = template_variables
        pages = (menu(scheduler) if callable(menu) else menu)["pages"]
        if PAGE not in pages:
            pages.append(PAGE)


class _Page(web.RequestHandler):
    def initialize(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def get(self) -> None:
        rows = sorted(_boards[self._scheduler].values(), key=lambda row: row.attempt, reverse=True)
        template = jinja2.Template(
            files(__package__).joinpath("board.html").read_text("utf-8"), autoescape=True
        )
        self.write(
            template.render(
                rows=[replace(row, state=_state(row, self._scheduler)) for row in rows],
                workers=len(self._scheduler.workers),
                clock=lambda seconds: timedelta(seconds=round(seconds)),
            )
        )
