"""Results as plain text tables."""

import textwrap
from collections.abc import Sequence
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


def _aligned(table: TextTable) -> str:
    rows = [*([table.header] if table.header else []), *table.rows[: None if table.whole else _MOST_ROWS]]
    cells = [[_cell(value) for value in row] for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ["  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in cells]
    if len(table.rows) > _MOST_ROWS and not table.whole:
        lines.append(f"  ... and {len(table.rows) - _MOST_ROWS:,} more")
    return "\n".join(lines)


def _cell(value: object) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.6g}"
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return f"{value:,}"
    text = str(value)
    # A user's name must not steer the terminal.
    return text if text.isprintable() else repr(text)
