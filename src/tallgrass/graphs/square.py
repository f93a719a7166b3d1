"""A table as a square matrix, whose rows are put in the order of its columns where both have names."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from tallgrass.data.block import Block
from tallgrass.data.lazy import compute_blocks
from tallgrass.data.table import Table


def split_row_labels(table: Table) -> tuple[Table, Any]:
    """The numbers, and the rows' labels if they have any. A first column may hold them."""
    source = table.parts[0].source
    if table.width > 1 and source.schema.names and (table.faults()[0] or table.width == table.rows + 1):
        first = replace(table.only([0]), text=True).with_ids([0]).parsed()
        return table[table.columns[1:]], np.array(
            [each for some in compute_blocks(first, _labels) for each in some], object
        )
    return table, table.row_labels().to_numpy() if source.labels.names else None


def match_rows_to_columns(table: Table, labels: Any) -> list[int] | None:
    """The row that has each column's name, where there is one for each."""
    names, rows = (
        table.given_names,
        {str(label): row for row, label in enumerate(() if labels is None else labels)},
    )
    is_matched = names and len(names) == len(rows) == table.rows and set(names) == set(rows)
    return [rows[name] for name in names or ()] if is_matched else None


def read_whole_matrix(table: Table, rows: list[int] | None, is_sparse: bool) -> Any:
    def read(block: Block) -> Any:
        return (sparse.csr_array(block.read()) if is_sparse else block.read()).astype(float)

    blocks = compute_blocks(table.parsed(), read)
    matrix = sparse.vstack(blocks, format="csr") if is_sparse else np.vstack(blocks)
    return matrix if rows is None else matrix[rows]


def _labels(block: Block) -> list[Any]:
    labels = block.columns()[0].to_pylist()
    return [int(each) if isinstance(each, float) and each.is_integer() else each for each in labels]
