"""Mistakes in a model, caught before any sampling."""

from typing import NamedTuple

import numpy as np

from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.layout import pilots_of
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.target import Target, block_of, target_of
from tallgrass.mcmc.tuning.lanes import Forgiving
from tallgrass.mcmc.tuning.starts import Starts, found_start, given_starts
from tallgrass.mcmc.walk import Density
from tallgrass.streams import stream

_MOST_CHECKED_COORDINATES = 256


class Start(NamedTuple):
    """`width` is how many of the pilot's chains move together."""

    starts: Starts
    width: int
    evaluations: int


@np.errstate(all="ignore")
def checked_start(model: Model, given: Array | None, chains: int, seed: int) -> tuple[Model, Start]:
    """Also gives the model to sample. A black box is called here only twice, as a rule."""
    width, program = block_of(model, pilots_of(chains)), model._program
    target, rng, at_once = target_of(model, width), stream(seed, "start"), 8 if model._is_batched else 1
    if given is None:
        centre = np.zeros(target.space.size) if program is None else program.centre
        starts, logp = found_start(target, centre[:, None], 4 if model._is_batched else 1, rng)
    else:
        starts, logp = given_starts(target, given, given.shape[1] if model._is_batched else 1)
    near = starts.points[:, :1] + (starts.scale or 0.1) * rng.uniform(-1, 1, (target.space.size, at_once))
    if model.vectorized:
        _check_independence(Forgiving(target), starts.points[:, :1], near)
    elif model._jax_key is None:
        _require_same(target.logp(starts.points[:, :1]), logp)
    elif program is not None and program.at_home is not None:
        heights, grad = target.both(near)
        # In JAX a NaN in the branch of a switch that is not taken still reaches the gradient.
        if np.isnan(grad[:, np.isfinite(heights)]).any() and not model._device:
            return checked_start(Model._of_program(program.at_home()), given, chains, seed)
    start = Start(starts, width, target.evaluations)
    if model.grad is not None:
        _check_gradient(
            target, starts.drawn_in(Forgiving(target), near if at_once > 1 else near[:, [0, 0]] * [1, 0.9])[0]
        )
    return model, start


def _check_independence(density: Density, first: Array, near: Array) -> None:
    """A chain's density must depend on its own position alone, or the chains would not be independent."""
    # An odd count that differs from the size, so that a sum over the wrong axis has the wrong shape.
    others = 3 if len(first) == 7 else 5
    heights = [
        density.logp(np.hstack([first, near[:, :1], first + side * np.abs(near - first)[:, :others]]))
        for side in (1, -1)
    ]
    _require_same(heights[0][:2], heights[1][:2])


def _require_same(first: Array, second: Array) -> None:
    if not np.allclose(first, second, 1e-4, 1e-2, equal_nan=True):
        raise InputError(
            "logp gave two values for the same point. It must use no random numbers, and must not mix "
            "chains: look for a sum, mean or index that runs over the first axis."
        )


def _check_gradient(target: Target, points: Array) -> None:
    """Compare the gradient with central differences, wherever two step sizes agree on the slope."""
    grad = target.slope(points)[0]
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
