"""Principal components of rows with gaps, by EM for probabilistic PCA (Tipping and Bishop, 1999).

Each step also learns the mean and the covariance of the scores and takes them out again (Liu, Rubin and Wu,
1998), and pairs of steps are extrapolated (Varadhan and Roland, 2008). Plain EM would take hundreds.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tallgrass.data.block import Block
from tallgrass.data.prepared.filled import fill_gaps
from tallgrass.data.source import Batch, canonical
from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost, MemoryRequired
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.moments import Moments
from tallgrass.linalg.core.operators import Standardized
from tallgrass.linalg.core.products import left_times, times
from tallgrass.linalg.core.shift import Shift, split_means
from tallgrass.linalg.core.small import EPS, Floats, column_norms, fix_signs
from tallgrass.linalg.core.spectrum import Solver, Spectrum
from tallgrass.linalg.core.triplets import Triplets

# The noise is held to this share of the total variance, where data of low rank would take it to 0.
_LEAST_NOISE = 1e-13
_BATCH_ENTRIES = 1 << 21


class ScorePosterior(NamedTuple):
    """Of some rows: their `values` with 0 in the `gaps`, and the mean and the covariance of their scores."""

    values: Batch
    gaps: Any
    means: Floats
    covariances: Floats
    log_likelihood: float


@record("linalg.GapModel")
class GapModel(NamedTuple):
    """A row less the `origin`, over the `scale`, is `loadings` times [scores, 1], with `noise`."""

    origin: Floats
    scale: Floats
    loadings: Floats
    noise: float

    def pair_loadings(self) -> Floats:
        return _pack(self.loadings[:, :, None] * self.loadings[:, None])

    def infer(self, batch: Batch, pairs: Floats) -> ScorePosterior:
        """Sums over the entries that a row has are those over all, less those over its gaps."""
        values, gaps = self._standardize(batch)
        products, count = times(values, self.loadings), self.loadings.shape[1] - 1
        gram = self.loadings.T @ self.loadings - _unpack(times(gaps, pairs), count + 1)
        precisions = gram[:, :-1, :-1] + self.noise * np.eye(count)
        sides, inverses = products[:, :-1] - gram[:, :-1, -1], np.linalg.inv(precisions)
        means = np.linalg.solve(precisions, sides[..., None])[..., 0]
        squares = _sum_squares(values) - 2 * products[:, -1].sum() + gram[:, -1, -1].sum()
        free = np.prod(batch.shape) - gaps.nnz - means.size
        deviance = (squares - np.vdot(sides, means)) / self.noise + free * np.log(self.noise)
        deviance += np.linalg.slogdet(precisions).logabsdet.sum()
        return ScorePosterior(values, gaps, means, self.noise * inverses, -deviance / 2)

    def _standardize(self, batch: Batch) -> tuple[Batch, Any]:
        if not sparse.issparse(batch):
            values = (batch - self.origin) / self.scale
            values[is_gap := np.isnan(values)] = 0
            return values, sparse.csr_array(is_gap).astype(float)
        values = canonical(Shift(self.origin)(batch)).astype(float)
        gaps = sparse.csr_array(
            (1.0 * np.isnan(values.data), values.indices.copy(), values.indptr.copy()), batch.shape
        )
        gaps.eliminate_zeros()
        values.data = np.nan_to_num(values.data) / self.scale[values.indices]
        return values, gaps


@dataclass(frozen=True)
class GapScorer:
    """The coordinates along `axes` of rows whose gaps are filled with what the model expects of them."""

    model: GapModel
    axes: Floats
    takes_gaps = True

    def __call__(self, batch: Batch) -> Floats:
        model = self.model
        found, (loadings, centre) = model.infer(batch, model.pair_loadings()), np.hsplit(model.loadings, [-1])
        rows, columns = found.gaps.nonzero()
        expected = np.einsum("ij,ij->i", found.means[rows], loadings[columns]) + centre[columns, 0]
        filled = sparse.csr_array((expected, (rows, columns)), batch.shape)
        return np.asarray(times(found.values, self.axes) + filled @ self.axes - centre.T @ self.axes)


@record("linalg.EMState")
class _State(NamedTuple):
    """`residuals` tell how far the last step moved each component, as a share of its size."""

    model: GapModel
    residuals: Floats
    passes: int


def estimate_em_cost(a: Table, k: int, max_iter: int) -> Cost:
    size = 8 * a.width * (k + 1) ** 2
    need = MemoryRequired(5 * size, f"Imputing {a.width:,} columns from {k:,} components", "pass a smaller k")
    return Cost(
        (3, 3 * max_iter + 20), need.size + 48 * _BATCH_ENTRIES, size, 8 * k, None, (need,), need.size
    )


def solve_with_gaps(
    run: Run, a: Table, found: Moments, solver: Solver, scales: bool, weights: Floats | None
) -> tuple[Spectrum, GapModel]:
    """Every column has a value. It starts from the components of the rows filled with the means."""
    k, rows = int(solver.k or 0), found.rows
    if k >= a.width:
        raise InputError(
            f"k is {k:,}, but with gaps it must be less than the {a.width:,} columns that have values."
        )
    run.require_memory(*estimate_em_cost(a, k, 0).needs)
    deviations = found.spread / np.sqrt(np.maximum(found.counts - 1, 1))
    scale = np.where(scales & (deviations > 4 * EPS * np.abs(found.mean)), deviations, 1.0)
    with np.errstate(divide="ignore"):
        scale = scale if weights is None else scale / np.sqrt(weights)
    filled = fill_gaps(a, "mean", means=found.mean)
    first = solver._replace(tol=max(solver.tol, 1e-3), max_iter=20).solve(run, filled, "centred", scale**-2.0)
    if not first.total:
        raise InputError(f"No column of {a.label} varies, so there is nothing to impute from.")
    floor = _LEAST_NOISE * first.total**2 / rows
    noise = max(first.frobenius_error**2 / rows / (a.width - k), floor)
    lengths = np.sqrt(np.maximum(first.triplets.values**2 / rows - noise, noise / 100))
    origin = split_means(found.mean, 0.0, deviations)[0] if a.sparse else found.mean
    loadings = np.column_stack([first.triplets.vectors * lengths, (found.mean - origin) / scale])
    start = _State(GapModel(origin, scale, loadings, noise), np.full(k, np.inf), 1 + first.triplets.passes)
    run.set_goal("residual", solver.tol)
    advance = partial(_extrapolate, run, partial(_take_step, run, a, floor))
    end = run.loop(
        "em", start, advance, until=lambda at: at.residuals.max() <= solver.tol, limit=solver.max_iter
    )

    model, (vectors, lengths, _) = end.model, np.linalg.svd(end.model.loadings[:, :-1], full_matrices=False)
    values = np.sqrt(rows * (lengths**2 + model.noise))
    rest = np.sqrt(rows * model.noise * (a.width - k))
    is_used = np.isfinite(scale)
    offset = np.where(is_used, model.loadings[:, -1] * np.where(is_used, scale, 0), found.mean - origin)
    matrix = Standardized(origin, offset, scale)
    triplets = Triplets(values, fix_signs(vectors), end.residuals * values, end.passes)
    total, converged = float(np.hypot(np.linalg.norm(values), rest)), bool(end.residuals.max() <= solver.tol)
    return Spectrum("em", matrix, rows, triplets, converged, total, rest, 0.0), model


def _extrapolate(run: Run, take_step: Any, state: _State) -> _State:
    """Two steps, an extrapolation from them, and a step from there unless that has lost likelihood."""
    once, _ = take_step(state.model)
    twice, least = take_step(once)
    points = [np.append(each.loadings, np.sqrt(each.noise)) for each in (state.model, once, twice)]
    first, second = points[1] - points[0], points[2] - 2 * points[1] + points[0]
    reach = np.clip(np.linalg.norm(first) / (np.linalg.norm(second) or 1.0), 1, 100)
    beyond = points[0] + 2 * reach * first + reach**2 * second
    noise = max(beyond[-1], points[2][-1] / 4) ** 2
    before = twice._replace(loadings=beyond[:-1].reshape(twice.loadings.shape), noise=noise)
    after, value = take_step(before)
    if not value >= least:
        before, after = once, twice
    _, lengths, turn = np.linalg.svd(after.loadings[:, :-1], full_matrices=False)
    change = after.loadings - before.loadings
    moves = np.hypot(column_norms(change[:, :-1] @ turn.T), np.linalg.norm(change[:, -1]))
    residuals = np.hypot(moves, after.noise**0.5 - before.noise**0.5) / np.sqrt(lengths**2 + after.noise)
    run.report(residual=residuals.max())
    return _State(after, residuals, state.passes + 3)


def _take_step(run: Run, a: Table, floor: float, model: GapModel) -> tuple[GapModel, float]:
    """With the log-likelihood before it. Each column is regressed on [scores, 1] where it has values."""
    size = model.loadings.shape[1]
    of_all, of_gaps, products, (squares, log_likelihood) = run.fold("em", a, partial(_sum_block, model), _add)
    grams = _unpack(of_all - of_gaps, size)
    entries, moments = grams[:, -1, -1].sum(), _unpack(of_all, size)[0]
    loadings = np.linalg.solve(grams + 1e-14 * np.diag(np.diag(moments)), products[..., None])[..., 0]
    noise = max((squares - np.vdot(loadings, products)) / entries, floor)
    mean = moments[-1, :-1] / moments[-1, -1]
    variances, axes = np.linalg.eigh(moments[:-1, :-1] / moments[-1, -1] - np.outer(mean, mean))
    root = (axes * np.sqrt(np.maximum(variances, 0))) @ axes.T
    loadings = np.column_stack([loadings[:, :-1] @ root, loadings @ np.append(mean, 1)])
    return model._replace(loadings=loadings, noise=float(noise)), float(log_likelihood)


def _sum_block(model: GapModel, block: Block) -> tuple[Floats, ...]:
    """The moments of [scores, 1], over all rows and each column's gaps, and its products with the values."""
    pairs, size = model.pair_loadings(), model.loadings.shape[1]
    sums = np.zeros((1, pairs.shape[1])), np.zeros(pairs.shape), np.zeros(model.loadings.shape), np.zeros(2)
    rows = _BATCH_ENTRIES // max(4 * size**2, 1 if block.is_sparse else block.width)
    for batch in block.with_gaps(max(64, rows)):
        found = model.infer(batch, pairs)
        scores = np.column_stack([found.means, np.ones(batch.shape[0])])
        moments = scores[:, :, None] * scores[:, None]
        moments[:, :-1, :-1] += found.covariances
        own = _pack(moments)
        by_column = left_times(own.T, found.gaps).T, left_times(scores.T, found.values).T
        totals = np.array([_sum_squares(found.values), found.log_likelihood])
        for total, each in zip(sums, (own.sum(axis=0), *by_column, totals), strict=True):
            total += each
    return sums


def _add(a: tuple[Floats, ...], b: tuple[Floats, ...]) -> tuple[Floats, ...]:
    return tuple(map(np.add, a, b))


def _sum_squares(values: Batch) -> Any:
    entries = values.data if sparse.issparse(values) else values
    return np.vdot(entries, entries)


def _pack(symmetric: Floats) -> Floats:
    """The upper triangle of each matrix."""
    return np.ascontiguousarray(symmetric[:, *np.triu_indices(symmetric.shape[1])])


def _unpack(packed: Floats, size: int) -> Floats:
    whole, (rows, columns) = np.empty((len(packed), size, size)), np.triu_indices(size)
    whole[:, rows, columns] = whole[:, columns, rows] = packed
    return whole
