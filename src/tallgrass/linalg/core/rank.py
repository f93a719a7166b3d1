"""Numerical rank, and minimum-norm solutions, from a small factor of the data."""

from typing import Any

import numpy as np
from scipy.linalg import lapack, qr, solve_triangular

from tallgrass.data.table import Table
from tallgrass.linalg.core.small import Floats, column_norms, nonzero

# Singular values of the column-scaled matrix below this share of the largest are rounding error. It does
# not grow with the rows: the error of the summary hardly does, and NIST's Filip has a true one at 2e-10.
RANK_CUTOFF = 1e-13
# For columns that were stored in coarser floats, it is so many epsilons: about ten times their rounding.
CUTOFF_EPSILONS = 2


def find_cutoff_factors(table: Table, cutoff: float = RANK_CUTOFF) -> Floats:
    """For each column, the factor on its norm with which `cutoff` suits the precision that it came in."""
    return np.maximum(CUTOFF_EPSILONS * table.find_epsilons() / cutoff, 1.0)


def scaled_svd(r: Floats, cutoff_factors: Any = 1.0) -> tuple[Floats, Floats, Floats, Floats]:
    """(u, s, vt, scales) with R = u diag(s) vt diag(scales), cut at the rank. Units don't affect it."""
    scales = nonzero(column_norms(r)) * cutoff_factors
    u, s, vt = np.linalg.svd(r / scales, full_matrices=False)
    rank = np.count_nonzero(s > RANK_CUTOFF * max(s[0], 1))
    return u[:, :rank], s[:rank], vt[:rank], scales


@np.errstate(all="ignore")
def is_plainly_regular(scaled: Floats) -> bool:
    """Whether a triangular factor of columns no longer than 1 is far from singular. It spares a large SVD."""
    if scaled.shape[0] != scaled.shape[1] or not scaled.size or np.tril(scaled, -1).any():
        return False
    inverse, singular = lapack.dtrtri(scaled)
    return bool(not singular and np.linalg.norm(inverse) * np.sqrt(len(scaled)) < 1e-3 / RANK_CUTOFF)


def find_rank(r: Floats, cutoff_factors: Any = 1.0) -> int:
    scaled = r / nonzero(column_norms(r)) / cutoff_factors
    if is_plainly_regular(scaled):
        return len(r)
    s = np.linalg.svd(scaled, compute_uv=False)
    return int(np.count_nonzero(s > RANK_CUTOFF * max(s[0], 1)))


def solve_least_norm(r: Floats, targets: Floats, cutoff_factors: Any = 1.0) -> tuple[Floats, int]:
    """The shortest x that minimises ‖R x - targets‖, and the rank of R.

    The rank is decided on scaled columns, but length is measured in the columns' own units.
    """
    u, s, vt, scales = scaled_svd(r, cutoff_factors)
    rank, width = vt.shape
    x = np.zeros((width, targets.shape[1]))
    if rank == 0:
        return x, 0
    # With y = scales * x, the minimisers are those with y[basic] + links @ y[free] = values.
    q, triangle, order = qr(vt, mode="economic", pivoting=True)
    basic, free = order[:rank], order[rank:]
    values = solve_triangular(triangle[:, :rank], q.T @ (u.T @ targets / s[:, None]))
    links = solve_triangular(triangle[:, :rank], triangle[:, rank:])
    # Between columns of very different units, a link of rounding size would carry real weight.
    links[
        np.abs(links) < RANK_CUTOFF / np.sqrt(width) * np.broadcast_to(cutoff_factors, width)[basic, None]
    ] = 0
    tied = links.any(axis=1)
    x[basic] = values / scales[basic, None]
    if tied.any():
        shared = np.concatenate([basic[tied], free])
        constraints = np.hstack([np.eye(int(tied.sum())), links[tied]]) * scales[shared]
        x[shared] = _solve_underdetermined(constraints, values[tied])
    return x, rank


def solve_truncated(r: Floats, targets: Floats, rcond: float) -> tuple[Floats, int]:
    """The same with singular values up to `rcond` times the largest taken as zero, as in NumPy."""
    u, s, vt = np.linalg.svd(r, full_matrices=False)
    rank = int(np.count_nonzero(s > rcond * s[0]))
    return vt[:rank].T @ (u[:, :rank].T @ targets / s[:rank, None]), rank


def find_independent_columns(r: Floats, scales: Floats, sort_keys: Any = None) -> list[int]:
    """The columns that don't depend on earlier ones, given the norms that their rounding goes with.

    With `sort_keys`, the earlier ones are those of a lower key.
    """
    scaled = r / nonzero(scales)
    height, width = scaled.shape
    if is_plainly_regular(scaled) or (
        height >= width > 0 and np.linalg.svd(scaled, compute_uv=False)[-1] > RANK_CUTOFF
    ):
        return list(range(width))
    kept: list[int] = []
    q, inverse = np.zeros((height, height)), np.zeros((height, height))
    for index in range(width) if sort_keys is None else np.argsort(sort_keys, kind="stable").tolist():
        rank, column = len(kept), scaled[:, index]
        basis = q[:, :rank]
        along = basis.T @ column
        rest = column - basis @ along
        rest -= basis @ (basis.T @ rest)
        # The remainder is judged beside the size of the combination that leaves it, as its rounding is.
        combination = np.append(-inverse[:rank, :rank] @ along, 1.0)
        size = np.linalg.norm(rest)
        if rank < height and size > RANK_CUTOFF * np.linalg.norm(combination):
            q[:, rank], inverse[: rank + 1, rank] = rest / size, combination / size
            kept.append(index)
    return sorted(kept)


def _solve_underdetermined(constraints: Floats, values: Floats) -> Floats:
    """Sorting and pivoting keep QR stable when the scales differ widely (Cox and Higham, 1998)."""
    by_size = np.argsort(-np.abs(constraints).max(axis=0), kind="stable")
    q, triangle, order = qr(constraints.T[by_size], mode="economic", pivoting=True)
    x: Floats = q @ solve_triangular(triangle, values[order], trans="T")
    return x[np.argsort(by_size)]
