"""A result as one HTML page, which loads nothing and runs nothing."""

import base64
from pathlib import Path

import jinja2

from tallgrass.display.figures import svg_of
from tallgrass.display.tables import render_html
from tallgrass.engine.results.fields import Result
from tallgrass.output.new_file import new_file
from tallgrass.store.job import Location


def report(result: Result, title: str, path: Location, overwrite: bool) -> None:
    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text("utf-8"), autoescape=True)
    with new_file(path, overwrite) as draft:
        page = template.render(
            title=title,
            converged=getattr(result, "converged", None) is not None,
            problems=(result._full_warning() or "").splitlines(),
            pictures=[(chart.title, base64.b64encode(svg_of(chart)).decode()) for chart in result._charts()],
            tables=render_html(type(result).__name__, result._tables(), None),
        )
        draft.write_text(page, "utf-8")
