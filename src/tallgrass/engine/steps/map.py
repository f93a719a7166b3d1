"""A function of each of many items. They go in batches that are sized as their cost becomes known.

The batches depend on timing, but no value does.
"""

import pickle
import time
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

from tallgrass.credentials import format_error, redact_error
from tallgrass.engine.executors.executor import DIED, Pool
from tallgrass.engine.steps.step import Step, items_of
from tallgrass.engine.steps.stopovers import stopovers
from tallgrass.errors import JobError
from tallgrass.identity.identify import KEY_BYTES, digest_of_data
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError
from tallgrass.store.claims import Activity

BATCH_SECONDS = 0.6
_MOST_BATCH, _MOST_BATCH_BYTES = 1 << 13, 1 << 26
_LEAST_RUNNING = 8
_READ_AT_ONCE = 64
_MOST_DEATHS = 3


class Failure(NamedTuple):
    """`error` is there only for the first in its batch."""

    traceback: str
    error: BaseException | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return Failure, (self.traceback, pickle.loads(cloudpickle.dumps(self.error)))
        except Exception:
            return Failure, (self.traceback,)


class Work(NamedTuple):
    """`function(position, item)` gives a value, of which the driver gets `digest(value)`.

    With `retries`, 0 or more, an item's error is its own, and the other items go on.
    """

    function: Callable[[int, Any], Any]
    retries: int | None = None
    digest: Callable[[Any], Any] = lambda value: value


@dataclass
class MapState:
    """By position: each item's digest, the batch that holds it, and the failures.

    `others` are the positions for which a value is stored, but of another item, or of none that is wanted.
    """

    digests: dict[int, Any] = field(default_factory=dict)
    batches: dict[int, str] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    others: set[int] = field(default_factory=set)

    def raise_first(self, count: int) -> None:
        if not self.failures:
            return
        position = min(self.failures)
        text, error = self.failures[position]
        error = error if isinstance(error, Exception) else JobError(text)
        if error.__traceback__ is None and not isinstance(error, JobError):
            error.add_note(text)
        error.add_note(
            f"This is item {position:,}. Of the {count:,} items, {len(self.failures):,} failed. "
            "With out, the others are stored, and the same call runs only those that failed."
        )
        raise error


class _Batch(NamedTuple):
    positions: list[int]
    keys: list[bytes]
    items: list[Any]


class _Outcome(NamedTuple):
    """The first `taken` items of the batch were run."""

    name: str
    digests: dict[int, Any]
    failures: dict[int, Failure]
    taken: int
    seconds: float


class MapStep:
    """`keys` has a digest of each item, where the items may differ between calls."""

    def __init__(self, step: Step, work: Work, items: Sequence[Any], keys: Sequence[bytes] | None = None):
        self._step, self._work, self._items, self._keys = step, work, items, keys
        self.found = MapState()
        names = step.checkpoints.names()
        groups = [names[first : first + _READ_AT_ONCE] for first in range(0, len(names), _READ_AT_ONCE)]
        restored = replace(step, name="restore").each(
            items_of(groups), _restore, step.checkpoints, work.digest
        )
        for name, position, key, digest in (each for group in restored for each in group):
            if position < len(items) and (keys is None or key == keys[position]):
                self.found.digests[position], self.found.batches[position] = digest, name
            else:
                self.found.others.add(position)
        if step.probing and self.found.digests:
            self.probe(*min(self.found.digests.items(), key=lambda pair: pair[0]))

    def probe(self, position: int, stored: Any) -> None:
        """Raise `ProbeFailed` unless the item still gives this digest."""
        with self._step.executor.pool(
            self._step.name, (self._work._replace(retries=None), Checkpoints(None))
        ) as pool:
            pool.start(0, _run, self._batch([position]))
            while not (ended := pool.finished()):
                self._step.watch(Activity(self._step.name, 0, 1))
        self._step.require_same(digest_of_data(ended[0][1].digests[position]), digest_of_data(stored))

    def run(
        self,
        known: Collection[int] = (),
        onlooker: Callable[[MapState], None] = lambda found: None,
    ) -> MapState:
        """Run the items that are neither stored nor `known`."""
        found, step, count = self.found, self._step, len(self._items)
        waiting = deque(at for at in range(count) if at not in found.digests and at not in known)
        first, began = count - len(waiting), time.perf_counter()
        step.watch(Activity(step.name, first, count))
        if waiting:
            shared = (self._work, step.checkpoints)
            with step.executor.pool(step.name, shared) as pool:
                for done in self._rounds(pool, waiting):
                    step.watch(Activity(step.name, first + done, count, done / (time.perf_counter() - began)))
                    onlooker(found)
        return found

    def _rounds(self, pool: Pool, waiting: deque[int]) -> Iterator[int]:
        """Keeps the pool busy, and yields now and then how many items have ended."""
        found, running, done, size = self.found, dict[int, list[int]](), 0, 1
        # Parts of batches under which workers kept dying, and items that are tried with nothing beside them.
        parts, suspects, alone = deque[list[int]](), deque[int](), None
        threads, counted = 0, 0.0
        while waiting or running or parts or suspects:
            if time.monotonic() > counted + 5:
                threads, counted = max(1, self._step.executor.threads()), time.monotonic()
            while (parts or waiting) and len(running) < max(2 * threads, _LEAST_RUNNING * (size == 1)):
                # Towards the end batches shrink, so that all threads finish together.
                taken = min(size, -(-len(waiting) // (2 * threads)))
                positions = parts.popleft() if parts else [waiting.popleft() for _ in range(taken)]
                running[positions[0]] = positions
                self._start(pool, positions, 1 if positions[1:] else _MOST_DEATHS)
            if not running:
                running[alone := suspects.popleft()] = [alone]
                self._start(pool, [alone], _MOST_DEATHS)
            for first, outcome in pool.finished():
                positions = running.pop(first)
                if outcome is DIED and positions[1:]:
                    step = -(-len(positions) // 32)
                    parts.extend(positions[at : at + step] for at in range(0, len(positions), step))
                elif outcome is DIED and first != alone:
                    suspects.append(first)
                elif outcome is DIED:
                    found.failures[first], done = Failure(KILLED), done + 1
                else:
                    found.digests |= outcome.digests
                    found.batches |= dict.fromkeys(outcome.digests, outcome.name)
                    found.failures |= outcome.failures
                    waiting.extendleft(reversed(positions[outcome.taken :]))
                    fitting = 0.8 * BATCH_SECONDS * outcome.taken / max(outcome.seconds, 1e-6)
                    size = int(max(1, min(fitting, max(size, 8 * outcome.taken), _MOST_BATCH)))
                    done += outcome.taken
            yield done

    def _start(self, pool: Pool, positions: list[int], deaths: int) -> None:
        pool.start(positions[0], _run, self._batch(positions), None if self._work.retries is None else deaths)

    def _batch(self, positions: list[int]) -> _Batch:
        keys = [self._keys[at] for at in positions] if self._keys else [bytes(KEY_BYTES)] * len(positions)
        return _Batch(positions, keys, [self._items[at] for at in positions])


KILLED = "Every worker that ran this item died, most often of a crash or for lack of memory."


def stored_batch(checkpoints: Checkpoints, name: str) -> list[tuple[int, bytes, Any]]:
    """The position, the key and the value of each item. Raises `DamagedError`."""
    positions, keys, values = checkpoints.load(name)
    cut = (keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES))
    return list(zip(positions, cut, values, strict=True))


def _restore(checkpoints: Checkpoints, digest: Callable[[Any], Any], names: list[str]) -> list[Any]:
    found = []
    for name in names:
        try:
            found += [
                (name, position, key, digest(value))
                for position, key, value in stored_batch(checkpoints, name)
            ]
        except DamagedError:
            checkpoints.remove(name)
    return found


def _run(shared: tuple[Work, Checkpoints], batch: _Batch) -> _Outcome:
    """Stops early once its time is up, and stores what it has finished however it ends."""
    (work, checkpoints), began = shared, time.perf_counter()
    values, keys, failures, size, name = dict[int, Any](), list[bytes](), dict[int, Failure](), 0, ""
    try:
        for position, key, item in zip(*batch, strict=True):
            if work.retries is None:
                with stopovers(checkpoints, str(position)):
                    value = work.function(position, item)
            else:
                value = _tried(partial(work.function, position, item), work.retries, not failures)
            if isinstance(value, Failure):
                failures[position] = value
            else:
                values[position], size = value, size + (len(value) if isinstance(value, bytes) else 0)
                keys.append(key)
            if size > _MOST_BATCH_BYTES or time.perf_counter() - began > BATCH_SECONDS:
                break
    finally:
        seconds = time.perf_counter() - began
        if values:
            name = f"{min(values)}-{len(values)}-{zlib.crc32(joined := b''.join(keys)):08x}"
            checkpoints.save(name, (tuple(values), joined, list(values.values())))
    digests = {position: work.digest(value) for position, value in values.items()}
    return _Outcome(name, digests, failures, len(values) + len(failures), seconds)


def _tried(function: Callable[[], Any], retries: int, keeps_error: bool) -> Any:
    while True:
        try:
            return function()
        except (Exception, SystemExit) as error:
            if not retries:
                redact_error(error)
                return Failure(_traceback_of(error), error if keeps_error else None)
            retries -= 1


def _traceback_of(error: BaseException) -> str:
    """From the user's own function on."""
    frames = error.__traceback__
    while (
        frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith("tallgrass.")
    ):
        frames = frames.tb_next
    return format_error(error, frames)
