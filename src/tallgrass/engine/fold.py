"""A fold: a leaf on each item, merged in a tree that depends on the number of items alone.

A subtree's value is stored once it stands for enough unsaved work. Which ones are stored depends on
timing, but no value does.
"""

import time
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from dask.task_spec import TaskRef

from tallgrass.data.source import Graph
from tallgrass.engine.executor import StepGraph
from tallgrass.engine.step import Step
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError

FAN_IN = 4
SAVE_AFTER_SECONDS = 0.5


class _Fold(NamedTuple):
    leaf: Callable[[Any], Any]
    merge: Callable[[Any, Any], Any]
    checkpoints: Checkpoints | None
    items: int
    save_after: float


class _Subtree(NamedTuple):
    """The value of a range of items, the work in it that no checkpoint covers, and those that do."""

    value: Any
    unsaved_seconds: float
    saved: tuple[str, ...]


def fold(
    step: Step,
    count: int,
    item: Callable[[int], object],
    leaf: Callable[[Any], Any],
    merge: Callable[[Any, Any], Any],
    base: Callable[[], Graph] = dict,
) -> Any:
    """`item(i)` is an argument for a task, and `base()` the graph that it may refer to."""
    checkpoints = step.checkpoints
    spec = _Fold(leaf, merge, checkpoints, count, SAVE_AFTER_SECONDS)
    while True:
        stored = set(checkpoints.names() if checkpoints else ())
        try:
            if checkpoints and _name(0, count) in stored:
                return checkpoints.load(_name(0, count))
            graph = StepGraph(step.name, base())
            root = _subtree(graph, graph.operand(spec), item, stored, 0, count)
            return step.compute(graph, [root], count)[0].value
        except DamagedError as error:
            prefix, _, name = error.location.rpartition("/")
            if checkpoints is None or not prefix.endswith(checkpoints.prefix):
                raise
            checkpoints.remove(name)


def _subtree(
    graph: StepGraph, spec: TaskRef, item: Callable[[int], object], stored: set[str], start: int, stop: int
) -> TaskRef:
    if _name(start, stop) in stored:
        return graph.add("restore", _restore, spec, _name(start, stop))
    if stop - start == 1:
        return graph.add(graph.name, _leaf, spec, start, item(start))
    span = 1
    while span * FAN_IN < stop - start:
        span *= FAN_IN
    children = [
        _subtree(graph, spec, item, stored, low, min(low + span, stop)) for low in range(start, stop, span)
    ]
    return graph.add("merge", _merge, spec, start, stop, *children)


def _leaf(spec: _Fold, index: int, item: object) -> _Subtree:
    began = time.perf_counter()
    value = spec.leaf(item)
    return _saved_if_due(spec, index, index + 1, _Subtree(value, time.perf_counter() - began, ()))


def _merge(spec: _Fold, start: int, stop: int, *children: _Subtree) -> _Subtree:
    began = time.perf_counter()
    value = reduce(spec.merge, (child.value for child in children))
    seconds = time.perf_counter() - began + sum(child.unsaved_seconds for child in children)
    saved = tuple(name for child in children for name in child.saved)
    return _saved_if_due(spec, start, stop, _Subtree(value, seconds, saved))


def _restore(spec: _Fold, name: str) -> _Subtree:
    assert spec.checkpoints is not None
    return _Subtree(spec.checkpoints.load(name), 0.0, (name,))


def _saved_if_due(spec: _Fold, start: int, stop: int, subtree: _Subtree) -> _Subtree:
    whole = stop - start == spec.items
    if spec.checkpoints is None or not (whole or subtree.unsaved_seconds >= spec.save_after):
        return subtree
    spec.checkpoints.save(_name(start, stop), subtree.value)
    for name in subtree.saved:
        spec.checkpoints.remove(name)
    return _Subtree(subtree.value, 0.0, (_name(start, stop),))


def _name(start: int, stop: int) -> str:
    return f"{start}-{stop}"
