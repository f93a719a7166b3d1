"""Stationary distributions and linear systems of a chain.

All work on `rates`, the probabilities of moving to another state. That of leaving a state is their sum,
never 1 minus that of staying, which would lose a rate of 1e-17.
"""

import warnings
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csgraph
from scipy.sparse import linalg as iterative

from tallgrass.errors import ConvergenceWarning
from tallgrass.linalg.core.small import Floats
from tallgrass.markov.structure import off_diagonal
from tallgrass.streams import stream

_MOST_DENSE = 2500
_FEW = 200
_GTH_PANEL = 64
_TINY = 1e-280


def solve_stationary(rates: Any) -> Floats:
    """Of an irreducible chain."""
    if rates.shape[0] > _FEW and (pi := _by_detailed_balance(rates)) is not None:
        return pi
    rounds = []
    while rates.shape[0] > _FEW and (gone := _find_cheap_states(rates)).sum() > len(gone) / 20:
        # As in GTH, paths through the eliminated states become moves between the others.
        kept = rates[~gone]
        inflow = kept[:, gone] @ sparse.diags_array(1 / rates[gone].sum(axis=1))
        rates = off_diagonal(kept[:, ~gone] + inflow @ rates[gone][:, ~gone])
        rounds.append((gone, inflow))
    pi = (
        _by_elimination(rates.toarray())
        if rates.shape[0] <= max(_MOST_DENSE, 2 * rates.nnz**0.5)
        else _by_iteration(rates)
    )
    for gone, inflow in reversed(rounds):
        whole = np.empty(len(gone))
        whole[~gone], whole[gone] = pi, pi @ inflow
        pi = whole / whole.sum()
    return pi


def solve_within(rates: Any, states: Any, right: Floats, transpose: bool = False) -> Floats:
    """(I - P) x = right on a set of states that the chain is sure to leave, with x = 0 outside."""
    own = rates[states]
    leaving = own.sum(axis=1)
    system = sparse.eye_array(len(states)) - sparse.diags_array(1 / leaving) @ own[:, states]
    scale = leaving.reshape(-1, *[1] * (right.ndim - 1))
    if len(states) <= _MOST_DENSE:
        outside = np.ones(rates.shape[0])
        outside[states] = 0
        lower, upper = _eliminate(np.column_stack([own[:, states].toarray(), own @ outside]))
        if transpose:
            return np.asarray(
                linalg.solve_triangular(lower.T, linalg.solve_triangular(upper.T, right, lower=True))
            )
        return np.asarray(linalg.solve_triangular(upper, linalg.solve_triangular(lower, right, lower=True)))
    columns = (right if transpose else right / scale).reshape(len(states), -1)
    found = _solve_sparse(sparse.csc_array(system.T if transpose else system), columns).reshape(right.shape)
    return np.asarray(found / scale if transpose else found)


def _eliminate(rates: Floats) -> tuple[Floats, Floats]:
    """L and U of I - P, without a subtraction (Grassmann, Taksar and Heyman 1985). The last column is the
    rate of leaving the states altogether."""
    size = len(rates)
    pivots = np.empty(size)
    for first in range(0, size, _GTH_PANEL):
        stop = min(first + _GTH_PANEL, size)
        for at in range(first, stop):
            rates[at, at + 1 :] += rates[at, first:at] @ rates[first:at, at + 1 :]
            rates[at + 1 :, at] += rates[at + 1 :, first:at] @ rates[first:at, at]
            pivots[at] = max(rates[at, at + 1 :].sum(), _TINY)
            rates[at + 1 :, at] /= pivots[at]
        rates[stop:, stop:] += rates[stop:, first:stop] @ rates[first:stop, stop:]
    return np.eye(size) - np.tril(rates[:, :-1], -1), np.diag(pivots) - np.triu(rates[:, :-1], 1)


def _by_elimination(rates: Floats) -> Floats:
    lower, pi = _eliminate(np.column_stack([rates, np.zeros(len(rates))]))[0], np.ones(len(rates))
    for at in range(len(rates) - 2, -1, -1):
        pi[at] = -pi[at + 1 :] @ lower[at + 1 :, at]
        pi[at:] /= pi[at:].sum()
    return pi


def _by_detailed_balance(rates: Any) -> Floats | None:
    """Along a spanning tree, in logarithms. None unless the chain is reversible."""
    back = sparse.csr_array(rates.T)
    back.sort_indices()
    rates.sort_indices()
    if not (np.array_equal(rates.indptr, back.indptr) and np.array_equal(rates.indices, back.indices)):
        return None
    ratios = sparse.csr_array(
        (np.log(rates.data) - np.log(back.data), rates.indices, rates.indptr), shape=rates.shape
    )
    parents = csgraph.breadth_first_order(rates, 0)[1].clip(min=0)
    logs = ratios[parents, np.arange(len(parents))].astype(np.longdouble)
    while parents.any():
        logs, parents = logs + logs[parents], parents[parents]
    sources = np.repeat(np.arange(len(logs)), np.diff(rates.indptr))
    if np.abs(logs[sources] + ratios.data - logs[rates.indices]).max() > 1e-11:
        return None
    pi = np.exp((logs - logs.max()).astype(float))
    return np.asarray(pi / pi.sum())


def _find_cheap_states(rates: Any) -> Any:
    """States whose elimination adds no moves, and of which no two are neighbours."""
    size, (sources, targets) = rates.shape[0], rates.nonzero()
    inward, outward = np.bincount(targets, minlength=size), np.diff(rates.indptr)
    cheap = (inward * outward <= inward + outward) & (rates.sum(axis=1) > _TINY**0.5)
    # A hub goes last, or it would hold up all its neighbours.
    turns = np.where(
        cheap, stream(size, "eliminate").permutation(size) + size * (inward + outward > 8), 2 * size
    )
    cheap[np.where(turns[sources] > turns[targets], sources, targets)] = False
    return cheap


def _by_iteration(rates: Any) -> Floats:
    """On the chain of jumps. Two starts must agree, since a small step may only mean a slow chain."""
    size, leaving = rates.shape[0], np.maximum(rates.sum(axis=1), _TINY)
    jumps = sparse.csr_array(rates.T @ sparse.diags_array(1 / leaving))
    pis = np.column_stack([np.ones(size), stream(size, "start").exponential(size=size) ** 4])
    pis /= pis.sum(axis=0)
    for _ in range(30):
        for _ in range(20):
            pis = 0.2 * pis + 0.8 * (jumps @ pis)
        if np.abs(np.diff(pis)).sum() < 1e-13:
            pi = pis[:, 0] / leaving
            return np.asarray(pi / pi.sum())
    anchor = int(np.argmax(pis[:, 0]))
    others = np.delete(np.arange(size), anchor)
    pi = np.insert(
        solve_within(rates, others, rates[[anchor]].toarray()[0, others], transpose=True).clip(min=0),
        anchor,
        1,
    )
    return np.asarray(pi / pi.sum())


def _solve_sparse(system: Any, columns: Floats) -> Floats:
    """By BiCGSTAB, and where that is slow by GMRES with an incomplete LU, whose fill is bounded."""
    found, factors = np.empty_like(columns), None

    def find_residual(x: Floats, right: Floats) -> float:
        return float(np.abs(system @ x - right).max() / max(np.abs(x).max(), _TINY))

    for at, right in enumerate(columns.T):
        with np.errstate(all="ignore"):
            x = iterative.bicgstab(system, right, rtol=1e-14, maxiter=1 if factors else 150)[0]
        if not find_residual(x, right) < 1e-14:
            factors = factors or iterative.spilu(system, drop_tol=1e-14, fill_factor=30, diag_pivot_thresh=0)
            guide = iterative.LinearOperator(system.shape, factors.solve)
            x = iterative.gmres(system, right, factors.solve(right), rtol=1e-13, M=guide, maxiter=10)[0]
        if not find_residual(x, right) < 1e-11:
            residual = find_residual(x, right)
            message = f"A sparse solve stopped with a residual of {residual:.1e}, so the result is rough."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        found[:, at] = x
    return found
