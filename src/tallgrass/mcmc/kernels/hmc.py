"""Hamiltonian Monte Carlo (Neal 2011), with every chain of a block in step."""

from typing import NamedTuple

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.walk import Chains, Density, Noise, Outcome, accept
from tallgrass.store.records import record

# The error in the energy beyond which the integrator has failed, as in Stan.
_DIVERGENT = 1000.0


@record
class Hmc(NamedTuple):
    """A fixed number of leapfrog steps, whose size each chain draws afresh for each trajectory.

    The size varies by a third either way, which breaks periodic orbits. One trajectory in ten takes steps
    up to 16 times smaller, so that a chain can leave a place of high curvature.
    """

    metric: Metric
    step_size: float
    leapfrogs: int

    @property
    def stride(self) -> int:
        return 1

    def noise(self, rng: Noise, size: int, chains: int) -> tuple[Array, Array]:
        return rng.standard_normal((size, chains)), rng.random((3, chains))

    def move(self, density: Density, chains: Chains, noise: tuple[Array, Array]) -> tuple[Chains, Outcome]:
        xp = density.xp
        momentum, (jitter, caution, uniform) = noise
        step = self.step_size * (2 + 2 * jitter) / 3 * xp.exp2(xp.minimum(40 * caution - 4, 0.0))

        # The velocity is step x momentum, so that a drift needs no further product.
        def leapfrog(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            position, velocity, _, _ = carry
            position = position + self.metric.colour(velocity)
            grad = density.grad(position)
            kick = self.metric.pull(grad) * step**2
            return position, velocity + kick, grad, kick

        kick = self.metric.pull(chains.grad) * (step**2 / 2)
        start = (chains.position, momentum * step + kick, chains.grad, kick)
        position, velocity, grad, kick = density.repeat(self.leapfrogs, leapfrog, start)
        velocity = velocity - kick / 2
        logp = density.logp(position)

        heating = (_squared_length(xp, velocity) / step**2 - _squared_length(xp, momentum)) / 2
        log_ratio = logp - chains.logp - heating
        chains, acceptance = accept(xp, chains, Chains(position, logp, grad), log_ratio, uniform)
        # A calm trajectory that ends where the density is zero has met a boundary, which is no failure.
        at_boundary = (logp == -xp.inf) & (heating < _DIVERGENT)
        diverging = ~((log_ratio > -_DIVERGENT) | at_boundary) | (logp == xp.inf)
        return chains, Outcome(acceptance, diverging, xp.isnan(logp) & (heating < _DIVERGENT))


def _squared_length(xp: Array, columns: Array) -> Array:
    return xp.einsum("ij,ij->j", columns, columns)
