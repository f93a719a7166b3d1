"""Which states reach which: classes, recurrence and periods."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph


class Structure(NamedTuple):
    """`labels` has each state's class, numbered by their first states. `closed` has a flag for each class."""

    labels: Any
    closed: Any

    def members(self) -> list[Any]:
        return np.split(np.argsort(self.labels, kind="stable"), np.cumsum(np.bincount(self.labels))[:-1])


def find_classes(moves: Any) -> Structure:
    count, labels = csgraph.connected_components(moves, connection="strong")
    labels = np.argsort(np.argsort(np.unique(labels, return_index=True)[1]))[labels]
    sources, targets = (labels[ends] for ends in moves.nonzero())
    return Structure(labels, np.bincount(sources[sources != targets], minlength=count) == 0)


def find_periods(moves: Any, structure: Structure) -> Any:
    """For each class, the greatest common divisor of its cycles' lengths: 0 if it has none."""
    labels, (sources, targets) = structure.labels, moves.nonzero()
    within = labels[sources] == labels[targets]
    sources, targets = sources[within], targets[within]
    inner = sparse.csr_array((np.ones(len(sources)), (sources, targets)), shape=moves.shape)
    depths = distances(inner, np.unique(labels, return_index=True)[1]).astype(np.int64)
    periods = np.zeros(len(structure.closed), np.int64)
    np.gcd.at(periods, labels[sources], depths[sources] + 1 - depths[targets])
    return periods


def distances(moves: Any, starts: Any) -> Any:
    """The fewest steps to each state from any of the starts."""
    if not len(starts):
        return np.full(moves.shape[0], np.inf)
    return csgraph.dijkstra(moves, indices=starts, unweighted=True, min_only=True)


def off_diagonal(matrix: Any) -> Any:
    entries = sparse.coo_array(matrix)
    kept = (entries.row != entries.col) & (entries.data != 0)
    return sparse.csr_array((entries.data[kept], (entries.row[kept], entries.col[kept])), shape=entries.shape)
