"""Ids in a text file that may be slips of typing, each of which would make a node of its own."""

from typing import Any

from tallgrass.data.coded import folded
from tallgrass.errors import warn_of_input

_MOST_COMPARED = 200_000
_REMEDY = "Correct the file or, if it is meant so, pass the edges as a data frame."


def warn_of_slips(label: str, ids: Any) -> None:
    """`ids` is an Arrow array of distinct text."""
    import pyarrow.compute as pc

    is_number = pc.match_substring_regex(ids, r"^[+-]?\d+(\.\d*)?([eE][+-]?\d{1,2})?$")
    if 0 < 4 * is_number.false_count <= len(ids):
        odd = ids.filter(pc.invert(is_number))[0]
        warn_of_input(f'{label}: the id "{odd}" is taken for a node, though most ids are numbers. {_REMEDY}')
    if len(ids) > _MOST_COMPARED:
        return
    seen: dict[object, str] = {}
    for each, numeric in zip(ids.to_pylist(), is_number.to_pylist(), strict=True):
        # 7 and 007 may well differ, but not 7 and 7.0.
        is_whole = numeric and not each.lstrip("+-").isdigit() and float(each).is_integer()
        if (
            other := seen.setdefault(str(int(float(each))) if is_whole else folded(each).rstrip("."), each)
        ) != each:
            warn_of_input(f"{label}: the ids {other!a} and {each!a} are taken for two nodes. {_REMEDY}")
            return
