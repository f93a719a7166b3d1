"""A regression for each column of a matrix, given the same covariates, in one pass at any width."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np
from scipy import sparse, special
from scipy.linalg import solve_triangular

from tallgrass.data.block import Block
from tallgrass.data.read import Data, chosen, read
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Points
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, Plan, TallOptions
from tallgrass.engine.results import Labelled, array, hidden, record, result, spread
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.products import left_times
from tallgrass.linalg.core.rank import find_cutoff_factors, find_independent_columns
from tallgrass.linalg.core.shift import Shift, find_central_point
from tallgrass.linalg.core.small import EPS, Floats, column_norms, pad_rows, upper_factor
from tallgrass.linalg.core.summarize import check_summary, require_rows
from tallgrass.linalg.core.summary import Summary, householder_summary, merge_summaries
from tallgrass.linalg.core.survey import measure_sparse
from tallgrass.stats.regression.roles import find_names

if TYPE_CHECKING:
    import pandas as pd

# A batch is converted to float64 a tile at a time, within the cache.
_TILE_ENTRIES, _BATCH_BYTES, _MOST_BATCH_ROWS = 1 << 16, 1 << 26, 1 << 13
# Under this share of a column's variation, what the covariates leave of it has too few digits.
_LEAST_LEFT = 1e-10
_STATISTICS = ("coef", "stderr", "t", "p")
_MOST_DRAWN = 3000


@result("stats.Scan")
class Scan(Labelled):
    """Each column's slope in a regression on it, the covariates and an intercept, with its classical error.

    With several responses, each array has a column for each. A column that is constant, or that the
    covariates explain, has NaN. `rank` counts the intercept and the independent covariates.
    """

    coef: Floats = array("column", "response")
    stderr: Floats = array("column", "response")
    tvalues: Floats = array("column", "response")
    pvalues: Floats = array("column", "response")
    nobs: int
    dropped: int
    rank: int
    df_resid: int
    responses: list[str]
    columns: list[str] | None = hidden()

    def summary(self) -> pd.DataFrame:
        """A row for each column: coef, stderr, t and p. Several responses each have those, by name."""
        import pandas as pd

        index = pd.Index(self.columns or [f"x{at}" for at in range(len(self.coef))], name="column")
        values = np.stack([self.coef, self.stderr, self.tvalues, self.pvalues], axis=-1)
        names = pd.MultiIndex.from_product([self.responses, _STATISTICS]) if values.ndim > 2 else _STATISTICS
        return pd.DataFrame(values.reshape(len(index), -1), index, names)

    def _labels(self) -> Mapping[str, Any]:
        return {**super()._labels(), "response": self.responses}

    def _charts(self) -> list[Chart]:
        """Of the first response: all of the smallest p-values, and a sample of the others."""
        pvalues = self.pvalues.reshape(len(self.pvalues), -1)[:, 0]
        order = np.argsort(pvalues, kind="stable")[: np.count_nonzero(np.isfinite(pvalues))]
        ranks = np.union1d(np.arange(min(len(order), _MOST_DRAWN)), spread(len(order), _MOST_DRAWN))
        found, expected = -np.log10([pvalues[order[ranks]].clip(1e-300), (ranks + 0.5) / max(1, len(order))])
        chance = np.outer([0, expected.max(initial=0)], [1, 1])
        return [
            Points("Along the columns", "column", "-log10 p", np.column_stack([order[ranks], found])),
            Points(
                "Beside chance", "expected", "-log10 p", np.column_stack([expected, found]), None, [chance]
            ),
        ]


@record("stats.ScanSums")
class _Sums(NamedTuple):
    """The `summary` is of the covariates and the responses. The columns' `squares`, and their `products` with
    those, are about the means."""

    summary: Summary
    origin: Floats
    offset: Floats
    squares: Floats
    products: Floats


@operation
def scan(
    A: Data,
    y: Sequence[str] | Data,
    covariates: Sequence[str] | Data = None,
    **job: Unpack[TallOptions],
) -> Plan[Scan]:
    """Regress a response on each column by itself, given the covariates and an intercept, in one pass.

    Args:
        A: The columns to test, such as genotypes.
        y: The response, or several: data, or names of A's columns.
        covariates: What every regression also has: data, or names of A's columns.
    """
    source, given = read(A), [each for each in (covariates, y) if each is not None]
    names = [find_names(each, source, source.width) for each in given]
    taken = {source.named.spelled(name) for each in names for name in each}
    others = [source[own] if own else read(each) for each, own in zip(given, names, strict=True)]
    tested = source[[name for name in source.columns if name not in taken]] if taken else source
    table = reduce(Table.beside, others, chosen(tested))
    responses, is_vector = others[-1].columns, others[-1].vector or len(names[-1]) == 1
    work = partial(_scan, tested.width, tested.given_names, responses, is_vector)

    def estimate_cost(table: Table) -> Cost:
        sums = 8 * tested.width * (3 + table.width - tested.width)
        return Cost((1, 1), 6 * sums + 2 * _BATCH_BYTES, 32 * tested.width * len(responses), held=6 * sums)

    return Plan(work, [table], cost=estimate_cost, arguments={"tested": tested.width, "responses": responses})


@np.errstate(all="ignore")
def _scan(
    width: int, columns: list[str] | None, responses: list[str], is_vector: bool, run: Run, table: Table
) -> Scan:
    others, count = table.width - width, len(responses)
    rows = None if table.sparse else int(np.clip(_BATCH_BYTES // table.row_bytes, 16, _MOST_BATCH_ROWS))
    sums = run.fold("scan", table, partial(_sum_block, others, rows), _merge)
    require_rows(table, sums.summary.rows if sums else 0)
    assert sums is not None
    summary, known = check_summary(table, sums.summary), slice(others - count)
    if not np.isfinite(sums.squares).all():
        raise InputError(f"The values of {table.label} are too large to square in float64. Rescale them.")
    norms = summary.norms() * find_cutoff_factors(table.only(range(width, table.width)))
    kept = find_independent_columns(summary.r[:, known], norms[known])
    if (df := summary.rows - len(kept) - 2) < 1:
        raise InputError(f"{table.label} has {summary.rows:,} rows, too few for {len(kept):,} covariates.")
    # With [covariates | y] = Q R, these are each column's coordinates along the covariates' part of Q.
    r = upper_factor(pad_rows(summary.r[:, [*kept, *range(others - count, others)]], len(kept) + 1))
    along = solve_triangular(r[: len(kept), : len(kept)], sums.products[kept], trans="T")
    left = sums.squares - np.einsum("ij,ij->j", along, along)
    rounding = (4 * EPS * (sums.origin + sums.offset)) ** 2 * summary.rows
    left = np.where(left > np.maximum(_LEAST_LEFT * sums.squares, rounding), left, np.nan)[:, None]
    unexplained = column_norms(r[len(kept) :, len(kept) :])
    for at in np.flatnonzero(unexplained <= 1e-13 * norms[-count:]):
        raise InputError(f'The response "{responses[at]}" is constant, given the covariates. Leave it out.')
    coef = (sums.products[-count:].T - along.T @ r[: len(kept), len(kept) :]) / left
    stderr = np.sqrt(np.maximum(unexplained**2 - coef**2 * left, 0) / (df * left))
    found = coef, stderr, coef / stderr, 2 * special.stdtr(df, -np.abs(coef / stderr))
    coef, stderr, tvalues, pvalues = (each[:, 0].copy() if is_vector else each for each in found)
    return Scan(
        coef=coef,
        stderr=stderr,
        tvalues=tvalues,
        pvalues=pvalues,
        nobs=summary.rows,
        dropped=table.rows - summary.rows,
        rank=1 + len(kept),
        df_resid=df,
        responses=responses,
        columns=columns,
    )


@np.errstate(all="ignore")
def _sum_block(others: int, rows: int | None, block: Block) -> _Sums | None:
    whole = reduce(_merge, (_sum_batch(*each) for each in block.split(others, rows)), None)
    block.require_finite(*(whole[1:4] if whole else ()))
    return whole


def _sum_batch(x: Batch, rest: Floats) -> _Sums:
    summary = householder_summary([rest], find_central_point(rest))
    centred, (count, width) = (rest - summary.origin - summary.offset).T, x.shape
    if sparse.issparse(x):
        origin, mean, squares = measure_sparse(x, None)
        products = left_times(centred, Shift(origin)(x)) - np.outer(centred.sum(axis=1), mean)
        return _Sums(summary, origin, mean, squares, products)
    # The squares of small whole numbers sum exactly, and need no origin.
    origin = np.zeros(width) if x.dtype.itemsize == 1 else x[0].astype(np.float64)
    factors = np.ascontiguousarray(np.vstack([centred, np.ones(count)]))
    step = 8 * max(1, _TILE_ENTRIES // (8 * count))
    sums, squares, buffer = np.empty((len(factors), width)), np.empty(width), np.empty(count * step)
    for first in range(0, width, step):
        span = slice(first, first + step)
        tile = buffer[: x[:, span].size].reshape(count, -1)
        tile[:] = x[:, span]
        if x.dtype.itemsize > 1:
            tile -= origin[span]
        sums[:, span], squares[span] = factors @ tile, np.einsum("ij,ij->j", tile, tile)
    offset = sums[-1] / count
    products = sums[:-1] - np.outer(centred.sum(axis=1), offset)
    return _Sums(summary, origin, offset, np.maximum(squares - sums[-1] * offset, 0), products)


@np.errstate(all="ignore")
def _merge(a: _Sums | None, b: _Sums | None) -> _Sums | None:
    if a is None or b is None:
        return a or b
    summary = merge_summaries(a.summary, b.summary)
    share = b.summary.rows / summary.rows
    gap = (b.origin - a.origin) + (b.offset - a.offset)
    gap_of_others = (b.summary.origin - a.summary.origin) + (b.summary.offset - a.summary.offset)
    products = np.outer(a.summary.rows * share * gap_of_others, gap)
    products += a.products
    products += b.products
    squares = a.squares + b.squares + a.summary.rows * share * gap**2
    return _Sums(summary, a.origin, a.offset + share * gap, squares, products)
