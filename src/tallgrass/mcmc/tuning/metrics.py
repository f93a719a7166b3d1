"""Metrics, from the warm-up's draws.

With gradients it is the geometric mean of the draws' covariance and the inverse of the gradients'. That
minimises the Fisher divergence to a standard normal, as in nutpie, and for a normal posterior it is exact
from any draws that span the space.
"""

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.metric import MOST_DENSE, Metric
from tallgrass.mcmc.tuning.window import Window, root

# Up to this size a metric for gradients is dense. Beyond, it has so many axes, used or not, so that code
# that is compiled for one metric serves for all.
MOST_DENSE_FOR_GRADIENTS, _AXES = 64, 32
# An axis is kept if the posterior is this much wider or narrower along it than the diagonal says.
_LEAST_GAIN = 1.6


def shape_for_gradients(metric: Metric) -> Metric:
    size = len(metric.factor)
    if size <= MOST_DENSE_FOR_GRADIENTS:
        return Metric(metric.unwhiten(np.eye(size)))
    if metric.axes is not None:
        return metric
    return Metric(metric.scales()[:, None], np.zeros((size, _AXES)), np.ones((_AXES, 1)))


def shape_for_metropolis(metric: Metric) -> Metric:
    size = len(metric.factor)
    return Metric(metric.unwhiten(np.eye(size)) if size <= MOST_DENSE else metric.scales()[:, None])


def balanced_metric(window: Window, old: Metric, rng: np.random.Generator) -> Metric:
    """Of the same shape as the old one."""
    draws, grads = window.white_positions(old), window.white_grads(old)
    squares = [np.sum(each**2, axis=(-2, -1), keepdims=True) for each in (draws, grads)]
    is_sound = np.isfinite(sum(squares)) & (squares[0] > 0)
    if old.axes is None:
        factor = _balanced_factor(np.where(is_sound, draws, 0), np.where(is_sound, grads, 0))
        return Metric(np.where(is_sound, old.factor @ factor, old.factor))
    if not is_sound:
        return old
    # The diagonal is fitted to what the known axes leave, or one wide direction would inflate all of it.
    spread = np.maximum(draws.std(axis=1, keepdims=True), 1e-6)
    plain = Metric(old.factor * spread / np.sqrt(np.maximum(spread * grads.std(axis=1, keepdims=True), 0.25)))
    draws, grads = window.white_positions(plain), window.white_grads(plain)
    basis = np.linalg.qr(np.hstack([_leading_axes(draws, rng), _leading_axes(grads, rng)])).Q
    rotation, gains, _ = np.linalg.svd(_balanced_factor(basis.T @ draws, basis.T @ grads))
    kept = np.argsort(-np.abs(np.log(gains)), kind="stable")[:_AXES]
    gains = np.where(np.abs(np.log(gains[kept])) > np.log(_LEAST_GAIN), gains[kept], 1.0)
    return Metric(plain.factor, basis @ rotation[:, kept], gains[:, None])


def fitted_metric(window: Window, old: Metric) -> Metric:
    """The draws' covariance, shrunk toward the old metric's shape by as much as noise would explain.

    The weight is that of Ledoit and Wolf (2004): the expected squared error over the squared distance.
    """
    draws = window.white_positions(old)
    if not (np.isfinite(np.sum(draws**2)) and draws.any()):
        return old
    size, count = draws.shape
    effective = max(count * window.efficiency(), 2 * window.history.logp.shape[1])
    covariance = np.cov(draws) if old.dense else draws.var(axis=1, keepdims=True)
    round_one = (draws**2).mean() * (np.eye(size) if old.dense else 1)
    noise = size * (size + 1 if old.dense else 2) / effective * (draws**2).mean() ** 2
    weight = min(0.8, noise / max(np.sum((covariance - round_one) ** 2), 1e-300))
    covariance = weight * round_one + (1 - weight) * covariance
    if old.dense:
        return Metric(old.factor @ root(covariance, 1 / 2, least=1e-12))
    return Metric(old.factor * np.sqrt(np.maximum(covariance, 1e-12)))


def _balanced_factor(draws: Array, grads: Array) -> Array:
    """Both covariances lean toward the identity, the more so the fewer draws there are for each dimension.

    A flat density has no gradients to speak of, so the scale is held to a few times that of the draws.
    """
    size, count = draws.shape[-2:]
    leaning = (size / count) ** 2 * np.eye(size)
    spread = root(draws @ draws.mT / count + leaning, 1 / 2, least=1e-12)
    return spread @ root(spread @ (grads @ grads.mT / count + leaning) @ spread, -1 / 4, least=1 / 81)


def _leading_axes(columns: Array, rng: np.random.Generator) -> Array:
    axes = rng.standard_normal((len(columns), _AXES))
    for _ in range(3):
        axes = np.linalg.qr(columns @ (columns.T @ axes)).Q
    return axes
