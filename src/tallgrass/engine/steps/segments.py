"""Lanes of work, such as blocks of chains, that advance segment by segment into arrays.

Axis 0 of every array is cut into lanes, axis 1 into segments, and the other axes are whole. A unit writes its
chunks and then its end state. A shorter unit is the beginning of a longer one.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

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


def segments(
    step: Step, advance: Advance, starts: Sequence[Any], specs: Sequence[ArraySpec]
) -> dict[str, ChunkedArray]:
    checkpoints, paths = step.checkpoints, [spec.path for spec in specs]
    while True:
        writing = Writing(step, specs, lambda spec, index: _unit_at(spec, *index[:2]).name)
        stored = _stored(checkpoints.names())
        graph = StepGraph(step.name)
        work = graph.operand(_Lanes(advance, paths, writing.target, checkpoints))
        written, wanted = dict[Index, Written](), dict[Index, TaskRef]()
        for lane, start in zip(_lanes(specs[0]), starts, strict=True):
            previous: object = (start, None)
            finished = None
            for unit in lane:
                longer = (each for each in stored.get(unit.place, ()) if each.length >= unit.length)
                if sums := next(
                    filter(None, (writing.finished(each.name, unit.place) for each in longer)), None
                ):
                    written[unit.place], finished = sums, unit
                    continue
                if finished is not None:
                    previous, finished = graph.add("restore", _restore, work, finished), None
                previous = graph.add(step.name, _advance, work, unit, previous)
                # The state stays on the worker.
                wanted[unit.place] = graph.add("finish", _written, previous)
        try:
            ends = step.compute(graph, list(wanted.values()), len(written) + len(wanted))
        except DamagedError as error:
            checkpoints.forget(error)
        else:
            return dict(
                zip(paths, writing.arrays(written | dict(zip(wanted, ends, strict=True))), strict=True)
            )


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


def _advance(work: _Lanes, unit: _Unit, previous: tuple[Any, object]) -> tuple[Any, Written]:
    with stopovers(work.checkpoints, unit.name):
        state, chunks = work.advance(previous[0], *unit)
    written = work.target.put(unit.name, unit.place, [chunks[path] for path in work.paths])
    work.checkpoints.save(unit.name, state)
    return state, written


def _written(end: tuple[Any, Written]) -> Written:
    return end[1]
