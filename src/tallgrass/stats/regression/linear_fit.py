"""Least squares and ridge regression from the summary of [X | Y]."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from tallgrass.data.source import Batch
from tallgrass.engine.results import record
from tallgrass.linalg.core import doubled
from tallgrass.linalg.core.rank import find_independent_columns
from tallgrass.linalg.core.small import EPS, Floats, pad_rows, upper_factor
from tallgrass.linalg.core.summary import Summary, merge_summaries


@record("stats.LinearFit")
class LinearFit(NamedTuple):
    """A fit about the means, so that large predictors cost its per-row values no digits.

    Attributes:
        origin, offset: They sum to the means of [X | Y], or are zero without an intercept.
        slopes: A column for each response, or a vector once one is selected.
        whitening: R⁻¹, for the R of the penalised problem.
        level: The whitened intercept's column, 1 / √weight, or empty.
        kept: The columns that are not aliased. The others have zero rows in `slopes` and `whitening`.
        intercepts: Where refinement has given them more digits than the means would.
        is_factored: If not, it has only coefficients: no `whitening`, and nothing `kept`.
    """

    origin: Floats
    offset: Floats
    slopes: Floats
    whitening: Floats
    level: Floats
    kept: list[int]
    intercepts: Floats | None = None
    is_factored: bool = True

    @classmethod
    def of_slopes(cls, origin: Floats, offset: Floats, slopes: Floats, intercept: bool) -> "LinearFit":
        return cls(
            origin, offset, slopes, np.zeros((len(slopes), 0)), np.ones(int(intercept)), [], None, False
        )

    @property
    def rank(self) -> int:
        return len(self.level) + len(self.kept)

    @property
    def responses(self) -> int:
        return len(self.origin) - len(self.slopes)

    @property
    def coefficients(self) -> Floats:
        """The intercept's first."""
        at_zero = self.predict(np.zeros((len(self.level), len(self.slopes))))
        return np.concatenate([at_zero if self.intercepts is None else self.intercepts, self.slopes])

    @property
    def to_residuals(self) -> Floats:
        """From the centred [X | Y] to the residuals."""
        return np.vstack([-self.slopes.reshape(-1, self.responses), np.eye(self.responses)])

    def select(self, response: int) -> "LinearFit":
        own = [*range(len(self.slopes)), len(self.slopes) + response]
        return self._replace(
            origin=self.origin[own],
            offset=self.offset[own],
            slopes=self.slopes[:, response].copy(),
            intercepts=None if self.intercepts is None else self.intercepts[:, response].copy(),
        )

    def centre(self, rows: Floats) -> Floats:
        """Of X or of [X | Y]."""
        width = rows.shape[1]
        centred = rows - self.origin[:width]
        centred -= self.offset[:width]
        return centred

    def predict(self, x: Batch) -> Floats:
        width = len(self.slopes)
        if sparse.issparse(x):
            along = x @ self.slopes - (self.origin[:width] + self.offset[:width]) @ self.slopes
        else:
            along = self.centre(x) @ self.slopes
        return np.asarray(along + self.offset[width:] + self.origin[width:])

    def whiten(self, centred: Floats) -> Floats:
        """Rows in coordinates where XᵀX is the identity. The intercept's comes first."""
        white = np.empty((len(centred), self.rank))
        white[:, : len(self.level)] = self.level
        np.matmul(centred[:, : len(self.slopes)], self.whitening, out=white[:, len(self.level) :])
        return white

    def find_loadings(self) -> Floats:
        """From those coordinates to the intercept and the slopes."""
        slopes = np.hstack([np.zeros((len(self.slopes), len(self.level))), self.whitening])
        return np.vstack([self.whiten(self.centre(np.zeros((len(self.level), len(slopes))))), slopes])

    def find_correction(self, gradient: Floats) -> Floats:
        """(XᵀX)⁻¹ of a vector of pairs, both with the intercept first."""
        count = len(self.level)
        by_slope = gradient[:, count:]
        for part in (self.origin, self.offset) if count else ():
            by_slope = doubled.add(by_slope, doubled.times(gradient[:, :1], -part[: len(self.slopes)]))
        return self.find_loadings() @ np.append(
            self.level * gradient[0, :count], by_slope[0] @ self.whitening
        )


def choose_factor(summary: Summary, intercept: bool) -> Floats:
    return summary.r if intercept else summary.uncentred()


def solve(
    summary: Summary, intercept: bool, ridge: float, norms: Floats, sort_keys: Any, responses: int = 1
) -> LinearFit:
    """The last columns are the responses. `norms` and `sort_keys` decide which others are aliased."""
    r = choose_factor(summary, intercept)
    width = r.shape[1] - responses
    kept = (
        list(range(width))
        if ridge
        else find_independent_columns(r[:, :width], norms[:width], sort_keys[:width])
    )
    rank = len(kept)
    penalty = np.sqrt(ridge) * np.eye(rank if ridge else 0, rank + responses)
    # Where every column is kept, R is already triangular and passes through QR unchanged.
    rows = np.vstack([r[:width, [*kept, *range(width, r.shape[1])]], penalty])
    factor = upper_factor(pad_rows(rows, rank + 1))
    slopes, whitening = np.zeros((width, responses)), np.zeros((width, rank))
    slopes[kept] = solve_triangular(factor[:rank, :rank], factor[:rank, rank:])
    whitening[kept] = solve_triangular(factor[:rank, :rank], np.eye(rank))
    origin, offset = (summary.origin, summary.offset) if intercept else np.zeros((2, r.shape[1]))
    return LinearFit(origin, offset, slopes, whitening, np.full(int(intercept), summary.rows**-0.5), kept)


def cross_validate(folds: Sequence[Summary], intercept: bool, penalties: Floats, responses: int) -> Floats:
    """For each penalty, the mean squared error of each fold's rows under the fit to all the others."""
    errors = np.zeros(len(penalties))
    for held, test in enumerate(folds):
        train = reduce(merge_summaries, [each for fold, each in enumerate(folds) if fold != held])
        x, y = np.hsplit(pad_rows(choose_factor(train, intercept), 1), [-responses])
        u, s, vt = np.linalg.svd(x, full_matrices=False)
        s = np.where(s > len(s) * EPS * s.max(initial=0), s, np.inf)[:, None]
        gap = (test.origin - train.origin) + (test.offset - train.offset) if intercept else test.mean
        test_x, test_y = np.hsplit(np.vstack([test.r, np.sqrt(test.rows) * gap]), [-responses])
        rotated, along = test_x @ vt.T, u.T @ y
        errors += [np.sum((test_y - rotated @ (along / (s + each / s))) ** 2) for each in penalties]
    return errors / (responses * sum(fold.rows for fold in folds))
