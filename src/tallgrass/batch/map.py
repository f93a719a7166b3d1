"""A user's function of each of many items. A later call adds to the result of an earlier one."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from tallgrass.arguments import require_function, whole_number
from tallgrass.batch.mapped import Mapped
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Code, Cost, JobOptions, Plan, keys_of_items
from tallgrass.engine.results import ArraySpec, ChunkedArray, Region
from tallgrass.engine.run import Items, Map, MapFunction, Run, StoredValues
from tallgrass.engine.users.items import ItemFunction, label_of, list_items
from tallgrass.errors import OtherItems
from tallgrass.hashes import hash_json
from tallgrass.identity.accesses import fingerprint_named, paths_in, record_item
from tallgrass.identity.identify import survey
from tallgrass.store.records import packed
from tallgrass.store.values import ValueCodec

_MOST_KINDS = 256
_PATH = "entries"
_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES, _WANTED_CHUNKS = 1 << 22, 1 << 26, 256
# In a stored batch, an entry follows a digest of the files that its item names.
_DIGEST_BYTES = 8


@operation(grows=("items",))
def map(
    function: Callable[..., Any],
    items: Iterable[Any],
    seed: int | None = None,
    retries: int = 0,
    errors: Literal["raise", "keep"] = "raise",
    **job: Unpack[JobOptions],
) -> Plan[Mapped]:
    """Apply a function to each item. Calling again runs those that failed, are new, or name a changed file.

    Args:
        function: Takes an item, and with a seed a random generator too, and returns a value.
        items: Anything in an order: numbers, paths, dicts of settings.
        seed: Gives each item a generator that depends only on this and on the item's position.
        retries: How many more times to try an item that raises.
        errors: Once all the items have had their turn, "raise" raises the first error. With "keep", a failed
            item's value is None, and `failures` has its traceback.
    """
    require_function("function", function)
    given, retries = list_items(items), whole_number("retries", retries, 0)
    # A worker needs the functions and classes among the items too.
    kinds = list({id(each) if callable(each) else type(each): each for each in given}.values())
    code = {"function": function, "items": kinds[:_MOST_KINDS]}
    of_item = ItemFunction(function, seed, ("map",), ValueCodec(survey(code).classes, loaded=True))
    if job.get("out") is None:
        keys, work = (
            np.zeros(0, np.uint64),
            partial(_map_in_memory, of_item, retries, given, errors == "raise"),
        )
    else:
        keys = keys_of_items(given, with_code=job.get("version") is None)
        work = partial(_map_into_folder, of_item, retries, given, errors == "raise", keys)
    return Plan(
        work,
        arguments={"items": len(given), "retries": None, "errors": None},
        code=Code(code, identify=lambda: {"function": function}),
        cost=lambda: Cost(held=100 * len(given), files=8),
        is_complete=lambda earlier: bool(_find_current(earlier, keys, _digest_files_of(given)).all()),
    )


def _map_in_memory(
    of_item: ItemFunction, retries: int, items: Sequence[Any], raises: bool, run: Run
) -> Mapped:
    received, starts, sizes = bytearray(), np.zeros(len(items), np.int64), np.zeros(len(items), np.int64)

    def receive(entries: dict[int, bytes]) -> None:
        for position, entry in entries.items():
            starts[position], sizes[position] = len(received), len(entry)
            received.extend(entry)

    mapping = Map(run.begin_step("map"), MapFunction(partial(_make_entry, of_item), retries), items, receive)
    mapping.run()
    receive(_failed_entries(mapping, items, raises))
    ends, ordered = np.cumsum(sizes), bytearray(len(received))
    for start, size, end in zip(starts, sizes, ends, strict=True):
        ordered[end - size : end] = received[start : start + size]
    spec, values = _spec_of(sizes), np.frombuffer(ordered, np.uint8)
    array = ChunkedArray(spec, {index: values[spec.slices(index)] for index in spec.indices()})
    return Mapped(array, ends, np.zeros(0, np.uint64), ~mapping.is_done, None)


def _map_into_folder(
    of_item: ItemFunction,
    retries: int,
    items: Sequence[Any],
    raises: bool,
    keys: NDArray[np.uint64],
    run: Run,
) -> Mapped:
    count, files = len(items), _digest_files_of(items)
    sizes, checksums, files_read = np.zeros(count, np.int64), np.zeros(count, np.uint32), files.copy()

    def receive(summaries: dict[int, tuple[int, int, int]]) -> None:
        for position, summary in summaries.items():
            sizes[position], checksums[position], files_read[position] = summary

    step = run.begin_step("map")
    function = MapFunction(partial(_make_stored_entry, of_item), retries, _summarize_entry)
    mapping = Map(step, function, items, receive, keys, lambda at, summary: summary[2] == int(files[at]))
    is_reused, earlier = np.zeros(count, bool), run.previous_result()
    if earlier is not None:
        is_reused[: len(earlier)] = _find_current(earlier, keys, files) & _find_undamaged(run, earlier)
        is_reused &= ~mapping.is_done
        sizes[is_reused] = np.diff(earlier._ends, prepend=0)[is_reused[: len(earlier)]]
    is_known = mapping.is_done | is_reused
    for position in sorted(mapping.displaced):
        if position < count and not is_known[position]:
            raise _other_item(position)
    mapping.run(skipped=is_reused)
    failed = _failed_entries(mapping, items, raises)
    receive({at: (len(entry), zlib.crc32(entry), 0) for at, entry in failed.items()})
    if not mapping.displaced:
        run.spent.append(step.checkpoints)

    ends, spec = np.cumsum(sizes), _spec_of(sizes)

    def sources_of(chunk: int) -> _ChunkSources:
        (span,) = spec.slices((chunk,))
        first, last = np.searchsorted(ends, [span.start, span.stop - 1], "right").tolist()
        positions = np.arange(first, last + 1)
        old = positions[is_reused[positions]]
        return _ChunkSources(
            span,
            first,
            ends[first : last + 1],
            mapping.locate(positions),
            {at: entry for at, entry in failed.items() if first <= at <= last},
            _Published.of(earlier, old, sizes[old]) if len(old) else None,
        )

    stamp = [zlib.crc32(each.data) for each in (sizes, checksums, files_read)]
    array = run.write_chunks("gather", [spec], Items(spec.grid[0], sources_of, stamp), _gather)[_PATH]
    is_failed = ~(mapping.is_done | is_reused)
    return Mapped(array, ends, keys, is_failed, files_read if files_read.any() else None)


def _failed_entries(mapping: Map, items: Sequence[Any], raises: bool) -> dict[int, bytes]:
    if raises:
        mapping.raise_first_failure()
    return {
        at: packed((label_of(items[at]), each.traceback), ValueCodec())
        for at, each in mapping.failures.items()
    }


def _make_entry(of_item: ItemFunction, position: int, item: Any) -> bytes:
    """The item as a table would show it, and its value."""
    return packed((label_of(item), of_item(position, item)), of_item.values)


def _make_stored_entry(of_item: ItemFunction, position: int, item: Any) -> bytes:
    paths = paths_in(item)
    before = fingerprint_named(paths)
    with record_item(before) as accesses:
        entry = _make_entry(of_item, position, item)
    # A file that the item has written counts as it was left, and any other as it was found.
    inputs = accesses.without_outputs(before)
    files = {name: inputs.get(name, each) for name, each in fingerprint_named(paths).items()}
    return _digest_of(files).to_bytes(_DIGEST_BYTES, "little") + entry


def _summarize_entry(stored: bytes) -> tuple[int, int, int]:
    """All that the driver learns of it: its size, its checksum and the digest of its files."""
    return len(stored) - _DIGEST_BYTES, zlib.crc32(stored), int.from_bytes(stored[:_DIGEST_BYTES], "little")


def _digest_of(files: dict[str, str]) -> int:
    return int(hash_json(files)[:16], 16) if files else 0


def _digest_files_of(items: Sequence[Any]) -> NDArray[np.uint64]:
    if isinstance(items, range):
        return np.zeros(len(items), np.uint64)
    return np.fromiter(
        (_digest_of(fingerprint_named(paths_in(item))) for item in items), np.uint64, len(items)
    )


def _find_current(earlier: Mapped, keys: NDArray[np.uint64], files: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Which of its values stand. An item that failed may have been corrected; any other must be as it was."""
    count = len(earlier)
    for position in np.flatnonzero((keys[:count] != earlier._keys) & ~earlier._failed)[:1]:
        raise _other_item(int(position))
    is_current: NDArray[np.bool_] = files[:count] == (0 if earlier._files is None else earlier._files)
    return is_current & ~earlier._failed


def _find_undamaged(run: Run, earlier: Mapped) -> NDArray[np.bool_]:
    is_sound = np.ones(len(earlier), bool)
    for span in run.find_damaged_rows([earlier._entries]):
        first, last = np.searchsorted(earlier._ends, [span.start, span.stop - 1], "right")
        is_sound[first : last + 1] = False
    return is_sound


def _other_item(position: int) -> OtherItems:
    return OtherItems(
        f"Item {position:,} is not the one whose value is stored. Add new items at the end; or choose "
        "another folder, or replace the job with overwrite=True."
    )


def _spec_of(sizes: NDArray[np.int64]) -> ArraySpec:
    total = int(sizes.sum())
    # No smaller than an entry, whose batch would be read again for each chunk.
    most = max(min(total // _WANTED_CHUNKS, _MOST_CHUNK_BYTES), _LEAST_CHUNK_BYTES, int(sizes.max(initial=0)))
    chunks = max(1, -(-total // most))
    return ArraySpec(_PATH, (total,), (max(1, -(-total // chunks)),), "uint8", ("byte",))


class _Published(NamedTuple):
    """Some entries of the result that is being added to, with their starts and stops in the region."""

    region: Region
    positions: NDArray[np.intp]
    spans: NDArray[np.int64]

    @staticmethod
    def of(earlier: Mapped, positions: NDArray[np.intp], sizes: NDArray[np.int64]) -> "_Published":
        spans = np.column_stack([earlier._ends[positions] - sizes, earlier._ends[positions]])
        region = earlier._entries.region((slice(int(spans[0, 0]), int(spans[-1, 1])),))
        return _Published(region, positions, spans - spans[0, 0])


class _ChunkSources(NamedTuple):
    """A chunk is a `span` of the bytes. Its entries, from the `first` on, have these `ends`."""

    span: slice
    first: int
    ends: NDArray[np.int64]
    stored: StoredValues
    failed: dict[int, bytes]
    published: _Published | None


def _gather(sources: _ChunkSources) -> list[NDArray[np.uint8]]:
    chunk = bytearray(sources.span.stop - sources.span.start)

    def place(position: int, entry: bytes) -> None:
        end = int(sources.ends[position - sources.first]) - sources.span.start
        start = end - len(entry)
        chunk[max(start, 0) : end] = entry[max(-start, 0) : len(chunk) - start]

    for position, stored in sources.stored.read():
        place(position, stored[_DIGEST_BYTES:])
    for position, entry in sources.failed.items():
        place(position, entry)
    if sources.published is not None:
        old = sources.published.region.read().tobytes()
        for position, (start, stop) in zip(sources.published.positions, sources.published.spans, strict=True):
            place(position, old[start:stop])
    return [np.frombuffer(chunk, np.uint8)]
