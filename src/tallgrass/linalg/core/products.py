"""Products of batches, dense or sparse, with dense matrices."""

from collections.abc import Iterable

import numpy as np
from scipy import sparse

from tallgrass.data.source import Batch, canonical
from tallgrass.linalg.core.small import LANES, Floats

# Below this, loading the compiled loops would take longer than SciPy's own.
_LEAST_COMPILED_ENTRIES = 1 << 14
# So few columns would mostly be padding there.
_MOST_PLAIN_COLUMNS = 2
_STRIP_BYTES = 1 << 20
# Above this share of entries, BLAS makes a Gram matrix sooner, zeros and all.
MOST_GRAM_DENSITY = 0.15


def in_lanes(rows: int, count: int, values: Floats | None = None, lanes: int = LANES) -> Floats:
    """Zeros, or those values, padded to whole lanes and aligned: as the compiled loops take a matrix."""
    size = -(-count // lanes) * lanes
    flat = np.zeros(rows * size + 8)
    first = -flat.ctypes.data % 64 // 8
    matrix = flat[first : first + rows * size].reshape(rows, size)
    if values is not None:
        matrix[:, :count] = values
    return matrix


def add_sparse_product(target: Floats, rows: Batch, source: Floats, transposed: bool = False) -> Floats:
    """target += rows @ source, or rowsᵀ @ source, for two matrices `in_lanes`."""
    if rows.nnz < _LEAST_COMPILED_ENTRIES:
        target += (rows.T if transposed else rows) @ source
        return target
    from tallgrass.linalg.core import kernels

    height, width = rows.shape
    # A strip is worth a visit to each row only if the row has some entries in it.
    strip = max(_STRIP_BYTES // source[0].nbytes, 4 * width * height // rows.nnz, 1)
    kernels.add_product(rows.data, rows.indices, rows.indptr, transposed, source, target, strip)
    return target


class SparseGram:
    """For Y = X @ weights - centre: XᵀY, with the sums of Y as a last row."""

    def __init__(self, weights: Floats, centre: Floats) -> None:
        # A line's worth of columns at a time, whose share of the weights and of the sums stays in the cache.
        spans = [slice(first, first + LANES) for first in range(0, len(centre), LANES)]
        self._parts = [
            (in_lanes(len(weights), len(centre[span]), weights[:, span]), centre[span]) for span in spans
        ]

    def sum_over(self, batches: Iterable[Batch]) -> Floats:
        # On the way to a worker, they may have lost their place in memory.
        parts = [
            (
                in_lanes(len(each), LANES, each)
                if each.ctypes.data % 64 or not each.flags.writeable
                else each,
                centre,
            )
            for each, centre in self._parts
        ]
        sums = [in_lanes(len(weights) + 1, LANES) for weights, _ in parts]
        for rows in batches:
            for (weights, centre), own in zip(parts, sums, strict=True):
                _add_gram_product(own, rows, weights, np.pad(centre, (0, LANES - len(centre))))
        found = [own[:, : len(centre)] for own, (_, centre) in zip(sums, parts, strict=True)]
        return np.hstack(found) if found[1:] else np.ascontiguousarray(found[0])


def _add_gram_product(sums: Floats, rows: Batch, weights: Floats, centre: Floats) -> None:
    if rows.nnz < _LEAST_COMPILED_ENTRIES:
        image = rows @ weights - centre
        sums[:-1] += rows.T @ image
        sums[-1] += image.sum(axis=0)
        return
    from tallgrass.linalg.core import kernels

    kernels.add_gram_product(rows.data, rows.indices, rows.indptr, weights, centre, sums)


class LeftProduct:
    """[X | 1]ᵀ Y, summed over batches of X that have that width: the first `count` columns of `sums`."""

    def __init__(self, width: int, count: int, is_sparse: bool) -> None:
        self.count, self._uses_lanes = count, is_sparse and count > _MOST_PLAIN_COLUMNS
        self.sums = in_lanes(width + 1, count) if self._uses_lanes else np.zeros((count, width + 1)).T

    def add(self, rows: Batch, right: Floats) -> None:
        if self._uses_lanes:
            add_sparse_product(self.sums[:-1], rows, in_lanes(len(right), self.count, right), True)
        else:
            self.sums[:-1] += (right.T @ rows).T
        self.sums[-1, : self.count] += right.sum(axis=0)


def times(batch: Batch, matrix: Floats) -> Floats:
    count = matrix.shape[1]
    is_compiled = sparse.issparse(batch) and count > _MOST_PLAIN_COLUMNS
    if not is_compiled or batch.nnz < max(_LEAST_COMPILED_ENTRIES, len(matrix)):
        return np.asarray(batch @ matrix)
    return add_sparse_product(in_lanes(batch.shape[0], count), batch, in_lanes(len(matrix), count, matrix))[
        :, :count
    ]


def left_times(matrix: Floats, batch: Batch) -> Floats:
    if not sparse.issparse(batch):
        return np.asarray(matrix @ batch)
    source = in_lanes(batch.shape[0], len(matrix), matrix.T)
    return add_sparse_product(in_lanes(batch.shape[1], len(matrix)), batch, source, True)[:, : len(matrix)].T


def add_upper_gram(total: Floats, rows: Batch) -> None:
    """Of sparse rows. What lies below the diagonal means nothing."""
    if rows.nnz < _LEAST_COMPILED_ENTRIES or rows.nnz > MOST_GRAM_DENSITY * rows.shape[0] * rows.shape[1]:
        step = max(256, (1 << 21) // rows.shape[1])
        for first in range(0, rows.shape[0], step):
            some = rows[first : first + step].toarray().astype(np.float64, copy=False)
            total += some.T @ some
        return
    from tallgrass.linalg.core import kernels

    rows = canonical(rows)
    kernels.add_gram(rows.data, rows.indices, rows.indptr, total)
