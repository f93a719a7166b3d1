"""The result of sampling."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import dask.array as da
import numpy as np

from tallgrass.engine.chunked import ChunkedArray
from tallgrass.engine.clients import open_executor
from tallgrass.engine.executor import Threads
from tallgrass.engine.run import Run
from tallgrass.errors import StoreError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.expectation import Expectation, Function, expectation
from tallgrass.mcmc.diagnostics.flags import count_flags
from tallgrass.mcmc.diagnostics.summary import COLUMNS, summarise
from tallgrass.mcmc.layout import POSTERIOR, STATS, Layout
from tallgrass.store.records import Json
from tallgrass.store.results import Result, array, hidden, result

if TYPE_CHECKING:
    import pandas as pd


@result
class Samples(Result):
    """Draws, their summary and the verdict. `samples["mu"]` is a lazy (chains, draws, ...) array.

    `divergences` and `nan_rejections` count the kept draws that had such a step since the draw before.
    `warmup` is the steps of burn-in that each chain took after the pilot.
    """

    _group = "summary"

    kernel: str
    chains: int
    draws: int
    warmup: int
    divergences: int
    nan_rejections: int
    converged: bool
    problems: list[str]
    names: Array = array("scalar", shown=False)
    mean: Array = array("scalar")
    sd: Array = array("scalar")
    q05: Array = array("scalar")
    q50: Array = array("scalar")
    q95: Array = array("scalar")
    mcse_mean: Array = array("scalar")
    ess_bulk: Array = array("scalar")
    ess_tail: Array = array("scalar")
    rhat: Array = array("scalar")
    _arrays: dict[str, ChunkedArray] = hidden()
    # Positions and the densities that the model gave there, by which an edited model is known.
    _witness: tuple[Array, Array] | None = hidden()

    def __getitem__(self, name: str) -> da.Array:
        posterior = in_group(self._arrays, POSTERIOR)
        if name not in posterior:
            raise KeyError(f"There is no parameter {name!r}. There are: {', '.join(posterior)}.")
        return posterior[name].lazy()

    def __contains__(self, name: object) -> bool:
        return name in in_group(self._arrays, POSTERIOR)

    def summary(self) -> "pd.DataFrame":
        """One row for each scalar. Of an unfinished job, it is computed now from the finished draws."""
        import pandas as pd

        if len(self.names) or not self.draws:
            return pd.DataFrame({name: getattr(self, name) for name in COLUMNS}, index=self.names.tolist())
        with open_executor(None) as executor:
            summary = summarise(Run(executor), in_group(self._arrays, POSTERIOR))
        return pd.DataFrame(summary.columns, index=summary.names)

    def expect(self, f: Function) -> Expectation:
        """The posterior mean of `f(draws)` and its Monte Carlo standard error, computed out of core.

        `f` gets a dict with a (chains, draws, ...) NumPy array for each parameter, some chains at a time,
        and keeps the first two axes: `samples.expect(lambda d: d["mu"] > 0)`.
        """
        if not self.draws:
            raise StoreError("The job has no finished draws yet. Load it again later.")
        with open_executor(None) as executor:
            return expectation(Run(executor), in_group(self._arrays, POSTERIOR), f)

    def to_datatree(self) -> Any:
        """An `xarray.DataTree` of lazy arrays, with the groups that ArviZ expects. It needs xarray."""
        import xarray

        def dataset(group: str) -> xarray.Dataset:
            arrays = in_group(self._arrays, group)
            coords = {"chain": np.arange(self.chains), "draw": np.arange(self.draws)}
            return xarray.Dataset(
                {name: (each.spec.dims, each.lazy()) for name, each in arrays.items()}, coords
            )

        return xarray.DataTree.from_dict({group: dataset(group) for group in (POSTERIOR, STATS)})

    def _warning(self) -> str | None:
        return "\n".join(self.problems) or None

    def _labels(self) -> Mapping[str, Any]:
        return {"scalar": self.names}

    @classmethod
    def _unfinished(cls, location: str, arguments: Mapping[str, Json], arrays: Mapping[str, Any]) -> Self:
        shapes = {name: tuple(shape) for name, _, shape in arguments["model"]["params"]}
        empty = Layout(arguments["chains"], 1, 1).specs(shapes, draws=0)
        finished = {spec.path: arrays.get(spec.path, ChunkedArray(spec, {})) for spec in empty}
        draws = finished[empty[0].path].spec.shape[1]
        divergences, nan_rejections = (
            count_flags(Run(Threads()), in_group(finished, STATS)) if draws else (0, 0)
        )
        return cls(
            kernel=arguments["kernel"],
            chains=arguments["chains"],
            draws=draws,
            warmup=0,
            divergences=divergences,
            nan_rejections=nan_rejections,
            converged=False,
            problems=[f"The job has not finished: it has {draws:,} of {arguments['draws']:,} draws a chain."],
            names=np.array([], str),
            **{name: np.zeros(0) for name in COLUMNS},
            _arrays=finished,
            _witness=None,
        )


def in_group(arrays: Mapping[str, ChunkedArray], group: str) -> dict[str, ChunkedArray]:
    """The arrays under a group, by their own names."""
    return {path.partition("/")[2]: each for path, each in arrays.items() if path.startswith(f"{group}/")}
