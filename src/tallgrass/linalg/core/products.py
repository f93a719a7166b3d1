"""Products of batches, dense or sparse, with dense matrices."""

import numpy as np
from scipy import sparse

from tallgrass.data.source import Batch, canonical
from tallgrass.linalg.core.small import Floats

# Below this, loading the compiled loops would take longer than SciPy's own.
_LEAST_COMPILED_ENTRIES = 1 << 14
_STRIP_BYTES = 1 << 20
# Above this share of entries, BLAS makes a Gram matrix sooner, zeros and all.
MOST_GRAM_DENSITY = 0.15


def in_lanes(rows: int, count: int, values: Floats | None = None) -> Floats:
    """Zeros, or those values, padded to whole cache lines: as the compiled loops take a matrix."""
    size = -(-count // 8) * 8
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


def times(batch: Batch, matrix: Floats) -> Floats:
    if not sparse.issparse(batch) or batch.nnz < max(_LEAST_COMPILED_ENTRIES, len(matrix)):
        return np.asarray(batch @ matrix)
    count = matrix.shape[1]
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
