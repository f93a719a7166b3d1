"""Random matrices that are functions of their seeds, made in pieces so that they need never be whole."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from tallgrass.data.source import Batch
from tallgrass.linalg.core.products import times
from tallgrass.linalg.core.small import dense
from tallgrass.streams import split_mix, stream

# Each piece has a stream of its own, so this size is part of what a seed means: it can never change.
_PIECE_ENTRIES = 2048
MOST_HELD_ENTRIES = 1 << 23


@dataclass(frozen=True)
class RandomMatrix:
    """`width` x `k`, with rows of unit length on average. Calling it multiplies a batch by it."""

    seed: int
    width: int
    k: int
    dtype: np.dtype[Any]

    def __call__(self, batch: Batch) -> NDArray[Any]:
        if self.width * self.k <= MOST_HELD_ENTRIES:
            return times(batch, self._whole).astype(self.dtype, copy=False)
        if sparse.issparse(batch):
            used, positions = np.unique(batch.indices, return_inverse=True)
            shape = batch.shape[0], len(used)
            batch = sparse.csr_array((batch.data, positions, batch.indptr), shape=shape).tocsc()
        else:
            used = np.arange(self.width)
        product = np.zeros((batch.shape[0], self.k), self.dtype)
        step = max(1, MOST_HELD_ENTRIES // 4 // self.row_entries)
        for start in range(0, len(used), step):
            product += dense(batch[:, start : start + step] @ self.rows(used[start : start + step]))
        return product

    @property
    def row_entries(self) -> int:
        return self.k

    def rows(self, wanted: NDArray[np.integer]) -> Batch:
        """The rows with these rising numbers."""
        raise NotImplementedError

    @cached_property
    def _whole(self) -> Batch:
        return dense(self.rows(np.arange(self.width)))


class GaussianMatrix(RandomMatrix):
    """Independent N(0, 1/k) entries."""

    def rows(self, wanted: NDArray[np.integer]) -> Batch:
        height = max(1, _PIECE_ENTRIES // self.k)
        pieces, firsts = np.unique(wanted // height, return_index=True)
        rows = np.empty((len(wanted), self.k), self.dtype)
        for piece, low, high in zip(pieces, firsts, [*firsts[1:], len(wanted)], strict=True):
            entries = stream(self.seed, "project", piece).standard_normal((height, self.k))
            rows[low:high] = entries[wanted[low:high] % height] / np.sqrt(self.k)
        return rows


class SparseMatrix(RandomMatrix):
    """The columns are cut into s bands, and a row has ±1/√s at one place in each (Kane and Nelson 2014)."""

    @property
    def row_entries(self) -> int:
        return min(self.k, math.ceil(2 * math.sqrt(self.k)))

    def rows(self, wanted: NDArray[np.integer]) -> Batch:
        count = self.row_entries
        bands = np.arange(count + 1, dtype=np.uint64) * np.uint64(self.k) // np.uint64(count)
        counters = wanted.astype(np.uint64)[:, None] * np.uint64(count) + np.arange(count, dtype=np.uint64)
        bits = split_mix(counters, stream(self.seed, "project").bit_generator.random_raw())
        places = (bands[:-1] + (bits >> np.uint64(1)) % np.diff(bands)).astype(np.int32)
        values = np.where(bits & np.uint64(1), count**-0.5, -(count**-0.5)).astype(self.dtype)
        return sparse.csr_array(
            (values.ravel(), places.ravel(), count * np.arange(len(wanted) + 1)), (len(wanted), self.k)
        )


KINDS: dict[str, type[RandomMatrix]] = {"gaussian": GaussianMatrix, "sparse": SparseMatrix}
