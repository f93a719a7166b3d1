"""The entries of a map, from the many batches that computed them into the few chunks of one array."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tallgrass.batch.mapped import Mapped
from tallgrass.engine.arrays import write_chunks
from tallgrass.engine.chunked import ChunkedArray, Chunks, Region
from tallgrass.engine.run import Run
from tallgrass.engine.steps.audit import checksums
from tallgrass.engine.steps.map import stored_batch
from tallgrass.engine.steps.step import Step, items_of
from tallgrass.store.arrays import ArraySpec
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.stored_array import StoredArray

_PATH = "entries"
_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES, _WANTED_CHUNKS = 1 << 22, 1 << 26, 256


class InBatch(NamedTuple):
    batch: str
    position: int
    size: int
    checksum: int


class Published(NamedTuple):
    """An entry of the result that is being added to."""

    start: int
    size: int


Entry = InBatch | Published | bytes


class _Span(NamedTuple):
    """It is `size` bytes of the entries, after the first `skip`. `earlier` spans those that are published."""

    entries: Sequence[Entry]
    skip: int
    size: int
    earlier: Region | None


def in_batch(entry: bytes) -> tuple[int, int]:
    """All that the driver learns of an entry that is stored."""
    return len(entry), zlib.crc32(entry)


def sound_entries(step: Step, earlier: Mapped) -> dict[int, Published]:
    """Those of the items that succeeded, but for any in a damaged chunk."""
    array, size = earlier._entries.chunks, earlier._entries.spec.chunks[0]
    assert isinstance(array, StoredArray)
    found = checksums(step, [array])
    bad = np.cumsum([0, *(found[_PATH, index] != array.sums[index] for index in array.spec.indices())])
    starts = earlier._ends - np.diff(earlier._ends, prepend=0)
    sound = ~earlier._failed & (bad[-(-earlier._ends // size)] == bad[starts // size])
    spans = zip(starts[sound].tolist(), (earlier._ends - starts)[sound].tolist(), strict=True)
    return dict(zip(np.flatnonzero(sound).tolist(), map(Published._make, spans), strict=True))


def gathered(
    run: Run, step: Step, entries: Sequence[Entry], earlier: Mapped | None
) -> tuple[ChunkedArray, NDArray[np.int64]]:
    """The array, and where each entry ends in it. `step` is the one whose batches they are in."""
    sizes = np.array([len(each) if isinstance(each, bytes) else each.size for each in entries], np.int64)
    ends, total = np.cumsum(sizes), int(sizes.sum())
    # No smaller than an entry, whose batch would be read again for each chunk.
    most = max(min(total // _WANTED_CHUNKS, _MOST_CHUNK_BYTES), _LEAST_CHUNK_BYTES, int(sizes.max(initial=0)))
    size = max(1, -(-total // max(1, -(-total // most))))
    spec = ArraySpec(_PATH, (total,), (size,), "uint8", ("byte",))
    chunks = []
    for start in range(0, total, size):
        first, last = np.searchsorted(ends, [start, min(start + size, total) - 1], "right").tolist()
        some = entries[first : last + 1]
        old = [each for each in some if isinstance(each, Published)]
        span = earlier._entries.region((slice(old[0].start, sum(old[-1])),)) if old and earlier else None
        chunks.append(_Span(some, start - int(ends[first] - sizes[first]), min(size, total - start), span))
    if step.job is None:
        held: Chunks = {(at,): _bytes_of(step.checkpoints, chunk)[0] for at, chunk in enumerate(chunks)}
        return ChunkedArray(spec, held), ends
    stamps = [zlib.crc32(each) if isinstance(each, bytes) else each[-1] for each in entries]
    items = replace(items_of(chunks), plan=zlib.crc32(np.array([stamps, sizes]).tobytes()))
    return write_chunks(run, "gather", [spec], items, partial(_bytes_of, step.checkpoints))[_PATH], ends


def _bytes_of(batches: Checkpoints, chunk: _Span) -> list[NDArray[np.uint8]]:
    names = {each.batch for each in chunk.entries if isinstance(each, InBatch)}
    stored = {(name, position): value for name in names for position, _, value in stored_batch(batches, name)}
    old, first = (chunk.earlier.read().tobytes(), chunk.earlier.box[0].start) if chunk.earlier else (b"", 0)

    def read(entry: Entry) -> bytes:
        if isinstance(entry, Published):
            return old[entry.start - first : entry.start - first + entry.size]
        return entry if isinstance(entry, bytes) else stored[entry[:2]]

    return [np.frombuffer(b"".join(map(read, chunk.entries)), np.uint8, chunk.size, chunk.skip)]
