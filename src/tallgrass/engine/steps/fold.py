"""A fold: a leaf on each item, merged in a tree that depends on the number of items alone.

A subtree's value is stored once it stands for enough unsaved work. Which ones are stored, and where two are
merged, depends on timing, but no value does.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dask.sizeof import sizeof

from tallgrass.blas import one_blas_thread
from tallgrass.engine.executors.executor import Large, MemoryRequired
from tallgrass.engine.steps import step as settings
from tallgrass.engine.steps.in_task import ChunkClock, checkpoint_chunks, chunks_name, in_task_checkpoints
from tallgrass.engine.steps.step import Items, Step, Tasks, apply_checked, saving_interval
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError
from tallgrass.store.records import fields_of, record_name

# The tree merges runs of this many values from left to right, then runs of those, and so on.
FAN_IN = 4
# A task costs milliseconds, as much as a fast leaf. So tasks grow while each thread still gets several.
_TASKS_PER_THREAD, _MOST_BATCH = 4, 16
# Values up to this size come to the driver, which merges them sooner than a task could.
_SMALL_BYTES = 1 << 17
# Of a value that grows: how many times its size a merge holds, and a whole job.
_COPIES_AT_LEAST, _COPIES_AT_MOST = 3, 8

# The items from a start to a stop.
Span = tuple[int, int]


class _Fold(NamedTuple):
    leaf: Callable[[Any], Any]
    merge: Callable[[Any, Any], Any]
    checkpoints: Checkpoints
    items: int
    save_after: float
    task_memory: int
    # Where the items come from a user's graph, whose tasks run before the leaf.
    clock: ChunkClock | None


class _Subtree(NamedTuple):
    """The value of a span, the work in it that no checkpoint covers, and the checkpoints that cover the rest.

    A value that `grows` is larger than either of those that were merged into it.
    """

    value: Any
    size: int
    unsaved_seconds: float
    saved: tuple[str, ...]
    grows: bool = False


class _TooLarge(Exception):
    """With the bytes that a merge would take, and those that the job may come to."""


def fold(step: Step, items: Items, leaf: Callable[[Any], Any], merge: Callable[[Any, Any], Any]) -> Any:
    while True:
        try:
            with one_blas_thread():
                return _Tree(step, items, leaf, merge).compute()
        except DamagedError as error:
            step.checkpoints.forget(error)
        except _TooLarge as error:
            purpose = f'The value of the step "{step.name}" grows with the rows, and merging a part of it'
            least, enough = error.args
            step.executor.require_memory(
                MemoryRequired(least, purpose, "use fewer groups or columns", enough)
            )


class _Tree:
    """The driver's side: it hands out subtrees, and merges neighbours as their values come."""

    def __init__(
        self, step: Step, items: Items, leaf: Callable[[Any], Any], merge: Callable[[Any, Any], Any]
    ) -> None:
        self._step, self._items, self._graph = step, items, items.graph()
        self._root, self._stored = (0, items.count), frozenset(step.checkpoints.names())
        clock = ChunkClock() if self._graph and step.checkpoints.folder else None
        memory = step.executor.task_memory()
        self._fold = _Fold(
            leaf, merge, step.checkpoints, items.count, settings.SAVE_AFTER_SECONDS, memory, clock
        )
        threads = step.executor.threads()
        # The chunks of a user's Dask array would all be computed before the task that has them began.
        self._batch = 1 if self._graph else _batch_size(items.count, threads)
        # From here on tasks are smaller, so that all threads finish together.
        self._tail = (items.count // self._batch - threads // 2) * self._batch
        self._merging: set[Span] = set()
        self._parents: dict[Span, Span] = {}
        self._values: dict[Span, _Subtree | Large] = {}

    def compute(self) -> Any:
        if _name(self._root) in self._stored:
            return self._fold.checkpoints.load(_name(self._root))
        total = sum(1 for _ in self._cut(self._root, frozenset()))
        spans = list(self._cut(self._root, self._stored))
        counted = {span for span in spans if _name(span) not in self._stored}
        spans.reverse()
        with self._step.open_tasks(self._fold, total, len(counted), self._graph) as tasks:
            while self._root not in self._values:
                # Merges end at once, and would leave the workers to other jobs if they took leaves' places.
                while spans and tasks.has_room(uncounted=len(self._merging)):
                    self._submit(tasks, spans.pop())
                ended = tasks.wait()
                tasks.done += sum(span in counted for span, _ in ended)
                while ended:
                    self._place(tasks, *ended.pop())
        return self._values[self._root].value

    def _cut(self, span: Span, stored: frozenset[str]) -> Iterator[Span]:
        """The subtrees that are a task each."""
        start, stop = span
        most = self._batch if start < self._tail else max(1, self._batch // FAN_IN)
        if stop - start <= most or _name(span) in stored:
            yield span
            return
        for half in _split(span):
            self._parents[half] = span
            yield from self._cut(half, stored)

    def _submit(self, tasks: Tasks, span: Span) -> None:
        if _name(span) in self._stored:
            tasks.submit(span, _evaluate_task, frozenset([_name(span)]), span, [], ())
            return
        stored = self._stored.intersection(_names_under(span)) if self._stored else self._stored
        items, copies = self._items.several(*span), tuple[str, ...]()
        if (clock := self._fold.clock) is not None:
            name = chunks_name(span[0])
            items, has_copies = checkpoint_chunks(
                items, self._fold.checkpoints.within(name), name in self._stored, clock
            )
            copies = (name,) if has_copies else ()
        tasks.submit(span, _evaluate_task, stored, span, items, copies)

    def _place(self, tasks: Tasks, span: Span, value: _Subtree | Large) -> None:
        self._values[span] = value
        self._merging.discard(span)
        if span == self._root:
            return
        parent = self._parents[span]
        if not all(half in self._values for half in _split(parent)):
            return
        halves = [self._values.pop(half) for half in _split(parent)]
        if self._is_quick(parent, halves):
            self._place(tasks, parent, _merge(self._fold, parent, *halves))  # type: ignore[arg-type]
        else:
            self._merging.add(parent)
            tasks.submit(
                parent,
                _merge_task,
                parent,
                *(each.value if isinstance(each, Large) else each for each in halves),
            )

    def _is_quick(self, span: Span, halves: list[_Subtree | Large]) -> bool:
        """Whether the driver can merge them without keeping the workers waiting."""
        small = [each for each in halves if isinstance(each, _Subtree) and each.size <= _SMALL_BYTES]
        if len(small) < len(halves):
            return False
        is_due = sum(each.unsaved_seconds for each in small) >= self._fold.save_after
        return span == self._root or not (is_due and self._fold.checkpoints.folder)


def _batch_size(count: int, threads: int) -> int:
    batch = 1
    while batch < _MOST_BATCH and 0 < FAN_IN * batch * _TASKS_PER_THREAD * threads <= count:
        batch *= FAN_IN
    return batch


def _split(span: Span) -> tuple[Span, Span]:
    """Its last run of values, and all before that."""
    (start, stop), run = span, 1
    while run * FAN_IN < stop - start:
        run *= FAN_IN
    middle = start + (stop - start - 1) // run * run
    return (start, middle), (middle, stop)


def _names_under(span: Span) -> Iterator[str]:
    yield _name(span)
    if span[1] - span[0] > 1:
        for half in _split(span):
            yield from _names_under(half)


def _name(span: Span) -> str:
    return f"{span[0]}-{span[1]}"


def _evaluate_task(
    spec: _Fold, stored: frozenset[str], whole: Span, items: list[object], copies: tuple[str, ...]
) -> _Subtree | Large:
    return _keep_if_large(spec, whole, _evaluate(spec, stored, whole, items, copies))


def _evaluate(
    spec: _Fold, stored: frozenset[str], span: Span, items: list[object], copies: tuple[str, ...]
) -> _Subtree:
    """`copies` are the checkpoints of a user's chunks, which the first value to be stored replaces."""
    if _name(span) in stored:
        value = spec.checkpoints.load(_name(span))
        return _Subtree(value, size_of(value), 0.0, (_name(span),))
    if len(items) > 1:
        first, second = _split(span)
        left = _evaluate(spec, stored, first, items[: first[1] - first[0]], copies)
        return _merge(spec, span, left, _evaluate(spec, stored, second, items[first[1] - first[0] :], copies))
    began = time.perf_counter()
    with in_task_checkpoints(spec.checkpoints, str(span[0])):
        value = apply_checked(spec.leaf, items[0])
    seconds = spec.clock.lap("leaf") if spec.clock else time.perf_counter() - began
    return _save_if_due(spec, span, _Subtree(value, size_of(value), seconds, copies))


def _merge_task(spec: _Fold, span: Span, left: _Subtree, right: _Subtree) -> _Subtree | Large:
    return _keep_if_large(spec, span, _merge(spec, span, left, right))


def _keep_if_large(spec: _Fold, span: Span, subtree: _Subtree) -> _Subtree | Large:
    return Large(subtree) if subtree.size > _SMALL_BYTES and span != (0, spec.items) else subtree


def _merge(spec: _Fold, span: Span, left: _Subtree, right: _Subtree) -> _Subtree:
    began, both = time.perf_counter(), left.size + right.size
    if (left.grows or right.grows) and _COPIES_AT_LEAST * both > spec.task_memory:
        raise _TooLarge(_COPIES_AT_LEAST * both, _COPIES_AT_MOST * both * spec.items // (span[1] - span[0]))
    value = spec.merge(left.value, right.value)
    size = size_of(value)
    seconds = time.perf_counter() - began + left.unsaved_seconds + right.unsaved_seconds
    grows = size > 1.2 * max(left.size, right.size)
    return _save_if_due(spec, span, _Subtree(value, size, seconds, left.saved + right.saved, grows))


def _save_if_due(spec: _Fold, span: Span, subtree: _Subtree) -> _Subtree:
    is_due = subtree.unsaved_seconds >= saving_interval(spec.save_after, subtree.size)
    if not (is_due or span == (0, spec.items)):
        return subtree
    spec.checkpoints.save(_name(span), subtree.value)
    for name in subtree.saved:
        spec.checkpoints.remove(name)
    return subtree._replace(unsaved_seconds=0.0, saved=(_name(span),))


def size_of(value: object) -> int:
    """Roughly, in bytes."""
    if record_name(type(value)):
        value = tuple(fields_of(value).values())
    if isinstance(value, tuple) and len(value) <= 64:
        return sum(map(size_of, value))
    return int(sizeof(value))
