"""Independent units of work, each one task whose value is stored."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tallgrass.engine.executors.executor import StepGraph
from tallgrass.engine.steps.step import Step
from tallgrass.engine.steps.stopovers import stopovers
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError


def units(step: Step, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    values = {}
    if step.checkpoints is not None:
        for name in filter(str.isdecimal, step.checkpoints.names()):
            with suppress(DamagedError):
                values[int(name)] = step.checkpoints.load(name)
    missing = [index for index in range(len(items)) if index not in values]
    graph = StepGraph(step.name)
    operand = graph.operand(function)
    wanted = [
        graph.add(step.name, _unit, operand, step.checkpoints, index, items[index]) for index in missing
    ]
    values.update(zip(missing, step.compute(graph, wanted, len(items)), strict=True))
    return [values[index] for index in range(len(items))]


def _unit(function: Callable[[Any], Any], checkpoints: Checkpoints | None, index: int, item: object) -> Any:
    with stopovers(checkpoints, str(index)):
        value = function(item)
    if checkpoints is not None:
        checkpoints.save(str(index), value)
    return value
