"""Mistakes in a model, caught before any sampling."""

from functools import partial
from typing import NamedTuple

import numpy as np

from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import Adapter
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import Chains, Density, take
from tallgrass.mcmc.layout import count_warm_up_chains
from tallgrass.mcmc.space import Space
from tallgrass.mcmc.targets.base import Target, choose_block, make_target
from tallgrass.mcmc.tuning.blocks import TolerantDensity
from tallgrass.mcmc.tuning.integers import list_guesses, require_allowed
from tallgrass.mcmc.tuning.starts import NoDensity, Starts, check_starts, find_start
from tallgrass.streams import stream

_MOST_CHECKED_COORDINATES = 256
# One step of float32 is about 3.5 times its usual rounding.
_MOST_ROUNDING = 0.5
_LEAST_JUMP = 0.05


class Start(NamedTuple):
    """`width` is how many of the warm-up's chains move together.

    The `starts` are of the continuous unknowns, with any discrete ones `held` at a column of values.
    """

    starts: Starts
    width: int
    evaluations: int
    held: Array | None = None


@np.errstate(all="ignore")
def check_model(model: Adapter, given: Array | None, chains: int, seed: int) -> tuple[Adapter, Start]:
    """Also gives the model to sample. A black box is called here only twice, as a rule."""
    require_indices_in_range(model)
    width = choose_block(model, count_warm_up_chains(chains))
    rng, at_once = stream(seed, "start"), 8 if model.is_batched else 1
    # This machine may lack the workers' GPU, so a GPU's program is checked on the CPU.
    target, starts, logp, held = _find_starts(model.replace(device=model.device and "cpu"), given, width, rng)
    near = starts.points[:, :1] + (starts.scale or 0.1) * rng.uniform(-1, 1, (model.continuous, at_once))
    if model.vectorized:
        _check_independence(TolerantDensity(target), starts.points[:, :1], near)
    elif not model.in_jax:
        _require_same(target.logp(starts.points[:, :1]), logp)
    elif model.fallback is not None:
        logps, grad = target.both(near)
        # In JAX a NaN in the branch of a switch that is not taken still reaches the gradient.
        if np.isnan(grad[:, np.isfinite(logps)]).any() and not model.device:
            return check_model(model.fallback(), given, chains, seed)
    start = Start(starts, width, target.evaluations, held)
    if model.grad is not None and model.continuous:
        _check_gradient(
            target,
            starts.move_inside(TolerantDensity(target), near if at_once > 1 else near[:, [0, 0]] * [1, 0.9])[
                0
            ],
        )
    return model, start


def _find_starts(
    model: Adapter, given: Array | None, width: int, rng: np.random.Generator
) -> tuple[Target, Starts, Array, Array | None]:
    """Also gives the target that they are on, the first one's density, and the discrete unknowns' values."""
    size, centre = model.continuous, model.initial_point[:, None]
    if given is not None:
        held = require_allowed(model, given[size:])[:, :1] if model.integers else None
        target = make_target(model.replace(held=held), width)
        return target, *check_starts(target, given[:size], given.shape[1] if model.is_batched else 1), held
    for held in list_guesses(model, rng) if model.integers else [None]:
        target = make_target(model.replace(held=held), width)
        try:
            return target, *find_start(target, centre[:size], 4 if model.is_batched else 1, rng), held
        except NoDensity as error:
            failure = error
    model.require_density(centre[:, 0])
    raise failure


def require_indices_in_range(model: Adapter) -> None:
    """JAX would take the nearest element in place of one that is not there."""
    if not model.in_jax:
        return
    from tallgrass.mcmc.targets.jax import Compiled

    space, compiled, point = Space(model.params), Compiled.of(model), model.initial_point
    for end in model.integers or [np.zeros(0)]:
        position = np.append(
            np.zeros(model.continuous), np.where(np.isfinite(end), end, point[model.continuous :])
        )
        values = [each[0] for each in space.arguments(space.constrain(np, position[:, None]))]
        if fault := compiled.find_index_fault(values, model.data or {}):
            place = "data, or a discrete unknown," if model.integers else "data"
            raise InputError(f"An index in the {place} is out of range: {fault}. Indices count from 0.")


def require_enough_digits(model: Adapter, position: Array) -> None:
    """Given draws from the posterior. JAX rounds an array to float32 unless it is told not to."""
    if not model.in_jax:
        return
    from tallgrass.mcmc.targets.jax import Compiled

    if Compiled.of(model).measure_rounding(model, position) > _MOST_ROUNDING:
        raise InputError(
            "The model has float32 values whose last digit moves the posterior, so their rounding would too. "
            "jnp.asarray rounds to float32 by default: give the model the NumPy arrays as they were "
            "before, or subtract a large common part such as a date first."
        )


def find_jump(target: Target, chains: Chains, streams: object) -> bool:
    """Whether the density jumps on the way from some chain to the next.

    Each way is halved again and again, toward where the gradient explains less of the density's change.
    """
    density, start = TolerantDensity(target), chains
    end: Chains = take(chains, np.roll(np.arange(len(chains.logp)), 1))

    def find_gaps(one: Chains, other: Chains) -> Array:
        explained = ((one.grad + other.grad) * (other.position - one.position)).sum(axis=0) / 2
        return np.nan_to_num(np.abs(other.logp - one.logp - explained), posinf=0)

    for _ in range(30):
        position = (start.position + end.position) / 2
        middle = Chains(position, *density.both(position))
        is_first = find_gaps(start, middle) > find_gaps(middle, end)
        start, end = (
            Chains(*map(partial(np.where, is_first), *pair)) for pair in ((start, middle), (middle, end))
        )
    return bool((find_gaps(start, end) > _LEAST_JUMP).any())


def _check_independence(density: Density, first: Array, near: Array) -> None:
    """A chain's density must depend on its own position alone, or the chains would not be independent."""
    # An odd count that differs from the size, so that a sum over the wrong axis has the wrong shape.
    others = 3 if len(first) == 7 else 5
    logps = [
        density.logp(np.hstack([first, near[:, :1], first + side * np.abs(near - first)[:, :others]]))
        for side in (1, -1)
    ]
    _require_same(logps[0][:2], logps[1][:2])


def _require_same(first: Array, second: Array) -> None:
    if not np.allclose(first, second, 1e-4, 1e-2, equal_nan=True):
        raise InputError(
            "logp gave two values for the same point. It must use no random numbers, and must not mix "
            "chains: look for a sum, mean or index that runs over the first axis."
        )


def _check_gradient(target: Target, points: Array) -> None:
    """Compare the gradient with central differences, wherever two step sizes agree on it."""
    grad = target.gradient(points)[0]
    names = target.space.coordinate_names()
    for row in np.unique(np.linspace(0, len(points) - 1, _MOST_CHECKED_COORDINATES).astype(int)):
        steps = np.outer([1e-4, -1e-4, 1e-5, -1e-5], 1 + np.abs(points[row]))
        moved = np.tile(points, 4)
        moved[row] += steps.ravel()
        logp = target.logp(moved).reshape(steps.shape)
        coarse, fine = (logp[::2] - logp[1::2]) / (2 * steps[::2])
        rounding = 1e-14 * np.abs(logp[2]) / steps[2]
        trusted = np.abs(coarse - fine) <= 1e-3 * np.abs(fine)
        wrong = trusted & ~(np.abs(grad[row] - fine) <= 1e-2 * np.abs(fine) + rounding + 1e-8)
        # A single disagreement may be a kink.
        if wrong.sum() >= 2:
            at = np.argmax(wrong)
            raise InputError(
                f'The gradient is wrong for "{names[row]}": at a test point, on the unconstrained scale, it '
                f"is {grad[row, at]:.6g}, but differences of logp give {fine[at]:.6g}. grad must be the "
                "gradient of logp itself, on the constrained scale and with no Jacobian."
            )
