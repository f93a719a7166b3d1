"""Hamiltonian dynamics at constant speed, with a Metropolis test (Robnik, Cohn-Gordon and Seljak 2025)."""

import math
from typing import Any, NamedTuple

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains, Density, Noise, StepInfo, lengths_squared
from tallgrass.mcmc.kernels.hmc import accept_trajectory
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.kernels.scaling import Scaling, draw_scaling_noise, move_and_scale

# This share of the trajectories take far smaller steps, by a factor of up to exp(depth).
_CAUTIOUS, _DEPTH = 0.08, 1.2
_JITTER = 0.12


class _StepDistribution(NamedTuple):
    """Of the log of a step over the tuned one: about `centre`, or with probability `plain` about zero.

    A chain that is only far out in a tail needs the plain step, to be let back in.
    """

    centre: Array
    spread: Array
    plain: Array

    def drawn(self, xp: Any, normal: Array, caution: Array, plain: Array) -> Array:
        usual = xp.where(plain < self.plain, _JITTER * normal, self.centre + self.spread * normal)
        return xp.where(caution < _CAUTIOUS, self.centre - _DEPTH * caution / _CAUTIOUS, usual)

    def log_density(self, xp: Any, shift: Array) -> Array:
        offset = shift - self.centre
        usual = self.plain / _JITTER * xp.exp(-((shift / _JITTER) ** 2) / 2)
        usual += (1 - self.plain) / self.spread * xp.exp(-((offset / self.spread) ** 2) / 2)
        cautious = (offset <= 0) & (offset >= -_DEPTH)
        return xp.log((1 - _CAUTIOUS) / math.sqrt(2 * math.pi) * usual + _CAUTIOUS / _DEPTH * cautious)


@record("mcmc.Isokinetic")
class Isokinetic(NamedTuple):
    """The gradient turns a chain, and never speeds it up. It needs two dimensions or more.

    The speed is the root of the dimension, so that a step goes as far as one of `Hmc`. The trajectories of a
    block vary in length together. Where the force is beyond the usual, as in a funnel's neck, a chain draws a
    smaller step, and the Metropolis test allows for that.
    """

    metric: Metric
    step_size: Array
    leapfrogs: int
    usual_force: float = math.inf
    scaling: Scaling | None = None

    @property
    def stride(self) -> int:
        return 1

    def noise(self, rng: Noise, size: int, chains: int) -> tuple[Array, ...]:
        return (
            rng.standard_normal((size + 1, chains)),
            rng.random((4, chains)),
            *draw_scaling_noise(self, rng, chains),
        )

    def move(self, density: Density, chains: Chains, noise: tuple[Array, ...]) -> tuple[Chains, StepInfo]:
        if self.scaling is not None:
            return move_and_scale(self, density, chains, noise)
        xp, size, force = density.xp, len(chains.position), self.metric.whiten_grad(chains.grad)
        normal, (caution, plain, uniform, length) = noise
        distribution = self._choose_distribution(xp, force)
        shift = distribution.drawn(xp, normal[size], caution, plain)
        step = self.step_size * xp.exp(shift)
        # A chain deep in a neck would crawl. The test stays right, since this depends on the steps alone.
        further = xp.clip(xp.exp(-xp.sort(shift)[len(shift) // 8] - 1), 1, 4)
        leapfrogs = xp.maximum(1, xp.round(self.leapfrogs * further * (0.6 + 0.8 * length[0]))).astype(int)
        reach = step * math.sqrt(size)

        def leapfrog(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            position, heading, force, _, _, heating, share = carry
            heading, heat = _turn(xp, heading, force, share * reach)
            position = position + self.metric.unwhiten(reach * heading)
            grad, memo = density.gradient(position)
            return position, heading, self.metric.whiten_grad(grad), grad, memo, heating + heat, xp.ones(())

        heading, none = normal[:size] / xp.sqrt(lengths_squared(xp, normal[:size])), xp.zeros(len(step))
        start = (chains.position, heading, force, chains.grad, chains.logp, none, xp.ones(()) / 2)
        position, heading, force, grad, memo, heating, _ = density.repeat(leapfrogs, leapfrog, start)
        heating += _turn(xp, heading, force, reach / 2)[1]
        hastings = self._choose_distribution(xp, force).log_density(xp, shift) - distribution.log_density(
            xp, shift
        )
        end = Chains(position, density.logp_after(position, memo), grad)
        moved, info = accept_trajectory(xp, chains, end, heating, uniform, hastings)
        # A plain step that fails where small ones are the rule shows no fault.
        diverging = (
            info.diverging & ((plain >= distribution.plain) | (distribution.centre > -0.5)) | info.nan_density
        )
        return moved, info._replace(
            diverging=diverging, n_steps=leapfrogs, energy=size / 2 - moved.logp, step_size=step
        )

    def _choose_distribution(self, xp: Any, force: Array) -> _StepDistribution:
        centre = -xp.clip(1.25 * (log_force(xp, force) - self.usual_force), 0.0, 20.0)
        return _StepDistribution(centre, _JITTER + 0.4 * xp.minimum(-centre, 1.0), 0.7 * xp.exp(-(centre**2)))


def log_force(xp: Any, force: Array) -> Array:
    """The error in the energy grows with the fourth powers of the frequencies, which the force's estimate."""
    return xp.log(xp.clip(lengths_squared(xp, force**2), 1e-300, 1e300)) / 4


def _turn(xp: Any, heading: Array, force: Array, reach: Array) -> tuple[Array, Array]:
    """The unit heading after a constant force has acted for that long, and what stands for kinetic energy."""
    df, strength = len(heading) - 1, xp.sqrt(lengths_squared(xp, force)) + 1e-300
    along = xp.clip(xp.einsum("ij,ij->j", heading, force) / strength, -1.0, 1.0)
    turn = reach * strength / df
    fading = xp.exp(-turn)
    length = 1 + along + (1 - along) * fading**2
    toward = (1 - fading) * (1 + fading + along * (1 - fading)) / (length * strength)
    heading = heading * (2 * fading / length) + force * toward
    # Heading straight against a strong force, rounding errors in its length would grow.
    return heading / xp.sqrt(lengths_squared(xp, heading)), df * (turn + xp.log(length / 2))
