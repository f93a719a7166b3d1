"""The result of sampling."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tallgrass.data.dask_array import da
from tallgrass.display.charts import Chart
from tallgrass.display.tables import TextTable
from tallgrass.engine.results import ChunkedArray, Counted, Json, array, hidden, result
from tallgrass.engine.run import Run
from tallgrass.errors import InputError, StoreError
from tallgrass.mcmc.charts import of_scalar
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.expectation import Expectation, Function, expectation
from tallgrass.mcmc.diagnostics.summary import COLUMNS, FURTHER_COLUMNS, summarize_draws
from tallgrass.mcmc.diagnostics.tiles import count_events
from tallgrass.mcmc.layout import DRAW_DIMS, POSTERIOR, STATS, Layout, Variable
from tallgrass.mcmc.space import scalar_names

if TYPE_CHECKING:
    import pandas as pd

_PICTURED = 4


@result("mcmc.Samples")
class Samples(Counted):
    """Draws, their summary and the verdict. `samples["mu"]` is a lazy (chains, draws, ...) array.

    `divergences` and `nan_rejections` count the kept draws that had such a step since the draw before.
    `warmup` is the steps that each chain took before its first draw. `gradients` counts the points at which
    the model was evaluated, in the warm-up too. `round_trips` counts the states that tempering brought from
    its reference to the posterior. `mcse_q05` and its like are the Monte Carlo errors of the quantiles, and
    `split_rhat` is ArviZ's default R-hat. `mcse_mean` is infinite where a tail is too heavy for one.
    """

    _group = "summary"

    kernel: str
    chains: int
    draws: int
    warmup: int
    divergences: int
    nan_rejections: int
    round_trips: int | None
    prior: str | None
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
    split_rhat: Array = array("scalar", shown=False)
    mcse_q05: Array = array("scalar", shown=False)
    mcse_q50: Array = array("scalar", shown=False)
    mcse_q95: Array = array("scalar", shown=False)
    _arrays: dict[str, ChunkedArray] = hidden()
    # Where a later run may begin, for draws that were stored without their tuning.
    _positions: Array | None = hidden(None)
    gradients: int | None = None
    # What a later run may begin from.
    _tuning: Any = hidden(default=None)

    def __getitem__(self, name: str) -> da.Array:
        posterior = in_group(self._kept, POSTERIOR)
        if name in posterior:
            return posterior[name].lazy()
        if name not in self:
            raise KeyError(f"There is no parameter {name!r}. There are: {', '.join(posterior)}.")
        names = self.names.tolist() if name in self.names.tolist() else self._scalar_labels()
        scalars = [each.lazy().reshape(self.chains, self.draws, -1) for each in posterior.values()]
        scalar: da.Array = da.concatenate(scalars, axis=2)[:, :, names.index(name)]
        return scalar

    def __contains__(self, name: object) -> bool:
        posterior = in_group(self._arrays, POSTERIOR)
        return name in posterior or name in self.names.tolist() or name in self._scalar_labels()

    def summary(self, var_names: Sequence[str] | None = None, coords: bool = False) -> pd.DataFrame:
        """One row for each scalar. Of an unfinished job, it is computed now from the finished draws.

        Args:
            var_names: The variables to show. By default, all.
            coords: Label the rows by the model's coordinates, as in a[north], and not by position.
        """
        import pandas as pd

        posterior = in_group(self._arrays, POSTERIOR)
        if len(self.names) or not self.draws:
            names = self._scalar_labels() if coords else self.names.tolist()
            table = pd.DataFrame({name: getattr(self, name) for name in COLUMNS}, index=names)
        else:
            summary = summarize_draws(Run.unstored(), posterior, superchains=False)
            table = pd.DataFrame({name: summary.columns[name] for name in COLUMNS}, index=summary.names)
        if var_names is None or not self.draws:
            return table
        asked = [var_names] if isinstance(var_names, str) else list(var_names)
        if not asked or set(asked) - posterior.keys():
            raise InputError(f"var_names must be some of {', '.join(posterior)}, not {var_names!r}.")
        owners = np.repeat(list(posterior), [math.prod(each.spec.shape[2:]) for each in posterior.values()])
        return table.iloc[np.concatenate([np.flatnonzero(owners == name) for name in asked])]

    def expect(self, f: Function) -> Expectation:
        """The posterior mean of `f(draws)` and its Monte Carlo standard error, computed out of core.

        `f` gets a dict with a (chains, draws, ...) NumPy array for each parameter, some chains at a time,
        and keeps the first two axes: `samples.expect(lambda d: d["mu"] > 0)`.
        """
        if not self.draws:
            raise StoreError("The job has no finished draws yet. Load it again later.")
        return expectation(Run.unstored(), in_group(self._kept, POSTERIOR), f)

    def to_datatree(self, all_draws: bool = False) -> Any:
        """An `xarray.DataTree` with the groups that ArviZ expects. Draws are read when they are used.

        Args:
            all_draws: Also those that have no log-likelihood, where others have. ArviZ's `loo` would then
                misjudge the effective sample size.
        """
        from tallgrass.mcmc.datatree import make_datatree

        tree, likelihoods = make_datatree(self._kept), list(in_group(self._arrays, "log_likelihood").values())
        if all_draws or not likelihoods:
            return tree
        own = dict(zip(DRAW_DIMS, map(slice, likelihoods[0].spec.shape), strict=False))
        groups = {
            name: each.to_dataset().isel(own, missing_dims="ignore") for name, each in tree.children.items()
        }
        return type(tree).from_dict(groups)

    def to_arviz(self, all_draws: bool = False) -> Any:
        """The same in memory: an `InferenceData` for ArviZ 0.x, and a `DataTree` for later ones."""
        import arviz

        tree = self.to_datatree(all_draws).load()
        return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree

    @property
    def _kept(self) -> dict[str, ChunkedArray]:
        if self.draws and not all(each.spec.shape[1] for each in in_group(self._arrays, POSTERIOR).values()):
            raise no_draws()
        return self._arrays

    def _scalar_labels(self) -> list[str]:
        posterior, names = in_group(self._arrays, POSTERIOR), list[str](self.names.tolist())
        dims = {dim for each in posterior.values() for dim in each.spec.dims[2:]}
        found = {dim: self._arrays.get(f"{POSTERIOR}/{dim}") for dim in dims - posterior.keys()}
        coords = {dim: each.region(()).read() for dim, each in found.items() if each is not None}
        return labels_of(posterior, coords) if coords and names == labels_of(posterior, {}) else names

    def _warning(self) -> str | None:
        return "\n".join(self.problems) or None

    def _tables(self) -> list[TextTable]:
        scalars, *others = super()._tables()
        labels = self._scalar_labels()
        others = [
            each._replace(rows=[(label, *row[1:]) for label, row in zip(labels, each.rows, strict=True)])
            for each in others
        ]
        if heavy := [label for label, error in zip(labels, self.mcse_mean, strict=True) if np.isinf(error)]:
            note = [
                "tails too heavy for a mean",
                f"{', '.join(heavy[:5])}{', ...' * (len(heavy) > 5)}: use the quantiles",
            ]
            scalars = scalars._replace(rows=[*scalars.rows, note])
        prior = TextTable(
            ["prior"], [[distribution] for distribution in self.prior.split("; ")] if self.prior else []
        )
        return [scalars._replace(rows=[row for row in scalars.rows if row[0] != "prior"]), prior, *others]

    def _charts(self) -> list[Chart]:
        """Of the scalars with the worst R-hat, or of an unfinished job the first."""
        posterior = in_group(self._kept, POSTERIOR) if self.draws else {}
        places = [
            (name, each, at)
            for name, each in posterior.items()
            for at in range(math.prod(each.spec.shape[2:]))
        ]
        if not len(self.names):
            return [chart for place in places[:_PICTURED] for chart in of_scalar(*place)]
        labels = self._scalar_labels()
        worst = sorted(np.argsort(-np.nan_to_num(self.rhat), kind="stable")[:_PICTURED])
        return [chart for at in worst for chart in of_scalar(labels[at], *places[at][1:])]

    def _columns(self) -> dict[str, Any]:
        """A row for each draw of each chain."""
        count, posterior = self.chains * self.draws, in_group(self._kept, POSTERIOR)
        rows = da.arange(count, chunks=1 << 20)
        draws = {name: each.lazy().reshape(count, *each.spec.shape[2:]) for name, each in posterior.items()}
        return {"chain": rows // self.draws, "draw": rows % self.draws, **draws}

    def _labels(self) -> Mapping[str, Any]:
        return {"scalar": self.names}

    @classmethod
    def _unfinished(cls, location: str, arguments: Mapping[str, Json], arrays: Mapping[str, Any]) -> Self:
        declared = arguments["model"]["params"] if "model" in arguments else []
        kept = arguments.get("var_names")
        variables = {name: Variable(tuple(shape)) for name, _, shape in declared if not kept or name in kept}
        empty = Layout(arguments["chains"] or 0, 1, 1).specs(POSTERIOR, variables, draws=0)
        finished = dict(arrays) or {spec.path: ChunkedArray(spec, {}) for spec in empty}
        draws = min((each.spec.shape[1] for each in finished.values()), default=0)
        chains = max((each.spec.shape[0] for each in finished.values()), default=arguments["chains"])
        nothing: Array = np.zeros(0)
        wanted = f" of {arguments['draws']:,}" if arguments["draws"] else ""
        events = count_events(Run.inline(), in_group(finished, STATS) if draws else {})
        return cls(
            kernel=arguments.get("kernel", ""),
            chains=chains,
            draws=draws,
            warmup=0,
            divergences=events["diverging"],
            nan_rejections=events["nan_density"],
            round_trips=events.get("round_trips"),
            prior=None,
            converged=False,
            problems=[f"The job has not finished: it has {draws:,}{wanted} draws a chain."],
            names=np.array([], str),
            **dict.fromkeys((*COLUMNS, *FURTHER_COLUMNS), nothing),
            _arrays=finished,
            filtered=0,
        )


def no_draws() -> StoreError:
    return StoreError("The draws were not kept. Run the job with keep_draws=True, on another out.")


def in_group(arrays: Mapping[str, ChunkedArray], group: str) -> dict[str, ChunkedArray]:
    """The draws under a group, by their own names."""
    return {
        path.partition("/")[2]: each
        for path, each in arrays.items()
        if path.startswith(f"{group}/") and each.spec.dims[:2] == DRAW_DIMS
    }


def labels_of(posterior: Mapping[str, ChunkedArray], coords: Mapping[str, Array]) -> list[str]:
    return [
        label
        for name, each in posterior.items()
        for label in scalar_names(name, each.spec.shape[2:], [coords.get(dim) for dim in each.spec.dims[2:]])
    ]
