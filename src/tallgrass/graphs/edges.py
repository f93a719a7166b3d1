"""A block of edges, with its ids exact; the set of all ids; and the edges by their nodes' positions."""

from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tallgrass.data.block import Block
from tallgrass.data.coded import stored_columns
from tallgrass.data.lazy_rows import of_blocks
from tallgrass.data.source import EXACT_BELOW
from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.errors import InputError
from tallgrass.graphs.slips import warn_of_slips
from tallgrass.hashes import hash_json

# Whole numbers are marked in a table, and not sorted, if they span at most so many times their count.
_DENSE = 8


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


def read_edges(typed: bool, block: Block) -> Edges:
    """`typed` ids come from a text file, where 7 is a number but 007 is not."""
    if not block.count:
        return Edges(np.zeros(0, np.int64), np.zeros(0, np.int64), None)
    positions = None if block.chosen is None else np.flatnonzero(block.chosen)

    def where(piece: Any, column: int, row: int) -> str:
        return str(piece.where(row if positions is None else int(positions[row]), column))

    columns = [
        (values if positions is None else values.take(positions), partial(where, piece, at))
        for piece in block.pieces
        for at, values in enumerate(stored_columns(piece, block.stop - block.start))
    ]
    ends = [_ids(values, typed, name) for values, name in columns[:2]]
    if len(columns) == 2:
        return Edges(ends[0], ends[1], None)
    values, name = columns[2]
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


def block_ids(typed: bool, block: Block) -> Ids:
    return ids_of(*read_edges(typed, block)[:2])


def is_typed(table: Table) -> bool:
    """Also refuses weights that are not numbers."""
    for fault in filter(None, table.faults()[2:]):
        raise InputError(f"{fault} The third column holds the weights.")
    return table.parts[0].source.typed


def find_nodes(table: Table, reading: EdgeReading) -> Any:
    if reading.labels is not None:
        return reading.labels
    return labels_of(table, reduce(merge_ids, of_blocks(table, partial(block_ids, is_typed(table)))))


def labels_of(table: Table, ids: Ids) -> Any:
    if ids.text is not None and is_typed(table):
        warn_of_slips(table.label, ids.arrow())
    return ids.labels()


def _ids(values: Any, typed: bool, where: Any) -> Any:
    if not isinstance(values, np.ndarray):
        values = _from_arrow(values, typed, where)
    if not isinstance(values, np.ndarray):
        return values
    if values.dtype.kind == "f":
        for row in np.flatnonzero(~((values % 1 == 0) & (np.abs(values) < EXACT_BELOW)))[:1]:
            raise InputError(
                f"{where(int(row))}: {values[row]} is no id. Give whole numbers under 2^53, or text."
            )
    if values.dtype == np.uint64 and values.max() >= 2**63:
        return _as_text(values)
    return values.astype(np.int64, copy=False)


def _from_arrow(values: Any, typed: bool, where: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    values = values.combine_chunks()
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    if not is_number:
        values = pc.utf8_trim_whitespace(_as_text(values)) if typed else _as_text(values)
    missing = values.is_null() if is_number else pc.equal(values.fill_null(""), "")
    if missing.true_count:
        row = pc.index(missing, True).as_py()
        raise InputError(f"{where(row)}: the id is missing. Correct or remove the edge.")
    if is_number:
        return values.to_numpy()
    if typed and pc.all(pc.match_substring_regex(values, r"^(0|-?[1-9]\d{0,17})$")).as_py():
        return values.cast(pa.int64()).to_numpy()
    return values


def _as_text(values: Any) -> Any:
    import pyarrow as pa

    return (pa.array(values) if isinstance(values, np.ndarray) else values).cast(pa.large_string())
