"""Passes that the eigensolver takes where the eigenvalues lie close together."""

import numpy as np
from harness import Row
from scipy import sparse

import tallgrass as tg


def passes(work, count, most):
    return Row(work, "", f"{count:,} passes", "", "", f"{most:,}", count <= most)


def rows():
    paths = (sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side)) for side in (60, 67))
    found = tg.power_iteration(sparse.kronsum(*paths, format="csr"), 3)
    assert found.converged
    yield passes("`power_iteration`, the Laplacian of a grid of 60 x 67, k = 3", found.iterations, 100)

    edges = np.random.default_rng(0).integers(10_000, size=(50_000, 2))
    weights = np.repeat([1, 0.986], len(edges))
    found = tg.hits(np.column_stack([np.vstack([edges, edges + 10_000]), weights]))
    assert found.converged
    yield passes("`hits`, with a gap of 1.4% under the top singular value", found.iterations, 50)
