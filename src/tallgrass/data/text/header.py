"""Whether the first row of a table, or of a list of edges, has the names of the columns."""

import itertools
import re
from collections.abc import Sequence

from tallgrass.data.text.cells import is_number, is_value

ROLES = (r"(source|src|from|tail|start)", r"(target|dst|dest\w*|to|head|end)", r"(weights?|w|value|count)")
_NODE_NAME = re.compile(
    r"(?i)(\w*[_ ])?(id|node|vertex|user|follow\w+|cit\w+|origin|parent|child|sender|receiver"
    r"|recipient|caller|callee|ego|alter|protein|gene|author|actor|person)s?([_ ]?(id|[12ab]))?"
)


def is_header(cells: list[str], below: Sequence[list[str]], are_edges: bool = False) -> bool | None:
    """None if it could be either. Words are a table's names, but may be the ids of an edge."""
    if not cells[0] and (are_edges or cells[1:] == [str(at) for at in range(len(cells) - 1)]):
        return True  # Above row labels.
    if are_edges:
        return _is_header_of_edges(cells, below)
    if not any(is_number(cell) and cell[-1] not in "fFnNyY" for cell in cells):
        return True
    if is_text_over_numbers(cells, below) or (not is_value(cells[0]) and _has_years(cells, below)):
        return True
    return False if all(map(is_value, cells)) and not _looks_like_labels(cells, below) else None


def is_text_over_numbers(cells: list[str], below: Sequence[list[str]]) -> bool:
    return any(
        not is_value(cell) and any(is_number(row[at]) for row in below) for at, cell in enumerate(cells)
    )


def _is_header_of_edges(cells: list[str], below: Sequence[list[str]]) -> bool | None:
    ids = [cell for row in below for cell in row[:2]]
    if set(cells[:2]) & set(ids) or any(map(is_number, cells)):
        return False
    are_roles = (
        _NODE_NAME.fullmatch(cell.lstrip("#%")) or re.fullmatch(rf"(?i)[#%]?{role}_?(node)?_?(id)?", cell)
        for cell, role in zip(cells, ROLES[:2], strict=False)
    )
    if len(cells) > 2 or all(are_roles) or (ids and all(map(is_number, ids))):
        return True
    return None if ids else False


def _has_years(cells: list[str], below: Sequence[list[str]]) -> bool:
    """Whether its numbers are years in even steps, above values that mostly are no years."""
    places = [at for at, cell in enumerate(cells) if is_number(cell)]
    years, *values = (
        [bool(re.fullmatch(r"(1[6-9]|2[01])\d\d", row[at])) for at in places] for row in (cells, *below)
    )
    if not (all(years) and values) or 2 * sum(map(sum, values)) >= len(values) * len(places):
        return False
    steps = {abs(int(cells[a]) - int(cells[b])) for a, b in itertools.pairwise(places)}
    return steps == {1} or (len(steps) == 1 and len(places) > 2 and steps != {0})


def _looks_like_labels(cells: list[str], below: Sequence[list[str]]) -> bool:
    """Rising whole numbers, such as years or 0, 1, 2, where the rows below are not like that."""

    def rises(row: list[str]) -> bool:
        is_whole = all(cell.isdecimal() and len(cell) < 20 for cell in row)
        return is_whole and all(int(a) < int(b) for a, b in itertools.pairwise(row))

    if not rises(cells) or not below:
        return False
    if len(cells) > 2 and cells == [str(at) for at in range(len(cells))]:
        return True
    fractions = all(any("." in cell for cell in row) for row in below)
    years = len(cells) > 1 and all(1800 < int(cell) < 2200 for cell in cells)
    return (fractions and (len(cells) > 1 or cells == ["0"])) or (years and not all(map(rises, below)))
