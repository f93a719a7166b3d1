"""The groups of a table, in two passes: one counts their rows, and one sorts those into stored parts."""

import uuid
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.frames import FrameBlock, frame_blocks
from tallgrass.data.names import Part
from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.engine.run import Checkpoints, Columns, Items, Run, load_part
from tallgrass.errors import InputError, MissingValue
from tallgrass.mcmc.adapters.base import MASK, ModelOfData
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.each.datasets import Datasets, require_few

PART_BYTES = 1 << 25
_BLOCK_NUMBERS = 1 << 22
_EXAMPLE_ROWS = 24
# Text does not say which numbers are integers. Larger ones are no indices, and their powers would overflow.
_MOST_WHOLE = 1 << 12


class Grouping(NamedTuple):
    """A frame has the key first. `entries` gives each entry's column, or for a matrix its columns."""

    label: str
    by: str
    entries: dict[str, int | list[int]]

    def rows(self, frame: Any) -> tuple[Array, list[Array]]:
        columns = [_numbers(frame.iloc[:, at]) for at in range(1, frame.shape[1])]
        return self._keys(frame.iloc[:, 0]), columns

    def dataset(self, columns: list[Array]) -> dict[str, Array]:
        return {
            name: columns[at] if isinstance(at, int) else np.column_stack([columns[each] for each in at])
            for name, at in self.entries.items()
        }

    def _keys(self, column: Any) -> Array:
        for row in column.index[column.isna()][:1]:
            raise MissingValue(
                f'{self.label}, data row {row + 1:,}, column "{self.by}": the value is missing, so the row '
                'is in no group. To leave such rows out, pass missing="drop" (--missing drop).'
            )
        is_boxed = not isinstance(column.dtype, np.dtype) and column.dtype.kind != "M"
        keys = np.asarray(column.astype(object).infer_objects() if is_boxed else column)
        if keys.dtype.kind == "f" and np.abs(keys).max(initial=0) >= 2**53:
            raise InputError(
                f'{self.label}, column "{self.by}": its numbers are too long to tell apart. Store them as '
                "text."
            )
        if keys.dtype.kind == "M":
            return np.datetime_as_string(keys, "auto")
        if keys.dtype.kind == "O" and all(type(each) is int for each in keys):
            return keys.astype(np.int64)
        return keys.astype(str) if keys.dtype.kind == "O" else _whole_if_so(keys)


@record("mcmc.Census")
class Census(NamedTuple):
    """For each column: its kind, of "bif", and whether all its values are small whole numbers. `example` is
    some rows."""

    keys: Array
    sizes: Array
    kinds: str
    whole: Array
    example: list[Array]


def grouped(table: Table, by: str, family: ModelOfData) -> tuple[Table, Grouping]:
    """Only the key, and the columns that the model takes."""
    if not isinstance(by, str):
        raise InputError(f"by is the name of one column, not {by!r:.60}.")
    known, key = table.named, table.one_each([by]).columns[0]
    if family.takes is None:
        names = [name for name in table.columns if name != key]
    else:
        names = [
            name
            for name in (*family.takes, *[MASK] * family.has_mask)
            if name in family.needs or known.spelled(name) in known
        ]
    if not names and family.takes:
        known.places(family.takes[0])  # Raises, with the names that are near.
    if not names:
        raise InputError(f"The model takes no column of {table.label}. Name its parameters after them.")
    entries, width = dict[str, int | list[int]](), 0
    for name in names:
        count = len(known.elements(name))
        entries[name], width = list(range(width, width + count)) if count else width, width + (count or 1)
    family.require_set(names, table.label)
    ((source, place),) = known.places(by)
    chosen = replace(table, parts=(Part(source, (place,)), *table[names].parts), vector=False, text=True)
    return chosen.with_ids([0]), Grouping(table.label, key, entries)


def census_of(run: Run, table: Table, grouping: Grouping) -> Census:
    for fault in filter(None, table.faults()[1:]):
        raise InputError(
            f"{fault} A model takes numbers: correct the data, or make numbers of it with assign."
        )
    census: Census = run.fold("groups", _frames(table), partial(_census, grouping), _merged)
    if not len(census.keys):
        raise InputError(f"{table.label} has no rows left once those with missing values are dropped.")
    are_text = [part.source.origin.is_text for part in table.parts for _ in part.positions]
    kinds = [
        "i" if kind == "f" and whole and is_text else kind
        for kind, whole, is_text in zip(census.kinds, census.whole, are_text[1:], strict=True)
    ]
    return census._replace(kinds="".join(kinds), example=_typed(census.example, kinds))


def sort_into_parts(
    run: Run, table: Table, grouping: Grouping, census: Census, order: Array, scratch: Checkpoints
) -> Datasets:
    """The groups lie in the parts in this order."""
    sizes, ranks = census.sizes[order], np.argsort(order)
    starts = np.cumsum(sizes) - sizes
    firsts, homes = np.unique(
        starts * 8 * len(census.kinds) // PART_BYTES, return_index=True, return_inverse=True
    )[1:]
    rising = np.argsort(census.keys)
    run.shuffle(
        scratch,
        _frames(table),
        len(firsts),
        partial(_rows_of, grouping, census.keys[rising], ranks[rising], homes),
        _in_order,
    )
    parts = _Parts(scratch, uuid.uuid4().hex, grouping, census.kinds)
    places = np.column_stack([homes, starts - starts[firsts][homes], sizes])[ranks]
    return Datasets(
        census.keys,
        census.sizes,
        np.ones(len(order), np.uint64),
        lambda at: places[at].tolist(),
        parts.dataset,
    )


@dataclass(frozen=True)
class _Parts:
    """`token` tells these from what a worker has kept of an earlier job in the same folder."""

    scratch: Checkpoints = field(compare=False)
    token: str
    grouping: Grouping = field(compare=False)
    kinds: str

    def dataset(self, place: list[int]) -> dict[str, Array]:
        part, start, size = place
        return self.grouping.dataset(
            _typed([each[start : start + size] for each in _latest(self, part)], self.kinds)
        )


@lru_cache(3)
def _latest(parts: _Parts, part: int) -> Any:
    return load_part(parts.scratch, part)


def _rows_of(
    grouping: Grouping, keys: Array, ranks: Array, homes: Array, block: FrameBlock
) -> tuple[Array, Columns]:
    own, columns = grouping.rows(block.read())
    places = ranks[np.searchsorted(keys, own)] if len(own) else ranks[:0]
    return homes[places], (places, *columns)


def _in_order(part: int, pieces: list[Columns]) -> list[Array]:
    places, *columns = map(np.concatenate, zip(*pieces, strict=True))
    order = np.argsort(places, kind="stable")
    return [each[order] for each in columns]


def _frames(table: Table) -> Items:
    table = table.replanned(max(table.longest_block, _BLOCK_NUMBERS // table.width))
    return replace(Items.of(table), item=frame_blocks(table, nullable=True))


def _census(grouping: Grouping, block: FrameBlock) -> Census:
    keys, columns = grouping.rows(frame := block.read())
    whole = np.array(
        [
            each.dtype.kind != "f"
            or bool(((each == np.round(each)) & (np.abs(each) < _MOST_WHOLE) | np.isnan(each)).all())
            for each in columns
        ]
    )
    complete = np.flatnonzero(np.all([np.isfinite(each) for each in columns], axis=0))[:_EXAMPLE_ROWS]
    kinds = "".join({"b": "b", "i": "i", "u": "i"}.get(each.kind, "f") for each in frame.dtypes.iloc[1:])
    keys, sizes = np.unique(keys, return_counts=True)
    require_few(len(keys))
    return Census(keys, sizes, kinds, whole, [each[complete] for each in columns])


def _merged(one: Census, other: Census) -> Census:
    if not (len(one.keys) and len(other.keys)):
        return one if len(one.keys) else other
    keys, places = np.unique(np.concatenate([one.keys, other.keys]), return_inverse=True)
    require_few(len(keys))
    sizes = np.bincount(places, np.concatenate([one.sizes, other.sizes])).astype(np.int64)
    kinds = "".join(max(pair, key="bif".index) for pair in zip(one.kinds, other.kinds, strict=True))
    return Census(
        keys,
        sizes,
        kinds,
        one.whole & other.whole,
        max(one.example, other.example, key=lambda each: len(each[0])),
    )


def _numbers(column: Any) -> Array:
    if column.dtype.kind in "biu" and not column.hasnans:
        return column.to_numpy(bool if column.dtype.kind == "b" else np.int64)
    return column.to_numpy(float, na_value=np.nan)


def _whole_if_so(keys: Array) -> Array:
    return keys.astype(np.int64) if keys.dtype.kind == "f" and not (keys % 1).any() else keys


def _typed(columns: list[Array], kinds: Any) -> list[Array]:
    """A group with a gap has floats."""
    types = {"b": bool, "i": np.int64, "f": float}
    return [
        each.astype(types[kind] if np.isfinite(each).all() else float)
        for each, kind in zip(columns, kinds, strict=True)
    ]
