"""The public functions on graphs and finite chains."""

from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from tallgrass.api.operation import operation
from tallgrass.data.read import Data
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.graphs import communities as spectral
from tallgrass.graphs import ranking
from tallgrass.graphs.edges import Reading
from tallgrass.graphs.graph import read_graph
from tallgrass.graphs.node_values import NodeValues
from tallgrass.markov import analysis
from tallgrass.markov.analysis import ChainAnalysis
from tallgrass.markov.chain import MarkovChain


@operation
def pagerank(
    graph: Data,
    damping: float = 0.85,
    personalization: Mapping[Any, float] | Any = None,
    tol: float = 1e-10,
    *,
    max_iter: int = 10_000,
    **job: Unpack[JobOptions],
) -> Plan[ranking.PageRank]:
    """Rank the nodes of a graph by PageRank, with a bound on the error.

    Args:
        graph: The edges.
        damping: The chance of following an edge, and not restarting.
        personalization: Where the walk restarts: weights by node, or an array of them. By default, anywhere.
        tol: The most that the scores may be off, summed over the nodes.
        max_iter: The most iterations. A larger number carries a stored job on.
    """
    graph, restart = (
        read_graph(graph),
        None if personalization is None else NodeValues(personalization, "personalization"),
    )
    arguments = {"reading": _storable(graph.reading, job), "damping": damping, "personalization": restart}
    return Plan(
        ranking.pagerank, ranking.PageRank, graph.edges, arguments | {"tol": tol, "max_iter": max_iter}, job
    )


@operation
def hits(
    graph: Data, *, tol: float = 1e-10, max_iter: int = 10_000, **job: Unpack[JobOptions]
) -> Plan[ranking.Hits]:
    """Score the nodes of a graph as hubs and as authorities.

    Args:
        graph: The edges.
        tol: The estimated error at which to stop, summed over the nodes.
        max_iter: The most iterations. A larger number carries a stored job on.
    """
    graph = read_graph(graph)
    arguments = {"reading": _storable(graph.reading, job), "tol": tol, "max_iter": max_iter}
    return Plan(ranking.hits, ranking.Hits, graph.edges, arguments, job)


@operation
def communities(
    graph: Data, k: int = 2, *, seed: int = 0, **job: Unpack[JobOptions]
) -> Plan[spectral.Communities]:
    """Divide the nodes of a graph into k communities.

    Args:
        graph: The edges. Their directions are ignored.
        k: The number of communities.
        seed: The seed of the starting vectors.
    """
    graph = read_graph(graph)
    arguments = {"reading": _storable(graph.undirected(), job), "k": k, "seed": seed}
    return Plan(spectral.communities, spectral.Communities, graph.edges, arguments, job)


@operation
def analyse_chain(
    P: Data, eps: float = 0.25, *, graph: bool = False, **job: Unpack[JobOptions]
) -> Plan[ChainAnalysis]:
    """Analyse a Markov chain: its classes, stationary laws, return times, mixing time and conductance.

    Args:
        P: The transition matrix, whose rows sum to 1.
        eps: The L1 distance at which the average distribution has mixed.
        graph: Take P as the edges of a graph, and analyse the random walk on it.
    """
    chain = P if isinstance(P, MarkovChain) else MarkovChain.random_walk(P) if graph else MarkovChain(P)
    return Plan(analysis.analyse_chain, ChainAnalysis, None, {"chain": chain, "eps": eps}, job)


def _storable(reading: Reading, job: JobOptions) -> Reading:
    """A job folder holds ids as numbers or as text."""
    if job.get("out") is None or reading.labels is None or reading.labels.dtype != object:
        return reading
    return reading._replace(labels=np.array(list(map(str, reading.labels)), object))
