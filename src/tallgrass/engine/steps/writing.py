"""The one way in which steps fill arrays. A unit of work writes a chunk of each, and then a receipt.

A receipt names the unit and its chunks' checksums. Chunks count as finished only if a receipt or the manifest
vouches for them, so that none is ever taken from another job.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tallgrass.engine.chunked import ChunkedArray
from tallgrass.engine.executors.executor import StepGraph
from tallgrass.engine.steps.audit import Checksums, checksums
from tallgrass.engine.steps.fold import held
from tallgrass.engine.steps.step import Items, Step
from tallgrass.identity.identify import digest_of_data
from tallgrass.store.arrays import ArraySpec, Index
from tallgrass.store.job import receipts_of
from tallgrass.store.stored_array import StoredArray

# For each array, a chunk's checksum; or where nothing is stored, the chunk itself.
Written = Sequence[Any]


class Target(NamedTuple):
    """What a task writes through."""

    arrays: list[StoredArray]
    receipts: str

    def put(self, unit: str, place: Index, chunks: Sequence[NDArray[Any]]) -> Written:
        """`place` is the chunks' position along their first axes."""
        if not self.arrays:
            return chunks
        sums = [
            array.write_chunk(index_of(array.spec, place), chunk)
            for array, chunk in zip(self.arrays, chunks, strict=True)
        ]
        self.arrays[0].folder.mark(f"{self.receipts}/{_receipt(unit, sums)}")
        return sums


class Writing:
    """Arrays that are chunked alike along their first axes, while a step fills them."""

    def __init__(self, step: Step, specs: Sequence[ArraySpec], unit_of: Callable[[ArraySpec, Index], str]):
        """`unit_of(spec, index)` names the unit that a chunk of a finished array came from."""
        self._step, self._specs, job = step, specs, step.job
        self.target = Target([], receipts_of(step.checkpoints.prefix))
        self._receipts, self._found = set[str](), Checksums()
        if job is None:
            return
        writer, earlier = step.checkpoints.prefix, job.manifest
        self._receipts = set(job.folder.names(self.target.receipts))
        if all(spec.path in earlier.checksums and earlier.writers[spec.path] == writer for spec in specs):
            self._receipt_finished(unit_of)
        arrays = job.declare(specs, writer)
        self.target = self.target._replace(arrays=[array.part(()) for array in arrays])
        self._found = (
            self._found if earlier.arrays == job.manifest.arrays and self._found else checksums(step, arrays)
        )

    def finished(self, unit: str, place: Index) -> Written | None:
        """The checksums of the chunks at a place, if they are the ones that this unit wrote."""
        sums = [self._found.get((spec.path, index_of(spec, place))) for spec in self._specs]
        return sums if _receipt(unit, sums) in self._receipts else None

    def arrays(self, written: Mapping[Index, Written]) -> list[ChunkedArray]:
        """The whole arrays, given what was written at each place."""
        job, arrays = self._step.job, []
        for at, spec in enumerate(self._specs):
            chunks = {index_of(spec, place): each[at] for place, each in written.items()}
            arrays.append(ChunkedArray(spec, job.vouch(spec.path, chunks) if job else chunks))
        return arrays

    def _receipt_finished(self, unit_of: Callable[[ArraySpec, Index], str]) -> None:
        """What the manifest vouches for gets receipts, which stay true when the arrays grow."""
        job = self._step.job
        assert job is not None
        arrays = [job.array(spec.path) for spec in self._specs]
        self._found = checksums(self._step, arrays)
        first = arrays[0].spec
        for indices in zip(*(array.spec.indices() for array in arrays), strict=False):
            pairs = list(zip(arrays, indices, strict=True))
            sums = [self._found[array.spec.path, index] for array, index in pairs]
            if all(
                each == array.sums.get(index, each) for each, (array, index) in zip(sums, pairs, strict=True)
            ):
                receipt = _receipt(unit_of(first, indices[0]), sums)
                if receipt and receipt not in self._receipts:
                    job.folder.mark(f"{self.target.receipts}/{receipt}")
                    self._receipts.add(receipt)


def write_chunks(
    step: Step, specs: Sequence[ArraySpec], items: Items, function: Callable[[Any], Sequence[NDArray[Any]]]
) -> list[ChunkedArray]:
    """Fill arrays that are chunked by rows only. `function` of item i gives chunk i of each."""
    writing = Writing(step, specs, lambda spec, index: str(index[0]))
    found = {(at,): writing.finished(str(at), (at,)) for at in range(specs[0].grid[0])}
    written = {place: each for place, each in found.items() if each is not None}
    if step.probing and written:
        (first,) = min(written)
        one = replace(items, count=1, item=lambda _: items.item(first))
        (chunks,) = step.each(one, held, function)
        stored = [array.part(()).peek(index_of(array.spec, (first,))) for array in writing.target.arrays]
        step.require_same(*(digest_of_data(list(map(_plain, each))) for each in (chunks, stored)))
    missing = [place for place in found if place not in written]
    graph = StepGraph(step.name, items.graph() if missing else None)
    shared = graph.operand((function, writing.target))
    wanted = [graph.add(step.name, _write, shared, at, items.item(at)) for (at,) in missing]
    return writing.arrays(written | dict(zip(missing, step.compute(graph, wanted, len(found)), strict=True)))


def index_of(spec: ArraySpec, place: Index) -> Index:
    return (*place, *[0] * (len(spec.shape) - len(place)))


def _write(shared: tuple[Callable[[Any], Sequence[NDArray[Any]]], Target], at: int, item: object) -> Written:
    function, target = shared
    return target.put(str(at), (at,), held(function, item))


def _receipt(unit: str, sums: Sequence[object]) -> str:
    """Empty unless every chunk is sound."""
    is_sound = all(isinstance(each, int) for each in sums)
    return f"{unit}_{zlib.crc32(repr(list(sums)).encode()):08x}" if is_sound else ""


def _plain(chunk: NDArray[Any]) -> NDArray[Any]:
    return chunk if chunk.dtype.hasobject else np.asarray(chunk, float)
