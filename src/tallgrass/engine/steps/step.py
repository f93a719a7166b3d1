"""What each kind of step is given: a name, a place for checkpoints, and a way to compute."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dask.task_spec import TaskRef

from tallgrass.engine.executors.executor import Executor, StepGraph
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.claims import Activity
from tallgrass.store.job import OwnedJob


@dataclass(frozen=True)
class Step:
    """`job` and `checkpoints` are None where nothing is stored. `size` is the bytes that it reads."""

    name: str
    job: OwnedJob | None
    checkpoints: Checkpoints | None
    executor: Executor
    watch: Callable[[Activity], None]
    size: int = 0

    def compute(self, graph: StepGraph, wanted: Sequence[TaskRef], total: int) -> list[Any]:
        """Run the graph, whose counted tasks are what is left of `total`."""
        left = sum(isinstance(key, tuple) and key[0] == graph.group for key in graph.tasks)
        began = time.perf_counter()

        def watch(done: int) -> None:
            rate = done / (time.perf_counter() - began) if done else 0.0
            self.watch(Activity(self.name, total - left + done, total, rate, self.size / max(1, total)))

        watch(0)
        if not wanted:
            return []
        values = self.executor.compute(graph, wanted, watch)
        watch(left)
        return values
