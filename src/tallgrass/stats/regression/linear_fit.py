"""Least squares and ridge regression from the summary of [X | y]."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from tallgrass.engine.results import record
from tallgrass.linalg.core import doubled
from tallgrass.linalg.core.rank import independent_columns
from tallgrass.linalg.core.small import EPS, Floats, norm, pad_rows, upper_factor
from tallgrass.linalg.core.summary import Summary, merge_summaries


@record("stats.LinearFit")
class LinearFit(NamedTuple):
    """A fit about the means, so that large predictors cost its per-row values no digits.

    `origin` and `offset` sum to the means of [X | y], or are zero without an intercept. `whitening` is R⁻¹,
    for the R of the penalised problem. It and `slopes` have zero rows for the columns that are not `kept`.
    `level` is the whitened intercept's column, 1 / √weight, or empty.
    """

    origin: Floats
    offset: Floats
    slopes: Floats
    whitening: Floats
    level: Floats
    kept: list[int]

    def centred(self, rows: Floats) -> Floats:
        """Of X or of [X | y]."""
        width = rows.shape[1]
        centred = rows - self.origin[:width]
        centred -= self.offset[:width]
        return centred

    def predicted(self, x: Floats) -> Floats:
        return np.asarray(self.centred(x) @ self.slopes + self.offset[-1] + self.origin[-1])

    def residuals(self, centred: Floats) -> Floats:
        return np.asarray(centred @ np.append(-self.slopes, 1))

    def whitened(self, centred: Floats) -> Floats:
        """Rows in coordinates where XᵀX is the identity. The intercept's comes first."""
        white = np.empty((len(centred), len(self.level) + len(self.kept)))
        white[:, : len(self.level)] = self.level
        np.matmul(centred[:, : len(self.slopes)], self.whitening, out=white[:, len(self.level) :])
        return white

    def loadings(self) -> Floats:
        """From those coordinates to the intercept and the slopes."""
        slopes = np.hstack([np.zeros((len(self.slopes), len(self.level))), self.whitening])
        return np.vstack([self.whitened(self.centred(np.zeros((len(self.level), len(slopes))))), slopes])

    def correction(self, gradient: Floats) -> Floats:
        """(XᵀX)⁻¹ of a vector of pairs, both with the intercept first."""
        count = len(self.level)
        by_slope = gradient[:, count:]
        for part in (self.origin, self.offset) if count else ():
            by_slope = doubled.add(by_slope, doubled.times(gradient[:, :1], -part[:-1]))
        return self.loadings() @ np.append(self.level * gradient[0, :count], by_slope[0] @ self.whitening)


def factor_of(summary: Summary, intercept: bool) -> Floats:
    return summary.r if intercept else summary.uncentred()


def solve(
    summary: Summary, intercept: bool, ridge: float, norms: Floats, sort_keys: Any = None
) -> tuple[LinearFit, float]:
    """The fit, and the norm of its residuals. `norms` and `sort_keys` decide which columns are aliased."""
    r = factor_of(summary, intercept)
    width = r.shape[1] - 1
    kept = list(range(width)) if ridge else independent_columns(r[:, :width], norms[:width], sort_keys)
    rank = len(kept)
    penalty = np.sqrt(ridge) * np.eye(rank if ridge else 0, rank + 1)
    # Where every column is kept, R is already triangular and passes through QR unchanged.
    factor = upper_factor(pad_rows(np.vstack([r[:, [*kept, width]], penalty]), rank + 1))
    slopes, whitening = np.zeros(width), np.zeros((width, rank))
    slopes[kept] = solve_triangular(factor[:rank, :rank], factor[:rank, rank])
    whitening[kept] = solve_triangular(factor[:rank, :rank], np.eye(rank))
    origin, offset = (summary.origin, summary.offset) if intercept else np.zeros((2, width + 1))
    fit = LinearFit(origin, offset, slopes, whitening, np.full(int(intercept), summary.rows**-0.5), kept)
    return fit, norm(fit.residuals(r)) if ridge else abs(float(factor[rank, rank]))


def cross_validate(folds: Sequence[Summary], intercept: bool, penalties: Floats) -> Floats:
    """For each penalty, the mean squared error of each fold's rows under the fit to all the others."""
    errors = np.zeros(len(penalties))
    for held, test in enumerate(folds):
        train = reduce(merge_summaries, [each for fold, each in enumerate(folds) if fold != held])
        r = factor_of(train, intercept)
        u, s, vt = np.linalg.svd(pad_rows(r, 1)[:, :-1], full_matrices=False)
        s = np.where(s > len(s) * EPS * s.max(initial=0), s, np.inf)[:, None]
        slopes = vt.T @ ((u.T @ pad_rows(r, 1)[:, -1:]) / (s + penalties / s))
        mix = np.vstack([-slopes, np.ones(len(penalties))])
        gap = (test.origin - train.origin) + (test.offset - train.offset) if intercept else test.mean
        errors += ((test.r @ mix) ** 2).sum(axis=0) + test.rows * (gap @ mix) ** 2
    return errors / sum(fold.rows for fold in folds)
