"""scikit-learn's estimators, computed by Tallgrass. They take paths and tables as well as arrays.

For data in memory they give NumPy arrays, and for any other lazy Dask arrays. `result_` is the whole result.
"""

import os
from dataclasses import replace
from typing import Any, Self

import numpy as np

from tallgrass.arguments import whole_number
from tallgrass.data.read import read
from tallgrass.data.table import Table
from tallgrass.errors import missing_extra
from tallgrass.linalg.core.rank import solve_least_norm
from tallgrass.linalg.core.small import pad_rows
from tallgrass.linalg.pca import pca
from tallgrass.linalg.project import project
from tallgrass.linalg.svd import svd
from tallgrass.stats.describe import describe
from tallgrass.stats.lasso.lasso import lasso
from tallgrass.stats.regression.linear_fit import choose_factor
from tallgrass.stats.regression.regress import regress

try:
    from sklearn import base
    from sklearn.metrics import r2_score
    from sklearn.utils import check_array, check_random_state
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
except ImportError:
    raise ImportError(missing_extra("tallgrass.estimators", "sklearn")) from None

__all__ = ["PCA", "Lasso", "LinearRegression", "RandomProjection", "TruncatedSVD"]

_CHECKS: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
_SOLVERS = {"full": "exact", "tsqr": "exact", "covariance_eigh": "exact", "arpack": "auto"}


class _Estimator(base.BaseEstimator):  # type: ignore[misc]
    result_: Any
    random_state: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _opened(self, X: Any, **checks: Any) -> Table:
        if _is_in_memory(X):
            rows = validate_data(self, X, **_CHECKS, **checks)
            return read(X if hasattr(self, "feature_names_in_") else rows)
        table = read(X)
        self.n_features_in_ = table.width
        self.__dict__.pop("feature_names_in_", None)
        if table.given_names:
            self.feature_names_in_ = np.array(table.given_names, object)
        return table

    def _keep(self, result: Any, X: Any) -> Any:
        """A copy has no hold on the training rows, so that a pickle is small."""
        self.result_ = replace(result) if _is_in_memory(X) else result
        return result

    def _applied(self, method: Any, X: Any, keeps_type: bool = True) -> Any:
        if not _is_in_memory(X):
            return method(X)
        if self.result_._recipe and self.result_._recipe.steps:  # The rows are as they were before the steps.
            return method(X).compute()
        rows = validate_data(self, X, reset=False, **_CHECKS)
        return method(rows).compute().astype(rows.dtype if keeps_type else np.float64, copy=False)

    def _seed(self) -> int:
        """None is the seed 0, so that a fit can be repeated."""
        if self.random_state is None or isinstance(self.random_state, int | np.integer):
            return int(self.random_state or 0)
        return int(check_random_state(self.random_state).randint(2**31))


class _Transformer(base.ClassNamePrefixFeaturesOutMixin, base.TransformerMixin, _Estimator):  # type: ignore[misc]
    def transform(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._applied(self.result_.transform, X)

    @property
    def _n_features_out(self) -> int:
        return int(self.n_components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class PCA(_Transformer):
    """`svd_solver` is a method of `pca`, or one of scikit-learn's names for it."""

    def __init__(
        self,
        n_components: float | None = None,
        *,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 1e-6,
        random_state: Any = None,
        client: Any = None,
    ) -> None:
        self.n_components, self.whiten, self.svd_solver = n_components, whiten, svd_solver
        self.tol, self.random_state, self.client = tol, random_state, client

    def fit(self, X: Any, y: Any = None) -> Self:
        method: Any = _SOLVERS.get(self.svd_solver, self.svd_solver)
        table = self._opened(X, ensure_min_samples=2)
        fit = self._keep(
            pca(
                table,
                self.n_components,
                False,
                method,
                self.tol,
                whiten=self.whiten,
                seed=self._seed(),
                client=self.client,
            ),
            X,
        )
        self.components_, self.mean_ = fit.components.reshape(len(fit.components), -1), fit.mean.ravel()
        self.explained_variance_, self.explained_variance_ratio_ = (
            fit.explained_variance,
            fit.explained_variance_ratio,
        )
        self.singular_values_, self.n_components_, self.n_samples_ = (
            fit.singular_values,
            len(fit.components),
            fit.rows,
        )
        share, others = fit.explained_variance_ratio.sum(), min(fit.rows, table.width) - self.n_components_
        self.noise_variance_ = (
            fit.explained_variance.sum() * (1 - share) / share / others if others and share else 0.0
        )
        return self

    def inverse_transform(self, X: Any) -> Any:
        check_is_fitted(self)
        rows = self.result_.inverse_transform(X)
        return rows.compute() if _is_in_memory(X) else rows


class TruncatedSVD(_Transformer):
    """The explained variances take a pass of their own."""

    def __init__(
        self,
        n_components: int = 2,
        *,
        algorithm: str = "auto",
        tol: float = 1e-6,
        random_state: Any = None,
        client: Any = None,
    ) -> None:
        self.n_components, self.algorithm, self.tol = n_components, algorithm, tol
        self.random_state, self.client = random_state, client

    def fit(self, X: Any, y: Any = None) -> Self:
        method: Any = _SOLVERS.get(self.algorithm, self.algorithm)
        table = self._opened(
            X, ensure_min_features=min(2, self.n_components), ensure_min_samples=min(2, self.n_components)
        )
        fit = self._keep(
            svd(table, self.n_components, method, self.tol, seed=self._seed(), client=self.client), X
        )
        columns = describe(table, client=self.client)
        self.components_, self.singular_values_, self.n_components_ = fit.vt, fit.s, len(fit.s)
        self.explained_variance_ = np.maximum(fit.s**2 / columns.rows - (fit.vt @ columns.mean) ** 2, 0)
        total = np.nansum(columns.sd**2) * (columns.rows - 1) / columns.rows
        self.explained_variance_ratio_ = self.explained_variance_ / (total or 1.0)
        return self

    def inverse_transform(self, X: Any) -> Any:
        check_is_fitted(self)
        return (check_array(X) if _is_in_memory(X) else read(X).array) @ self.components_


class RandomProjection(_Transformer):
    """ "auto" keeps squared distances within 1 ± eps. `kind` is that of `project`."""

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        eps: float = 0.1,
        kind: str = "gaussian",
        random_state: Any = None,
        client: Any = None,
    ) -> None:
        self.n_components, self.eps, self.kind = n_components, eps, kind
        self.random_state, self.client = random_state, client

    def fit(self, X: Any, y: Any = None) -> Self:
        size: Any = {"eps": self.eps} if self.n_components == "auto" else {"k": self.n_components}
        kind: Any = self.kind
        self.n_components_ = self._keep(
            project(self._opened(X), **size, kind=kind, seed=self._seed(), client=self.client), X
        ).k
        return self

    @property
    def components_(self) -> Any:
        """The random matrix, which a fit does not hold."""
        check_is_fitted(self)
        matrix = self.result_._projecting(np.dtype(np.float64)).function
        return matrix.rows(np.arange(self.n_features_in_)).T


class _Regressor(base.RegressorMixin, _Estimator):  # type: ignore[misc]
    """Of a table, `y` and `sample_weight` may name columns."""

    coef_: Any
    intercept_: Any

    def predict(self, X: Any) -> Any:
        check_is_fitted(self)
        coef, intercept = self.coef_.T, self.intercept_

        def predicted(rows: Any) -> Any:
            table = self.result_._applied(rows).table
            return table.map_rows(lambda batch: batch @ coef + intercept, coef.shape[1:], np.float64)

        return self._applied(predicted, X, keeps_type=False)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        if not _is_in_memory(y):
            y = (
                self.result_._prepared(X, [y])[y]
                if isinstance(y, str) and not os.path.lexists(y)
                else read(y)
            )
        return float(r2_score(np.asarray(y), np.asarray(self.predict(X)), sample_weight=sample_weight))

    def _open_rows(self, X: Any, y: Any, weights: Any, **checks: Any) -> tuple[Table, Table, Any]:
        if _is_in_memory(X) and not isinstance(y, str):
            rows, y = validate_data(self, X, y, y_numeric=True, **_CHECKS, **checks)
            weights = (
                None if weights is None else _check_sample_weight(weights, rows, ensure_non_negative=True)
            )
            return self._opened(X), read(y), weights
        table = read(X)
        named = [
            table.named.spelled(each)
            for each in (y, weights)
            if isinstance(each, str) and table.named.spelled(each) in table.named
        ]
        y, weights = (
            table[each] if isinstance(each, str) and table.named.spelled(each) in named else each
            for each in (y, weights)
        )
        others = table[[name for name in table.columns if name not in named]] if named else table
        return self._opened(others), read(y), weights


class Lasso(_Regressor):
    """With scikit-learn's objective, on the columns as they are. `alpha` is a penalty, a list of them, or
    None for 100. Several are chosen among by `cv` folds, which for None are 5."""

    def __init__(
        self,
        alpha: Any = None,
        *,
        l1_ratio: float = 1.0,
        cv: int | None = 10,
        fit_intercept: bool = True,
        tol: float = 1e-7,
        client: Any = None,
    ) -> None:
        self.alpha, self.l1_ratio, self.cv = alpha, l1_ratio, cv
        self.fit_intercept, self.tol, self.client = fit_intercept, tol, client

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        penalties: Any = 100 if self.alpha is None else np.ravel(self.alpha)
        cv, first = 5 if self.cv is None else self.cv, int(self.fit_intercept)
        folds = None if np.shape(penalties) == (1,) else whole_number("cv", cv, 2)
        table, target, weights = self._open_rows(X, y, sample_weight, ensure_min_samples=folds or 2)
        options: Any = {"intercept": self.fit_intercept, "tol": self.tol, "client": self.client}
        fit = lasso(
            table, target, self.l1_ratio, penalties, folds, weights=weights, standardize=False, **options
        )
        self._keep(fit, X)
        self.coef_, self.intercept_ = fit.coef[first:], float(fit.coef[:first].sum())
        self.alpha_, self.alphas_ = fit.penalty, fit.penalties
        return self


class LinearRegression(_Regressor):
    """Dependent columns get the shortest `coef_`."""

    def __init__(self, *, fit_intercept: bool = True, client: Any = None) -> None:
        self.fit_intercept, self.client = fit_intercept, client

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        table, targets, sample_weight = self._open_rows(X, y, sample_weight, multi_output=True)
        fits = [
            regress(
                table, targets.only([at]), sample_weight, intercept=self.fit_intercept, client=self.client
            )
            for at in range(targets.width)
        ]
        self._keep(fits[0], X)
        coef, intercept, ranks = zip(*map(self._shortest, fits), strict=True)
        self.coef_, self.intercept_ = (
            (coef[0], intercept[0]) if targets.vector else (np.array(coef), np.array(intercept))
        )
        self.rank_ = ranks[0]
        return self

    def _shortest(self, fit: Any) -> tuple[Any, float, int]:
        first = int(self.fit_intercept)
        if not fit.aliased:
            return fit.coef[first:], float(fit.coef[0]) if first else 0.0, fit.rank and fit.rank - first
        summary = fit.model.sums.summary
        r = pad_rows(choose_factor(summary, self.fit_intercept), 1)
        coef, rank = solve_least_norm(r[:, :-1], r[:, -1:], fit.model.cutoff_factors)
        return coef[:, 0], first * float(summary.mean[-1] - summary.mean[:-1] @ coef[:, 0]), rank

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _is_in_memory(X: Any) -> bool:
    first = X[0] if isinstance(X, list | tuple) and X else X
    is_stored = type(X).__module__.partition(".")[0] in (
        "dask",
        "zarr",
        "h5py",
        "anndata",
        "pyarrow",
        "xarray",
        "_duckdb",
    )
    return not (is_stored or isinstance(first, str | os.PathLike | Table))
