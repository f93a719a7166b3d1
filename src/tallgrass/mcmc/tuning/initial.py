"""The chains' first steps, in which each finds the posterior's scale by itself."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains, Density, EagerDensity
from tallgrass.mcmc.kernels.hmc import Hmc
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.targets.base import Target, cut_intervals, run_intervals
from tallgrass.mcmc.tuning.blocks import Streams, TolerantDensity
from tallgrass.mcmc.tuning.lbfgs import secant_widths
from tallgrass.mcmc.tuning.starts import Starts

_ROUNDS, _LEAPFROGS = 40, 5
_HEATS = np.where(np.arange(_ROUNDS) < 18, 2.0, 1.0)


@record("mcmc.InitialChains")
class InitialChains(NamedTuple):
    """Chains with a width for each coordinate, which is NaN while it is not known.

    A `heated` chain begins on a flatter density, where a hierarchy's scales grow until the data hold them.
    They find their level much sooner from above than from a funnel's neck.
    """

    position: Array
    logp: Array
    grad: Array
    widths: Array
    heated: Array
    step_size: Array
    # Fading sums of the squared moves, and of the gradient's squared changes.
    moves: Array
    grad_changes: Array

    @classmethod
    def at(cls, position: Array, widths: Array, heated: Array) -> "InitialChains":
        none, flat = np.zeros_like(position), np.zeros(heated.shape)
        return cls(position, flat, none[..., :0, :], widths, heated, flat + 0.3, none, none)

    def with_density(self, logp: Array, grad: Array) -> "InitialChains":
        guess = np.fmin(1.0, np.abs(grad) ** -0.5) if grad.size else 1.0
        widths = np.where(np.isnan(self.widths), np.maximum(guess, 1e-100), self.widths)
        return self._replace(logp=logp, grad=grad, widths=widths)

    def log_masses(self) -> Array:
        return self.logp + np.log(self.widths).sum(axis=-2)


def adapt_initially(
    starts: Starts, by_gradient: bool, target: Target, chains: InitialChains, streams: Streams
) -> InitialChains:
    density, intervals = TolerantDensity(target), cut_intervals(target.is_fused and by_gradient, _ROUNDS)

    def advance(chains: InitialChains, interval: int) -> InitialChains:
        if not interval:
            position, logp = starts.move_inside(density, chains.position)
            grad = density.gradient(position)[0] if by_gradient else chains.grad
            return chains._replace(position=position).with_density(logp, grad)
        if by_gradient:
            return follow_gradient(
                target if target.is_fused else density, chains, streams(interval), intervals[interval - 1]
            )
        return _sweep(
            density, chains, np.where(chains.heated, 1 / _HEATS[interval - 1], 1.0), streams(interval)
        )

    return run_intervals(target, chains, advance, 1 + len(intervals))


def follow_gradient(
    target: Any, chains: InitialChains, rng: Any, rounds: Array = slice(None)
) -> InitialChains:
    """After these rounds along the gradient."""
    noise = partial(
        Hmc(Metric(chains.widths), chains.step_size, _LEAPFROGS).noise,
        size=chains.position.shape[-2],
        chains=chains.position.shape[-1],
    )
    ended: InitialChains = target.scan(_trajectory, (), chains, _HEATS[rounds], noise, rng)[0]
    return ended


class _Flattened(EagerDensity):
    """Both a power of the density, and each chain's own metric for it."""

    def __init__(self, density: Density, power: Array, widths: Array) -> None:
        self._density, self._power, self.xp = density, power, density.xp
        self._scales = widths / self.xp.sqrt(power)

    def repeat(self, times: int, body: Any, carry: Any) -> Any:
        return self._density.repeat(times, body, carry)

    def gradient(self, position: Array) -> tuple[Array, Array]:
        grad, memo = self._density.gradient(position)
        return self._power * grad, memo

    def logp_after(self, position: Array, memo: Array) -> Array:
        return self._power * self._density.logp_after(position, memo)

    def unwhiten(self, white: Array) -> Array:
        return self._scales * white

    whiten_grad = unwhiten


def _trajectory(
    density: Density, _: object, chains: InitialChains, heat: Array, noise: Any
) -> tuple[InitialChains, list[Array]]:
    """Newtonian, since a chain that gathers speed falls from any height in a few trajectories."""
    xp = density.xp
    power = xp.where(chains.heated, 1 / heat, 1.0)
    flat = _Flattened(density, power, chains.widths)
    kernel = Hmc(flat, chains.step_size, _LEAPFROGS)  # type: ignore[arg-type]
    start = Chains(chains.position, power * chains.logp, power * chains.grad)
    end, info = kernel.move(flat, start, noise)
    moves = 0.8 * chains.moves + (end.position - start.position) ** 2
    grad_changes = 0.8 * chains.grad_changes + ((end.grad - start.grad) / power) ** 2
    moved = (end.position != start.position).any(axis=0)
    # A flat density has no curvature to go by.
    widths = xp.minimum(
        secant_widths(moves, grad_changes, chains.widths, 3.0, xp), xp.fmax(chains.widths, 2 * xp.sqrt(moves))
    )
    step_size = xp.minimum(chains.step_size * xp.exp(1.2 * (info.acceptance - 0.7)), 1.0)
    widths = xp.where(moved, widths, chains.widths)
    there = end.position, end.logp / power, end.grad / power
    return InitialChains(*there, widths, chains.heated, step_size, moves, grad_changes), [step_size]


def _sweep(
    density: TolerantDensity, chains: InitialChains, power: Array, rng: np.random.Generator
) -> InitialChains:
    """A Metropolis step in each coordinate, whose width grows if it succeeds and shrinks if it fails."""
    position, logp, widths = chains.position, chains.logp, chains.widths.copy()
    for row, (normal, uniform) in enumerate(
        zip(rng.standard_normal(widths.shape), rng.random(widths.shape), strict=True)
    ):
        tried = position.copy()
        tried[row] += 2.4 * widths[row] * normal
        found = density.logp(tried)
        probability = np.exp(np.fmin(power * (found - logp), 0))
        position, logp = (
            np.where(uniform < probability, tried, position),
            np.where(uniform < probability, found, logp),
        )
        widths[row] *= np.exp(probability - 0.44)
    return chains._replace(position=position, logp=logp, widths=widths)
