"""Ids in a text file that may be typos, each of which would make a node of its own."""

from typing import Any

from tallgrass.errors import InputError

_REMEDY = "Correct the file or, if it is meant so, pass text_ids=True to read_graph (--text-ids)."


def require_no_typos(label: str, ids: Any) -> None:
    """`ids` is an Arrow array of distinct text."""
    import pyarrow.compute as pc

    is_number = pc.match_substring_regex(ids, r"^[+-]?\d+(\.\d*)?([eE][+-]?\d{1,2})?$")
    if 0 < 4 * is_number.false_count <= len(ids):
        odd = ids.filter(pc.invert(is_number))[0]
        raise InputError(f'{label}: the id "{odd}" is a word, though most ids are numbers. {_REMEDY}')
    # 7 and 007 may well differ, but not 7 and 7.0.
    folded = pc.replace_substring_regex(
        pc.utf8_lower(pc.utf8_normalize(ids, "NFKD")), r"^(\d+)\.0+$|\.$", r"\1"
    )
    counts = folded.value_counts()
    for twice in counts.field("values").filter(pc.greater(counts.field("counts"), 1))[:1]:
        one, other, *_ = ids.filter(pc.equal(folded, twice)).to_pylist()
        raise InputError(f"{label}: the ids {one!a} and {other!a} could be one node or two. {_REMEDY}")
