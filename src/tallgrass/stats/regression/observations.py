"""The rows of a regression: predictors, response and weights, from a table to their summary."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.block import Block, HeldBlock, MappedBlock, RowMap
from tallgrass.data.matching import take_levels_like_fit
from tallgrass.data.read import Data
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.plan import MemoryRequired
from tallgrass.engine.results import Application, Labelled, record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.rank import find_cutoff_factors
from tallgrass.linalg.core.small import Floats, dense
from tallgrass.linalg.core.summarize import checked, fastest_leaf, in_tall_blocks, summary_need
from tallgrass.linalg.core.summary import Summary, empty_summary, merge_summaries
from tallgrass.stats.formula.design import Design, plain_design
from tallgrass.stats.formula.learning import learn_design, require_numbers, sort_factors
from tallgrass.stats.regression.groups import (
    GroupSums,
    Keys,
    add_sums,
    all_sums,
    keys_of,
    numeric_ids,
    require_exact,
    sum_by,
)
from tallgrass.stats.regression.roles import Roles
from tallgrass.stats.regression.weighing import weighted_summary
from tallgrass.streams import split_mix

GROUPED_BATCH_ENTRIES = 1 << 19
_FOLD_BATCH_ENTRIES = 1 << 18


@record("stats.RowTotals")
class RowTotals(NamedTuple):
    """The summary of [X | y], whose `rows` is the total weight; the rows that count; and Σ log weight."""

    summary: Summary
    nobs: int
    log_weights: float


@record("stats.Observations")
class Observations(NamedTuple):
    """`effects` has, for each absorbed level, its weight and then its means of [X | y]."""

    roles: Roles
    design: Design
    effects: GroupSums | None

    def read(self, batch: Batch) -> tuple[Floats, Floats | None]:
        """[X | y], less the means of the absorbed levels, and the weights."""
        batch = np.asarray(dense(batch), np.float64)
        rows = self.design.matrix(batch, response=True)
        if self.effects is not None:
            rows = rows - self.effects.sums[self.effects.places(self.absorbed(batch)), 1:]
        return rows, weights_of(self.roles, batch)

    def find_cutoff_factors(self, table: Table) -> Floats:
        """Of each column of [X | y]."""
        return np.append(self.design.find_cutoff_factors(find_cutoff_factors(table)), 1)

    def absorbed(self, batch: Floats) -> Keys:
        return keys_of(batch[:, self.design.table_width, None])

    def application(self, fit: Labelled, data: Data, rows: RowMap, absorb: Sequence[str] = ()) -> Application:
        """To data that has the design's inputs, and then any absorbed ids."""
        design = self.design
        if design.columns is None or (design.formula is None and design.inputs and not absorb):
            return Application("prediction", fit._matching(data, design.columns, design.inputs), rows)
        names = [*design.columns, *absorb]
        table = fit._prepared(data, names)
        table = replace(table.one_each(names or table.columns[:1]), text=True)
        table = take_levels_like_fit(table, fit._recipe)
        return Application("prediction", table, rows, self.usable, partial(require_numbers, design))

    def usable(self, batch: Batch) -> Any:
        """Which such rows have a prediction."""
        batch = np.asarray(dense(batch), np.float64)
        is_fitted = self.effects is None or self.effects.places(keys_of(batch[:, -1:])) >= 0
        return self.design.usable(batch) & is_fitted


def check_columns(table: Table, roles: Roles) -> None:
    """Refuse text where the model computes with it. Text that is not parsed yet is judged by its head."""
    end = roles.model_width(table)
    if roles.weighted and (fault := table.faults()[end + roles.absorbed]):
        raise InputError(f"{fault} Weights must be numbers.")
    if roles.formula is None:
        require_numbers(plain_design(roles.predictors, end, roles.intercept), table)
    else:
        sort_factors(table, roles.formula)


def design_of(run: Run, table: Table, roles: Roles, earlier: Design | None = None) -> Design:
    check_columns(table, roles)
    if roles.formula is not None and (earlier is None or earlier.formula is not None):
        return learn_design(run, table, roles.formula, partial(counted, roles), earlier)
    end = roles.model_width(table)
    design = earlier or plain_design(roles.predictors, end - 1, roles.intercept)
    require_numbers(design._replace(inputs=end), table)
    return design


def observe(run: Run, table: Table, roles: Roles, earlier: Design | None = None) -> Observations:
    """Learn the design, and the means of any absorbed levels."""
    observations = Observations(roles, design_of(run, table, roles, earlier), None)
    if not roles.absorbed:
        return observations
    numeric = numeric_ids(table, [roles.model_width(table)])
    keys, sums = run.fold("absorb", table, partial(_level_sums, observations, numeric), add_sums)
    run.require_memory(
        MemoryRequired(
            4 * sums.nbytes,
            f"The means of {len(keys):,} absorbed levels",
            "use fewer columns",
            10 * sums.nbytes,
        ),
    )
    return observations._replace(effects=GroupSums(keys, np.hstack([sums[:, :1], sums[:, 1:] / sums[:, :1]])))


def total_up(run: Run, table: Table, observations: Observations, folds: int = 1) -> list[RowTotals]:
    """The totals of each of so many folds, in one pass."""
    width = observations.design.width + 1
    run.require_memory(summary_need(table, width))
    planned, firsts = in_tall_blocks(table, width), None
    if folds > 1 and run.count_rows(table) < folds:
        raise InputError(f"{table.label} has fewer rows than the {folds} folds. Pass a smaller folds.")
    if folds > 1 and table.filters:
        counts = run.fold("count", planned, lambda block: (block.count,))
        firsts = dict(zip(planned.bounds, np.cumsum([0, *counts]).tolist(), strict=True))
    found = run.fold(
        "summarize", planned, partial(_totals_by_fold, observations, folds, firsts), _merge_folds
    )
    totals = [found.get(str(fold), RowTotals(empty_summary(width), 0, 0.0)) for fold in range(folds)]
    checked(table, reduce(merge_totals, totals).summary)
    return totals


def assign_folds(numbers: Any, folds: int) -> Any:
    """Each run of so many rows has one in every fold, from a start that a hash of the run's number gives.

    So the folds are equal, and follow neither the order of the rows nor a period in them.
    """
    mixed = split_mix((numbers // folds).astype(np.uint64), 0)
    return (numbers + (mixed % np.uint64(folds)).astype(np.int64)) % folds


def merge_totals(a: RowTotals, b: RowTotals) -> RowTotals:
    return RowTotals(merge_summaries(a.summary, b.summary), a.nobs + b.nobs, a.log_weights + b.log_weights)


def weights_of(roles: Roles, batch: Floats) -> Floats | None:
    if not roles.weighted:
        return None
    weights = batch[:, -1 - roles.clusterings]
    if weights.min() < 0:
        raise InputError(f"One of the weights is {weights.min():g}. They are inverse variances: 0 or more.")
    return weights


def counted(roles: Roles, batch: Batch) -> Floats:
    """As dense float64, without the rows of weight 0."""
    weights = weights_of(roles, rows := np.asarray(dense(batch), float))
    return rows if weights is None or weights.all() else rows[weights > 0]


def counted_rows(observations: Observations, block: Block) -> Block:
    return MappedBlock(block, partial(counted, observations.roles), block.width)


def _totals_by_fold(
    observations: Observations, folds: int, firsts: dict[int, int] | None, block: Block
) -> dict[str, RowTotals]:
    """Rows are numbered among those that pass the filters, of which `firsts` has the count before a block."""
    if folds == 1:
        return {"0": _totals_of(observations, block)}
    first = block.start if firsts is None else firsts[block.start]
    assigned = assign_folds(first + np.searchsorted(block.positions(), block.kept_rows()), folds)
    found: dict[str, RowTotals] = {}
    width = max(block.width, observations.design.width)
    for batch in block.batches(min(folds, 16) * max(2 * width, _FOLD_BATCH_ENTRIES // width)):
        own, assigned = np.split(assigned, [batch.shape[0]])
        parts = {str(fold): HeldBlock(batch[own == fold]) for fold in np.unique(own)}
        found = _merge_folds(found, {fold: _totals_of(observations, rows) for fold, rows in parts.items()})
    return found


def _totals_of(observations: Observations, block: Block) -> RowTotals:
    width = observations.design.width + 1
    if observations.roles.weighted:
        return _weighted_totals(observations, block, width)
    if observations.design.formula is not None or block.width != width:
        block = MappedBlock(block, lambda batch: observations.read(batch)[0], width)
    summary = fastest_leaf(block)
    return RowTotals(summary, summary.rows, 0.0)


def _weighted_totals(observations: Observations, block: Block, width: int) -> RowTotals:
    def read(batch: Floats, found: list[tuple[int, float]]) -> tuple[Floats, Floats | None]:
        if not len(batch := counted(observations.roles, batch)):
            return np.zeros((0, width)), None
        rows, weights = observations.read(batch)
        assert weights is not None
        found.append((len(rows), float(np.log(weights).sum())))
        return rows, weights

    summary, found = weighted_summary(block, width, True, list, read)
    return RowTotals(summary, sum(count for count, _ in found), sum(logs for _, logs in found))


def _merge_folds(a: dict[str, RowTotals], b: dict[str, RowTotals]) -> dict[str, RowTotals]:
    return a | {fold: merge_totals(a[fold], totals) if fold in a else totals for fold, totals in b.items()}


def _level_sums(observations: Observations, numeric: dict[int, str], block: Block) -> GroupSums:
    parts, width = [], observations.design.width + 2
    for batch in counted_rows(observations, block).batches(max(256, GROUPED_BATCH_ENTRIES // width)):
        require_exact(batch, numeric)
        rows, weights = observations.read(batch)
        rows = np.column_stack([np.ones(len(rows)), rows])
        parts.append(
            sum_by(observations.absorbed(batch), rows if weights is None else rows * weights[:, None])
        )
    return all_sums(parts, width)
