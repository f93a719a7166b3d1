"""Mistakes in a model, caught before any sampling."""

import numpy as np

from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.target import Target

_MOST_CHECKED_COORDINATES = 256


def check_density(target: Target, points: Array) -> None:
    """A chain's density must depend on its own position alone, or the chains would not be independent."""
    # An odd count that differs from the size, so that a sum over the wrong axis has the wrong shape.
    count = 7 if target.space.size == 5 else 5
    few = np.arange(count) % points.shape[1]
    if not np.allclose(target.logp(points)[few], target.logp(points[:, few]), 1e-4, 1e-2, equal_nan=True):
        raise InputError(
            "logp gave two values for the same point. It must use no random numbers, and must not mix "
            "chains: look for a sum, mean or index that runs over the first axis."
        )


def check_gradient(target: Target, points: Array) -> None:
    """Compare the gradient with central differences, wherever two step sizes agree on the slope."""
    points = points[:, np.arange(8) % points.shape[1]]
    grad = target.grad(points)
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
