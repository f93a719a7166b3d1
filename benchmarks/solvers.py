"""The iterative solvers on hard input: sparse, wide, or with values that lie close together."""

import time
from functools import partial

import anndata
import numpy as np
from commands import TALLGRASS
from files import write_sparse
from harness import Row, made, overhead, speedup, timed, whole_command
from scipy import sparse
from scipy.sparse.linalg import svds
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer

import tallgrass as tg


def passes(work, count, most):
    return Row(work, "", f"{count:,} passes", "", "", f"{most:,}", count <= most)


def gap_rows():
    paths = (sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side)) for side in (60, 67))
    found = tg.power_iteration(sparse.kronsum(*paths, format="csr"), 3)
    assert found.converged
    yield passes("`power_iteration`, the Laplacian of a grid of 60 x 67, k = 3", found.iterations, 100)

    edges = np.random.default_rng(0).integers(10_000, size=(50_000, 2))
    weights = np.repeat([1, 0.986], len(edges))
    found = tg.hits(np.column_stack([np.vstack([edges, edges + 10_000]), weights]))
    assert found.converged
    yield passes("`hits`, with a gap of 1.4% under the top singular value", found.iterations, 50)


def sparse_pca_rows():
    for rows, width, k, target in ((60_000, 15_000, 30, 2), (200_000, 20_000, 50, 3)):
        path = made(f"words-{rows}.h5ad", partial(write_sparse, count=rows, width=width))
        arpack = PCA(k, svd_solver="arpack", tol=1e-4, random_state=0)
        (ours, fit), (theirs, peer) = timed(
            partial(tg.pca, path, k), partial(arpack.fit, anndata.read_h5ad(path).X), repeats=3
        )
        gap = np.abs(fit.explained_variance / peer.explained_variance_ - 1).max()
        work, note = f"`pca` from disk, k = {k}, sparse {rows:,} x {width:,}", f"{fit.passes} passes"
        note += f"; variances differ by {gap:.0e}"
        yield speedup(work, "scikit-learn's ARPACK, in memory", ours, theirs, target, note)


def documents(count=30_000, words=100_000, length=42, topics=100):
    """TF-IDF of words by Zipf's law. Each document takes half of them in the order of its topic."""
    rng = np.random.default_rng(0)
    weights = 1 / np.arange(3, words + 3)
    ranks = rng.choice(words, (count, length), p=weights / weights.sum())
    shifts = rng.integers(words, size=topics)[rng.integers(topics, size=(count, 1))]
    columns = (ranks + shifts * (rng.random(ranks.shape) < 0.5)) % words
    cells = np.repeat(np.arange(count), length), columns.ravel()
    counts = sparse.csr_array((np.ones(ranks.size), cells), (count, words))
    return TfidfTransformer().fit_transform(counts)


def processor_times(*functions):
    """For each, the least of three, and its value."""
    found = [[] for _ in functions]
    for _ in range(3):
        for function, own in zip(functions, found, strict=True):
            began, value = time.process_time(), function()
            own.append((time.process_time() - began, value))
    return [min(each, key=lambda pair: pair[0]) for each in found]


def text_rows():
    matrix = documents()
    (ours, fit), (theirs, peer) = processor_times(
        partial(tg.svd, matrix, 50), partial(svds, matrix, 50, rng=0)
    )
    note = f"{fit.passes} passes; values differ by {np.abs(fit.s / peer[1][::-1] - 1).max():.0e}"
    work = f"`svd`, top 50 of TF-IDF, 30,000 x 100,000 with {matrix.nnz:,} entries; processor time"
    yield overhead(work, "SciPy's `svds`", ours, theirs, 1, note)
    peak = whole_command(
        TALLGRASS, "svd", made("tfidf.npz", lambda path: sparse.save_npz(path, matrix)), "-k", 50
    ).peak
    yield Row("Its memory, as a command", "", f"{peak / 1e6:,.0f} MB", "", "", "700 MB", peak <= 7e8)


def wide_rows():
    rng = np.random.default_rng(0)
    data = rng.standard_normal((1000, 20_000)) + rng.standard_normal((1000, 5)) @ rng.normal(
        0, 0.3, (5, 20_000)
    )

    def by_rows():
        centred = data - data.mean(axis=0)
        squares, vectors = np.linalg.eigh(centred @ centred.T)
        return np.sqrt(squares[:-11:-1]), vectors[:, :-11:-1].T @ centred

    (ours, fit), (theirs, (values, _)) = processor_times(partial(tg.pca, data, 10), by_rows)
    note = f"values differ by {np.abs(fit.singular_values / values - 1).max():.0e}"
    work = "`pca`, k = 10, 1,000 x 20,000; processor time"
    yield overhead(work, "NumPy on the rows' Gram matrix", ours, theirs, 2, note)
