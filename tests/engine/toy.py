"""A small operation that uses every kind of step on a table, with a closed-form answer."""

from functools import partial
from typing import Unpack

import numpy as np

from tallgrass.api.operation import operation
from tallgrass.data.read import read
from tallgrass.data.row_map import RowMap
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.engine.rows import per_row
from tallgrass.errors import InputError
from tallgrass.store.results import Result, array, result


@result
class Totals(Result):
    sums: np.ndarray = array("column")
    passes: int
    converged: bool

    @per_row("column")
    def shares(self):
        return RowMap(partial(np.multiply, 1 / self.sums), self.sums.shape)


def column_sums(block):
    return sum((panel.sum(axis=0) for panel in block.panels()), np.zeros(block.width))


def totals(run, table, max_iter, factor):
    if factor <= 0:
        raise InputError("factor must be positive")

    def add_again(state):
        passes, sums = state
        return passes + 1, sums + factor * run.fold("sum", table, column_sums, np.add)

    passes, sums = run.iterate("add", (0, 0.0), add_again, until=lambda state: state[0] == 9, limit=max_iter)
    return Totals(sums, passes, passes == 9)


@operation
def add_up(data, max_iter=1, factor=1.0, **job: Unpack[JobOptions]) -> Plan[Totals]:
    """The column sums times factor times max_iter."""
    return Plan(totals, Totals, read(data), {"max_iter": max_iter, "factor": factor}, job)
