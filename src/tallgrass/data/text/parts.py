"""A run of text that is parsed once, and kept as Arrow IPC for the passes that follow."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tallgrass.data.source import Mapper, PartStore
from tallgrass.data.text import records
from tallgrass.data.text.layout import TextLayout
from tallgrass.data.text.parsing import Facts, Wanted, find_line, parse
from tallgrass.data.text.records import is_compressed, lines_from, read_at, runs
from tallgrass.errors import InputError
from tallgrass.store.listing import ChangeCheck, Listing

# The offset, the first line and the size of a run. A guess has line 0, and may begin and end within lines.
Span = tuple[int, int, int]
# A task parses up to so many runs.
_RUNS_AT_ONCE, _WANTED_TASKS = 4, 64


@dataclass(frozen=True)
class ParsedPart:
    """Some rows of the file of a `listing`, from byte `offset` and line `first` on, under a name in a store.

    `stored_as` has the name and the type of each column that is not read as plain numbers.
    """

    store: PartStore
    name: str
    listing: Listing
    offset: int = 0
    first: int = 0
    stored_as: Mapping[int, tuple[str, Any]] | None = None

    def batches(self, start: int, stop: int, columns: Sequence[int]) -> Iterator[list[Any]]:
        batch, others = self.load()[start:stop], self.stored_as or {}
        yield [_convert(batch, *others[at]) if at in others else batch[str(at)] for at in columns]

    def locate(self, row: int) -> str:
        return f"{self.listing.root}, line {self.first + find_line(self.load(), row)}"

    def load(self) -> Any:
        _, stream = self.store.parts.load(self.name, copy=False)
        return pa.ipc.open_stream(pa.py_buffer(stream)).read_next_batch()


class FileWork(NamedTuple):
    """What to parse of a file, whose parts go under the name of `part` and their offsets.

    `totals` has the offset of the part with a row of totals, and its line in there.
    """

    layout: TextLayout
    wanted: Wanted
    part: ParsedPart
    totals: tuple[int, int] | None = None

    @property
    def can_seek(self) -> bool:
        return not is_compressed(self.layout.path) and not self.layout.options.encoding


def parse_files(files: Sequence[FileWork], mapper: Mapper) -> list[list[tuple[ParsedPart, Facts]]]:
    """The parts of each."""
    if all(file.layout.has_plain_lines and isinstance(file.layout.path, Path) for file in files):
        # The guess that every line end is the end of a record spares a scan. A cut within a quoted cell is
        # an error too, and only a scan tells the line of a true one.
        step = records.PART_BYTES
        starts = (range(file.layout.offset, file.part.listing.size, step) for file in files)
        with suppress(InputError):
            return _parse_spans(files, [[(at, 0, step) for at in each] for each in starts], "guess", mapper)
    spans = mapper("scan", _scan, [(file.layout, file.part.listing, file.can_seek) for file in files])
    return _parse_spans(files, spans, "scan", mapper)


def read_runs(layout: TextLayout) -> Iterator[tuple[int, int, Any]]:
    return runs(layout.path, layout.options.encoding, layout.delimiter, layout.offset, layout.line)


def _convert(batch: Any, name: str, kind: Any) -> Any:
    """A missing number is stored as NaN."""
    column = batch[name]
    is_numbers = column.type == pa.float64()
    return (pa.array(column.to_numpy(), from_pandas=True) if is_numbers else column).cast(kind)


def _parse_spans(
    files: Sequence[FileWork], spans: Sequence[Sequence[Span]], cut: str, mapper: Mapper
) -> list[list[tuple[ParsedPart, Facts]]]:
    size = max(1, min(_RUNS_AT_ONCE, sum(map(len, spans)) // _WANTED_TASKS))
    items: list[tuple[int, FileWork, Sequence[Span] | None]] = []
    for number, (file, some) in enumerate(zip(files, spans, strict=True)):
        name = f"{file.part.name}-{cut if file.can_seek else 'all'}"
        groups = [some[at : at + size] for at in range(0, len(some), size)] if file.can_seek else [None]
        items += [(number, file._replace(part=replace(file.part, name=name)), each) for each in groups]
    parts: list[list[tuple[ParsedPart, Facts]]] = [[] for _ in files]
    lines = [file.layout.line for file in files]
    for (number, file, _), found in zip(items, mapper("parse", _store_parts, items), strict=True):
        for name, offset, facts in found:
            part = replace(file.part, name=name, offset=offset, first=lines[number])
            parts[number].append((part, facts.place(file.layout.path, part.first)))
            lines[number] += facts.lines
    return parts


def _scan(file: tuple[TextLayout, Listing, bool]) -> list[Span]:
    layout, listing, can_seek = file
    watch = ChangeCheck([listing])
    found: list[Span] = [
        (offset, line, len(data)) for offset, line, data in (read_runs(layout) if can_seek else ())
    ]
    watch.check()
    return found


def _store_parts(item: tuple[int, FileWork, Sequence[Span] | None]) -> list[tuple[str, int, Facts]]:
    """Write those that are not there yet. One that a power cut has spoilt fails its checksum."""
    _, (layout, wanted, part, totals), spans = item
    found, watch = [], ChangeCheck([part.listing])
    for offset, line, run in read_runs(layout) if spans is None else spans:
        left_out = totals[1] if totals and totals[0] == offset else None
        name = f"{part.name}-{offset}" + "-less-totals" * (left_out is not None)
        if (stored := part.store.parts.get(name)) is None:
            if not line:
                data = lines_from(layout.path, offset, run, layout.offset)
            else:
                data = read_at(layout.path, None, offset, run) if isinstance(run, int) else bytes(run)
            if not data:
                continue
            facts, batch = parse(data, layout, line, wanted, left_out)
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
                writer.write_batch(batch)
            watch.check()
            part.store.parts.save(
                name, stored := (facts, np.frombuffer(sink.getvalue(), np.uint8)), synced=False
            )
        found.append((name, offset, stored[0]))
    return found
