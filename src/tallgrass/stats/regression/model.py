"""What a regression keeps of its fit, to compute each row's values and to take in more rows."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tallgrass.data.block import RowMap
from tallgrass.data.read import Data
from tallgrass.data.source import Batch
from tallgrass.engine.results import Application, Labelled, record
from tallgrass.errors import InputError, StoreError
from tallgrass.linalg.core.small import Floats, dense
from tallgrass.stats.formula.design import Design
from tallgrass.stats.formula.parts import CONTROL, INSTRUMENT, RESPONSE
from tallgrass.stats.formula.terms import OFFSET
from tallgrass.stats.regression.families import FAMILIES
from tallgrass.stats.regression.groups import GroupSums, hash_ids
from tallgrass.stats.regression.ids import check_ids_of
from tallgrass.stats.regression.linear_fit import LinearFit
from tallgrass.stats.regression.observations import Observations
from tallgrass.stats.regression.problem import Sums
from tallgrass.stats.regression.projection import Connections

if TYPE_CHECKING:
    from tallgrass.stats.effects.levels import LevelCounts

# Of the slack of a row's levels, which is of size 1 where nothing joins them.
_JOINED = 1e-4
# The kinds of column that new rows need not have.
_FITTING_ONLY = (INSTRUMENT, RESPONSE)


@record("stats.Effect")
class Effect(NamedTuple):
    """`levels` has each one's value for each response, or NaN if it was left out, and then its slack.

    `labels` has the levels' ids in each of the `columns`, whose names are empty where they came as data.
    `sets` has each level's connected set.
    """

    columns: list[str]
    levels: GroupSums
    labels: list[Any]
    sets: Any = None

    @property
    def name(self) -> str:
        return "^".join(self.columns) or "absorb"

    @property
    def is_disconnected(self) -> bool:
        """Whether some of its levels can't be compared."""
        return bool(np.ptp(self.levels.sums[self._is_fitted, -1]) > _JOINED)

    def label_values(self) -> Any:
        return self._label(self.levels.sums[:, 0])

    def label_frame(self, terms: list[str]) -> Any:
        """Where the levels have a value for each of some terms."""
        import pandas as pd

        places = self._label(np.arange(len(self.levels.keys)))
        return pd.DataFrame(self.levels.sums[places.to_numpy()], places.index, terms)

    def label_sets(self) -> Any:
        if self.sets is None and self.is_disconnected:
            raise StoreError("This fit was stored without its connected sets. Fit it again.")
        return self._label(np.zeros(len(self.levels.keys), np.int32) if self.sets is None else self.sets)

    @property
    def _is_fitted(self) -> Any:
        return ~np.isnan(self.levels.sums[:, 0])

    def _label(self, values: Any) -> Any:
        import pandas as pd

        kept = self._is_fitted
        labels = [_restore_type(each[kept]) for each in self.labels]
        index = pd.MultiIndex.from_arrays(labels, names=self.columns)
        index = index if labels[1:] else index.get_level_values(0)
        return pd.Series(values[kept], index, name="^".join(self.columns)).sort_index()


@record("stats.Predictor")
class FittedModel(NamedTuple):
    """A fit of one response, or of several if its slopes have a column for each.

    Attributes:
        kinds: The part of the formula that each of the design's columns is from. Controls alone need none.
        regressors: The columns that the `fit` is of.
        covariance: In the fit's whitened coordinates, and in squares of `unit`.
        response: Where it is among the columns of the observations.
        means: With `absorb`, each level's weight and its means of the regressors and the responses.
        sums: Of the rows once those are out, if more rows can be added.
        weights: The name of their column.
        cutoff_factors: The regressors'.
    """

    observations: Observations
    kinds: list[str]
    regressors: Any
    fit: LinearFit
    covariance: Floats
    unit: float
    effects: list[Effect]
    family: str | None
    response: int = -1
    means: GroupSums | None = None
    sums: Sums | None = None
    weights: str | None = None
    cutoff_factors: Any = 1.0

    @classmethod
    def of_fit(
        cls, observations: Observations, kinds: list[str], fit: LinearFit, family: str | None
    ) -> "FittedModel":
        """Of coefficients alone. A list for each of a million columns would be slow to store."""
        kinds = [] if set(kinds) <= {CONTROL} else kinds
        return cls(observations, kinds, np.arange(len(fit.slopes)), fit, np.zeros((0, 0)), 1.0, [], family)

    @property
    def absorb(self) -> str | None:
        """The name of that column, which is empty where it came as data."""
        return None if self.means is None else self.effects[0].columns[0]

    @property
    def has_leverages(self) -> bool:
        is_plain = self.fit.is_factored and INSTRUMENT not in self.kinds
        return is_plain and (not self.effects or self.means is not None)

    def select(self, response: int, covariance: Floats, unit: float) -> "FittedModel":
        """That of one of its responses."""
        width, count = self.fit.slopes.shape

        def keep(values: GroupSums, columns: list[int]) -> GroupSums:
            return values if count == 1 else values._replace(sums=values.sums[:, columns])

        return self._replace(
            fit=self.fit.select(response),
            covariance=covariance,
            unit=unit,
            effects=[each._replace(levels=keep(each.levels, [response, -1])) for each in self.effects],
            response=response - count,
            means=self.means and keep(self.means, [*range(1 + width), response - count]),
        )

    def find_fitted(self, batch: Batch) -> Floats:
        x, fixed = self._read(batch, is_new=False)
        return self._invert_link(self.fit.predict(x) + fixed)

    def find_residuals(self, batch: Batch) -> Floats:
        design = self.observations.design
        if design.formula is None:
            response = dense(batch[:, [design.table_width + self.response]])[:, 0].astype(np.float64)
        else:
            response = self.observations.read(batch)[0][:, self.response]
        if self.family is not None or not self.fit.is_factored:
            return np.asarray(response - self.find_fitted(batch))
        x, fixed = self._read(batch, is_new=False)
        return np.asarray(
            self.fit.centre(np.column_stack([x, response - fixed])) @ self.fit.to_residuals[:, 0]
        )

    def find_leverages(self, batch: Batch) -> Floats:
        """NaN where it has none."""
        if not self.has_leverages:
            return np.full(batch.shape[0], np.nan)
        x, fixed = self._read(batch, is_new=False)
        white, of_level = self._whiten(x, batch, self.observations.design.table_width)
        rows, weights = self.observations.read(batch)
        leverages = ((white**2).sum(axis=1) + of_level) * (1 if weights is None else weights)
        if self.family is not None:
            family, eta = FAMILIES[self.family], self.fit.predict(x) + fixed
            leverages *= (
                family.evaluate(rows[:, -1], eta)[2] if family.is_canonical else family.information(eta)
            )
        return np.asarray(leverages)

    def predict(self, batch: Batch) -> Floats:
        x, fixed = self._read(batch, is_new=True)
        return self._invert_link(self.fit.predict(x) + fixed)

    def predict_bounds(self, variance: float, has_noise: bool, quantile: float, batch: Batch) -> Floats:
        """The mean, and its lower and upper bound. `variance` is the noise's, in squares of the unit."""
        x, fixed = self._read(batch, is_new=True)
        white, of_level = self._whiten(x, batch, self._new_design.inputs)
        squares = ((white @ self.covariance) * white).sum(axis=1)
        if self.family is None:
            squares += variance * (of_level + has_noise)
        eta, margin = self.fit.predict(x) + fixed, quantile * self.unit * np.sqrt(squares)
        return self._invert_link(np.column_stack([eta, eta - margin, eta + margin]))

    def apply(self, fit: Labelled, data: Data) -> Application:
        ids, design = [name for each in self.effects for name in each.columns], self._new_design
        if not all(ids) or (ids and design.columns is None):
            raise InputError("To predict with an absorbed category, fit with absorb as a column's name.")
        rows = RowMap(self.predict, self.fit.slopes.shape[1:])
        found = self.observations._replace(design=design).apply(fit, data, rows, ids)
        return check_ids_of(found._replace(usable=self._find_usable), self.effects) if ids else found

    @property
    def _new_design(self) -> Design:
        return self.observations.design.only([kind not in _FITTING_ONLY for kind in self.kinds])

    def _invert_link(self, eta: Floats) -> Floats:
        return eta if self.family is None else FAMILIES[self.family].mean(eta)

    def _read(self, batch: Batch, is_new: bool) -> tuple[Batch, Any]:
        """The regressors, and the sum of the offsets and the effects."""
        design, width = self._new_design if is_new else self.observations.design, len(self.regressors)
        if design.formula is None and not self.fit.is_factored:  # It may be too wide to make dense.
            return batch if batch.shape[1] == width else batch[:, :width], 0.0
        batch = np.asarray(dense(batch), np.float64)
        # The regressors and the offsets come before the columns that new rows lack.
        whole = design.matrix(batch, response=False)
        x = whole if width == whole.shape[1] else whole[:, self.regressors]
        if not self.effects and OFFSET not in self.kinds:
            return x, 0.0
        values, unknown, is_apart = self._add_effects(batch, design.inputs if is_new else design.table_width)
        if is_new and unknown.any():
            name = self.effects[unknown.any(axis=1).argmax()].name
            raise InputError(
                f'"{name}" has a level that was not fitted. Leave out those rows, or give its ids the type '
                "that they had."
            )
        if is_new and is_apart.any():
            raise InputError(
                "A row has levels that no chain of fitted rows joins, such as a worker and a firm from "
                "separate groups, so the sum of their effects is not known. Leave out those rows."
            )
        if (
            self.family
        ):  # Rows that the effects together separate were left out, and no others join their levels.
            values[is_apart] = np.nan
        values += whole[:, [at for at, kind in enumerate(self.kinds) if kind == OFFSET]].sum(
            axis=1, keepdims=True
        )
        return x, values.reshape(len(x), *self.fit.slopes.shape[1:])

    def _add_effects(self, batch: Floats, first: int) -> tuple[Floats, Any, Any]:
        """For each row: their sum, which of its levels are unknown, and whether they are not joined."""
        sums = np.zeros((len(batch), 1 + self.fit.responses))
        unknown = np.zeros((len(self.effects), len(batch)), bool)
        for effect, own in zip(self.effects, unknown, strict=True):
            places = effect.levels.places(hash_ids(batch[:, first : (first := first + len(effect.columns))]))
            sums += np.where(places[:, None] < 0, np.nan, effect.levels.sums[places])
            own[:] = places < 0
        return sums[:, :-1], unknown, np.abs(sums[:, -1]) > _JOINED

    def _whiten(self, x: Floats, batch: Batch, ids_at: int) -> tuple[Floats, Any]:
        """The regressors, about their level's means; and 1 over the level's weight."""
        if self.means is None:
            return self.fit.whiten(self.fit.centre(x)), 0.0
        places = self.means.places(hash_ids(np.asarray(dense(batch[:, [ids_at]]), np.float64)))
        level = np.where(places[:, None] < 0, np.nan, self.means.sums[places])
        return self.fit.whiten(x - level[:, 1:-1]), 1 / level[:, 0]

    def _find_usable(self, batch: Batch) -> Any:
        batch, design = np.asarray(dense(batch), np.float64), self._new_design
        values, _, is_apart = self._add_effects(batch, design.inputs)
        return design.usable(batch) & ~np.isnan(values[:, 0]) & ~is_apart


def collect_effects(
    names: list[list[str]], levels: "LevelCounts", values: Floats, found: Connections
) -> list[Effect]:
    """From each response's `values` by code. After the first effect, the lowest level has 0."""
    kept, effects, first = levels.kept, dict[int, Effect](), 0
    for at in levels.order:
        own, tally = slice(first, first := first + int(kept[at].sum())), levels.tallies[at]
        sums, sets = (
            np.full((len(kept[at]), values.shape[1] + 1), np.nan),
            np.full(len(kept[at]), -1, np.int32),
        )
        sums[kept[at]], sets[kept[at]] = np.column_stack([values[own], found.slack[own]]), found.sets[own]
        effects[at] = Effect(names[at], GroupSums(tally.keys, sums), tally.labels, sets)
    for at in range(1, len(names)):
        lowest = np.lexsort([_restore_type(each[kept[at]]) for each in reversed(effects[at].labels)])[0]
        reference = effects[at].levels.sums[np.flatnonzero(kept[at])[lowest], :-1].copy()
        effects[at].levels.sums[:, :-1] -= reference
        effects[0].levels.sums[:, :-1] += reference
    return [effects[at] for at in range(len(names))]


def _restore_type(ids: Any) -> Any:
    """Whole numbers and times as such. Categories and dates are read as text, and all else as floats."""
    if ids.dtype.kind == "f":
        return ids if (ids % 1).any() else ids.astype(np.int64)
    with suppress(ValueError, OverflowError):
        if (
            all(re.fullmatch(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d+)?)?", each) for each in ids)
            and "1678" < min(ids) <= max(ids) < "2262"
        ):
            return ids.astype("datetime64[ns]")
        if ((whole := ids.astype(np.int64)).astype(str) == ids).all():
            return whole
    return ids
