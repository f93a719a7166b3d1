"""PageRank beside igraph and a plain loop, a graph larger than its workers, and a large sparse chain."""

import time
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import DATA, Row, fresh, overhead, peak_memory, speedup, timed, warm_cluster
from scipy import sparse

import tallgrass as tg
from tallgrass.graphs import adjacency


def random_edges(nodes, count, seed):
    """Links favour some targets, as on the web."""
    rng = np.random.default_rng(seed)
    targets = (nodes * rng.random(count) ** 2).astype(np.int64) * 7919 % nodes
    return np.column_stack([rng.integers(nodes, size=count), targets])


def plain_loop(edges, size):
    matrix = sparse.csr_array((np.ones(len(edges)), (edges[:, 1], edges[:, 0])), shape=(size, size))
    shares, scores = 0.85 / np.maximum(matrix.sum(axis=0), 1), np.full(size, 1 / size)
    while True:
        before, scores = scores, matrix @ (scores * shares)
        scores += (1 - scores.sum()) / size
        if np.abs(scores - before).sum() * 0.85 / 0.15 < 1e-10:
            return scores


def rows():
    import igraph

    edges, work = random_edges(10**6, 10**7, 0), "`pagerank`, 1,000,000 nodes and 10,000,000 edges"
    (ours, ranks), (plain, _) = timed(lambda: tg.pagerank(edges), lambda: plain_loop(edges, 10**6))
    [(theirs, peer)] = timed(lambda: igraph.Graph(10**6, edges, directed=True).pagerank(), repeats=1)
    note = (
        f"differ by {np.abs(ranks.scores - np.take(peer, ranks.nodes)).sum():.0e}; bound "
        f"{ranks.error_bound:.0e}"
    )
    yield speedup(work, "igraph, with its graph building", ours, theirs, 4, note)
    yield overhead(work, "a plain SciPy loop", ours, plain, 1)
    yield large_graph(edges)
    yield sparse_chain()


def per_edge(call, count):
    """Nanoseconds for each edge and iteration, without the building; the seconds in all; the iterations."""
    moments = []

    def noting(original):
        return lambda self, values: (moments.append(time.perf_counter()), original(self, values))[1]

    originals = {kind: kind.rmatmat for kind in (adjacency.HeldAdjacency, adjacency.StoredAdjacency)}
    for kind, original in originals.items():
        kind.rmatmat = noting(original)
    [(seconds, ranks)] = timed(call, repeats=1)
    for kind, original in originals.items():
        kind.rmatmat = original
    return 1e9 * np.diff(moments).mean() / count, seconds, ranks.iterations


def large_graph(small_edges):
    folder = DATA / "edges"
    folder.mkdir(exist_ok=True)
    for part in range(25):
        if not (path := folder / f"{part}.parquet").exists():
            table = pa.table(
                dict(zip(["source", "target"], random_edges(10**7, 8 * 10**6, part).T, strict=True))
            )
            pq.write_table(table, path, use_dictionary=False)
    small, _, _ = per_edge(lambda: tg.pagerank(small_edges), 10**7)
    with warm_cluster(memory="2GB") as client, peak_memory(client) as peak:
        large, seconds, iterations = per_edge(lambda: tg.pagerank(folder, out=fresh("ranks")), 2 * 10**8)
    note = f"{seconds:.0f} s in all, {iterations} iterations; workers peak at {peak.workers / 1e6:,.0f} MB"
    figures = f"{large:.1f} ns", f"{small:.1f} ns", f"{large / small:.1f}x the time"
    work = "`pagerank`, an edge and iteration, 200,000,000 edges from Parquet, 2 GB workers"
    return Row(
        work, "the same on 10,000,000", *figures, "3x", large <= 3 * small and peak.workers < 2e9, note
    )


def sparse_chain():
    peaks = []
    for size in (250_000, 1_000_000):
        targets = np.random.default_rng(0).integers(size, size=5 * size)
        moves = sparse.csr_array((np.full(5 * size, 0.2), targets, 5 * np.arange(size + 1)))
        tracemalloc.start()
        [(seconds, law)] = timed(lambda moves=moves: tg.MarkovChain(moves).stationary(), repeats=1)
        peaks.append(tracemalloc.get_traced_memory()[1] / moves.nnz)
        tracemalloc.stop()
    note = f"{seconds:.0f} s; residual {np.abs(law @ moves - law).sum():.0e}"
    figures = f"{peaks[1]:.0f} bytes", f"{peaks[0]:.0f} bytes", f"{peaks[1] / peaks[0]:.2f}x"
    work = "stationary distribution of 1,000,000 states, memory for each non-zero"
    return Row(work, "the same on 250,000", *figures, "level", peaks[1] < 1.2 * peaks[0], note)
