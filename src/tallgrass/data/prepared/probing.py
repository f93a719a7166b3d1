"""What a user's function of a block gives, found by trying it on a few rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from tallgrass.data.prepared.mapped import Shape, called, shape_of
from tallgrass.data.source import Batch
from tallgrass.errors import warn_of_input

PROBED_ROWS = 8


@np.errstate(all="ignore")
def probe(function: Callable[[Batch], Any], rows: Batch) -> Shape:
    whole, half = called(function, rows), rows.shape[0] // 2
    shape = shape_of(whole, rows.shape[0])
    if half > 1:
        part = called(function, rows[half:])
        shape_of(part, rows.shape[0] - half)
        one, other = (np.asarray(each.data if shape.sparse else each, float) for each in (whole[half:], part))
        slack = 1e-4 * np.abs(one[np.isfinite(one)]).max(initial=0)
        if one.shape != other.shape or not np.allclose(one, other, 1e-4, slack, equal_nan=True):
            warn_of_input(
                "What the function of map gives for a row depends on the other rows of its block, or on "
                "chance, so the answer will depend on how the data is cut. Take means and the like from "
                "describe."
            )
    return shape


def made_up_rows(width: int, dtype: np.dtype[Any], is_sparse: bool) -> Batch:
    """For a table whose first rows are not at hand."""
    values = np.random.default_rng(0).uniform(0.1, 0.9, (PROBED_ROWS, min(width, 64) if is_sparse else width))
    if not is_sparse:
        return values.astype(dtype)
    rows = sparse.csr_array(values.astype(dtype))
    return sparse.csr_array((rows.data, rows.indices, rows.indptr), (PROBED_ROWS, width))
