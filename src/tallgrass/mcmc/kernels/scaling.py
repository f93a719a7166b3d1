"""Metropolis moves along a funnel: a scale changes, and what it governs spreads or shrinks with it.

A trajectory's steps suit one width, so it crosses a funnel's wide end by a slow random walk. These moves
follow the flow of an affine field that leaves the density nearly level (Liu and Sabatti, 2000).
"""

from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains, Density, Noise, StepInfo, accept

# Up to so many unknowns, many fits share their compiled code.
_MOST_SHARED = 64


def count_slots(size: int) -> int:
    """Room for two moves a funnel, which has two unknowns or more. A larger model takes what it needs."""
    return max(size // 2 * 2, 2) if size <= _MOST_SHARED else 2


@record("mcmc.Scaling")
class Scaling(NamedTuple):
    """Move i follows the field rates[i] (x - centre) + drifts[i] for a standard normal time."""

    rates: Array
    drifts: Array
    centre: Array
    moves: Array

    @classmethod
    def none(cls, size: int, leading: tuple[int, ...] = ()) -> "Scaling":
        fields = np.zeros((*leading, count_slots(size), size, 1))
        return cls(fields, fields, np.zeros((*leading, size, 1)), np.zeros(leading, np.int64))

    def apply(self, density: Density, chains: Chains, normal: Array, uniform: Array) -> Chains:
        xp = density.xp

        def move(carry: tuple[int, Chains]) -> tuple[int, Chains]:
            at, old = carry
            position, logs = follow_field(
                xp, self.rates[at], self.drifts[at], self.centre, old.position, normal[at]
            )
            found = density.both(position) if len(old.grad) else (density.logp(position), old.grad)
            new = Chains(position, *found)
            log_ratio = xp.where(xp.isfinite(new.grad).all(axis=0), new.logp - old.logp, -xp.inf)
            return at + 1, accept(xp, old, new, log_ratio + logs.sum(axis=0), uniform[at])[0]

        return density.repeat(self.moves, move, (0, chains))[1]


def draw_scaling_noise(kernel: Any, rng: Noise, chains: int) -> tuple[Array, ...]:
    """What a kernel that has `scaling` moves adds to its own two arrays."""
    if kernel.scaling is None:
        return ()
    shape = kernel.scaling.rates.shape[-3], chains
    return rng.standard_normal(shape), rng.random(shape)


def move_and_scale(kernel: Any, density: Density, chains: Chains, noise: Any) -> tuple[Chains, StepInfo]:
    """The kernel's own move, which the density may have compiled, and then its scaling moves."""
    moved, info = density.move(kernel._replace(scaling=None), chains, noise[:2])
    chains = kernel.scaling.apply(density, moved, *noise[2:])
    energy = info.energy + moved.logp - chains.logp
    return chains, info._replace(n_steps=info.n_steps + kernel.scaling.moves, energy=energy)


def follow_field(
    xp: Any, rates: Array, drifts: Array, centre: Array, position: Array, time: Array
) -> tuple[Array, Array]:
    """Where it leads in that time, and the log of the factor by which it stretches each coordinate."""
    logs = rates * time
    growth = xp.where(logs == 0, 1.0, xp.expm1(logs) / xp.where(logs == 0, 1.0, logs))
    return position + (rates * (position - centre) + drifts) * time * growth, logs
