"""How well the variances are known, and what that means for tests of the fixed effects."""

from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy import special
from scipy.linalg import block_diag

from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.small import Floats
from tallgrass.stats.mixed.equations import take_power
from tallgrass.stats.mixed.likelihood import ProfiledLikelihood
from tallgrass.stats.mixed.search import State, find_frame

# As a share of the spread, a smaller variance is 0.
_LEAST_VARIANCE = 1e-7
# Of the information that a level's own rows would give, less leaves a variance undetermined.
_LEAST_INFORMATION = 1e-5
_DIFFERENCE = 1e-5
# With so many, the average information is as good as the observed.
_MANY_LEVELS = 1000


class Uncertainty(NamedTuple):
    """Each matrix is a factor of the covariance of the parameters, with log σ² after them.

    Attributes:
        gamma: With no variance at all where that is within rounding of 0.
        estimated: Without the directions that the boundary holds fixed.
        whole: With them, as if their levels were of one size.
        probed: The error of the probes and of the search.
        deviance_error: What those add to the deviance.
    """

    gamma: Floats
    estimated: Floats
    whole: Floats
    probed: Floats
    deviance_error: float
    singular_blocks: list[int]
    is_identified: bool


@record("stats.VarianceComponents")
class VarianceComponents(NamedTuple):
    """A grouping's covariance in the data's units, each entry's standard error, and the error from probes.

    `spreads` are the variances of a level's effects as its own rows would give them.
    """

    covariance: Floats
    stderr: Floats
    probe_error: Floats
    correlation_stderr: Floats
    spreads: Floats

    @np.errstate(all="ignore")
    def find_correlations(self) -> Floats:
        sd = np.sqrt(np.diag(self.covariance))
        return np.asarray(np.clip(self.covariance / np.outer(sd, sd), -1, 1))

    @np.errstate(all="ignore")
    def find_bounds(self, alpha: float) -> Floats:
        """Of the deviations, along the diagonal, and of the correlations. The first axis has low and high.

        A spread is taken for a multiple of χ², and a correlation for normal after Fisher's transform.
        """
        correlations, tails = self.find_correlations(), np.array([alpha / 2, 1 - alpha / 2])
        margins = np.multiply.outer(special.ndtri(tails), self.correlation_stderr / (1 - correlations**2))
        bounds = np.tanh(np.arctanh(correlations) + margins)
        bounds = np.where(np.abs(correlations) > 1 - 1e-9, np.reshape([-1, 1], (2, 1, 1)), bounds)
        df = 2 * (self.spreads / np.diag(self.stderr)) ** 2
        variances = np.diag(self.covariance) + self.spreads * (df / special.chdtri(df, tails[:, None]) - 1)
        bounds[:, np.eye(len(df), dtype=bool)] = np.sqrt(np.maximum(variances, 0))
        return bounds


@record("stats.Satterthwaite")
class Satterthwaite(NamedTuple):
    """The fixed effects' covariance is `loadings` `covariance` `loadings`ᵀ. Its error is the sum of the
    `changes`, each times an independent standard normal."""

    loadings: Floats
    covariance: Floats
    changes: Floats

    @np.errstate(all="ignore")
    def find_df(self, contrasts: Floats) -> Floats:
        """Of each one's t (Giesbrecht and Burns, 1985)."""
        white = contrasts @ self.loadings
        variances, changes = (
            ((white @ each) * white).sum(axis=-1) for each in (self.covariance, self.changes)
        )
        return np.asarray(2 / ((changes / variances) ** 2).sum(axis=0))

    def find_joint_df(self, contrasts: Floats) -> float:
        """Of their F's denominator (Fai and Cornelius, 1996)."""
        white, rank = contrasts @ self.loadings, np.linalg.matrix_rank(contrasts)
        df = self.find_df(np.linalg.eigh(white @ self.covariance @ white.T)[1][:, -rank:].T @ contrasts)
        if rank == 1 or df.min() <= 2:
            return float(df.min() if rank == 1 else 2)
        mean = np.sum(df / (df - 2))
        return float(2 * mean / (mean - rank))


def find_uncertainty(run: Run, likelihood: ProfiledLikelihood, end: State) -> Uncertainty:
    """Without probes, the information of a few levels is the observed one, by differences of the gradient."""
    point, count = end.point, len(end.point.deviances)
    root, inverse = take_power(point.spread, 0.5), np.linalg.inv(take_power(point.spread, 0.5))
    scaled = inverse @ likelihood.to_matrix(point.theta + end.step * end.has_converged) @ inverse
    parts = [np.linalg.eigh(scaled[each, each]) for each in likelihood.blocks]
    root, sizes = root @ block_diag(*(each[1] for each in parts)), np.concatenate([each[0] for each in parts])
    is_zero = sizes < _LEAST_VARIANCE
    frame = find_frame(likelihood, root)
    is_free = likelihood.basis[:, is_zero][:, :, is_zero].sum(axis=(1, 2)) == 0
    free = frame[:, is_free]
    information = free.T @ point.hessian @ free
    values, vectors = np.linalg.eigh(information)
    is_small = likelihood.basis[is_free][:, likelihood.levels < _MANY_LEVELS].any(axis=(1, 2))
    if count == 1 and is_small.any():

        def observe() -> Floats:
            rows = information.copy()
            for at in np.flatnonzero(is_small):
                gradient = likelihood.evaluate(point.theta + _DIFFERENCE * free[:, at], 0).gradient
                rows[at] = (gradient - point.gradient) @ free / _DIFFERENCE
            rows[np.ix_(~is_small, is_small)] = rows[np.ix_(is_small, ~is_small)].T
            return np.asarray(rows)

        observed = run.once("information", observe)
        observed = (observed + observed.T) / 2
        # On the boundary it need not be positive.
        if np.linalg.eigvalsh(observed)[0] > _LEAST_INFORMATION or not is_zero.any():
            values, vectors = np.linalg.eigh(observed)
    estimated = free @ vectors * np.sqrt(2 / np.maximum(values, _LEAST_INFORMATION))
    whole = np.hstack([estimated, np.sqrt(2) * frame[:, ~is_free]])

    def with_noise(factor: Floats, own: float) -> Floats:
        return np.block([[factor, np.zeros((len(factor), 1))], [point.rss_slopes @ factor, own]])

    moves = whole.T @ (point.gradients - point.gradient).T / np.sqrt(4 * count * max(1, count - 1))
    probed = np.column_stack([whole @ moves, 2 * end.step]) * (count > 1)
    error = point.deviances.std() / np.sqrt(max(1, count - 1)) + (np.sum(moves**2) + end.gain) * (count > 1)
    return Uncertainty(
        (root * np.where(is_zero, 0, sizes)) @ root.T,
        with_noise(estimated, np.sqrt(2 / likelihood.df)),
        with_noise(whole, np.sqrt(2 / likelihood.df)),
        with_noise(probed, 0.0),
        float(error),
        [at for at, each in enumerate(likelihood.blocks) if is_zero[each].any()],
        bool(values.min(initial=1) > _LEAST_INFORMATION),
    )


@np.errstate(all="ignore")
def find_components(
    likelihood: ProfiledLikelihood, end: State, known: Uncertainty
) -> list[VarianceComponents]:
    """For each grouping in the order of the formula, and last for the noise."""
    sums, noise = likelihood.sums, end.point.rss / likelihood.df

    def describe(covariance: Floats, slopes: Floats, spreads: Floats) -> VarianceComponents:
        """`slopes` are its derivatives by the parameters."""
        changes = np.concatenate([slopes, covariance[None]])
        errors, probed = (np.tensordot(each.T, changes, 1) for each in (known.whole, known.probed))
        variances = np.diag(covariance)
        shares = np.diagonal(errors, 0, 1, 2) / variances
        of_correlations = (errors - covariance * (shares[:, None] + shares[..., None]) / 2) / np.sqrt(
            np.outer(variances, variances)
        )
        stderr, probe_error, correlation_stderr = (
            np.linalg.norm(errors, axis=0),
            np.linalg.norm(probed, axis=0),
            np.linalg.norm(of_correlations, axis=0),
        )
        return VarianceComponents(
            covariance, stderr, probe_error, correlation_stderr, np.maximum(spreads, variances)
        )

    found = {}
    for at, span in zip(sums.levels.order, likelihood.spans, strict=True):
        loadings = sums.whitening.find_loadings(at) * np.sqrt(noise)
        covariance, slopes, spread = (
            loadings @ each[..., span, span] @ loadings.T
            for each in (known.gamma, likelihood.basis, end.point.spread)
        )
        found[at] = describe(covariance, slopes, np.diag(spread))
    variance = np.full((1, 1), noise * sums.whitening.unit**2)
    return [
        *(found[at] for at in sorted(found)),
        describe(variance, np.zeros((len(likelihood.basis), 1, 1)), variance[0]),
    ]


def find_probe_share(components: list[VarianceComponents]) -> float:
    """The largest error from probes, as a share of that variance's standard error."""
    return max(float((each.probe_error / np.where(each.stderr, each.stderr, 1)).max()) for each in components)


def find_satterthwaite(likelihood: ProfiledLikelihood, end: State, known: Uncertainty) -> Satterthwaite:
    point, white = end.point, likelihood.sums.whitening
    changes = np.concatenate([point.covariance_slopes, point.covariance[None]])
    loadings = white.unit * np.sqrt(point.rss / likelihood.df) * white.fixed.find_loadings()
    return Satterthwaite(loadings, point.covariance, np.tensordot(known.estimated.T, changes, 1))


def list_pairs(sizes: list[int]) -> list[Any]:
    """The entries of a covariance with blocks of these sizes that are estimated: first, the variances."""
    firsts = np.cumsum([0, *sizes]).tolist()
    blocks = (range(first, first + size) for first, size in zip(firsts, sizes, strict=False))
    pairs = [pair for block in blocks for pair in combinations_with_replacement(block, 2)]
    return sorted(pairs, key=lambda pair: pair[0] != pair[1])
