"""The multivariate normal distribution, singular ones included."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from scipy.linalg import lapack

from tallgrass.arguments import whole_number
from tallgrass.data.block import RowMap
from tallgrass.data.read import Data, Missing
from tallgrass.data.source import Batch
from tallgrass.display.charts import Chart, Heat
from tallgrass.engine.results import Application, Labelled, array, origin_of, record, result
from tallgrass.errors import InputError
from tallgrass.linalg.core.charts import draw_gaussians
from tallgrass.linalg.core.rank import is_plainly_regular, scaled_svd
from tallgrass.linalg.core.small import (
    Floats,
    column_norms,
    dense,
    fix_signs,
    nonzero,
    pad_rows,
    upper_factor,
)
from tallgrass.streams import stream

# Eigenvalues of a given correlation matrix below this share of the largest are rounding error.
_FLAT = 1e-14
# A point is on the support if it is within so many of the columns' deviations from it.
_NEAR = 1e-6

Covariance = Literal["full", "diagonal", "isotropic"]
G = TypeVar("G", bound="GaussianDensity")


@record("stats.NormalInverseWishart")
class NormalInverseWishart(NamedTuple):
    """Σ ~ inverse Wishart(dof, scale), and μ ~ N(mean, Σ / kappa)."""

    mean: Floats
    kappa: float
    dof: float
    scale: Floats


class _Support(NamedTuple):
    """x = mean + z @ root for a standard normal z, and z = (x - mean) @ whitening."""

    mean: Floats
    root: Floats
    whitening: Floats
    scales: Floats
    log_volume: float
    rounding: float

    def distances(self, batch: Batch) -> Floats:
        offsets = dense(batch) - self.mean
        white = offsets @ self.whitening
        distances: Floats = np.sqrt(np.einsum("ij,ij->i", white, white))
        if len(self.root) < len(self.mean):
            allowed = _NEAR * self.scales * (1 + distances[:, None]) + self.rounding * np.abs(self.mean)
            distances[(np.abs(offsets - white @ self.root) > allowed).any(axis=1)] = np.inf
        return distances

    def logpdf(self, batch: Batch) -> Floats:
        return np.asarray(
            -(self.distances(batch) ** 2 + len(self.root) * np.log(2 * np.pi)) / 2 - self.log_volume
        )


class GaussianDensity(Labelled):
    """What the kinds of Gaussian share."""

    mean: Floats
    columns: list[str] | None

    def logpdf(self, X: Data, missing: Missing = "error") -> Any:
        """The log density of each row, lazily; of one point, a number. It is -inf off the support."""
        return self._of_rows(self._logpdf, X, missing)

    def mahalanobis(self, X: Data, missing: Missing = "error") -> Any:
        """The distance, not its square, of each row, lazily; of one point, a number."""
        return self._of_rows(self._distances, X, missing)

    def _distances(self, batch: Batch) -> Floats:
        raise NotImplementedError

    def _logpdf(self, batch: Batch) -> Floats:
        raise NotImplementedError

    def _applied(self, data: Data) -> Application:
        return Application("logpdf", self._matching(data, self.columns, len(self.mean)), RowMap(self._logpdf))

    def _of_rows(self, function: Any, X: Data, missing: Missing) -> Any:
        size = len(self.mean)
        is_plain = isinstance(X, np.ndarray | list | tuple | float | int)
        if is_plain and self._recipe and self._recipe.steps and np.ndim(X) == (size > 1):
            return float(self._of_rows(function, np.reshape(X, (1, -1)), missing).compute()[0])
        if is_plain and np.shape(X) == (size,)[: size > 1] and np.asarray(X).dtype.kind in "biuf":
            return float(function(_finite("X", X).reshape(1, -1))[0])
        return self._applied(X)._replace(rows=RowMap(function)).lazily(missing)

    def _prepared_alike(self, part: G, chosen: Sequence[int]) -> G:
        """A Gaussian of some of the coordinates, which takes rows through the same steps."""
        if self._recipe is None or not self._recipe.steps:
            return part
        names = self._recipe.columns or [f"x{at}" for at in range(len(self.mean))]
        part = dataclasses.replace(part, _recipe=self._recipe._replace(columns=[names[at] for at in chosen]))
        origin_of(self).attach(part)
        return part

    def _positions(self, index: Any) -> list[int]:
        size = len(self.mean)
        known: dict[Any, int] = {at: at % size for at in range(-size, size)}
        known |= {name: at for at, name in enumerate(self.columns or ())}
        for each in index:
            if each not in known or isinstance(each, bool | np.bool_):
                raise InputError(
                    f"There is no coordinate {each!r}. Give a position under {size}, or a column's name."
                )
        return [known[each] for each in index]


@result("stats.Gaussian")
class Gaussian(GaussianDensity):
    """The normal distribution with this `mean` and covariance. A singular one lives on its support.

    The other fields are those of a fit: `parameters` is the posterior under a prior, and `root` is a matrix
    with rootᵀroot = cov, which keeps digits that `cov` has lost.
    """

    mean: Floats = array("column")
    cov: Floats = array("column", "other_column")
    columns: list[str] | None = None
    rows: int | None = None
    dropped: int | None = None
    log_likelihood: float | None = None
    parameters: NormalInverseWishart | None = None
    root: Any = dataclasses.field(default=None, metadata={"hidden": True})
    # The share of the mean by which rounding may have moved a row off the support.
    _rounding: float = dataclasses.field(default=1e-13, metadata={"hidden": True})

    def __post_init__(self) -> None:
        mean = _finite("mean", self.mean).reshape(-1) if np.ndim(self.mean) < 2 else np.zeros(0)
        if not len(mean):
            raise InputError("A Gaussian's mean must be a vector of one number or more.")
        cov = _square("cov", self.cov, len(mean))
        for name, value in {
            "mean": mean,
            "cov": cov,
            "root": _root(cov) if self.root is None else self.root,
        }.items():
            object.__setattr__(self, name, value)

    @property
    def rank(self) -> int:
        """The dimension of the support."""
        return len(self._support.root)

    @property
    def variances(self) -> Floats:
        """The diagonal of `cov`."""
        return np.diag(self.cov)

    def sample(self, n: int, seed: int = 0) -> Floats:
        white = stream(seed, "gaussian").standard_normal((whole_number("n", n, 0), self.rank))
        return self.mean + white @ self._support.root

    def principal_axes(self) -> tuple[Floats, Floats]:
        """The variances along the axes of the support, falling, and those axes as columns."""
        _, deviations, axes = np.linalg.svd(self._support.root, full_matrices=False)
        return deviations**2, fix_signs(axes.T)

    def marginal(self, index: int | str | Sequence[int | str]) -> "Gaussian":
        chosen = self._positions(np.atleast_1d(np.array(index, object)))
        return self._part(chosen, self.mean, self.root)

    def condition(self, values: Mapping[int | str, float]) -> "Gaussian":
        """The other coordinates, given these. Its covariance is the Schur complement."""
        if not values:
            return self
        known, given = self._positions(list(values)), _finite("values", list(values.values()))
        rest = sorted(set(range(len(self.mean))) - set(known))
        if not rest or len(set(known)) < len(known):
            raise InputError("Condition on each coordinate at most once, and leave at least one free.")
        if np.isinf(self.marginal(known)._support.distances(given[None])[0]):
            raise InputError("Those values lie off the Gaussian's support, so they can't be observed.")
        root = pad_rows(self.root, 1)
        u, s, vt, scales = scaled_svd(root[:, known])
        mean = self.mean + ((given - self.mean[known]) / scales @ vt.T / s) @ u.T @ root
        left = root - u @ (u.T @ root)
        # What the known coordinates settle altogether is left as rounding error.
        left[:, np.linalg.norm(left, axis=0) < 1e-13 * np.linalg.norm(root, axis=0)] = 0
        return self._part(rest, mean, left)

    def linear(self, A: Any, b: Any = 0.0, noise_cov: Any = 0.0) -> "Gaussian":
        """p(y) for y = A x + b + noise."""
        joint = self._joint(A, b, noise_cov)
        return joint.marginal(range(len(self.mean), len(joint.mean)))

    def posterior(self, y: Any, A: Any, b: Any = 0.0, noise_cov: Any = 0.0) -> "Gaussian":
        """p(x | y) for y = A x + b + noise."""
        joint, y = self._joint(A, b, noise_cov), _finite("y", y).reshape(-1)
        if len(y) != len(joint.mean) - len(self.mean):
            raise InputError(f"y has {len(y)} entries, but A has {len(joint.mean) - len(self.mean)} rows.")
        given = dataclasses.replace(joint.condition(dict(enumerate(y, len(self.mean)))), columns=self.columns)
        return self._prepared_alike(given, range(len(self.mean)))

    def predictive(self) -> Any:
        """Of a fit with a prior, the distribution of a new row: a frozen `scipy.stats.multivariate_t`."""
        from scipy.stats import multivariate_t

        if self.parameters is None:
            raise InputError(
                "Only a fit with a prior has a predictive distribution. Pass prior to fit_gaussian."
            )
        mean, kappa, dof, scale = self.parameters
        dof -= len(mean) - 1
        return multivariate_t(mean, scale * (kappa + 1) / (kappa * dof), df=dof)

    def _charts(self) -> list[Chart]:
        deviations = nonzero(np.sqrt(np.diag(self.cov)))
        return [
            draw_gaussians(self.mean[None], self.cov[None], self.columns),
            Heat("Correlations", "column", "column", self.cov / np.outer(deviations, deviations), 1.0),
        ]

    def _labels(self) -> Mapping[str, Any]:
        return dict.fromkeys(("column", "other_column"), self.columns) if self.columns else {}

    @cached_property
    def _support(self) -> _Support:
        lengths = column_norms(self.root)
        if is_plainly_regular(self.root / nonzero(lengths)):
            log_volume = float(np.log(np.abs(np.diag(self.root))).sum())
            return _Support(
                self.mean, self.root, lapack.dtrtri(self.root)[0], lengths, log_volume, self._rounding
            )
        _, s, vt, scales = scaled_svd(pad_rows(self.root, 1))
        root = s[:, None] * vt * scales
        # Rows in falling size keep the determinant's digits where the units differ widely.
        volume = np.diag(upper_factor(root.T[np.argsort(-scales, kind="stable")])) if len(s) else s
        whitening = vt.T / s / scales[:, None]
        return _Support(
            self.mean,
            root,
            whitening,
            np.linalg.norm(root, axis=0),
            float(np.log(np.abs(volume)).sum()),
            self._rounding,
        )

    def _distances(self, batch: Batch) -> Floats:
        return self._support.distances(batch)

    def _logpdf(self, batch: Batch) -> Floats:
        return self._support.logpdf(batch)

    def _part(self, chosen: list[int], mean: Floats, root: Floats) -> "Gaussian":
        columns = self.columns and [self.columns[at] for at in chosen]
        return self._prepared_alike(
            from_root(mean[chosen], root[:, chosen], columns=columns, _rounding=self._rounding), chosen
        )

    def _joint(self, A: Any, b: Any, noise_cov: Any) -> "Gaussian":
        A, b, size = np.atleast_2d(_finite("A", A)), _finite("b", 0.0 if b is None else b), len(self.mean)
        if A.shape[1:] != (size,) or b.shape not in ((), A.shape[:1]):
            raise InputError(
                f"A has shape {A.shape} and b {b.shape}. A needs {size} columns, and b an entry a row."
            )
        noise = _root(_square("noise_cov", noise_cov, len(A)))
        root = np.block([[self.root, self.root @ A.T], [np.zeros((len(noise), size)), noise]])
        return from_root(np.append(self.mean, A @ self.mean + b), root, _rounding=self._rounding)


def from_root(mean: Floats, root: Floats, **fields: Any) -> Gaussian:
    return Gaussian(mean, root.T @ root, root=root, **fields)


def _finite(name: str, values: Any) -> Floats:
    try:
        return np.array(np.asarray_chkfinite(values).astype(float, casting="same_kind"))
    except (ValueError, TypeError):
        raise InputError(f"{name} must hold finite real numbers only.") from None


def _square(name: str, values: Any, size: int) -> Floats:
    """A covariance, which may be given as its diagonal or as one variance."""
    matrix = _finite(name, values)
    if matrix.shape in ((), (size,)):
        matrix = np.diag(np.broadcast_to(matrix, size))
    if matrix.shape != (size, size):
        raise InputError(f"{name} has shape {matrix.shape}, where ({size}, {size}) is needed.")
    scales = np.sqrt(np.abs(np.diag(matrix)))
    if (np.abs(matrix - matrix.T) > 1e-8 * np.outer(scales, scales)).any():
        raise InputError(f"{name} is not symmetric, so it is not a covariance.")
    return matrix


def _root(cov: Floats) -> Floats:
    """Rank is judged on the correlations, so that units don't affect it."""
    scales = np.sqrt(np.abs(np.diag(cov)))
    values, axes = np.linalg.eigh(cov / np.outer(nonzero(scales), nonzero(scales)))
    if values[0] < -1e-8 * abs(values[-1]):
        raise InputError("The matrix has a negative eigenvalue, so it is not a covariance.")
    kept = values > _FLAT * values[-1]
    return np.asarray((axes[:, kept] * np.sqrt(values[kept])).T * scales)
