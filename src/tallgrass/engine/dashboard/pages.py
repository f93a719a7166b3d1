"""The list of jobs, and a page for each. The first job to report puts them on the scheduler's dashboard."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

import jinja2
from tornado import web

from tallgrass.display.curves import brief, scaled
from tallgrass.display.times import clock, moment
from tallgrass.engine.dashboard import board
from tallgrass.store.claims import LIVE, time_of

PAGE = "tallgrass"

_installed: WeakSet[Any] = WeakSet()


def post(row: board.Row, dask_scheduler: Any) -> None:
    """Runs on the scheduler."""
    if dask_scheduler not in _installed:
        _installed.add(dask_scheduler)
        _install(dask_scheduler)
    board.record(row, dask_scheduler)


def _install(scheduler: Any) -> None:
    scheduler.http_application.add_handlers(".*", [(f".*/{PAGE}/?", _Page, {"scheduler": scheduler})])
    with suppress(ImportError):  # Without Bokeh there is no menu to join.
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
        # Relative, since a gateway serves the dashboard under a path of its own.
        root = "../" if self.request.path.endswith("/") else ""
        latest: dict[str, board.Row] = {}
        for row in sorted(board.rows(self._scheduler), key=lambda row: row.state not in LIVE):
            latest.setdefault(row.out or row.attempt, row)
        shared = {"root": root, "latest": latest, "workers": len(self._scheduler.workers)}
        if (attempt := self.get_query_argument("job", None)) is None:
            self.write(_templates().get_template("jobs.html").render(**shared))
        elif (found := board.row_of(attempt, self._scheduler)) is None:
            raise web.HTTPError(404, reason="This scheduler knows no such job")
        else:
            self.write(_templates().get_template("job.html").render(row=found, **shared))
