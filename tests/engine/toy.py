"""A small operation that uses every kind of step on a table, with a closed-form answer."""

from functools import partial
from typing import Unpack

import numpy as np

from tallgrass.data.block import RowMap
from tallgrass.data.read import Data, read
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, JobOptions, Plan
from tallgrass.engine.results.fields import Result, array, result
from tallgrass.engine.results.rows import per_row
from tallgrass.errors import InputError


@result("toy.Totals")
class Totals(Result):
    sums: np.ndarray = array("column")
    passes: int
    converged: bool

    @per_row("column")
    def shares(self):
        return RowMap(partial(np.multiply, 1 / self.sums), self.sums.shape)


def column_sums(block):
    return sum((batch.sum(axis=0) for batch in block.batches()), np.zeros(block.width))


@operation(grows=("max_iter",))
def add_up(data: Data, max_iter: int = 1, factor: float = 1.0, **job: Unpack[JobOptions]) -> Plan[Totals]:
    """The column sums times factor times max_iter."""
    if factor <= 0:
        raise InputError("factor must be positive")

    def work(run, table):
        def add_again(state):
            passes, sums = state
            return passes + 1, sums + factor * run.fold("sum", table, column_sums, np.add)

        passes, sums = run.loop("add", (0, 0.0), add_again, until=lambda state: state[0] == 9, limit=max_iter)
        return Totals(sums, passes, passes == 9)

    return Plan(work, [read(data)], cost=lambda table: Cost((2, 9)))
