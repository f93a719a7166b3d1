"""The chains' first steps, in which each finds the posterior's scale by itself."""

from typing import NamedTuple

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.hmc import Hmc
from tallgrass.mcmc.target import Target, counted_legs
from tallgrass.mcmc.tuning.ascent import secant_widths
from tallgrass.mcmc.tuning.lanes import Forgiving, Streams
from tallgrass.mcmc.tuning.starts import Starts
from tallgrass.mcmc.walk import Chains, EagerDensity
from tallgrass.store.records import record

_ROUNDS, _HEATED_ROUNDS, _LEAPFROGS = 40, 18, 5
_HEAT = 2.0


@record
class Settlers(NamedTuple):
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
    bends: Array

    @classmethod
    def at(cls, position: Array, widths: Array, heated: Array) -> "Settlers":
        none = np.zeros_like(position)
        return cls(position, none[0], none[:0], widths, heated, none[0] + 0.3, none, none)

    def log_masses(self) -> Array:
        return self.logp + np.log(self.widths).sum(axis=0)


def settle(starts: Starts, by_gradient: bool, target: Target, chains: Settlers, streams: Streams) -> Settlers:
    density, step = Forgiving(target), _trajectory if by_gradient else _sweep

    def advance(chains: Settlers, number: int) -> Settlers:
        if number:
            power = np.where(chains.heated & (number <= _HEATED_ROUNDS), 1 / _HEAT, 1.0)
            return step(density, chains, power, streams(number))
        position, logp = starts.drawn_in(density, chains.position)
        grad = density.slope(position)[0] if by_gradient else chains.grad
        guess = np.fmin(1.0, np.abs(grad) ** -0.5) if by_gradient else 1.0
        widths = np.where(np.isnan(chains.widths), np.maximum(guess, 1e-100), chains.widths)
        return chains._replace(position=position, logp=logp, grad=grad, widths=widths)

    return counted_legs(target, chains, advance, 1 + _ROUNDS)


class _Flattened(EagerDensity):
    """Both a power of the density, and each chain's own metric for it."""

    def __init__(self, density: Forgiving, power: Array, widths: Array) -> None:
        self._density, self._power, self._scales = density, power, widths / np.sqrt(power)

    def slope(self, position: Array) -> tuple[Array, Array]:
        grad, memo = self._density.slope(position)
        return self._power * grad, memo

    def logp_after(self, position: Array, memo: Array) -> Array:
        return self._power * self._density.logp_after(position, memo)

    def colour(self, white: Array) -> Array:
        return self._scales * white

    pull = colour


def _trajectory(density: Forgiving, chains: Settlers, power: Array, rng: np.random.Generator) -> Settlers:
    """Newtonian, since a chain that gathers speed falls from any height in a few trajectories."""
    flat = _Flattened(density, power, chains.widths)
    kernel = Hmc(flat, chains.step_size, _LEAPFROGS)  # type: ignore[arg-type]
    start = Chains(chains.position, power * chains.logp, power * chains.grad)
    end, outcome = kernel.move(flat, start, kernel.noise(rng, *start.position.shape))
    moves = 0.8 * chains.moves + (end.position - start.position) ** 2
    bends = 0.8 * chains.bends + ((end.grad - start.grad) / power) ** 2
    moved = (end.position != start.position).any(axis=0)
    # A flat density has no curvature to go by.
    widths = np.minimum(
        secant_widths(moves, bends, chains.widths, 3.0), np.fmax(chains.widths, 2 * np.sqrt(moves))
    )
    step_size = np.minimum(chains.step_size * np.exp(1.2 * (outcome.acceptance - 0.7)), 1.0)
    widths = np.where(moved, widths, chains.widths)
    return Settlers(
        end.position, end.logp / power, end.grad / power, widths, chains.heated, step_size, moves, bends
    )


def _sweep(density: Forgiving, chains: Settlers, power: Array, rng: np.random.Generator) -> Settlers:
    """A Metropolis step in each coordinate, whose width grows if it succeeds and shrinks if it fails."""
    position, logp, widths = chains.position, chains.logp, chains.widths.copy()
    for row, (normal, uniform) in enumerate(
        zip(rng.standard_normal(widths.shape), rng.random(widths.shape), strict=True)
    ):
        tried = position.copy()
        tried[row] += 2.4 * widths[row] * normal
        found = density.logp(tried)
        chance = np.exp(np.fmin(power * (found - logp), 0))
        position, logp = np.where(uniform < chance, tried, position), np.where(uniform < chance, found, logp)
        widths[row] *= np.exp(chance - 0.44)
    return chains._replace(position=position, logp=logp, widths=widths)
