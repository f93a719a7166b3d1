"""Moving rows to near the origin, so that a large mean costs no digits."""

from typing import Any

import numpy as np
from scipy import sparse

from tallgrass.data.source import Batch
from tallgrass.linalg.core.small import Floats

_SAMPLE_ROWS = 256
# A column whose mean is so many deviations from 0 has under 6% of zeros, so moving it adds few entries.
_FAR_DEVIATIONS = 4


def find_central_point(batch: Batch) -> Floats:
    """Nearly the mean of the rows, and exactly the value of each constant column."""
    first = batch[0].astype(np.float64)
    point: Floats = first + np.full(len(batch), 1 / len(batch)) @ (batch - first)
    return point


def choose_origin(batch: Batch) -> Floats:
    """A central point, or zero, which saves a copy, where every mean is small beside the spread."""
    sample = batch[:_SAMPLE_ROWS]
    point = find_central_point(sample)
    spread = np.abs(sample - point).mean(axis=0)
    return np.zeros_like(point) if (np.abs(point) <= 2 * spread).all() else point


def split_means(origin: Floats, offset: Any, deviations: Floats) -> tuple[Floats, Floats]:
    """The same sums, with an origin only for the columns that are worth one even in sparse rows."""
    means = origin + offset
    far = np.where(np.abs(means) > _FAR_DEVIATIONS * deviations, means, 0.0)
    return far, (origin - far) + offset


class Shift:
    """Gives dense batches, side by side, minus `origin` in float64, each valid until the next call.

    A sparse batch comes alone, and stays sparse where the origin is 0.
    """

    def __init__(self, origin: Floats) -> None:
        self.origin = origin
        self.moves = bool(origin.any())
        self._work = np.empty((0, len(origin)))

    def __call__(self, *parts: Batch) -> Batch:
        if sparse.issparse(rows := parts[0]):
            if not self.moves:
                return rows
            return rows - sparse.csr_array(np.ones((rows.shape[0], 1))) @ sparse.csr_array(self.origin[None])
        if len(parts) == 1 and parts[0].dtype == np.float64 and not self.moves:
            # BLAS takes rows or columns as they lie, if either are contiguous.
            return np.asarray(parts[0], order=None if parts[0].strides[0] == 8 else "C")
        if len(self._work) < len(parts[0]):
            self._work = np.empty((len(parts[0]), len(self.origin)))
        work, start = self._work[: len(parts[0])], 0
        for part in parts:
            columns = slice(start, start := start + part.shape[1])
            if self.moves:
                np.subtract(part, self.origin[columns], out=work[:, columns])
            else:
                work[:, columns] = part
        return work
