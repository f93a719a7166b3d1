"""The deviance of a mixed model, with the fixed effects and the noise's variance profiled out.

Its parameters are the entries of Γ, the covariance of the whitened random effects over that variance.
"""

from itertools import combinations_with_replacement, pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core.small import Floats
from tallgrass.stats.mixed.equations import Equations
from tallgrass.stats.mixed.sums import CrossProducts


@record("stats.MixedPoint")
class Point(NamedTuple):
    """What is known at `theta`. `deviances`, less a constant, and `gradients` have a row for each probe.

    Attributes:
        hessian: The average information (Gilmour, Thompson and Cullis, 1995).
        spread: About the covariance of a level's effects as its own rows would give them, as Γ is.
        coef: That of the whitened fixed effects, with `covariance` over the noise's variance.
        covariance_slopes: Its derivative by each parameter.
        rss: The penalised sum of squares, with `rss_slopes` for its logarithm.
        effects: For each grouping, levels by terms.
    """

    theta: Floats
    deviances: Floats
    gradients: Floats
    hessian: Floats
    spread: Floats
    coef: Floats
    covariance: Floats
    covariance_slopes: Floats
    rss: float
    rss_slopes: Floats
    effects: list[Floats]
    is_solved: bool

    @property
    def gradient(self) -> Floats:
        return np.asarray(self.gradients.mean(axis=0))


class ProfiledLikelihood:
    """Γ has the groupings' `spans` along its diagonal, and within those the `blocks` that are correlated.

    It is the sum of the orthonormal `basis`, each times its parameter.
    """

    def __init__(self, run: Run, sums: CrossProducts, reml: bool) -> None:
        self._run, self.sums, self._reml, white = run, sums, reml, sums.whitening
        sizes = [fit.rank for at in sums.levels.order for fit in white.blocks[at]]
        self.blocks, self.spans = _find_spans(sizes), _find_spans([each.shape[1] for each in sums.grams])
        self.levels = np.concatenate([np.full(each.shape[1], len(each)) for each in sums.grams])
        pairs = [
            pair
            for each in self.blocks
            for pair in combinations_with_replacement(range(each.start, each.stop), 2)
        ]
        self.basis = np.zeros((len(pairs), sum(sizes), sum(sizes)))
        for matrix, (row, column) in zip(self.basis, pairs, strict=True):
            matrix[row, column] = matrix[column, row] = 1 if row == column else 0.5**0.5
        self.df = white.rows - reml * white.fixed.rank

    def to_matrix(self, theta: Floats) -> Floats:
        return np.tensordot(theta, self.basis, 1)

    def to_theta(self, matrices: Floats) -> Floats:
        return np.asarray(np.einsum("jab,...ab->...j", self.basis, matrices))

    def list_starts(self) -> list[Floats]:
        """Uncorrelated terms may explain much together and nothing alone, and each then has a maximum."""
        alone = self._guess_variances()
        jointly = alone.copy()
        for span, gram, products in zip(self.spans, self.sums.grams, self.sums.products, strict=True):
            if span not in self.blocks and (df := self.sums.whitening.rows - gram[..., 0].size) > 0:
                effects = np.einsum("iab,ib->ia", np.linalg.pinv(gram, 1e-12, True), products[..., -1])
                noise = max(1 - np.vdot(effects, products[..., -1]), 1e-9) / df
                jointly[span] = np.maximum((effects**2).mean(axis=0) / noise, alone[span])
        return [self.to_theta(np.diag(each)) for each in (alone, jointly)[: 1 + (jointly != alone).any()]]

    def _guess_variances(self) -> Floats:
        """By an analysis of variance for each term alone."""
        rows, explained = self.sums.whitening.rows, []
        for gram, products in zip(self.sums.grams, self.sums.products, strict=True):
            explained += list(
                (products[..., -1] ** 2 / np.maximum(np.diagonal(gram, 0, 1, 2), 1e-9)).sum(axis=0)
            )
        noises = np.maximum(1 - np.array(explained), 1e-12) / (rows - self.levels)
        variances = (explained - self.levels * noises) / rows
        noise = max(1 / rows - np.maximum(variances, 0).sum(), noises.min() / 10)
        return np.asarray(np.maximum(variances / noise, 0.1 * self.levels / rows))

    def find_constant(self) -> float:
        """What the deviance of the data as given has more."""
        white, fit = self.sums.whitening, self.sums.whitening.fixed
        scales = np.append(fit.level, np.diag(fit.whitening[fit.kept]))
        of_noise = self.df * (1 + np.log(2 * np.pi / self.df) + 2 * np.log(white.unit))
        return float(of_noise - white.log_weights - 2 * self._reml * np.log(np.abs(scales)).sum())

    def evaluate(self, theta: Floats, probes: int) -> Point:
        gamma = self.to_matrix(theta)
        equations = Equations(self._run, self.sums, [gamma[each, each] for each in self.spans], probes)
        scores, gram, traces = equations.solve_data()
        covariance = np.linalg.inv(gram[:-1, :-1])
        coef = covariance @ gram[:-1, -1]
        rss = gram[-1, -1] - coef @ gram[:-1, -1]
        deviances = traces.log_determinants + self.df * np.log(rss)
        deviances += self._reml * np.linalg.slogdet(gram[:-1, :-1]).logabsdet

        # How each parameter changes [X | residuals]ᵀV⁻¹[X | residuals], and the effects that it would add.
        changes, added, effects = np.zeros((len(theta), *gram.shape)), [], list[Floats]()
        for span, score in zip(self.spans, scores, strict=True):
            score[..., -1] -= score[..., :-1] @ coef
            flat, basis = score.reshape(len(score), -1), self.basis[:, span, span]
            changes -= np.einsum("jab,apbq->jpq", basis, (flat.T @ flat).reshape(2 * score.shape[1:]))
            added.append(np.einsum("jab,ib->iaj", basis, score[..., -1]))
            effects.append(np.ascontiguousarray(score[..., -1] @ gamma[span, span]))
        rss_slopes, along = changes[:, -1, -1] / rss, changes[:, :-1, -1]
        information = equations.find_gram(added) - along @ covariance @ along.T
        matrices = np.array([block_diag(*each) for each in zip(*traces.sums, strict=True)])
        gradients = self.to_theta(matrices) + self.df * rss_slopes
        gradients += self._reml * np.einsum("jpq,pq->j", changes[:, :-1, :-1], covariance)
        precision = matrices.mean(axis=0) / self.levels
        return Point(
            theta,
            deviances,
            np.ascontiguousarray(gradients),
            self.df * ((information + information.T) / (2 * rss) - np.outer(rss_slopes, rss_slopes)),
            block_diag(*(_invert_safely(precision[each, each]) for each in self.blocks)),
            coef,
            covariance,
            np.ascontiguousarray(-covariance @ changes[:, :-1, :-1] @ covariance),
            float(rss),
            rss_slopes,
            effects,
            equations.has_converged,
        )


def _find_spans(sizes: list[int]) -> list[slice]:
    return [slice(*each) for each in pairwise(np.cumsum([0, *sizes]).tolist())]


def _invert_safely(matrix: Floats) -> Floats:
    """Probes or rounding may have left an eigenvalue under 0."""
    values, vectors = np.linalg.eigh(np.nan_to_num(matrix))
    return np.asarray((vectors / np.maximum(np.abs(values), 1e-30)) @ vectors.T)
