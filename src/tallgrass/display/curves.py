"""A figure's course, such as a residual by pass, scaled for a page or for one line of a terminal."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

Points = Sequence[Sequence[float]]

_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 40
# Values that span more than this factor get a logarithmic scale.
_LINEAR_SPAN = 100


class Scaled(NamedTuple):
    """Both `xs` and `ys` run from 0 to 1."""

    xs: list[float]
    ys: list[float]
    low: float
    high: float
    is_logarithmic: bool


def scaled(points: Points) -> Scaled:
    xs, ys = zip(*points, strict=True)
    least = min((y for y in ys if y > 0), default=math.inf)
    is_logarithmic = min(ys) >= 0 and max(ys) > _LINEAR_SPAN * least
    heights = [math.log(max(y, least)) for y in ys] if is_logarithmic else ys
    return Scaled(_unit(xs), _unit(heights), least if is_logarithmic else min(ys), max(ys), is_logarithmic)


def sparkline(points: Points) -> str:
    xs, ys, *_ = scaled(points)
    count = min(len(xs), _MOST_BARS)
    heights = ys if count == len(xs) else [ys[bisect_left(xs, at / (count - 1))] for at in range(count)]
    bars = "".join(_BARS[round(height * (len(_BARS) - 1))] for height in heights)
    return f"{brief(points[0][1])} {bars} {brief(points[-1][1])}"


def brief(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e8 else f"{value:.4g}"


def _unit(values: Sequence[float]) -> list[float]:
    low, high = min(values) / 2, max(values) / 2  # Halved, so that their difference is finite.
    return [(each / 2 - low) / (high - low) if high > low else 0.0 for each in values]
