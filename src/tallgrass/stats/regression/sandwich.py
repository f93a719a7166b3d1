"""Covariances that trust no model of the noise: White's (1980), and clustered (Cameron and others 2011).

All are in the fit's whitened coordinates, where the bread of the sandwich is the identity.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from tallgrass.data.block import Block
from tallgrass.data.table import Table
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats, column_norms, nonzero
from tallgrass.stats.regression.groups import (
    GroupSums,
    add_sums,
    all_sums,
    keys_of,
    numeric_ids,
    require_exact,
    sum_by,
)
from tallgrass.stats.regression.linear_fit import LinearFit
from tallgrass.stats.regression.observations import GROUPED_BATCH_ENTRIES, Observations, counted_rows

# Sums over more clusters than this holds are taken in several passes, each for a range of keys.
MOST_SUMS = 1 << 24
LEVERAGE_POWERS = {"hc2": 0.5, "hc3": 1.0}
_LAST_KEY = 2**64 - 1


class Scores(Protocol):
    @property
    def width(self) -> int: ...

    def of_block(self, block: Block, rows: int | None) -> Iterator[tuple[Floats, Floats]]:
        """The rows that count, a batch at a time: as the table has them, and their scores."""


class _Scores(NamedTuple):
    """Each row's pull on the coefficients. Whitening waits for the sums, where that costs no digits."""

    observations: Observations
    fit: LinearFit
    leverage_power: float
    whiten_rows: bool
    unit: float

    def of_block(self, block: Block, rows: int | None) -> Iterator[tuple[Floats, Floats]]:
        return ((batch, self._of(batch)) for batch in counted_rows(self.observations, block).batches(rows))

    def _of(self, batch: Floats) -> Floats:
        rows, weights = self.observations.read(batch)
        centred = self.fit.centred(rows)
        pull = self.fit.residuals(centred) / self.unit * (1 if weights is None else weights)
        if self.whiten_rows:
            centred = self.fit.whitened(centred)
        else:
            centred[:, -1] = 1
        if self.leverage_power:
            pull *= inflation(leverages(self.observations, batch, centred), self.leverage_power)
        centred *= pull[:, None]
        return centred

    @property
    def width(self) -> int:
        return len(self.fit.level) + len(self.fit.kept) if self.whiten_rows else len(self.fit.slopes) + 1

    def whitened(self, meat: Floats) -> Floats:
        if self.whiten_rows:
            return meat
        turn = self.fit.whitened(np.eye(self.width))
        turn[:-1, : len(self.fit.level)] = 0
        return turn.T @ meat @ turn


@record("stats.ClusterSums")
class ClusterSums(NamedTuple):
    """Whole for the keys up to `last`."""

    sums: GroupSums
    last: int


def leverages(observations: Observations, batch: Floats, white: Floats) -> Floats:
    leverage: Floats = np.einsum("ij,ij->i", white, white)
    if (effects := observations.effects) is not None:
        leverage += 1 / effects.sums[effects.places(observations.absorbed(batch)), 0]
    return (
        leverage * batch[:, -1 - observations.roles.clusterings] if observations.roles.weighted else leverage
    )


def inflation(leverage: Floats, power: float) -> Floats:
    return np.where(1 - leverage > 1e-12, 1 - leverage, np.inf) ** -power


def is_moderate(size: float) -> bool:
    """Whether products of a few such numbers are safe."""
    return bool(not size or 1e-30 < size < 1e30)


def sandwich(
    run: Run,
    table: Table,
    observations: Observations,
    fit: LinearFit,
    kind: str,
    rows: int,
    freedom: float,
    unit: float,
) -> tuple[Floats, list[int]]:
    """The covariance in squares of `unit`, and how many clusters there are in each way of clustering."""
    power = LEVERAGE_POWERS.get(kind, 0.0)
    norms = column_norms(fit.whitening[fit.kept].T)
    spread = fit.whitening[fit.kept] / nonzero(norms)[:, None]
    is_tame = all(map(is_moderate, norms)) and all(map(is_moderate, fit.level))
    whiten_rows = power or not is_tame or (spread.size and np.linalg.cond(spread) > 30)
    scores = _Scores(observations, fit, power, bool(whiten_rows), unit)
    meat, counts = meat_of(run, table, scores, observations.roles.clusterings, by_fewest=False)
    return scores.whitened(meat) * small_sample_factor(kind, rows, freedom), counts


def small_sample_factor(kind: str, rows: int, freedom: float) -> float:
    return {"hc1": rows, "cluster": rows - 1}.get(kind, freedom) / np.float64(freedom)


def meat_of(run: Run, table: Table, scores: Scores, ways: int, by_fewest: bool) -> tuple[Floats, list[int]]:
    """The ids of the clusters are the table's last columns, for so many `ways`. Each of their sums has the
    factor G / (G - 1) of its own count or, as in fixest, all have that of the fewest."""
    if not ways:
        return run.fold("errors", table, partial(_meat, scores), np.add), []
    numeric = numeric_ids(table, range(-ways, 0))
    meats, counts = [], []
    for columns, sign in [([-1], 1)] if ways == 1 else [([-2], 1), ([-1], 1), ([-2, -1], -1)]:
        meat, count = _clustered(run, table, partial(_cluster_sums, scores, columns, numeric))
        require_clusters(count)
        meats.append(sign * meat)
        counts.append(count)
    used = np.full(len(counts), min(counts)) if by_fewest else np.array(counts)
    return np.tensordot(used / (used - 1), meats, 1), counts[:ways]


def require_clusters(count: int) -> None:
    if count < 2:
        raise InputError("All rows are in one cluster, and clustered errors need several. Check groups.")


def _meat(scores: Scores, block: Block) -> Floats:
    return sum(
        (part.T @ part for _, part in scores.of_block(block, None)), np.zeros((scores.width, scores.width))
    )


def _clustered(run: Run, table: Table, leaf: partial[ClusterSums]) -> tuple[Floats, int]:
    meat, count, first, reach = np.zeros(()), 0, 0, _LAST_KEY
    while first <= _LAST_KEY:
        (keys, sums), last = run.fold(
            "errors", table, partial(leaf, first, min(first + reach, _LAST_KEY)), _merge
        )
        meat, count, first, reach = meat + sums.T @ sums, count + len(keys), last + 1, last - first
    return meat, count


def _cluster_sums(
    scores: Scores, columns: list[int], numeric: dict[int, str], first: int, last: int, block: Block
) -> ClusterSums:
    parts = []
    for batch, pulls in scores.of_block(block, max(256, GROUPED_BATCH_ENTRIES // max(1, scores.width))):
        require_exact(batch, numeric)
        keys = keys_of(batch[:, columns])
        if last - first < _LAST_KEY:
            wanted = (keys >= np.uint64(first)) & (keys <= np.uint64(last))
            keys, pulls = keys[wanted], pulls[wanted]
        if len(keys):
            parts.append(sum_by(keys, pulls))
    return _trimmed(all_sums(parts, scores.width), last)


def _merge(a: ClusterSums, b: ClusterSums) -> ClusterSums:
    return _trimmed(add_sums(a.sums, b.sums), min(a.last, b.last))


def _trimmed(found: GroupSums, last: int) -> ClusterSums:
    most = max(1, MOST_SUMS // max(1, found.sums.shape[1]))
    if len(found.keys) > most:
        last = min(last, int(found.keys[most - 1]))
    count = np.searchsorted(found.keys, np.uint64(last), "right")
    return ClusterSums(GroupSums(found.keys[:count], found.sums[:count]), last)
