"""Dealing rows into the folds of cross-validation."""

from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.block import Block
from tallgrass.data.table import Table
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.streams import split_mix


class Folds(NamedTuple):
    """Rows are numbered among those that pass the filters, of which `firsts` has the count before a block."""

    number: int
    firsts: dict[int, int] | None

    @classmethod
    def of(cls, run: Run, table: Table, number: int) -> "Folds":
        if run.count_rows(table) < number:
            raise InputError(f"{table.label} has fewer rows than the {number} folds. Pass a smaller folds.")
        if not table.filters:
            return cls(number, None)
        counts = run.fold("count", table, lambda block: (block.count,))
        return cls(number, dict(zip(table.bounds, np.cumsum([0, *counts]).tolist(), strict=True)))

    def assign(self, block: Block) -> Any:
        """The fold of each row that is kept."""
        first = block.start if self.firsts is None else self.firsts[block.start]
        return assign_folds(first + np.searchsorted(block.positions(), block.kept_rows()), self.number)


def assign_folds(numbers: Any, folds: int) -> Any:
    """Each run of so many rows has one in every fold, from a start that a hash of the run's number gives.

    So the folds are equal, and follow neither the order of the rows nor a period in them.
    """
    mixed = split_mix((numbers // folds).astype(np.uint64), 0)
    return (numbers + (mixed % np.uint64(folds)).astype(np.int64)) % folds
