"""A fold: a leaf on each item, merged in a tree that depends on the number of items alone.

A subtree's value is stored once it stands for enough unsaved work. Which ones are stored depends on
timing, but no value does.
"""

import time
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

from dask.task_spec import TaskRef

from tallgrass.data.source import Graph
from tallgrass.engine.executors.executor import StepGraph
from tallgrass.engine.steps.step import Step
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError

FAN_IN = 4
SAVE_AFTER_SECONDS = 0.5
# A task costs milliseconds, as much as a fast leaf. So tasks grow while each thread still gets several.
_TASKS_PER_THREAD = 4
_MOST_BATCH = 16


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
        stored = frozenset(checkpoints.names() if checkpoints else ())
        try:
            if checkpoints and _name(0, count) in stored:
                return checkpoints.load(_name(0, count))
            graph = StepGraph(step.name, base())
            # The chunks of a user's Dask array would all be computed before the task that has them began.
            batch = 1 if graph.foreign else _batch(count, step.executor.threads())
            root = _Tree(graph, graph.operand(spec), item, stored, batch).add(0, count)
            return step.compute(graph, [root], -(-count // batch))[0].value
        except DamagedError as error:
            prefix, _, name = error.location.rpartition("/")
            if checkpoints is None or not prefix.endswith(checkpoints.prefix):
                raise
            checkpoints.remove(name)


def _batch(count: int, threads: int) -> int:
    """The items in a task: a whole subtree, so that the choice changes no value."""
    batch = 1
    while batch < _MOST_BATCH and 0 < FAN_IN * batch * _TASKS_PER_THREAD * threads <= count:
        batch *= FAN_IN
    return batch


class _Tree(NamedTuple):
    graph: StepGraph
    spec: TaskRef
    item: Callable[[int], object]
    stored: frozenset[str]
    batch: int

    def add(self, start: int, stop: int) -> TaskRef:
        if _name(start, stop) in self.stored:
            return self.graph.add("restore", _restore, self.spec, _name(start, stop))
        if stop - start > self.batch:
            children = [self.add(*child) for child in _children(start, stop)]
            return self.graph.add("merge", _merge, self.spec, start, stop, *children)
        stored = self.stored.intersection(_names_under(start, stop)) if self.stored else self.stored
        items = map(self.item, range(start, stop))
        return self.graph.add(self.graph.name, _evaluate, self.spec, stored, start, *items)


def _children(start: int, stop: int) -> list[tuple[int, int]]:
    span = 1
    while span * FAN_IN < stop - start:
        span *= FAN_IN
    return [(low, min(low + span, stop)) for low in range(start, stop, span)]


def _names_under(start: int, stop: int) -> Iterator[str]:
    yield _name(start, stop)
    for child in _children(start, stop) if stop - start > 1 else ():
        yield from _names_under(*child)


def _evaluate(spec: _Fold, stored: frozenset[str], start: int, *items: object) -> _Subtree:
    stop = start + len(items)
    if _name(start, stop) in stored:
        return _restore(spec, _name(start, stop))
    if len(items) == 1:
        return _leaf(spec, start, items[0])
    children = (
        _evaluate(spec, stored, low, *items[low - start : high - start])
        for low, high in _children(start, stop)
    )
    return _merge(spec, start, stop, *children)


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
