"""Adding rows to a fit, from the summary that it kept of its own."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tallgrass.data.matching import match_inputs, open_like_fit, replay_steps, take_levels_like_fit
from tallgrass.data.prepared.steps import Inputs
from tallgrass.data.read import Data, Missing
from tallgrass.data.table import Table
from tallgrass.engine.results import Labelled
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats, upper_factor
from tallgrass.linalg.core.summary import Summary, stack_factors
from tallgrass.stats.formula.design import Design
from tallgrass.stats.formula.parts import Parts
from tallgrass.stats.regression.groups import GroupSums, add_sums
from tallgrass.stats.regression.ids import require_same_categories, require_same_ids
from tallgrass.stats.regression.model import FittedModel
from tallgrass.stats.regression.problem import Problem, merge_sums
from tallgrass.stats.regression.projection import Connections, Demeaned
from tallgrass.stats.regression.roles import Roles, assign_parts

if TYPE_CHECKING:
    from tallgrass.stats.effects.levels import LevelCounts


def open_more_rows(
    fit: Labelled, model: FittedModel, data: Data, y: Data, weights: Data, missing: Missing
) -> tuple[Table, Roles, Parts]:
    """Further rows for a fit, with the columns of its own."""
    before, design = model.observations
    if before.formula is None and y is None:
        raise InputError("This fit was made from arrays, so give the response too: update(X, y).")
    formula, names = before.formula, before.predictors
    named = list(filter(None, (model.absorb, model.weights)))
    needed = [*formula.predictor_columns, *formula.response_columns] if formula else names
    data = fit._prepared(data, needed and [*needed, *named], design.inputs)
    if names and data.parts[0].source.schema.names:
        data = data.one_each([*names, *named])
    elif fit._grid is not None:
        data = match_inputs(data, Inputs(None, design.inputs, fit._grid))
    if y is not None and fit._recipe and fit._recipe.response:
        y = replay_steps(open_like_fit(y), fit._with_functions(fit._recipe.response), ())
    weights = model.weights if weights is None else weights
    table, roles, parts = assign_parts(
        data, formula or y, before.intercept, missing, model.absorb or None, weights
    )
    table = take_levels_like_fit(table, fit._recipe)
    width = design.table_width + roles.absorbed + roles.weighted
    if roles[2:] != before[2:] or table.width != width or not parts.is_plain:
        raise InputError("The new rows must have the old ones' predictors, weights and absorbed category.")
    return table, roles, parts


def require_same_levels(model: FittedModel, table: Table) -> None:
    """Of the absorbed category and the formula's, or the old levels would come again as new ones."""
    design = model.observations.design
    for ids in (ids for each in model.effects for ids in each.labels):
        require_same_ids(ids, table.only([design.table_width]))
    require_same_categories(design, table, design.levels)


def add_earlier(
    earlier: FittedModel, problem: Problem, found: Demeaned, levels: "LevelCounts | None"
) -> tuple[Problem, Demeaned, "LevelCounts | None"]:
    """As if the earlier rows had been read too. They are 0 in the columns of a category's new levels."""
    assert earlier.sums is not None
    places = [*_find_places(earlier.observations.design, problem.observations.design), -1]

    def widen(values: Floats) -> Floats:
        wide = np.zeros((*values.shape[:-1], problem.width))
        wide[..., places] = values
        return wide

    cutoff_factors = problem.cutoff_factors.copy()  # The old rows keep their rounding.
    cutoff_factors[places[:-1]] = np.maximum(cutoff_factors[places[:-1]], earlier.cutoff_factors)
    problem = problem._replace(cutoff_factors=cutoff_factors)
    weight, origin, offset, r = earlier.sums.summary
    before = Summary(weight, widen(origin), widen(offset), upper_factor(widen(r)))
    sums = merge_sums(replace(earlier.sums, summary=before), replace(found.sums, summary=found.within))
    if levels is None:
        return problem, Demeaned(sums, sums.summary, sums.summary.norms()), None

    assert earlier.means is not None and found.means is not None and found.level_weights is not None
    old_keys, old = earlier.means
    sides = [
        (old_keys, old[:, :1], widen(old[:, 1:])),
        (levels.tallies[0].keys, found.level_weights[:, None], found.means),
    ]
    merged = add_sums(*(GroupSums(keys, np.hstack([own, own * means])) for keys, own, means in sides))
    weights, means = merged.sums[:, :1], merged.sums[:, 1:] / merged.sums[:, :1]
    # A level's mean moves, and all its rows' distances from it with that.
    moves = [np.sqrt(own) * (each - means[merged.places(keys)]) for keys, own, each in sides]
    within = sums.summary._replace(r=stack_factors(sums.summary.r, np.vstack(moves)))
    mean = np.average(means, 0, weights[:, 0])
    between = Summary(0, mean, 0 * mean, stack_factors(within.uncentred(), np.sqrt(weights) * (means - mean)))
    whole = between._replace(rows=within.rows)
    connections = Connections(np.zeros(len(means), np.int32), np.zeros(len(means)))
    found = Demeaned(
        replace(sums, summary=whole), within, 10 * whole.norms(), means, weights[:, 0], connections
    )
    return problem, found, levels.include(old_keys, earlier.effects[0].labels)


def _find_places(earlier: Design, now: Design) -> list[int]:
    """Where the earlier predictors are among the present ones."""
    if not now.formula:
        return list(range(now.width))
    places = {name: place for place, name in enumerate(now.names())}
    return [places[name] for name in earlier.names()]
