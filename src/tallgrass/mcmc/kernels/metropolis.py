"""Kernels for densities with no gradient, about a Student t that is fitted to the posterior."""

import math
from typing import Any, NamedTuple

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains, Density, Noise, StepInfo, accept
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.kernels.scaling import Scaling, draw_scaling_noise, move_and_scale

# Even, so that a chi-squared variate is -2 log of a product of uniforms.
STUDENT_DF = 8
# A chain that has found nothing after so many tries stays put, which keeps the kernel reversible.
_MOST_TRIES = 32


@record("mcmc.Metropolis")
class Metropolis(NamedTuple):
    """With probability `independent_share`, an independent proposal from a Student t fitted to the posterior.
    Otherwise a Gaussian random walk in the same metric.

    These cross a near-normal posterior at once. The random walk goes where the fit is poor.
    """

    metric: Metric
    whitener: Metric
    centre: Array
    step_size: Array
    independent_share: float
    stride: int
    scaling: Scaling | None = None

    def noise(self, rng: Noise, size: int, chains: int) -> tuple[Array, ...]:
        return (
            rng.standard_normal((size, chains)),
            rng.random((3 + STUDENT_DF // 2, chains)),
            *draw_scaling_noise(self, rng, chains),
        )

    def is_independent(self, noise: tuple[Array, ...]) -> Array:
        """Which chains make an independent proposal."""
        return noise[1][0] < self.independent_share

    def move(self, density: Density, chains: Chains, noise: tuple[Array, ...]) -> tuple[Chains, StepInfo]:
        if self.scaling is not None:
            return move_and_scale(self, density, chains, noise)
        xp = density.xp
        normal, uniforms = noise
        is_independent = self.is_independent(noise)
        spread = xp.sqrt(STUDENT_DF / (-2 * xp.log((1 - uniforms[3:]).prod(axis=0))))
        # One walk in ten is up to 16 times shorter, so that a chain can leave a narrow place.
        step = self.step_size * xp.exp2(xp.minimum(40 * uniforms[1] - 4, 0.0))
        white = normal * xp.where(is_independent, spread, step)
        position = xp.where(is_independent, self.centre, chains.position) + self.metric.unwhiten(white)
        logp = density.logp(position)

        here = self.whitener.unwhiten(chains.position - self.centre)
        hastings = xp.where(is_independent, log_student(xp, here) - log_student(xp, white), 0.0)
        proposed = Chains(position, logp, chains.grad)
        chains, acceptance = accept(xp, chains, proposed, logp - chains.logp + hastings, uniforms[2])
        return chains, StepInfo(acceptance, logp == xp.inf, xp.isnan(logp), step_size=step)


def log_student(xp: Array, white: Array) -> Array:
    return -(STUDENT_DF + len(white)) / 2 * xp.log1p(xp.einsum("ij,ij->j", white, white) / STUDENT_DF)


@record("mcmc.Slice")
class Slice(NamedTuple):
    """Elliptical slice sampling (Nishihara, Murray and Adams 2014).

    It has no step size: the bracket on the ellipse shrinks until a point is on the slice."""

    metric: Metric
    whitener: Metric
    centre: Array
    stride: int
    scaling: Scaling | None = None

    def noise(self, rng: Noise, size: int, chains: int) -> tuple[Array, ...]:
        return (
            rng.standard_normal((2 * size + STUDENT_DF, chains)),
            rng.random((2 + _MOST_TRIES, chains)),
            *draw_scaling_noise(self, rng, chains),
        )

    def move(self, density: Density, chains: Chains, noise: tuple[Array, ...]) -> tuple[Chains, StepInfo]:
        if self.scaling is not None:
            return move_and_scale(self, density, chains, noise)
        xp, size = density.xp, len(chains.position)
        normal, uniforms = noise
        here = self.whitener.unwhiten(chains.position - self.centre)
        # A t is a normal whose variance is random: this draws that variance, given the position.
        other = normal[:size] * xp.sqrt(
            (STUDENT_DF + (here**2).sum(axis=0)) / (normal[size:] ** 2).sum(axis=0)
        )
        level = chains.logp - log_student(xp, here) + xp.log1p(-uniforms[0])

        def attempt(carry: Any) -> Any:
            tries, seeking, low, high, angle, position, logp, met_nan, calls = carry
            white = here * xp.cos(angle) + other * xp.sin(angle)
            tried = self.centre + self.metric.unwhiten(white)
            tried_logp = density.logp_where(seeking, tried)
            found = seeking & xp.isfinite(tried_logp) & (tried_logp - log_student(xp, white) >= level)
            low, high = xp.where(angle < 0, angle, low), xp.where(angle < 0, high, angle)
            angle = low + (high - low) * uniforms[2 + tries]
            position, logp = xp.where(found, tried, position), xp.where(found, tried_logp, logp)
            met_nan = met_nan | (seeking & xp.isnan(tried_logp))
            return tries + 1, seeking & ~found, low, high, angle, position, logp, met_nan, calls + seeking

        angle, never = 2 * math.pi * uniforms[1], xp.zeros(len(level), bool)
        start = (0, ~never, angle - 2 * math.pi, angle, angle, chains.position, chains.logp, never, 0 * never)
        _, seeking, *_, position, logp, met_nan, calls = density.repeat_while(
            lambda carry: (carry[0] < _MOST_TRIES) & carry[1].any(), attempt, start
        )
        return Chains(position, logp, chains.grad), StepInfo(1.0 - seeking, never, met_nan, n_steps=calls)
