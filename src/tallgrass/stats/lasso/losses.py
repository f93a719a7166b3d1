"""Half the deviance of standardised columns, with its derivatives, for several fits at once.

Fit 0 has all the rows, and each other one leaves out a fold. A point has an entry for each column `among`
a working set, and last the level.
"""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from tallgrass.data.block import Block
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.run import Run
from tallgrass.linalg.core.newton_cg import Link, Responses, find_centres
from tallgrass.linalg.core.operators import Standardized, TableOperator
from tallgrass.linalg.core.shift import Shift
from tallgrass.linalg.core.small import EPS, Floats, column_norms
from tallgrass.linalg.core.summarize import check_summary
from tallgrass.linalg.core.summary import Summary, merge_summaries
from tallgrass.stats.regression.families import FAMILIES
from tallgrass.stats.regression.folds import Folds
from tallgrass.stats.regression.iterative import RowReader
from tallgrass.stats.regression.problem import Problem, sum_folds, sum_rows

# Of all the fits' gradients in one pass, and of all their Hessians.
MOST_GRADIENT_ENTRIES, MOST_HESSIAN_ENTRIES = 1 << 25, 1 << 26
# Of a batch's linear predictors.
_BATCH_ENTRIES = 1 << 20
# Penalties share the Hessian at the first of them, which suits only those nearby.
_MOST_SHARING = 8


class Evaluation(NamedTuple):
    """Weighted sums, by fit and penalty. `score` is minus the gradient, for every column first.

    `held_out` is the loss of the rows that a fit leaves out.
    """

    score: Floats
    level_score: Floats
    loss: Floats
    held_out: Floats
    pearson: Floats
    curvature: Floats
    weight: Floats


class Loss(Protocol):
    """η = base + level + B x, for these `columns`. It takes up to a `window` of penalties at once."""

    columns: Standardized
    base: float
    rows: int
    fits: int
    window: int
    most_columns: int
    is_quadratic: bool

    def evaluate(self, among: Any, points: Floats) -> Evaluation: ...

    def find_hessians(self, among: Any, points: Floats) -> list[Any] | None:
        """At a point for each fit, or None if they are too large.

        Those of a quadratic after the first are of the rows left out.
        """


class SummarizedLoss:
    """Least squares on few columns: one pass gives each fold's factor, which is as good as its rows."""

    is_quadratic, window = True, MOST_GRADIENT_ENTRIES

    def __init__(self, run: Run, table: Table, read: RowReader, folds: int | None, scales: bool) -> None:
        width, intercept = read.predictors, read.observations.roles.intercept
        problem = Problem(read.observations, range(width, width + read.offsets))
        parts = sum_folds(run, table, problem, folds) if folds else [sum_rows(run, table, problem)]
        whole = check_summary(table, reduce(merge_summaries, [each.summary for each in parts]))
        origin, offset = (whole.origin, whole.offset) if intercept else np.zeros((2, width + 1))
        spreads = column_norms(whole.r) if intercept else whole.norms()
        varies = spreads > 4 * EPS * whole.norms()
        scale = np.where(varies, spreads / np.sqrt(whole.rows) if scales else 1.0, np.inf)[:width]

        def standardize(part: Summary) -> Floats:
            """Rows whose products are those of [B | 1 | y - base]."""
            mean = np.sqrt(part.rows) * ((part.origin - origin) + (part.offset - offset))
            x, y = np.hsplit(np.vstack([part.r, mean]), [width])
            return np.column_stack([x / scale, np.append(0 * y[1:], np.sqrt(part.rows) * intercept), y])

        summaries = [whole, *(each.summary for each in parts if folds)]
        self._factors, self._weights = list(map(standardize, summaries)), [each.rows for each in summaries]
        self.columns, self.base = Standardized(origin[:width], offset[:width], scale), origin[-1] + offset[-1]
        self.rows, self.fits, self.most_columns = sum(each.rows for each in parts), len(summaries), width

    def evaluate(self, among: Any, points: Floats) -> Evaluation:
        def sum_over(factor: Floats, own: Floats) -> tuple[Floats, Floats]:
            residuals = factor[:, -1:] - factor[:, np.append(among, -2)] @ own.T
            return factor[:, :-1].T @ residuals, (residuals**2).sum(axis=0) / 2

        score, (loss, held_out, weight) = [], np.zeros((3, *points.shape[:2]))
        for fit, own in enumerate(points):
            of_all, loss[fit] = sum_over(self._factors[0], own)
            of_fold, held_out[fit] = sum_over(self._factors[fit][: None if fit else 0], own)
            score.append(of_all - of_fold)
            weight[fit] = self._weights[0] - self._weights[fit] * bool(fit)
        scores, loss = np.stack(score, axis=1), np.maximum(loss - held_out, 0)
        return Evaluation(scores[:-1], scores[-1], loss, held_out, 2 * loss, weight, weight)

    def find_hessians(self, among: Any, points: Floats) -> list[Any]:
        return [part.T @ part for part in (each[:, np.append(among, -2)] for each in self._factors)]


class StreamedLoss:
    """Any family at any width, where each call is a pass."""

    def __init__(self, run: Run, table: Table, read: RowReader, folds: int | None, scales: bool) -> None:
        self._intercept = read.observations.roles.intercept
        found = find_centres(run, table, read, FAMILIES.get(read.family or ""), self._intercept)
        squares = found.survey.find_squares(self._intercept)
        scale = np.where(squares, np.sqrt(squares / found.survey.rows) if scales else 1.0, np.inf)
        columns = found.columns._replace(scale=scale)
        # Centring would fill a sparse Hessian, and the level can make up for it.
        self._is_sparse = (
            read.observations.design.formula is None and table.only(range(read.predictors)).sparse
        )
        self.columns = columns._replace(offset=0 * columns.offset) if self._is_sparse else columns
        self.base, self.rows, self.fits = float(found.link.base[0]), found.rows, 1 + (folds or 0)
        self.is_quadratic, self._link = read.family is None, found.link
        self.window = max(1, MOST_GRADIENT_ENTRIES // (self.fits * max(read.predictors, 1 << 14)))
        self.window = self.window if self.is_quadratic else min(self.window, _MOST_SHARING)
        self.most_columns = (
            read.predictors if self._is_sparse else int((MOST_HESSIAN_ENTRIES / self.fits) ** 0.5)
        )
        # A block's sums are large, and are worth it only for as many bytes of rows.
        size = 8 * self.fits * self.window * read.predictors
        joined = min(size // (table.longest_block * table.row_bytes), table.blocks // 4)
        self._run, self._table = run, table if table.graph() else table.joined(joined)
        rows = _BATCH_ENTRIES // (self.fits * self.window)
        rows = rows if self._is_sparse else min(rows, 4 * _BATCH_ENTRIES // read.predictors)
        self._read = replace(read, folds=Folds.of(run, self._table, folds or 1), rows=max(16, rows))

    def evaluate(self, among: Any, points: Floats) -> Evaluation:
        operator = TableOperator(self._run, self._table, self.columns, self._read)
        respond = partial(_respond, self._link, self._read.family, points[..., -1])
        slopes = points[..., :-1].reshape(points[..., 0].size, len(among)).T
        score, (level_score, *totals) = operator.sum_products(slopes, respond, among)
        return Evaluation(score.reshape(-1, *points.shape[:2]), level_score * self._intercept, *totals)

    def find_hessians(self, among: Any, points: Floats) -> list[Any] | None:
        columns = Standardized(*(each[among] for each in self.columns))
        leaf = partial(_sum_hessians, self._read, self._link, among, columns, self._intercept, points)
        parts = self._run.fold("hessians", self._table, leaf, _add_hessians)
        if parts is None:
            return None
        hessians = list(map(_unpack, parts))
        return [sum(hessians[1:], hessians[0]), *hessians][: self.fits] if self.is_quadratic else hessians


def _respond(
    link: Link, family: str | None, levels: Floats, image: Floats, rows: Responses
) -> tuple[Floats, Floats]:
    kernel, gradient, curvature = link.evaluate(rows, image + levels.ravel())
    loss = (FAMILIES[family].constants(rows.values, 1.0, 1.0)[0] if family else 0) - kernel
    used = rows.weights * (rows.folds[:, None] != np.arange(-1, len(levels) - 1))

    def add_up(values: Any, weights: Floats = used) -> Floats:
        by_fit = np.broadcast_to(values, image.shape).reshape(-1, *levels.shape)
        return np.asarray(np.einsum("if,ifk->fk", weights, by_fit))

    pearson = gradient**2 / np.maximum(curvature, 1e-300)
    totals = [add_up(gradient), add_up(loss), add_up(loss, rows.weights - used), add_up(pearson)]
    of_rows = gradient.reshape(-1, *levels.shape) * used[..., None]
    return of_rows.reshape(image.shape), np.array([*totals, add_up(curvature), add_up(1.0)])


@np.errstate(all="ignore")
def _sum_hessians(
    read: RowReader, link: Link, among: Any, columns: Standardized, ones: bool, points: Floats, block: Block
) -> list[Any] | None:
    """For a quadratic, that of each fold's rows, which is a tenth of the work."""
    assert read.folds is not None
    totals: list[Any] | None = []
    # Adding sparse matrices costs more than making them.
    for batch, rows in replace(read, rows=block.stop - block.start if block.is_sparse else None)(block):
        x = _standardize(batch[:, among], columns, ones)
        if link.likelihood is None:
            weights = rows.weights * (rows.folds[:, None] == np.arange(read.folds.number))
        else:
            weights = rows.weights * (rows.folds[:, None] != np.arange(-1, len(points) - 1))
            weights *= link.evaluate(rows, x @ points.T)[2]
        totals = _add_hessians(totals, [_pack(_square(x, each)) for each in weights.T])
        if totals is None:
            break
    return totals


def _standardize(x: Batch, columns: Standardized, ones: bool) -> Batch:
    last = np.full((x.shape[0], 1), float(ones))
    if sparse.issparse(x):
        return sparse.hstack(
            [Shift(columns.origin)(x) @ sparse.diags_array(1 / columns.scale), sparse.csr_array(last)], "csr"
        )
    return np.hstack([(x - columns.origin - columns.offset) / columns.scale, last])


def _square(x: Batch, weights: Floats) -> Any:
    used = np.flatnonzero(weights)
    roots = np.sqrt(weights[used])
    scaled = sparse.diags_array(roots) @ x[used] if sparse.issparse(x) else roots[:, None] * x[used]
    return scaled.T.tocsr() @ scaled if sparse.issparse(x) else scaled.T @ scaled


def _add_hessians(a: list[Any] | None, b: list[Any] | None) -> list[Any] | None:
    if a is None or b is None:
        return None
    both = (
        [_pack(_unpack(one) + _unpack(other)) for one, other in zip(a, b, strict=True)] if a and b else a or b
    )
    entries = sum(len(each[0]) for each in both if isinstance(each, tuple))
    return both if entries <= MOST_HESSIAN_ENTRIES else None


def _pack(matrix: Any) -> Any:
    """As arrays, which can be stored."""
    return (matrix.data, matrix.indices, matrix.indptr) if sparse.issparse(matrix) else matrix


def _unpack(stored: Any) -> Any:
    return sparse.csr_array(stored, (len(stored[2]) - 1,) * 2) if isinstance(stored, tuple) else stored
