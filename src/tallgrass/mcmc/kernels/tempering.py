"""Non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet 2022).

Each chain has a ladder of its own, so chains stay independent. Rung r has the density
reference^(1 - β[r]) x posterior^β[r], from a wide normal at β = 0 up to the posterior at β = 1.
"""

from typing import Any, NamedTuple

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains, Density, Noise, StepInfo, accept, find_acceptance
from tallgrass.mcmc.kernels.hmc import Hmc
from tallgrass.mcmc.kernels.metric import Metric


@record("mcmc.Ladders")
class Ladders(NamedTuple):
    """The last two axes are rungs and chains. A state is `rising` from when it was at the reference."""

    positions: Array
    logps: Array
    rising: Array
    parity: Array

    @property
    def position(self) -> Array:
        return self.positions[:, -1]

    @property
    def logp(self) -> Array:
        return self.logps[-1]


@record("mcmc.Tempering")
class Tempering(NamedTuple):
    """In the coordinates of `metric` a mode is about standard normal, and the reference has `variances`.

    Each rung moves by HMC, or by a random walk where `leapfrogs` is None.
    """

    metric: Metric
    whitener: Metric
    centre: Array
    variances: Array
    betas: Array
    step_sizes: Array
    leapfrogs: int | None
    stride: int

    def noise(self, rng: Noise, size: int, chains: int) -> tuple[Array, Array]:
        rungs = len(self.betas)
        return rng.standard_normal((size, rungs * chains)), rng.random((4, rungs * chains))

    def move(
        self, density: Density, ladders: Ladders, noise: tuple[Array, Array]
    ) -> tuple[Ladders, StepInfo]:
        return self.scan(density, ladders, noise)[:2]

    def scan(
        self, density: Density, ladders: Ladders, noise: tuple[Array, Array]
    ) -> tuple[Ladders, StepInfo, Array]:
        """Also gives the acceptance of each rung's move, and then that of each rung's swap with the next."""
        xp, (size, rungs, count) = density.xp, ladders.positions.shape
        normal, uniforms = noise
        position, info = self._explore(_Rungs(self, density, count), ladders, normal, uniforms[:3])
        fresh = self.centre + self.metric.unwhiten(xp.sqrt(self.variances) * normal[:, :count])
        position = xp.concatenate([fresh, position[:, count:]], axis=1)
        logps = density.logp(position).reshape(rungs, count)

        gains = logps - self.reference_logp(position).reshape(rungs, count)
        log_ratio = xp.diff(self.betas)[:, None] * (gains[:-1] - gains[1:])
        probability = find_acceptance(xp, log_ratio)
        # Even and odd pairs take turns, so a state keeps its direction until a swap is refused.
        due = xp.arange(rungs - 1)[:, None] % 2 == ladders.parity
        swaps = due & (uniforms[3].reshape(rungs, count)[1:] < probability)
        never = xp.zeros((1, count), bool)
        up, down = xp.concatenate([swaps, never]), xp.concatenate([never, swaps])

        def swapped(field: Array) -> Array:
            return xp.where(up, xp.roll(field, -1, -2), xp.where(down, xp.roll(field, 1, -2), field))

        rising = swapped(ladders.rising)
        marks = xp.concatenate([~never, rising[1:-1], never])
        ladders = Ladders(
            swapped(position.reshape(size, rungs, count)), swapped(logps), marks, 1 - ladders.parity
        )
        acceptance = xp.concatenate([info.acceptance.reshape(rungs, count), probability])
        probability, diverging, nan_density = (each[-count:] for each in info[:3])
        calls = rungs * (2 if self.leapfrogs is None else self.leapfrogs + 2)
        return ladders, StepInfo(probability, diverging, nan_density, rising[-1], calls), acceptance

    def reference_logp(self, position: Array) -> Array:
        return -(self.whitener.unwhiten(position - self.centre) ** 2 / self.variances).sum(axis=0) / 2

    def _explore(
        self, rungs: Any, ladders: Ladders, normal: Array, uniforms: Array
    ) -> tuple[Array, StepInfo]:
        xp, position = rungs.xp, ladders.positions.reshape(normal.shape)
        logp = rungs.tempered(position, ladders.logps.ravel())
        step = xp.repeat(self.step_sizes, ladders.logps.shape[1])
        if self.leapfrogs is not None:
            start = Chains(position, logp, rungs.gradient(position)[0])
            moved, info = Hmc(rungs, step, self.leapfrogs).move(rungs, start, (normal, uniforms))
            return moved.position, info
        tried = position + rungs.unwhiten(normal * step * xp.exp2(xp.minimum(40 * uniforms[0] - 4, 0.0)))
        old, new = Chains(position, logp, logp), Chains(tried, rungs.logp(tried), logp)
        moved, probability = accept(xp, old, new, new.logp - logp, uniforms[1])
        return moved.position, StepInfo(probability, new.logp == xp.inf, xp.isnan(new.logp))


class _Rungs:
    """All rungs of all chains as columns: both their tempered density and their metric."""

    def __init__(self, kernel: Tempering, density: Density, chains: int) -> None:
        self.xp, self.repeat = density.xp, density.repeat
        self._kernel, self._density = kernel, density
        self._betas = self.xp.repeat(kernel.betas, chains)
        self._scales = ((1 - self._betas) / kernel.variances + self._betas) ** -0.5

    def tempered(self, position: Array, logp: Array) -> Array:
        return self._betas * logp + (1 - self._betas) * self._kernel.reference_logp(position)

    def logp(self, position: Array) -> Array:
        return self.tempered(position, self._density.logp(position))

    def gradient(self, position: Array) -> tuple[Array, Array]:
        kernel, (grad, memo) = self._kernel, self._density.gradient(position)
        inward = kernel.whitener.whiten_grad(
            kernel.whitener.unwhiten(kernel.centre - position) / kernel.variances
        )
        return self._betas * grad + (1 - self._betas) * inward, memo

    def logp_after(self, position: Array, memo: Array) -> Array:
        return self.tempered(position, self._density.logp_after(position, memo))

    def unwhiten(self, white: Array) -> Array:
        return self._kernel.metric.unwhiten(self._scales * white)

    def whiten_grad(self, grad: Array) -> Array:
        return self._scales * self._kernel.metric.whiten_grad(grad)
