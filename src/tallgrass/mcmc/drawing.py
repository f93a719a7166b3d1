"""The one driver of chains: it stores their draws segment by segment, and judges them until they suffice."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tallgrass.engine.results import ChunkedArray
from tallgrass.engine.run import Run
from tallgrass.mcmc.conclusion import Verdict
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.running import RunningFigures
from tallgrass.mcmc.goal import Length
from tallgrass.mcmc.layout import STRIDE, Layout, Variable

# (state, block, segment, length) -> (state, a chunk for each array's path)
Advance = Callable[[Any, int, int, int], tuple[Any, Mapping[str, Array]]]


def fix_layout(run: Run, layout: Layout, length: Length, *more: int) -> tuple[Layout, tuple[int, ...]]:
    """A later call, with another goal or another JAX, finds here what the first one chose, and `more` too."""
    if length.goal is not None:
        layout = layout._replace(segment=min(layout.segment, STRIDE))
    (chosen,) = run.map("layout", tuple, [(*layout, *more)])
    return Layout(*chosen[: len(layout)]), chosen[len(layout) :]


def draw(
    run: Run,
    advance: Advance,
    starts: Sequence[Any],
    layout: Layout,
    groups: Mapping[str, Mapping[str, Variable]],
    length: Length,
    judge: Callable[[dict[str, ChunkedArray]], Verdict],
) -> tuple[dict[str, ChunkedArray], Verdict]:
    """From a start for each block of chains. `groups` has the variables that `advance` gives."""
    goal = length.goal
    # A run with a goal is judged as it goes.
    segments = run.write_segments("draws", advance, starts, None if goal else RunningFigures(run, layout))

    def fill(draws: int) -> tuple[dict[str, ChunkedArray], Verdict]:
        specs = [
            spec for group, variables in groups.items() for spec in layout.specs(group, variables, draws)
        ]
        return (arrays := segments.fill(specs)), judge(arrays)

    if goal is None:
        run.end_with("draws")
        return fill(length.draws)
    run.set_goal("ess", goal.ess, rises=True)
    earlier = run.previous_result()
    least, wanted = earlier.draws if earlier else 0, goal.first(layout.chains)
    while True:
        # Only the last segment may be short.
        draws = min(-(-wanted // layout.segment) * layout.segment, max(goal.limit(layout.chains), least))
        arrays, verdict = fill(draws)
        if (wanted := goal.find_next(verdict) or least) <= draws:
            return arrays, verdict._replace(passing=[*verdict.passing, *goal.explain_miss(verdict)])
