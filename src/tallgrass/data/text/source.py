"""Delimited text files, stacked by rows. Opening reads their heads; rows come from the parsed parts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tallgrass.data.files import FileSet
from tallgrass.data.options import Options
from tallgrass.data.source import Columns, NamedSource, Source, matched_columns
from tallgrass.data.sources.columns import ColumnSource, overlaps
from tallgrass.data.staging import Mapper, Shelf, StagedSource
from tallgrass.data.text.layout import TextLayout, find_layout
from tallgrass.data.text.parts import Facts, Finding, Order, ParsedPart, fill, parse
from tallgrass.data.text.records import COMPRESSED, PART_BYTES, open_bytes, spans
from tallgrass.errors import InputError
from tallgrass.store.listing import Listing, Watch


class TextSource(NamedSource, StagedSource):
    def __init__(self, files: FileSet, options: Options) -> None:
        self.label, self.locator, self.options, self.listings = (
            files.label,
            files.locator,
            options,
            files.listings,
        )
        self._layouts = [find_layout(path, options) for path in files.paths]
        first = self._layouts[0]
        self.names, self.width = first.names, len(first.names)
        self.vector = self.names == ("x0",)
        self._orders = [
            matched_columns(self.names, str(first.path), layout.names, str(layout.path))
            for layout in self._layouts
        ]

    @property
    def rows(self) -> int:  # type: ignore[override]
        return self.resolved().rows

    @cached_property
    def faults(self) -> Mapping[int, str]:  # type: ignore[override]
        """Those that the head of the first file shows, so that the usual mistake is refused at once."""
        layout = self._layouts[0]
        with open_bytes(layout.path, self.options.encoding) as file:
            file.seek(layout.offset)
            _, facts = parse(
                file.read(layout.head), layout, layout.line, {at: at for at in range(self.width)}
            )
        return {at: finding.fault for at, finding in facts.findings.items() if finding.kind == "text"}

    def number_type(self, columns: Columns) -> np.dtype[Any]:
        return np.dtype(np.float64)

    def outline(self) -> Source:
        sizes = []
        for layout, listing in zip(self._layouts, self.listings, strict=True):
            # Text usually packs to a quarter.
            size = listing.size * (4 if layout.path.suffix.lower() in COMPRESSED else 1)
            rows = round((size - layout.offset) * len(layout.sample) / max(1, layout.head))
            sizes += [-(-rows // (parts := -(-size // PART_BYTES)))] * parts
        return ParsedSource(
            self, [], sizes, {at: Finding("text", fault) for at, fault in self.faults.items()}
        )

    def parse(self, columns: Sequence[int], keep_text: bool, shelf: Shelf, mapper: Mapper) -> Source:
        files = list(zip(self._layouts, self.listings, strict=True))
        cut = mapper("scan", _spans, files)

        def parts(as_text: frozenset[int], name: str) -> tuple[list[ParsedPart], list[Facts]]:
            batches: list[list[Order]] = []
            for number, ((layout, listing), order, found) in enumerate(
                zip(files, self._orders, cut, strict=True)
            ):
                places, orders = {at: order[at] for at in columns}, []
                for offset, size, line in found:
                    part = ParsedPart(shelf, f"{name}-{number}-{offset}", listing)
                    orders.append(
                        Order(replace(layout, sample=[]), offset, size, line, places, as_text, part)
                    )
                # A compressed file can only be read from its start.
                together = orders and (layout.path.suffix.lower() in COMPRESSED or self.options.encoding)
                batches.extend([orders] if together else [[each] for each in orders])
            facts = [each for some in mapper("parse", fill, batches) for each in some]
            return [order.part for batch in batches for order in batch], facts

        expected = frozenset(self.faults.keys() & columns if keep_text else ())
        stored, facts = parts(expected, "part")
        self._require_one_mark(
            {found.mark: at for each in facts for at, found in each.findings.items() if found.mark}
        )
        findings = {at: self._overall(at, [each.findings[at] for each in facts]) for at in columns}
        needed = frozenset(at for at, each in findings.items() if each.fault or each.kind == "long")
        if keep_text and not needed <= expected:
            # Numbers have lost their spelling, which a column that turned out to be text needs.
            stored, facts = parts(needed, "text")
        return ParsedSource(self, stored, [each.rows for each in facts], findings)

    def _overall(self, column: int, findings: Sequence[Finding]) -> Finding:
        """A column's type over all the parts. Only the result for a column of numbers has no fault."""
        kinds = {finding.kind for finding in findings} - {"empty"}
        if not kinds:
            return Finding(
                "empty", f'{self.label}, column "{self.names[column]}": there are no values in it.'
            )
        if kinds == {"truth"} or kinds <= {"number", "long"}:
            return Finding(min(kinds), "")
        culprit = "text" if "text" in kinds else "truth"
        return Finding("text", next(each.fault for each in findings if each.kind == culprit))

    def _require_one_mark(self, marks: Mapping[str, int]) -> None:
        """`marks` has a column in which each decimal mark was guessed."""
        if marks.keys() - {"."} and ("." in marks or "," not in marks):
            name = self.names[marks.get(",", marks.get("?", 0))]
            raise InputError(
                f'{self.label}, column "{name}": its commas could be decimal marks or stand '
                "between thousands. "
                'Name the decimal mark, with decimal="," or decimal="." (--decimal).'
            )


class ParsedSource(ColumnSource):
    typed = True

    def __init__(
        self,
        text: TextSource,
        parts: Sequence[ParsedPart],
        sizes: Sequence[int],
        findings: Mapping[int, Finding],
    ) -> None:
        self.label, self.locator, self.names = text.label, text.locator, text.names
        self.options = text.options
        self.listings, self._parts, self._findings = text.listings, parts, findings
        faults = {at: finding.fault for at, finding in findings.items() if finding.fault and sum(sizes)}
        self.declare([pa.float64()] * text.width, faults, sizes)

    def segment(self, index: int, whole: bool) -> object:
        return self._parts[index]

    def exact(self, column: int) -> bool:
        return self._findings[column].kind == "long"

    def watched(self, start: int, stop: int) -> Sequence[Listing]:
        return list({self._parts[index].listing: None for index, _, _ in overlaps(self.edges, start, stop)})


def _spans(file: tuple[TextLayout, Listing]) -> list[tuple[int, int, int]]:
    layout, watch = file[0], Watch(file[1:])
    found = list(spans(layout.path, layout.options.encoding, layout.delimiter, layout.offset, layout.line))
    watch.check()
    return found
