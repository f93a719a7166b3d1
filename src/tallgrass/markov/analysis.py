"""All that is known of a chain, as one result."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tallgrass.display.charts import Bars, Chart, Curve
from tallgrass.display.tables import TextTable
from tallgrass.engine.results import Result, array, result
from tallgrass.linalg.core.small import Floats
from tallgrass.markov.mixing import measure_distances

_MOST_STATES = 2500
_MOST_CLASSES = 8


@result("markov.ChainAnalysis")
class ChainAnalysis(Result):
    """`stationary` has each state's mass within its own closed class. Each interval is its two ends.

    `distances` is that of the average distribution from π, at each t, from the worst of a few starts.
    """

    states: Any = array("state", shown=False)
    classes: Any = array("state")
    recurrent: Any = array("state")
    stationary: Floats = array("state")
    return_times: Floats = array("state")
    return_probabilities: Floats | None = array("state")
    steps_to_absorption: Floats | None = array("state")
    absorption: Floats | None = array("state", "closed_class")
    closed_classes: int
    period: int
    reversible: bool
    eps: float
    mixing_time: list[float] | None
    conductance: list[float] | None
    cut: Any = array("cut_state", shown=False)
    order_bound: float | None
    distances: Floats | None = array("time", shown=False)

    def _charts(self) -> list[Chart]:
        order = np.argsort(-self.stationary, kind="stable")
        charts: list[Chart] = [
            Bars("Stationary mass", "", "state", self.states[order], self.stationary[order])
        ]
        if self.distances is not None:
            charts.append(
                Curve(
                    "Distance to stationarity",
                    "t",
                    "L1 distance of the average",
                    self.distances,
                    True,
                    self.eps,
                )
            )
        return charts

    def _labels(self) -> Mapping[str, Any]:
        return {"state": list(map(str, self.states))}

    def _tables(self) -> list[TextTable]:
        scalars, *others = super()._tables()
        rows = [["states", len(self.states)], *(row for row in scalars.rows if row[0] != "order_bound")]
        for name, ends in {"mixing time": self.mixing_time, "conductance": self.conductance}.items():
            rows += [[name, f"{ends[0]:.6g}" + f" to {ends[1]:.6g}" * (ends[0] != ends[1])]] if ends else []
        if self.cut is not None:
            rows.append(
                ["its cut", ", ".join(map(str, self.states[self.cut[:10]])) + ", ..." * (len(self.cut) > 10)]
            )
            rows.append(["order of the mixing time (no guarantee)", self.order_bound])
        return [TextTable(None, rows), *others]


def analyse(chain: Any, eps: float) -> ChainAnalysis:
    """Of a `MarkovChain`, whose own picture is this."""
    size, closed = len(chain.states), int(chain._structure.closed.sum())
    passing = not chain.recurrent.all()
    time = chain.mixing_time(eps) if closed == 1 else None
    cut = chain.conductance() if time and np.count_nonzero(chain._masses > 1e-290) > 1 else None
    starts = np.argsort(chain._masses, kind="stable")[: max(1, 10_000 // size)]
    steps = max(10, min(2000, 10**8 // (len(starts) * chain._moves.nnz)))
    return ChainAnalysis(
        states=chain.states if chain.states.dtype != object else chain.states.astype(str),
        classes=chain._structure.labels,
        recurrent=chain.recurrent,
        stationary=chain._masses,
        return_times=chain.return_times(),
        return_probabilities=chain.return_probabilities() if passing and size <= _MOST_STATES else None,
        steps_to_absorption=chain.hitting_times(chain.recurrent) if passing else None,
        absorption=chain.absorption_probabilities() if passing and 1 < closed <= _MOST_CLASSES else None,
        closed_classes=closed,
        period=chain.period,
        reversible=chain.is_reversible,
        eps=eps,
        mixing_time=[time.lower, time.upper] if time else None,
        conductance=[cut.lower, cut.upper] if cut else None,
        cut=cut.subset if cut else None,
        order_bound=time.order_bound if time and cut else None,
        distances=measure_distances(chain._moves, chain._masses, starts, eps / 10, steps) if time else None,
    )
