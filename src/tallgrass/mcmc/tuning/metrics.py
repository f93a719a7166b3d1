"""A metric for HMC, from the pilot's draws and their gradients.

It is the geometric mean of the draws' covariance and the inverse of the gradients' covariance. That minimises
the Fisher divergence to a standard normal, as in nutpie, and for a normal posterior it is exact from any
draws that span the space.
"""

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.tuning.window import Window, root

_MOST_AXES = 128
_SOUGHT_AXES = 64
# An axis is kept if the posterior is this much wider or narrower along it than the diagonal says.
_LEAST_GAIN = 1.35


def balanced_metric(window: Window, old: Metric, rng: np.random.Generator) -> Metric:
    """Dense if the old one is, and else a diagonal with a correction of low rank."""
    plain = Metric(old.factor)
    draws, grads = window.white_positions(plain), window.white_grads(plain)
    if not (np.isfinite(np.sum(draws**2) + np.sum(grads**2)) and draws.any()):
        return old
    if old.dense:
        return Metric(old.factor @ _balanced_factor(draws, grads))
    # The diagonal is fitted to what the known axes leave, or one wide direction would inflate all of it.
    spread = np.maximum(window.white_positions(old).std(axis=1, keepdims=True), 1e-6)
    scale = spread / np.sqrt(np.maximum(spread * window.white_grads(old).std(axis=1, keepdims=True), 0.25))
    if len(draws) == 1:
        return Metric(old.factor * scale)
    draws, grads = draws / scale, grads * scale
    basis = np.linalg.qr(np.hstack([_leading_axes(draws, rng), _leading_axes(grads, rng)])).Q
    rotation, gains, _ = np.linalg.svd(_balanced_factor(basis.T @ draws, basis.T @ grads))
    kept = np.argsort(-np.abs(np.log(gains)), kind="stable")[:_MOST_AXES]
    kept = kept[np.abs(np.log(gains[kept])) > np.log(_LEAST_GAIN)]
    if not len(kept):
        return Metric(old.factor * scale)
    return Metric(old.factor * scale, basis @ rotation[:, kept], gains[kept, None])


def _balanced_factor(draws: Array, grads: Array) -> Array:
    """A flat density has no gradients to speak of, so the scale is held to twice that of the draws."""
    spread = root(np.cov(draws), 1 / 2, least=1e-12)
    return spread @ root(np.cov(spread @ grads), -1 / 4, least=1 / 16)


def _leading_axes(columns: Array, rng: np.random.Generator) -> Array:
    axes = rng.standard_normal((len(columns), _SOUGHT_AXES))
    for _ in range(3):
        axes = np.linalg.qr(columns @ (columns.T @ axes)).Q
    return axes
