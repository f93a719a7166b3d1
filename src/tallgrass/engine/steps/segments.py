"""Lanes of work, such as blocks of chains, that advance segment by segment into stored arrays.

Axis 0 of every array is cut into lanes, axis 1 into segments, and the other axes are whole. A unit
writes its chunks and then its end state, so a stored state vouches for its chunks.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dask.task_spec import TaskRef
from numpy.typing import NDArray

from tallgrass.engine.chunked import ChunkedArray
from tallgrass.engine.executors.executor import StepGraph
from tallgrass.engine.steps.audit import faults
from tallgrass.engine.steps.step import Step
from tallgrass.engine.steps.stopovers import stopovers
from tallgrass.store.arrays import ArraySpec, Index, StoredArray
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError
from tallgrass.store.folder import Folder
from tallgrass.store.manifest import Manifest

Outputs = Mapping[str, NDArray[Any]]
# (state, lane, segment, length) -> (state, a chunk for each array's path)
Advance = Callable[[Any, int, int, int], tuple[Any, Outputs]]


class _Unit(NamedTuple):
    lane: int
    segment: int
    length: int

    @property
    def name(self) -> str:
        # With the length, since a longer run has to do a short last segment again.
        return f"{self.lane}-{self.segment}-{self.length}"

    def chunk(self, spec: ArraySpec) -> Index:
        return (self.lane, self.segment, *[0] * (len(spec.shape) - 2))


class _Work(NamedTuple):
    advance: Advance
    arrays: list[StoredArray]
    checkpoints: Checkpoints | None


def segments(
    step: Step, advance: Advance, starts: Sequence[Any], specs: Sequence[ArraySpec]
) -> dict[str, ChunkedArray]:
    if step.job is None or step.checkpoints is None:
        return _in_memory(step, advance, starts, specs)
    checkpoints = step.checkpoints
    arrays = step.job.declare(specs, checkpoints.prefix)
    damaged = {index[:2] for _, index in faults(step, arrays)}
    while True:
        stored = set(checkpoints.names())
        graph = StepGraph(step.name)
        work = graph.operand(_Work(advance, arrays, checkpoints))
        wanted: list[TaskRef] = []
        for lane, start in zip(_lanes(specs[0]), starts, strict=True):
            state: object = start
            last, finished = None, None
            for unit in lane:
                if unit.name in stored and unit[:2] not in damaged:
                    finished = unit
                    continue
                if finished is not None:
                    wanted.extend([graph.add("finish", _forget, last)] if last else [])
                    state, finished = graph.add("restore", _restore, work, finished), None
                state = last = graph.add(step.name, _store_unit, work, unit, state)
            wanted.extend([graph.add("finish", _forget, last)] if last else [])
        try:
            step.compute(graph, wanted, specs[0].grid[0] * specs[0].grid[1])
            return {array.spec.path: ChunkedArray.stored(array) for array in arrays}
        except DamagedError as error:
            prefix, _, name = error.location.rpartition("/")
            if not prefix.endswith(checkpoints.prefix):
                raise
            checkpoints.remove(name)


def finished_segments(folder: Folder, manifest: Manifest) -> dict[str, ChunkedArray]:
    """The arrays of an unfinished job's segments, cut to the length that every lane has reached."""
    arrays = {}
    for prefix in set(manifest.writers.values()):
        specs = [spec for path, spec in manifest.arrays.items() if manifest.writers[path] == prefix]
        stored = [name.split("-") for name in Checkpoints(folder, prefix).names()]
        if not stored or len(stored[0]) != len(_Unit._fields):
            continue
        lengths: dict[tuple[int, int], int] = {}
        for lane, segment, length in (map(int, name) for name in stored):
            lengths[lane, segment] = max(length, lengths.get((lane, segment), 0))
        reached = min(_reached(lane, lengths) for lane in _lanes(specs[0]))
        for spec in specs:
            arrays[spec.path] = ChunkedArray.stored(StoredArray(folder, spec)).cut(1, reached)
    return arrays


def promised_chunks(folder: Folder, manifest: Manifest) -> set[tuple[str, Index]]:
    """The chunks that a stored end state vouches for."""
    stored = {prefix: Checkpoints(folder, prefix).names() for prefix in set(manifest.writers.values())}
    return {
        (path, _Unit(*map(int, name.split("-"))).chunk(manifest.arrays[path]))
        for path, prefix in manifest.writers.items()
        for name in stored[prefix]
        if name.count("-") == len(_Unit._fields) - 1
    }


def _reached(lane: list[_Unit], lengths: Mapping[tuple[int, int], int]) -> int:
    reached = 0
    for unit in lane:
        length = lengths.get((unit.lane, unit.segment), 0)
        reached += length
        if length < unit.length:
            break
    return reached


def _in_memory(
    step: Step, advance: Advance, starts: Sequence[Any], specs: Sequence[ArraySpec]
) -> dict[str, ChunkedArray]:
    graph = StepGraph(step.name)
    operand = graph.operand(advance)
    wanted = {}
    for lane, start in zip(_lanes(specs[0]), starts, strict=True):
        previous: object = (start, None)
        for unit in lane:
            previous = wanted[unit] = graph.add(step.name, _hold_unit, operand, unit, previous)
    ends = dict(zip(wanted, step.compute(graph, list(wanted.values()), len(wanted)), strict=True))
    return {
        spec.path: ChunkedArray(spec, {unit.chunk(spec): end[1][spec.path] for unit, end in ends.items()})
        for spec in specs
    }


def _lanes(spec: ArraySpec) -> list[list[_Unit]]:
    lengths = [
        min(spec.chunks[1], spec.shape[1] - first) for first in range(0, spec.shape[1], spec.chunks[1])
    ]
    return [[_Unit(lane, *place) for place in enumerate(lengths)] for lane in range(spec.grid[0])]


def _restore(work: _Work, unit: _Unit) -> Any:
    """Unpacking `work` makes a new worker import the classes that the state is made of."""
    assert work.checkpoints is not None
    return work.checkpoints.load(unit.name)


def _store_unit(work: _Work, unit: _Unit, state: object) -> Any:
    assert work.checkpoints is not None
    with stopovers(work.checkpoints, unit.name):
        state, outputs = work.advance(state, *unit)
    for array in work.arrays:
        array.write_chunk(unit.chunk(array.spec), outputs[array.spec.path])
    work.checkpoints.save(unit.name, state)
    return state


def _hold_unit(advance: Advance, unit: _Unit, previous: tuple[Any, Outputs]) -> tuple[Any, Outputs]:
    return advance(previous[0], *unit)


def _forget(state: object) -> None:
    """Ends a lane, so that its last state stays on the worker."""
