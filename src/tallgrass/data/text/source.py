"""Delimited text files, stacked by rows. Opening reads their heads; rows come from the parsed parts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tallgrass.data.coded import folded
from tallgrass.data.files import FileSet
from tallgrass.data.options import Options
from tallgrass.data.source import Columns, NamedSource, Source, matched_columns
from tallgrass.data.sources.columns import ColumnSource, overlaps
from tallgrass.data.staging import Guess, Mapper, PartStore, StagedSource
from tallgrass.data.text.doubts import doubts_about
from tallgrass.data.text.layout import TextLayout, find_layout
from tallgrass.data.text.parsing import Facts, Finding, Parsed, Wanted, parse_head
from tallgrass.data.text.parts import Order, ParsedPart, guessed_parts, parsed_files
from tallgrass.data.text.records import COMPRESSED, PART_BYTES
from tallgrass.errors import InputError
from tallgrass.store.listing import Listing

# The column that is each file's first cell, whether or not that has a name.
_FIRST = -1
# For each file, its parts.
_Files = list[list[tuple[ParsedPart, Facts]]]


class TextSource(NamedSource, StagedSource):
    def __init__(self, files: FileSet, options: Options) -> None:
        self.label, self.locator, self.listings = files.label, files.locator, files.listings
        self.options, self._files = options, files
        self._layouts = [find_layout(path, options) for path in files.paths]
        first = self._layouts[0]
        self.names, self.width = first.names, len(first.names)
        self.vector = self.names == ("x0",)
        self.index_names = ("",) * all(layout.labels for layout in self._layouts)
        self._orders = [
            matched_columns(self.names, str(first.path), layout.names, str(layout.path))
            for layout in self._layouts
        ]

    @property
    def rows(self) -> int:  # type: ignore[override]
        return self.resolved(()).rows

    @cached_property
    def head(self) -> Parsed:
        return parse_head(self._layouts[0])

    @cached_property
    def faults(self) -> Mapping[int, str]:  # type: ignore[override]
        """Those that the head of the first file shows, so that the usual mistake is refused at once."""
        return {at: each.fault for at, each in enumerate(self.head.facts.findings) if each.kind == "text"}

    def index(self) -> Any:
        import pandas as pd

        parsed: Any = self.resolved([_FIRST])
        text = pa.chunked_array([part.load().column(_FIRST) for part in parsed.parts], pa.large_string())
        is_whole = pc.all(pc.match_substring_regex(text, r"^(0|-?[1-9]\d{0,17})$")).as_py()
        return pd.Index((text.cast(pa.int64()) if is_whole else text).to_numpy())

    def skipped_lines(self) -> list[tuple[str, int, str]]:
        parsed: Any = self.resolved(())
        lines = {
            str(each.path): [(line, "heading") for line in range(1, each.line)] for each in self._layouts
        }
        for part in parsed.parts:
            found = part.load().skipped.items()
            lines[str(part.listing.root)] += sorted(
                (part.first + int(line), kind) for kind, each in found for line in each
            )
        return [(path, *each) for path, some in lines.items() for each in some]

    def read_like(self, text: Sequence[str], decimal: str | None) -> Source:
        wanted = set(map(folded, text))
        places = {at for at, name in enumerate(self.names) if folded(name) in wanted} - self.faults.keys()
        options = self.options._replace(
            as_text=tuple(sorted({*self.options.as_text, *places})),
            decimal=self.options.decimal or (None if self._layouts[0].decimal else decimal),
        )
        return self if options == self.options else TextSource(self._files, options)

    def is_unknown(self, column: int) -> bool:
        return self.head.facts.findings[column].kind == "empty"

    def number_type(self, columns: Columns) -> np.dtype[Any]:
        return np.dtype(np.float64)

    def outline(self) -> Source:
        sizes = []
        for layout, listing in zip(self._layouts, self.listings, strict=True):
            # Text usually packs to a quarter.
            size = listing.size * (4 if layout.path.suffix.lower() in COMPRESSED else 1)
            rows = round((size - layout.offset) * self.head.facts.rows / max(1, self._layouts[0].head))
            sizes += [-(-rows // (parts := -(-size // PART_BYTES)))] * parts
        return ParsedSource(
            self, [], sizes, {at: Finding("text", fault) for at, fault in self.faults.items()}
        )

    def guess(self, columns: Sequence[int], shelf: PartStore, mapper: Mapper) -> Guess | None:
        if any(self.head.facts.findings[at].kind != "number" for at in columns):
            return None
        parts = guessed_parts(self._orders_of(self._layouts, "rows", columns, frozenset(), shelf), mapper)
        source = ParsedSource(self, parts, [part.rows for part in parts], {})

        def confirm() -> None:
            found = self.parse(columns, False, shelf, mapper, facts_only=True)
            if found.edges != source.edges or any(found.fault(at) or found.exact(at) for at in columns):
                raise InputError(f"{self.label} is not all rows of numbers.")
            source.doubts = found.doubts

        return Guess(source, confirm) if source.rows else None

    def parse(
        self,
        columns: Sequence[int],
        keep_text: bool,
        shelf: PartStore,
        mapper: Mapper,
        facts_only: bool = False,
    ) -> "ParsedSource":
        layouts = self._layouts

        def parsed(name: str, columns: Sequence[int], as_text: frozenset[int]) -> _Files:
            orders = self._orders_of(layouts, name, columns, as_text, shelf)
            return parsed_files([order._replace(facts_only=facts_only) for order in orders], mapper)

        as_text = frozenset({*self.faults, _FIRST} & {*columns} if keep_text else ())
        name, files = "rows", parsed("rows", columns, as_text)
        # What was taken for comments is rows, if the first column turns out to be text.
        if any(facts.suspects for facts in _facts(files)) and any(
            facts.findings[0].kind == "text" for facts in _facts(parsed("first", [_FIRST], frozenset()))
        ):
            layouts = [replace(each, begins_with_text=True) for each in layouts]
            files = parsed(name := "marked", columns, as_text)
        found = {
            at: [facts.findings[place] for facts in _facts(files)]
            for place, at in enumerate(columns)
            if at != _FIRST
        }
        self._require_one_mark({each.mark: at for at, some in found.items() for each in some if each.mark})
        findings = {at: self._overall(at, some) for at, some in found.items()}
        needed = frozenset(at for at, each in findings.items() if each.fault or each.kind == "long")
        if keep_text and not needed <= as_text:
            # Numbers have lost their spelling, which a column that turned out to be text needs.
            files = parsed(f"{name}-as-text", columns, needed | as_text)
        findings |= {
            at: Finding(
                "text", f'{self.label}, column "{name}": it was not in the table that the job was given.'
            )
            for at, name in enumerate(self.names)
            if at not in findings
        }
        stored = [part for file in files for part, _ in file]
        source = ParsedSource(self, stored, [facts.rows for facts in _facts(files)], findings)
        source.doubts = [
            doubt
            for layout, file in zip(layouts, files, strict=True)
            for doubt in doubts_about(layout, _facts([file]))
        ][:10]
        return source

    def _orders_of(
        self,
        layouts: Sequence[TextLayout],
        name: str,
        columns: Sequence[int],
        as_text: frozenset[int],
        shelf: PartStore,
    ) -> list[Order]:
        likely = (at for at, each in enumerate(self.head.facts.findings) if each.kind in ("number", "empty"))
        expected, orders = frozenset(likely).intersection(columns), []
        for number, (layout, order) in enumerate(zip(layouts, self._orders, strict=True)):
            fields = {at: 0 if at == _FIRST else layout.places[order[at]] for at in columns}
            part = ParsedPart(shelf, f"{name}-{number}", self.listings[number])
            orders.append(Order(layout, Wanted(fields, as_text, expected), part))
        return orders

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
                f'{self.label}, column "{name}": its commas could be decimal marks or stand between '
                "thousands. "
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
        self.options, self.index_names, self._text = text.options, text.index_names, text
        self.listings, self.parts, self._findings = text.listings, parts, findings
        faults = {at: finding.fault for at, finding in findings.items() if finding.fault and sum(sizes)}
        self.declare([pa.float64()] * text.width, faults, sizes)

    def segment(self, index: int, whole: bool) -> object:
        return self.parts[index]

    def is_unknown(self, column: int) -> bool:
        return not self.parts and self._text.is_unknown(column)

    def exact(self, column: int) -> bool:
        return column in self._findings and self._findings[column].kind == "long"

    def index(self) -> Any:
        return self._text.index()

    def watched(self, start: int, stop: int) -> Sequence[Listing]:
        return list({self.parts[index].listing: None for index, _, _ in overlaps(self.edges, start, stop)})


def _facts(files: _Files) -> list[Facts]:
    return [facts for file in files for _, facts in file]
