"""From whatever the user passes as a transition matrix to a checked one."""

from typing import Any

import numpy as np

from tallgrass.data.read import Data, read
from tallgrass.errors import InputError
from tallgrass.graphs.square import rows_by_column, whole_matrix, with_row_labels


def read_transitions(given: Data) -> tuple[Any, list[str] | None]:
    """The matrix, dense or CSR as it was given, and the states' names if its columns have any."""
    table, labels = with_row_labels(read(given))
    if table.rows != table.width or table.cells or not table.rows:
        raise InputError(
            f"{table.label} has {table.rows:,} rows and {table.width:,} columns, but a transition matrix is "
            "square. For a walk on a list of edges, use MarkovChain.random_walk (--graph)."
        )
    matrix = whole_matrix(table, rows_by_column(table, labels), table.sparse)
    rows, columns = (matrix < 0).nonzero()
    if len(rows):
        raise InputError(
            f"{table.label}, row {rows[0]}, column {columns[0]}: a probability can't be negative."
        )
    tolerance, sums = 1e-6 if table.dtype == np.float32 else 1e-9, matrix.sum(axis=1)
    for row in np.flatnonzero(np.abs(sums - 1) > tolerance)[:1]:
        transposed = np.abs(matrix.sum(axis=0) - 1).max() <= tolerance
        remedy = "Its columns do, so pass its transpose." if transposed else "Divide each row by its sum."
        raise InputError(
            f"{table.label}, row {row} (counting from 0) sums to {sums[row]:.12g}, not to 1. {remedy}"
        )
    names = table.given_names
    return matrix, None if names == [f"x{at}" for at in range(table.width)] else names
