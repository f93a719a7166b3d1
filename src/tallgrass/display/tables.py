"""Results as tables, in plain text and in HTML."""

import textwrap
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np

_MOST_ROWS = 60
_NOTE_WIDTH = 100


class TextTable(NamedTuple):
    header: Sequence[str] | None
    rows: Sequence[Sequence[object]]
    # Whether to show every row, however many.
    whole: bool = False


def render(title: str, tables: Sequence[TextTable], note: str | None) -> str:
    sections = [_aligned(table) for table in tables if table.rows]
    if note:
        sections.append("\n".join(textwrap.fill(line, _NOTE_WIDTH) for line in note.splitlines()))
    return f"{title}\n" + "\n\n".join(sections)


def render_html(title: str, tables: Sequence[TextTable], note: str | None) -> str:
    sections = [f"<p><strong>{escape(title)}</strong></p>"]
    for table in filter(lambda table: table.rows, tables):
        lines = [
            "".join(
                f"<{tag}>{escape(cell)}</{tag}>"
                for cell in row
                for tag in ["td" if at or not table.header else "th"]
            )
            for at, row in enumerate(_cells(table))
        ]
        lines += [f"<td>{more}</td>" for more in _left_out(table)]
        sections.append(f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>")
    return "".join(
        [*sections, *(f'<p role="alert">{escape(line)}</p>' for line in (note or "").splitlines())]
    )


def _cells(table: TextTable) -> list[list[str]]:
    rows = [*([table.header] if table.header else []), *table.rows[: None if table.whole else _MOST_ROWS]]
    return [list(map(cell_text, row)) for row in rows]


def _left_out(table: TextTable) -> list[str]:
    return [f"... and {len(table.rows) - _MOST_ROWS:,} more"] * (
        len(table.rows) > _MOST_ROWS and not table.whole
    )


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
