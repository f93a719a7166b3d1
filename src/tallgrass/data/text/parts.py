"""A run of records, parsed by Arrow and stored as a part: an Arrow file with a checksum."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tallgrass.data.staging import Shelf
from tallgrass.data.text.cells import Kind, judge
from tallgrass.data.text.layout import COMMENT_MARKS, TextLayout
from tallgrass.data.text.records import decoded, open_bytes, records, runaway_quote, single_spaced
from tallgrass.errors import InputError
from tallgrass.store.checksum import TRAILER_BYTES, DamagedError
from tallgrass.store.listing import Listing, Watch

_LINE = "line"
_HINTS = {
    r"[+-]?(\d+[.,])+\d+": " If it is one, name its decimal mark with decimal (--decimal).",
    r"[-+.\deE]+([\s;|]+[-+.\deE]+)+": " If it is several, name their delimiter (--delimiter).",
}


class Finding(NamedTuple):
    """What a part holds in a column and, unless that is numbers, the error for using it as numbers."""

    kind: Kind
    fault: str
    mark: str = ""


class Facts(NamedTuple):
    rows: int
    findings: dict[int, Finding]


@dataclass(frozen=True)
class ParsedPart:
    """Some rows of the file of a `listing`, under a name on a shelf."""

    shelf: Shelf
    name: str
    listing: Listing

    def batches(self, start: int, stop: int, columns: Sequence[int], text: bool) -> Iterator[list[Any]]:
        table = self._table()[start:stop]
        yield [table[f"{'text' if text else 'numbers'} {at}"] for at in columns]

    def where(self, row: int) -> str:
        return f"{self.listing.root}, line {self._table()[_LINE][row]}"

    def facts(self) -> Facts | None:
        """None where the part is absent or damaged."""
        with suppress(DamagedError):
            rows, findings = json.loads(self._table().schema.metadata[b"facts"])
            return Facts(rows, {int(at): Finding(*finding) for at, finding in findings.items()})
        return None

    def write(self, table: Any, facts: Facts) -> None:
        table = table.replace_schema_metadata({"facts": json.dumps(facts)})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        # One that a power cut spoils fails its checksum, and is parsed again.
        self.shelf.parts.write(self.name, [np.frombuffer(sink.getvalue(), np.uint8)], synced=False)

    def _table(self) -> Any:
        payload = np.frombuffer(self.shelf.parts.read(self.name), np.uint8)[:-TRAILER_BYTES]
        return pa.ipc.open_stream(pa.py_buffer(payload)).read_all()


class Order(NamedTuple):
    """Parse `size` bytes into a part. `columns` maps each wanted column to its place among the file's."""

    layout: TextLayout
    offset: int
    size: int
    line: int
    columns: dict[int, int]
    as_text: frozenset[int]
    part: ParsedPart


def fill(orders: Sequence[Order]) -> list[Facts]:
    """Write those parts of one file that are not there yet."""
    found, watch = [], Watch([orders[0].part.listing])
    with open_bytes(orders[0].layout.path, orders[0].layout.options.encoding) as file:
        for order in orders:
            facts = order.part.facts()
            if facts is None:
                file.seek(order.offset)
                table, facts = parse(
                    file.read(order.size), order.layout, order.line, order.columns, order.as_text
                )
                watch.check()
                order.part.write(table, facts)
            found.append(facts)
    return found


def parse(
    data: bytes, layout: TextLayout, line: int, columns: dict[int, int], as_text: frozenset[int] = frozenset()
) -> tuple[Any, Facts]:
    """Each column is kept as numbers if it can be, and as text if it is in `as_text`."""
    cells, lines = _split(data, layout, line)
    arrays, findings = {_LINE: pa.array(lines)}, {}
    for at, place in columns.items():
        column = cells[layout.places[place]]
        if at in layout.options.as_text:
            arrays[f"text {at}"], findings[at] = (
                column,
                Finding("text", f"{layout.names[place]} is read as text."),
            )
            continue
        kind, numbers, row, mark = judge(column, layout.decimal, layout.options.decimal is not None)
        fault = ""
        if kind in ("text", "truth"):
            value = column[row].as_py()
            hint = "".join(
                hint for pattern, hint in _HINTS.items() if re.fullmatch(pattern, value[:200].strip())
            )
            where = f'{layout.path}, line {lines[row]}, column "{layout.names[place]}"'
            fault = f"{where}: {json.dumps(value[:60], ensure_ascii=False)} is not a number.{hint}"
        findings[at] = Finding(kind, fault, mark)
        if numbers is not None:
            arrays[f"numbers {at}"] = numbers
        if at in as_text:
            arrays[f"text {at}"] = column
    return pa.table(arrays), Facts(len(lines), findings)


def _split(data: bytes, layout: TextLayout, line: int) -> tuple[list[Any], Any]:
    """The cells of each field as text, and the line of each row. Empty rows are left out."""
    path = layout.path
    if not data.isascii() or b"\0" in data:
        decoded(data, path, line)
    if not data.endswith((b"\n", b"\r")):
        data += b"\n"
    if layout.delimiter == " ":
        data = single_spaced(data)
    ends, through = records(data, layout.delimiter)
    lines = line + np.concatenate([[0], through])
    runaway = runaway_quote(data, layout.delimiter)
    if runaway is not None or not len(ends) or ends[-1] < len(data):
        opened = lines[-1] if runaway is None else line + runaway
        raise InputError(f"{path}, line {opened}: a quotation mark is never closed. Close it, or remove it.")
    blank, ragged = [], []

    def sort_out(row: Any) -> str:
        if row.text.strip(f' \t\x1a"{layout.delimiter}') and not row.text.lstrip(' "').startswith(
            COMMENT_MARKS
        ):
            ragged.append(row)
            return "error"
        blank.append(row.number - 1)
        return "skip"

    names = list(map(str, range(layout.fields)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=sort_out,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid as error:
        if not ragged:
            raise InputError(f"{path}, from line {line} on: {error}. Save the file again as CSV.") from error
        raise InputError(
            f"{path}, line {lines[ragged[0].number - 1]}: the row has {ragged[0].actual_columns} cells, "
            f"but the table has {layout.fields} columns. Correct or remove the line, and put quotation marks "
            f"around a value that holds {layout.delimiter!r}."
        ) from None
    lines = np.delete(lines[:-1], blank)
    empty = _empty_rows(table)
    if layout.fields == 1:  # There, "" is how a missing value is written.
        sizes = np.delete(np.diff(ends, prepend=0), blank)[empty]
        starts = np.delete(ends, blank)[empty] - sizes
        empty = empty[np.frombuffer(data, np.uint8)[starts] != ord('"')]
    if b"#" in data or b"%" in data:
        empty = np.union1d(empty, _comment_rows(table, layout))
    if len(empty):
        kept = np.delete(np.arange(len(lines)), empty)
        table, lines = table.take(kept), lines[kept]
    _refuse_unnamed(table, layout, lines)
    return [column.combine_chunks() for column in table.columns], lines


def _is_blank(cells: Any) -> Any:
    return pc.equal(pc.utf8_trim_whitespace(cells), "").to_numpy(zero_copy_only=False)


def _empty_rows(table: Any) -> Any:
    rows = np.flatnonzero(_is_blank(table[0]))
    for column in table.columns[1:]:
        if len(rows):
            rows = rows[_is_blank(column.take(rows))]
    return rows


def _comment_rows(table: Any, layout: TextLayout) -> Any:
    """Those with as many cells as the data. Where the first column is text, a value may begin so too."""
    pattern = r"^\s*[#%]([^Nn]|[Nn][^/Aa]|$)" if layout.numbered or layout.delimiter == " " else r"^[#%]( |$)"
    rows = np.flatnonzero(pc.match_substring_regex(table[0], pattern).to_numpy())
    for column in () if layout.numbered or layout.delimiter == " " else table.columns[1:]:
        rows = rows[_is_blank(column.take(rows))]
    return rows


def _refuse_unnamed(table: Any, layout: TextLayout, lines: Any) -> None:
    for at in sorted(set(range(layout.labels, layout.fields)) - set(layout.places)):
        if len(filled := np.flatnonzero(~_is_blank(table[at]))):
            raise InputError(
                f"{layout.path}, line {lines[filled[0]]}: column {at + 1} has a value, but no name in "
                f"the header on line {layout.line - 1}. Name it, or remove what stands above the header."
            )
