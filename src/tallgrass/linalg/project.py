"""Random projection, with its distortion measured on the data."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np
from scipy import sparse

from tallgrass.arguments import whole_number
from tallgrass.bounds import jl_dimension
from tallgrass.data.block import Block, RowMap, batch_rows
from tallgrass.data.dask_array import da
from tallgrass.data.read import Data, Missing, read
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Histogram
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, Plan, TallOptions
from tallgrass.engine.results import Application, Labelled, hidden, per_row, result
from tallgrass.engine.run import Run
from tallgrass.errors import InputError, StoreError
from tallgrass.linalg.core.pictures import of_rows
from tallgrass.linalg.core.random_matrix import KINDS, MOST_HELD_ENTRIES, RandomMatrix
from tallgrass.linalg.core.small import Floats, column_norms, dense
from tallgrass.streams import stream

_MOST_DIMENSIONS = 100_000
# The distortion of a pair has the same law whichever pair it is, so a few places in the data are enough.
_SAMPLED_BLOCKS = 4
_SAMPLED_ROWS = 64
_PARTNERS = 4


@result("linalg.Projection")
class Projection(Labelled):
    """The rows of A times a random matrix, which keeps squared lengths in expectation.

    `distortion` is the largest relative change of a squared distance among `pairs` sampled pairs of rows,
    or NaN without any. `guarantee` is the Johnson-Lindenstrauss bound on it for this k, proved for the
    Gaussian kind, or None if k is too small for one. `eps` is the bound that was asked for.
    """

    k: int
    eps: float | None
    distortion: float
    guarantee: float | None
    pairs: int
    kind: str
    seed: int
    width: int = hidden()
    dtype: str = hidden()
    columns: list[str] | None = hidden()
    first_entry: float = hidden()
    changes: Floats = hidden()

    @per_row("component", always_kept=True)
    def array(self) -> RowMap:
        """The projected rows."""
        return self._projecting(np.dtype(self.dtype))

    def transform(self, A: Data, missing: Missing = "error") -> da.Array:
        """The same projection of other rows, lazily."""
        return self._applied(A).lazily(missing)

    def _applied(self, data: Data) -> Application:
        table = self._matching(data, self.columns, self.width)
        return Application("array", table, self._projecting(table.dtype))

    def _charts(self) -> list[Chart]:
        marks = {"guarantee": [-self.guarantee, self.guarantee]} if self.guarantee else {}
        return [
            Histogram("Distortion", "relative change in squared distance", "pairs", self.changes, marks),
            *of_rows(self, "array", "dimension"),
        ]

    def _projecting(self, dtype: np.dtype[Any]) -> RowMap:
        if _first_entry(self.kind, self.seed, self.k) != self.first_entry:
            raise StoreError(
                "This NumPy draws other numbers from the projection's seed than the one that ran the job. "
                "Install that version, or project all the rows again."
            )
        return RowMap(KINDS[self.kind](self.seed, self.width, self.k, dtype), (self.k,), dtype)


@operation
def project(
    A: Data,
    k: int | None = None,
    eps: float | None = None,
    kind: Literal["gaussian", "sparse"] = "gaussian",
    *,
    seed: int = 0,
    **job: Unpack[TallOptions],
) -> Plan[Projection]:
    """Project the rows of A at random to fewer dimensions, nearly keeping their distances.

    Args:
        A: The data, one point in each row.
        k: The number of dimensions.
        eps: In place of k: keep squared distances within 1 ± eps, by the Johnson-Lindenstrauss bound.
        kind: The law of the random matrix. "sparse" is much quicker on sparse data of very many columns.
        seed: The seed of the random matrix.
    """
    table = read(A)
    # With eps it depends on the rows, which text and filters tell only once they are read.
    dimension = partial(_dimension, k=k, eps=eps)
    if eps is None or k is not None or not (table.pending or table.filters):
        dimension(table, table.outline().rows)
    return Plan(
        lambda run, a: _projection(run, a, dimension(a, run.count_rows(a)), eps, kind, seed),
        [table],
        cost=lambda a: _cost(a, dimension(a, a.rows)),
    )


def _cost(a: Table, k: int) -> Cost:
    """Measuring reads next to nothing. The pass is that of writing the array."""
    rows = a.longest_block if a.sparse else batch_rows(a.width)
    return Cost((0, 0), 24 * min(a.width * k, MOST_HELD_ENTRIES) + 24 * rows * k, 0, a.dtype.itemsize * k)


def _projection(run: Run, a: Table, k: int, eps: float | None, kind: str, seed: int) -> Projection:
    random = run.rng("sampled blocks")
    # Most blocks may have no row that passes a filter.
    starts = {
        a.bounds[index] for index in random.permutation(a.blocks)[: None if a.filters else _SAMPLED_BLOCKS]
    }
    measure = partial(_changes, KINDS[kind](seed, a.width, k, a.dtype), starts)
    changes = run.fold("measure", a, measure, np.append)
    return Projection(
        k=k,
        eps=eps,
        distortion=float(np.abs(changes).max()) if len(changes) else np.nan,
        guarantee=_guarantee(run.count_rows(a), k),
        pairs=len(changes),
        kind=kind,
        seed=seed,
        width=a.width,
        dtype=a.dtype.name,
        columns=a.given_names,
        first_entry=_first_entry(kind, seed, k),
        changes=changes,
    )


def _dimension(a: Table, rows: int, k: int | None, eps: float | None) -> int:
    if (k is None) == (eps is None):
        raise InputError("Pass either k, the number of dimensions, or eps, the distortion to stay within.")
    k = whole_number("k", k) if eps is None else jl_dimension(max(rows, 2), eps)
    if eps is not None and k > a.width:
        raise InputError(
            f"To guarantee eps={eps} for {rows:,} rows takes {k:,} dimensions, but {a.label} has only "
            f"{a.width:,} columns. Pass a larger eps, or choose k and look at the measured distortion."
        )
    if k > _MOST_DIMENSIONS:
        raise InputError(f"{k:,} dimensions are past the limit of {_MOST_DIMENSIONS:,}. Ask for fewer.")
    return k


def _guarantee(rows: int, k: int) -> float | None:
    """The least eps for which k is enough: the root in (0, 1) of eps²/2 - eps³/3 = 4 ln n / k."""
    share = 24 * math.log(max(rows, 2)) / k
    return 0.5 - math.sin(math.asin(1 - 2 * share) / 3) if share < 1 else None


def _first_entry(kind: str, seed: int, k: int) -> float:
    return float(dense(KINDS[kind](seed, 1, k, np.dtype(np.float64)).rows(np.arange(1)))[0, 0])


def _changes(matrix: RandomMatrix, starts: set[int], block: Block) -> Floats:
    """‖f(x) - f(y)‖² / ‖x - y‖² - 1 for pairs of distinct rows in the block's first batch."""
    batch = next(block.batches(), None) if block.start in starts else None
    if batch is None:
        return np.zeros(0)
    rows = batch[stream(matrix.seed, "sampled rows", block.start).permutation(batch.shape[0])[:_SAMPLED_ROWS]]
    projected, rows = matrix(rows).astype(np.float64), rows.astype(np.float64)
    ratios = [np.zeros(0)]
    for gap in range(1, min(_PARTNERS + 1, len(projected))):
        before, after = _lengths(rows[gap:] - rows[:-gap]), _lengths(projected[gap:] - projected[:-gap])
        ratios.append(after[before > 0] / before[before > 0])
    return np.concatenate(ratios) ** 2 - 1


def _lengths(rows: Batch) -> Floats:
    return np.asarray(np.sqrt(rows.power(2).sum(axis=1))) if sparse.issparse(rows) else column_norms(rows.T)
