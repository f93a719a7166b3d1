"""The levels of the effects, and those that are left out: singletons, and any that fit perfectly."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.block import Block
from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats
from tallgrass.linalg.core.summarize import require_rows
from tallgrass.stats.effects import loops
from tallgrass.stats.regression.groups import Keys, find_numeric_ids, hash_ids, require_exact
from tallgrass.stats.regression.observations import Observations, drop_weightless
from tallgrass.stats.regression.weighted import column_batches

_BATCH_ROWS = 1 << 16


class Index(NamedTuple):
    """Finds keys at once, since they are spread evenly. Ids that are a run of whole numbers from the `lowest`
    on need no keys, and are found `by_id`."""

    keys: Keys
    starts: Any
    by_id: Any = None
    lowest: float = 0.0

    def with_ids(self, labels: list[Any]) -> "Index":
        ids = labels[0]
        if labels[1:] or ids.dtype.kind != "f" or np.ptp(ids) > 4 * len(ids) + 10_000 or (ids % 1).any():
            return self
        by_id = np.full(int(np.ptp(ids)) + 1, -1, np.int32)
        by_id[(ids - ids.min()).astype(int)] = np.arange(len(ids))
        return self._replace(starts=None, by_id=by_id, lowest=float(ids.min()))

    @classmethod
    def of(cls, keys: Keys) -> "Index":
        ranges = np.uint64(max(1, len(keys)))
        homes = ((keys >> np.uint64(32)) * ranges) >> np.uint64(32)
        return cls(
            keys,
            np.append(0, np.bincount(homes.view(np.int64), minlength=int(ranges)).cumsum()).astype(np.int32),
        )

    def places(self, wanted: Keys, first: int = 0, out: Any = None) -> Any:
        out = np.empty(len(wanted), np.int32) if out is None else out
        loops.look_up(self.keys, self.starts, wanted, first, out)
        return out


class EffectLevels(NamedTuple):
    """For each effect, the main one first: its columns of the table, and the keys of the levels that count.

    Their codes run on from one effect to the next. `main_counts` are the rows of each main level. Rows that
    are `separated` don't count either.
    """

    columns: list[list[int]]
    indexes: list[Index]
    main_counts: Any = None
    separated: "Separation | None" = None

    @property
    def ends(self) -> list[int]:
        return [0, *np.cumsum([len(each.keys) for each in self.indexes]).tolist()]

    def encode(self, batch: Floats) -> tuple[Floats, Any]:
        """The rows that count, and a row of their codes for each effect."""
        codes = self.find_codes(batch)
        if codes.min(initial=0) >= 0:
            return batch, codes
        counts = (codes >= 0).all(axis=0)
        return np.compress(counts, batch.T, axis=1).T, np.compress(counts, codes, axis=1)

    def find_codes(self, batch: Floats) -> Any:
        """A row that does not count has a -1 among them."""
        codes, first = np.empty((len(self.indexes), len(batch)), np.int32), 0
        for columns, index, own in zip(self.columns, self.indexes, codes, strict=True):
            if index.by_id is None:
                index.places(hash_ids(batch[:, columns]), first, own)
            else:
                loops.look_up_whole(
                    index.by_id, index.lowest, np.ascontiguousarray(batch[:, columns[0]]), first, own
                )
            first += len(index.keys)
        if self.separated is not None:
            codes[0, self.separated.find_rows(batch)] = -1
        return codes


class Separation(NamedTuple):
    """A change of the effects, by their codes, that raises the likelihood without end. It is scaled so that
    it moves the rows which it fits perfectly by more than 1, and no others."""

    coding: EffectLevels
    direction: Floats

    def find_rows(self, batch: Floats) -> Any:
        """Those, and any that did not count before."""
        codes = self.coding.find_codes(batch)
        return (codes < 0).any(axis=0) | (np.abs(self.direction[codes].sum(axis=0)) > 1)


@record("stats.LevelTally")
class LevelTally(NamedTuple):
    """Of an effect's levels, by their rising keys. `labels` has the ids in each of its columns.

    `sums` wrap around. They are of 1; of the other effects' keys; of each cluster's key and its square; and
    of whether the response is not 0, and is not 1. So where one row is left, they are that row.
    """

    keys: Keys
    sums: Any
    labels: list[Any]


class LevelCounts(NamedTuple):
    """In the order of the formula: each effect's levels, the rows that count in each, and whether it lies
    inside a cluster. `clusters` is the effect whose ids are those of the only clustering, if any. The rest
    count the rows."""

    tallies: list[LevelTally]
    counts: list[Any]
    nested: list[bool]
    clusters: int | None
    singletons: int
    separated: int

    @property
    def kept(self) -> list[Any]:
        return [each > 0 for each in self.counts]

    @property
    def order(self) -> list[int]:
        """The main effect is the one with the most levels."""
        return sorted(range(len(self.counts)), key=lambda at: -np.count_nonzero(self.counts[at]))

    def find_clustered_effect(self) -> int | None:
        """Its place in the order of the codes."""
        return None if self.clusters is None else self.order.index(self.clusters)

    def include(self, keys: Keys, labels: list[Any]) -> "LevelCounts":
        """With more levels of its only effect. Unless they have labels, none has."""
        (own,) = self.tallies
        both = np.append(own.keys, keys)
        labels = list(map(np.append, own.labels, labels))
        tally = _sum_by_key(both, np.ones((len(both), 1), np.uint64), labels)
        return self._replace(tallies=[tally], counts=[tally.sums[:, 0]])

    def count_parameters(self, by_fixest: bool) -> tuple[int, int]:
        """How many the effects count for, and how many under clustering. Each but the first has a reference
        level."""
        free = [int(np.count_nonzero(each)) - 1 for each in self.counts]
        outside = [
            each for each, is_nested in zip(free, self.nested, strict=True) if not (is_nested and by_fixest)
        ]
        return 1 + sum(free), 1 + sum(outside)

    def make_coding(self, columns: Sequence[list[int]], separated: Separation | None) -> EffectLevels:
        indexes = [
            Index.of(each.keys[kept]).with_ids([ids[kept] for ids in each.labels])
            for each, kept in zip(self.tallies, self.kept, strict=True)
        ]
        main = self.counts[self.order[0]]
        return EffectLevels(
            [columns[at] for at in self.order], [indexes[at] for at in self.order], main[main > 0], separated
        )


def find_id_columns(observations: Observations, effects: Sequence[Sequence[str]]) -> list[list[int]]:
    places = iter(
        range(observations.design.table_width, observations.design.table_width + observations.roles.absorbed)
    )
    return [[next(places) for _ in effect] for effect in effects]


def find_levels(
    run: Run,
    table: Table,
    observations: Observations,
    columns: list[list[int]],
    drops_singletons: bool,
    ends: int,
    separated: Separation | None = None,
) -> LevelCounts:
    """A response with so many `ends`, 0 and then 1, is fitted perfectly by a level that is always at one."""
    roles, first = observations.roles, 0 if ends or table.drop else observations.design.table_width
    narrow = table.only(range(first, table.width))
    shifted = [[at - first for at in each] for each in columns]
    numeric = find_numeric_ids(narrow, (at for each in shifted for at in each))
    counting = _Counting(observations, shifted, numeric, bool(ends), None)
    tallies: list[LevelTally] = run.fold("levels", narrow, counting.leaf, _merge)
    sums, rows = [each.sums.copy() for each in tallies], int(tallies[0].sums[:, 0].sum())
    if drops_singletons:
        _drop_singletons(tallies, sums)
    with_company = int(sums[0][:, 0].sum())
    perfect = [np.zeros(len(each), bool) for each in sums] if separated else _find_perfect(sums, ends)
    while perfect:
        kept = [
            tally.keys[(own[:, 0] > 0) & ~each]
            for tally, own, each in zip(tallies, sums, perfect, strict=True)
        ]
        again = counting._replace(coding=EffectLevels(shifted, list(map(Index.of, kept)), None, separated))
        for own, tally, left in zip(
            sums, tallies, run.fold("levels", narrow, again.leaf, _merge), strict=True
        ):
            own[:] = 0
            own[np.searchsorted(tally.keys, left.keys)] = left.sums
        perfect = _find_perfect(sums, ends)
    require_rows(table, rows)
    if not (left_over := int(sums[0][:, 0].sum())):
        cause = "is alone in a level of an effect" + ", or in one whose response never varies" * bool(ends)
        raise InputError(
            f"Every row of {table.label} {cause}, so nothing is left to fit. Absorb coarser effects."
        )
    # The variance of the clusters' keys is 0 in every level.
    clusters = [len(columns) + 2 * way for way in range(roles.clusterings)]
    nested = [
        any((each[:, 0] * each[:, at + 1] == each[:, at] ** 2).all() for at in clusters) for each in sums
    ]
    same = [
        at
        for at, (tally, own) in enumerate(zip(tallies, sums, strict=True))
        if len(clusters) == 1 and nested[at] and (own[:, 0] * tally.keys == own[:, clusters[0]]).all()
    ]
    counts = [each[:, 0].astype(np.int64) for each in sums]
    return LevelCounts(
        tallies, counts, nested, next(iter(same), None), rows - with_company, with_company - left_over
    )


def _find_perfect(sums: list[Any], ends: int) -> list[Any] | None:
    found = [(each[:, 0] > 0) & (each[:, -2:][:, :ends] == 0).any(axis=1) for each in sums]
    return found if any(each.any() for each in found) else None


def _drop_singletons(tallies: list[LevelTally], sums: list[Any]) -> None:
    """Take out each row that is alone in a level, until none is."""
    count, indexes = len(sums), list[Index]()
    waiting = [np.flatnonzero(each[:, 0] == 1) for each in sums]
    while any(map(len, waiting)):
        indexes = indexes or [Index.of(each.keys) for each in tallies]
        for effect in range(count):
            alone, waiting[effect] = np.unique(waiting[effect]), waiting[effect][:0]
            alone = alone[sums[effect][alone, 0] == 1]
            rows = np.insert(sums[effect][alone], 1 + effect, tallies[effect].keys[alone], axis=1)
            for other in range(count) if len(alone) else ():
                places = indexes[other].places(rows[:, 1 + other].copy())
                loops.add_rows(places, -np.delete(rows, 1 + other, axis=1), sums[other])
                waiting[other] = np.append(waiting[other], places[sums[other][places, 0] == 1])


class _Counting(NamedTuple):
    observations: Observations
    columns: list[list[int]]
    numeric: dict[int, str]
    with_response: bool
    coding: EffectLevels | None

    def leaf(self, block: Block) -> list[LevelTally]:
        batches = [self._of_batch(batch) for batch in column_batches(block, _BATCH_ROWS)] or [
            self._of_batch(np.zeros((0, block.width)))
        ]
        everything, ids = (np.concatenate(each, axis=1) for each in zip(*batches, strict=True))
        found, first, spellings = [], 0, block.spellings()
        for effect, columns in enumerate(self.columns):
            own = np.ascontiguousarray(np.delete(everything, 1 + effect, axis=0).T)
            tally = _sum_by_key(
                everything[1 + effect], own, list(ids[first : (first := first + len(columns))])
            )
            labels = [
                each if at in self.numeric else np.array([spellings[code] for code in each.tolist()], str)
                for at, each in zip(columns, tally.labels, strict=True)
            ]
            found.append(tally._replace(labels=labels))
        return found

    def _of_batch(self, batch: Floats) -> tuple[Any, Floats]:
        """A row for each sum, with the keys of all the effects; and a row for each column of ids."""
        roles, design = self.observations.roles, self.observations.design
        batch = drop_weightless(roles, batch) if batch.shape[0] else batch
        batch = self.coding.encode(batch)[0] if self.coding else batch
        flat = [at for each in self.columns for at in each]
        require_exact(batch, self.numeric)
        rows = [np.ones(len(batch), np.uint64), *(hash_ids(batch[:, each]) for each in self.columns)]
        for way in range(-roles.clusterings, 0):
            rows += [key := hash_ids(batch[:, [way]]), key**2]
        if self.with_response:
            response = (
                batch[:, design.inputs]
                if design.formula is None
                else design.factor(design.formula.response, batch)
            )
            rows += [response != 0, response != 1]
        return np.array(rows, np.uint64), batch[:, flat].T


def _sum_by_key(keys: Keys, sums: Any, labels: list[Any]) -> LevelTally:
    rising = np.sort(keys)
    distinct = rising[np.append(True, rising[1:] != rising[:-1])[: len(keys)]]
    places, total = Index.of(distinct).places(keys), np.zeros((len(distinct), sums.shape[1]), np.uint64)
    loops.add_rows(places, sums, total)
    (some_row := np.empty(len(distinct), np.intp))[places] = np.arange(len(keys))
    return LevelTally(distinct, total, [each[some_row] for each in labels])


def _merge(first: list[LevelTally], second: list[LevelTally]) -> list[LevelTally]:
    return [
        _sum_by_key(
            np.concatenate([a.keys, b.keys]),
            np.concatenate([a.sums, b.sums]),
            list(map(np.append, a.labels, b.labels)),
        )
        for a, b in zip(first, second, strict=True)
    ]
