"""Gaussian mixtures by EM, one pass an iteration, from the best of several starts on a sample of the rows."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np

from tallgrass.arguments import check_not_negative, whole_number
from tallgrass.data.block import Block, RowMap
from tallgrass.data.dask_array import da
from tallgrass.data.read import Data, Missing, read
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.display.charts import Bars, Chart, Curve
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, MemoryRequired, Plan, TallOptions
from tallgrass.engine.results import (
    Application,
    Labelled,
    array,
    hidden,
    input_of,
    per_row,
    record,
    result,
    sample_of,
)
from tallgrass.engine.run import Run
from tallgrass.errors import InputError, StoreError
from tallgrass.linalg.core.charts import draw_gaussians
from tallgrass.linalg.core.small import Floats, dense, nonzero
from tallgrass.linalg.core.summarize import require_rows
from tallgrass.stats.gaussian.distribution import Covariance
from tallgrass.streams import stream

_STARTS = 8
_SAMPLED_ROWS = 10_000
_BATCH_ENTRIES = 1 << 16
# No component is narrower, in any direction, than this share of the columns' variance.
_LEAST_VARIANCE = 1e-10


@record("stats.Components")
class Components(NamedTuple):
    """Each covariance is root rootᵀ. Those `at_floor` have been widened to the least that is allowed."""

    weights: Floats
    means: Floats
    roots: Floats
    at_floor: Any

    def responsibilities(self, batches: Iterable[Batch]) -> Iterable[tuple[Floats, Floats, Floats]]:
        """Each batch as each component whitens it, its shares in each, and its log density."""
        k, size = self.means.shape
        whitening, origin = np.linalg.inv(self.roots), self.weights @ self.means
        mix = np.concatenate([whitening, whitening @ (origin - self.means)[..., None]], axis=2).reshape(
            -1, size + 1
        )
        log_constants = np.log(self.weights) - np.linalg.slogdet(self.roots)[1] - size / 2 * np.log(2 * np.pi)
        for batch in batches:
            rows = np.ones((size + 1, batch.shape[0]))
            np.subtract(dense(batch).T, origin[:, None], out=rows[:-1])
            white = (mix @ rows).reshape(k, size, -1)
            shares = log_constants[:, None] - np.einsum("kij,kij->kj", white, white) / 2
            top = shares.max(axis=0)
            # Smaller shares count for nothing, and their squares would be slow subnormal numbers.
            shares = np.exp(np.maximum(shares - top, -200))
            total = shares.sum(axis=0)
            yield white, shares / total, top + np.log(total)

    def shares(self, batch: Batch) -> Floats:
        return next(iter(self.responsibilities([batch])))[1].T

    def labels(self, batch: Batch) -> Any:
        return self.shares(batch).argmax(axis=1)


@record("stats.EmState")
class EmState(NamedTuple):
    """`log_likelihoods` has that of each iteration's components; the last are `fitted`."""

    fitted: Components
    proposed: Components
    log_likelihoods: Floats
    rows: int

    def gain(self) -> float:
        return (
            float(np.diff(self.log_likelihoods[-2:])[0] / self.rows)
            if len(self.log_likelihoods) > 1
            else np.inf
        )


@result("stats.Mixture")
class Mixture(Labelled):
    """Components in falling weight. `covariances` are whole matrices, whatever their kind.

    `collapsed` lists the components that have shrunk onto a point or a plane: their likelihood means little.
    """

    weights: Floats = array("component")
    means: Floats = array("component", "column")
    covariances: Floats = array("component", "column", "other_column", shown=False)
    log_likelihood: float
    log_likelihoods: Floats = array("iteration", shown=False)
    bic: float
    columns: list[str] | None
    rows: int
    dropped: int
    iterations: int
    collapsed: list[int]
    converged: bool
    components: Components = hidden()

    @per_row()
    def labels(self) -> RowMap:
        """Each row's likeliest component."""
        return RowMap(self.components.labels, (), np.int64)

    def predict(self, X: Data, missing: Missing = "error") -> da.Array:
        """The likeliest component of other rows, lazily."""
        return self._applied(X).lazily(missing)

    def predict_proba(self, X: Data, missing: Missing = "error") -> da.Array:
        """Each component's probability for each row, lazily."""
        return (
            self._applied(X)._replace(rows=RowMap(self.components.shares, self.weights.shape)).lazily(missing)
        )

    def _applied(self, data: Data) -> Application:
        table = self._matching(data, self.columns, self.means.shape[1])
        return Application("label", table, RowMap(self.components.labels, (), np.int64))

    def _charts(self) -> list[Chart]:
        try:
            table = input_of(self)
            rows = sample_of(
                da.concatenate([table.array.reshape(-1, table.width)[:, :2], self.labels[:, None]], axis=1)
            )
        except StoreError:
            rows = None
        return [
            draw_gaussians(self.means, self.covariances, self.columns, rows),
            Bars("Weights", "", "component", range(len(self.weights)), self.weights),
            Curve("Convergence", "iteration", "log-likelihood", self.log_likelihoods),
        ]

    def _warning(self) -> str | None:
        if not self.converged:
            return f"The likelihood was still rising after {self.iterations:,} iterations. Raise max_iter."
        if self.collapsed:
            return f"The components {self.collapsed} have collapsed onto repeated values. Pass a smaller k."
        return None


class _Em(NamedTuple):
    """`floor` is the least deviation in each column."""

    covariance: str
    floor: Floats

    def maximize(self, state: EmState, moments: Floats) -> EmState:
        """`moments` are those of [whitened rows | 1] in each component, and last the likelihood."""
        old, counts = state.proposed, moments[:-1, -1, -1]
        shifts = moments[:-1, :-1, -1:] / counts[:, None, None]
        scatter = moments[:-1, :-1, :-1] / counts[:, None, None] - shifts * shifts.mT
        new = self.components(
            counts, old.means + (old.roots @ shifts)[..., 0], old.roots @ scatter @ old.roots.mT
        )
        return EmState(old, new, np.append(state.log_likelihoods, moments[-1, 0, 0]), round(counts.sum()))

    def components(self, counts: Floats, means: Floats, covariances: Floats) -> Components:
        floor, eye = self.floor, np.eye(len(self.floor))
        if self.covariance == "isotropic":
            covariances, floor = (
                covariances.trace(0, 1, 2)[:, None, None] / len(eye) * eye,
                0 * floor + floor.min(),
            )
        values, axes = np.linalg.eigh(
            covariances * (1 if self.covariance == "full" else eye) / np.outer(floor, floor)
        )
        roots = floor[:, None] * axes * np.sqrt(np.maximum(values, 1))[:, None]
        return Components(counts / counts.sum(), means, roots, (values < 1).sum(axis=1))

    def in_memory(self, rows: Floats, start: Components, tol: float, limit: int) -> EmState:
        state, height = EmState(start, start, np.zeros(0), len(rows)), _batch_rows(start)
        batches = [rows[first : first + height] for first in range(0, len(rows), height)]
        while len(state.log_likelihoods) < limit and state.gain() > tol:
            state = self.maximize(state, _moments(state.proposed, batches))
        return state


def _estimate_cost(k: int, max_iter: int, table: Table) -> Cost:
    squares, sample = (
        8 * k * table.width**2,
        8 * (table.width + k) * max(_SAMPLED_ROWS, 10 * k * min(table.width, 100)),
    )
    return Cost(
        (2, 1 + max_iter),
        8 * squares + 6 * sample + 24 * table.longest_block + k * (1 << 21),
        2 * squares + sample,
        needs=(_find_memory(k, table),),
    )


def _find_memory(k: int, table: Table) -> MemoryRequired:
    return MemoryRequired(64 * k * table.width**2, f"{k:,} covariances", "reduce the columns with pca")


@operation(grows=("max_iter",))
def mixture(
    data: Data,
    k: int,
    covariance: Covariance = "full",
    *,
    tol: float = 1e-5,
    max_iter: int = 200,
    seed: int = 0,
    **job: Unpack[TallOptions],
) -> Plan[Mixture]:
    """Fit a mixture of k Gaussians by EM.

    Args:
        data: One observation in each row.
        k: The number of components.
        covariance: The kind of each component's.
        tol: Stop when an iteration adds less than this to the log-likelihood of a row.
        max_iter: The most iterations, each one pass. A larger number carries a stored job on.
        seed: The seed of the starts.
    """
    whole_number("k", k)
    whole_number("max_iter", max_iter)
    check_not_negative("tol", tol)
    return Plan(
        lambda run, table: _fit(run, table, k, covariance, tol, max_iter, seed),
        [read(data)],
        cost=partial(_estimate_cost, k, max_iter),
    )


def _require_squares(table: Table, rows: Floats) -> None:
    spans = np.ptp(rows / 2, axis=0)
    for at in np.flatnonzero((spans > 1e150) | ((spans > 0) & (spans < 1e-150))):
        raise InputError(
            f'{table.label}, column "{table.columns[at]}": its values span about {spans[at]:.0e}, so their '
            "variance is beyond float64. Rescale it."
        )


def _fit(run: Run, table: Table, k: int, covariance: str, tol: float, max_iter: int, seed: int) -> Mixture:
    size = table.width
    run.require_memory(_find_memory(k, table))
    rows = sample_rows(run, table, max(_SAMPLED_ROWS, 10 * k * size if size < 100 else 0), seed)
    if len(np.unique(rows, axis=0)) < k:
        raise InputError(f"{table.label} has fewer than {k:,} distinct rows to sample. Pass a smaller k.")
    _require_squares(table, rows)
    em = _Em(covariance, np.sqrt(_LEAST_VARIANCE) * nonzero((rows - rows[0]).std(axis=0)))
    flat = em.components(np.ones(1), rows[:1], np.atleast_2d(np.cov(rows.T, ddof=0))[None]).at_floor
    tries = run.map("start", partial(_try, em, rows, k, seed), range(_STARTS))
    best = max(tries, key=lambda state: ((state.proposed.at_floor <= flat).all(), state.log_likelihoods[-1]))
    (start,) = run.map("start", partial(em.in_memory, rows, tol=tol / 10, limit=500), [best.proposed])

    def iterate(state: EmState) -> EmState:
        moments: Floats = run.fold("expect", table, partial(_block_moments, state.proposed), np.add)
        if not np.isfinite(moments).all():
            raise InputError(
                f"Some rows of {table.label} lie too far from the others for float64. Leave them out."
            )
        state = em.maximize(state, moments)
        run.report(gain=state.gain())
        return state

    first = start._replace(log_likelihoods=np.zeros(0))
    run.set_goal("gain", tol)
    state = run.loop("em", first, iterate, until=lambda state: state.gain() <= tol, limit=max_iter)
    order = np.argsort(-state.fitted.weights, kind="stable")
    fitted, log_likelihood = (
        Components(*(field[order] for field in state.fitted)),
        float(state.log_likelihoods[-1]),
    )
    spreads = {"full": size * (size + 1) // 2, "diagonal": size, "isotropic": 1}[covariance]
    return Mixture(
        weights=fitted.weights,
        means=fitted.means,
        covariances=fitted.roots @ fitted.roots.mT,
        log_likelihood=log_likelihood,
        log_likelihoods=state.log_likelihoods,
        bic=float((k * (1 + size + spreads) - 1) * np.log(state.rows) - 2 * log_likelihood),
        columns=table.given_names,
        rows=state.rows,
        dropped=table.rows - state.rows,
        iterations=len(state.log_likelihoods),
        collapsed=np.flatnonzero(fitted.at_floor > flat).tolist(),
        converged=state.gain() <= tol,
        components=fitted,
    )


def _try(em: _Em, rows: Floats, k: int, seed: int, number: int) -> EmState:
    """From greedy k-means++ and k-means, on the columns as they are or, every other time, scaled."""
    rng = stream(seed, "start", number)
    points = (rows - rows.mean(axis=0)) / (em.floor if number % 2 else 1)
    squares = (points**2).sum(axis=1)

    def distances(centres: Floats) -> Floats:
        return np.asarray(squares + (centres**2).sum(axis=1)[:, None] - 2 * centres @ points.T).clip(1e-300)

    centres = points[rng.integers(len(points), size=1)]
    nearest = distances(centres)[0]
    while len(centres) < k:
        candidates = points[rng.choice(len(points), 2 + int(2 * np.log(k)), p=nearest / nearest.sum())]
        outcomes = np.minimum(nearest, distances(candidates))
        chosen = np.argmin(outcomes.sum(axis=1))
        centres, nearest = np.vstack([centres, candidates[chosen]]), outcomes[chosen]
    for _ in range(10):
        members = (distances(centres).argmin(axis=0) == np.arange(k)[:, None]) + 1e-12
        centres = members @ points / members.sum(axis=1)[:, None]
    counts = members.sum(axis=1)
    means = members @ rows / counts[:, None]
    scatters = np.array(
        [(rows - mean).T * member @ (rows - mean) for mean, member in zip(means, members, strict=True)]
    )
    # One row's worth of the pooled scatter keeps a small cluster from starting flat.
    covariances = (scatters + scatters.sum(axis=0) / len(rows)) / (counts + 1)[:, None, None]
    return em.in_memory(rows, em.components(counts, means, covariances), 1e-5, 100)


def _batch_rows(components: Components) -> int:
    return max(256, _BATCH_ENTRIES // components.means.size)


def _block_moments(components: Components, block: Block) -> Floats:
    return _moments(components, block.batches(_batch_rows(components)))


def _moments(components: Components, batches: Iterable[Batch]) -> Floats:
    k, size = components.means.shape
    moments = np.zeros((k + 1, size + 1, size + 1))
    for white, shares, log_density in components.responsibilities(batches):
        moments[:-1, :-1, -1:] += white @ shares[..., None]
        white *= np.sqrt(shares)[:, None]
        moments[:-1, :-1, :-1] += white @ white.mT
        moments[:-1, -1, -1] += shares.sum(axis=1)
        moments[-1, 0, 0] += log_density.sum()
    return moments


def sample_rows(run: Run, table: Table, count: int, seed: int) -> Floats:
    """Each row draws a ticket, and the lowest tickets win."""
    drawn = run.fold("sample", table, partial(_draw_rows, count, seed), partial(_keep_lowest, count))
    require_rows(table, len(drawn))
    return np.asarray(drawn[:, 1:])


def _draw_rows(count: int, seed: int, block: Block) -> Floats:
    tickets = stream(seed, "rows", block.start).random(block.stop - block.start)
    # Where rows are dropped, all tickets are kept at first, since it is not known how many will be used.
    bar = np.partition(tickets, count)[count] if count < len(tickets) and not block.drops else 1.0
    parts, first = [np.zeros((0, block.width + 1))], 0
    for batch in block.batches():
        own = tickets[first : (first := first + batch.shape[0])]
        parts.append(np.column_stack([own[own < bar], dense(batch[own < bar])]))
    return _keep_lowest(count, *parts)


def _keep_lowest(count: int, *parts: Floats) -> Floats:
    rows = np.vstack(parts)
    return rows[np.argsort(rows[:, 0], kind="stable")[:count]]
