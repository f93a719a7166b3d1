"""A graph's adjacency matrix, for products with vectors: in this process, or in stored blocks of rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from scipy import sparse

from tallgrass.data.block import Block
from tallgrass.data.lazy import compute_blocks
from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost, JobOptions, Plan
from tallgrass.engine.results import Result
from tallgrass.engine.run import Checkpoints, Columns, Run, load_part
from tallgrass.errors import InputError
from tallgrass.graphs.edges import (
    EdgeReading,
    Edges,
    Ids,
    block_ids,
    ids_of,
    labels_of,
    merge_ids,
    read_edges,
    require_weights,
)
from tallgrass.graphs.graph import Graph
from tallgrass.linalg.core.eigensolver import count_basis_vectors
from tallgrass.linalg.core.operators import Operator
from tallgrass.linalg.core.small import Floats

# A graph of up to so many edges is quicker in one process than on any cluster.
MOST_HELD_EDGES = 1 << 25
BLOCK_EDGES = 1 << 23
_MOST_SPANS = 1 << 16

R = TypeVar("R", bound=Result)


class Adjacency(Operator, Protocol):
    """A[i, j] is the weight from node i to node j."""

    nodes: Any

    def rmatmat(self, x: Floats) -> Floats:
        """Aᵀ x."""

    def gram(self, x: Floats) -> Floats:
        return self.rmatmat(self.matmat(x))

    def degrees(self) -> tuple[Floats, Any]:
        """Each node's total weight outward, and its number of edges either way."""

    def components(self) -> Any:
        """For each node, a number that it shares with those that it is joined to, in either direction."""


class HeldAdjacency(Adjacency):
    def __init__(self, table: Table, reading: EdgeReading) -> None:
        blocks = compute_blocks(require_weights(table), read_edges)
        ids = _find_declared_ids(reading) or ids_of(*(ends for edges in blocks for ends in edges[:2]))
        self.nodes = _labels(table, ids, reading)
        self._edges = _join_edges([_number_edges(ids, reading.mirror, edges) for edges in blocks])
        self.transposed = _rows(self._edges, 0, len(self.nodes), len(self.nodes))

    def rmatmat(self, x: Floats) -> Floats:
        return np.asarray(self.transposed @ x)

    def matmat(self, x: Floats) -> Floats:
        return np.asarray(self.transposed.T @ x)

    def components(self) -> Any:
        return _components(self.transposed)

    def degrees(self) -> tuple[Any, Any]:
        size, (sources, _, weights) = len(self.nodes), self._edges
        counts = np.bincount(sources, minlength=size)
        return counts * 1.0 if weights is None else np.bincount(sources, weights, size), counts + np.diff(
            self.transposed.indptr
        )


class _Blocks(NamedTuple):
    """Blocks of the rows of Aᵀ, from the nodes `cuts[b]` up to `cuts[b + 1]`."""

    scratch: Checkpoints
    cuts: list[int]

    def load(self, block: int) -> Any:
        weights, indices, ends = load_part(self.scratch, block)
        data = np.ones(len(indices)) if weights is None else weights
        return sparse.csr_array((data, indices, ends), shape=(len(ends) - 1, self.cuts[-1]))

    def counts(self, block: int) -> Any:
        return np.diff(load_part(self.scratch, block)[2])

    def components(self, block: int) -> Any:
        rows = self.load(block)
        ends = np.pad(rows.indptr, (self.cuts[block], self.cuts[-1] - self.cuts[block + 1]), "edge")
        return _components(sparse.csr_array((rows.data, rows.indices, ends), shape=(self.cuts[-1],) * 2))

    def rmatmat(self, block: int) -> Floats:
        return np.asarray(self.load(block) @ self.scratch.load("operand", copy=False))

    def matmat(self, block: int) -> Floats:
        values = self.scratch.load("operand", copy=False)[self.cuts[block] : self.cuts[block + 1]]
        return np.asarray(self.load(block).T @ values)


class StoredAdjacency(Adjacency):
    def __init__(self, run: Run, table: Table, reading: EdgeReading, scratch: Checkpoints) -> None:
        table = require_weights(table).replanned(max(table.longest_block, BLOCK_EDGES))
        ids = _find_declared_ids(reading) or run.fold("nodes", table, block_ids, merge_ids)
        self.nodes, self._run = _labels(table, ids, reading), run
        scratch.save("ids", ids)
        placed = partial(_read_numbered_edges, scratch, reading.mirror)
        size, counter = len(self.nodes), np.min_scalar_type(2 * table.rows)
        span = -(-size // _MOST_SPANS)
        leaf = partial(_degrees, placed, size, span, counter)
        self._counts, self._weights, arriving = run.fold("degrees", table, leaf, _add_degrees)
        # Each block gets about as many edges, and nodes, as fit a task.
        load = np.cumsum(arriving + span)
        cuts = np.unique([*span * np.searchsorted(load, np.arange(0, load[-1], BLOCK_EDGES)), size]).tolist()
        self._blocks, self._numbers = _Blocks(scratch, cuts), range(len(cuts) - 1)
        run.shuffle(
            scratch,
            table,
            len(cuts) - 1,
            partial(_by_target, placed, cuts),
            partial(_build_block, cuts),
        )

    def rmatmat(self, x: Floats) -> Floats:
        self._blocks.scratch.save("operand", x)
        return np.concatenate(self._run.map("multiply", self._blocks.rmatmat, self._numbers))

    def matmat(self, x: Floats) -> Floats:
        self._blocks.scratch.save("operand", x)
        product: Floats = self._run.fold("multiply", self._numbers, self._blocks.matmat, np.add)
        return product

    def components(self) -> Any:
        return self._run.fold("components", self._numbers, self._blocks.components, _merge_components)

    def degrees(self) -> tuple[Floats, Any]:
        inward = np.concatenate(self._run.map("count", self._blocks.counts, self._numbers))
        return self._weights if np.ndim(self._weights) else self._counts * 1.0, self._counts + inward


@contextmanager
def adjacency(run: Run, table: Table, reading: EdgeReading) -> Iterator[Adjacency]:
    if _is_held(table, reading):
        yield HeldAdjacency(table, reading)
    else:
        with run.scratch("graph") as scratch:
            yield StoredAdjacency(run, table, reading, scratch)


def plan_on_graph(
    work: Callable[[Run, Adjacency, str], R],
    graph: Graph,
    reading: EdgeReading,
    job: JobOptions,
    passes: int,
    vectors: int = 0,
    **arguments: object,
) -> Plan[R]:
    """`work` takes the adjacency matrix and the graph's label, and multiplies up to so many times.

    It may search for so many eigenvectors.
    """
    reading = reading if job.get("out") is None else reading.storable()
    require_weights(graph.edges)

    def on_adjacency(run: Run, table: Table) -> R:
        with adjacency(run, table, reading) as matrix:
            return work(run, matrix, table.label)

    cost = partial(_estimate_cost, reading, passes, vectors)
    return Plan(on_adjacency, [graph.edges], cost=cost, arguments={"reading": reading, **arguments})


def _is_held(table: Table, reading: EdgeReading) -> bool:
    return table.rows * (1 + reading.mirror) <= MOST_HELD_EDGES


def _estimate_cost(reading: EdgeReading, max_iter: int, vectors: int, table: Table) -> Cost:
    """As if each node had ten edges, which only a pass would tell."""
    edges = table.rows * (1 + reading.mirror)
    nodes = edges // 10 + 1
    basis = vectors and 8 * nodes * (count_basis_vectors(nodes, vectors, vectors) + 4 * vectors)
    if _is_held(table, reading):
        return Cost((1, 1), 0, 2 * edges, blocks=1, held=80 * edges + basis)
    blocks = -(-edges // BLOCK_EDGES)
    return Cost(
        (4, 3 + max_iter), 100 * BLOCK_EDGES + 6 * edges, 14 * edges, blocks=blocks, held=6 * edges + basis
    )


def _components(matrix: Any) -> Any:
    from scipy.sparse.csgraph import connected_components

    if not matrix.data.all():  # An edge of no weight joins nothing.
        (matrix := matrix.copy()).eliminate_zeros()
    return connected_components(matrix, directed=False)[1]


def _merge_components(one: Any, other: Any) -> Any:
    """Each node ties its component in the one to its component in the other."""
    size = len(one)
    ties = sparse.csr_array((np.ones(size), (one, size + other.astype(np.int64))), shape=(2 * size,) * 2)
    return np.unique(_components(ties)[one], return_inverse=True)[1].astype(np.int32)


def _find_declared_ids(reading: EdgeReading) -> Ids | None:
    return None if reading.labels is None else Ids(np.arange(len(reading.labels)))


def _labels(table: Table, ids: Ids, reading: EdgeReading) -> Any:
    labels = labels_of(table, ids) if reading.labels is None else reading.labels
    if not len(labels):
        raise InputError(f"{table.label} has no edges, so there is nothing to compute.")
    return labels


def _number_edges(ids: Ids, mirror: bool, edges: Edges) -> Edges:
    edges = ids.places(edges)
    if not mirror:
        return edges
    return _join_edges(
        [
            edges,
            _take_edges(Edges(edges.targets, edges.sources, edges.weights), edges.sources != edges.targets),
        ]
    )


def _take_edges(edges: Edges, index: Any) -> Edges:
    return Edges(
        edges.sources[index], edges.targets[index], None if edges.weights is None else edges.weights[index]
    )


def _join_edges(parts: list[Edges]) -> Edges:
    weights = [each.weights for each in parts if each.weights is not None]
    sources, targets = (np.concatenate([each[end] for each in parts]) for end in (0, 1))
    return Edges(sources, targets, np.concatenate(weights) if weights else None)


def _rows(edges: Edges, first: int, stop: int, size: int) -> Any:
    weights = np.ones(len(edges.sources)) if edges.weights is None else edges.weights
    targets = edges.targets - first if first else edges.targets
    entries = sparse.coo_array((weights, (targets, edges.sources)), shape=(stop - first, size))
    # Repeated edges add up in every product, so there is no need to sort them together.
    entries.has_canonical_format = True
    return entries.tocsr()


def _read_numbered_edges(scratch: Checkpoints, mirror: bool, block: Block) -> Edges:
    return _number_edges(scratch.load("ids", copy=False), mirror, read_edges(block))


def _degrees(placed: Any, size: int, span: int, counter: Any, block: Block) -> tuple[Any, Any, Any]:
    """Each node's edges and weight outward, and the edges into each span of nodes. They are kept small,
    since a worker holds several such results."""
    sources, targets, weights = placed(block)
    return (
        np.bincount(sources, None, size).astype(counter),
        0 if weights is None else np.bincount(sources, weights, size),
        np.bincount(targets // span, None, -(-size // span)),
    )


def _add_degrees(one: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(np.add, one, other))


def _by_target(placed: Any, cuts: list[int], block: Block) -> tuple[Any, Edges]:
    edges = placed(block)
    return np.repeat(np.arange(len(cuts) - 1, dtype=np.min_scalar_type(len(cuts))), np.diff(cuts))[
        edges.targets
    ], edges


def _build_block(cuts: list[int], block: int, pieces: list[Columns]) -> tuple[Any, Any, Any]:
    edges = _join_edges([Edges(*each) for each in pieces])
    rows = _rows(edges, cuts[block], cuts[block + 1], cuts[-1])
    return None if edges.weights is None else rows.data, rows.indices, rows.indptr
