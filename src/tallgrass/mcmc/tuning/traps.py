"""Discrete unknowns that kept one value in every chain. Either it is certain, or no update can leave it.

R-hat can't tell which. So each is held at a neighbouring value while the others adjust. It is trapped if they
then reach a like density, from which it would not go back.
"""

from functools import partial
from typing import Any

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains
from tallgrass.mcmc.kernels.integers import Sweep, add_sweep
from tallgrass.mcmc.targets.base import Target
from tallgrass.mcmc.tuning.blocks import BlockMap, Streams, TolerantDensity
from tallgrass.mcmc.tuning.modes import holds_mass
from tallgrass.mcmc.tuning.window import ChainHistory

_MOST_TRIED, _MOST_JOINT_MOVES, _STEPS, _MOST_ROUNDS = 64, 2048, 40, 10
# What another unknown may do where one can't change alone. It may also go to 0.
_OTHER_STEPS = (-3, -2, -1, 1, 2, 3)
# The least fall in log density that keeps an unknown from going back.
_LEAST_BARRIER = 3


def find_trapped(tasks: BlockMap, kernel: Any, history: ChainHistory) -> list[str]:
    """Their names. The kernel is that of the continuous unknowns."""
    model = tasks.model
    if model.integers is None:
        return []
    (low, high), first = model.integers, model.continuous
    constant = np.flatnonzero((np.ptp(history.position[first:], axis=(1, 2)) == 0) & (low < high))
    if not len(constant):
        return []
    chains = Chains(*(each[..., : tasks.width] for each in history.last()))
    (sites,) = tasks.map("traps", partial(_try_others, kernel, Sweep.of(low, high), constant), [chains])
    names = model.name_coordinates()
    return [names[first + site] for site in np.unique(sites).tolist()]


def _try_others(
    kernel: Any, sweep: Sweep, constant: Array, target: Target, chains: Chains, streams: Streams
) -> Array:
    density, (size, width) = TolerantDensity(target), chains.position.shape
    point, first = chains.position[:, 0], size - len(sweep.low)
    sites, starts = _find_neighbours(density, sweep, constant, point, streams(0))
    trapped = [np.zeros(0, int)]
    for at in range(0, len(sites), width):
        some = np.arange(at, at + width) % len(sites)
        held, position = sites[some], starts[:, some]
        grad = target.gradient(position)[0][:first] if len(chains.grad) else chains.grad
        whole = add_sweep(kernel, (sweep.low, sweep.high))
        whole = whole._replace(sweep=sweep._replace(held=held)) if first else sweep._replace(held=held)
        end, is_rising = _settle(
            target, whole, Chains(position, target.logp(position), grad), streams(1 + at)
        )
        back = np.array(end.position)
        back[first + held, np.arange(width)] = point[first + held]
        is_likely = holds_mass(np.column_stack([end.logp, np.full(width, np.median(chains.logp))]), size)[
            :, 0
        ]
        trapped.append(held[(is_likely | is_rising) & (density.logp(back) < end.logp - _LEAST_BARRIER)])
    return np.concatenate(trapped)


def _settle(target: Target, kernel: Any, chains: Chains, rng: np.random.Generator) -> tuple[Chains, Array]:
    """Also says whose density was still rising by more than chance."""
    for _ in range(_MOST_ROUNDS):
        before, chains = chains.logp, target.walk(kernel, chains, rng, 1, _STEPS, 1)[0]
        if not (is_rising := chains.logp > before + 5 + 4 * np.sqrt(len(chains.position))).any():
            break
    return chains, is_rising


def _find_neighbours(
    density: TolerantDensity, sweep: Sweep, constant: Array, point: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Points with a density, at each of which one of these unknowns has moved by 1; and which one that is."""
    first, count = len(point) - len(sweep.low), len(sweep.low)
    moves = rng.permutation([(site, step) for site in constant for step in (-1, 1)])
    values = point[first + moves[:, 0]] + moves[:, 1]
    moves = moves[(sweep.low[moves[:, 0]] <= values) & (values <= sweep.high[moves[:, 0]])][:_MOST_TRIED]

    def are_possible(points: Array) -> Array:
        inside = ((sweep.low[:, None] <= points[first:]) & (points[first:] <= sweep.high[:, None])).all(
            axis=0
        )
        if inside.any():
            inside[inside] = np.isfinite(density.logp(points[:, inside]))
        return inside

    sites, found, tries = [], [np.zeros((len(point), 0))], _MOST_JOINT_MOVES // len(moves)
    for site, step in moves:
        alone = point.copy()
        alone[first + site] += step
        points = alone[:, None]
        if not (possible := are_possible(points)).any():
            pairs = rng.permutation(count * (len(_OTHER_STEPS) + 1))[:tries]
            others, kinds = first + pairs % count, pairs // count
            points = np.repeat(points, len(pairs) + 1, axis=1)
            stepped = point[others] + np.append(_OTHER_STEPS, 0)[kinds]
            points[others, np.arange(len(pairs))] = stepped * (kinds < len(_OTHER_STEPS))
            points[first + constant, -1] = point[first + constant] + step
            points[first + site] = alone[first + site]
            possible = are_possible(points)
        if possible.any():
            sites.append(site)
            found.append(points[:, [possible.argmax()]])
    return np.array(sites, int), np.hstack(found)
