"""A fold: a leaf on each item, merged in a tree that depends on the number of items alone.

A subtree's value is stored once it stands for enough unsaved work. Which ones are stored depends on
timing, but no value does.
"""

import time
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

from dask.task_spec import TaskRef

from tallgrass.engine.executors.executor import Need, StepGraph
from tallgrass.engine.steps import step as settings
from tallgrass.engine.steps.clock import Clock
from tallgrass.engine.steps.spares import spares_of, with_spares
from tallgrass.engine.steps.step import Items, Step
from tallgrass.engine.steps.stopovers import stopovers, stopovers_of
from tallgrass.identity.identify import digest_of_data
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError

FAN_IN = 4
# A task costs milliseconds, as much as a fast leaf. So tasks grow while each thread still gets several.
_TASKS_PER_THREAD = 4
_MOST_BATCH = 16
_WITNESS = "witness"
# Of a value that grows: how many times its size a merge holds, and a whole job.
_COPIES_AT_LEAST, _COPIES_AT_MOST = 3, 8


class _Fold(NamedTuple):
    leaf: Callable[[Any], Any]
    merge: Callable[[Any, Any], Any]
    checkpoints: Checkpoints
    items: int
    save_after: float
    witnessed: bool
    # Where the items come from a user's graph, whose tasks run before the leaf.
    clock: Clock | None
    room: int


class _Subtree(NamedTuple):
    """The value of a range of items, the work in it that no checkpoint covers, and those that do.

    `witness` is the number of one of the items, and the digest of its leaf. A value that `grows` is
    much larger than any of those that were merged into it.
    """

    value: Any
    unsaved_seconds: float
    saved: tuple[str, ...]
    witness: tuple[int, str] | None = None
    grows: bool = False


class _TooLarge(Exception):
    """With the bytes that a merge would take, and those that the job may come to."""


def fold(step: Step, items: Items, leaf: Callable[[Any], Any], merge: Callable[[Any, Any], Any]) -> Any:
    checkpoints, count = step.checkpoints, items.count
    if step.probing:
        _probe(step, items, leaf)
    while True:
        stored = frozenset(checkpoints.names())
        try:
            if _name(0, count) in stored:
                return checkpoints.load(_name(0, count))
            graph = StepGraph(step.name, items.graph())
            clock = Clock() if graph.foreign and checkpoints.folder else None
            spec = _Fold(
                leaf,
                merge,
                checkpoints,
                count,
                settings.SAVE_AFTER_SECONDS,
                step.witnessed,
                clock,
                step.executor.room(),
            )
            # The chunks of a user's Dask array would all be computed before the task that has them began.
            threads = step.executor.threads()
            batch = 1 if graph.foreign or items.of_large_values else _batch(count, threads)
            # The last tasks are smaller, so that all threads finish together.
            tail = (count // batch - threads // 2) * batch
            root = _Tree(graph, spec, graph.operand(spec), items, stored, batch, tail).add(0, count)
            total = tail // batch + -(-(count - tail) // max(1, batch // FAN_IN))
            return step.compute(graph, [root], total)[0].value
        except DamagedError as error:
            checkpoints.forget(error)
        except _TooLarge as error:
            purpose = f'The value of the step "{step.name}" grows with the rows, and merging a part of it'
            step.executor.require_memory(
                Need(error.args[0], purpose, "use fewer groups or columns", error.args[1])
            )


def _probe(step: Step, items: Items, leaf: Callable[[Any], Any]) -> None:
    """Work that no witness speaks for is done again."""
    stopovers_of(step.checkpoints).remove()
    if (witness := step.checkpoints.get(_WITNESS)) is None:
        step.checkpoints.remove()
        return
    graph = StepGraph(step.name, items.graph())
    wanted = graph.add(step.name, _digest_of_leaf, graph.operand(leaf), items.item(witness[0]))
    step.require_same(step.compute(graph, [wanted], 1)[0], witness[1])


def _batch(count: int, threads: int) -> int:
    """The items in a task: a whole subtree, so that the choice changes no value."""
    batch = 1
    while batch < _MOST_BATCH and 0 < FAN_IN * batch * _TASKS_PER_THREAD * threads <= count:
        batch *= FAN_IN
    return batch


class _Tree(NamedTuple):
    graph: StepGraph
    spec: _Fold
    shared: TaskRef
    items: Items
    stored: frozenset[str]
    batch: int
    tail: int

    def add(self, start: int, stop: int) -> TaskRef:
        if _name(start, stop) in self.stored:
            return self.graph.add("restore", _restore, self.shared, _name(start, stop))
        if stop - start > (self.batch if start < self.tail else max(1, self.batch // FAN_IN)):
            children = [self.add(*child) for child in _children(start, stop)]
            while self.items.of_large_values and len(children) > 2:
                children[:2] = [self.graph.add("merge", _joined, self.shared, start, stop, *children[:2])]
            return self.graph.add("merge", _merge, self.shared, start, stop, *children)
        if (clock := self.spec.clock) is not None:
            spares = spares_of(start)
            item, has_spares = with_spares(
                self.items.item(start), self.spec.checkpoints.within(spares), spares in self.stored, clock
            )
            return self.graph.add(self.graph.name, _leaf, self.shared, start, item, (spares,) * has_spares)
        stored = self.stored.intersection(_names_under(start, stop)) if self.stored else self.stored
        return self.graph.add(
            self.graph.name, _evaluate, self.shared, stored, start, self.items.several(start, stop)
        )


def _children(start: int, stop: int) -> list[tuple[int, int]]:
    span = 1
    while span * FAN_IN < stop - start:
        span *= FAN_IN
    return [(low, min(low + span, stop)) for low in range(start, stop, span)]


def _names_under(start: int, stop: int) -> Iterator[str]:
    yield _name(start, stop)
    for child in _children(start, stop) if stop - start > 1 else ():
        yield from _names_under(*child)


def _evaluate(spec: _Fold, stored: frozenset[str], start: int, items: list[object]) -> _Subtree:
    stop = start + len(items)
    if _name(start, stop) in stored:
        return _restore(spec, _name(start, stop))
    if len(items) == 1:
        return _leaf(spec, start, items[0])
    children = (
        _evaluate(spec, stored, low, items[low - start : high - start])
        for low, high in _children(start, stop)
    )
    return _merge(spec, start, stop, *children)


def _leaf(spec: _Fold, index: int, item: object, spares: tuple[str, ...] = ()) -> _Subtree:
    began = time.perf_counter()
    with stopovers(spec.checkpoints, str(index)):
        value = held(spec.leaf, item)
    seconds = spec.clock.lap("leaf") if spec.clock else time.perf_counter() - began
    witness = (index, digest_of_data(value)) if spec.witnessed else None
    return _saved_if_due(spec, index, index + 1, _Subtree(value, seconds, spares, witness))


def held(function: Callable[[Any], Any], item: Any) -> Any:
    """The function of an item. A block's value is let out only if its files are still as they were listed."""
    value = function(item)
    if hasattr(item, "check"):
        item.check()
    return value


def _digest_of_leaf(leaf: Callable[[Any], Any], item: object) -> str:
    return digest_of_data(held(leaf, item))


def _merge(spec: _Fold, start: int, stop: int, *children: _Subtree) -> _Subtree:
    return _saved_if_due(spec, start, stop, _joined(spec, start, stop, *children))


def _joined(spec: _Fold, start: int, stop: int, *children: _Subtree) -> _Subtree:
    began, sizes = time.perf_counter(), [settings.bytes_in(child.value) for child in children]
    if any(child.grows for child in children) and _COPIES_AT_LEAST * sum(sizes) > spec.room:
        raise _TooLarge(
            _COPIES_AT_LEAST * sum(sizes), _COPIES_AT_MOST * sum(sizes) * spec.items // (stop - start)
        )
    value = reduce(spec.merge, (child.value for child in children))
    grows = settings.bytes_in(value) > 1.5 * max(sizes)
    seconds = time.perf_counter() - began + sum(child.unsaved_seconds for child in children)
    saved = tuple(name for child in children for name in child.saved)
    witness = next(filter(None, (child.witness for child in children)), None)
    return _Subtree(value, seconds, saved, witness, grows)


def _restore(spec: _Fold, name: str) -> _Subtree:
    return _Subtree(spec.checkpoints.load(name), 0.0, (name,))


def _saved_if_due(spec: _Fold, start: int, stop: int, subtree: _Subtree) -> _Subtree:
    if stop - start < spec.items and subtree.unsaved_seconds < settings.saving_interval(
        spec.save_after, subtree.value
    ):
        return subtree
    if subtree.witness:
        spec.checkpoints.save(_WITNESS, subtree.witness)
    spec.checkpoints.save(_name(start, stop), subtree.value)
    for name in subtree.saved:
        spec.checkpoints.remove(name)
    return _Subtree(subtree.value, 0.0, (_name(start, stop),), grows=subtree.grows)


def _name(start: int, stop: int) -> str:
    return f"{start}-{stop}"
