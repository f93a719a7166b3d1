"""Lanes of work, such as blocks of chains, that advance segment by segment into arrays.

Axis 0 of every array is cut into lanes, axis 1 into segments, and the other axes are whole. A unit writes its
chunks and then its end state. A shorter unit is the beginning of a longer one.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from dask.task_spec import TaskRef
from numpy.typing import NDArray

from tallgrass.engine.chunked import ChunkedArray
from tallgrass.engine.executors.executor import StepGraph
from tallgrass.engine.steps.step import Step
from tallgrass.engine.steps.stopovers import stopovers
from tallgrass.engine.steps.writing import Target, Writing, Written, index_of
from tallgrass.store.arrays import ArraySpec, Index
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError
from tallgrass.store.folder import Folder
from tallgrass.store.manifest import Manifest
from tallgrass.store.stored_array import StoredArray

# (state, lane, segment, length) -> (state, a chunk for each array's path)
Advance = Callable[[Any, int, int, int], tuple[Any, Mapping[str, NDArray[Any]]]]
# (lane, segment, chunks) -> something small
Glance = Callable[[int, int, Mapping[str, NDArray[Any]]], Any]


class Onlooker(Protocol):
    """Follows the work while it goes on. Units that were finished before are not shown to it."""

    @property
    def glance(self) -> Glance:
        """Runs in the task."""

    def begin(self, segment: int) -> None:
        """The first of which it will see every lane."""

    def see(self, lane: int, segment: int, glance: Any) -> None:
        """In any order."""


class _Unit(NamedTuple):
    lane: int
    segment: int
    length: int

    @property
    def name(self) -> str:
        # With the length, since a longer run has to do a short last segment again.
        return f"{self.lane}-{self.segment}-{self.length}"

    @property
    def place(self) -> Index:
        return self.lane, self.segment


class _Lanes(NamedTuple):
    advance: Advance
    paths: list[str]
    target: Target
    checkpoints: Checkpoints
    glance: Glance | None


class Segments:
    """One step, which may be carried to several lengths in turn."""

    def __init__(
        self, step: Step, advance: Advance, starts: Sequence[Any], onlooker: Onlooker | None
    ) -> None:
        self._step, self._advance, self._starts, self._onlooker = step, advance, starts, onlooker
        # Where nothing is stored: the chunks so far, and the end states that `reach` was asked to hold.
        self._chunks, self._ends = dict[_Unit, Written](), dict[_Unit, Any]()

    def reach(self, specs: Sequence[ArraySpec], goes_on: bool) -> dict[str, ChunkedArray]:
        """Fill the arrays. `goes_on` says that longer ones may follow."""
        while True:
            try:
                return self._filled(specs, goes_on and self._step.job is None)
            except DamagedError as error:
                self._step.checkpoints.forget(error)

    def _filled(self, specs: Sequence[ArraySpec], holds: bool) -> dict[str, ChunkedArray]:
        step, paths = self._step, [spec.path for spec in specs]
        writing = Writing(step, specs, lambda spec, index: _unit_at(spec, *index[:2]).name)
        stored, graph = _stored(step.checkpoints.names()), StepGraph(step.name)
        glance = self._onlooker.glance if self._onlooker else None
        work = graph.operand(_Lanes(self._advance, paths, writing.target, step.checkpoints, glance))
        written, wanted, ends = dict[_Unit, Written](), dict[_Unit, TaskRef](), dict[_Unit, TaskRef]()
        lanes = _lanes(specs[0])
        # For each lane: what gives its state, or else the unit that it has last finished.
        latest: list[object] = [(start, None) for _, start in zip(lanes, self._starts, strict=True)]
        # Segment by segment, which is the order in which a cluster takes them: all lanes advance together.
        for unit in itertools.chain.from_iterable(zip(*lanes, strict=True)):
            longer = (each for each in stored.get(unit.place, ()) if each.length >= unit.length)
            vouched = filter(None, (writing.finished(each.name, unit.place) for each in longer))
            if sums := self._chunks.get(unit) or next(vouched, None):
                written[unit], latest[unit.lane] = sums, unit
                continue
            if isinstance(previous := latest[unit.lane], _Unit):
                is_held = previous in self._ends
                previous = (
                    (self._ends.pop(previous), None)
                    if is_held
                    else graph.add("restore", _restore, work, previous)
                )
            latest[unit.lane] = end = graph.add(step.name, _advance, work, unit, previous)
            # The state stays on the worker.
            wanted[unit] = graph.add("finish", _part, end, 1)
            if holds and unit is lanes[unit.lane][-1]:
                ends[unit] = graph.add("finish", _part, end, 0)
        if self._onlooker is not None:
            self._onlooker.begin(max((unit.segment + 1 for unit in written), default=0))
            see, units = self._onlooker.see, {each.key: unit for unit, each in wanted.items()}
            graph.follow(units, lambda key, value: see(units[key].lane, units[key].segment, value[1]))
        values = step.compute(graph, [*wanted.values(), *ends.values()], len(written) + len(wanted))
        written |= {unit: value[0] for unit, value in zip(wanted, values, strict=False)}
        if holds:
            self._chunks, self._ends = (
                written,
                self._ends | dict(zip(ends, values[len(wanted) :], strict=True)),
            )
        arrays = writing.arrays({unit.place: each for unit, each in written.items()})
        return dict(zip(paths, arrays, strict=True))


def finished_segments(folder: Folder, manifest: Manifest) -> dict[str, ChunkedArray]:
    """The arrays of an unfinished job's segments, cut to the length that every lane has reached."""
    arrays = {}
    for prefix in set(manifest.writers.values()):
        paths = [path for path in manifest.arrays if manifest.writers[path] == prefix]
        if stored := _stored(Checkpoints(folder, prefix).names()):
            reached = min(_reached(lane, stored) for lane in _lanes(manifest.arrays[paths[0]]))
            for path in paths:
                arrays[path] = ChunkedArray.stored(StoredArray.of(folder, manifest, path)).cut(1, reached)
    return arrays


def promised_chunks(folder: Folder, manifest: Manifest) -> set[tuple[str, Index]]:
    """The chunks that a stored end state came after."""
    stored = {
        prefix: _stored(Checkpoints(folder, prefix).names()) for prefix in set(manifest.writers.values())
    }
    return {
        (path, index_of(manifest.arrays[path], place))
        for path, prefix in manifest.writers.items()
        for place in stored[prefix]
    }


def _stored(names: Iterable[str]) -> dict[Index, list[_Unit]]:
    units: dict[Index, list[_Unit]] = {}
    for parts in (name.split("-") for name in names):
        if len(parts) == len(_Unit._fields) and all(map(str.isdecimal, parts)):
            unit = _Unit(*map(int, parts))
            units.setdefault(unit.place, []).append(unit)
    return units


def _reached(lane: list[_Unit], stored: Mapping[Index, list[_Unit]]) -> int:
    reached = 0
    for unit in lane:
        length = min(unit.length, max((each.length for each in stored.get(unit.place, ())), default=0))
        reached += length
        if length < unit.length:
            break
    return reached


def _unit_at(spec: ArraySpec, lane: int, segment: int) -> _Unit:
    return _Unit(lane, segment, min(spec.chunks[1], spec.shape[1] - segment * spec.chunks[1]))


def _lanes(spec: ArraySpec) -> list[list[_Unit]]:
    return [
        [_unit_at(spec, lane, segment) for segment in range(spec.grid[1])] for lane in range(spec.grid[0])
    ]


def _restore(work: _Lanes, unit: _Unit) -> tuple[Any, None]:
    return work.checkpoints.load(unit.name), None


def _advance(work: _Lanes, unit: _Unit, previous: tuple[Any, object]) -> tuple[Any, tuple[Written, Any]]:
    with stopovers(work.checkpoints, unit.name):
        state, chunks = work.advance(previous[0], *unit)
    written = work.target.put(unit.name, unit.place, [chunks[path] for path in work.paths])
    work.checkpoints.save(unit.name, state)
    return state, (written, work.glance and work.glance(unit.lane, unit.segment, chunks))


def _part(end: tuple[Any, Any], at: int) -> Any:
    return end[at]
