"""How steps fill arrays. A unit of work writes a chunk of each, and then a commit marker.

A marker names the unit and its chunks' checksums. Chunks count as finished only if a marker or the manifest
has their checksums, so that none is ever taken from another job.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from dask.task_spec import Task
from numpy.typing import NDArray

from tallgrass.engine.results.arrays import ChunkedArray
from tallgrass.engine.steps.step import Items, Step, apply_checked
from tallgrass.engine.steps.verify import Checksums, read_checksums
from tallgrass.store.arrays import ArraySpec, Index
from tallgrass.store.checkpoints import prepare_to_save
from tallgrass.store.job import OwnedJob, markers_of
from tallgrass.store.stored_array import StoredArray

# For each array, a chunk's checksum; or where nothing is stored, the chunk itself.
Written = Sequence[Any]


class ChunkWriter(NamedTuple):
    """What a task writes through."""

    arrays: list[StoredArray]
    markers: str

    def write(self, unit: str, place: Index, chunks: Sequence[NDArray[Any]]) -> Written:
        """`place` is the chunks' position along their first axes."""
        if not self.arrays:
            return chunks
        prepare_to_save()
        sums = [
            array.write_chunk(index_of(array.spec, place), chunk)
            for array, chunk in zip(self.arrays, chunks, strict=True)
        ]
        self.arrays[0].folder.mark(f"{self.markers}/{_marker(unit, sums)}")
        return sums


class ArrayWriter:
    """The driver's side of arrays that are chunked alike along their first axes, while a step fills them."""

    def __init__(self, step: Step, specs: Sequence[ArraySpec], unit_of: Callable[[ArraySpec, Index], str]):
        """`unit_of(spec, index)` names the unit that a chunk of a finished array came from."""
        self._step, self._specs = step, specs
        self.chunks = ChunkWriter([], markers_of(step.checkpoints.prefix))
        self._markers, self._sums = set[str](), Checksums()
        if (job := step.job) is None:
            return
        writer, earlier = step.checkpoints.prefix, job.manifest
        self._markers = set(job.folder.names(self.chunks.markers))
        if all(spec.path in earlier.checksums and earlier.writers[spec.path] == writer for spec in specs):
            self._mark_published(job, unit_of)
        arrays = job.declare(specs, writer)
        self.chunks = self.chunks._replace(arrays=[array.part(()) for array in arrays])
        if earlier.arrays != job.manifest.arrays or not self._sums:
            self._sums = read_checksums(step, arrays)

    def find_committed(self, unit: str, place: Index) -> Written | None:
        """The checksums of the chunks at a place, if they are the ones that this unit wrote."""
        sums = [self._sums.get((spec.path, index_of(spec, place))) for spec in self._specs]
        return sums if _marker(unit, sums) in self._markers else None

    def finish(self, written: Mapping[Index, Written]) -> dict[str, ChunkedArray]:
        """The whole arrays, given what was written at each place."""
        job, arrays = self._step.job, {}
        for at, spec in enumerate(self._specs):
            chunks = {index_of(spec, place): each[at] for place, each in written.items()}
            arrays[spec.path] = ChunkedArray(spec, job.mark_whole(spec.path, chunks) if job else chunks)
        return arrays

    def _mark_published(self, job: OwnedJob, unit_of: Callable[[ArraySpec, Index], str]) -> None:
        """Chunks that the manifest has get markers, which stay true when the arrays grow."""
        arrays = [job.array(spec.path) for spec in self._specs]
        self._sums = read_checksums(self._step, arrays)
        for indices in zip(*(array.spec.indices() for array in arrays), strict=False):
            pairs = list(zip(arrays, indices, strict=True))
            sums = [self._sums[array.spec.path, index] for array, index in pairs]
            published = [
                array.sums.get(index, each) for (array, index), each in zip(pairs, sums, strict=True)
            ]
            marker = _marker(unit_of(arrays[0].spec, indices[0]), sums)
            if sums == published and marker and marker not in self._markers:
                job.folder.mark(f"{self.chunks.markers}/{marker}")
                self._markers.add(marker)


def write_chunks(
    step: Step, specs: Sequence[ArraySpec], items: Items, function: Callable[[Any], Sequence[NDArray[Any]]]
) -> dict[str, ChunkedArray]:
    """Fill arrays that are chunked by rows only. `function` of item i gives chunk i of each."""
    writer = ArrayWriter(step, specs, lambda spec, index: str(index[0]))
    count = specs[0].grid[0]
    written = {at: sums for at in range(count) if (sums := writer.find_committed(str(at), (at,)))}
    numbered = Items(count, lambda at: Task(None, _Numbered, at, items.item(at)), None, items.graph)
    missing = [at for at in range(count) if at not in written]
    written |= step.as_completed(partial(_write_chunk, function, writer.chunks), numbered, missing)
    return writer.finish({(at,): each for at, each in written.items()})


def index_of(spec: ArraySpec, place: Index) -> Index:
    return (*place, *[0] * (len(spec.shape) - len(place)))


class _Numbered(NamedTuple):
    number: int
    item: object


def _write_chunk(
    function: Callable[[Any], Sequence[NDArray[Any]]], writer: ChunkWriter, given: _Numbered
) -> Written:
    return writer.write(str(given.number), (given.number,), apply_checked(function, given.item))


def _marker(unit: str, sums: Sequence[object]) -> str:
    """Empty unless every chunk is sound."""
    is_sound = all(isinstance(each, int) for each in sums)
    return f"{unit}_{zlib.crc32(repr(list(sums)).encode()):08x}" if is_sound else ""
