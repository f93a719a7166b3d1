"""A function of each of many items. They go in batches that are sized as their cost becomes known.

The batches depend on timing, but no value does. The driver holds a few bytes for each item.
"""

import pickle
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from tallgrass.credentials import format_error, redact_error
from tallgrass.engine.executors.executor import DIED
from tallgrass.engine.steps.in_task import in_task_checkpoints
from tallgrass.engine.steps.step import Items, Step, Tasks
from tallgrass.errors import JobError
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError

KILLED = "Every worker that ran this item died, most often of a crash or for lack of memory."
BATCH_SECONDS = 0.6
_MOST_BATCH, _MOST_BATCH_BYTES = 1 << 12, 1 << 26
_READ_AT_ONCE = 8
# A batch under which workers die is tried again in so many parts.
_PARTS = 64


class Failure(NamedTuple):
    """`error` is there only for the first in its batch."""

    traceback: str
    error: BaseException | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return Failure, (self.traceback, pickle.loads(cloudpickle.dumps(self.error)))
        except Exception:
            return Failure, (self.traceback,)


class MapFunction(NamedTuple):
    """`compute(position, item)` gives a value, of which the driver gets `summarize(value)`.

    With `retries`, 0 or more, an item's error is its own, and the other items go on.
    """

    compute: Callable[[int, Any], Any]
    retries: int | None = None
    summarize: Callable[[Any], Any] = lambda value: value


class StoredValues(NamedTuple):
    """Where the values of some items lie, for a task to read: by batch, their positions."""

    checkpoints: Checkpoints
    batches: dict[str, NDArray[np.intp]]

    def read(self) -> Iterator[tuple[int, Any]]:
        """With one batch in memory at a time. Raises `DamagedError`."""
        for name, wanted in self.batches.items():
            positions, _, values = self.checkpoints.load(name)
            by_position = dict(zip(positions.tolist(), values, strict=True))
            yield from ((position, by_position[position]) for position in wanted.tolist())


class _Outcome(NamedTuple):
    """Of a batch: the name of its checkpoint, and a summary of each value."""

    name: str
    summaries: dict[int, Any]
    failures: dict[int, Failure]
    seconds: float


class Map:
    """One step. `receive` gets the summaries of each batch's values by position, those of stored ones first.

    Where the items may differ between calls, `keys` has a digest of each. A stored value counts only if its
    key is the same, and if it `is_current`. `displaced` has the positions of those with another key.
    """

    def __init__(
        self,
        step: Step,
        function: MapFunction,
        items: Sequence[Any],
        receive: Callable[[dict[int, Any]], None],
        keys: NDArray[np.uint64] | None = None,
        is_current: Callable[[int, Any], bool] = lambda position, summary: True,
    ) -> None:
        self._step, self._function, self._items, self._receive = step, function, items, receive
        self._keys = np.broadcast_to(np.uint64(0), len(items)) if keys is None else keys
        self._batches, self._batch_of = list[str](), np.full(len(items), -1, np.int32)
        self.failures, self.displaced = dict[int, Failure](), set[int]()
        names = step.checkpoints.names()
        groups = Items.of([names[at : at + _READ_AT_ONCE] for at in range(0, len(names), _READ_AT_ONCE)])
        restore = partial(_restore, step.checkpoints, function.summarize)
        for _, batches in replace(step, name="restore").as_completed(restore, groups, range(groups.count)):
            for name, entries in batches:
                same = {at: each for at, key, each in entries if at < len(items) and key == self._keys[at]}
                self.displaced.update(at for at, _, _ in entries if at not in same)
                self._add(
                    name,
                    {
                        at: each
                        for at, each in same.items()
                        if self._batch_of[at] < 0 and is_current(at, each)
                    },
                )

    @property
    def is_done(self) -> NDArray[np.bool_]:
        return self._batch_of >= 0

    def run(self, skipped: NDArray[np.bool_] | None = None) -> None:
        """Run the items that are neither stored nor skipped."""
        todo = np.flatnonzero(~self.is_done if skipped is None else ~(self.is_done | skipped))
        shared, has_failures = (self._function, self._step.checkpoints), self._function.retries is not None
        with self._step.open_tasks(shared, len(self._items), len(todo), reports_deaths=has_failures) as tasks:
            self._run_batches(tasks, todo)

    def locate(self, positions: NDArray[np.intp]) -> StoredValues:
        """Of those among these items whose values this step has stored."""
        batches = self._batch_of[positions]
        found = {self._batches[at]: positions[batches == at] for at in np.unique(batches[batches >= 0])}
        return StoredValues(self._step.checkpoints, found)

    def raise_first_failure(self) -> None:
        if not self.failures:
            return
        position = min(self.failures)
        text, error = self.failures[position]
        error = error if isinstance(error, Exception) else JobError(text)
        if error.__traceback__ is None and not isinstance(error, JobError):
            error.add_note(text)
        error.add_note(
            f"This is item {position:,}. Of the {len(self._items):,} items, {len(self.failures):,} failed. "
            "With out, the others are stored, and the same call runs only those that failed."
        )
        raise error

    def _run_batches(self, tasks: Tasks, todo: NDArray[np.intp]) -> None:
        # What batches have left undone, and items that are tried once more with nothing beside them.
        returned, suspects = deque[tuple[int, ...]](), deque[tuple[int, ...]]()
        size, alone = 1, None
        while len(todo) or returned or suspects or tasks.in_flight:
            while (returned or len(todo)) and alone is None and tasks.has_room():
                if returned:
                    positions = returned.popleft()
                else:
                    # Towards the end batches shrink, so that all threads finish together.
                    taken = min(size, -(-len(todo) // (2 * max(1, self._step.executor.threads()))))
                    positions, todo = tuple(todo[:taken].tolist()), todo[taken:]
                self._submit(tasks, positions)
            if not tasks.in_flight:
                self._submit(tasks, alone := suspects.popleft())
            for positions, outcome in tasks.wait():
                if outcome is not DIED:
                    self._add(outcome.name, outcome.summaries)
                    self.failures |= outcome.failures
                    taken = len(outcome.summaries) + len(outcome.failures)
                    fitting = 0.8 * BATCH_SECONDS * taken / max(outcome.seconds, 1e-6)
                    size = int(max(1, min(fitting, max(size, 8 * taken), _MOST_BATCH)))
                    returned.extendleft(reversed(_cut(positions[taken:], size)))
                    tasks.done += taken
                elif len(positions) > 1:
                    returned.extend(_cut(positions, -(-len(positions) // _PARTS)))
                elif positions != alone:
                    suspects.append(positions)
                else:
                    self.failures[positions[0]] = Failure(KILLED)
                    tasks.done += 1
                alone = None

    def _submit(self, tasks: Tasks, positions: tuple[int, ...]) -> None:
        items = [self._items[at] for at in positions]
        tasks.submit(positions, _run_batch, positions, self._keys[list(positions)], items)

    def _add(self, name: str, summaries: dict[int, Any]) -> None:
        if summaries:
            self._batch_of[list(summaries)] = len(self._batches)
            self._batches.append(name)
            self._receive(summaries)


def _cut(positions: tuple[int, ...], size: int) -> list[tuple[int, ...]]:
    return [positions[at : at + size] for at in range(0, len(positions), size)]


def _restore(checkpoints: Checkpoints, summarize: Callable[[Any], Any], names: list[str]) -> list[Any]:
    batches = []
    for name in names:
        try:
            positions, keys, values = checkpoints.load(name)
        except DamagedError:
            checkpoints.remove(name)
        else:
            batches.append((name, list(zip(positions.tolist(), keys, map(summarize, values), strict=True))))
    return batches


def _run_batch(
    shared: tuple[MapFunction, Checkpoints],
    positions: tuple[int, ...],
    keys: NDArray[np.uint64],
    items: list[Any],
) -> _Outcome:
    """Stops early once its time is up, and stores what it has finished however it ends."""
    function, checkpoints = shared
    values, failures = dict[int, Any](), dict[int, Failure]()
    began, size, name = time.perf_counter(), 0, ""
    try:
        for position, item in zip(positions, items, strict=True):
            if function.retries is None:
                with in_task_checkpoints(checkpoints, str(position)):
                    value = function.compute(position, item)
            else:
                value = _try(partial(function.compute, position, item), function.retries, not failures)
            if isinstance(value, Failure):
                failures[position] = value
            else:
                values[position] = value
                size += len(value) if isinstance(value, bytes) else 0
            if size > _MOST_BATCH_BYTES or time.perf_counter() - began > BATCH_SECONDS:
                break
    finally:
        seconds = time.perf_counter() - began
        if values and checkpoints.folder:
            done, done_keys = np.array(list(values)), keys[np.isin(positions, list(values))]
            name = f"{done[0]}-{len(done)}-{zlib.crc32(done.tobytes() + done_keys.tobytes()):08x}"
            checkpoints.save(name, (done, done_keys, list(values.values())))
    return _Outcome(name, {at: function.summarize(value) for at, value in values.items()}, failures, seconds)


def _try(function: Callable[[], Any], retries: int, keeps_error: bool) -> Any:
    while True:
        try:
            return function()
        except (Exception, SystemExit) as error:
            if not retries:
                redact_error(error)
                return Failure(_format_users_frames(error), error if keeps_error else None)
            retries -= 1


def _format_users_frames(error: BaseException) -> str:
    frames = error.__traceback__
    while (
        frames
        and frames.tb_next
        and frames.tb_frame.f_globals.get("__name__", "").startswith(("tallgrass.", "contextlib"))
    ):
        frames = frames.tb_next
    return format_error(error, frames)
