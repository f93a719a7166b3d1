"""Hamiltonian Monte Carlo (Neal 2011), with every chain of a block in step."""

from typing import Any, NamedTuple

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import (
    Chains,
    Density,
    Noise,
    StepInfo,
    accept,
    find_acceptance,
    lengths_squared,
)
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.kernels.scaling import Scaling, draw_scaling_noise, move_and_scale

# The error in the energy beyond which the integrator has failed, as in Stan.
_DIVERGENT = 1000.0


@record("mcmc.Hmc")
class Hmc(NamedTuple):
    """A fixed number of leapfrog steps, whose size each chain draws afresh for each trajectory.

    The size varies by a third either way, which breaks periodic orbits. One trajectory in ten takes steps
    up to 16 times smaller, so that a chain can leave a place of high curvature.
    """

    metric: Metric
    step_size: Array
    leapfrogs: int
    scaling: Scaling | None = None

    @property
    def stride(self) -> int:
        return 1

    def noise(self, rng: Noise, size: int, chains: int) -> tuple[Array, ...]:
        return (
            rng.standard_normal((size, chains)),
            rng.random((3, chains)),
            *draw_scaling_noise(self, rng, chains),
        )

    def move(self, density: Density, chains: Chains, noise: tuple[Array, ...]) -> tuple[Chains, StepInfo]:
        if self.scaling is not None:
            return move_and_scale(self, density, chains, noise)
        xp = density.xp
        momentum, (jitter, caution, uniform) = noise
        step = self.step_size * (2 + 2 * jitter) / 3 * xp.exp2(xp.minimum(40 * caution - 4, 0.0))

        # The velocity is step x momentum, so that a drift needs no further product.
        def leapfrog(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            position, velocity, *_ = carry
            position = position + self.metric.unwhiten(velocity)
            grad, memo = density.gradient(position)
            kick = self.metric.whiten_grad(grad) * step**2
            return position, velocity + kick, grad, memo, kick

        kick = self.metric.whiten_grad(chains.grad) * (step**2 / 2)
        start = (chains.position, momentum * step + kick, chains.grad, chains.logp, kick)
        position, velocity, grad, memo, kick = density.repeat(self.leapfrogs, leapfrog, start)
        end = Chains(position, density.logp_after(position, memo), grad)
        kinetic = lengths_squared(xp, momentum) / 2
        heating = lengths_squared(xp, velocity - kick / 2) / step**2 / 2 - kinetic
        moved, info = accept_trajectory(xp, chains, end, heating, uniform)
        energy = xp.where(uniform < info.acceptance, kinetic + heating, kinetic) - moved.logp
        return moved, info._replace(n_steps=self.leapfrogs, energy=energy, step_size=step)


def accept_trajectory(
    xp: Any,
    start: Chains,
    end: Chains,
    heating: Array,
    uniform: Array,
    hastings: Array = 0.0,
) -> tuple[Chains, StepInfo]:
    """The Metropolis test of trajectories whose kinetic energy rose by `heating`.

    The acceptance that it reports leaves out `hastings`, which no smaller step would improve.
    """
    log_ratio, calm = end.logp - start.logp - heating, heating < _DIVERGENT
    chains, _ = accept(xp, start, end, log_ratio + hastings, uniform)
    acceptance = find_acceptance(xp, log_ratio)
    # A calm trajectory that ends where the density is zero has met a boundary, which is no failure.
    at_boundary, nan_density = (end.logp == -xp.inf) & calm, xp.isnan(end.logp) & calm
    diverging = ~((log_ratio > -_DIVERGENT) | at_boundary) | (end.logp == xp.inf)
    return chains, StepInfo(acceptance, diverging, nan_density, outside=at_boundary | nan_density)
