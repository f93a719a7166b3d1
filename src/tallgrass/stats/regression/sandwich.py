"""Covariances that trust no model of the noise: White's (1980), and clustered (Cameron and others 2011).

All are in the fit's whitened coordinates, where the bread of the sandwich is the identity.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tallgrass.data.block import Block
from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats
from tallgrass.stats.regression.groups import (
    GroupSums,
    add_sums,
    find_numeric_ids,
    hash_ids,
    require_exact,
    sum_by,
)
from tallgrass.stats.regression.problem import Problem, Rows, join_for_levels
from tallgrass.stats.regression.projection import Demeaned
from tallgrass.stats.regression.stages import Stages

# Sums over more clusters than this holds are taken in several passes, each for a range of keys.
MOST_SUMS = 1 << 24
LEVERAGE_POWERS = {"hc2": 0.5, "hc3": 1.0}
_BATCH_ENTRIES = 1 << 18
_LAST_KEY = 2**64 - 1


class Scores(NamedTuple):
    """Each row's scores for the fit of each response, and then for each first stage.

    `to_residuals` gives each of those's residuals in units of their norm, from the columns less the `centre`.
    """

    problem: Problem
    stages: Stages
    centre: tuple[Floats, ...]
    to_residuals: Floats
    leverage_power: float
    level_weights: Floats | None

    @classmethod
    def of_fit(cls, problem: Problem, found: Demeaned, stages: Stages, units: Floats, cov: str) -> "Scores":
        centre = (found.within.origin, found.within.offset) if len(stages.fit.level) else ()
        power = LEVERAGE_POWERS.get(cov, 0.0)
        weights = found.level_weights if power else None
        return cls(problem, stages, centre, stages.to_residuals / units, power, weights)

    @property
    def width(self) -> int:
        return sum(self.stages.sizes)

    def read_block(self, block: Block) -> Iterator[tuple[Rows, Floats]]:
        size = max(256, _BATCH_ENTRIES // max(self.width, self.problem.width))
        return ((rows, self._score(rows)) for rows in self.problem.read_block(block, size))

    def square(self, scores: Floats) -> Floats:
        """The Gram matrix of each fit's own scores, one after another in a flat array."""
        parts = np.hsplit(scores, np.cumsum(self.stages.sizes)[:-1])
        return np.concatenate([(each.T @ each).ravel() for each in parts])

    def _score(self, rows: Rows) -> Floats:
        stages, level, responses = self.stages, self.stages.fit.level, self.problem.responses
        centred, weights = rows.values, 1.0 if rows.weights is None else rows.weights
        for part in self.centre:
            centred -= part
        residuals = (centred @ self.to_residuals).T * weights
        white = np.empty((stages.fit.rank, len(centred)))
        white[: len(level)] = level[:, None]
        np.matmul(stages.white.T, centred.T, out=white[len(level) :])
        if self.leverage_power:
            of_level = 0 if self.level_weights is None else 1 / self.level_weights[rows.codes[0]]
            rest = 1 - weights * (np.einsum("ij,ij->j", white, white) + of_level)
            residuals *= np.where(rest > 1e-12, rest, np.inf) ** -self.leverage_power
        if len(residuals) == 1:
            return np.multiply(white, residuals, out=white).T
        excluded = stages.excluded.T @ centred.T
        return np.vstack(
            [(white if at < responses else excluded) * own for at, own in enumerate(residuals)]
        ).T


@record("stats.ClusterSums")
class ClusterSums(NamedTuple):
    """Whole for the keys up to `last`."""

    sums: GroupSums
    last: int


def find_meats(
    run: Run, table: Table, scores: Scores, by_fewest: bool, effect: int | None
) -> tuple[list[Floats], list[int]]:
    """The meat of each fit's sandwich, and how many clusters there are in each way of clustering.

    Each sum over clusters has the factor G / (G - 1) of its own count or, as in fixest, all have that of the
    fewest. Where the clusters are the levels of an `effect`, its codes spare all sorting.
    """
    ways, counts = scores.problem.observations.roles.clusterings, list[int]()
    if not ways:
        flat: Floats = run.fold("errors", table, partial(_square_block, scores), np.add)
    else:
        # The ids of the clusters are the table's last columns.
        signs = {(-1,): 1} if ways == 1 else {(-2,): 1, (-1,): 1, (-2, -1): -1}
        meats = []
        for columns, sign in signs.items():
            if effect is None:
                meat, count = _square_by_cluster(run, table, scores, list(columns))
            else:
                meat, count = run.once("clusters", partial(_square_by_level, run, table, scores, effect))
            if count < 2:
                raise InputError(
                    "All rows are in one cluster, and clustered errors need several. Check groups."
                )
            meats.append(sign * meat)
            counts.append(count)
        used = np.full(len(counts), min(counts)) if by_fewest else np.array(counts)
        flat = used / (used - 1) @ meats
    sizes = scores.stages.sizes
    parts = np.split(flat, np.cumsum(np.square(sizes))[:-1])
    return [each.reshape(size, size) for each, size in zip(parts, sizes, strict=True)], counts[:ways]


def small_sample_factor(cov: str, rows: int, df: float) -> float:
    return {"hc1": rows, "cluster": rows - 1}.get(cov, df) / df if df > 0 else np.nan


def _square_block(scores: Scores, block: Block) -> Floats:
    nothing = scores.square(np.zeros((0, scores.width)))
    return sum((scores.square(part) for _, part in scores.read_block(block)), nothing)


def _square_by_level(run: Run, table: Table, scores: Scores, effect: int) -> tuple[Floats, int]:
    assert scores.problem.coding is not None
    first, stop = scores.problem.coding.ends[effect : effect + 2]
    blocks = join_for_levels(table, count := stop - first, 8 * count * scores.width)
    sums: Floats = run.fold("errors", blocks, partial(_sum_by_level, scores, effect, first, count), np.add)
    return scores.square(sums), count


def _sum_by_level(scores: Scores, effect: int, first: int, count: int, block: Block) -> Floats:
    from tallgrass.stats.effects.loops import add_rows

    sums = np.zeros((count, scores.width))
    for rows, own in scores.read_block(block):
        add_rows(rows.codes[effect] - np.int32(first), own, sums)
    return sums


def _square_by_cluster(run: Run, table: Table, scores: Scores, columns: list[int]) -> tuple[Floats, int]:
    leaf = partial(_sum_by_cluster, scores, columns, find_numeric_ids(table, columns))
    meat, count, first, span = np.zeros(()), 0, 0, _LAST_KEY
    while first <= _LAST_KEY:
        (keys, sums), last = run.fold(
            "errors", table, partial(leaf, first, min(first + span, _LAST_KEY)), _merge
        )
        meat, count = meat + scores.square(sums), count + len(keys)
        first, span = last + 1, last - first
    return meat, count


def _sum_by_cluster(
    scores: Scores, columns: list[int], numeric: dict[int, str], first: int, last: int, block: Block
) -> ClusterSums:
    parts = [GroupSums(np.zeros(0, np.uint64), np.zeros((0, scores.width)))]
    for rows, own in scores.read_block(block):
        require_exact(rows.batch, numeric)
        keys = hash_ids(rows.batch[:, columns])
        if last - first < _LAST_KEY:
            wanted = (keys >= np.uint64(first)) & (keys <= np.uint64(last))
            keys, own = keys[wanted], own[wanted]
        if len(keys):
            parts.append(sum_by(keys, own))
    return _trim(add_sums(*parts), last)


def _merge(a: ClusterSums, b: ClusterSums) -> ClusterSums:
    return _trim(add_sums(a.sums, b.sums), min(a.last, b.last))


def _trim(found: GroupSums, last: int) -> ClusterSums:
    most = max(1, MOST_SUMS // max(1, found.sums.shape[1]))
    if len(found.keys) > most:
        last = min(last, int(found.keys[most - 1]))
    count = np.searchsorted(found.keys, np.uint64(last), "right")
    return ClusterSums(GroupSums(found.keys[:count], found.sums[:count]), last)
