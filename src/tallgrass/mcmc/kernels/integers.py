"""Discrete unknowns, the last rows of a position, are updated one at a time between the others' moves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains, Density, EagerDensity, Noise, StepInfo

# The longest jump of an unknown that lacks a bound.
_FARTHEST = 1 << 16


class Sweep(NamedTuple):
    """Each unknown tries jumps of a log-uniform length, around its range if that has two ends.

    It gets a try for each bit of its range. Barker's rule takes them, which for two values is a Gibbs update,
    on the density to the unknown's `power`. Each chain may have one unknown that is `held`.
    """

    low: Array
    high: Array
    sites: Array
    power: Array
    held: Array = -1

    @classmethod
    def of(cls, low: Array, high: Array) -> "Sweep":
        tries = np.ceil(np.log2(np.nan_to_num(high - low, posinf=_FARTHEST) + 1)).astype(int)
        return cls(low, high, np.repeat(np.arange(len(low)), np.maximum(tries, 1)), np.ones(len(low)))

    @property
    def stride(self) -> int:
        return 1

    def noise(self, rng: Noise, size: int, chains: int) -> tuple[Array, ...]:
        return (rng.random((self.sites.shape[-1], 3, chains)),)

    def move(self, density: Density, chains: Chains, noise: tuple[Array, ...]) -> tuple[Chains, StepInfo]:
        xp, size = density.xp, len(chains.position)

        def update(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            at, position, logp, taken = carry
            (length, side, uniform), site = noise[0][at], self.sites[at]
            low, high, row = self.low[site], self.high[site], size - len(self.low) + site
            is_bounded = xp.isfinite(high - low)
            count = xp.where(is_bounded, high - low + 1, _FARTHEST)
            value = position[row] + xp.floor(count**length) * xp.where(side < 0.5, 1, -1)
            value = xp.where(is_bounded, low + (value - low) % count, value)
            value = xp.where((low <= value) & (value <= high) & (site != self.held), value, position[row])
            tried = xp.where(xp.arange(size)[:, None] == row, value, position)
            found = density.logp(tried)
            takes = xp.isfinite(found) & (uniform * (1 + xp.exp(self.power[site] * (logp - found))) < 1)
            return at + 1, xp.where(takes, tried, position), xp.where(takes, found, logp), taken + takes

        none, tries = xp.zeros(len(chains.logp)), len(self.sites)
        _, position, logp, taken = density.repeat(tries, update, (0, chains.position, chains.logp, none))
        return Chains(position, logp, chains.grad), StepInfo(taken / tries, none > 0, none > 0, n_steps=tries)


class WithinGibbs(NamedTuple):
    """A move of the `continuous` kernel, and then a sweep. The chains keep only that kernel's gradients."""

    continuous: Any
    sweep: Sweep
    step_size: Array

    @property
    def stride(self) -> int:
        stride: int = self.continuous.stride
        return stride

    def noise(self, rng: Noise, size: int, chains: int) -> tuple[Array, ...]:
        own = self.continuous.noise(rng, size - self.sweep.low.shape[-1], chains)
        return (*own, *self.sweep.noise(rng, size, chains))

    def move(self, density: Density, chains: Chains, noise: tuple[Array, ...]) -> tuple[Chains, StepInfo]:
        size, kernel = len(chains.position) - len(self.sweep.low), self.continuous
        kernel = kernel._replace(step_size=self.step_size) if hasattr(kernel, "step_size") else kernel
        given = Conditional(density, chains.position[size:])
        moved, info = kernel.move(given, chains._replace(position=chains.position[:size]), noise[:-1])
        swept, _ = self.sweep.move(density, moved._replace(position=given.join(moved.position)), noise[-1:])
        if len(swept.grad):
            swept = swept._replace(grad=density.gradient(swept.position)[0][:size])
        steps = info.n_steps + len(self.sweep.sites) + min(len(swept.grad), 1)
        return swept, info._replace(n_steps=steps, energy=info.energy + moved.logp - swept.logp)


def add_sweep(kernel: Any, integers: tuple[Array, Array] | None) -> Any:
    """The kernel of all the unknowns. That of the continuous ones is None where there are none."""
    if integers is None:
        return kernel
    sweep = Sweep.of(*integers)
    return sweep if kernel is None else WithinGibbs(kernel, sweep, getattr(kernel, "step_size", 0.0))


class Conditional(EagerDensity):
    """The density of the first rows, with the last ones `held`: in one column, or one for each chain."""

    def __init__(self, density: Density, held: Array) -> None:
        self.density, self._held, self.xp = density, held, density.xp

    def join(self, position: Array) -> Array:
        held = self.xp.broadcast_to(self._held, (len(self._held), position.shape[1]))
        return self.xp.concatenate([position, held])

    def logp(self, position: Array) -> Array:
        return self.density.logp(self.join(position))

    def gradient(self, position: Array) -> tuple[Array, Array]:
        grad, memo = self.density.gradient(self.join(position))
        return grad[: len(position)], memo

    def logp_after(self, position: Array, memo: Array) -> Array:
        return self.density.logp_after(self.join(position), memo)

    def logp_where(self, wanted: Array, position: Array) -> Array:
        return self.density.logp_where(wanted, self.join(position))

    def repeat(self, times: int, body: Callable[[Any], Any], carry: Any) -> Any:
        return self.density.repeat(times, body, carry)

    def repeat_while(self, condition: Callable[[Any], Array], body: Callable[[Any], Any], carry: Any) -> Any:
        return self.density.repeat_while(condition, body, carry)
