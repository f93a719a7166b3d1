"""Effective sample size and R-hat from sums over half-chains, which merge by addition.

The estimators are those of Vehtari and others (2021), as in ArviZ, and of Margossian and others (2024).
"""

from typing import NamedTuple

import numpy as np
import scipy.fft

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.layout import SUPERCHAINS
from tallgrass.store.records import record

# Up to this length, one matrix product gives every lag sooner than Fourier transforms do.
_LONGEST_BY_PRODUCT = 512


@record
class HalfSums(NamedTuple):
    """Sums over the half-chains of one series; with leading axes, of several.

    `groups` has, for each superchain, the count and the sums of the means, the squared means and the
    variances. `shift` has the sums of the change from a chain's first half to its second, and of its square.
    `autocovariance` is summed for each lag.
    """

    groups: Array
    shift: Array
    autocovariance: Array


def half_sums(series: Array, first_chain: int, lags: bool = True) -> HalfSums:
    """`series` is (chains, draws), with 4 draws or more."""
    chains, half = len(series), series.shape[1] // 2
    halves = np.empty((2, chains, half), np.float32)
    halves[0], halves[1] = series[:, :half], series[:, -half:]
    means = halves @ np.full(half, 1 / half, np.float32)
    halves -= means[..., None]
    variances = np.vecdot(halves, halves) / (half - 1)

    means = means.astype(float)
    group = np.tile((first_chain + np.arange(chains)) % SUPERCHAINS, 2)
    terms = (np.ones_like(means), means, means**2, variances)
    groups = np.array([np.bincount(group, term.ravel(), SUPERCHAINS) for term in terms])
    shift = means[1] - means[0]
    products = _lag_products(halves.reshape(-1, half)) if lags else np.zeros(0)
    return HalfSums(groups, np.array([shift.sum(), shift @ shift]), products / half)


def effective_size(sums: HalfSums) -> float:
    """Draws over the autocorrelation time, which is summed by Geyer's initial monotone sequence."""
    count, total, squares, variances = sums.groups.sum(axis=1)
    length = len(sums.autocovariance)
    draws, within = count * length, variances / count
    variance = within * (length - 1) / length + _variance(count, total, squares)
    if not variance > 1e-12:
        return float(draws if variance <= 1e-12 else np.nan)
    correlation = 1 - (within - sums.autocovariance / count) / variance
    correlation[0] = 1
    pairs = correlation[: 2 * max(1, (length - 1) // 2)].reshape(-1, 2).sum(axis=1)
    last = int(np.argmax(pairs <= 0)) if (pairs <= 0).any() else len(pairs) - 1
    rest = correlation[2 * last] if pairs[last] >= 0 else max(correlation[2 * last], 0)
    time = 2 * np.minimum.accumulate(pairs[:last]).sum() - 1 + rest
    return float(draws / max(time, 1 / np.log10(draws)))


def split_rhat(sums: HalfSums, length: int) -> float:
    """sqrt((n - 1) / n + B / W), where B is the variance of the half-chains' means and W that within them."""
    count, total, squares, variances = sums.groups.sum(axis=1)
    return float(np.sqrt((length - 1) / length + _variance(count, total, squares) / (variances / count)))


def nested_rhat(sums: HalfSums) -> float:
    """sqrt(1 + B / W), where B is the variance of the superchains' means and W all that within them."""
    count, total, squares, variances = sums.groups
    within = np.mean(_variance(count, total, squares) + variances / count)
    return float(np.sqrt(1 + np.var(total / count, ddof=1) / within))


def drift(sums: HalfSums) -> tuple[float, float]:
    """The chains' mean change from their first half to their second, and its standard error."""
    chains = sums.groups[0].sum() / 2
    return float(sums.shift[0] / chains), float(np.sqrt(_variance(chains, *sums.shift) / chains))


def _variance(count: Array, total: Array, squares: Array) -> Array:
    return np.maximum(squares - total**2 / count, 0) / (count - 1)


def _lag_products(rows: Array) -> Array:
    """Σ x[t] x[t + lag] over all rows, for each lag."""
    length = rows.shape[1]
    if length <= _LONGEST_BY_PRODUCT:
        # Read with rows one longer, the padded matrix has its diagonals as columns.
        padded = np.zeros((length + 1, 2 * length), rows.dtype)
        padded[:length, :length] = rows.T @ rows
        skewed = padded.ravel()[: length * (2 * length + 1)].reshape(length, -1)
        return skewed[:, :length].sum(axis=0, dtype=float)
    padded_length = scipy.fft.next_fast_len(2 * length, real=True)
    spectra = scipy.fft.rfft(rows, padded_length).view(rows.dtype)
    power = np.einsum("ij,ij->j", spectra, spectra).astype(float).reshape(-1, 2).sum(axis=1)
    return scipy.fft.irfft(power, padded_length)[:length]
