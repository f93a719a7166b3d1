"""Metropolis-Hastings for densities with no gradient: a mixture of two kernels (Tierney 1994)."""

from typing import NamedTuple

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains, Density, Noise, Outcome, accept
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.kernels.scaling import Scaling, draw_scaling_noise, move_and_scale

# Even, so that a chi-squared variate is -2 log of a product of uniforms.
FREEDOM = 8


@record("mcmc.Metropolis")
class Metropolis(NamedTuple):
    """With chance `leap_share`, a leap: an independent draw from a Student t fitted to the posterior.
    Otherwise a Gaussian random walk in the same metric.

    Leaps cross a near-normal posterior at once. The walk goes where the fit is poor.
    """

    metric: Metric
    whitener: Metric
    centre: Array
    step_size: Array
    leap_share: float
    stride: int
    scaling: Scaling | None = None

    def noise(self, rng: Noise, size: int, chains: int) -> tuple[Array, ...]:
        return (
            rng.standard_normal((size, chains)),
            rng.random((3 + FREEDOM // 2, chains)),
            *draw_scaling_noise(self, rng, chains),
        )

    def leaps(self, noise: tuple[Array, ...]) -> Array:
        """Which chains this noise makes leap."""
        return noise[1][0] < self.leap_share

    def move(self, density: Density, chains: Chains, noise: tuple[Array, ...]) -> tuple[Chains, Outcome]:
        if self.scaling is not None:
            return move_and_scale(self, density, chains, noise)
        xp = density.xp
        normal, uniforms = noise
        leaps = self.leaps(noise)
        spread = xp.sqrt(FREEDOM / (-2 * xp.log((1 - uniforms[3:]).prod(axis=0))))
        # One walk in ten is up to 16 times shorter, so that a chain can leave a narrow place.
        step = self.step_size * xp.exp2(xp.minimum(40 * uniforms[1] - 4, 0.0))
        white = normal * xp.where(leaps, spread, step)
        position = xp.where(leaps, self.centre, chains.position) + self.metric.colour(white)
        logp = density.logp(position)

        here = self.whitener.colour(chains.position - self.centre)
        hastings = xp.where(leaps, log_student(xp, here) - log_student(xp, white), 0.0)
        proposed = Chains(position, logp, chains.grad)
        chains, acceptance = accept(xp, chains, proposed, logp - chains.logp + hastings, uniforms[2])
        return chains, Outcome(acceptance, logp == xp.inf, xp.isnan(logp), step_size=step)


def log_student(xp: Array, white: Array) -> Array:
    return -(FREEDOM + len(white)) / 2 * xp.log1p(xp.einsum("ij,ij->j", white, white) / FREEDOM)
