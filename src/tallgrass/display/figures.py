"""Charts on a Matplotlib figure."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

from tallgrass.display.charts import Chart, wrap
from tallgrass.errors import missing_extra

try:
    import matplotlib
    from matplotlib.figure import Figure
except ImportError:
    raise missing_extra("A picture", "plots") from None

_INCHES = 4.4, 3.2
_LINE_INCHES, _TITLE_LETTERS = 0.16, 48
_MOST_ACROSS = 3
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "font.size": 9,
    "grid.alpha": 0.3,
    # Text is left to the browser, whose fonts cover every script.
    "svg.fonttype": "none",
    "svg.hashsalt": "tallgrass",
}


def figure_of(charts: Sequence[Chart], note: str | None) -> Figure:
    from matplotlib import pyplot

    across = 2 if len(charts) == 4 else max(1, min(len(charts), _MOST_ACROSS))
    down = max(1, -(-len(charts) // across))
    with matplotlib.rc_context(_STYLE):
        height = max(map(_find_height, charts), default=_INCHES[1])
        figure = pyplot.figure(figsize=(across * _INCHES[0], down * height), layout="constrained")
        for at, chart in enumerate(charts, 1):
            _draw(chart, figure.add_subplot(down, across, at))
        if note:
            figure.suptitle(
                textwrap.fill(textwrap.shorten(note, 400), 55 * across), color="C3", parse_math=False
            )
    return figure


def svg_of(chart: Chart) -> bytes:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure, stream = Figure((_INCHES[0], _find_height(chart)), layout="constrained"), io.BytesIO()
        _draw(chart, figure.add_subplot())
        figure.savefig(stream, format="svg", dpi=160, metadata={"Date": None})
    return stream.getvalue()


def _find_height(chart: Chart) -> float:
    return max(_INCHES[1], 0.5 + _LINE_INCHES * chart.lines_of_names)


def _draw(chart: Chart, axes: Any) -> None:
    # Names down the side push the title to the right.
    title = wrap(chart.title, _TITLE_LETTERS // 2 if chart.lines_of_names else _TITLE_LETTERS - 8)
    axes.set(title=title, xlabel=wrap(chart.x, _TITLE_LETTERS), ylabel=wrap(chart.y, _TITLE_LETTERS - 10))
    chart.draw(axes)
