"""PageRank, by the power iteration on which its bound rests, and HITS."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np

from tallgrass.arguments import check_not_negative, whole_number
from tallgrass.data.read import Data
from tallgrass.display.charts import MOST_NAMES, Bars, Chart, Curve
from tallgrass.display.tables import MOST_CELLS, TextTable
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.engine.results import Result, array, record, result
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.graphs.adjacency import Adjacency, plan_on_graph
from tallgrass.graphs.graph import read_graph
from tallgrass.graphs.node_values import NodeValues
from tallgrass.linalg.core.eigensolver import Eigenproblem, KrylovState, find_eigenpairs
from tallgrass.linalg.core.small import EPS, NOISE, Floats, nonzero, orthonormalize
from tallgrass.streams import stream

_SHOWN = 10
# Two eigenvalues that differ by less than this share are one, repeated.
_REPEATED = 1e-12


class Ranking(Result):
    """Nodes with scores, which print from the highest down."""

    nodes: Any
    changes: Floats
    iterations: int
    converged: bool

    def top(self, count: int = _SHOWN) -> list[tuple[Any, float]]:
        """The nodes of highest score, each with that score."""
        order = self._order(count)
        return list(
            zip(self.nodes[order].tolist(), next(iter(self._scores().values()))[order].tolist(), strict=True)
        )

    def _scores(self) -> dict[str, Floats]:
        raise NotImplementedError

    def _order(self, count: int) -> Any:
        return _highest(next(iter(self._scores().values())), whole_number("count", count))

    def _tables(self, count: int = _SHOWN) -> list[TextTable]:
        order, scores = self._order(count), self._scores()
        rows = zip(map(str, self.nodes[order]), *(each[order] for each in scores.values()), strict=True)
        scalars = super()._tables()[0]
        return [
            TextTable(None, [["nodes", len(self.nodes)], *scalars.rows]),
            TextTable(["node", *scores], list(rows), whole=True),
        ]

    def _whole_tables(self) -> list[TextTable]:
        scalars, nodes = self._tables(MOST_CELLS // 3)
        return [scalars, nodes._replace(size=len(self.nodes))]

    def _charts(self) -> list[Chart]:
        charts: list[Chart] = []
        for name, scores in self._scores().items():
            order = _highest(scores, MOST_NAMES)
            charts.append(Bars(f"Top nodes by {name}", name, "", self.nodes[order], scores[order]))
        return [*charts, Curve("Convergence", "iteration", "change", self.changes, log=True)]

    def _columns(self) -> dict[str, Any]:
        return {"node": self.nodes, **self._scores()}

    def _warning(self) -> str | None:
        return (
            None
            if self.converged
            else f"The scores still moved after {self.iterations:,} iterations. Raise max_iter or tol."
        )


@result("graphs.PageRank")
class PageRank(Ranking):
    """`scores` sum to 1, and are within `error_bound` of the true ones in the L1 norm."""

    nodes: Any = array("node", shown=False)
    scores: Floats = array("node", shown=False)
    error_bound: float
    changes: Floats = array("iteration", shown=False)
    iterations: int
    converged: bool

    def _scores(self) -> dict[str, Floats]:
        return {"score": self.scores}


@result("graphs.Hits")
class Hits(Ranking):
    """`hubs` and `authorities` each sum to 1. Unless they are `unique`, another start would give others.

    That is known only once they have converged, and is None before. `changes` has each iteration's
    largest relative residual.
    """

    nodes: Any = array("node", shown=False)
    hubs: Floats = array("node", shown=False)
    authorities: Floats = array("node", shown=False)
    singular_value: float
    unique: bool | None
    changes: Floats = array("iteration", shown=False)
    iterations: int
    converged: bool

    def _scores(self) -> dict[str, Floats]:
        return {"authority": self.authorities, "hub": self.hubs}


@record("graphs.PageRankState")
class PageRankState(NamedTuple):
    """`changes` has the L1 norm of each iteration's step."""

    values: Floats
    changes: Floats


@operation(grows=("max_iter",))
def pagerank(
    graph: Data,
    damping: float = 0.85,
    personalization: Mapping[Any, float] | Any = None,
    tol: float = 1e-10,
    *,
    max_iter: int = 10_000,
    **job: Unpack[JobOptions],
) -> Plan[PageRank]:
    """Rank the nodes of a graph by PageRank, with a bound on the error.

    Args:
        graph: The edges.
        damping: The probability of following an edge, and not restarting.
        personalization: Where the walk restarts: weights by node, or an array of them. By default, anywhere.
        tol: The most that the scores may be off, summed over the nodes.
        max_iter: The most iterations. A larger number carries a stored job on.
    """
    if not (isinstance(damping, int | float) and 0 <= damping < 1):
        raise InputError(f"damping must be at least 0 and under 1, not {damping!r}.")
    _check(tol, max_iter)
    edges = read_graph(graph)
    restart = None if personalization is None else NodeValues(personalization, "personalization")
    work = partial(_rank_pages, damping, restart, tol, max_iter)
    return plan_on_graph(work, edges, edges.reading, job, max_iter, personalization=restart)


def _rank_pages(
    damping: float,
    personalization: NodeValues | None,
    tol: float,
    max_iter: int,
    run: Run,
    graph: Adjacency,
    label: str,
) -> PageRank:
    """A walker at a node without edges restarts. Each step shrinks the L1 error by the damping."""
    size, (weights, counts) = len(graph.nodes), graph.degrees()
    restart: Any = 1 / size if personalization is None else personalization.shares(graph.nodes)
    shares = damping / nonzero(weights)

    def walk(scores: Floats) -> Floats:
        followed = graph.rmatmat(scores * shares)
        followed += max(1 - followed.sum(), 0.0) * restart
        return followed

    def is_over(changes: Floats) -> bool:
        return bool(changes[-1] * damping / (1 - damping) <= 0.9 * tol)

    run.set_goal("change", tol * (1 - damping) / max(damping, EPS))
    scores, changes = _iterate(run, np.zeros(size) + restart, walk, is_over, max_iter)
    # A sum of m terms is off by at most m roundings.
    rounding = EPS * ((counts + 4) @ scores + np.log2(size))
    bound = (changes[-1] * damping + rounding) / (1 - damping)
    return PageRank(graph.nodes, scores, float(bound), changes, len(changes), is_over(changes))


@operation(grows=("max_iter",))
def hits(graph: Data, *, tol: float = 1e-10, max_iter: int = 10_000, **job: Unpack[JobOptions]) -> Plan[Hits]:
    """Score the nodes of a graph as hubs and as authorities.

    Args:
        graph: The edges.
        tol: The estimated error at which to stop, summed over the nodes.
        max_iter: The most iterations. A larger number carries a stored job on.
    """
    _check(tol, max_iter)
    edges = read_graph(graph)
    return plan_on_graph(partial(_score_hubs, tol, max_iter), edges, edges.reading, job, max_iter, vectors=2)


def _score_hubs(tol: float, max_iter: int, run: Run, graph: Adjacency, label: str) -> Hits:
    """The part of equal hubs' authorities that lies along the top eigenvectors of AᵀA.

    A second, random start shows whether the top value is repeated, or else the gap that bounds the error.
    """
    size = len(graph.nodes)
    start = graph.rmatmat(np.column_stack([np.ones(size), stream(0, "hits").lognormal(size=size)]))
    if not start.any():
        raise InputError(f"{label} has no edge of any weight, so no node is a hub or an authority.")
    unit = start[:, 0].max()
    start /= unit

    def count_top(pairs: KrylovState) -> int:
        return int(np.count_nonzero(pairs.values >= (1 - _REPEATED) * pairs.values[0]))

    def is_over(pairs: KrylovState) -> bool:
        """The error is at most the residual over the gap, and √n times that summed over the nodes."""
        residuals = pairs.estimates
        is_exact, second = residuals <= NOISE * pairs.norm, pairs.values[-1] + residuals[-1]
        if is_exact.all() or (gap := pairs.values[0] - second) <= 0:
            return bool(is_exact.all())
        # Equal hubs may be exact at once. By Chebyshev's bound, a copy of their value would show by now.
        if not is_exact[-1] and (pairs.passes - 1) * np.arccosh(1 + 2 * gap / second) < np.log(
            2e3 * size**0.5
        ):
            return False
        error = 2 * pairs.residual_norms[0] / gap
        return bool(
            is_exact[0] or (error <= tol and error * size**0.5 <= tol * np.abs(pairs.find_vectors(1)).sum())
        )

    problem = Eigenproblem(
        lambda each: graph.gram(each / unit) / unit, min(2, size), min(2, size), 0, enough=is_over
    )
    pairs = find_eigenpairs(run, problem, orthonormalize(start), max_iter)
    top = pairs.find_vectors(count_top(pairs))
    # One more step makes the scores of nodes without such edges exactly 0.
    hubs = graph.matmat(np.abs(top @ (start[:, 0] @ top)))
    authorities = graph.rmatmat(hubs := hubs / hubs.sum())
    return Hits(
        graph.nodes,
        hubs,
        authorities / authorities.sum(),
        float(unit * np.sqrt(pairs.values[0])),
        count_top(pairs) == 1 if is_over(pairs) else None,
        pairs.history,
        pairs.passes,
        is_over(pairs),
    )


def _highest(scores: Floats, count: int) -> Any:
    place = -min(count, len(scores))
    contenders = np.flatnonzero(scores >= np.partition(scores, place)[place])
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]]


def _check(tol: float, max_iter: int) -> None:
    check_not_negative("tol", tol)
    whole_number("max_iter", max_iter)


def _iterate(
    run: Run,
    start: Floats,
    step: Callable[[Floats], Floats],
    is_over: Callable[[Floats], bool],
    limit: int,
) -> PageRankState:
    def ended(state: PageRankState) -> bool:
        return len(state.changes) >= limit or (len(state.changes) > 0 and is_over(state.changes))

    def advance(state: PageRankState) -> PageRankState:
        values = step(state.values)
        changes = np.append(state.changes, np.abs(values - state.values).sum())
        run.report(change=changes[-1])
        return PageRankState(values, changes)

    return run.loop("power", PageRankState(start, np.zeros(0)), advance, until=ended, limit=limit)
