"""A run of text that is parsed once, and kept as a checkpoint for the passes that follow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from tallgrass.data.source import taken
from tallgrass.data.staging import Shelf
from tallgrass.data.text.layout import TextLayout
from tallgrass.data.text.parsing import Facts, Parsed, Wanted, parse
from tallgrass.data.text.records import read_at, runs
from tallgrass.store.listing import Listing, Watch
from tallgrass.store.packing import pack

# The offset, the first line and the size of a run.
Span = tuple[int, int, int]


@dataclass(frozen=True)
class ParsedPart:
    """Some rows of the file of a `listing`, under a name on a shelf."""

    shelf: Shelf
    name: str
    listing: Listing

    def batches(self, start: int, stop: int, columns: Sequence[int], text: bool) -> Iterator[list[Any]]:
        parsed = self.load()
        numbers = dict(zip(parsed.facts.numeric, parsed.numbers, strict=True))
        yield [(parsed.column(at) if text else pa.array(numbers[at]))[start:stop] for at in columns]

    def matrix(self, columns: Sequence[int]) -> Any:
        """These columns of numbers, with no copy if they are all that was parsed."""
        parsed = self.load()
        places = {at: place for place, at in enumerate(parsed.facts.numeric)}
        return taken(parsed.numbers.T, tuple(places[at] for at in columns))

    def where(self, row: int) -> str:
        return f"{self.listing.root}, line {self.load().lines[row]}"

    def load(self) -> Parsed:
        parsed: Parsed = self.shelf.parts.load(self.name, copy=False)
        return parsed


class Order(NamedTuple):
    """Parse one run of a file or, without a `span`, all of them. Each goes under the name and its offset."""

    layout: TextLayout
    wanted: Wanted
    span: Span | None
    part: ParsedPart

    def part_at(self, offset: int) -> ParsedPart:
        return ParsedPart(self.part.shelf, f"{self.part.name}-{offset}", self.part.listing)


def spans(file: tuple[TextLayout, Listing]) -> list[Span]:
    watch = Watch(file[1:])
    found = [(offset, line, len(data)) for offset, line, data in whole_file(file[0])]
    watch.check()
    return found


def fill(order: Order) -> list[tuple[int, Facts]]:
    """Write the parts that are not there yet. One that a power cut has spoilt fails its checksum."""
    found, watch, layout = [], Watch([order.part.listing]), order.layout
    for offset, line, run in whole_file(layout) if order.span is None else [order.span]:
        part = order.part_at(offset)
        if (parsed := part.shelf.parts.get(part.name)) is None:
            data = read_at(layout.path, None, offset, run) if isinstance(run, int) else bytes(run)
            parsed = parse(data, layout, line, order.wanted)
            watch.check()
            part.shelf.parts.write(part.name, pack(parsed), synced=False)
        found.append((offset, parsed.facts))
    return found


def whole_file(layout: TextLayout) -> Iterator[tuple[int, int, Any]]:
    return runs(layout.path, layout.options.encoding, layout.delimiter, layout.offset, layout.line)
