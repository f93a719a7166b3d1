"""Results as tables, in plain text and in HTML."""

import textwrap
from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice
from typing import NamedTuple

import numpy as np

_MOST_ROWS = 60
# A browser takes some seconds over a table of so many.
MOST_CELLS = 200_000
_NOTE_WIDTH = 100


class TextTable(NamedTuple):
    header: Sequence[str] | None
    rows: Sequence[Sequence[object]]
    # Whether to show every row, as far as a browser can.
    whole: bool = False
    title: str = ""
    # The rows that it stands for, if it holds only the first.
    size: int = 0

    @classmethod
    def of_many(cls, header: Sequence[str], rows: Iterable[Sequence[object]], size: int) -> "TextTable":
        return cls(header, list(islice(rows, max(1, MOST_CELLS // len(header)))), size=size)

    @property
    def shown(self) -> Sequence[Sequence[object]]:
        return self.rows[: max(1, MOST_CELLS // len(self.header or "..")) if self.whole else _MOST_ROWS]


def render(title: str, tables: Sequence[TextTable], note: str | None) -> str:
    sections = [_aligned(table) for table in tables if table.rows]
    if note:
        sections.append("\n".join(textwrap.fill(line, _NOTE_WIDTH) for line in note.splitlines()))
    return f"{title}\n" + "\n\n".join(sections)


def render_html(title: str, tables: Sequence[TextTable], note: str | None) -> str:
    sections = [f"<p><strong>{escape(title)}</strong></p>"]
    for table in filter(lambda table: table.rows, tables):
        cells = [list(map(escape, row)) for row in _cells(table)]
        names = cells.pop(0) if table.header else []
        # A narrow page puts a row's cells under each other, each with its column's name.
        tags = (
            ["<td>", *(f'<td data-name="{name}">' for name in names[1:])]
            if names
            else ["<td>"] * len(cells[0])
        )
        lines = ["".join(f"<th>{name}</th>" for name in names)] if names else []
        lines += ["".join(f"{tag}{cell}</td>" for tag, cell in zip(tags, row, strict=True)) for row in cells]
        lines += [f"<td>{more}</td>" for more in _left_out(table)]
        caption = f"<caption>{escape(table.title)}</caption>" if table.title else ""
        sections.append(f"<table>{caption}{''.join(f'<tr>{line}</tr>' for line in lines)}</table>")
    return "".join(
        [*sections, *(f'<p role="alert">{escape(line)}</p>' for line in (note or "").splitlines())]
    )


def _cells(table: TextTable) -> list[list[str]]:
    rows = [*([table.header] if table.header else []), *table.shown]
    return [list(map(cell_text, row)) for row in rows]


def _left_out(table: TextTable) -> list[str]:
    more = max(table.size, len(table.rows)) - len(table.shown)
    return [f"... and {more:,} more{', which export writes' if table.whole else ''}"] if more else []


def _aligned(table: TextTable) -> str:
    cells = _cells(table)
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ["  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in cells]
    return "\n".join([*lines, *(f"  {more}" for more in _left_out(table))])


def cell_text(value: object) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.6g}"
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return f"{value:,}"
    text = str(value)
    # A user's name must not steer the terminal.
    return text if text.isprintable() else repr(text)
