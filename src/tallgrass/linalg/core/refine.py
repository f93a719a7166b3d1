"""Iterative refinement of least squares, with residuals, gradients and coefficients in doubled precision."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tallgrass.data.block import Block
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost
from tallgrass.engine.results import record
from tallgrass.engine.run import Run
from tallgrass.linalg.core import doubled
from tallgrass.linalg.core.rank import is_plainly_regular
from tallgrass.linalg.core.small import EPS, Floats, column_norms, nonzero
from tallgrass.linalg.core.summarize import estimate_summary_cost

_MOST_PASSES = 8
_FREE_ENTRIES, _FREE_TARGETS = 250_000, 4
# Beyond this condition of the scaled columns, fewer than five digits are left without refinement.
_ILL_CONDITIONED = 1e11

# A batch's rows as [X | y], and their weights if they have any.
Rows = Callable[[Batch], tuple[Floats, Floats | None]]


@record("linalg.Refined")
class Refined(NamedTuple):
    """`coef` holds pairs. `change` is the size of the last correction to the fitted values."""

    coef: Floats
    rss: float
    change: float
    is_over: bool


def should_refine(wanted: bool | None, table: Table, r: Floats, targets: int = 1) -> bool:
    """By default where it is nearly free, which computing a user's Dask array again is not."""
    if wanted is not None or not r.size:
        return bool(wanted)
    if targets <= _FREE_TARGETS and table.rows * r.shape[1] <= _FREE_ENTRIES and not table.graph():
        return True
    scaled = r / nonzero(column_norms(r))
    return not is_plainly_regular(scaled) and bool(np.linalg.cond(scaled) > _ILL_CONDITIONED)


def estimate_refined_cost(table: Table, refine: bool | None) -> Cost:
    cost = estimate_summary_cost(table)
    return (
        cost
        if refine is False
        else cost.more(bool(refine), _MOST_PASSES)._replace(memory=cost.memory + (1 << 23))
    )


def refine(run: Run, table: Table, rows: Rows, coef: Floats, solve: Callable[[Floats], Floats]) -> Refined:
    """`solve` takes Xᵀr, in pairs, to the correction (XᵀX)⁻¹Xᵀr, which need have only a few digits."""

    @np.errstate(all="ignore")
    def advance(state: Refined) -> Refined:
        sums = run.fold("refine", table, partial(_gradient, rows, state.coef), doubled.add)
        step = solve(sums[:, :-1])
        gain = abs(float(step @ sums[0, :-1]))
        if not (np.isfinite(step).all() and gain**0.5 < state.change):
            return state._replace(is_over=True)
        coef = doubled.total([*state.coef, step])
        settled = bool((np.abs(step) <= EPS / 4 * np.abs(coef[0])).all())
        return Refined(coef, max(float(sums[0, -1]) - gain, 0.0), gain**0.5, settled)

    start = Refined(np.array([coef, 0 * coef]), np.nan, np.inf, False)
    return run.loop("refinement", start, advance, until=lambda state: state.is_over, limit=_MOST_PASSES)


@np.errstate(all="ignore")
def _gradient(rows: Rows, coef: Floats, block: Block) -> Floats:
    """Xᵀr and then rᵀr, for r = y - X coef."""
    sums, mix = np.zeros((2, coef.shape[1] + 1)), np.column_stack([-coef, [1, 0]])
    for batch in block.batches(int(np.clip((1 << 16) // mix.shape[1], 256, doubled.MOST_TERMS))):
        xy, weights = rows(batch)
        scales = doubled.unit_scales(xy)
        cut = doubled.slices(xy / scales)
        residuals = doubled.product(cut, mix * scales)
        weighted = residuals if weights is None else doubled.times(residuals, weights)
        part = doubled.product(cut.transpose(0, 2, 1), weighted) * scales
        part[:, -1] = weighted[0] @ residuals[0], 0
        sums = doubled.add(sums, part)
    return sums
