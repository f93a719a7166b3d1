"""The result of `sample_each`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tallgrass.display.charts import Chart, Histogram, label
from tallgrass.display.tables import TextTable
from tallgrass.engine.results import ChunkedArray, Counted, Json, array, hidden, if_any, plain, result
from tallgrass.errors import StoreError
from tallgrass.mcmc.charts import of_scalar
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.summary import COLUMNS
from tallgrass.mcmc.each.judging import (
    COUNTS,
    ESTIMATES,
    LOO_COLUMNS,
    Brief,
    coords_in,
    places_within,
    scalars_of,
    variables_in,
)
from tallgrass.mcmc.layout import DRAW_DIMS, POSTERIOR, Variable
from tallgrass.mcmc.samples import Samples, no_draws

if TYPE_CHECKING:
    import pandas as pd

DATASET = "dataset"
_LISTED, _QUOTED, _PICTURED, _SCALARS_PICTURED = 20, 3, 2, 6


@result("mcmc.Fits")
class Fits(Counted, Mapping[Any, Samples]):
    """A mapping from each data set's key to its samples.

    The arrays are along `datasets`, and the estimates along `names` too: NaN where a fit has no such scalar.
    Each chain keeps `draws` draws, one in `thin` steps. `padded` says that a fit ran on shared code with a
    mask. `dropped` counts the rows with missing values that were left out.
    """

    _group = "summary"
    __eq__, __hash__ = object.__eq__, object.__hash__

    kernel: str
    chains: int
    draws: int
    datasets: Array = array(DATASET)
    names: Array = array("scalar")
    mean: Array = array(DATASET, "scalar")
    sd: Array = array(DATASET, "scalar")
    q05: Array = array(DATASET, "scalar")
    q50: Array = array(DATASET, "scalar")
    q95: Array = array(DATASET, "scalar")
    mcse_mean: Array = array(DATASET, "scalar")
    ess_bulk: Array = array(DATASET, "scalar")
    ess_tail: Array = array(DATASET, "scalar")
    rhat: Array = array(DATASET, "scalar")
    split_rhat: Array = array(DATASET, "scalar")
    mcse_q05: Array = array(DATASET, "scalar")
    mcse_q50: Array = array(DATASET, "scalar")
    mcse_q95: Array = array(DATASET, "scalar")
    thin: Array = array(DATASET)
    warmup: Array = array(DATASET)
    divergences: Array = array(DATASET)
    nan_rejections: Array = array(DATASET)
    padded: Array = array(DATASET)
    # The distinct layouts, the first of which holds all the others, and the number of each fit's.
    _layouts: list[str] = hidden()
    _layout_of: Array = hidden()
    # The positions of the fits that have problems, and a line for each of those.
    _flagged: Array = hidden()
    _problems: Array = hidden()
    _digests: Array = hidden()
    _max_draws: int = hidden()
    _arrays: dict[str, ChunkedArray] = hidden()
    # The ess, the rhat and the loo that were asked for.
    _goal: list[float | None] | None = hidden(None)
    _loo: Array | None = hidden(None)
    dropped: int = if_any(default=0)

    @cached_property
    def converged(self) -> pd.Series:
        """A flag for each data set, by its key."""
        import pandas as pd

        return pd.Series(self._is_converged, pd.Index(self.datasets, name=DATASET), name="converged")

    @cached_property
    def problems(self) -> dict[Any, list[str]]:
        """The sentences of each fit that did not converge, by its key."""
        return {
            key: text.split("\n")
            for key, text in zip(self.datasets[self._flagged].tolist(), self._problems, strict=True)
        }

    @cached_property
    def loo(self) -> pd.DataFrame:
        """A row for each data set, of what `tg.loo` gives. `pareto_k` is the largest, and `unreliable` counts
        the observations whose k is too large."""
        import pandas as pd

        if self._loo is None:
            raise StoreError("The fits have no leave-one-out estimates. Give the call again with loo=True.")
        return pd.DataFrame(self._loo, pd.Index(self.datasets, name=DATASET), LOO_COLUMNS)

    def summary(self) -> pd.DataFrame:
        """A row for each scalar of each data set. Those of a fit that failed are NaN."""
        import pandas as pd

        return pd.DataFrame(self._columns()).set_index([DATASET, "parameter"])

    def to_datatree(self) -> Any:
        """An `xarray.DataTree` whose draws have a `dataset` dimension, and are read when they are used."""
        from tallgrass.mcmc.datatree import make_datatree

        if not self._arrays:
            raise no_draws()
        return make_datatree(self._arrays)

    def __len__(self) -> int:
        return len(self.datasets)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._positions)

    def __contains__(self, key: object) -> bool:
        return key in self._positions

    def __getitem__(self, key: Any) -> Samples:
        if key not in self:
            raise KeyError(f"There is no data set {key!r}. The first are: {self.datasets[:5].tolist()}.")
        brief = self._brief(at := self._positions[key])
        variables, counts = variables_in(brief.layout), dict(zip(COUNTS, brief.counts.tolist(), strict=True))
        return Samples(
            kernel=self.kernel,
            chains=self.chains,
            draws=self.draws if variables else 0,
            **{name: counts[name] for name in ("warmup", "divergences", "nan_rejections")},
            round_trips=None,
            prior=None,
            converged=not brief.problems,
            problems=brief.problems.split("\n") if brief.problems else [],
            names=np.array(scalars_of(variables), str),
            **dict(zip(ESTIMATES, brief.estimates, strict=True)),
            _arrays=self._own_arrays(at, brief.layout),
        )

    def to_dict(self) -> dict[str, Json]:
        problems = {str(key): each for key, each in self.problems.items()}
        loo = {} if self._loo is None else {"loo": dict(zip(LOO_COLUMNS, plain(self._loo.T), strict=True))}
        return super().to_dict() | {"converged": plain(self._is_converged), "problems": problems} | loo

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {key: at for at, key in enumerate(self.datasets.tolist())}

    @cached_property
    def _is_converged(self) -> Array:
        return ~np.isin(np.arange(len(self)), self._flagged)

    @cached_property
    def _has_failed(self) -> Array:
        return np.array([not each for each in self._layouts])[self._layout_of]

    def _brief(self, at: int) -> Brief:
        layout = self._layouts[self._layout_of[at]]
        own = places_within(self._layouts[0], layout)
        estimates = np.array([getattr(self, name)[at, own] for name in ESTIMATES])
        problems = "" if self._is_converged[at] else str(self._problems[np.searchsorted(self._flagged, at)])
        return Brief(
            layout,
            estimates,
            np.array([getattr(self, name)[at] for name in COUNTS], np.int64),
            problems,
            None if self._loo is None else self._loo[at],
        )

    def _own_arrays(self, at: int, layout: str) -> dict[str, ChunkedArray]:
        """In memory. Where the draws were not kept, there are none along that axis."""
        variables = {f"{POSTERIOR}/{name}": each for name, each in variables_in(layout).items()}
        stats = {
            path: Variable(dtype=each.spec.dtype)
            for path, each in self._arrays.items()
            if variables and not path.startswith(f"{POSTERIOR}/") and each.spec.dims[1:] == DRAW_DIMS
        }
        arrays = {}
        for path, each in (variables | stats).items():
            box = slice(at, at + 1), slice(None), slice(None), *map(slice, each.shape)
            values = (
                self._arrays[path].region(box).read()[0]
                if self._arrays
                else np.zeros((self.chains, 0, *each.shape))
            )
            arrays[path] = ChunkedArray.held(
                path, values.astype(each.dtype), (*DRAW_DIMS, *each.named_dims(path.partition("/")[2]))
            )
        return arrays | {
            f"{POSTERIOR}/{dim}": ChunkedArray.held(dim, each, [dim])
            for dim, each in coords_in(layout).items()
        }

    def _columns(self) -> dict[str, Any]:
        has = np.zeros((len(self._layouts), len(self.names)), bool)
        usual = self._layouts[np.bincount(self._layout_of[~self._has_failed]).argmax()]
        for row, layout in zip(has, self._layouts, strict=True):
            row[places_within(self._layouts[0], layout or usual)] = True
        fits, scalars = np.nonzero(has[self._layout_of])
        estimates = {name: getattr(self, name)[fits, scalars] for name in COLUMNS}
        return {
            DATASET: self.datasets[fits],
            "parameter": self.names[scalars],
            **estimates,
            "converged": self._is_converged[fits],
        }

    def _worst_first(self) -> Array:
        return np.lexsort([-np.fmax.reduce(self.rhat, axis=1), self._is_converged, ~self._has_failed])

    def _warning(self) -> str | None:
        count = len(self._flagged)
        worst = self.datasets[self._worst_first()[: min(count, _QUOTED)]].tolist()
        lines = [f"Data set {key!r}: {self.problems[key][0]}" for key in worst]
        return (
            "\n".join([f"{count:,} of {len(self):,} fits did not converge. `problems` has them all.", *lines])
            if count
            else None
        )

    def _verdict(self) -> str:
        return f"{len(self._flagged):,} of {len(self):,} fits flagged" if len(self._flagged) else "converged"

    def _tables(self) -> list[TextTable]:
        counts = {
            "data sets": len(self),
            "converged": self._is_converged.sum(),
            "failed": self._has_failed.sum(),
        }
        facts = counts | {
            name: getattr(self, name) for name in ("kernel", "chains", "draws", "dropped", "filtered")
        }
        worst = [
            [
                key,
                self._is_converged[at],
                np.fmax.reduce(self.rhat[at]),
                np.fmin.reduce(self.ess_bulk[at]),
                self.divergences[at],
                self.thin[at],
            ]
            for at in self._worst_first()[:_LISTED]
            for key in [str(self.datasets[at])]
        ]
        spread = [
            [name, *np.quantile(means[known], [0.05, 0.5, 0.95]), np.median(sds[known])]
            for name, means, sds in zip(self.names, self.mean.T, self.sd.T, strict=True)
            if (known := np.isfinite(means)).any()
        ]
        return [
            TextTable(None, [each for each in facts.items() if each[1] or each[0] == "converged"]),
            TextTable(["worst fits", "converged", "rhat", "ess_bulk", "divergences", "thin"], worst),
            TextTable(["over the fits", "5% of means", "median mean", "95% of means", "median sd"], spread),
        ]

    def _charts(self) -> list[Chart]:
        """The worst scalar of the worst fits, and then how the means differ between the data sets."""
        charts, worst = list[Chart](), self._worst_first()
        for key in self.datasets[worst[~self._has_failed[worst]][: _PICTURED * bool(self._arrays)]].tolist():
            own = self[key]
            places = [
                (each, at)
                for path, each in own._arrays.items()
                if path.startswith(f"{POSTERIOR}/") and each.spec.dims[:2] == DRAW_DIMS
                for at in range(math.prod(each.spec.shape[2:]))
            ]
            scalar = int(np.nan_to_num(own.rhat).argmax())
            charts += of_scalar(f"{key}: {own.names[scalar]}", *places[scalar])
        means = zip(self.names[:_SCALARS_PICTURED], self.mean.T, strict=False)
        return charts + [
            Histogram(f"Posterior means of {label(name)}", "", "data sets", each) for name, each in means
        ]
