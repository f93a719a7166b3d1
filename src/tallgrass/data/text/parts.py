"""A run of text that is parsed once, and kept as a checkpoint for the passes that follow."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import pyarrow as pa

from tallgrass.data.staging import Mapper, PartStore
from tallgrass.data.text import records
from tallgrass.data.text.layout import TextLayout
from tallgrass.data.text.parsing import Facts, Parsed, Wanted, parse
from tallgrass.data.text.records import COMPRESSED, line_feeds, lines_from, read_at, runs
from tallgrass.errors import InputError
from tallgrass.store.listing import ChangeCheck, Listing

# The offset, the first line and the size of a run. A guess has line 0, and may begin and end within lines.
Span = tuple[int, int, int]
_FACTS = "-facts"


@dataclass(frozen=True)
class ParsedPart:
    """Some rows of the file of a `listing`, from line `first` on, under a name on a shelf."""

    shelf: PartStore
    name: str
    listing: Listing
    first: int = 0

    def batches(self, start: int, stop: int, columns: Sequence[int], text: bool) -> Iterator[list[Any]]:
        parsed = self.load()
        numbers = dict(zip(parsed.facts.numeric, parsed.numbers, strict=True))
        yield [(parsed.column(at) if text else pa.array(numbers[at]))[start:stop] for at in columns]

    def matrix(self, columns: Sequence[int]) -> Any:
        """These columns of numbers, with no copy if they are all that was parsed."""
        parsed = self.load()
        places = {at: place for place, at in enumerate(parsed.facts.numeric)}
        wanted = [places[at] for at in columns]
        return (parsed.numbers if wanted == list(range(len(places))) else parsed.numbers[wanted]).T

    def where(self, row: int) -> str:
        return f"{self.listing.root}, line {self.first + self.load().lines[row]}"

    def load(self) -> Parsed:
        parsed: Parsed = self.shelf.parts.load(self.name, copy=False)
        return parsed


class Order(NamedTuple):
    """What to parse of a file, whose parts go under the name of `part` and their offsets."""

    layout: TextLayout
    wanted: Wanted
    part: ParsedPart
    span: Span | None = None
    # Whether the rows have been used already.
    facts_only: bool = False

    @property
    def can_seek(self) -> bool:
        return self.layout.path.suffix.lower() not in COMPRESSED and not self.layout.options.encoding


@dataclass(frozen=True, kw_only=True)
class GuessedPart(ParsedPart):
    """So many rows of numbers, parsed by the task that uses them. Only a second reading stores them."""

    order: Order
    rows: int

    def load(self) -> Parsed:
        shelf = self.shelf.parts
        if (parsed := shelf.get(self.name)) is not None:
            return cast(Parsed, parsed)
        layout, (offset, _, size) = self.order.layout, cast(Span, self.order.span)
        watch = ChangeCheck([self.listing])
        fresh = parse(lines_from(layout.path, offset, size, layout.offset), layout, 0, self.order.wanted)
        watch.check()
        if fresh.facts.rows != self.rows or {each.kind for each in fresh.facts.findings} - {
            "number",
            "empty",
        }:
            raise InputError(f"{layout.path} is not all rows of numbers.")
        if shelf.get(self.name + _FACTS) is None:
            shelf.save(self.name + _FACTS, fresh.facts, synced=False)
        else:
            shelf.save(self.name, fresh, synced=False)
        return fresh


def guessed_parts(files: Sequence[Order], mapper: Mapper) -> list[GuessedPart]:
    """The parts that `parsed_files` would give if each line were a row. No parts where that is unlikely."""
    spans = _guessed_spans(files) if all(file.can_seek for file in files) else []
    orders = [(at, files[at]._replace(span=span)) for at, each in enumerate(spans) for span in each]
    counts = mapper("count", _count_lines, [each for _, each in orders]) if orders[1:] else []
    if not counts or None in counts:
        return []
    parts, lines = [], [file.layout.line for file in files]
    for (at, order), (total, rows) in zip(orders, counts, strict=True):
        if total:
            name = f"{order.part.name}-guess-{cast(Span, order.span)[0]}"
            parts.append(
                GuessedPart(order.part.shelf, name, order.part.listing, lines[at], order=order, rows=rows)
            )
            lines[at] += total
    return parts


def _guessed_spans(files: Sequence[Order]) -> list[list[Span]]:
    """A task is spared a scan by the guess that every line end is the end of a record."""
    if not all(file.layout.has_plain_lines and isinstance(file.layout.path, Path) for file in files):
        return []
    step = records.PART_BYTES
    return [
        [(at, 0, step) for at in range(file.layout.offset, file.part.listing.size, step)] for file in files
    ]


def _count_lines(order: Order) -> tuple[int, int] | None:
    """All, and those before any empty ones at the end. None if some may be comments."""
    layout, (offset, _, size) = order.layout, cast(Span, order.span)
    data = lines_from(layout.path, offset, size, layout.offset)
    if any(mark.encode()[:1] in data for mark in layout.comment_marks):
        return None
    total, tail = line_feeds(data) + (data[-1:] not in b"\n"), data[-256:]
    return total, total - len(tail[len(tail.rstrip()) :].splitlines()[1:])


def parsed_files(files: Sequence[Order], mapper: Mapper) -> list[list[tuple[ParsedPart, Facts]]]:
    """The parts of each."""
    if spans := _guessed_spans(files):
        # A cut within a quoted cell is an error too, and only a scan tells the line of a true one.
        with suppress(InputError):
            return _filled(files, spans, "guess", mapper)
    return _filled(
        files,
        mapper("scan", _spans, [(file.layout, file.part.listing, file.can_seek) for file in files]),
        "scan",
        mapper,
    )


def _filled(
    files: Sequence[Order], spans: Sequence[Sequence[Span]], cut: str, mapper: Mapper
) -> list[list[tuple[ParsedPart, Facts]]]:
    orders = [
        (
            number,
            file._replace(
                span=span, part=replace(file.part, name=f"{file.part.name}-{cut if span else 'all'}")
            ),
        )
        for number, file in enumerate(files)
        for span in (spans[number] if file.can_seek else [None])
    ]
    parts: list[list[tuple[ParsedPart, Facts]]] = [[] for _ in files]
    lines = [file.layout.line for file in files]
    for (number, order), found in zip(
        orders,
        mapper("confirm" if files[0].facts_only else "parse", _fill, [each for _, each in orders]),
        strict=True,
    ):
        for name, facts in found:
            part = replace(order.part, name=name, first=lines[number])
            parts[number].append((part, facts.placed(order.layout.path, part.first)))
            lines[number] += facts.lines
    return parts


def _spans(file: tuple[TextLayout, Listing, bool]) -> list[Span]:
    watch = ChangeCheck(file[1:2])
    found: list[Span] = [
        (offset, line, len(data)) for offset, line, data in (whole_file(file[0]) if file[2] else ())
    ]
    watch.check()
    return found


def _fill(order: Order) -> list[tuple[str, Facts]]:
    """Write the parts that are not there yet. One that a power cut has spoilt fails its checksum."""
    found, watch, layout, shelf = [], ChangeCheck([order.part.listing]), order.layout, order.part.shelf.parts
    for offset, line, run in whole_file(layout) if order.span is None else [order.span]:
        name = f"{order.part.name}-{offset}"
        if order.facts_only and (facts := shelf.get(name + _FACTS)):
            found.append((name, facts))
            continue
        if (parsed := shelf.get(name)) is None:
            if not line:
                data = lines_from(layout.path, offset, run, layout.offset)
            else:
                data = read_at(layout.path, None, offset, run) if isinstance(run, int) else bytes(run)
            if not data:
                continue
            parsed = parse(data, layout, line, order.wanted)
            watch.check()
            shelf.save(name, parsed, synced=False)
        found.append((name, parsed.facts))
    return found


def whole_file(layout: TextLayout) -> Iterator[tuple[int, int, Any]]:
    return runs(layout.path, layout.options.encoding, layout.delimiter, layout.offset, layout.line)
