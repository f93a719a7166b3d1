"""A preconditioner for effects whose levels few rows join.

Once the main effect is eliminated, the equations of each other one are the Laplacian of a graph, in which a
main level links the levels that its rows have. Smoothed aggregation (Vaněk, Mandel and Brezina, 1996) solves
such equations in a few cycles, however long the paths in the graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyamg
from scipy import sparse
from scipy.sparse import csgraph

from tallgrass.linalg.core.small import Floats, nonzero, stack_rows
from tallgrass.stats.effects.cells import Cells

# This share of the diagonal makes the Laplacian regular.
_SHIFT = 1e-10


def make_preconditioner(cells: Cells, levels: int) -> Callable[[Floats], Floats]:
    """For so many levels of the other effects."""
    ends, others, weights = cells.over_parts("link", partial(_find_links, levels), np.zeros(0), stack_rows).T
    links = sparse.csr_array((weights, (ends.astype(np.int32), others.astype(np.int32))), (levels, levels))
    links = links + links.T
    degrees = nonzero(links.sum(axis=1))
    laplacian = sparse.csr_array(sparse.diags_array((1 + _SHIFT) * degrees) - links)
    cycle = pyamg.smoothed_aggregation_solver(
        laplacian,
        strength=("symmetric", {"theta": 0.0}),
        # The default weighting estimates a spectral radius from unseeded random numbers.
        smooth=("jacobi", {"weighting": "local"}),
        max_levels=30,
    ).aspreconditioner()
    # A constant on a connected set changes no fitted row, and the cycle would magnify its rounding.
    sets = csgraph.connected_components(links, directed=False)[1]
    members = sparse.csr_array((np.ones(levels), (np.arange(levels), sets)))
    shares = sparse.csr_array((degrees / np.bincount(sets, degrees)[sets], (np.arange(levels), sets)))

    def precondition(residuals: Floats) -> Floats:
        balanced = residuals - shares @ (members.T @ residuals)
        values = np.column_stack([cycle @ np.ascontiguousarray(each) for each in balanced.T])
        return np.asarray(values - members @ (shares.T @ values))

    return precondition


def _find_links(levels: int, ends: Any, cells: Any, weights: Floats, _: Floats) -> Floats:
    """Rows of two levels and a weight. A main level links the heaviest of its levels to each of the others.

    That is exact where it has two, and else has no more links than it has rows.
    """
    rows, found = slice(ends[0], ends[-1]), []
    for codes in cells[rows].T:
        own = weights[rows].copy() if len(weights) else np.ones(len(codes))
        shared = sparse.csr_array((own, codes.copy(), ends - ends[0]), (len(ends) - 1, levels))
        shared.sum_duplicates()
        firsts, counts = shared.indptr[:-1], np.diff(shared.indptr)
        totals, most = (
            np.repeat(each.reduceat(shared.data, firsts), counts) for each in (np.add, np.maximum)
        )
        heaviest = np.maximum.reduceat(np.where(shared.data == most, shared.indices, -1), firsts)
        to_heaviest = sparse.csc_array((np.ones(len(firsts)), heaviest, np.arange(len(ends))), shared.T.shape)
        shared.data *= 1 - shared.data / totals
        # A product adds up equal links without sorting them.
        links = (to_heaviest.tocsr() @ shared).tocoo()
        found.append(np.column_stack([links.row, links.col, links.data])[links.row != links.col])
    return np.concatenate(found)
