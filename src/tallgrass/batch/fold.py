"""A user's own pass over the rows."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

from tallgrass.arguments import require_function
from tallgrass.data.read import Data, read
from tallgrass.data.table import Table
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Code, Plan, TallOptions
from tallgrass.engine.results.values import Value, value_result
from tallgrass.engine.run import Run
from tallgrass.engine.users import run as users
from tallgrass.identity.identify import survey


@operation
def fold(
    data: Data,
    leaf: Callable[[Any], Any],
    merge: Callable[[Any, Any], Any] = operator.add,
    *,
    frames: bool = False,
    **job: Unpack[TallOptions],
) -> Plan[Any]:
    """Apply a function to each block of rows, and merge the values in a fixed tree.

    Args:
        data: The rows.
        leaf: Takes a block, which is a 2-D array or for sparse data CSR, and returns a value.
        merge: Takes the values of two neighbouring runs of rows, in their order, and returns that of both.
        frames: Give each block as a pandas frame, with its text and its missing values.
    """
    code = {"leaf": leaf, "merge": merge}
    for name, function in code.items():
        require_function(name, function)

    def work(run: Run, table: Table) -> Value:
        own = users.Run(run, survey(code), [table], grows=False)
        return value_result(own.fold("fold", table, leaf, merge, frames=frames))

    return Plan(
        work, [replace(read(data), text=bool(frames), spellings=bool(frames))], code=Code(code), kind=Value
    )
