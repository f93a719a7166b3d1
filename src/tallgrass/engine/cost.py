"""What an algorithm expects a job to take, for `--dry-run`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Algorithm = TypeVar("Algorithm", bound=Callable[..., Any])


class Cost(NamedTuple):
    """The fewest and the most `passes`. The rest are bytes: what a task holds beside its reading, the
    result's small fields or draws, and each per-row field's share of a row."""

    passes: tuple[int, int] = (1, 1)
    memory: int = 0
    stored: int = 0
    row: int = 8
    blocks: int | None = None

    def more(self, fewest: int, most: int) -> "Cost":
        return self._replace(passes=(self.passes[0] + fewest, self.passes[1] + most))


def costs(estimate: Callable[..., Cost]) -> Callable[[Algorithm], Algorithm]:
    """`estimate` takes the algorithm's arguments after the run, with `**_` for those that don't matter."""

    def mark(algorithm: Algorithm) -> Algorithm:
        vars(algorithm)["cost"] = estimate
        return algorithm

    return mark
