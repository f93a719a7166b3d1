"""A result as one HTML page, which loads nothing and runs nothing."""

import base64
from collections.abc import Mapping
from pathlib import Path

import jinja2

from tallgrass.display.figures import svg_of
from tallgrass.display.tables import render_html
from tallgrass.engine.results.fields import Result
from tallgrass.output.new_file import new_file
from tallgrass.store.job import Location
from tallgrass.store.status import Status


def report(
    result: Result | None,
    call: Mapping[str, str],
    status: Status | None,
    title: str,
    path: Location,
    overwrite: bool,
) -> None:
    """A job that is not done may have no `result`, or the one from before its latest call."""
    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text("utf-8"), autoescape=True)
    problems, details = list[str](), None
    if status is not None and status.state != "done":
        problems.append(status.explain())
        problems += ["What follows is what its folder held by then."] if result is not None else []
        details = status.error if status.error and status.error.strip() != status.cause else None
    with new_file(path, overwrite) as draft:
        charts, tables = [], ""
        if result is not None:
            problems += (result._full_warning() or "").splitlines()
            charts, tables = (
                result._charts(),
                render_html(type(result).__name__, result._whole_tables(), None),
            )
        page = template.render(
            title=title,
            converged=getattr(result, "converged", None) is not None,
            problems=problems,
            details=details,
            call=call,
            pictures=[(chart.title, base64.b64encode(svg_of(chart)).decode()) for chart in charts],
            tables=tables,
        )
        draft.write_text(page, "utf-8")
