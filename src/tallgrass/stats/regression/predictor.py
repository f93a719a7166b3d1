"""What a fit with effects, instruments or a link keeps, to compute each row's values."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tallgrass.data.block import RowMap
from tallgrass.data.read import Data
from tallgrass.data.source import Batch
from tallgrass.engine.results import Application, Labelled, record
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats, dense
from tallgrass.stats.formula.design import Design
from tallgrass.stats.formula.parts import INSTRUMENT
from tallgrass.stats.formula.terms import OFFSET
from tallgrass.stats.regression.families import FAMILIES
from tallgrass.stats.regression.groups import GroupSums, keys_of
from tallgrass.stats.regression.linear_fit import LinearFit
from tallgrass.stats.regression.observations import Observations

if TYPE_CHECKING:
    from tallgrass.stats.effects.levels import Found

# Of the slack of a row's levels, which is of size 1 where nothing joins them.
_JOINED = 1e-4


@record("stats.Effect")
class Effect(NamedTuple):
    """`levels` has each one's value, NaN if it was left out, and a change of that which alters no fitted row.

    `labels` has the levels' ids in each of the `columns`, whose names are empty where they came as data.
    """

    columns: list[str]
    levels: GroupSums
    labels: list[Any]

    @property
    def is_disconnected(self) -> bool:
        """Whether some of its levels can't be compared."""
        return bool(np.ptp(self.levels.sums[~np.isnan(self.levels.sums[:, 0]), 1]) > _JOINED)

    def series(self) -> Any:
        import pandas as pd

        kept = ~np.isnan(self.levels.sums[:, 0])
        labels = [_typed(each[kept]) for each in self.labels]
        index = (
            pd.MultiIndex.from_arrays(labels, names=self.columns)
            if labels[1:]
            else pd.Index(labels[0], name=self.columns[0])
        )
        return pd.Series(self.levels.sums[kept, 0], index, name="^".join(self.columns)).sort_index()


@record("stats.Predictor")
class Predictor(NamedTuple):
    """The `fit` is of the `regressors` among the design's columns, whose `kinds` are those of a formula's
    parts.

    `covariance` is in the fit's whitened coordinates, and in squares of `unit`.
    """

    observations: Observations
    kinds: list[str]
    regressors: list[int]
    fit: LinearFit
    covariance: Floats
    unit: float
    effects: list[Effect]
    family: str | None

    def fitted(self, batch: Batch) -> Floats:
        return self._mean(self._linear(batch, is_new=False)[0])

    def residuals(self, batch: Batch) -> Floats:
        return np.asarray(self.observations.read(batch)[0][:, -1] - self.fitted(batch))

    @property
    def has_leverages(self) -> bool:
        return not self.effects and INSTRUMENT not in self.kinds

    def leverage(self, batch: Batch) -> Floats:
        """NaN with effects or instruments."""
        if not self.has_leverages:
            return np.full(batch.shape[0], np.nan)
        eta, x = self._linear(batch, is_new=False)
        rows, weights = self.observations.read(batch)
        leverage = (self.fit.whitened(self.fit.centred(x)) ** 2).sum(axis=1) * (
            1 if weights is None else weights
        )
        if self.family is not None:
            family = FAMILIES[self.family]
            leverage *= family.at(rows[:, -1], eta)[2] if family.is_canonical else family.information(eta)
        return np.asarray(leverage)

    def predicted(self, batch: Batch) -> Floats:
        return self._mean(self._linear(batch, is_new=True)[0])

    def intervals(self, variance: float, noise: float, reach: float, batch: Batch) -> Floats:
        eta, x = self._linear(batch, is_new=True)
        white = self.fit.whitened(self.fit.centred(x))
        error = self.unit * np.sqrt(
            ((white @ self.covariance) * white).sum(axis=1) + (variance if noise else 0)
        )
        return self._mean(np.column_stack([eta, eta - reach * error, eta + reach * error]))

    def application(self, fit: Labelled, data: Data) -> Application:
        ids = [name for each in self.effects for name in each.columns]
        if not all(ids) or (ids and self._design.columns is None):
            raise InputError("To predict with an absorbed category, fit with absorb as a column's name.")
        found = self.observations._replace(design=self._design).application(
            fit, data, RowMap(self.predicted), ids
        )
        return found._replace(usable=self._usable) if ids else found

    @property
    def _design(self) -> Design:
        """New rows need no instruments."""
        return self.observations.design.only([kind != INSTRUMENT for kind in self.kinds])

    def _mean(self, eta: Floats) -> Floats:
        return eta if self.family is None else FAMILIES[self.family].mean(eta)

    def _linear(self, batch: Batch, is_new: bool) -> tuple[Floats, Floats]:
        """η, and the regressors."""
        batch, design = (
            np.asarray(dense(batch), np.float64),
            self._design if is_new else self.observations.design,
        )
        present = [at for at, kind in enumerate(self.kinds) if not (is_new and kind == INSTRUMENT)]
        whole = design.matrix(batch, response=False)
        x = whole[:, np.searchsorted(present, self.regressors)]
        eta = self.fit.predicted(x) + whole[:, [self.kinds[at] == OFFSET for at in present]].sum(axis=1)
        values, unknown, is_apart = self._of_levels(batch, design.inputs if is_new else design.table_width)
        if is_new and unknown.any():
            name = "^".join(self.effects[unknown.any(axis=1).argmax()].columns)
            raise InputError(
                f'"{name}" has a level that was not fitted. Leave out those rows, or give its ids the type '
                "that they had."
            )
        if is_new and is_apart.any():
            raise InputError(
                "A row has levels that no chain of fitted rows joins, such as a worker and a firm from "
                "separate groups, so the sum of their effects is not known. Leave out those rows."
            )
        # Rows that the effects together separate were left out, and no others join their levels.
        return eta + (np.where(is_apart, np.nan, values) if self.family else values), x

    def _of_levels(self, batch: Floats, first: int) -> tuple[Floats, Any, Any]:
        """The sum of each row's effects; for each effect, whose level is unknown; and whose are not
        joined."""
        sums, unknown = np.zeros((len(batch), 2)), np.zeros((len(self.effects), len(batch)), bool)
        for effect, own in zip(self.effects, unknown, strict=True):
            places = effect.levels.places(keys_of(batch[:, first : (first := first + len(effect.columns))]))
            own[:] = places < 0
            sums += np.where(own[:, None], np.nan, effect.levels.sums[places])
        return sums[:, 0], unknown, np.abs(sums[:, 1]) > _JOINED

    def _usable(self, batch: Batch) -> Any:
        batch = np.asarray(dense(batch), np.float64)
        values, _, is_apart = self._of_levels(batch, self._design.inputs)
        return self._design.usable(batch) & ~np.isnan(values) & ~is_apart


def _typed(ids: Any) -> Any:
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


def effects_of(names: list[list[str]], levels: "Found", values: Any, slack: Any) -> list[Effect]:
    """`values` and `slack` are by code. In each effect but the first, the lowest level is the reference, at
    0."""
    kept, sums, first = levels.kept, dict[int, Floats](), 0
    for at in levels.order:
        own = slice(first, first := first + int(kept[at].sum()))
        sums[at] = np.full((len(kept[at]), 2), np.nan)
        sums[at][kept[at]] = np.column_stack([values[own], slack[own]])
    for at in range(1, len(names)):
        lowest = np.lexsort([_typed(each[kept[at]]) for each in reversed(levels.tallies[at].labels)])[0]
        reference = sums[at][kept[at], 0][lowest]
        sums[at][:, 0] -= reference
        sums[0][:, 0] += reference
    return [
        Effect(each, GroupSums(levels.tallies[at].keys, sums[at]), levels.tallies[at].labels)
        for at, each in enumerate(names)
    ]
