"""Effective sample size and R-hat from sums over half-chains, which merge by addition.

The estimators are those of Vehtari and others (2021), as in ArviZ, and of Margossian and others (2024).
"""

from typing import NamedTuple

import numpy as np
import scipy.fft

from tallgrass.engine.results import record
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.layout import SUPERCHAINS

# For many short rows, one matrix product gives every lag sooner than Fourier transforms do.
_LONGEST_BY_PRODUCT, _LEAST_ROWS_BY_PRODUCT = 512, 64


@record("mcmc.HalfSums")
class HalfSums(NamedTuple):
    """Sums over the half-chains of several series, along the first axis.

    `groups` has, for each superchain, the count and the sums of the means, the squared means and the
    variances. `shift` has the sums of the change from a chain's first half to its second, and of its square.
    `autocovariance` is summed for each lag.
    """

    groups: Array
    shift: Array
    autocovariance: Array


def half_sums(series: Array, first_chain: int) -> HalfSums:
    """`series` is (scalars, chains, draws), with 4 draws or more."""
    (count, chains), half = series.shape[:2], series.shape[2] // 2
    halves = np.empty((count, 2 * chains, half), np.float32)
    halves[:, :chains], halves[:, chains:] = series[..., :half], series[..., -half:]
    # Summed first, so that a constant indicator has no variance from rounding.
    means = halves @ np.ones(half, np.float32) / half
    halves -= means[..., None]
    variances = np.vecdot(halves, halves) / (half - 1)

    means = means.astype(float)
    members = np.tile(first_chain + np.arange(chains), 2)[:, None] % SUPERCHAINS == np.arange(SUPERCHAINS)
    groups = np.stack([np.ones_like(means), means, means**2, variances], axis=1) @ members
    shift = means[:, chains:] - means[:, :chains]
    products = _lag_products(halves)
    return HalfSums(groups, np.stack([shift.sum(axis=1), np.vecdot(shift, shift)], axis=1), products / half)


def added(first: HalfSums, second: HalfSums) -> HalfSums:
    return HalfSums(*map(np.add, first, second))


@np.errstate(all="ignore")
def effective_size(sums: HalfSums, unbiased: bool = False) -> Array:
    """Draws over the autocorrelation time, which is summed by Geyer's initial monotone sequence.

    The usual estimate of each correlation is too low by one over the length, which tells in short chains.
    """
    count, total, squares, variances = sums.groups.sum(axis=2).T
    scalars, length = sums.autocovariance.shape
    draws, within = count * length, variances / count
    variance = within * (length - 1) / length + _variance(count, total, squares)
    within = within * (1 - unbiased / length)
    correlation = 1 - (within[:, None] - sums.autocovariance / count[:, None]) / variance[:, None]
    correlation[:, 0] = 1
    pairs = correlation[:, : 2 * max(1, (length - 1) // 2)].reshape(scalars, -1, 2).sum(axis=2)
    last, rows = np.minimum((pairs > 0).cumprod(axis=1).sum(axis=1), len(pairs.T) - 1), np.arange(scalars)
    rest = np.maximum(correlation[rows, 2 * last], np.where(pairs[rows, last] >= 0, -np.inf, 0))
    summed = np.minimum.accumulate(pairs, axis=1).sum(axis=1, where=np.arange(len(pairs.T)) < last[:, None])
    return np.where(variance <= 1e-12, draws, draws / np.maximum(2 * summed - 1 + rest, 1 / np.log10(draws)))


def split_rhat(sums: HalfSums, length: int) -> Array:
    """sqrt((n - 1) / n + B / W), where B is the variance of the half-chains' means and W that within them."""
    count, total, squares, variances = sums.groups.sum(axis=2).T
    return np.sqrt((length - 1) / length + _variance(count, total, squares) / (variances / count))


def nested_rhat(sums: HalfSums) -> Array:
    """sqrt(1 + B / W), where B is the variance of the superchains' means and W all that within them."""
    count, total, squares, variances = sums.groups.swapaxes(0, 1)
    within = np.mean(_variance(count, total, squares) + variances / count, axis=1)
    return np.sqrt(1 + np.var(total / count, axis=1, ddof=1) / within)


def drift(sums: HalfSums) -> tuple[Array, Array]:
    """The chains' mean change from their first half to their second, and its standard error."""
    chains, (total, squares) = sums.groups[:, 0].sum(axis=1) / 2, sums.shift.T
    return total / chains, np.sqrt(_variance(chains, total, squares) / chains)


def _variance(count: Array, total: Array, squares: Array) -> Array:
    return np.maximum(squares - total**2 / count, 0) / (count - 1)


def _lag_products(rows: Array) -> Array:
    """For each scalar, Σ x[t] x[t + lag] over all its rows, for each lag."""
    count, height, length = rows.shape
    if length <= _LONGEST_BY_PRODUCT and height >= _LEAST_ROWS_BY_PRODUCT:
        # Read with rows one longer, the padded matrix has its diagonals as columns.
        padded = np.zeros((count, length + 1, 2 * length), rows.dtype)
        padded[:, :length, :length] = rows.mT @ rows
        skewed = padded.reshape(count, -1)[:, : length * (2 * length + 1)].reshape(count, length, -1)
        return skewed[..., :length].sum(axis=1, dtype=float)
    padded_length = scipy.fft.next_fast_len(2 * length, real=True)
    spectra = scipy.fft.rfft(rows, padded_length).view(rows.dtype)
    power = np.einsum("kij,kij->kj", spectra, spectra).astype(float).reshape(count, -1, 2).sum(axis=2)
    return scipy.fft.irfft(power, padded_length)[:, :length]
