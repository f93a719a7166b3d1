"""What a job has done so far, over all its attempts: for those who watch it, and never for its result."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Self

_MOST_POINTS = 200
_MOST_NAMES = 100


@dataclass(frozen=True)
class History:
    """Of the job with the id `job`.

    `steps` has how often each was taken, and its seconds. `curves` has points, under titles such as
    "residual by pass".
    """

    job: str = ""
    started: float | None = None
    steps: dict[str, list[float]] = field(default_factory=dict)
    curves: dict[str, list[list[float]]] = field(default_factory=dict)
    verdict: str = ""

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.steps.values())

    def with_step(self, name: str, times: int, seconds: float) -> Self:
        name = name if name in self.steps or len(self.steps) < _MOST_NAMES else "other steps"
        before = self.steps.get(name, [0, 0.0])
        return replace(self, steps=self.steps | {name: [before[0] + times, before[1] + seconds]})

    def with_point(self, title: str, x: float | None, y: float) -> Self:
        """Without `x`, at the next whole number. Later points go, being those of work that is done again."""
        points = self.curves.get(title, [])
        if not math.isfinite(y) or (not points and len(self.curves) >= _MOST_NAMES):
            return self
        if x is None:
            x = points[-1][0] + 1 if points else 1
        points = [*points[: bisect_left(points, [x])], [x, y]]
        if len(points) > _MOST_POINTS:
            first, half = points[0][0], _MOST_POINTS // 2
            kept = {bisect_left(points, [first + (x - first) * at / half]) for at in range(half)}
            points = [points[at] for at in sorted(kept | {len(points) - 1})]
        return replace(self, curves=self.curves | {title: points})
