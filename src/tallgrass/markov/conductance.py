"""The conductance of a chain: exact by trying every cut, or between a spectral bound and a sweep cut."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse import linalg as iterative

from tallgrass.linalg.core.small import Floats
from tallgrass.streams import stream

MOST_EXACT = 20
MOST_DENSE = 2000
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Conductance:
    """The conductance lies from `lower` to `upper`. The cut around the states `subset` attains `upper`."""

    lower: float
    upper: float
    subset: Any

    @property
    def exact(self) -> bool:
        return self.lower == self.upper


class Flows:
    """The stationary flow between each two of the states that have mass, averaged over both directions.

    As much flows into a set as out of it, so the averaging changes no cut.
    """

    def __init__(self, rates: Any, pi: Floats) -> None:
        self.states = np.flatnonzero(pi > 1e-290)
        self.pi = pi[self.states]
        flows = sparse.diags_array(self.pi) @ rates[self.states][:, self.states]
        self.matrix = sparse.csr_array(flows + flows.T) / 2
        self.matrix.eliminate_zeros()

    def of_cut(self, inside: Any) -> float:
        return float(inside @ self.matrix @ ~inside / min(self.pi[inside].sum(), self.pi[~inside].sum()))

    def conductance(self) -> tuple[Conductance, float]:
        """With a lower bound on the spectral gap. The conductance is at least half of that gap."""
        gap, vectors = self._gap()
        tree_gap, order = self._tree_gap()
        gap, size = max(gap, tree_gap), len(self.pi)
        if size <= MOST_EXACT:
            cuts = [self._best_of_all()]
        else:
            orders = [
                order,
                np.arange(size),
                np.argsort(self.pi),
                *np.argsort(vectors.T / np.sqrt(self.pi)),
            ]
            cuts = list(map(self._sweep, orders))
        inside = min(cuts, key=self.of_cut)
        upper = self.of_cut(inside)
        inside = inside if self.pi[inside].sum() <= self.pi[~inside].sum() else ~inside
        return Conductance(
            upper if size <= MOST_EXACT else min(gap / 2, upper), upper, self.states[inside]
        ), gap

    def _best_of_all(self) -> Any:
        size, flows, best = len(self.pi), self.matrix.toarray(), []
        for numbers in np.array_split(np.arange(1, 1 << (size - 1)), 1 << max(0, size - 15)):
            inside = (numbers[:, None] >> np.arange(size) & 1).astype(float)
            values = (inside @ flows * (1 - inside)).sum(axis=1) / np.minimum(
                inside @ self.pi, (1 - inside) @ self.pi
            )
            best.append(inside[np.argmin(values)] > 0)
        return min(best, key=self.of_cut)

    def _sweep(self, order: Any) -> Any:
        """The best cut between the first states in the order and the rest."""
        size, ranks, entries = len(order), np.argsort(order), self.matrix.tocoo()
        changes = np.bincount(
            ranks[entries.row], entries.data * np.sign(ranks[entries.col] - ranks[entries.row]), size
        )
        # From the lighter end, whose small flows would be lost in the other's rounding.
        front, back = np.cumsum(self.pi[order])[:-1], np.cumsum(self.pi[order][::-1])[-2::-1]
        values = np.where(
            front <= back, np.cumsum(changes)[:-1] / front, -np.cumsum(changes[::-1])[-2::-1] / back
        )
        return ranks <= np.argmin(values)

    def _gap(self) -> tuple[float, Floats]:
        """The second eigenvalue of the Laplacian, less its error, and the vectors after the first."""
        size, roots = len(self.pi), np.sqrt(self.pi)
        scale = sparse.diags_array(1 / roots)
        laplacian = scale @ (sparse.diags_array(self.matrix.sum(axis=1)) - self.matrix) @ scale
        if size <= MOST_DENSE:
            values, vectors = np.linalg.eigh(laplacian.toarray())
            return float(values[1] - _ROUNDING * values[-1]), vectors[:, 1:4]
        deflated = iterative.LinearOperator(
            laplacian.shape, lambda x: 2 * x - laplacian @ x - 2 * roots * (roots @ x), dtype=float
        )
        try:
            start = stream(size, "gap").standard_normal(size)
            (value,), vectors = iterative.eigsh(
                deflated, 1, which="LA", v0=start, tol=1e-7, ncv=30, maxiter=max(20, 10**7 // size // 10)
            )
        except iterative.ArpackNoConvergence:
            return 0.0, np.zeros((size, 0))
        return float(
            2 - value - np.linalg.norm(deflated @ vectors[:, 0] - value * vectors[:, 0]) - _ROUNDING
        ), vectors

    def _tree_gap(self) -> tuple[float, Any]:
        """By paths to the root of a breadth-first tree: the gap is at least the least flow(e) / (depth x mass
        beyond e). Also gives the states in that tree's order."""
        root = int(np.argmax(self.pi))
        order, parents = csgraph.breadth_first_order(self.matrix, root, directed=False)
        if len(order) < len(self.pi):
            return 0.0, np.append(order, np.setdiff1d(np.arange(len(self.pi)), order))
        beyond, above, depth, state = self.pi.tolist(), parents.tolist(), 0, order[-1]
        for child in order[:0:-1].tolist():
            beyond[above[child]] += beyond[child]
        while state != root:
            depth, state = depth + 1, above[state]
        ratios = self.matrix[order[1:], parents[order[1:]]] / np.array(beyond)[order[1:]]
        return float(ratios.min() / depth * (1 - 1e-9)), order
