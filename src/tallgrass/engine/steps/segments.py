"""Blocks of work, such as of chains, that advance segment by segment into arrays.

Axis 0 of every array is cut into blocks, axis 1 into segments, and the other axes are whole. A unit writes
its chunks and then its end state. A shorter unit is the beginning of a longer one.
"""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from dask.task_spec import Task
from numpy.typing import NDArray

from tallgrass.engine.results.arrays import ChunkedArray
from tallgrass.engine.steps.in_task import in_task_checkpoints
from tallgrass.engine.steps.step import Step
from tallgrass.engine.steps.write import ArrayWriter, ChunkWriter, Written, index_of
from tallgrass.store.arrays import ArraySpec, Index
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError
from tallgrass.store.folder import Folder
from tallgrass.store.manifest import Manifest
from tallgrass.store.stored_array import StoredArray

Chunks = Mapping[str, NDArray[Any]]
# (state, block, segment, length) -> (state, a chunk for each array's path)
Advance = Callable[[Any, int, int, int], tuple[Any, Chunks]]


class SegmentCallback(Protocol):
    """Follows the work while it goes on. It is not told of units that were finished before."""

    @property
    def summarize(self) -> Callable[[int, int, Chunks], Any]:
        """Runs in the task, on the block, the segment and their chunks. It gives something small."""

    def begin(self, segment: int) -> None:
        """The first of which it will be told of every block."""

    def update(self, block: int, segment: int, summary: Any) -> None:
        """In any order."""


class _Unit(NamedTuple):
    segment: int
    block: int
    length: int

    @property
    def name(self) -> str:
        # With the length, since a longer run has to do a short last segment again.
        return f"{self.block}-{self.segment}-{self.length}"

    @property
    def place(self) -> Index:
        return self.block, self.segment


class _Shared(NamedTuple):
    advance: Advance
    paths: list[str]
    writer: ChunkWriter
    checkpoints: Checkpoints
    summarize: Callable[[int, int, Chunks], Any] | None


class Segments:
    """One step, which may be carried to several lengths in turn. It calls `on_reached` with each shape."""

    def __init__(
        self,
        step: Step,
        advance: Advance,
        starts: Sequence[Any],
        callback: SegmentCallback | None,
        on_reached: Callable[[Index], None],
    ) -> None:
        self._step, self._advance, self._starts = step, advance, starts
        self._callback, self._on_reached = callback, on_reached
        # The state after each block's latest unit and, where nothing is stored, the chunks so far.
        self._states, self._chunks = dict[_Unit, Any](), dict[_Unit, Written]()

    def fill(self, specs: Sequence[ArraySpec]) -> dict[str, ChunkedArray]:
        """If longer arrays are to follow, these must have whole segments."""
        while True:
            try:
                arrays = self._fill(specs)
            except DamagedError as error:
                self._step.checkpoints.forget(error)
            else:
                self._on_reached(specs[0].shape)
                return arrays

    def _fill(self, specs: Sequence[ArraySpec]) -> dict[str, ChunkedArray]:
        step, blocks = self._step, _units_by_block(specs[0])
        writer = ArrayWriter(step, specs, lambda spec, index: _unit_at(spec, *index[:2]).name)
        stored, written = _parse_units(step.checkpoints.names()), dict[_Unit, Written]()
        for unit in (unit for block in blocks for unit in block):
            longer = (each for each in stored.get(unit.place, ()) if each.length >= unit.length)
            committed = filter(None, (writer.find_committed(each.name, unit.place) for each in longer))
            if found := self._chunks.get(unit) or next(committed, None):
                written[unit] = found
        if self._callback is not None:
            self._callback.begin(max((unit.segment + 1 for unit in written), default=0))
        summarize = self._callback.summarize if self._callback else None
        shared = _Shared(
            self._advance, [spec.path for spec in specs], writer.chunks, step.checkpoints, summarize
        )
        self._run(shared, blocks, written)
        if step.job is None:
            self._chunks = written
        return writer.finish({unit.place: each for unit, each in written.items()})

    def _run(self, shared: _Shared, blocks: list[list[_Unit]], written: dict[_Unit, Written]) -> None:
        missing = [deque(unit for unit in block if unit not in written) for block in blocks]
        total = sum(map(len, blocks))
        # The earliest segment first, so that all blocks advance together.
        ready = sorted(units.popleft() for units in missing if units)
        with self._step.open_tasks(shared, total, total - len(written)) as tasks:
            while ready or tasks.in_flight:
                while ready and tasks.has_room():
                    unit = heapq.heappop(ready)
                    tasks.submit(unit, _advance, unit, self._state_before(unit, blocks[unit.block]))
                for unit, (state, chunks, summary) in tasks.wait():
                    self._states[unit], written[unit] = state, chunks
                    tasks.done += 1
                    if self._callback is not None:
                        self._callback.update(unit.block, unit.segment, summary)
                    if missing[unit.block]:
                        heapq.heappush(ready, missing[unit.block].popleft())

    def _state_before(self, unit: _Unit, block: list[_Unit]) -> Any:
        if not unit.segment:
            return self._starts[unit.block]
        previous = block[unit.segment - 1]
        if previous in self._states:
            return self._states.pop(previous)
        return Task(None, self._step.checkpoints.load, previous.name)


def finished_segments(folder: Folder, manifest: Manifest) -> dict[str, ChunkedArray]:
    """The arrays of an unfinished job's segments, cut to the length that every block has reached."""
    arrays = {}
    for prefix in set(manifest.writers.values()):
        paths = [path for path in manifest.arrays if manifest.writers[path] == prefix]
        if stored := _parse_units(Checkpoints(folder, prefix).names()):
            reached = min(
                _length_reached(each, stored) for each in _units_by_block(manifest.arrays[paths[0]])
            )
            for path in paths:
                arrays[path] = ChunkedArray.stored(StoredArray.of(folder, manifest, path)).cut(1, reached)
    return arrays


def committed_chunks(folder: Folder, manifest: Manifest) -> set[tuple[str, Index]]:
    """The chunks that a stored end state came after."""
    writers = set(manifest.writers.values())
    stored = {prefix: _parse_units(Checkpoints(folder, prefix).names()) for prefix in writers}
    return {
        (path, index_of(manifest.arrays[path], place))
        for path, prefix in manifest.writers.items()
        for place in stored[prefix]
    }


def _parse_units(names: Iterable[str]) -> dict[Index, list[_Unit]]:
    units: dict[Index, list[_Unit]] = {}
    for parts in (name.split("-") for name in names):
        if len(parts) == len(_Unit._fields) and all(map(str.isdecimal, parts)):
            block, segment, length = map(int, parts)
            units.setdefault((block, segment), []).append(_Unit(segment, block, length))
    return units


def _length_reached(block: list[_Unit], stored: Mapping[Index, list[_Unit]]) -> int:
    reached = 0
    for unit in block:
        length = min(unit.length, max((each.length for each in stored.get(unit.place, ())), default=0))
        reached += length
        if length < unit.length:
            break
    return reached


def _unit_at(spec: ArraySpec, block: int, segment: int) -> _Unit:
    return _Unit(segment, block, min(spec.chunks[1], spec.shape[1] - segment * spec.chunks[1]))


def _units_by_block(spec: ArraySpec) -> list[list[_Unit]]:
    return [[_unit_at(spec, block, at) for at in range(spec.grid[1])] for block in range(spec.grid[0])]


def _advance(shared: _Shared, unit: _Unit, state: Any) -> tuple[Any, Written, Any]:
    with in_task_checkpoints(shared.checkpoints, unit.name):
        state, chunks = shared.advance(state, unit.block, unit.segment, unit.length)
    written = shared.writer.write(unit.name, unit.place, [chunks[path] for path in shared.paths])
    shared.checkpoints.save(unit.name, state)
    return state, written, shared.summarize and shared.summarize(unit.block, unit.segment, chunks)
