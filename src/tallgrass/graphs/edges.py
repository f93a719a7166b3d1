"""A block of edges, with its ids exact; the set of all ids; and the edges by their nodes' positions."""

from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tallgrass.data.block import Block
from tallgrass.data.lazy import compute_blocks
from tallgrass.data.source import EXACT_BELOW
from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.errors import InputError
from tallgrass.hashes import hash_json

# Whole numbers are marked in a table, and not sorted, if they span at most so many times their count.
_DENSE = 8
_REMEDY = "Correct the file or, if it is meant so, pass text_ids=True to read_graph (--text-ids)."


class EdgeReading(NamedTuple):
    """If `labels` names the nodes, the edges hold their positions. `mirror` adds each edge's reverse."""

    labels: Any
    mirror: bool

    def storable(self) -> "EdgeReading":
        """A job folder holds ids as numbers or as text."""
        if self.labels is None or self.labels.dtype != object:
            return self
        return self._replace(labels=np.array(list(map(str, self.labels)), object))

    def _description(self) -> object:
        return [self.mirror, None if self.labels is None else hash_json(list(map(str, self.labels.tolist())))]


class Edges(NamedTuple):
    """The ends are arrays of whole numbers, or Arrow arrays of text. Without `weights`, each weighs 1."""

    sources: Any
    targets: Any
    weights: NDArray[np.float64] | None


@record("graphs.Ids")
class Ids(NamedTuple):
    """Distinct and sorted: whole `numbers`, or else UTF-8 `text` that is cut at those offsets."""

    numbers: NDArray[np.int64]
    text: NDArray[np.uint8] | None = None

    def arrow(self) -> Any:
        import pyarrow as pa

        if self.text is None:
            return pa.array(self.numbers).cast(pa.large_string())
        return pa.LargeStringArray.from_buffers(
            len(self.numbers) - 1, pa.py_buffer(self.numbers), pa.py_buffer(self.text)
        )

    def labels(self) -> Any:
        return self.numbers if self.text is None else self.arrow().to_numpy(zero_copy_only=False)

    def places(self, edges: Edges) -> Edges:
        numbers = self.numbers
        kind = np.int32 if len(numbers) < 2**31 else np.int64
        if self.text is not None:
            import pyarrow as pa
            import pyarrow.compute as pc

            both = pa.chunked_array([_as_text(ends) for ends in edges[:2]])
            found = np.split(pc.index_in(both, self.arrow()).to_numpy(), 2)
        elif not len(numbers) or int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1:
            found = [ends - numbers[0] if len(numbers) and numbers[0] else ends for ends in edges[:2]]
        elif int(numbers[-1]) - int(numbers[0]) < _DENSE * len(numbers):
            table = np.empty(numbers[-1] - numbers[0] + 1, kind)
            table[numbers - numbers[0]] = np.arange(len(numbers))
            found = [table[ends - numbers[0]] for ends in edges[:2]]
        else:
            import pandas as pd

            found = list(map(pd.Index(numbers).get_indexer, edges[:2]))
        return Edges(found[0].astype(kind, copy=False), found[1].astype(kind, copy=False), edges.weights)


def read_edges(block: Block) -> Edges:
    if not block.count:
        return Edges(np.zeros(0, np.int64), np.zeros(0, np.int64), None)

    def locate(column: int, row: int) -> str:
        return block.locate(block.kept_rows()[row], column)

    columns = block.columns()
    ends = [_read_ids(columns[at], partial(locate, at)) for at in (0, 1)]
    if len(columns) == 2:
        return Edges(ends[0], ends[1], None)
    values, name = columns[2], partial(locate, 2)
    weights = np.asarray(values, float)
    for row in np.flatnonzero(~((weights >= 0) & (weights < np.inf)))[:1]:
        raise InputError(f"{name(int(row))}: a weight must be 0 or more, and finite, not {weights[row]:g}.")
    return Edges(ends[0], ends[1], weights)


def ids_of(*ends: Any) -> Ids:
    if all(isinstance(each, np.ndarray) for each in ends):
        ends = tuple(each for each in ends if len(each))
        low, high = (
            min((int(each.min()) for each in ends), default=0),
            max((int(each.max()) for each in ends), default=0),
        )
        if high - low > _DENSE * sum(map(len, ends)):
            ordered = np.sort(np.concatenate(ends))
            return Ids(ordered[np.append(True, ordered[1:] != ordered[:-1])])
        seen = np.zeros(high - low + 1, bool)
        for each in ends:
            seen[each - low if low else each] = True
        return Ids(np.flatnonzero(seen) + low)
    import pyarrow as pa

    text = pa.chunked_array(map(_as_text, ends)).unique().sort()
    offsets = np.frombuffer(text.buffers()[1], np.int64, len(text) + 1)
    return Ids(offsets, np.frombuffer(text.buffers()[2], np.uint8, offsets[-1]))


def merge_ids(*parts: Ids) -> Ids:
    return ids_of(*(each.numbers if each.text is None else each.arrow() for each in parts))


def block_ids(block: Block) -> Ids:
    return ids_of(*read_edges(block)[:2])


def require_weights(table: Table) -> Table:
    for fault in filter(None, table.faults()[2:]):
        raise InputError(f"{fault} The third column holds the weights.")
    return table


def find_nodes(table: Table, reading: EdgeReading) -> Any:
    if reading.labels is not None:
        return reading.labels
    return labels_of(table, reduce(merge_ids, compute_blocks(require_weights(table), block_ids)))


def labels_of(table: Table, ids: Ids) -> Any:
    origin = table.parts[0].source.origin
    if ids.text is not None and origin.is_text and not origin.options.as_text:
        require_no_typos(table.label, ids.arrow())
    return ids.labels()


def _read_ids(column: Any, locate: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    from tallgrass.data.arrow import compose_accents, decode_dictionary, to_text

    column = decode_dictionary(column)
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    column = column if is_number else to_text(column).combine_chunks()
    is_missing = column.is_null(nan_is_null=True) if is_number else pc.equal(column, "")
    if (row := pc.index(is_missing, True).as_py()) >= 0:
        raise InputError(f"{locate(row)}: the id is missing. Correct or remove the edge.")
    if not is_number:
        return compose_accents(column)
    values = column.to_numpy()
    if values.dtype.kind == "f":
        for row in np.flatnonzero(~((values % 1 == 0) & (np.abs(values) < EXACT_BELOW)))[:1]:
            raise InputError(
                f"{locate(int(row))}: {values[row]} is no id. Give whole numbers under 2^53, or text. "
                "For a file's ids as text, pass text_ids=True to read_graph (--text-ids)."
            )
    if values.dtype == np.uint64 and values.max(initial=0) >= 2**63:
        return _as_text(values)
    return values.astype(np.int64, copy=False)


def _as_text(values: Any) -> Any:
    import pyarrow as pa

    return (pa.array(values) if isinstance(values, np.ndarray) else values).cast(pa.large_string())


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
