"""The statistics of each column."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from tallgrass.data.read import Data, read
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Plan, TallOptions
from tallgrass.engine.results import Labelled, array, result
from tallgrass.engine.run import Run
from tallgrass.linalg.core.charts import draw_vector
from tallgrass.linalg.core.moments import estimate_moments_cost, moments
from tallgrass.linalg.core.small import Floats

_STATISTICS = ("count", "missing", "mean", "sd", "min", "max", "nonzero")


@result("stats.Description")
class Description(Labelled):
    """Of each column's values. An infinite one counts as `missing`, and `sd` has the divisor count - 1.

    Text and dates are only counted.
    """

    count: Any = array("column")
    missing: Any = array("column")
    mean: Floats = array("column")
    sd: Floats = array("column")
    min: Floats = array("column")
    max: Floats = array("column")
    nonzero: Any = array("column")
    columns: list[str] | None
    rows: int
    dropped: int

    def summary(self) -> Any:
        """A pandas frame with a row for each column."""
        import pandas as pd

        names = pd.Index(self._labels()["column"], name="column")
        return pd.DataFrame({name: getattr(self, name) for name in _STATISTICS}, names)

    def _labels(self) -> Mapping[str, Any]:
        return {"column": self.columns or [f"x{at}" for at in range(len(self.mean))]}

    def _charts(self) -> list[Chart]:
        shape = self._grid.shape if self._grid and np.prod(self._grid.shape) == len(self.mean) else -1
        return [
            draw_vector(title, values.reshape(shape), self._labels()["column"], self._grid)
            for title, values in (("Mean", self.mean), ("Standard deviation", self.sd))
        ]


@operation
def describe(data: Data, **job: Unpack[TallOptions]) -> Plan[Description]:
    """Count and summarise each column, in one pass at any width. Missing values are counted, not refused.

    Args:
        data: The table.
    """
    return Plan(_describe, [replace(read(data), text=True, text_gaps=True)], cost=estimate_moments_cost)


@np.errstate(all="ignore")
def _describe(run: Run, table: Table) -> Description:
    found = moments(run, table, with_gaps=not table.drop)
    is_known = found.counts > 0
    if any(part.source.schema.names for part in table.parts):
        is_known &= np.array([fault is None for fault in table.faults()])
    mean, sd, low, high = (
        np.where(is_known, each, np.nan)
        for each in (found.mean, found.spread / np.sqrt(found.counts - 1), found.low, found.high)
    )
    counts = found.counts.astype(np.int64)
    is_numbered = table.is_whole and not table.given_names
    return Description(
        count=counts,
        missing=found.rows - counts,
        mean=mean,
        sd=sd,
        min=low,
        max=high,
        nonzero=found.nonzero.astype(np.int64),
        columns=None if is_numbered else table.columns,
        rows=found.rows,
        dropped=table.rows - found.rows,
    )
