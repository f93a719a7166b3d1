"""Algebra on matrices that fit in memory, shared by the algorithms."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from tallgrass.data.source import Batch

Floats: TypeAlias = NDArray[np.floating]

EPS = float(np.finfo(np.float64).eps)
# Beside the largest singular value or eigenvalue, anything this small may be rounding error.
NOISE = 1e-14
# The numbers in a cache line, which the compiled loops take at once.
LANES = 8


def dense(batch: Batch) -> Batch:
    return batch.toarray() if sparse.issparse(batch) else batch


def column_norms(matrix: Floats) -> Floats:
    """Euclidean norms that neither overflow nor underflow."""
    peak = nonzero(np.abs(matrix).max(axis=0, initial=0.0))
    norms: Floats = peak * np.linalg.norm(matrix / peak, axis=0)
    return norms


def norm(values: Floats) -> float:
    return float(column_norms(values.reshape(-1, 1))[0])


def nonzero(scales: Floats) -> Floats:
    """Scales that are safe to divide by: 1 in place of 0."""
    return np.where(scales > 0, scales, 1.0)


def pad_rows(matrix: Floats, rows: int) -> Floats:
    """A copy with zero rows added below, up to `rows` in all."""
    padded = np.zeros((max(rows, len(matrix)), matrix.shape[1]), order="F")
    padded[: len(matrix)] = matrix
    return padded


def orthonormalize(columns: Floats) -> Floats:
    """Orthonormal columns, the first j of which span the first j given. Dependent ones are replaced."""
    return np.linalg.qr(columns).Q


def stack_rows(upper: Floats, lower: Floats) -> Floats:
    return np.concatenate([upper, lower])


def upper_factor(matrix: Floats) -> Floats:
    """The R of a QR factorisation, with no more rows than columns."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def fix_signs(vectors: Floats) -> Floats:
    """Make each column's entry of largest magnitude positive: the first, among those equal to rounding."""
    size = np.abs(vectors)
    leading = np.argmax(size >= (1 - 1e-9) * size.max(axis=0), axis=0)
    return np.where(vectors[leading, np.arange(vectors.shape[1])] < 0, -vectors, vectors)
