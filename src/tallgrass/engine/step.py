"""What each kind of step is given: a name, a place for checkpoints, and a way to compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dask.task_spec import TaskRef

from tallgrass.engine.executor import Executor, StepGraph
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.job import OwnedJob


@dataclass(frozen=True)
class Step:
    """`job` and `checkpoints` are None where nothing is stored. `watch` hears (done, total)."""

    name: str
    job: OwnedJob | None
    checkpoints: Checkpoints | None
    executor: Executor
    watch: Callable[[int, int], None]

    def compute(self, graph: StepGraph, wanted: Sequence[TaskRef], total: int) -> list[Any]:
        """Run the graph, whose counted tasks are what is left of `total`."""
        left = sum(isinstance(key, tuple) and key[0] == graph.group for key in graph.tasks)
        self.watch(total - left, total)
        if not wanted:
            return []
        values = self.executor.compute(graph, wanted, lambda done: self.watch(total - left + done, total))
        self.watch(total, total)
        return values
