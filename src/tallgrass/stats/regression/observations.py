"""The rows of a regression: its predictors, responses and weights, from the columns of a table."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.block import RowMap
from tallgrass.data.matching import take_levels_like_fit
from tallgrass.data.read import Data
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.results import Application, Labelled, record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.rank import find_cutoff_factors
from tallgrass.linalg.core.small import Floats, dense
from tallgrass.stats.formula.design import Design, plain_design
from tallgrass.stats.formula.learning import learn_design, require_numbers, sort_factors
from tallgrass.stats.regression.ids import require_same_categories
from tallgrass.stats.regression.roles import Roles


@record("stats.Observations")
class Observations(NamedTuple):
    roles: Roles
    design: Design

    def read(self, batch: Batch) -> tuple[Floats, Floats | None]:
        """[X | y], and the weights."""
        batch = np.asarray(dense(batch), np.float64)
        return self.design.matrix(batch, response=True), read_weights(self.roles, batch)

    def find_cutoff_factors(self, table: Table) -> Floats:
        """Of each column of [X | y]."""
        return np.append(self.design.find_cutoff_factors(find_cutoff_factors(table)), 1)

    def apply(self, fit: Labelled, data: Data, rows: RowMap, ids: Sequence[str] = ()) -> Application:
        """To data that has the design's inputs, and then the columns of the effects' `ids`."""
        design = self.design
        if design.columns is None or (design.formula is None and design.inputs and not ids):
            return Application("prediction", fit._matching(data, design.columns, design.inputs), rows)
        names = [*design.columns, *ids]
        table = fit._prepared(data, names)
        table = replace(table.one_each(names or table.columns[:1]), text=True)
        table = take_levels_like_fit(table, fit._recipe)
        return Application("prediction", table, rows, self._find_usable, self._check_new_rows)

    def _check_new_rows(self, table: Table) -> None:
        design = self.design
        require_numbers(design, table)
        used = {factor for block in design.blocks for factor, _ in block}
        require_same_categories(design, table, sorted(used & design.levels.keys()))

    def _find_usable(self, batch: Batch) -> Any:
        if self.design.formula is None:
            return np.ones(batch.shape[0], bool)
        return self.design.usable(np.asarray(dense(batch), np.float64))


def check_columns(table: Table, roles: Roles) -> None:
    """Refuse text where the model computes with it. Text that is not parsed yet is judged by its head."""
    end = roles.model_width(table)
    if roles.weighted and (fault := table.faults()[end + roles.absorbed]):
        raise InputError(f"{fault} Weights must be numbers.")
    if roles.formula is None:
        require_numbers(plain_design(roles.predictors, end, roles.intercept), table)
    else:
        sort_factors(table, roles.formula)


def find_design(run: Run, table: Table, roles: Roles, earlier: Design | None = None) -> Design:
    """Categories and centring take a pass. An `earlier` design gains the table's new levels."""
    check_columns(table, roles)
    if roles.formula is not None and (earlier is None or earlier.formula is not None):
        return learn_design(run, table, roles.formula, partial(drop_weightless, roles), earlier)
    end = roles.model_width(table)
    design = earlier or plain_design(roles.predictors, end - 1, roles.intercept)
    require_numbers(design._replace(inputs=end), table)
    return design


def read_weights(roles: Roles, batch: Floats) -> Floats | None:
    if not roles.weighted:
        return None
    weights = batch[:, -1 - roles.clusterings]
    if weights.min() < 0:
        raise InputError(f"One of the weights is {weights.min():g}. They are inverse variances: 0 or more.")
    return weights


def drop_weightless(roles: Roles, batch: Batch) -> Floats:
    """The rows of a weight above 0, as dense float64."""
    weights = read_weights(roles, rows := np.asarray(dense(batch), float))
    return rows if weights is None or weights.all() else rows[weights > 0]
