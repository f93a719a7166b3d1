"""A user's own pass over the rows."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

from tallgrass.data.read import Data, read
from tallgrass.data.table import Table
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Plan, TallOptions
from tallgrass.engine.run import Run
from tallgrass.engine.users.items import require_function
from tallgrass.engine.users.run import UsersRun
from tallgrass.engine.users.value import Value, value_result
from tallgrass.identity.identify import survey
from tallgrass.store.values import Values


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
    versioned = job.get("version") is not None

    def work(run: Run, table: Table) -> Value:
        own = UsersRun(run, survey(code), [table], versioned, grows=False)
        return value_result(own.fold("fold", table, leaf, merge, frames=frames))

    table, values = replace(read(data), text=bool(frames)), Values(survey(code).classes, loaded=True)
    return Plan(work, [table], code=code, kind=Value, values=values)
