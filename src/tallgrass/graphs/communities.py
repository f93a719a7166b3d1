"""Spectral communities: the adjacency regularised by the mean degree (Qin and Rohe 2013), with nodes assigned
by a pivoted QR (Damle, Minden and Ying 2019)."""

from functools import partial
from typing import Any, Unpack

import numpy as np
from scipy import linalg

from tallgrass.arguments import whole_number
from tallgrass.data.read import Data
from tallgrass.display.charts import Bars, Chart
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.engine.results import Result, array, result
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.graphs.adjacency import Adjacency, plan_on_graph
from tallgrass.graphs.graph import read_graph
from tallgrass.linalg.core.eigensolver import Eigenproblem, KrylovState, find_eigenpairs
from tallgrass.linalg.core.small import Floats, nonzero, orthonormalize

_TOLERANCE = 1e-5
_MOST_ITERATIONS = 500
_MOST_DENSE = 400


@result("graphs.Communities")
class Communities(Result):
    """`labels` count from 0, for the largest community. A community's conductance is the weight that leaves
    it, over the lesser of its volume and the rest's; `conductance` is the worst.

    `components` counts the parts of the graph that no edge joins, and `largest_component` the nodes of the
    largest. A community may then be such a part, or several of them.
    """

    nodes: Any = array("node", shown=False)
    labels: Any = array("node", shown=False)
    sizes: Any = array("community")
    conductances: Floats = array("community")
    eigenvalues: Floats = array("component", shown=False)
    modularity: float
    conductance: float
    converged: bool
    components: int | None = None
    largest_component: int | None = None

    def _charts(self) -> list[Chart]:
        names = range(len(self.sizes))
        return [
            Bars("Sizes", "nodes", "community", names, self.sizes),
            Bars("Conductances", "", "community", names, self.conductances),
        ]

    def _columns(self) -> dict[str, Any]:
        return {"node": self.nodes, "label": self.labels}

    def _warning(self) -> str | None:
        return (
            None
            if self.converged
            else "The leading eigenvectors did not settle, so the graph may not have k communities."
        )


@operation
def communities(graph: Data, k: int = 2, *, seed: int = 0, **job: Unpack[JobOptions]) -> Plan[Communities]:
    """Divide the nodes of a graph into k communities.

    Args:
        graph: The edges. Their directions are ignored.
        k: The number of communities.
        seed: The seed of the starting vectors.
    """
    edges = read_graph(graph)
    return plan_on_graph(
        partial(_divide, whole_number("k", k)),
        edges,
        edges.undirected(),
        job,
        _MOST_ITERATIONS,
        _count_vectors(k),
    )


def _divide(k: int, run: Run, graph: Adjacency, label: str) -> Communities:
    size, degrees = len(graph.nodes), graph.degrees()[0]
    if k > size or not degrees.any():
        raise InputError(
            f"{label} has {size:,} nodes and a total weight of {degrees.sum():g}: too few for k = {k:,}."
        )
    scales = (degrees + degrees.mean())[:, None] ** -0.5

    def is_settled(pairs: KrylovState) -> bool:
        return bool(pairs.residual_norms[:k].max() <= _TOLERANCE)

    count = size if size <= _MOST_DENSE else min(size, _count_vectors(k))
    problem = Eigenproblem(
        lambda x: scales * graph.rmatmat(scales * x), k, count, _TOLERANCE, enough=is_settled
    )
    start = orthonormalize(run.rng("start").standard_normal((size, count)))
    found = find_eigenpairs(run, problem, start, _MOST_ITERATIONS)
    labels = _assign(np.ascontiguousarray(found.find_vectors(k)))
    members = np.eye(k)[labels]
    volumes, inside = degrees @ members, (graph.rmatmat(members) * members).sum(axis=0)
    total = degrees.sum()
    conductances = np.maximum(volumes - inside, 0) / nonzero(np.minimum(volumes, total - volumes))
    parts = np.bincount(graph.components())
    return Communities(
        nodes=graph.nodes,
        labels=labels,
        sizes=np.bincount(labels, minlength=k),
        conductances=conductances,
        eigenvalues=found.values[:k],
        modularity=float(np.sum(inside / total - (volumes / total) ** 2)),
        conductance=float(conductances.max()),
        converged=is_settled(found),
        components=len(parts),
        largest_component=int(parts.max()),
    )


def _count_vectors(k: int) -> int:
    return k + max(2, k // 4)


def _assign(vectors: Floats) -> Any:
    """Then k-means on the rows' directions, since their lengths only tell the degrees."""
    k = vectors.shape[1]
    pivots = linalg.qr(vectors.T, mode="r", pivoting=True)[1][:k]
    labels = np.abs(vectors @ linalg.polar(vectors[pivots].T)[0]).argmax(axis=1)
    lengths = np.linalg.norm(vectors, axis=1)
    # A part of the graph that no vector reaches has only rounding there, and stays together.
    reached = lengths > 1e-13 * lengths.max()
    points = vectors * (reached / nonzero(lengths))[:, None]
    for _ in range(50):
        centres = np.array([np.bincount(labels, column, k) for column in points.T])
        moved = (points @ (centres / nonzero(np.linalg.norm(centres, axis=0)))).argmax(axis=1)
        if np.array_equal(moved, labels) or len(np.unique(moved)) < k:
            break
        labels = moved
    labels = np.where(reached, labels, np.bincount(labels[reached]).argmax())
    return np.argsort(np.argsort(-np.bincount(labels, minlength=k), kind="stable"))[labels]
