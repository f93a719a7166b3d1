"""Delimited text files, stacked by rows. Opening reads their heads; rows come from the parsed parts."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tallgrass.data.files import FileSet
from tallgrass.data.options import TEXT_MARKS, Options
from tallgrass.data.source import (
    Column,
    ColumnRequest,
    Mapper,
    Origin,
    PartStore,
    RowLabels,
    Schema,
    Source,
    StagedSource,
    match_columns,
    overlaps,
)
from tallgrass.data.sources.columns import ColumnSource
from tallgrass.data.text.findings import describe_column, require_plain_na, settle_marks
from tallgrass.data.text.layout import TextLayout, find_layout
from tallgrass.data.text.lines import sort_lines
from tallgrass.data.text.parsing import Facts, Finding, Wanted, parse_head
from tallgrass.data.text.parts import FileWork, ParsedPart, parse_files, read_runs
from tallgrass.data.text.records import PART_BYTES, is_compressed
from tallgrass.data.text.totals import find_totals
from tallgrass.errors import InputError
from tallgrass.store.listing import Listing

# The column that is each file's first cell, whether or not that has a name.
_FIRST = -1
# A number with more digits after its mark is a measurement, and no code.
_MOST_CODE_DECIMALS = 4


class TextSource(StagedSource):
    def __init__(self, files: FileSet, options: Options) -> None:
        self.label, self.origin = (
            files.label,
            Origin(files.locator, files.listings, options, is_text=True, usual_marks=TEXT_MARKS),
        )
        self.layouts = [find_layout(path, options) for path in files.paths]
        first = self.layouts[0]
        self.orders = [
            match_columns(first.names, str(first.path), each.names, str(each.path)) for each in self.layouts
        ]
        self.labels = RowLabels(("",) * all(layout.labels for layout in self.layouts), self._read_index)

    @property
    def rows(self) -> int:  # type: ignore[override]
        return self.parse_here(ColumnRequest()).rows

    @cached_property
    def head(self) -> Facts:
        return parse_head(self.layouts[0]).facts

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        """By the head of the first file, so that the usual mistake is refused at once."""
        names, kinds = self.layouts[0].names, {"text": "text", "empty": "empty"}
        columns = [
            Column(kinds.get(each.kind, "number"), each.fault if each.kind == "text" else None)  # type: ignore[arg-type]
            for each in self.head.findings
        ]
        return Schema(len(names), vector=names == ("x0",), names=names, columns=columns)

    def outline(self) -> Source:
        sizes = []
        for layout, listing in zip(self.layouts, self.origin.listings, strict=True):
            # Text usually packs to a quarter.
            size = listing.size * (4 if is_compressed(layout.path) else 1)
            rows = round((size - layout.offset) * self.head.rows / max(1, self.layouts[0].head))
            sizes += [-(-rows // (parts := -(-size // PART_BYTES)))] * parts
        return ParsedSource(self, [], sizes, self.schema.columns or ())

    def parse(self, request: ColumnRequest, store: PartStore, mapper: Mapper) -> "ParsedSource":
        """What only all the parts show about a column has it parsed again."""
        columns, head = sorted(request.columns), dict(enumerate(self.head.findings))
        as_text = {at for at in request.ids if at in head and _may_be_codes(head[at])}
        if request.keeps_text:
            as_text |= {at for at in columns if at == _FIRST or head[at].kind in ("text", "long")}
        rounds = _Rounds(self, store, mapper)
        found = rounds.parse_rows(columns, as_text)
        by_file = [
            {at: each for at, each in _by_column(columns, file).items() if at in head}
            for file in rounds.files
        ]
        by_file[0] = {at: [head[at], *each] for at, each in by_file[0].items()}
        rounds.marks = settle_marks(self.layouts, by_file, self.head.findings)
        if any(rounds.marks):
            found = rounds.parse("marked", columns, as_text)
        names = self.layouts[0].names
        kinds = {at: describe_column(self.label, names[at], each) for at, each in found.items() if at in head}
        # Numbers have lost their spelling, which a column that turned out to be text needs.
        needed = {at for at, column in kinds.items() if column.fault or column.spelling}
        if request.keeps_text and not needed <= as_text:
            found = rounds.parse("as-text", columns, as_text | needed)
            kinds = {at: describe_column(self.label, names[at], found[at]) for at in kinds}
        paths = [part.listing.root for part, _ in rounds.parts]
        for at in (at for at, column in kinds.items() if column.kind == "text"):
            require_plain_na(self.origin.options, names[at], list(zip(paths, found[at], strict=True)))
        absent = f'{self.label}, column "{{}}": it was not in the table that the job was given.'
        described = [
            kinds.get(at) or Column("empty", absent.replace("{}", name)) for at, name in enumerate(names)
        ]
        sizes = [facts.rows for _, facts in rounds.parts]
        if not sum(sizes):
            described = [Column()] * len(names)
        parsed = ParsedSource(self, [part for part, _ in rounds.parts], sizes, described)
        parsed.layouts, parsed.totals = rounds.layouts, rounds.total_lines
        return parsed

    def find_skipped_lines(self) -> Iterator[tuple[str, int, str]]:
        """The file, the number and the kind of each line that is not a row."""
        parsed: Any = self.parse_here(ColumnRequest(frozenset(range(self.schema.width))))
        for layout, totals in zip(parsed.layouts, parsed.totals, strict=True):
            kinds = dict.fromkeys(range(1, layout.line), "heading")
            for _, first, data in read_runs(layout):
                lines = sort_lines(bytes(data), layout, first)
                empty = np.setdiff1d(
                    first + np.arange(lines.total), np.append(lines.numbers, lines.continued)
                )
                kinds |= dict.fromkeys(empty.tolist(), "empty") | dict.fromkeys(
                    lines.comments.tolist(), "comment"
                )
            kinds |= {totals: "totals"} if totals else {}
            yield from ((str(layout.path), *each) for each in sorted(kinds.items()))

    def _read_index(self) -> Any:
        import pandas as pd

        # With the numbers, which show a row of totals.
        columns = range(self.schema.width) if self.origin.options.totals else ()
        parsed: Any = self.parse_here(ColumnRequest(frozenset([_FIRST, *columns])))
        text = pa.chunked_array([part.load()[f"{_FIRST} text"] for part in parsed.parts], pa.large_string())
        is_whole = (
            not text.null_count and pc.all(pc.match_substring_regex(text, r"^(0|-?[1-9]\d{0,17})$")).as_py()
        )
        return pd.Index((text.cast(pa.int64()) if is_whole else text).to_numpy())


class _Rounds:
    """Each parses all the files. `parts` are those of the latest."""

    def __init__(self, source: TextSource, store: PartStore, mapper: Mapper) -> None:
        self._source, self._store, self._mapper = source, store, mapper
        self.layouts: list[TextLayout] = source.layouts
        self.total_lines: list[int | None] = [None] * len(self.layouts)
        self._totals: list[tuple[int, int] | None] = [None] * len(self.layouts)
        self.marks: list[dict[int, str]] = [{} for _ in self.layouts]
        self.files: list[list[tuple[ParsedPart, Facts]]] = []

    @property
    def parts(self) -> list[tuple[ParsedPart, Facts]]:
        return [each for file in self.files for each in file]

    def parse(self, name: str, columns: Sequence[int], as_text: set[int]) -> dict[int, list[Finding]]:
        """Gives each column's findings."""
        source, work = self._source, []
        likely = {at for at, each in enumerate(source.head.findings) if each.kind in ("number", "empty")}
        for number, (layout, order) in enumerate(zip(self.layouts, source.orders, strict=True)):
            fields = {at: 0 if at == _FIRST else layout.places[order[at]] for at in columns}
            wanted = Wanted(fields, frozenset(as_text), frozenset(likely), self.marks[number])
            part = ParsedPart(self._store, f"{name}-{number}", source.origin.listings[number])
            work.append(FileWork(layout, wanted, part, self._totals[number]))
        self.files = parse_files(work, self._mapper)
        return _by_column(columns, self.parts)

    def parse_rows(self, columns: Sequence[int], as_text: set[int]) -> dict[int, list[Finding]]:
        """The same, once it is known which lines are rows."""
        found = self.parse(name := "rows", columns, as_text)
        if any(facts.suspects for _, facts in self.parts):
            # What was taken for comments is rows, if the first column turns out to be text.
            if any(each.kind == "text" for each in self.parse("first", [_FIRST], set())[_FIRST]):
                self.layouts, name = (
                    [replace(each, begins_with_text=True) for each in self.layouts],
                    "all-rows",
                )
            found = self.parse(name, columns, as_text)
        for part, line in ((part, line) for part, facts in self.parts for line in facts.doubtful):
            raise InputError(
                f"{part.listing.root}, line {line}: it could be a comment, or a row whose first cell is no "
                'number. To read it, pass comment="" (--comment ""); if it is a comment, name its mark, as '
                'in comment="#".'
            )
        for number, (layout, parts) in enumerate(zip(self.layouts, self.files, strict=True)):
            if totals := find_totals(layout, [facts for _, facts in parts]):
                part = next(part for part, _ in reversed(parts) if part.first <= totals)
                self.total_lines[number], self._totals[number] = totals, (part.offset, totals - part.first)
        return self.parse(name, columns, as_text) if any(self._totals) else found


class ParsedSource(ColumnSource):
    layouts: list[TextLayout]
    # For each file, the line of a row of totals that is left out.
    totals: list[int | None]

    def __init__(
        self, text: TextSource, parts: Sequence[ParsedPart], sizes: Sequence[int], columns: Sequence[Column]
    ) -> None:
        self.label, self.origin, self.labels, self.parts = text.label, text.origin, text.labels, parts
        self.declare(text.layouts[0].names, columns, sizes)
        self._stored_as = {
            at: (f"{at} text", pa.large_string()) for at, each in enumerate(columns) if each.fault
        }

    def segment(self, index: int, whole: bool) -> object:
        return replace(self.parts[index], stored_as=self._stored_as)

    def as_ids(self) -> Source:
        other, columns = copy.copy(self), dict(enumerate(self.schema.columns or ()))
        whole = {at: (str(at), pa.int64()) for at, each in columns.items() if each.is_whole}
        spelled = {
            at: (f"{at} text", pa.int64() if each.spelling == "long" and each.is_whole else pa.large_string())
            for at, each in columns.items()
            if each.spelling
        }
        other._stored_as = self._stored_as | whole | spelled
        return other

    def files(self, start: int, stop: int) -> Sequence[Listing]:
        return list({self.parts[index].listing: None for index, _, _ in overlaps(self.edges, start, stop)})


def _by_column(columns: Sequence[int], parts: Sequence[tuple[ParsedPart, Facts]]) -> dict[int, list[Finding]]:
    return {at: [facts.findings[place] for _, facts in parts] for place, at in enumerate(columns)}


def _may_be_codes(head: Finding) -> bool:
    return head.digits is None or max(head.digits.decimals, default=0) <= _MOST_CODE_DECIMALS
