"""Elliptical slice sampling about a Student t fitted to the posterior (Nishihara, Murray and Adams 2014)."""

import math
from typing import Any, NamedTuple

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains, Density, Noise, Outcome
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.kernels.metropolis import FREEDOM, log_student
from tallgrass.mcmc.kernels.scaling import Scaling, draw_scaling_noise, move_and_scale

# A chain that has found nothing after so many tries stays put, which keeps the kernel reversible.
_MOST_TRIES = 32


@record("mcmc.Slice")
class Slice(NamedTuple):
    """It has no step size: the bracket on the ellipse shrinks until a point is on the slice."""

    metric: Metric
    whitener: Metric
    centre: Array
    stride: int
    scaling: Scaling | None = None

    def noise(self, rng: Noise, size: int, chains: int) -> tuple[Array, ...]:
        return (
            rng.standard_normal((2 * size + FREEDOM, chains)),
            rng.random((2 + _MOST_TRIES, chains)),
            *draw_scaling_noise(self, rng, chains),
        )

    def move(self, density: Density, chains: Chains, noise: tuple[Array, ...]) -> tuple[Chains, Outcome]:
        if self.scaling is not None:
            return move_and_scale(self, density, chains, noise)
        xp, size = density.xp, len(chains.position)
        normal, uniforms = noise
        here = self.whitener.colour(chains.position - self.centre)
        # A t is a normal whose variance is random: this draws that variance, given the position.
        other = normal[:size] * xp.sqrt((FREEDOM + (here**2).sum(axis=0)) / (normal[size:] ** 2).sum(axis=0))
        level = chains.logp - log_student(xp, here) + xp.log1p(-uniforms[0])

        def attempt(carry: Any) -> Any:
            tries, seeking, low, high, angle, position, logp, met_nan, calls = carry
            white = here * xp.cos(angle) + other * xp.sin(angle)
            tried = self.centre + self.metric.colour(white)
            height = density.logp_where(seeking, tried)
            found = seeking & xp.isfinite(height) & (height - log_student(xp, white) >= level)
            low, high = xp.where(angle < 0, angle, low), xp.where(angle < 0, high, angle)
            angle = low + (high - low) * uniforms[2 + tries]
            position, logp = xp.where(found, tried, position), xp.where(found, height, logp)
            met_nan = met_nan | (seeking & xp.isnan(height))
            return tries + 1, seeking & ~found, low, high, angle, position, logp, met_nan, calls + seeking

        angle, never = 2 * math.pi * uniforms[1], xp.zeros(len(level), bool)
        start = (0, ~never, angle - 2 * math.pi, angle, angle, chains.position, chains.logp, never, 0 * never)
        _, seeking, *_, position, logp, met_nan, calls = density.repeat_while(
            lambda carry: (carry[0] < _MOST_TRIES) & carry[1].any(), attempt, start
        )
        return Chains(position, logp, chains.grad), Outcome(1.0 - seeking, never, met_nan, n_steps=calls)
