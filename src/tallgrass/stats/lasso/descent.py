"""The elastic net on a quadratic: minimise xᵀH x / 2 - bᵀx + Σ (l1 |x| + l2 x² / 2).

Coordinate descent finds the signs, and conjugate gradients then go where it would crawl.
"""

from typing import Any

import numpy as np
from scipy import sparse

from tallgrass.linalg.core.compiling import compiled
from tallgrass.linalg.core.small import Floats

_MOST_ROUNDS, _SWEEPS = 50, 4


def minimize(hessian: Any, linear: Floats, start: Floats, l1: Floats, l2: Floats, tol: float) -> Floats:
    """Until no optimality condition is off by `tol`. H is dense or CSR. An entry with no diagonal stays."""
    x, diagonal = start.copy(), hessian.diagonal()
    for _ in range(_MOST_ROUNDS):
        support = np.flatnonzero(x)
        score = linear - x[support] @ hessian[support]
        excess = np.where(x, np.abs(score - l2 * x - l1 * np.sign(x)), np.abs(score) - l1) * (diagonal > 0)
        if not excess.max() > tol:
            break
        active = np.flatnonzero(((x != 0) | (excess > 0)) & (diagonal > 0))
        own = x[active]
        if sparse.issparse(hessian):
            part = hessian[active][:, active]
            rows = part.data, part.indices.astype(np.int32), part.indptr.astype(np.int64)
        else:
            ends = np.arange(len(active) + 1) * len(active)
            rows = hessian[np.ix_(active, active)].ravel(), np.zeros(0, np.int32), ends
        _descend(rows, diagonal[active], score[active], own, l1[active], l2[active], tol / 4)
        x[active] = own
    return x


@compiled
def _descend(
    rows: Any, diagonal: Floats, score: Floats, x: Floats, l1: Floats, l2: Floats, tol: float
) -> None:
    """`score` is b - H x, and stays so."""
    for _ in range(_MOST_ROUNDS):
        for _ in range(_SWEEPS):
            largest = 0.0
            for at in range(len(x)):
                whole, curvature = score[at] + diagonal[at] * x[at], diagonal[at] + l2[at]
                best = np.sign(whole) * max(abs(whole) - l1[at], 0.0) / curvature
                if best != x[at]:
                    largest = max(largest, abs(best - x[at]) * curvature)
                    _add_row(rows, at, x[at] - best, score)
                    x[at] = best
            if largest <= tol:
                return
        _solve_with_signs(rows, diagonal + l2, score, x, l1, l2, tol)


@compiled
def _solve_with_signs(
    rows: Any, curvatures: Floats, score: Floats, x: Floats, l1: Floats, l2: Floats, tol: float
) -> None:
    """Conjugate gradients for the entries that are not 0. One that reaches 0 stays there."""
    direction, size_before = np.zeros(len(x)), np.inf
    for _ in range(2 * len(x) + 10):
        residual = (score - l2 * x - l1 * np.sign(x)) * ((x != 0) | (l1 == 0))
        if np.abs(residual).max() <= tol:
            return
        size = (residual**2 / curvatures).sum()
        direction = residual / curvatures + size / size_before * direction
        product, room, nearest = np.zeros(len(x)), np.inf, -1
        for at in range(len(x)):
            if direction[at]:
                _add_row(rows, at, direction[at], product)
            if l1[at] and x[at] * direction[at] < 0 and -x[at] / direction[at] < room:
                room, nearest = -x[at] / direction[at], at
        curvature = (direction * (product + l2 * direction)).sum()
        step = min(room, (residual * direction).sum() / curvature if curvature > 0 else np.inf)
        if not 0 < step < np.inf:
            return
        x += step * direction
        score -= step * product
        size_before = size
        if step == room:
            x[nearest], size_before = 0.0, np.inf


@compiled
def _add_row(rows: Any, row: int, factor: float, target: Floats) -> None:
    """`rows` are CSR's three arrays, without indices if it is dense."""
    data, indices, ends = rows
    values = data[ends[row] : ends[row + 1]]
    if len(indices):
        places = indices[ends[row] : ends[row + 1]]
        for at in range(len(values)):
            target[np.uint32(places[at])] += factor * values[at]
    else:
        for at in range(len(values)):
            target[at] += factor * values[at]
