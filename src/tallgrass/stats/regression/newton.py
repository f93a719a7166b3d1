"""Newton's method with halved steps, for a concave height. Each round costs one evaluation."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tallgrass.engine.results import record
from tallgrass.linalg.core.small import Floats

# Takes a point, the step that led there, and the least height that will do. Unless the point is lower, it
# gives the height, the next step, and whatever else it has learnt.
Evaluation = Callable[[Floats, Floats, float], tuple[float, Floats, Any] | None]


@record("stats.Climb")
class Climb(NamedTuple):
    """The highest `point` so far, what was `found` there, and the `step` to try from it."""

    point: Floats
    step: Floats
    height: float = float("-inf")
    found: Any = None
    rounds: int = 0
    is_halved: bool = False

    def further(self, evaluate: Evaluation) -> "Climb":
        trial = self.point + self.step
        there = evaluate(trial, self.step, self.height - 1e-11 * abs(self.height) - 1e-300)
        if there is None:
            return self._replace(step=self.step / 2, rounds=self.rounds + 1, is_halved=True)
        return Climb(trial, there[1], there[0], there[2], self.rounds + 1)
