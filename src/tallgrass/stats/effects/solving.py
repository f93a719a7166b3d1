"""The normal equations of the effects. The main one is eliminated exactly, and the others are found by
conjugate gradients."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.run import Run
from tallgrass.linalg.core.conjugate_gradients import CGState, LinearSystem, Tolerance, dot_columns
from tallgrass.linalg.core.products import in_lanes
from tallgrass.linalg.core.small import Floats, nonzero, stack_rows
from tallgrass.stats.effects import loops
from tallgrass.stats.effects.cells import Cells
from tallgrass.streams import stream

_AT_ONCE = 1 << 14
# After the first so many iterations, the diagonal is kept only while it gains so many digits in each.
_DIAGONAL_ITERATIONS, _DIGITS = 8, 0.4


class EffectsSolution(NamedTuple):
    """`values` has a row for each level, and `explained` is the Gram matrix of the columns' parts that they
    fit, in units of the norms.

    `slack` has, for each level, a random change that alters no fitted row. `residual` is the worst column's.
    """

    values: Floats
    explained: Floats
    slack: Floats | None
    residual: float
    iterations: int


@np.errstate(all="ignore")
def solve_effects(
    run: Run, cells: Cells | None, sums: Floats, norms: Floats, tolerance: Tolerance, with_slack: bool
) -> EffectsSolution:
    """`sums` has each level's weight, and then its sums of the columns, whose residuals count beside their
    `norms`.

    There are no `cells` where there is one effect.
    """
    norms, main = nonzero(norms), cells.cuts[-1] if cells else len(sums)
    values = np.empty((len(sums), len(norms)))
    means = np.divide(sums[:main, 1:], sums[:main, :1], out=values[:main])
    # In units of the norms, so that no square overflows.
    means /= norms
    spans = [slice(first, min(first + _AT_ONCE, main)) for first in range(0, main, _AT_ONCE)]
    explained = np.sum([means[span].T @ (means[span] * sums[span, :1]) for span in spans], axis=0)
    if cells is None:
        values *= norms
        return EffectsSolution(values, explained, np.zeros(main) if with_slack else None, 0.0, 0)
    others = len(sums) - main
    spread = cells.over_parts("eliminate", partial(_spread, others), means, by_level=True)
    # A level that shares its rows with no other adds nothing to the main effect.
    inverse = np.where(spread[:, :1] > 1e-13 * sums[main:, :1], 1 / spread[:, :1], 0.0)
    wanted, scale = sums[main:, 1:] / norms - spread[:, 1:], np.sqrt(sums[:main, 0].sum())
    if with_slack:
        random = stream(0, "slack").standard_normal((others, 1))
        wanted = np.hstack([wanted, cells.over_parts("multiply", _multiply, random) / scale])

    end = _iterate(run, cells, wanted, inverse, *tolerance)
    found, width = end.values, len(norms)
    # With the residuals, its error is of the second order in theirs.
    explained = (
        explained + wanted[:, :width].T @ found[:, :width] + found[:, :width].T @ end.residuals[:, :width]
    )
    if with_slack:
        found = np.hstack([found[:, :width], random - scale * found[:, width:]])
    taken = cells.over_parts("substitute", _means_of_others, found, stack_rows)
    means -= taken[:, :width]
    values[main:] = found[:, :width]
    values *= norms
    slack = np.append(-taken[:, -1], found[:, -1]) if with_slack else None
    return EffectsSolution(
        values, explained, slack, float(_measure(inverse, end.residuals).max()), end.iterations
    )


def _iterate(run: Run, cells: Cells, wanted: Floats, inverse: Floats, tol: float, max_iter: int) -> CGState:
    """The `inverse` of the diagonal is all the preconditioner that levels need if they mix well."""
    multiply = partial(cells.over_parts, "multiply", _multiply)
    measure, start = partial(_measure, inverse), _measure(inverse, wanted).max()

    def is_slow(state: CGState) -> bool:
        expected = start * 10 ** (-_DIGITS * state.iterations)
        return state.iterations >= _DIAGONAL_ITERATIONS and not measure(state.residuals).max() <= expected

    system = LinearSystem(multiply, partial(np.multiply, inverse), measure, tol)
    first = system._replace(gives_up=is_slow).solve(run, "effects", np.zeros_like(wanted), wanted, max_iter)
    if system.is_solved(first) or first.iterations == max_iter:
        return first
    from tallgrass.stats.effects.multigrid import make_preconditioner

    system = system._replace(precondition=make_preconditioner(cells, len(wanted)))
    last = system.solve(run, "multigrid", first.values, first.residuals, max_iter - first.iterations)
    return last._replace(iterations=first.iterations + last.iterations)


def _measure(inverse: Floats, residuals: Floats) -> Floats:
    return np.sqrt(dot_columns(residuals, inverse * residuals))


def _multiply(ends: Any, cells: Any, weights: Floats, values: Floats) -> Floats:
    padded, products = (in_lanes(len(values), values.shape[1], each, loops.LANES) for each in (values, None))
    loops.multiply(ends, cells, weights, padded, products)
    return products[:, : values.shape[1]]


def _spread(others: int, ends: Any, cells: Any, weights: Floats, means: Floats) -> Floats:
    loops.spread_means(ends, cells, weights, means, sums := np.zeros((others, 1 + means.shape[1])))
    return sums


def _means_of_others(ends: Any, cells: Any, weights: Floats, values: Floats) -> Floats:
    padded = in_lanes(len(values), values.shape[1], values, loops.LANES)
    loops.means_of_others(ends, cells, weights, padded, means := np.zeros((len(ends) - 1, padded.shape[1])))
    return means[:, : values.shape[1]]
