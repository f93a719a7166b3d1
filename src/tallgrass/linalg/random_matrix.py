"""A Gaussian matrix that is a function of its seed, made in pieces so that it need never be whole."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from tallgrass.data.source import Panel
from tallgrass.engine.streams import stream

# Each piece has a stream of its own, so this size is part of what a seed means: it can never change.
_PIECE_ENTRIES = 2048
_MOST_HELD_ENTRIES = 1 << 23


@dataclass(frozen=True)
class GaussianMatrix:
    """`width` x `k` independent N(0, 1/k) entries. Calling it on a panel multiplies the panel by it."""

    seed: int
    width: int
    k: int
    dtype: np.dtype[Any]

    def __call__(self, panel: Panel) -> NDArray[Any]:
        if self.width * self.k <= _MOST_HELD_ENTRIES:
            return np.asarray(panel @ self._whole)
        if sparse.issparse(panel):
            used, positions = np.unique(panel.indices, return_inverse=True)
            shape = panel.shape[0], len(used)
            panel = sparse.csr_array((panel.data, positions, panel.indptr), shape=shape).tocsc()
        else:
            used = np.arange(self.width)
        product = np.zeros((panel.shape[0], self.k), self.dtype)
        step = max(1, _MOST_HELD_ENTRIES // 4 // self.k)
        for start in range(0, len(used), step):
            product += panel[:, start : start + step] @ self.rows(used[start : start + step])
        return product

    def rows(self, wanted: NDArray[np.integer]) -> NDArray[Any]:
        """The rows with these rising numbers."""
        height = max(1, _PIECE_ENTRIES // self.k)
        pieces, firsts = np.unique(wanted // height, return_index=True)
        rows = np.empty((len(wanted), self.k), self.dtype)
        for piece, low, high in zip(pieces, firsts, [*firsts[1:], len(wanted)], strict=True):
            entries = stream(self.seed, "project", piece).standard_normal((height, self.k))
            rows[low:high] = entries[wanted[low:high] % height] / np.sqrt(self.k)
        return rows

    @cached_property
    def _whole(self) -> NDArray[Any]:
        return self.rows(np.arange(self.width))
